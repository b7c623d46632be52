"""Reductions, convolutions and pooling in the forms that XLA compiles best for a CPU."""
