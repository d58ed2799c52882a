"""Brings rows from host memory into a cache on the GPU, and sends the rows that they displace back.

Each missing row bids for a line, and the last entry that bids for it wins.

Rows cross the bus in the order of their addresses. Past a few GB nearly every row in another order
misses the GPU's TLB, which cuts the rate to a third.
"""

import torch
from torch import Tensor

from opsreg._triton import tl, triton
from opsreg.kernels.arithmetic import block_range, program_range
from opsreg.kernels.embedding.hashing import high_bits, mix
from opsreg.kernels.embedding.update import given
from opsreg.kernels.launch import ceil_div, multiprocessors, packed, power_of_two
from opsreg.launching import launch

CHOICES, KEPT_FOR = 4, 2
"""How many lines a row chooses among, and for how many ticks of the clock a used line is safe."""
_BLOCK, _MOVED_ELEMENTS, _MOVERS = 512, 2048, 48
"""So few programs fill the bus. More would only queue ahead of other kernels' loads."""
_REGIONS = tl.constexpr(2**14 - 1)
"""Of the table. Leaving rows sort by theirs, then come the entering ones, and last all others."""


@triton.jit
def _rows_and_lines(slots, lines, at, count, rows, line_count):
    """-1 for an entry that is no row, and for a row that has no line."""
    row = tl.load(slots + at, at < count, other=-1).to(tl.int64)
    row = tl.where((row >= 0) & (row < rows), row, -1)
    line = tl.load(lines + row, row >= 0, other=-1).to(tl.int64)
    return row, tl.where(line < line_count, line, -1)


@triton.jit(do_not_specialize=["count", "rows", "line_count"])
def _touch_kernel(slots, lines, stamps, clock, count, rows, line_count, BLOCK: tl.constexpr):
    _, line = _rows_and_lines(slots, lines, program_range(0, BLOCK), count, rows, line_count)
    now = tl.load(clock)
    # Stores to a popular row's line would queue, where loads do not.
    tl.store(stamps + line, now, (line >= 0) & (tl.load(stamps + line, line >= 0) != now))


@triton.jit(do_not_specialize=["count", "rows", "line_count"])
def _bid_kernel(
    slots, lines, stamps, clock, bids, wanted, count, rows, line_count,
    CHOICES: tl.constexpr, KEPT_FOR: tl.constexpr, BLOCK: tl.constexpr,
):
    at, now = program_range(0, BLOCK), tl.load(clock)
    row, line = _rows_and_lines(slots, lines, at, count, rows, line_count)
    misses = (row >= 0) & (line < 0)
    best, least = tl.full((BLOCK,), -1, tl.int64), tl.zeros_like(row) + (now - KEPT_FOR)
    for n in tl.static_range(CHOICES):
        if n == 0:
            choice = row % line_count
        else:
            choice = high_bits(mix((now * CHOICES + n << 32) + row), 32) * line_count >> 32
        stamp = tl.load(stamps + choice, misses)
        is_better = misses & (stamp < least)
        best, least = tl.where(is_better, choice, best), tl.where(is_better, stamp, least)
    tl.atomic_max(bids + best, (at + 1).to(tl.int32), best >= 0, sem="relaxed")
    tl.store(wanted + at, best, at < count)


@triton.jit(do_not_specialize=["count", "rows", "line_count"])
def _award_kernel(
    slots, lines, owners, stamps, clock, bids, wanted, leaving, keys, count, rows, line_count,
    BLOCK: tl.constexpr,
):
    """The entry after the bids counts the lines that are won."""
    at = program_range(0, BLOCK)
    line = tl.load(wanted + at, at < count, other=-1).to(tl.int64)
    wins = tl.load(bids + line, line >= 0, other=0) == at + 1
    row = tl.load(slots + at, wins, other=0).to(tl.int64)
    old = tl.load(owners + line, wins, other=-1).to(tl.int64)
    old = tl.where(old < rows, old, -1)
    tl.debug_barrier()
    tl.store(lines + old, -1, old >= 0)
    tl.store(lines + row, line, wins)
    tl.store(owners + line, row, wins)
    tl.store(stamps + line, tl.load(clock), wins)
    tl.atomic_add(bids + line_count, tl.sum(wins.to(tl.int32)), sem="relaxed")
    tl.store(leaving + at, old, at < count)
    last, size = 2 * _REGIONS + 1, rows // _REGIONS + 1
    tl.store(keys + at, tl.where(wins, tl.maximum(old, 0) // size, last), at < count)
    tl.store(keys + count + at, tl.where(wins, _REGIONS + row // size, last), at < count)


@triton.jit
def _copy(to, to_row, source, row, wanted, WIDTH: tl.constexpr, COLUMNS: tl.constexpr):
    for first in range(0, WIDTH, COLUMNS):
        column = first + tl.arange(0, COLUMNS)[None, :]
        inside = wanted & (column < WIDTH)
        tile = tl.load(source + row * WIDTH + column, inside)
        tl.store(to + to_row * WIDTH + column, tile, inside)


@triton.jit(do_not_specialize=["line_count"])
def _stash_kernel(
    cache, cache_state, stash, stash_state, order, wanted, bids, line_count,
    DIM: tl.constexpr, STATE: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr, STATE_COLUMNS: tl.constexpr,
):
    """Frees the won lines, so that rows can cross the bus both ways at once."""
    moves = tl.load(bids + line_count)
    for first in range(tl.program_id(0) * ROWS, moves, tl.num_programs(0) * ROWS):
        at = block_range(first, ROWS)[:, None]
        line = tl.load(wanted + tl.load(order + at, at < moves), at < moves).to(tl.int64)
        _copy(stash, at, cache, line, at < moves, DIM, COLUMNS)
        if cache_state is not None:
            _copy(stash_state, at, cache_state, line, at < moves, STATE, STATE_COLUMNS)


@triton.jit
def _move(
    home, cache, stash, slots, order, wanted, leaving, moves, count,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):
    for first in range(tl.program_id(0) * ROWS, moves, tl.num_programs(0) * ROWS):
        at = block_range(first, ROWS)[:, None]
        old = tl.load(leaving + tl.load(order + at, at < moves), at < moves, other=-1).to(tl.int64)
        entry = tl.load(order + moves + at, at < moves) - count
        new, line = tl.load(slots + entry, at < moves), tl.load(wanted + entry, at < moves)
        _copy(home, old, stash, at, old >= 0, WIDTH, COLUMNS)
        _copy(cache, line.to(tl.int64), home, new.to(tl.int64), at < moves, WIDTH, COLUMNS)


@triton.jit(do_not_specialize=["count", "line_count"])
def _move_kernel(
    weight, state, cache, cache_state, stash, stash_state, slots, order, wanted, leaving, bids,
    count, line_count, DIM: tl.constexpr, STATE: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr, STATE_COLUMNS: tl.constexpr,
):
    moves = tl.load(bids + line_count)
    if tl.program_id(1) == 0:
        _move(weight, cache, stash, slots, order, wanted, leaving, moves, count, DIM, ROWS, COLUMNS)
    elif state is not None:
        _move(
            state, cache_state, stash_state, slots, order, wanted, leaving, moves, count,
            STATE, ROWS, STATE_COLUMNS,
        )


def forward(
    weight: Tensor, cache: Tensor, lines: Tensor, owners: Tensor, stamps: Tensor, slots: Tensor,
    clock: Tensor, state: Tensor | None, cache_state: Tensor | None,
) -> None:
    """All but `slots` are contiguous."""
    slots, count, line_count = packed(slots), slots.shape[0], cache.shape[0]
    grid, sizes = (ceil_div(count, _BLOCK),), (count, weight.shape[0], line_count)
    bids = slots.new_zeros(line_count + 1, dtype=torch.int32)
    wanted, leaving = bids.new_empty(count), bids.new_empty(count)
    keys = bids.new_empty(2 * count, dtype=torch.int16)
    launch(
        _touch_kernel, grid, slots, lines, stamps, clock, *sizes, BLOCK=_BLOCK, writes=["stamps"]
    )
    launch(
        _bid_kernel, grid, slots, lines, stamps, clock, bids, wanted, *sizes,
        CHOICES=CHOICES, KEPT_FOR=KEPT_FOR, BLOCK=_BLOCK, writes=["bids", "wanted"],
    )
    launch(
        _award_kernel, grid, slots, lines, owners, stamps, clock, bids, wanted, leaving, keys,
        *sizes, BLOCK=_BLOCK, writes=["lines", "owners", "stamps", "bids", "leaving", "keys"],
    )
    order, most = packed(keys.sort().indices), torch.sym_min(count, line_count)
    stash = cache.new_empty(most, cache.shape[1])
    stash_state = None if state is None else state.new_empty(most, state.shape[1])
    dim, width = int(weight.shape[1]), 0 if state is None else int(state.shape[1])
    columns, state_columns = (min(power_of_two(n), 256) for n in (dim, width))
    tiles = {"DIM": dim, "STATE": width, "COLUMNS": columns, "STATE_COLUMNS": state_columns}
    tiles["ROWS"] = min(_MOVED_ELEMENTS // columns, 128)
    launch(
        _stash_kernel, (8 * multiprocessors(slots.device),),
        cache, cache_state, stash, stash_state, order, wanted, bids, line_count,
        writes=given(stash=stash, stash_state=stash_state), **tiles,
    )
    launch(
        _move_kernel, (min(_MOVERS, multiprocessors(slots.device)), 1 if state is None else 2),
        weight, state, cache, cache_state, stash, stash_state, slots, order, wanted, leaving, bids,
        count, line_count,
        writes=given(weight=weight, state=state, cache=cache, cache_state=cache_state), **tiles,
    )
