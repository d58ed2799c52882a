"""Sorts tokens' choices by expert, and moves rows into that order and back."""

from typing import NamedTuple

import torch
from torch import Tensor

from opsreg._triton import tl, triton
from opsreg.kernels.arithmetic import program_range
from opsreg.kernels.launch import ceil_div, packed, row_tile, unit_stride
from opsreg.kernels.moe.tiling import SHORT_TILE, list_tiles, new_schedule
from opsreg.launching import launch

FEW_CHOICES = 512


class Sorted(NamedTuple):
    """Choices that name no expert come last."""

    order: Tensor
    """Of each sorted row, its choice among all T · k."""
    sources: Tensor
    """Of each sorted row, its token, or -1 for no expert."""
    rows: Tensor
    """Of each choice [T, k], its sorted row, or -1 for no expert."""
    ends: Tensor


@triton.jit
def _counted_as(expert, real, experts):
    """`experts` stands for none, and one more for what lies past the choices."""
    expert = tl.where((expert >= 0) & (expert < experts), expert, experts)
    return tl.where(real, expert, experts + 1).to(tl.int32)


@triton.jit(do_not_specialize=["choices", "experts"])
def _sort_kernel(
    indices, order, sources, rows, ends, choices, experts, K: tl.constexpr, BLOCK: tl.constexpr
):
    own, earlier = tl.program_id(0), tl.zeros((BLOCK,), tl.int32)
    for first in range(0, choices, BLOCK):
        choice = first + tl.arange(0, BLOCK)
        expert = tl.load(indices + choice, choice < choices, other=0)
        earlier += (_counted_as(expert, choice < choices, experts) < own).to(tl.int32)
    end = tl.sum(earlier)
    for first in range(0, choices, BLOCK):
        choice = first + tl.arange(0, BLOCK)
        expert = tl.load(indices + choice, choice < choices, other=0)
        mine = _counted_as(expert, choice < choices, experts) == own
        row = end + tl.cumsum(mine.to(tl.int32), 0) - 1
        tl.store(order + row, choice, mine)
        tl.store(sources + row, tl.where(own < experts, choice // K, -1), mine)
        tl.store(rows + choice, tl.where(own < experts, row, -1), mine)
        end += tl.sum(mine.to(tl.int32))
    tl.store(ends + own, end, own < experts)


def sort_choices(indices: Tensor, experts: int) -> Sorted:
    """A stable counting sort with a program for each expert, so with no atomics."""
    choices = indices.shape[0] * indices.shape[1]
    shapes = (choices,), (choices,), indices.shape, (experts,)
    made = Sorted(*(indices.new_empty(shape, dtype=torch.int32) for shape in shapes))
    launch(
        _sort_kernel, (experts + 1,), packed(indices), *made, choices, experts,
        K=int(indices.shape[1]), BLOCK=2048, num_warps=8,
    )
    return made


@triton.jit(do_not_specialize=["choices", "experts"])
def _sort_few_kernel(
    indices, sources, rows, schedule, choices, experts,
    K: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr,
):
    row = tl.arange(0, BLOCK)
    expert = _counted_as(tl.load(indices + row, row < choices, other=0), row < choices, experts)
    keys = tl.sort(expert.to(tl.int64) * BLOCK + row)
    expert, choice = (keys // BLOCK).to(tl.int32), (keys % BLOCK).to(tl.int32)
    tl.store(sources + row, tl.where(expert < experts, choice // K, -1), row < choices)
    tl.store(rows + choice, tl.where(expert < experts, row, -1), row < choices)
    list_tiles(schedule, expert, experts, SIZE)


def sort_few(indices: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """The `sources` and `rows` of up to FEW_CHOICES, and a schedule of short tiles, in one launch.

    Were the products to find their own rows, they would take a fifth longer.
    """
    choices = indices.shape[0] * indices.shape[1]
    sources, rows = (indices.new_empty(n, dtype=torch.int32) for n in ((choices,), indices.shape))
    schedule, _ = new_schedule(indices, experts, choices, SHORT_TILE)
    launch(
        _sort_few_kernel, (1,), packed(indices), sources, rows, schedule, choices, experts,
        K=int(indices.shape[1]), SIZE=SHORT_TILE, BLOCK=FEW_CHOICES, num_warps=8,
    )
    return sources, rows, schedule


@triton.jit(do_not_specialize=["tokens", "limit"])
def _gather_kernel(
    x, stride, rows, weights, out, tokens, limit,
    K: tl.constexpr, WIDTH: tl.constexpr, BLOCK_R: tl.constexpr, BLOCK_C: tl.constexpr,
):
    token, column = program_range(0, BLOCK_R)[:, None], program_range(1, BLOCK_C)[None, :]
    acc = tl.zeros((BLOCK_R, BLOCK_C), tl.float32)
    for choice in tl.range(K, loop_unroll_factor=min(K, 4)):
        row = tl.load(rows + token * K + choice, token < tokens, other=-1).to(tl.int64)
        found = (row >= 0) & (row < limit)
        part = tl.load(x + row * stride + column, found & (column < WIDTH), other=0.0)
        part = part.to(tl.float32)
        if weights is not None:
            part *= tl.load(weights + token * K + choice, found, other=0.0).to(tl.float32)
        acc += part
    tl.store(out + token * WIDTH + column, acc, (token < tokens) & (column < WIDTH))


def gather_sum(x: Tensor, rows: Tensor, weights: Tensor | None = None) -> Tensor:
    """Σ weights[t, c] · x[rows[t, c]], over the rows that exist."""
    x, tokens, width = unit_stride(x), rows.shape[0], int(x.shape[1])
    out, (block_rows, block_columns) = x.new_empty(tokens, width), row_tile(width)
    launch(
        _gather_kernel, (ceil_div(tokens, block_rows), ceil_div(width, block_columns)),
        x, x.stride(0), packed(rows), packed(weights), out, tokens, x.shape[0],
        K=int(rows.shape[1]), WIDTH=width, BLOCK_R=block_rows, BLOCK_C=block_columns,
    )
    return out
