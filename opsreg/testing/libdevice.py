"""CUDA's mathematical functions for Triton's interpreter, which lacks them."""

import importlib
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FunctionType
from typing import Any

import numpy
import torch

from opsreg._triton import tl, triton
from opsreg.testing.accuracy import NotRun

_IN_TORCH: dict[str, Callable[..., torch.Tensor]] = {
    "divide": torch.div,
    "exp10": lambda x: 10**x,
    "finite": torch.isfinite,
    "fma": lambda a, b, c: a * b + c,
    "rcp": torch.reciprocal,
    "rint": torch.round,
    "nearbyint": torch.round,
    "round": lambda x: (x.abs() + 0.5).floor().copysign(x),
    "saturate": lambda x: x.clamp(0, 1),
    "normcdf": torch.special.ndtr,
}
_SAME_IN_TORCH = """
    abs acos acosh add asin asinh atan atan2 atanh ceil copysign cos cosh div erf erfc erfinv exp
    exp2 expm1 floor fmod hypot isinf isnan lgamma log log10 log1p log2 mul pow rsqrt signbit sin
    sinh sqrt sub tan tanh trunc
"""
_IN_TORCH |= {name: getattr(torch, name) for name in _SAME_IN_TORCH.split()}


@contextmanager
def interpreting(function: Any) -> Iterator[None]:
    """For a kernel or a helper, which may have imported the functions by name."""
    modules = importlib.import_module("triton.language.extra.libdevice"), tl.extra.cuda.libdevice
    with ExitStack() as stack:
        for scope in (function.__globals__, *map(vars, modules)):
            found: dict[str, Any] = {name: scope.get(name) for name in function.__code__.co_names}
            if own := {n: _stand_in(x.__name__) for n, x in found.items() if _is_libdevices(x)}:
                stack.callback(scope.update, {name: found[name] for name in own})
                scope.update(own)
        yield


def _is_libdevices(x: Any) -> bool:
    return isinstance(x, FunctionType) and bool(re.match(r"triton.*libdevice", str(x.__module__)))


def _stand_in(name: str) -> Callable[..., Any]:
    plain = re.sub(r"^fast_(\w+)f$|^(\w+)_rn$|^(saturate|finite)f$", r"\1\2\3", name)

    def call(*args: Any, **_: Any) -> Any:
        if plain not in _IN_TORCH:
            raise NotRun(f"Triton's interpreter lacks libdevice.{name}")
        tensors = [x for x in args if isinstance(x, tl.tensor)]
        given = (x.handle.data if hasattr(x, "handle") else getattr(x, "value", x) for x in args)
        data = _IN_TORCH[plain](*(torch.tensor(numpy.array(x, "float64")) for x in given)).numpy()
        dtype = tl.int1 if data.dtype == bool else tensors[0].dtype
        data = data if data.dtype == bool else data.astype(tensors[0].handle.data.dtype)
        kind = tl.block_type(dtype, list(data.shape)) if any(x.shape for x in tensors) else dtype
        return tl.tensor(triton.runtime.interpreter.TensorHandle(data, dtype), kind)

    return call
