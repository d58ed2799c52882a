"""Python values as JSON that keeps their types, such as a dict's integer keys."""

from collections import Counter, OrderedDict
from typing import Any

import numpy
import torch
from torch import Tensor

from opsreg.errors import ArgumentError
from opsreg.registry.call import dtype_name

_MAPPINGS = {kind.__name__: kind for kind in (Counter, OrderedDict, dict)}
_SEQUENCES = {kind.__name__: kind for kind in (tuple, set, frozenset, bytes)}


def encoded(x: Any) -> Any:
    """Each JSON object has one key, which names a type."""
    if x is None or isinstance(x, bool | int | float | str):
        return x
    if isinstance(x, list):
        return [encoded(item) for item in x]
    for name, kind in (_MAPPINGS | _SEQUENCES).items():
        if isinstance(x, kind):
            return {name: encoded([*map(list, x.items())] if isinstance(x, dict) else list(x))}
    if isinstance(x, Tensor) and not x.is_complex():
        return {"tensor": [dtype_name(x.dtype), list(x.shape), x.flatten().tolist()]}
    if isinstance(x, numpy.ndarray | numpy.generic) and x.dtype.kind in "biuf":
        name = "array" if isinstance(x, numpy.ndarray) else "scalar"
        return {name: [x.dtype.name, list(x.shape), x.flatten().tolist()]}
    raise ArgumentError(f"extra or the optimizer holds a {type(x).__name__}, which JSON cannot")


def decoded(x: Any) -> Any:
    if not isinstance(x, dict):
        return [decoded(item) for item in x] if isinstance(x, list) else x
    ((name, parts),) = x.items()
    if name in _MAPPINGS:
        return _MAPPINGS[name](dict(decoded(parts)))
    if name in _SEQUENCES:
        return _SEQUENCES[name](decoded(list(parts)))
    dtype, shape, values = parts
    if name == "tensor":
        return torch.tensor(values, dtype=vars(torch)[dtype]).view(shape)
    array = numpy.array(values, dtype).reshape(shape)
    return {"array": array, "scalar": array[()]}[name]
