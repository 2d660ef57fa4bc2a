"""Kernels, each named after its op, with forward and backward together."""
