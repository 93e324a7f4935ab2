"""What advances a run: by blocks of generations on the device, or step by step from Python."""
