"""Lists the tiles of consecutive groups of rows, with no bound on a group's size and no gaps.

Persistent programs take turns at the list, so idle tiles, as attention has, would unbalance them.
The rows past the last group are one group more. Whatever the ends hold, tiles stay in the rows.
"""

from typing import Any

import torch
from torch import Tensor

from opsreg._triton import tl, triton
from opsreg.kernels.arithmetic import block_range, clamp
from opsreg.kernels.launch import packed
from opsreg.launching import launch

SHORT_TILE = 16


@triton.jit
def _extent(before, end, rows, log_size):
    """A group's start, stop and count of tiles, from its own end and the one before."""
    start = clamp(before, 0, rows).to(tl.int32)
    stop = clamp(end, start, rows).to(tl.int32)
    return start, stop, (((stop - start).to(tl.int64) - 1) >> log_size) + 1


@triton.jit(do_not_specialize=["groups", "rows", "room", "log_size"])
def _schedule_kernel(ends, schedule, groups, rows, room, log_size, BLOCK: tl.constexpr):
    own, earlier = tl.program_id(0), tl.zeros((BLOCK,), tl.int64)
    before = tl.load(ends + own - 1, own > 0, other=0)
    end = tl.load(ends + own, own < groups, other=0)
    for first in range(0, own, BLOCK):
        group = block_range(first, BLOCK)
        starts = tl.load(ends + group - 1, (group > 0) & (group < own), other=0)
        stops = tl.load(ends + group, group < own, other=0)
        earlier += _extent(starts, stops, rows, log_size)[2]
    start, stop, count = _extent(before, tl.where(own < groups, end, rows), rows, log_size)
    begin = tl.minimum(tl.sum(earlier), room)
    finish = tl.minimum(begin + count, room)
    if own == groups:
        tl.store(schedule, begin)
        tl.store(schedule + 1, finish)
        tl.store(schedule + 2, 0)
    for first in range(begin, tl.where(own == groups, room, finish), BLOCK):
        tile = block_range(first, BLOCK)
        at, inside = schedule + 4 + 4 * tile, tile < tl.where(own == groups, room, finish)
        tl.store(at, own, inside)
        tl.store(at + 1, start, inside)
        tl.store(at + 2, tl.where(tile < finish, stop, start), inside)
        tl.store(at + 3, tile - begin, inside)


@triton.jit
def tile_counts(schedule):
    """Of the tiles in groups, which come first, and of all."""
    return tl.load(schedule), tl.load(schedule + 1)


@triton.jit
def counter_in(schedule):
    """A zero, at which a persistent kernel's programs count the tiles that they have taken."""
    return schedule + 2


@triton.jit
def tile_at(schedule, tile):
    """Its group, the group's start and stop, and its number there. A spare tile has no rows."""
    at = schedule + 4 + 4 * tl.cast(tile, tl.int64)
    return tl.load(at), tl.load(at + 1), tl.load(at + 2), tl.load(at + 3)


@triton.jit
def _lengthen(group, run, next_group, next_run):
    return next_group, tl.where(group == next_group, run, 0) + next_run


@triton.jit
def list_tiles(schedule, group, groups, SIZE: tl.constexpr):
    """In one program, from the `group` of each row. Rows past the last group get no tile."""
    row, real = tl.arange(0, group.shape[0]), group < groups
    run = tl.associative_scan((group, tl.full(group.shape, 1, tl.int32)), 0, _lengthen)[1]
    begins = real & (run % SIZE == 1)
    count = tl.cumsum(begins.to(tl.int32), 0)
    tiles, at = tl.max(count), schedule + 4 * count
    tl.store(schedule + tl.arange(0, 2), tiles)
    tl.store(at, group, begins)
    tl.store(at + 1, row, begins)
    tl.store(at + 3, 0, begins)
    tl.store(at - 2, row, begins & (row > 0))  # The stop of the tile before.
    tl.store(schedule + 4 * tiles + 2, tl.sum(real.to(tl.int32)))


def new_schedule(like: Tensor, groups: Any, rows: Any, size: int) -> tuple[Tensor, Any]:
    """And for how many tiles it has room."""
    room = rows // size + groups + 1
    return like.new_empty(4 + 4 * room, dtype=torch.int32), room


def schedule_tiles(ends: Tensor, rows: Any, size: int) -> Tensor:
    schedule, room = new_schedule(ends, ends.shape[0], rows, size)
    launch(
        _schedule_kernel, (ends.shape[0] + 1,),
        packed(ends), schedule, ends.shape[0], rows, room, size.bit_length() - 1, BLOCK=256,
    )
    return schedule
