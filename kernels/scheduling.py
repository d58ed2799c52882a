"""Tile schedulers: which tile of work a program takes. They change the order, never a result.

Programs start in the order of their ids. A *flat* kernel has a program for each tile. A
*persistent* one has about one for each multiprocessor, which walks `persistent_tiles`.
"""

from typing import Any

from opsreg._triton import tl, triton
from opsreg.kernels.arithmetic import clamp

CHUNK = tl.constexpr(512)
"""`jagged_tiles` orders this many sequences at a time."""


@triton.jit
def persistent_tiles(tiles):
    """The start, stop and step of this program's tiles. On a flat grid that is one tile."""
    return tl.program_id(0), tiles, tl.num_programs(0)


@triton.jit
def swizzled(tile, row_tiles, column_tiles, SWIZZLE: tl.constexpr, ALONG_ROWS: tl.constexpr):
    """A tile's (row, column), so that programs that run together share operands in the cache.

    Tiles go in panels of SWIZZLE columns, down one panel and up the next. Without ALONG_ROWS, rows
    and columns change places.
    """
    length = row_tiles if ALONG_ROWS else column_tiles
    breadth = column_tiles if ALONG_ROWS else row_tiles
    panel, within = tile // (length * SWIZZLE), tile % (length * SWIZZLE)
    width = tl.minimum(breadth - panel * SWIZZLE, SWIZZLE)
    along, across = within // width, panel * SWIZZLE + within % width
    along = tl.where(panel % 2 == 1, length - 1 - along, along)
    return (along if ALONG_ROWS else across), (across if ALONG_ROWS else along)


def jagged_tile_count(rows: Any, batch: Any, tile: int) -> Any:
    """How many tiles `jagged_tiles` numbers. That needs no bound on the lengths."""
    return rows // tile + batch + 2


@triton.jit
def _tiles_before(offsets, sequence, batch, rows, log_size):
    """In the batch's own order. A sequence has room for its rows, and at most one idle tile."""
    start = tl.load(offsets + sequence, (sequence >= 0) & (sequence <= batch), other=0)
    start = tl.where(sequence <= batch, clamp(start.to(tl.int64), 0, rows), rows)
    return (start >> log_size) + tl.minimum(sequence, batch + 1) + 1


@triton.jit
def _tiles_of(offsets, sequence, batch, rows, log_size):
    start = _tiles_before(offsets, sequence, batch, rows, log_size)
    stop = _tiles_before(offsets, sequence + 1, batch, rows, log_size)
    return tl.maximum(stop - start, 0).to(tl.int32)


@triton.jit
def jagged_tiles(offsets, sequence, batch, rows, log_size):
    """The start and stop of the numbers of a sequence's tiles, each of 2^log_size rows.

    Sequences run from -1 to `batch`, as in `span`. A sequence's tiles stay together for the cache,
    and long sequences go first, so that the card does not end on one. Whatever the offsets hold,
    each number belongs to exactly one sequence.
    """
    chunk, slot = (sequence + 1) // CHUNK, tl.arange(0, CHUNK)
    others = chunk * CHUNK - 1 + slot
    count = _tiles_of(offsets, others, batch, rows, log_size)
    own = _tiles_of(offsets, sequence, batch, rows, log_size)
    earlier = (count > own) | ((count == own) & (others < sequence))
    start = tl.sum(tl.where(earlier, count, 0).to(tl.int64))

    # The most before any chunk so far, since offsets that fall would make chunks overlap.
    chunk_start = tl.zeros((), tl.int64)
    for first in range(1, chunk + 1, CHUNK):
        firsts = tl.minimum(first + slot, chunk) * CHUNK - 1
        before = _tiles_before(offsets, firsts, batch, rows, log_size)
        chunk_start = tl.maximum(chunk_start, tl.max(before))
    chunk_stop = _tiles_before(offsets, (chunk + 1) * CHUNK - 1, batch, rows, log_size)
    return chunk_start + start, tl.minimum(chunk_start + start + own, chunk_stop)
