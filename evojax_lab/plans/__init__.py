"""Plans, which choose the strategies of a run."""
