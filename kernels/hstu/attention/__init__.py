"""HSTU attention. `launchers` is the way in to the Triton kernels, and `blocks` the CPU route."""
