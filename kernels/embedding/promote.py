"""Brings rows from host memory into a cache on the GPU, and sends the rows that they displace back.

Nothing is sorted. Each missing row bids for a line, and the last entry that bids for it wins.
"""

import torch
from torch import Tensor

from opsreg._triton import tl, triton
from opsreg.kernels.arithmetic import block_range, program_range
from opsreg.kernels.embedding.hashing import high_bits, mix
from opsreg.kernels.launch import ceil_div, multiprocessors, packed, power_of_two
from opsreg.launching import launch

CHOICES, KEPT_FOR = 4, 2
"""How many lines a row chooses among, and for how many ticks of the clock a used line is safe."""
_BLOCK, _MOVED_ELEMENTS = 512, 2048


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
    slots, lines, owners, stamps, clock, bids, wanted, moves, count, rows, line_count,
    BLOCK: tl.constexpr,
):
    """Lists each won line with the row that leaves it. The entry after the bids counts them."""
    at = program_range(0, BLOCK)
    line = tl.load(wanted + at, at < count, other=-1).to(tl.int64)
    wins = tl.load(bids + line, line >= 0, other=0) == at + 1
    row, old = tl.load(slots + at, wins, other=0), tl.load(owners + line, wins, other=-1)
    old = tl.where(old < rows, old, -1)
    tl.debug_barrier()
    tl.store(lines + old, -1, old >= 0)
    tl.store(lines + row, line, wins)
    tl.store(owners + line, row, wins)
    tl.store(stamps + line, tl.load(clock), wins)
    ranks = tl.cumsum(wins.to(tl.int32), 0)
    before = tl.atomic_add(bids + line_count, tl.max(ranks), sem="relaxed").to(tl.int64)
    place = before + ranks - 1
    tl.store(moves + 2 * place, line, wins)
    tl.store(moves + 2 * place + 1, old, wins)


@triton.jit
def _exchange(home, cache, line, new, old, WIDTH: tl.constexpr, COLUMNS: tl.constexpr):
    for first in range(0, WIDTH, COLUMNS):
        column = first + tl.arange(0, COLUMNS)[None, :]
        comes, goes = (line >= 0) & (column < WIDTH), (old >= 0) & (column < WIDTH)
        coming = tl.load(home + new * WIDTH + column, comes)
        tl.store(home + old * WIDTH + column, tl.load(cache + line * WIDTH + column, goes), goes)
        tl.debug_barrier()
        tl.store(cache + line * WIDTH + column, coming, comes)


@triton.jit(do_not_specialize=["line_count"])
def _move_kernel(
    weight, state, cache, cache_state, owners, bids, moves, line_count,
    DIM: tl.constexpr, STATE: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr, STATE_COLUMNS: tl.constexpr,
):
    count = tl.load(bids + line_count)
    for first in range(tl.program_id(0) * ROWS, count, tl.num_programs(0) * ROWS):
        at = block_range(first, ROWS)[:, None]
        line = tl.load(moves + 2 * at, at < count, other=-1).to(tl.int64)
        old = tl.load(moves + 2 * at + 1, at < count, other=-1).to(tl.int64)
        new = tl.load(owners + line, line >= 0, other=0).to(tl.int64)
        _exchange(weight, cache, line, new, old, DIM, COLUMNS)
        if state is not None:
            _exchange(state, cache_state, line, new, old, STATE, STATE_COLUMNS)


def forward(
    weight: Tensor, cache: Tensor, lines: Tensor, owners: Tensor, stamps: Tensor, slots: Tensor,
    clock: Tensor, state: Tensor | None, cache_state: Tensor | None,
) -> None:
    """All but `slots` are contiguous."""
    slots, count, line_count = packed(slots), slots.shape[0], cache.shape[0]
    grid, sizes = (ceil_div(count, _BLOCK),), (count, weight.shape[0], line_count)
    bids = slots.new_zeros(line_count + 1, dtype=torch.int32)
    wanted, moves = bids.new_empty(count), bids.new_empty(2 * count + 2)
    launch(
        _touch_kernel, grid, slots, lines, stamps, clock, *sizes, BLOCK=_BLOCK, writes=["stamps"]
    )
    launch(
        _bid_kernel, grid, slots, lines, stamps, clock, bids, wanted, *sizes,
        CHOICES=CHOICES, KEPT_FOR=KEPT_FOR, BLOCK=_BLOCK, writes=["bids", "wanted"],
    )
    launch(
        _award_kernel, grid, slots, lines, owners, stamps, clock, bids, wanted, moves, *sizes,
        BLOCK=_BLOCK, writes=["lines", "owners", "stamps", "bids", "moves"],
    )
    dim, width = int(weight.shape[1]), 0 if state is None else int(state.shape[1])
    columns, state_columns = (min(power_of_two(n), 256) for n in (dim, width))
    # One program on each multiprocessor fills the bus, and leaves the rest of it to other work.
    launch(
        _move_kernel, (multiprocessors(slots.device),),
        weight, state, cache, cache_state, owners, bids, moves, line_count,
        DIM=dim, STATE=width, ROWS=min(_MOVED_ELEMENTS // columns, 128),
        COLUMNS=columns, STATE_COLUMNS=state_columns,
        writes=["weight", "cache", *([] if state is None else ["state", "cache_state"])],
    )
