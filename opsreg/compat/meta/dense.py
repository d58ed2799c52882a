"""Meta's norms and its product. The norms compute in at least float32."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opsreg.compat.meta.hammer import HammerKernel
from opsreg.ops import hstu_norm
from opsreg.ops.ranges import widened


def layer_norm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    eps: float = 1e-5,
    kernel: HammerKernel = HammerKernel.PYTORCH,
) -> Tensor:
    return _normalized(x, weight, bias, eps=eps)


def swish_layer_norm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    eps: float = 1e-5,
    kernel: HammerKernel = HammerKernel.PYTORCH,
) -> Tensor:
    """x · σ(layer_norm(x))"""
    return _normalized(x, weight, bias, eps=eps, swish=True)


def _normalized(x: Tensor, weight: Tensor, bias: Tensor, **options: Any) -> Tensor:
    if x.ndim == 2:
        return hstu_norm(x, weight, bias, **options)
    return hstu_norm(x.reshape(-1, x.shape[-1]), weight, bias, **options).view(x.shape)


def rms_norm(
    x: Tensor,
    weight: Tensor,
    eps: float = 1e-5,
    kernel: HammerKernel = HammerKernel.PYTORCH,
    silu: bool = False,
) -> Tensor:
    y = F.rms_norm(widened(x), x.shape[-1:], widened(weight), eps)
    return (F.silu(y) if silu else y).to(x.dtype)


def addmm(
    input: Tensor, mat1: Tensor, mat2: Tensor, kernel: HammerKernel = HammerKernel.PYTORCH
) -> Tensor:
    return torch.addmm(input, mat1, mat2)
