"""Meta's norms and its product, in plain PyTorch. The norms compute in at least float32."""

import torch
import torch.nn.functional as F
from torch import Tensor

from opsreg.compat.meta.hammer import HammerKernel


def _widened(x: Tensor, *parameters: Tensor) -> list[Tensor]:
    dtype = torch.promote_types(x.dtype, torch.float32)
    return [y.to(dtype) for y in (x, *parameters)]


def layer_norm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    eps: float = 1e-5,
    kernel: HammerKernel = HammerKernel.PYTORCH,
) -> Tensor:
    wide, weight, bias = _widened(x, weight, bias)
    return F.layer_norm(wide, x.shape[-1:], weight, bias, eps).to(x.dtype)


def swish_layer_norm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    eps: float = 1e-5,
    kernel: HammerKernel = HammerKernel.PYTORCH,
) -> Tensor:
    """x · σ(layer_norm(x))"""
    (wide,) = _widened(x)
    return (wide * layer_norm(wide, weight, bias, eps).sigmoid()).to(x.dtype)


def rms_norm(
    x: Tensor,
    weight: Tensor,
    eps: float = 1e-5,
    kernel: HammerKernel = HammerKernel.PYTORCH,
    silu: bool = False,
) -> Tensor:
    wide, weight = _widened(x, weight)
    y = F.rms_norm(wide, x.shape[-1:], weight, eps)
    return (F.silu(y) if silu else y).to(x.dtype)


def addmm(
    input: Tensor, mat1: Tensor, mat2: Tensor, kernel: HammerKernel = HammerKernel.PYTORCH
) -> Tensor:
    return torch.addmm(input, mat1, mat2)
