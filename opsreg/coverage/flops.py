"""Estimates of a forward call's FLOPs, at the example's sizes."""

from typing import Any

import torch

from opsreg import _torch
from opsreg._torch import graphs, watching
from opsreg.lowering.observed import BACKWARD_FLOPS
from opsreg.registry.call import Arguments
from opsreg.registry.entry import Entry

_ARITHMETIC = {torch.Tag.pointwise, torch.Tag.reduction}


def passes(has_backward: bool) -> int:
    return 1 + BACKWARD_FLOPS * has_backward


def of_operator(operator: Any, args: Any, kwargs: dict[str, Any], result: Any) -> int:
    """Outside products, one for each element of arithmetic and none for a copy."""
    if (counted := watching.flops(operator, args, kwargs, result)) is not None:
        return _torch.example_size(counted)
    name = operator.name()
    if _ARITHMETIC.isdisjoint(operator.tags) and "norm" not in name and "softmax" not in name:
        return 0
    tensors = graphs.tensors_in((args, kwargs, result))
    return max((_torch.example_size(x.numel()) for x in tensors), default=0)


def as_declared(entry: Entry, arguments: Arguments) -> float:
    def concrete(x: Any) -> Any:
        if isinstance(x, torch.Tensor):
            return torch.empty([*map(_torch.example_size, x.shape)], dtype=x.dtype, device="meta")
        return _torch.example_size(x)

    with _torch.on_real_tensors():
        return entry.call(entry.flops, {key: concrete(x) for key, x in arguments.items()})  # type: ignore[arg-type]
