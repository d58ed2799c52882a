"""Kernels that are generated from the paths of a segmented polynomial."""
