"""From a tile of keys to its rows in the cache."""

from opsreg._triton import tl, triton
from opsreg.kernels.arithmetic import clamp
from opsreg.kernels.pieces import load_pieces


@triton.jit
def _page(at, wanted):
    return clamp(tl.load(at, wanted, other=-1), -1, 2**31 - 1).to(tl.int32)


@triton.jit
def list_pages(table, first, high, PAGE: tl.constexpr, ROWS: tl.constexpr):
    """Of ROWS keys from `first`: a tuple of their few pages, or of one column with each key's."""
    if PAGE % ROWS == 0 or (ROWS % PAGE == 0 and ROWS // PAGE <= 8):
        listed = ()
        for n in tl.static_range((ROWS + PAGE - 1) // PAGE):
            listed += (_page(table + first // PAGE + n, first + n * PAGE < high),)
        return listed
    else:
        key = first + tl.arange(0, ROWS)[:, None]
        return (_page(table + key // PAGE, key < high),)


@triton.jit
def locate(listed, first, pages, PAGE: tl.constexpr, ROWS: tl.constexpr):
    """Each key's page and row there, and whether that page exists. ROWS divides `first`."""
    within, page = tl.arange(0, ROWS)[:, None], listed[0]
    for later in tl.static_range(1, len(listed)):
        page = tl.where(within >= later * PAGE, listed[later], page)
    if PAGE % ROWS == 0:
        row = first % PAGE + within
    else:
        row = (within if ROWS % PAGE == 0 else first + within) % PAGE
    page = page.to(tl.uint32)
    return page.to(tl.int64), row.to(tl.int64), page < pages.to(tl.uint32)


@triton.jit
def load_rows(head, cache, page, row, found, SPLIT: tl.constexpr):
    """In pieces. `head` points to one head of `cache`, a `Pages`."""
    at = page * cache.PAGE_STRIDE + row * cache.ROW_STRIDE
    return load_pieces(head, at, found, cache.WIDTH, SPLIT)


@triton.jit
def tile_source(head, cache, pages, PAGE: tl.constexpr, TMA: tl.constexpr, BLOCK: tl.constexpr):
    """What `whole_tile` loads from."""
    if TMA:
        return tl.make_tensor_descriptor(
            head, [pages, PAGE, cache.WIDTH], [cache.PAGE_STRIDE, cache.ROW_STRIDE, 1],
            [1, BLOCK, cache.WIDTH],
        )
    else:
        return head


@triton.jit
def whole_tile(
    source, cache, tile, PAGE: tl.constexpr, SPLIT: tl.constexpr, TMA: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """In pieces, with whatever its slots hold."""
    listed, first, pages = tile
    if TMA:
        return (tl.reshape(source.load([listed[0], first % PAGE, 0]), (BLOCK, cache.WIDTH)),)
    else:
        page, row, found = locate(listed, first, pages, PAGE, BLOCK)
        return load_rows(source, cache, page, row, found, SPLIT)
