"""The loop of `evolve` and `sweep`, and all that it does between two blocks of generations."""
