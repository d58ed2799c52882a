"""Tile schedulers: which tile of work a program takes. They change the order, never a result.

Programs start in the order of their ids. A *flat* kernel has a program for each tile. A
*persistent* one has about one for each multiprocessor, which walks `persistent_tiles`.
"""

from opsreg._triton import tl, triton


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
