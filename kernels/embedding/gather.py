"""Copies rows out of a table, or sums them by bag."""

import math
from typing import Any

import torch
from torch import Tensor

from opsreg._triton import tl, triton
from opsreg.kernels.arithmetic import block_range, clamp, program_range
from opsreg.kernels.embedding.hashing import first_row
from opsreg.kernels.embedding.update import row_constants, update
from opsreg.kernels.launch import as_matrix, ceil_div, packed, row_tile
from opsreg.launching import launch

_ELEMENTS, _ROWS = 2048, 8


@triton.jit
def _read(weight, stride, rows, slots, seeds, bound, at, wanted, column, DIM: tl.constexpr):
    """The tile of the entries `at` [R, 1] and of `column` [1, C]."""
    slot = tl.load(slots + at, wanted, other=0).to(tl.int64)
    found = (slot >= 0) & (slot < rows)
    tile = tl.load(weight + slot * stride + column, wanted & found & (column < DIM), other=0.0)
    missing = wanted & (slot == -1)
    if seeds is not None:
        if tl.max(missing.to(tl.int32)) > 0:
            first = first_row(tl.load(seeds + at, missing, other=0), column, bound)
            tile = tl.where(missing, first.to(tile.dtype), tile)
    nan = tl.full((1, 1), 0x7FC00000, tl.int32).to(tl.float32, bitcast=True)
    return tl.where(wanted & ~(found | missing), nan.to(tile.dtype), tile)


@triton.jit(do_not_specialize=["rows", "count"])
def _gather_kernel(
    weight, stride, rows, slots, seeds, bound, out, count,
    DIM: tl.constexpr, BLOCK_R: tl.constexpr, BLOCK_C: tl.constexpr,
):
    at = program_range(0, BLOCK_R)[:, None]
    for first in range(0, DIM, BLOCK_C):
        column = first + tl.arange(0, BLOCK_C)[None, :]
        tile = _read(weight, stride, rows, slots, seeds, bound, at, at < count, column, DIM)
        # Streaming the output past the cache leaves that to the popular rows.
        tl.store(out + at * DIM + column, tile, (at < count) & (column < DIM), cache_modifier=".cs")


@triton.jit(do_not_specialize=["rows", "count"])
def _pool_kernel(
    weight, stride, rows, slots, seeds, bound, offsets, out, count,
    ROWS: tl.constexpr, DIM: tl.constexpr, COLUMNS: tl.constexpr,
):
    bag, column = tl.program_id(0).to(tl.int64), tl.arange(0, COLUMNS)
    begin = clamp(tl.load(offsets + bag).to(tl.int64), 0, count)
    end = clamp(tl.load(offsets + bag + 1).to(tl.int64), begin, count)
    acc = tl.zeros((COLUMNS,), tl.float32)
    for first in range(begin, end, ROWS):
        at = block_range(first, ROWS)[:, None]
        tile = _read(weight, stride, rows, slots, seeds, bound, at, at < end, column[None, :], DIM)
        acc += tl.sum(tile.to(tl.float32), 0)
    tl.store(out + bag * DIM + column, acc, column < DIM)


def forward(
    weight: Tensor, slots: Tensor, offsets: Tensor | None, seeds: Tensor | None, bound: float
) -> Tensor:
    weight, count = as_matrix(weight, weight.ndim - 1), slots.shape[0]
    dim = int(weight.shape[1])
    table = weight, weight.stride(0), weight.shape[0], packed(slots), packed(seeds), float(bound)
    if offsets is not None:
        out = weight.new_empty(offsets.shape[0] - 1, dim)
        launch(
            _pool_kernel, (out.shape[0],), *table, packed(offsets), out, count,
            ROWS=_ROWS, **row_constants(dim),
        )
        return out
    out, (block_rows, block_columns) = weight.new_empty(count, dim), row_tile(dim, _ELEMENTS)
    launch(
        _gather_kernel, (ceil_div(count, block_rows),), *table, out, count,
        DIM=dim, BLOCK_R=block_rows, BLOCK_C=block_columns,
    )
    return out


def bags_of(offsets: Tensor, count: int) -> Tensor:
    """Each entry's bag, or a number that is none's."""
    entries = torch.arange(count, device=offsets.device)
    return torch.searchsorted(offsets.long().contiguous(), entries, right=True) - 1


@triton.jit(do_not_specialize=["count"])
def _zero_kernel(x, count, BLOCK: tl.constexpr):
    at = program_range(0, BLOCK)
    tl.store(x + at, 0.0, at < count)


def backward(grad: Tensor, slots: Tensor, offsets: Tensor | None, weight_shape: Any) -> Tensor:
    acc = grad.new_empty(math.prod(weight_shape[:-1]), 1, weight_shape[-1])
    # Torch 2.11 merges equal `zeros`, and then fails to copy one of a dynamic size for a kernel.
    count = acc.numel()
    launch(_zero_kernel, (ceil_div(count, _ELEMENTS),), acc, count, BLOCK=_ELEMENTS)
    sources = None if offsets is None else bags_of(offsets, slots.shape[0])
    update(acc, slots, grad, sources=sources, lr=-1.0)
    return acc.view(weight_shape)
