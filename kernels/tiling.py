"""The tile planner of attention over jagged rows. It needs no bound on the lengths.

A small kernel, with a program for each sequence, fills a *schedule*: a table with a row for each
tile. The attention kernel then starts without a search. What a row holds is that kernel's choice.
"""

from typing import Any

import torch
from torch import Tensor

from opsreg._triton import tl, triton
from opsreg.kernels.arithmetic import clamp

_CHUNK = tl.constexpr(512)
"""`jagged_tiles` orders this many sequences at a time."""


def new_schedule(offsets: Tensor, rows: Any, tile_size: int, columns: int) -> Tensor:
    """With a row for each tile that `jagged_tiles` numbers."""
    return offsets.new_empty(rows // tile_size + offsets.shape[0] + 1, columns, dtype=torch.int64)


@triton.jit
def write_tiles(schedule, tile, stop, fields, columns):
    for n in tl.static_range(len(fields)):
        tl.store(schedule + tile * columns + n, fields[n], tile < stop)


@triton.jit
def _tiles_before(sequences, sequence, log_size, HEADS: tl.constexpr):
    """In the batch's own order. A sequence has room for its rows, and at most one idle tile."""
    offsets, batch, rows = sequences
    start = tl.load(offsets + sequence, (sequence >= 0) & (sequence <= batch), other=0)
    start = tl.where(sequence <= batch, clamp(start.to(tl.int64), 0, rows), rows)
    return (start * HEADS >> log_size) + tl.minimum(sequence, batch + 1) + 1


@triton.jit
def _tiles_of(sequences, sequence, log_size, HEADS: tl.constexpr):
    start = _tiles_before(sequences, sequence, log_size, HEADS)
    stop = _tiles_before(sequences, sequence + 1, log_size, HEADS)
    return tl.maximum(stop - start, 0).to(tl.int32)


@triton.jit
def jagged_tiles(offsets, sequence, batch, rows, log_size, HEADS: tl.constexpr = 1):
    """The start and stop of the numbers of a sequence's tiles, each of 2^log_size rows.

    Where HEADS heads share a tile, each of them counts as a row. Sequences run from -1 to `batch`,
    as in `span`. A sequence's tiles stay together for the cache, and long sequences go first, so
    that the card does not end on one. Whatever the offsets hold, each number belongs to exactly
    one sequence.
    """
    sequences = offsets, batch, rows
    chunk, slot = (sequence + 1) // _CHUNK, tl.arange(0, _CHUNK)
    others = chunk * _CHUNK - 1 + slot
    count = _tiles_of(sequences, others, log_size, HEADS)
    own = _tiles_of(sequences, sequence, log_size, HEADS)
    earlier = (count > own) | ((count == own) & (others < sequence))
    start = tl.sum(tl.where(earlier, count, 0).to(tl.int64))

    # The most before any chunk so far, since offsets that fall would make chunks overlap.
    chunk_start = tl.zeros((), tl.int64)
    for first in range(1, chunk + 1, _CHUNK):
        firsts = tl.minimum(first + slot, chunk) * _CHUNK - 1
        before = _tiles_before(sequences, firsts, log_size, HEADS)
        chunk_start = tl.maximum(chunk_start, tl.max(before))
    chunk_stop = _tiles_before(sequences, (chunk + 1) * _CHUNK - 1, log_size, HEADS)
    return chunk_start + start, tl.minimum(chunk_start + start + own, chunk_stop)
