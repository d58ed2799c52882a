"""Torch's private APIs for telling its tensor subclasses apart."""

import sys
from typing import Any

import torch
from torch import Tensor


def overrides_nothing(x: Tensor) -> bool:
    """As a subclass of `Parameter` that only adds attributes."""
    kind: Any = type(x)
    sees_operators = kind.__torch_dispatch__ is not Tensor.__torch_dispatch__
    return not sees_operators and kind.__torch_function__ is torch._C._disabled_torch_function_impl


def is_collective(x: Any) -> bool:
    """Whether it is the result of a collective that may still be running."""
    module = sys.modules.get("torch.distributed._functional_collectives")
    return module is not None and isinstance(x, module.AsyncCollectiveTensor)


def is_distributed(x: Any) -> bool:
    return isinstance(x, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def is_batched(x: Any) -> bool:
    """By `vmap`, or by `is_grads_batched`, which has a mechanism of its own."""
    functorch: Any = torch._C._functorch
    return x is not None and (functorch.is_legacy_batchedtensor(x) or functorch.is_batchedtensor(x))


def is_transformed(x: Tensor) -> bool:
    """By `vmap` or another of `torch.func`'s transforms. It then has no storage."""
    return torch._C._functorch.is_functorch_wrapped_tensor(x)


class _Waiting(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Any) -> Tensor:
        return x.trigger_wait().detach()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Tensor:
        return grads[0]


def waited(x: Any) -> Any:
    """A collective's result as a plain tensor. Its own `wait` would leave the gradient behind."""
    return _Waiting.apply(x) if is_collective(x) else x
