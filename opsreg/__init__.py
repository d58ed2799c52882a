"""A compiler-integrated op registry for PyTorch."""

import importlib
from pathlib import Path
from types import ModuleType

# `export`, `kernels` and `lowering` are links to top-level folders. A checkout may lack links.
if not Path(__file__).with_name("kernels").is_dir():
    __path__.append(str(Path(__file__).parent.parent))

from opsreg import export, nn, ops
from opsreg._torch.dynamic import dynamic_size
from opsreg.declare import Op, op, pin, rewriting, tunable
from opsreg.errors import (
    ArgumentError,
    DeclarationError,
    DeltaError,
    LogError,
    OpsregError,
    PackageError,
    RouteError,
    TuningError,
)
from opsreg.launching import group, grouped, kernel_from_source, launch
from opsreg.lowering.validation import checked
from opsreg.registry.entry import Bound
from opsreg.registry.requirements import (
    Requirement,
    at_most,
    atomic_gradients,
    contiguous,
    dtypes,
    eager_cpu,
    equals,
    gpu,
    multiple_of,
    no_gradients,
)

__version__ = "0.1.0"

__all__ = [
    "ArgumentError",
    "Bound",
    "DeclarationError",
    "DeltaError",
    "LogError",
    "Op",
    "OpsregError",
    "PackageError",
    "Requirement",
    "RouteError",
    "TuningError",
    "at_most",
    "atomic_gradients",
    "checked",
    "contiguous",
    "dtypes",
    "dynamic_size",
    "eager_cpu",
    "equals",
    "export",
    "gpu",
    "group",
    "grouped",
    "kernel_from_source",
    "launch",
    "multiple_of",
    "nn",
    "no_gradients",
    "op",
    "ops",
    "pin",
    "rewriting",
    "tunable",
]


def __getattr__(name: str) -> ModuleType:
    if name in ("compat", "coverage", "distributed", "logs", "testing"):
        return importlib.import_module(f"opsreg.{name}")
    raise AttributeError(f"module 'opsreg' has no attribute {name!r}")
