"""Scales of FP8: one for each 128 columns of a row, and for each 128 by 128 of a group's matrix."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from opsreg._triton import tl, triton
from opsreg.kernels.arithmetic import block_range
from opsreg.kernels.fp8 import LARGEST
from opsreg.kernels.launch import ceil_div, unit_stride
from opsreg.launching import launch

BLOCK = 128
LEAST_SCALE = 2.0**-100
_BLOCK, _LEAST_SCALE, _AT_ONCE = map(tl.constexpr, (BLOCK, LEAST_SCALE, 32))


class Scales(NamedTuple):
    left: Any
    row_stride: Any
    block_stride: Any
    right: Any
    group_stride: Any
    stride: Any
    column_stride: Any


def scales_of(left: Tensor | None, right: Any) -> Scales:
    """`left` is [rows, blocks of the depth], and `right` [groups, those, blocks of the columns]."""
    if left is None:
        return Scales(None, 0, 0, None, 0, 0, 0)
    return Scales(left, left.stride(0), left.stride(1), right, *right.stride())


@triton.jit
def _divided(x, scale):
    """With the bits of a division, by one reciprocal for each scale and Markstein's correction."""
    inverse = tl.div_rn(1.0, scale).broadcast_to(x.shape)
    rough, finite = x * inverse, tl.minimum(scale, 2.0**127).broadcast_to(x.shape)
    return tl.fma(tl.fma(rough, finite, -1.0 * x), -1.0 * inverse, rough)


@triton.jit(do_not_specialize=["rows", "limit"])
def _quantize_kernel(x, stride, sources, out, scales, rows, limit, WIDTH: tl.constexpr):
    ACROSS: tl.constexpr = max((WIDTH + _BLOCK - 1) // _BLOCK, 1)
    tile, block = tl.program_id(0).to(tl.int64) // ACROSS, tl.program_id(0) % ACROSS
    row = block_range(tile * _AT_ONCE, _AT_ONCE)[:, None]
    column = block * _BLOCK + tl.arange(0, _BLOCK)[None, :]
    source = row if sources is None else tl.load(sources + row, row < rows, other=-1).to(tl.int64)
    found = (source >= 0) & (source < limit) & (column < WIDTH)
    values = tl.load(x + source * stride + column, found, other=0.0).to(tl.float32)
    # The bits of a magnitude are in its order, with NaN last.
    largest = tl.max(tl.abs(values).to(tl.int32, bitcast=True), 1).to(tl.float32, bitcast=True)
    scale = largest[:, None] * (1 / LARGEST)
    scale = tl.where(scale < _LEAST_SCALE, _LEAST_SCALE, scale)
    rounded = _divided(values, scale).to(tl.float8e4nv)
    tl.store(out + row * WIDTH + column, rounded, (row < rows) & (column < WIDTH))
    tl.store(scales + block.to(tl.int64) * rows + row, scale, row < rows)


def quantize(x: Tensor, sources: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """x[sources] in FP8, and its scales by columns, as products read them. A source of -1 is 0."""
    x, rows, width = unit_stride(x), (x if sources is None else sources).shape[0], int(x.shape[1])
    out = x.new_empty(rows, width, dtype=torch.float8_e4m3fn)
    scales = x.new_empty(ceil_div(width, BLOCK), rows, dtype=torch.float32)
    launch(
        _quantize_kernel, (ceil_div(rows, _AT_ONCE.value) * scales.shape[0],),
        x, x.stride(0), sources, out, scales, rows, x.shape[0], WIDTH=width,
    )
    return out, scales.mT
