"""Triton kernels, the few CPU routes, and their launchers. They know nothing of the registry.

Inductor decides which tensors a kernel writes by following each store's address back to the
arguments. It stops at a `tl.load`, but not inside a helper: every pointer passed to a helper whose
result reaches a store's address counts as written, and is copied. So a value that an address
depends on is loaded in the kernel's own body. The conformance suite checks this.
"""
