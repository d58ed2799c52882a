"""Ops, kernels, requirements and routing, as data and pure functions."""
