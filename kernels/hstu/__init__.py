"""Kernels for HSTU."""
