"""Timing on workloads: the offline search of `opsreg tune`, and `opsreg bench`'s comparison."""
