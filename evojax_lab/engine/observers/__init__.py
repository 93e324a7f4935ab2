"""What a generation notes besides the strategy's state. Each is a field of the carry."""
