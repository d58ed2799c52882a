"""Reads a sequence's rows from a paged cache. Whatever the table holds, reads stay in the cache."""

from typing import Any, NamedTuple

from torch import Tensor

from opsreg._triton import tl, triton
from opsreg.kernels.launch import packed
from opsreg.kernels.pieces import load_pieces
from opsreg.launching import group


class Paged(NamedTuple):
    """Row j of sequence b is at [table[b, j // P], j % P] of each cache [pages, P, ...]."""

    keys: Tensor
    values: Tensor
    table: Tensor
    lengths: Tensor

    @property
    def capacity(self) -> Any:
        """The rows that the table can list for one sequence."""
        return self.table.shape[1] * self.keys.shape[1]


class Cache(NamedTuple):
    """What a kernel takes of a `Paged`."""

    keys: Any
    entries: Any
    """The values. Triton's own tuples have an attribute of that name."""
    table: Any
    table_width: Any
    pages: Any
    PAGE: tl.constexpr


@triton.jit
def slots_of(table, row, wanted, pages, PAGE: tl.constexpr):
    """The slots of one sequence's rows, and which of those wanted have a page."""
    page = tl.load(table + row // PAGE, wanted, other=-1).to(tl.int64)
    return page * PAGE + row % PAGE, (page >= 0) & (page < pages)


@triton.jit
def slots_of_tile(table, first, pages, PAGE: tl.constexpr, ROWS: tl.constexpr):
    """`slots_of` the rows from a multiple of ROWS on, or if they share a page, of the first."""
    rows = first if PAGE % ROWS == 0 else first + tl.arange(0, ROWS)
    return slots_of(table, rows, True, pages, PAGE)


@triton.jit
def load_cached(
    cache, slot, found, head,
    ROWS: tl.constexpr, HEADS: tl.constexpr, WIDTH: tl.constexpr, SPLIT: tl.constexpr,
):
    """One head of the tile that `slots_of_tile` found."""
    if len(slot.shape) == 0:
        base, rows = cache + (slot * HEADS + head) * WIDTH, tl.arange(0, ROWS)[:, None]
    else:
        base, rows, found = cache + head * WIDTH, slot[:, None], found[:, None]
    return load_pieces(base, rows * (HEADS * WIDTH), found, WIDTH, SPLIT)


@triton.jit
def load_cached_or_new(
    cache, slot, found, base, stride, new_row, new_rows, head,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, SPLIT: tl.constexpr,
):
    """Each row from its slot of the cache, or from `new_row` 0 on from the call's own rows."""
    is_new = (new_row >= 0)[:, None]
    in_cache = cache + (slot[:, None] * HEADS + head) * WIDTH
    rows = tl.where(is_new, base + new_row[:, None].to(tl.int64) * stride, in_cache)
    mask = tl.where(is_new, (new_row < new_rows)[:, None], found[:, None])
    return load_pieces(rows, 0, mask, WIDTH, SPLIT)


def cache_of(paged: Paged | None) -> Cache | None:
    if paged is None:
        return None
    sizes = paged.table.shape[1], paged.keys.shape[0], int(paged.keys.shape[1])
    return group(Cache, *map(packed, paged[:3]), *sizes)
