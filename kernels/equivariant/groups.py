"""Sorts a batch's elements into groups by one index, and cuts the groups into tiles.

Every index is clamped where it is read. One that was out of range fills the results with NaN.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opsreg._triton import tl, triton
from opsreg.kernels.arithmetic import block_range, clamp, nans, program_range
from opsreg.kernels.jagged import offsets
from opsreg.kernels.launch import ceil_div, power_of_two
from opsreg.launching import grouped, launch

_PROGRAMS, _BLOCK = 256, 512


class Index(NamedTuple):
    tensor: Tensor
    rows: Any
    """The fewest that any of its operands has."""


@triton.jit
def row_at(index, rows, element):
    return clamp(tl.load(index + element).to(tl.int64), 0, rows - 1)


@triton.jit
def element_at(order, position, stop):
    """Past the tile's end it is the last one again, so that loads need no mask."""
    position = tl.minimum(tl.cast(position, tl.int64), stop - 1)
    return position if order is None else tl.load(order + position).to(tl.int64)


@triton.jit
def tile_of(tile, size, count, order, starts, index, groups):
    """A tile's group, start and stop, and whether it is its group's only one.

    Each group's first tile comes first. Then each multiple of `size` stands for the tile after the
    one that it lies in, which may be empty. So the tiles need no list.
    """
    tile = tile.to(tl.int64)
    if order is None:
        group, start, end, is_alone = tile * 0, tile * size, count, tile < 0
    else:
        is_first, position = tile < groups, tl.maximum(tile - groups, 0) * size
        element = tl.load(order + position, tile >= groups, other=0)
        own = tl.load(index + element, tile >= groups, other=0).to(tl.int64)
        group = tl.where(is_first, tile, clamp(own, 0, groups - 1))
        begin, end = tl.load(starts + group), tl.load(starts + group + 1)
        start = begin + tl.where(is_first, 0, (position - begin) // size + 1) * size
        is_alone = end - begin <= size
    return group, start, tl.minimum(tl.minimum(start + size, end), count), is_alone


# An index is often a row of `edge_index`, whose alignment changes with the count of edges.
@triton.jit(do_not_specialize=["index", "rows", "count", "number"])
def _count_kernel(index, rows, count, number, faults, sizes, BLOCK: tl.constexpr):
    is_bad = tl.zeros((BLOCK,), tl.int1)
    for first in range(tl.program_id(0).to(tl.int64) * BLOCK, count, tl.num_programs(0) * BLOCK):
        element = block_range(first, BLOCK)
        row, real = tl.load(index + element, element < count), element < count
        is_bad |= real & ((row < 0) | (row >= rows))
        if sizes is not None:
            tl.atomic_add(sizes + clamp(row, 0, rows - 1), 1, real & (rows > 0), "relaxed")
    tl.store(faults + number * tl.num_programs(0) + tl.program_id(0), tl.max(is_bad.to(tl.int32)))


@triton.jit(do_not_specialize=["index", "groups", "count"])
def _place_kernel(index, groups, count, sizes, starts, order, BLOCK: tl.constexpr):
    element = program_range(0, BLOCK)
    real = element < count
    group = clamp(tl.load(index + element, real, other=0), 0, groups - 1)
    left = tl.atomic_add(sizes + group, -1, real, "relaxed")
    position = tl.load(starts + group + 1, real) - left
    tl.store(order + position, element, real & (position >= 0) & (position < count))


@triton.jit(do_not_specialize=["groups", "size"])
def _clear_kernel(out, starts, groups, size, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    start = tl.load(starts + row, row < groups, other=0)
    members = tl.load(starts + row + 1, row < groups, other=0) - start
    if (members == 0) | (members > size):
        for first in range(0, WIDTH, BLOCK):
            column = first + tl.arange(0, BLOCK)
            tl.store(out + row * WIDTH + column, 0.0, column < WIDTH)


@grouped
@triton.jit(do_not_specialize=["outputs"])
def _spoil_kernel(outputs, faults, FLAGS: tl.constexpr, ROOM: tl.constexpr, BLOCK: tl.constexpr):
    if tl.max(tl.load(faults + tl.arange(0, ROOM), tl.arange(0, ROOM) < FLAGS, other=0)) > 0:
        nan = nans((BLOCK,))
        own = tl.program_id(0).to(tl.int64) * BLOCK
        for n in tl.static_range(len(outputs)):
            for first in range(own, outputs[n][1], tl.num_programs(0) * BLOCK):
                at = block_range(first, BLOCK)
                tl.store(outputs[n][0] + at, nan, at < outputs[n][1])


def _programs(x: Tensor) -> int:
    return _PROGRAMS if x.is_cuda else 2


def counted(indices: Sequence[Index], group: int | None) -> tuple[Tensor, Any]:
    """Flags of indices out of range, and the sizes of the groups of `indices[group]`."""
    first = indices[0].tensor
    faults = first.new_empty(len(indices), _programs(first), dtype=torch.int32)
    sizes = None if group is None else faults.new_zeros(indices[group].rows)
    for number, index in enumerate(indices):
        launch(
            _count_kernel, (_programs(first),), *index, first.shape[0], number, faults,
            sizes if number == group else None, BLOCK=_BLOCK,
            writes=["faults", "sizes"] if number == group else ["faults"],
        )
    return faults, sizes


def arranged(index: Index, sizes: Tensor, count: Any, *, stable: bool) -> tuple[Tensor, Tensor]:
    """The elements by group, and where each group starts. Only `stable` fixes the order in one."""
    starts = offsets.forward(sizes, None)
    if stable:
        return rows_of(index, count).sort(stable=True).indices, starts
    order = sizes.new_empty(count)
    launch(
        _place_kernel, (ceil_div(count, _BLOCK),), *index, count, sizes, starts, order,
        BLOCK=_BLOCK, writes=["sizes", "order"],
    )
    return order, starts


def rows_of(index: Index, count: Any) -> Tensor:
    return index.tensor[:count].clamp(0, index.rows - 1)


def clear_unowned(out: Tensor, starts: Tensor, size: Any) -> None:
    """Zeroes the rows that are not those of exactly one tile."""
    launch(
        _clear_kernel, (out.shape[0],), out, starts, starts.shape[0] - 1, size,
        WIDTH=int(out.shape[1]), BLOCK=_BLOCK, writes=["out"],
    )


def spoil(outputs: Sequence[Tensor], faults: Tensor) -> None:
    launch(
        _spoil_kernel, (_programs(faults),), tuple((x, x.numel()) for x in outputs), faults,
        FLAGS=int(faults.numel()), ROOM=power_of_two(faults.numel()), BLOCK=_BLOCK,
    )
