"""Search algorithms. They know genomes, never networks or environments."""
