"""From a tile of keys to its rows in a paged cache. Whatever the table holds, reads stay there."""

from typing import Any, NamedTuple

from torch import Tensor

from opsreg._triton import tl, triton
from opsreg.kernels.arithmetic import clamp, multiple
from opsreg.kernels.launch import is_multiple, packed, unit_stride
from opsreg.kernels.pieces import load_pieces
from opsreg.launching import group


class Cache(NamedTuple):
    """[pages, PAGE, heads, WIDTH], over adjacent columns."""

    start: Any
    head_stride: Any
    UNIT: tl.constexpr
    """It divides `head_stride`."""
    PAGE_STRIDE: tl.constexpr
    ROW_STRIDE: tl.constexpr
    PAGE: tl.constexpr
    WIDTH: tl.constexpr


class PageTable(NamedTuple):
    """[batch, columns]. Key j of sequence b is at [table[b, j // PAGE], j % PAGE] of a `Cache`."""

    start: Any
    columns: Any
    pages: Any
    """How many a cache has."""


def cache_of(x: Tensor | None) -> Cache | None:
    if x is None:
        return None
    x = unit_stride(x)
    head_stride = 0 if int(x.shape[2]) == 1 else x.stride(2)
    unit = next((n for n in (16, 8, 4, 2) if is_multiple(head_stride, n)), 1)
    return group(Cache, x, head_stride, unit, *map(int, (*x.stride()[:2], x.shape[1], x.shape[3])))


def table_of(table: Tensor, keys: Tensor) -> PageTable:
    return PageTable(packed(table), table.shape[1], keys.shape[0])


def scales_of(*scales: Tensor | None) -> tuple[Any, ...]:
    """Each has a number for each head."""
    return tuple((x, 0 if x is None else x.stride(0)) for x in scales)


@triton.jit
def scale_of(scale, head):
    if scale[0] is None:
        return 1.0
    else:
        return tl.load(scale[0] + head * tl.cast(scale[1], tl.int64)).to(tl.float32)


@triton.jit
def head_of(cache, head):
    return cache.start + head * multiple(cache.head_stride, cache.UNIT)


@triton.constexpr_function
def _divides(a, b):
    """Triton's interpreter cannot take a plain number modulo a group's constant."""
    return b % a == 0


@triton.jit
def page_at(at, wanted):
    return clamp(tl.load(at, wanted, other=-1), -1, 2**31 - 1).to(tl.int32)


@triton.jit
def list_pages(table, first, high, PAGE: tl.constexpr, ROWS: tl.constexpr):
    """Of ROWS keys from `first`: a tuple of their few pages, or of one column with each key's."""
    if _divides(ROWS, PAGE) or (_divides(PAGE, ROWS) and ROWS // PAGE <= 8):
        listed = ()
        for n in tl.static_range((ROWS + PAGE - 1) // PAGE):
            listed += (page_at(table + first // PAGE + n, first + n * PAGE < high),)
        return listed
    else:
        key = first + tl.arange(0, ROWS)[:, None]
        return (page_at(table + key // PAGE, key < high),)


@triton.jit
def locate(listed, first, pages, PAGE: tl.constexpr, ROWS: tl.constexpr):
    """Each key's page and row there, and whether that page exists. ROWS divides `first`."""
    within, page = tl.arange(0, ROWS)[:, None], listed[0]
    for later in tl.static_range(1, len(listed)):
        page = tl.where(within >= later * PAGE, listed[later], page)
    if _divides(ROWS, PAGE):
        row = tl.cast(first, tl.int32) // ROWS % (PAGE // ROWS) * ROWS + within
    else:
        row = (within if _divides(PAGE, ROWS) else first + within) % PAGE
    page = page.to(tl.uint32)
    return page.to(tl.int64), row.to(tl.int64), page < tl.cast(pages, tl.uint32)


@triton.jit
def load_rows(head, cache, page, row, found, SPLIT: tl.constexpr):
    """In pieces. `head` is `head_of` the cache."""
    pages = head + page * cache.PAGE_STRIDE
    return load_pieces(pages, row * cache.ROW_STRIDE, found, cache.WIDTH, SPLIT)


@triton.jit
def tile_source(head, cache, pages, TMA: tl.constexpr, BLOCK: tl.constexpr):
    """What `whole_tile` loads from."""
    if TMA:
        return tl.make_tensor_descriptor(
            head, [pages, cache.PAGE, cache.WIDTH], [cache.PAGE_STRIDE, cache.ROW_STRIDE, 1],
            [1, BLOCK, cache.WIDTH],
        )
    else:
        return head


@triton.jit
def whole_tile(source, cache, tile, SPLIT: tl.constexpr, TMA: tl.constexpr, BLOCK: tl.constexpr):
    """In pieces, with whatever its slots hold."""
    listed, first, pages = tile
    if TMA:
        row = tl.cast(first, tl.int32) % cache.PAGE
        return (tl.reshape(source.load([listed[0], row, 0]), (BLOCK, cache.WIDTH)),)
    else:
        page, row, found = locate(listed, first, pages, cache.PAGE, BLOCK)
        return load_rows(source, cache, page, row, found, SPLIT)
