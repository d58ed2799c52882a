"""Tile schedulers: which tile of work a program takes. They change the order, never a result.

Programs start in the order of their ids. A *flat* kernel has a program for each tile. A
*persistent* one has about one for each multiprocessor, which walks `persistent_tiles`.
"""

from typing import Any

from opsreg._triton import tl, triton
from opsreg.kernels.arithmetic import clamp
from opsreg.kernels.jagged.search import span

_CHUNK, _BLOCK = 512, 16
CHUNK, BLOCK = tl.constexpr(_CHUNK), tl.constexpr(_BLOCK)
"""`jagged_tiles` orders CHUNK sequences at a time, and a program of it lists BLOCK tiles."""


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


def jagged_tile_count(rows: Any, batch: Any, tile: int) -> tuple[Any, Any]:
    """How many tiles `jagged_tiles` numbers, idle ones too, and how many programs list them."""
    tiles = rows // tile + batch + 2 + _BLOCK * ((batch + 1) // _CHUNK)
    return tiles, (tiles + _BLOCK - 1) // _BLOCK


@triton.jit
def _first_program(offsets, rows, chunk, size):
    start = clamp(tl.load(offsets + chunk * CHUNK - 1, chunk > 0, other=0).to(tl.int64), 0, rows)
    return start // (size * BLOCK) + chunk * (CHUNK // BLOCK + 1)


@triton.jit
def jagged_tiles(offsets, batch, rows, size, LAST_FIRST: tl.constexpr):
    """This program's BLOCK tiles of `size` rows: each one's sequence and first position there.

    Sequences run from -1 to `batch`, as in `span`, and an idle tile's position is negative. The
    grid follows the row count, so needs no bound on the lengths. A sequence's tiles stay together
    for the cache, and long sequences go first, so that the card does not end on one.
    """
    chunk = tl.zeros((), tl.int64)
    remaining = (tl.cast(batch, tl.int32) + 1) // CHUNK + 1
    while remaining > 1:
        middle = chunk + remaining // 2
        reached = _first_program(offsets, rows, middle, size) <= tl.program_id(0)
        chunk = tl.where(reached, middle, chunk)
        remaining -= remaining // 2
    slot = tl.arange(0, CHUNK)
    sequence = chunk * CHUNK - 1 + slot
    _, length = span(offsets, tl.minimum(sequence, batch), batch, rows)
    count = tl.where(sequence <= batch, tl.cdiv(length, size), 0).to(tl.int32)

    # Four classes of length order the work about as well as a sort.
    most, level = tl.max(count), tl.arange(0, 4)[:, None]
    own = (count <= most // 2).to(tl.int32) + (count <= most // 4) + (count <= most // 8)
    before = tl.cumsum(tl.where(own[None, :] == level, count[None, :], 0), 1)
    totals = tl.max(before, 1)[:, None]
    end = tl.sum(
        tl.where(own[None, :] == level, before, tl.where(own[None, :] > level, totals, 0)), 0
    )

    program = (tl.program_id(0) - _first_program(offsets, rows, chunk, size)).to(tl.int32)
    after = end[None, :] - 1 - (program * BLOCK + tl.arange(0, BLOCK))[:, None]
    found = (after >= 0) & (after < count[None, :])
    index = after if LAST_FIRST else count[None, :] - 1 - after
    owner = tl.max(tl.where(found, slot[None, :], 0), 1)
    return chunk * CHUNK - 1 + owner, tl.max(tl.where(found, index, -1), 1).to(tl.int64) * size
