"""What makes a program quick to get: its options, its random numbers, and the cache on disk."""
