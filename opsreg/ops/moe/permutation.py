"""Tokens into the order of their experts, and back."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from opsreg.declare import op
from opsreg.kernels.moe.permutation import gather_sum, sort_choices
from opsreg.ops.expect import FLOATS, INTEGERS, KERNEL_FLOATS, Shapes, at_least, fits_int32
from opsreg.ops.jagged.rows import take
from opsreg.registry.entry import Bound
from opsreg.registry.requirements import dtypes, gpu


@op("opsreg::moe_permute")
def moe_permute(x: Tensor, indices: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """A copy of a token of `x` [T, D] for each of its choices `indices` [T, k], by expert.

    The results are those copies [T · k, D] in a stable order, the row that each choice went to
    [T, k], and `grouped_mm`'s `offs` [experts]. A choice outside 0 to `experts` - 1 is dropped: its
    row is -1, and the rows that are left over come last and are zero.
    """
    valid = (indices >= 0) & (indices < experts)
    chosen, order = indices.where(valid, experts).flatten().sort(stable=True)
    rows = torch.empty_like(order).scatter(0, order, torch.arange(order.shape[0], device=x.device))
    offs = chosen.new_zeros(experts + 1).index_add(0, chosen, torch.ones_like(chosen)).cumsum(0)
    copies = take(x, order // indices.shape[1], chosen < experts)
    return copies, rows.view(indices.shape).where(valid, -1).int().contiguous(), offs[:-1].int()


def expect_choices(shapes: Shapes, indices: Tensor) -> None:
    shapes.expect("indices", indices, "tokens choices", INTEGERS)
    at_least("the choices of indices", shapes["choices"], 1)
    fits_int32("the size of indices", shapes["tokens"] * shapes["choices"])


@moe_permute.fake
def _(x: Tensor, indices: Tensor, experts: int) -> tuple[Tensor, ...]:
    shapes = Shapes()
    shapes.expect("x", x, "tokens width", FLOATS)
    expect_choices(shapes, indices)
    at_least("experts", experts, 1)
    integers = (x.new_empty(shape, dtype=torch.int32) for shape in (indices.shape, (experts,)))
    return x.new_empty(shapes["tokens"] * shapes["choices"], shapes["width"]), *integers


_TRITON = [gpu(), dtypes(*KERNEL_FLOATS)]


@moe_permute.kernel(
    "triton",
    requires=_TRITON,
    backward=lambda grad, _rows, _offs, rows: {"x": gather_sum(grad, rows)},
    saves="rows",
    replay=True,
)
def _(x: Tensor, indices: Tensor, experts: int) -> tuple[Tensor, ...]:
    by = sort_choices(indices, experts)
    return gather_sum(x, by.sources[:, None]), by.rows, by.ends, by.rows


@moe_permute.samples
def _(make: Any) -> Iterator[Any]:
    yield make(9, 50), make.randint(-1, 7, (9, 3)), 5
    yield make(1100, 8), make.randint(0, 2, (1100, 2)).int(), 3
    yield make(0, 8), make.randint(0, 2, (0, 2)), 2


@op("opsreg::moe_unpermute", keep_dtype=("x", "weights"))
def moe_unpermute(x: Tensor, rows: Tensor, weights: Tensor | None = None) -> Tensor:
    """Σ weights[t, c] · x[rows[t, c]] for each token t, in x's dtype. A row of -1 adds nothing."""
    parts = take(x, rows.long(), rows >= 0)
    if weights is not None:
        parts = parts * weights.where((rows >= 0) & (rows < x.shape[0]), 0)[..., None]
    return parts.sum(1).to(x.dtype).contiguous()


@moe_unpermute.fake
def _(x: Tensor, rows: Tensor, weights: Tensor | None) -> Tensor:
    shapes = Shapes()
    shapes.expect("x", x, "copies width", FLOATS)
    shapes.expect("rows", rows, "tokens choices", INTEGERS)
    shapes.expect("weights", weights, "tokens choices", FLOATS)
    at_least("the choices of rows", shapes["choices"], 1)
    return x.new_empty(shapes["tokens"], shapes["width"])


@moe_unpermute.bounds
def _(x: Tensor, rows: Tensor, **_: Any) -> Iterator[Bound]:
    yield Bound("rows", rows, x.shape[0] - 1, "the last row of x", least=-1)


def _backward(
    grad: Tensor, x: Tensor, rows: Tensor, weights: Tensor | None, needs_grad: tuple[str, ...]
) -> dict[str, Tensor]:
    """Rows may repeat, so this is torch's own sum by index."""
    found, grads = (rows >= 0) & (rows < x.shape[0]), {}
    grad = grad[:, None].expand(-1, rows.shape[1], -1)
    if "weights" in needs_grad:
        grads["weights"] = (take(x, rows.long(), found) * grad.float()).sum(2).where(found, 0)
    if "x" in needs_grad:
        parts = grad if weights is None else (grad * weights[..., None]).to(x.dtype)
        sums = x.new_zeros(x.shape[0] + 1, x.shape[1])
        places = rows.where(found, x.shape[0]).flatten()
        grads["x"] = sums.index_add_(0, places, parts.flatten(0, 1))[:-1]
    return grads


moe_unpermute.kernel("triton", requires=_TRITON, backward=_backward, replay=True)(gather_sum)


@moe_unpermute.samples
def _(make: Any) -> Iterator[Any]:
    rows = make.randint(0, 10**6, (27,)).argsort().view(9, 3) - 1
    yield make(28, 50), rows, make(9, 3).float()
    yield make(26, 600), rows.int()
    yield make(0, 8), rows[:0], make(0, 3)
