"""Brings rows from host memory into a cache on the GPU, and sends back the rows that they displace.

The hand that picks those goes round the table's rows, and not round the cache. So the rows that
leave lie close together. Where host memory has small pages, translating a far address takes longer
than moving its row.
"""

from typing import Any

import torch
from torch import Tensor

from opsreg._triton import tl, triton
from opsreg.kernels.arithmetic import block_range, program_range
from opsreg.kernels.embedding.update import given
from opsreg.kernels.launch import ceil_div, multiprocessors, packed, power_of_two
from opsreg.launching import launch

KEPT_FOR = 2
"""So many calls after its last use a row may not leave."""
_BLOCK, _LEAST_REACH = 1024, 2**22
_MOVED_ELEMENTS, _MOVERS = 4096, 16
"""So few programs fill the bus. More would only queue ahead of other kernels' loads."""


def reach(count: Any, rows: Any, lines: Any) -> Any:
    """The most rows that the hand passes, among which over twice `count` have lines on average."""
    return torch.sym_min(2 * count * ceil_div(rows, lines) + _LEAST_REACH, rows)


@triton.jit
def _line_of(lines, row, wanted, line_count):
    line = tl.load(lines + row, wanted, other=-1).to(tl.int64)
    return tl.where(line < line_count, line, -1)


@triton.jit(do_not_specialize=["count", "rows", "line_count"])
def _touch_kernel(
    slots, lines, stamps, clock, missing, count, rows, line_count, BLOCK: tl.constexpr
):
    at, stamp = program_range(0, BLOCK), 2 * tl.load(clock) + 1
    row = tl.load(slots + at, at < count, other=-1).to(tl.int64)
    exists = (row >= 0) & (row < rows)
    line = _line_of(lines, row, exists, line_count)
    # Stores to a popular row's line would queue, where loads do not.
    tl.store(stamps + line, stamp, (line >= 0) & (tl.load(stamps + line, line >= 0) != stamp))
    tl.store(missing + at, tl.where(exists & (line < 0), row, -1), at < count)


@triton.jit
def _entering(missing, block, count, BLOCK: tl.constexpr):
    """A block of the sorted rows that miss, and which are the first of their kind."""
    at = block_range(block.to(tl.int64) * BLOCK, BLOCK)
    row = tl.load(missing + at, at < count, other=-1)
    return row, row > tl.load(missing + at - 1, (at > 0) & (at < count), other=-1)


@triton.jit
def _passing(
    lines, stamps, clock, block, reach, rows, line_count, KEPT: tl.constexpr, BLOCK: tl.constexpr
):
    """A block of the rows after the hand, their lines and stamps, and which may leave."""
    at = block_range(block.to(tl.int64) * BLOCK, BLOCK)
    row = (tl.load(clock + 1) % rows + rows) % rows + at
    row = tl.where(row < rows, row, row - rows)
    line = _line_of(lines, row, at < reach, line_count)
    stamp = tl.load(stamps + line, line >= 0, other=1)
    return at < reach, row, line, stamp, (stamp & 1 == 0) & (stamp >> 1 < tl.load(clock) - KEPT)


@triton.jit(do_not_specialize=["count", "reach", "rows", "line_count"])
def _count_kernel(
    missing, lines, stamps, clock, counts, count, reach, rows, line_count,
    KEPT: tl.constexpr, BLOCK: tl.constexpr,
):
    """Of the rows that enter in each block, and then of those that may leave."""
    block, firsts = tl.program_id(0), tl.cdiv(count, BLOCK)
    if block < firsts:
        chosen = _entering(missing, block, count, BLOCK)[1]
    else:
        chosen = _passing(
            lines, stamps, clock, block - firsts, reach, rows, line_count, KEPT, BLOCK
        )[4]
    tl.store(counts + block, tl.sum(chosen.to(tl.int64)))


@triton.jit(do_not_specialize=["count", "reach", "rows", "line_count"])
def _list_kernel(
    missing, lines, stamps, clock, ends, entering, leaving, taken, progress,
    count, reach, rows, line_count, KEPT: tl.constexpr, BLOCK: tl.constexpr,
):
    """`progress` counts the rows that leave, and those that the hand passes."""
    block, firsts = tl.program_id(0), tl.cdiv(count, BLOCK)
    before = tl.load(ends + block - 1, block > 0, other=0)
    needed = tl.load(ends + firsts - 1, firsts > 0, other=0)
    if block < firsts:
        new, is_first = _entering(missing, block, count, BLOCK)
        tl.store(entering + before + tl.cumsum(is_first.to(tl.int32), 0) - 1, new, is_first)
    elif before < 2 * needed:
        inside, row, line, stamp, is_cold = _passing(
            lines, stamps, clock, block - firsts, reach, rows, line_count, KEPT, BLOCK
        )
        place = before - needed + tl.cumsum(is_cold.to(tl.int32), 0) - is_cold.to(tl.int32)
        is_passed = inside & (place < needed)
        tl.store(stamps + line, stamp & -2, is_passed & (line >= 0))
        tl.store(leaving + place, row, is_passed & is_cold)
        tl.store(taken + place, line, is_passed & is_cold)
        tl.atomic_add(progress, tl.sum((is_passed & is_cold).to(tl.int64)), sem="relaxed")
        tl.atomic_add(progress + 1, tl.sum(is_passed.to(tl.int64)), sem="relaxed")


@triton.jit
def _copy(to, to_row, source, row, wanted, WIDTH: tl.constexpr, COLUMNS: tl.constexpr):
    for first in range(0, WIDTH, COLUMNS):
        column = first + tl.arange(0, COLUMNS)[None, :]
        inside = wanted & (column < WIDTH)
        tile = tl.load(source + row.to(tl.int64) * WIDTH + column, inside)
        tl.store(to + to_row.to(tl.int64) * WIDTH + column, tile, inside)


@triton.jit
def _hand_over_kernel(
    lines, stamps, clock, cache, cache_state, stash, stash_state, entering, leaving, taken,
    progress, DIM: tl.constexpr, STATE: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr, STATE_COLUMNS: tl.constexpr,
):
    """Stashes what leaves, so that rows can cross the bus both ways at once."""
    moves = tl.load(progress)
    for first in range(tl.program_id(0).to(tl.int64) * ROWS, moves, tl.num_programs(0) * ROWS):
        at = block_range(first, ROWS)[:, None]
        line = tl.load(taken + at, at < moves)
        tl.store(lines + tl.load(leaving + at, at < moves), -1, at < moves)
        tl.store(lines + tl.load(entering + at, at < moves), line, at < moves)
        tl.store(stamps + line, 2 * tl.load(clock), at < moves)
        _copy(stash, at, cache, line, at < moves, DIM, COLUMNS)
        if cache_state is not None:
            _copy(stash_state, at, cache_state, line, at < moves, STATE, STATE_COLUMNS)


@triton.jit
def _move(
    home, cache, stash, entering, leaving, taken, moves,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):
    for first in range(tl.program_id(0).to(tl.int64) * ROWS, moves, tl.num_programs(0) * ROWS):
        at = block_range(first, ROWS)[:, None]
        new, line = tl.load(entering + at, at < moves), tl.load(taken + at, at < moves)
        _copy(home, tl.load(leaving + at, at < moves), stash, at, at < moves, WIDTH, COLUMNS)
        _copy(cache, line, home, new, at < moves, WIDTH, COLUMNS)


@triton.jit
def _move_kernel(
    weight, state, clock, cache, cache_state, stash, stash_state, entering, leaving, taken,
    progress, DIM: tl.constexpr, STATE: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr, STATE_COLUMNS: tl.constexpr,
):
    moves = tl.load(progress)
    if tl.program_id(1) == 0:
        _move(weight, cache, stash, entering, leaving, taken, moves, DIM, ROWS, COLUMNS)
    elif state is not None:
        _move(
            state, cache_state, stash_state, entering, leaving, taken, moves,
            STATE, ROWS, STATE_COLUMNS,
        )
    if tl.program_id(0) + tl.program_id(1) == 0:
        tl.atomic_add(clock, 1, sem="relaxed")
        tl.atomic_add(clock + 1, tl.load(progress + 1), sem="relaxed")


def forward(
    weight: Tensor, cache: Tensor, lines: Tensor, stamps: Tensor, clock: Tensor, slots: Tensor,
    state: Tensor | None, cache_state: Tensor | None,
) -> None:
    """All but `slots` are contiguous."""
    count, rows, line_count = slots.shape[0], weight.shape[0], cache.shape[0]
    missing, entering, leaving, taken = (lines.new_empty(count) for _ in range(4))
    launch(
        _touch_kernel, (ceil_div(count, _BLOCK),), packed(slots), lines, stamps, clock, missing,
        count, rows, line_count, BLOCK=_BLOCK, writes=["stamps", "missing"],
    )
    passed = reach(count, rows, line_count)
    blocks = ceil_div(count, _BLOCK) + ceil_div(passed, _BLOCK)
    read, sizes = (packed(missing.sort().values), lines, stamps, clock), (passed, rows, line_count)
    counts, progress = stamps.new_empty(blocks), stamps.new_zeros(2)
    constants = {"KEPT": KEPT_FOR, "BLOCK": _BLOCK}
    launch(_count_kernel, (blocks,), *read, counts, count, *sizes, writes=["counts"], **constants)
    moves = entering, leaving, taken, progress
    launch(
        _list_kernel, (blocks,), *read, counts.cumsum(0), *moves, count, *sizes,
        writes=["stamps", "entering", "leaving", "taken", "progress"], **constants,
    )
    most = torch.sym_min(count, line_count)
    stash = cache.new_empty(most, cache.shape[1])
    stash_state = None if state is None else state.new_empty(most, state.shape[1])
    dim, width = int(weight.shape[1]), 0 if state is None else int(state.shape[1])
    columns, state_columns = (min(power_of_two(n), 256) for n in (dim, width))
    tiles = {"DIM": dim, "STATE": width, "COLUMNS": columns, "STATE_COLUMNS": state_columns}
    tiles["ROWS"] = min(_MOVED_ELEMENTS // max(columns, state_columns), 128)
    held, programs = (clock, cache, cache_state, stash, stash_state), multiprocessors(slots.device)
    launch(
        _hand_over_kernel, (8 * programs,), lines, stamps, *held, *moves,
        writes=given(lines=lines, stamps=stamps, stash=stash, stash_state=stash_state), **tiles,
    )
    written = given(weight=weight, state=state, clock=clock, cache=cache, cache_state=cache_state)
    launch(
        _move_kernel, (min(_MOVERS, programs), 1 if state is None else 2),
        weight, state, *held, *moves, writes=written, **tiles,
    )
