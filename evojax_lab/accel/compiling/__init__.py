"""What makes a program quick to get: its options, and the cache on disk."""
