"""The rows that belong to a table's slots: reading them, and giving them first values."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from opsreg.declare import op
from opsreg.kernels.embedding import gather, update
from opsreg.kernels.embedding.hashing import first_rows
from opsreg.ops.expect import FLOATS, INTEGERS, KERNEL_FLOATS, Shapes, at_least, fits_int32
from opsreg.ops.jagged.rows import locate
from opsreg.ops.paged.rows import put
from opsreg.registry.entry import Bound
from opsreg.registry.requirements import at_most, contiguous, dtypes, gpu

READABLE = [gpu(), dtypes(*KERNEL_FLOATS), at_most("weight", -1, update.WIDEST)]
WRITABLE = [*READABLE, contiguous("weight", "state")]


def wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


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
    missing = 0 if seeds is None else first_rows(seeds, weight.shape[1], bound, weight.dtype)
    rows = torch.where((slots == -1)[:, None], missing, rows.masked_fill(is_outside, torch.nan))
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


@op("opsreg::embedding_reset", mutates=("weight", "state"), keep_dtype="state")
def embedding_reset(
    weight: Tensor, slots: Tensor, seeds: Tensor, *, bound: float, state: Tensor | None = None
) -> None:
    """Makes the rows `slots` [N] of `weight` [buckets, size, D] uniform in ±`bound`.

    A row's values follow from its int64 of `seeds` [N] alone. The same rows of `state`
    [buckets, size, S] become zero. Slot -1 is skipped. A slot may repeat only with one seed.
    """
    put(weight, slots, first_rows(seeds, weight.shape[2], bound, weight.dtype))
    if state is not None:
        put(state, slots, state.new_zeros(slots.shape[0], state.shape[2]))


def expect_rows(weight: Tensor, slots: Tensor, state: Tensor | None) -> Shapes:
    shapes = Shapes()
    shapes.expect("weight", weight, "buckets size dim", FLOATS)
    shapes.expect("state", state, "buckets size state_width", (wide(weight.dtype),))
    shapes.expect("slots", slots, "entries", INTEGERS)
    at_least("the size of weight", weight.numel(), 1)
    fits_int32("the number of rows", weight.shape[0] * weight.shape[1])
    return shapes


@embedding_reset.fake
def _(weight: Tensor, slots: Tensor, seeds: Tensor, bound: float, state: Tensor | None) -> None:
    expect_rows(weight, slots, state).expect("seeds", seeds, "entries", (torch.int64,))


embedding_reset.bounds(slot_bounds)
embedding_reset.kernel("triton", requires=WRITABLE, replay=True)(update.reset)


@embedding_reset.samples
def _(make: Any) -> Iterator[Any]:
    def sample(weight: Tensor, slots: Tensor) -> dict[str, Any]:
        return {"weight": weight, "slots": slots, "seeds": slots.long() * 2**61 - 3, "bound": 0.3}

    state = make(3, 4, 50).to(wide(make.dtype))
    yield sample(make(3, 4, 25), make.integers(11, -1, 0, 7, -1)) | {"state": state}
    yield sample(make(2, 128, 520), make.randint(-200, 256, (70,)).clamp(min=-1).int())
    yield sample(make(1, 4, 8), make.integers())
