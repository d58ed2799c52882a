"""Kernels for the pair representations of AlphaFold-style models."""
