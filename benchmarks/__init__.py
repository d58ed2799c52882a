"""Timings beside the peers: `python -m benchmarks`, on a GPU."""
