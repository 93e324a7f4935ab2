"""The fused GPU kernel. Nothing here is imported unless a run is on a GPU."""
