"""Translates a trace into ONNX nodes that give JAX's results, on edge inputs too, or refuses it."""
