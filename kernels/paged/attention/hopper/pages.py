"""A producer's gathering of pages by TMA, in *boxes* of keys that each lie in one page.

A cache counts as jagged rows, so what lies past a box's last key reads as zero, whatever it holds.
Where a window begins inside a box, that box's keys move up to its top.
"""

from typing import Any, NamedTuple

from torch import Tensor

from opsreg._triton import gl, gluon, hopper
from opsreg.kernels.hopper import jagged, rings
from opsreg.kernels.jagged.rows import Rows
from opsreg.kernels.launch import hint, is_describable
from opsreg.kernels.paged.pages import page_at, table_of
from opsreg.launching import group

LEAST_BOX = 16
COLUMNS = gl.constexpr(64)
"""Of a box, in 16 bits. Two FP8s count as one."""


class Pages(NamedTuple):
    table: Any
    PAGE: gl.constexpr
    PAGE_ROWS: gl.constexpr
    """From one page's first row to the next one's."""
    BOX: gl.constexpr
    STEP: gl.constexpr
    """The keys of a slot."""


def can_gather(*caches: Tensor) -> bool:
    if not all(map(is_describable, caches)):
        return False
    rows = _page_rows(caches[0])
    are_rows = all(int(x.stride(0)) == rows * int(x.stride(1)) for x in caches)
    return are_rows and (hint(caches[0].shape[0]) + 1) * max(rows, int(caches[0].shape[1])) < 2**30


def _page_rows(cache: Tensor) -> int:
    return int(cache.stride(0)) // int(cache.stride(1))


def pages_of(table: Tensor, cache: Tensor, step: int) -> Pages:
    page = int(cache.shape[1])
    box = min(page & -page, step)
    return group(Pages, table_of(table, cache), page, _page_rows(cache), box, step)


def rows_of(cache: Tensor) -> Rows:
    return Rows(cache, *cache.stride()[1:3])


@gluon.jit
def describe(cache, pages, HEADS: gl.constexpr, WIDTH: gl.constexpr):
    if cache.start.dtype.element_ty.is_fp8():
        start = cache.start.to(gl.pointer_type(gl.int16), bitcast=True)
        pairs = Rows(start, cache.row_stride // 2, cache.head_stride // 2)
        return jagged.describe(pairs, HEADS, WIDTH // 2, pages.BOX, COLUMNS)
    else:
        return jagged.describe(cache, HEADS, WIDTH, pages.BOX, COLUMNS)


@gluon.jit
def _boxes(pages, first):
    """The first key of each box of a step, in a lane of its own."""
    lane = gl.arange(0, 32, gl.BlockedLayout([1], [32], [1], [0]))
    return first + lane * pages.BOX, lane


@gluon.jit
def look_up(pages, sequence, first, high):
    """The pages of the step from key `first` on, which BOX divides."""
    key, lane = _boxes(pages, first)
    at = pages.table.start + sequence.to(gl.int64) * pages.table.columns + key // pages.PAGE
    return page_at(at, (key < high) & (lane < pages.STEP // pages.BOX))


@gluon.jit
def locate(pages, page, first, low, high):
    """The first row of each box, and how many it has, of the keys from `low` up to `high`."""
    key, lane = _boxes(pages, first)
    start, exists = gl.maximum(key, low), (page >= 0) & (page < pages.table.pages)
    count = gl.where(exists, gl.maximum(gl.minimum(key + pages.BOX, high) - start, 0), 0)
    row = gl.where(exists, page * pages.PAGE_ROWS + start % pages.PAGE, 0)
    boxes = ()
    for n in gl.static_range(pages.STEP // pages.BOX):
        boxes += ((gl.max(gl.where(lane == n, row, 0)), gl.max(gl.where(lane == n, count, 0))),)
    return boxes


@gluon.jit
def gather(slots, turn, full, descriptor, boxes, head, column=0):
    """Starts to fill a slot with the columns from `column` on."""
    ACROSS: gl.constexpr = slots.shape[2] // COLUMNS
    places = rings.as_boxes(slots, slots.shape[1] // len(boxes))
    first = turn % slots.shape[0] * (ACROSS * len(boxes))
    for n in gl.static_range(len(boxes)):
        for m in gl.static_range(ACROSS):
            corner = jagged.corner(descriptor, head, *boxes[n], column + m * COLUMNS)
            place = places.index(first + (m * len(boxes) + n))
            hopper.tma.async_copy_global_to_shared(descriptor, corner, full, place)


@gluon.jit
def keys_of_step(pages, first, low, LAYOUT: gl.constexpr, WINDOWED: gl.constexpr):
    """Which key each row of a slot has, counted from `first`. A row with none has STEP."""
    key = gl.arange(0, pages.STEP, LAYOUT)
    if WINDOWED:
        moved = key + gl.maximum(low - first, 0)
        key = gl.where(key < pages.BOX, gl.where(moved < pages.BOX, moved, pages.STEP), key)
    return key
