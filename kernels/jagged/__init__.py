"""Kernels for jagged tensors."""
