"""Runs, seen from the host: their blocks, budgets and checkpoints."""
