"""Where a paged cache keeps each row. Nothing here reads a value on the host."""

import torch
from torch import Tensor

from opsreg.ops.jagged.rows import locate, take


def slots_at(cache: Tensor, page: Tensor, position: Tensor) -> Tensor:
    """The slot of a sequence's row that is in `page`, or -1 if the cache has no such page."""
    page, (pages, page_size) = page.long(), cache.shape[:2]
    return torch.where((page >= 0) & (page < pages), page * page_size + position % page_size, -1)


def slots_of(
    cache: Tensor, page_table: Tensor, offsets: Tensor, rows: int, starts: Tensor | None = None
) -> Tensor:
    """The slot of each row of a jagged tensor, or -1 where it has no sequence or no page.

    Sequence b's first row is at position `starts[b]`, by default 0.
    """
    sequence, position, owned = locate(offsets, rows)
    if starts is not None:
        position = position + take(starts, sequence, owned)
    column, width = position // cache.shape[1], page_table.shape[1]
    listed = owned & (column >= 0) & (column < width)
    page = take(page_table.flatten(), sequence * width + column, listed, -1)
    return slots_at(cache, page, position)


def read(cache: Tensor, slots: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """The rows at `slots`, and zeros for a slot outside the cache."""
    pages, page_size = cache.shape[:2]
    inside = (slots >= 0) & (slots < pages * page_size)
    slots = torch.where(inside, slots, 0)
    rows = cache[slots // page_size, slots % page_size].to(dtype)
    return rows.masked_fill(~inside.view(-1, *[1] * (rows.ndim - 1)), 0)


def put(cache: Tensor, slots: Tensor, rows: Tensor) -> None:
    """Writes `rows` [T, ...] to their slots of `cache` [pages, P, ...], where those exist."""
    pages, page_size = cache.shape[:2]
    # No size may depend on data, so a skipped row repeats another's write. One more row, which
    # puts back what slot 0 holds, serves when all are skipped.
    slots = torch.cat([slots, slots.new_zeros(1)]).long()
    inside = (slots >= 0) & (slots < pages * page_size)
    row = torch.arange(slots.shape[0], device=slots.device)
    first = torch.where(inside, row, slots.shape[0]).min()
    source = torch.where(inside, row, first)[:-1]
    place = slots[source] // page_size, slots[source] % page_size
    cache[place] = torch.cat([rows, cache[0, :1]])[source]
