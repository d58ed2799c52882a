"""Scales of FP8: one for each 128 columns of a row, and for each 128 by 128 of a group's matrix."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from opsreg._triton import tl, triton
from opsreg.kernels.arithmetic import program_range
from opsreg.kernels.fp8 import LARGEST
from opsreg.kernels.launch import ceil_div, packed, unit_stride
from opsreg.launching import group, launch

BLOCK = 128
LEAST_SCALE = 2.0**-100
_BLOCK, _LEAST_SCALE, _AT_ONCE = map(tl.constexpr, (BLOCK, LEAST_SCALE, 32))


class Scales(NamedTuple):
    left: Any
    """[rows, BLOCKS]"""
    right: Any
    group_stride: Any
    stride: Any
    column_stride: Any
    BLOCKS: tl.constexpr


def scales_of(left: Tensor | None, right: Any) -> Scales:
    """`right` is [groups, blocks of the depth, blocks of the columns]."""
    if left is None:
        return group(Scales, None, None, 0, 0, 0, 0)
    return group(Scales, packed(left), right, *right.stride(), int(left.shape[1]))


@triton.jit
def _divided(x, scale):
    """With the bits of a division, by one reciprocal for each scale and Markstein's correction."""
    inverse = tl.div_rn(1.0, scale).broadcast_to(x.shape)
    rough, finite = x * inverse, tl.minimum(scale, 2.0**127).broadcast_to(x.shape)
    return tl.fma(tl.fma(rough, finite, -1.0 * x), -1.0 * inverse, rough)


@triton.jit(do_not_specialize=["rows", "limit"])
def _quantize_kernel(x, stride, sources, out, scales, rows, limit, WIDTH: tl.constexpr):
    ACROSS: tl.constexpr = max((WIDTH + _BLOCK - 1) // _BLOCK, 1)
    block = program_range(0, _AT_ONCE)[:, None]
    row, column = block // ACROSS, block % ACROSS * _BLOCK + tl.arange(0, _BLOCK)[None, :]
    source = row if sources is None else tl.load(sources + row, row < rows, other=-1).to(tl.int64)
    found = (source >= 0) & (source < limit) & (column < WIDTH)
    values = tl.load(x + source * stride + column, found, other=0.0).to(tl.float32)
    # The bits of a magnitude are in its order, with NaN last.
    largest = tl.max(tl.abs(values).to(tl.int32, bitcast=True), 1).to(tl.float32, bitcast=True)
    scale = largest[:, None] * (1 / LARGEST)
    scale = tl.where(scale < _LEAST_SCALE, _LEAST_SCALE, scale)
    rounded = _divided(values, scale).to(tl.float8e4nv)
    tl.store(out + row * WIDTH + column, rounded, (row < rows) & (column < WIDTH))
    tl.store(scales + block, scale, row < rows)


def quantize(x: Tensor, sources: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """x[sources] in FP8, and its scales. A source of -1 is zeros."""
    x, rows, width = unit_stride(x), (x if sources is None else sources).shape[0], int(x.shape[1])
    out = x.new_empty(rows, width, dtype=torch.float8_e4m3fn)
    scales = x.new_empty(rows, ceil_div(width, BLOCK), dtype=torch.float32)
    launch(
        _quantize_kernel, (ceil_div(scales.numel(), _AT_ONCE.value),),
        x, x.stride(0), sources, out, scales, rows, x.shape[0], WIDTH=width,
    )
    return out, scales
