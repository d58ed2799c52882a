"""The rows that belong to a table's slots: reading them, and giving them first values."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from opsreg.declare import op
from opsreg.errors import ArgumentError
from opsreg.kernels.embedding import gather, update
from opsreg.kernels.embedding.hashing import first_rows
from opsreg.ops.expect import FLOATS, INTEGERS, KERNEL_FLOATS, Shapes, at_least, fits_int32
from opsreg.ops.jagged.rows import locate, take
from opsreg.ops.paged.rows import put
from opsreg.ops.ranges import wide
from opsreg.registry.entry import Bound
from opsreg.registry.requirements import at_most, contiguous, dtypes, gpu

READABLE = [gpu(), dtypes(*KERNEL_FLOATS), at_most("weight", -1, update.WIDEST)]
WRITABLE = [*READABLE, contiguous("weight", "state", "cache", "cache_state")]
WRITTEN = ("weight", "state", "cache", "cache_state")


@op("opsreg::embedding_gather", jagged={"offsets": "slots"})
def embedding_gather(
    weight: Tensor,
    slots: Tensor,
    offsets: Tensor | None = None,
    *,
    seeds: Tensor | None = None,
    bound: float = 0.0,
) -> Tensor:
    """The rows `slots` [N] of `weight` [..., D], counted over its leading axes. -1 gives zeros.

    With `seeds` [N], -1 gives instead the row that `embedding_reset` makes of them and `bound`. Any
    other slot that does not exist gives NaN.
    With `offsets` [B + 1] each bag's rows are summed, which gives [B, D]. The gradient is dense, so
    a large table is trained by `embedding_update` instead.
    """
    weight = weight.flatten(0, -2)
    is_outside = ((slots < 0) | (slots >= weight.shape[0]))[:, None]
    if weight.shape[0] == 0:
        weight = torch.cat([weight, weight.new_zeros(1, weight.shape[1])])
    rows = weight.index_select(0, slots.long().clamp(0, weight.shape[0] - 1))
    return completed(rows.masked_fill(is_outside, torch.nan), slots, offsets, seeds, bound)


def completed(
    rows: Tensor, slots: Tensor, offsets: Tensor | None, seeds: Tensor | None, bound: float
) -> Tensor:
    """With the rows of slot -1 filled in, and each bag's summed."""
    missing = 0 if seeds is None else first_rows(seeds, rows.shape[1], bound, rows.dtype)
    rows = torch.where((slots == -1)[:, None], missing, rows)
    if offsets is None:
        return rows
    bags = offsets.shape[0] - 1
    bag, _, owned = locate(offsets, slots.shape[0])
    sums = rows.new_zeros(bags + 1, rows.shape[1], dtype=wide(rows.dtype))
    sums = sums.index_add(0, torch.where(owned, bag, bags), rows.to(sums.dtype))
    return sums[:bags].to(rows.dtype, copy=True)


@embedding_gather.fake
def _(
    weight: Tensor, slots: Tensor, offsets: Tensor | None, seeds: Tensor | None, bound: float
) -> Tensor:
    shapes = Shapes()
    shapes.expect("weight", weight, "rows columns ...", FLOATS)
    shapes.expect("slots", slots, "entries", INTEGERS)
    shapes.expect("seeds", seeds, "entries", (torch.int64,))
    fits_int32("the number of rows", math.prod(weight.shape[:-1]))
    if offsets is not None:
        shapes.expect_offsets("offsets", offsets)
    return weight.new_empty(shapes["entries" if offsets is None else "batch"], weight.shape[-1])


def slot_bounds(weight: Tensor, slots: Tensor, **_: Any) -> Iterator[Bound]:
    yield Bound("slots", slots, math.prod(weight.shape[:-1]) - 1, "the last slot", least=-1)


embedding_gather.bounds(slot_bounds)
embedding_gather.kernel("triton", requires=READABLE, backward=gather.backward, replay=True)(
    gather.forward
)


@embedding_gather.samples
def _(make: Any) -> Iterator[Any]:
    yield make(3, 4, 25), make.randint(-1, 12, (30,)), make.offsets(3, 0, 19, 1, start=2)
    yield make(7, 520), make.randint(-1, 7, (9,)).int()
    for offsets in (None, make.offsets(9, 0, 21)):
        seeded = {"seeds": make.randint(-(2**62), 2**62, (30,)), "bound": 0.7, "offsets": offsets}
        yield {"weight": make(3, 25), "slots": make.randint(-1, 3, (30,))} | seeded
    yield make(2, 8), (make.randint(0, 20, (300,)) > 0).long()
    yield make(2, 8), make.integers(), make.offsets(0, 0)
    yield make(2, 8), make.integers()
    yield make(0, 8), make.integers(-1, -1)


def lines_of(slots: Tensor, cache: Tensor, lines: Tensor) -> Tensor:
    """-1 for a slot that is no row, or whose row has no line."""
    line = take(lines, slots, (slots >= 0) & (slots < lines.shape[0]), -1).long()
    return torch.where((line >= 0) & (line < cache.shape[0]), line, -1)


def read_rows(home: Tensor, cache: Tensor | None, lines: Tensor | None, slots: Tensor) -> Tensor:
    """From `home` [buckets, size, D], or from the cache. A slot that is no row gives any."""
    buckets, size = home.shape[:2]
    inside = slots.long().clamp(0, buckets * size - 1)
    rows = home[inside // size, inside % size]
    if cache is None or lines is None:
        return rows
    line = lines_of(slots, cache, lines)
    return torch.where(line[:, None] >= 0, cache[line], rows)


def write_rows(
    home: Tensor, cache: Tensor | None, lines: Tensor | None, slots: Tensor, rows: Tensor
) -> None:
    if cache is not None and lines is not None:
        put(cache[None], line := lines_of(slots, cache, lines), rows)
        slots = slots.masked_fill(line >= 0, -1)
    put(home, slots, rows)


@op("opsreg::embedding_reset", mutates=WRITTEN, keep_dtype=("state", "cache_state"))
def embedding_reset(
    weight: Tensor,
    slots: Tensor,
    seeds: Tensor,
    *,
    bound: float,
    state: Tensor | None = None,
    cache: Tensor | None = None,
    cache_state: Tensor | None = None,
    lines: Tensor | None = None,
) -> None:
    """Makes the rows `slots` [N] of `weight` [buckets, size, D] uniform in ±`bound`.

    A row's values follow from its int64 of `seeds` [N] alone. The same rows of `state`
    [buckets, size, S] become zero. Slot -1 is skipped. A slot may repeat only with one seed.
    A row that has a line in a cache, as `embedding_promote` describes, is written there alone.
    """
    write_rows(weight, cache, lines, slots, first_rows(seeds, weight.shape[2], bound, weight.dtype))
    if state is not None:
        zeros = state.new_zeros(slots.shape[0], state.shape[2])
        write_rows(state, cache_state, lines, slots, zeros)


def expect_rows(
    weight: Tensor, slots: Tensor, state: Tensor | None,
    cache: Tensor | None, cache_state: Tensor | None, lines: Tensor | None, **_: Any,
) -> Shapes:  # fmt: skip
    shapes = Shapes()
    shapes.expect("weight", weight, "buckets size dim", FLOATS)
    shapes.expect("state", state, "buckets size state_width", (wide(weight.dtype),))
    shapes.expect("slots", slots, "entries", INTEGERS)
    at_least("the size of weight", weight.numel(), 1)
    fits_int32("the number of rows", weight.shape[0] * weight.shape[1])
    shapes.define("table_rows", weight.shape[0] * weight.shape[1], "weight")
    shapes.expect("cache", cache, "cache_lines dim", (weight.dtype,))
    shapes.expect("cache_state", cache_state, "cache_lines state_width", (wide(weight.dtype),))
    shapes.expect("lines", lines, "table_rows", (torch.int32,))
    has_cache, has_state = cache is not None, state is not None
    if (lines is not None, cache_state is not None) != (has_cache, has_cache and has_state):
        raise ArgumentError("cache and lines must be given together, and with state cache_state")
    if cache is not None:
        at_least("the lines of cache", cache.shape[0], 1)
    return shapes


@embedding_reset.fake
def _(seeds: Tensor, **rest: Any) -> None:
    expect_rows(**rest).expect("seeds", seeds, "entries", (torch.int64,))


def sample_cache(make: Any, weight: Tensor, state: Tensor | None) -> dict[str, Any]:
    """For a table of 12 rows."""
    lines = make.integers(2, -1, -1, 0, -1, 4, -1, -1, -1, -1, -1, 1).int()
    cached = None if state is None else make(5, state.shape[-1]).abs().to(state.dtype)
    return {"cache": make(5, weight.shape[-1]), "cache_state": cached, "lines": lines}


embedding_reset.bounds(slot_bounds)
embedding_reset.kernel("triton", requires=WRITABLE, replay=True)(update.reset)


@embedding_reset.samples
def _(make: Any) -> Iterator[Any]:
    def sample(weight: Tensor, slots: Tensor) -> dict[str, Any]:
        return {"weight": weight, "slots": slots, "seeds": slots.long() * 2**61 - 3, "bound": 0.3}

    state = make(3, 4, 50).to(wide(make.dtype))
    first = sample(make(3, 4, 25), make.integers(11, -1, 0, 7, -1)) | {"state": state}
    yield first
    yield first | sample_cache(make, first["weight"], state)
    yield sample(make(2, 128, 520), make.randint(-200, 256, (70,)).clamp(min=-1).int())
    yield sample(make(1, 4, 8), make.integers())
