"""Copies rows out of a table, or sums them by bag."""

import math
from typing import Any

import torch
from torch import Tensor

from opsreg._triton import tl, triton
from opsreg.kernels.arithmetic import block_range, clamp, nans, program_range
from opsreg.kernels.embedding.find import find_among
from opsreg.kernels.embedding.hashing import first_row
from opsreg.kernels.embedding.update import row_constants, row_start, update
from opsreg.kernels.launch import as_matrix, ceil_div, packed, row_tile
from opsreg.launching import launch

_ELEMENTS, _ROWS, _ANY = 2048, 8, 2**31 - 1


@triton.jit
def _read(
    weight, stride, rows, cache, lines, line_count, split, slots, seeds, bound,
    at, wanted, column, DIM: tl.constexpr,
):
    """The tile of the entries `at` [R, 1] and of `column` [1, C].

    With `split` the cache holds that many first rows and `weight` the rest. Below 0 all are NaN.
    """
    slot = tl.load(slots + at, wanted, other=0).to(tl.int64)
    if split is not None:
        edge = tl.load(split)
        slot = tl.where(edge < 0, -2, slot)
    found = (slot >= 0) & (slot < rows)
    if split is not None:
        start = tl.where(slot < edge, cache + slot * DIM, weight + (slot - edge) * DIM)
    elif cache is not None:
        start = row_start(weight, cache, lines, line_count, slot, wanted & found, DIM)
    else:
        start = weight + slot * stride
    tile = tl.load(start + column, wanted & found & (column < DIM), other=0.0)
    missing = wanted & (slot == -1)
    if seeds is not None:
        if tl.max(missing.to(tl.int32)) > 0:
            first = first_row(tl.load(seeds + at, missing, other=0), column, bound)
            tile = tl.where(missing, first.to(tile.dtype), tile)
    return tl.where(wanted & ~(found | missing), nans((1, 1)).to(tile.dtype), tile)


@triton.jit(do_not_specialize=["rows", "line_count", "count"])
def _gather_kernel(
    weight, stride, rows, cache, lines, line_count, split, slots, seeds, bound, out, count,
    DIM: tl.constexpr, BLOCK_R: tl.constexpr, BLOCK_C: tl.constexpr,
):
    at = program_range(0, BLOCK_R)[:, None]
    for first in range(0, DIM, BLOCK_C):
        column = first + tl.arange(0, BLOCK_C)[None, :]
        tile = _read(
            weight, stride, rows, cache, lines, line_count, split, slots, seeds, bound,
            at, at < count, column, DIM,
        )
        # Streaming the output past the cache leaves that to the popular rows.
        tl.store(out + at * DIM + column, tile, (at < count) & (column < DIM), cache_modifier=".cs")


@triton.jit(do_not_specialize=["rows", "line_count", "count"])
def _pool_kernel(
    weight, stride, rows, cache, lines, line_count, split, slots, seeds, bound, offsets, out, count,
    ROWS: tl.constexpr, DIM: tl.constexpr, COLUMNS: tl.constexpr,
):
    bag, column = tl.program_id(0).to(tl.int64), tl.arange(0, COLUMNS)
    begin = clamp(tl.load(offsets + bag).to(tl.int64), 0, count)
    end = clamp(tl.load(offsets + bag + 1).to(tl.int64), begin, count)
    acc = tl.zeros((COLUMNS,), tl.float32)
    for first in range(begin, end, ROWS):
        at = block_range(first, ROWS)[:, None]
        tile = _read(
            weight, stride, rows, cache, lines, line_count, split, slots, seeds, bound,
            at, at < end, column[None, :], DIM,
        )
        acc += tl.sum(tile.to(tl.float32), 0)
    tl.store(out + bag * DIM + column, acc, column < DIM)


def forward(
    weight: Tensor, slots: Tensor, offsets: Tensor | None, seeds: Tensor | None, bound: float
) -> Tensor:
    weight = as_matrix(weight, weight.ndim - 1)
    return _gathered(weight, (weight.shape[0], None, None, 0, None), slots, offsets, seeds, bound)


def cached(
    weight: Tensor, cache: Tensor, lines: Tensor, slots: Tensor, offsets: Tensor | None,
    seeds: Tensor | None, bound: float,
) -> Tensor:
    """`weight` and `cache` are contiguous."""
    tiers = weight.shape[0], cache, packed(lines), cache.shape[0], None
    return _gathered(weight, tiers, slots, offsets, seeds, bound)


def served(
    keys: Tensor, tags: Tensor, rows: Tensor, weight: Tensor, rest: Tensor, split: Tensor,
    ids: Tensor, buckets: Tensor, offsets: Tensor | None,
) -> Tensor:
    """The table is contiguous. No launch is given its sizes."""
    slots = torch.where(buckets < -1, -2, find_among(_ANY, keys, tags, ids, buckets, rows))
    return _gathered(rest, (_ANY, weight, None, 0, split), slots, offsets, None, 0.0)


def _gathered(
    weight: Tensor, tiers: tuple[Any, ...], slots: Tensor, offsets: Tensor | None,
    seeds: Tensor | None, bound: float,
) -> Tensor:
    count, dim = slots.shape[0], int(weight.shape[1])
    table = weight, weight.stride(0), *tiers, packed(slots), packed(seeds), float(bound)
    if offsets is not None:
        out = weight.new_empty(offsets.shape[0] - 1, dim)
        launch(
            _pool_kernel, (out.shape[0],), *table, packed(offsets), out, count,
            ROWS=_ROWS, **row_constants(dim), writes=["out"],
        )
        return out
    out, (block_rows, block_columns) = weight.new_empty(count, dim), row_tile(dim, _ELEMENTS)
    launch(
        _gather_kernel, (ceil_div(count, block_rows),), *table, out, count,
        DIM=dim, BLOCK_R=block_rows, BLOCK_C=block_columns, writes=["out"],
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
