"""Triton kernels, the few CPU routes, and their launchers. They know nothing of the registry.

Inductor decides which tensors a kernel writes by following each store's address back to the
arguments. It stops at a `tl.load`, but not inside a helper: every pointer passed to a helper whose
result reaches a store's address counts as written, and is copied. So a value that an address
depends on is loaded in the kernel's own body. The conformance suite checks this.
"""

if __name__ == "kernels":
    # From a checkout's root this folder hides Hugging Face's package, which transformers imports.
    import sys
    from importlib import machinery, util
    from pathlib import Path

    _root = Path(__file__).resolve().parent.parent
    _elsewhere = [folder for folder in sys.path if Path(folder).resolve() != _root]
    if (_theirs := machinery.PathFinder.find_spec("kernels", _elsewhere)) and _theirs.loader:
        sys.modules["kernels"] = util.module_from_spec(_theirs)
        _theirs.loader.exec_module(sys.modules["kernels"])
