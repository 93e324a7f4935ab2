"""What is scored. Problems know params, never strategies."""
