"""The triangle multiplicative update as models spell it, for `opsreg.rewriting` to find."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opsreg.ops.ranges import widened


class _Layers:
    """With `keeps_bfloat16`, as in OpenFold, a layer keeps that dtype despite autocast."""

    def __init__(self, arguments: dict[str, Any], keeps_bfloat16: bool = False) -> None:
        self._given, self._keeps_bfloat16 = arguments, keeps_bfloat16

    def __call__(self, name: str, x: Tensor) -> Tensor:
        weight, bias = self._given[f"{name}_weight"], self._given[f"{name}_bias"]
        if not (self._keeps_bfloat16 and x.dtype == torch.bfloat16):
            return self._apply(name, x, weight, bias)
        with torch.autocast(x.device.type, enabled=False):
            return self._apply(name, x, weight.to(x), None if bias is None else bias.to(x))

    def _apply(self, name: str, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if name.startswith("norm"):
            return F.layer_norm(x, x.shape[-1:], weight, bias, self._given["eps"])
        return F.linear(x, weight, bias)

    def masked(self, x: Tensor) -> Tensor:
        mask = self._given["mask"]
        return x if mask is None else x * mask.unsqueeze(-1)

    def output(self, y: Tensor, t: Tensor) -> Tensor:
        return self("p_out", self("norm_out", t)) * self("g_out", y).sigmoid()


def by_einsum(x: Tensor, direction: str, **rest: Any) -> Tensor:
    """As Boltz has it."""
    layer = _Layers(rest)
    y = layer("norm_in", x)
    a, b = widened(layer.masked(layer("p_in", y) * layer("g_in", y).sigmoid())).chunk(2, dim=-1)
    operands = "...ikc,...jkc" if direction == "outgoing" else "...kic,...kjc"
    return layer.output(y, torch.einsum(f"{operands}->...ijc", a, b))


def by_matmul(keeps_bfloat16: bool, /, x: Tensor, direction: str, **rest: Any) -> Tensor:
    """As OpenFold has it with fused projections."""
    layer = _Layers(rest, keeps_bfloat16)
    y = layer("norm_in", x)
    a, b = (layer.masked(layer("g_in", y).sigmoid()) * layer("p_in", y)).chunk(2, dim=-1)
    return layer.output(y, product(a, b, direction))


def split_by_matmul(keeps_bfloat16: bool, /, x: Tensor, direction: str, **rest: Any) -> Tensor:
    """As OpenFold has it by default."""
    layer = _Layers(rest, keeps_bfloat16)
    y = layer("norm_in", x)
    a, b = (layer.masked(layer(f"{s}_g", y).sigmoid()) * layer(f"{s}_p", y) for s in "ab")
    return layer.output(y, product(a, b, direction))


def product(a: Tensor, b: Tensor, direction: str) -> Tensor:
    """A matrix product in each channel of two [..., N, N, C]."""
    a, b = a.movedim(-1, -3), b.movedim(-1, -3)
    return (a @ b.mT if direction == "outgoing" else a.mT @ b).movedim(-3, -1)
