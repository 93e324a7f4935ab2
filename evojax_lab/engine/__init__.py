"""The loop that joins a strategy to a problem, and what it returns."""
