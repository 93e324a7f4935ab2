"""What is stored: solutions, archives, histories and checkpoints."""
