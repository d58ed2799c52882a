"""The norms of the pair ops."""

import torch
import torch.nn.functional as F
from torch import Tensor

from opsreg.errors import ArgumentError
from opsreg.ops.ranges import widened


def normalize(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, kind: str = "layer_norm"
) -> Tensor:
    """Over the last axis. The result is at least float32."""
    y = widened(x)
    if kind == "layer_norm":
        y = F.layer_norm(y, y.shape[-1:], eps=eps)
    else:
        y = y * torch.rsqrt(y.square().mean(-1, keepdim=True) + eps)
    y = y if weight is None else y * weight
    return y if bias is None else y + bias


def refuse_rms_biases(kind: str | None, **biases: Tensor | None) -> None:
    for name, bias in biases.items():
        if kind == "rms_norm" and bias is not None:
            raise ArgumentError(f"{name} is given, but an RMS norm has no bias")
