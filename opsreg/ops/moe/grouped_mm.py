"""A matrix product by groups, as `torch.nn.functional.grouped_mm` has it."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from opsreg.declare import op
from opsreg.errors import ArgumentError
from opsreg.kernels.moe.hopper.launchers import HopperProducts
from opsreg.kernels.moe.launchers import Products
from opsreg.ops.expect import FLOATS, INTEGERS, KERNEL_FLOATS, Shapes, fits_int32
from opsreg.ops.jagged.rows import Tiling
from opsreg.ops.ranges import roomy
from opsreg.registry.pins import is_pinned
from opsreg.registry.requirements import Requirement, dtypes, eager_cpu, gpu, on_hopper


@op("opsreg::grouped_mm", autocast="lower")
def grouped_mm(a: Tensor, b: Tensor, offs: Tensor | None = None) -> Tensor:
    """One product for each of E groups. `offs` [E] holds their ends, with no leading 0.

    With `a` [M, K] and `b` [E, K, N] the groups are rows, and the result is [M, N]. With [M, K] and
    [K, N] they divide K, and it is [E, M, N]. With [E, M, K] and [K, N] they are columns, and it is
    [M, N]. Two batches of matrices take no `offs`. What lies past the last end is never read, and
    comes out as zero.
    """
    if offs is None:
        return a @ b
    if a.ndim == 3:
        return by_rows(b.T, a.mT, offs).T.contiguous()
    if b.ndim == 3:
        return by_rows(a, b, offs)
    tiles = _tiling(offs, b.shape[0])
    parts = roomy(tiles.pad(a.T)).mT @ roomy(tiles.pad(b))
    sums = parts.new_zeros(offs.shape[0], *parts.shape[1:]).index_add(0, tiles.sequence, parts)
    return sums.to(a.dtype)


def _tiling(offs: Tensor, rows: int) -> Tiling:
    return Tiling.of(torch.cat([offs.new_zeros(1), offs]), rows)


def by_rows(a: Tensor, b: Tensor, offs: Tensor) -> Tensor:
    tiles = _tiling(offs, a.shape[0])
    return tiles.unpad(tiles.pad(a) @ b.index_select(0, tiles.sequence))


_LAYOUTS = {
    (2, 3): ("M K", "groups K N", "M N", "M"),
    (2, 2): ("M K", "K N", "groups M N", "K"),
    (3, 2): ("groups M K", "K N", "M N", "N"),
    (3, 3): ("groups M K", "groups K N", "groups M N", ""),
}


def _shapes(a: Tensor, b: Tensor, offs: Tensor | None) -> tuple[list[Any], Any]:
    """The result's shape, and the size of the axis that the groups divide."""
    came = f"a has shape {list(a.shape)} and b {list(b.shape)}"
    if (a.ndim, b.ndim) not in _LAYOUTS:
        raise ArgumentError(f"{came}, but each must have 2 or 3 axes")
    left, right, result, divided = _LAYOUTS[a.ndim, b.ndim]
    if (offs is None) == bool(divided):
        raise ArgumentError(f"{came}, so offs must {'be given' if divided else 'be None'}")
    shapes = Shapes()
    shapes.expect("a", a, left, FLOATS)
    shapes.expect("b", b, right, "a")
    shapes.expect("offs", offs, "groups", INTEGERS)
    return [shapes[axis] for axis in result.split()], shapes[divided] if divided else 0


@grouped_mm.fake
def _(a: Tensor, b: Tensor, offs: Tensor | None) -> Tensor:
    shape, divided = _shapes(a, b, offs)
    fits_int32("the axis that offs divides", divided)
    return a.new_empty(shape)


@grouped_mm.ends
def _(a: Tensor, b: Tensor, offs: Tensor | None) -> dict[str, tuple[Any, str]]:
    divided = b.shape[1] if a.ndim == 3 else a.shape[0 if b.ndim == 3 else 1]
    return {"offs": (divided, "the axis that it divides")}


def _forward(products: Products, a: Tensor, b: Tensor, offs: Tensor) -> Tensor:
    if a.ndim == 3:
        return products.times(b.T, a.mT, offs).T.contiguous()
    return products.times(a, b, offs) if b.ndim == 3 else products.outer(a.T, b, offs)


def _backward(
    products: Products, grad: Tensor, a: Tensor, b: Tensor, offs: Tensor, needs_grad: Any
) -> dict[str, Tensor]:
    times, like = (partial(f, ends=offs) for f in (products.times, products.gradient_like))
    gradients = {
        (2, 3): (lambda: times(grad, b.mT), lambda: like(b, a, grad)),
        (2, 2): (lambda: times(b, grad.mT).T, lambda: times(a.T, grad)),
        (3, 2): (lambda: like(a.mT, b.T, grad.T).mT, lambda: times(grad.T, a).T),
    }[a.ndim, b.ndim]
    return {name: make() for name, make in zip("ab", gradients, strict=True) if name in needs_grad}


_GROUPED = Requirement(
    lambda call: call["offs"] is not None, "without offs it is a batched product"
)
_TRITON, _BY_TRITON = [dtypes(*KERNEL_FLOATS), _GROUPED], Products()


@grouped_mm.kernel(
    "triton", requires=[gpu(), *_TRITON], backward=partial(_backward, _BY_TRITON), replay=True
)
def _(a: Tensor, b: Tensor, offs: Tensor) -> Tensor:
    return _forward(_BY_TRITON, a, b, offs)


def _hopper_backward(
    grad: Tensor, a: Tensor, b: Tensor, offs: Tensor, pinned: bool, needs_grad: Any
) -> dict[str, Tensor]:
    return _backward(HopperProducts(pinned), grad, a, b, offs, needs_grad)


@grouped_mm.kernel(
    "hopper",
    requires=[on_hopper("a", *_TRITON)],
    backward=_hopper_backward,
    saves=["pinned"],
    replay=True,
)
def _(a: Tensor, b: Tensor, offs: Tensor) -> tuple[Tensor, bool]:
    pinned = is_pinned(grouped_mm.name)
    return _forward(HopperProducts(pinned), a, b, offs), pinned


class _InParts(torch.autograd.Function):
    """A float32 product. MKL sums a thread's last few rows in one run, with 8 times the error."""

    DEPTH = 256

    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor) -> Tensor:
        ctx.save_for_backward(a, b)
        out = a.new_zeros(len(a), b.shape[1])
        for left, right in zip(a.split(_InParts.DEPTH, 1), b.split(_InParts.DEPTH), strict=True):
            out += left @ right
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        (a, b), (needs_a, needs_b) = ctx.saved_tensors, ctx.needs_input_grad
        return _times(grad, b.T) if needs_a else None, _times(a.T, grad) if needs_b else None


def _times(a: Tensor, b: Tensor) -> Tensor:
    return _InParts.apply(a, b) if a.dtype == torch.float32 and a.numel() else a @ b


def by_loop(a: Tensor, b: Tensor, offs: Tensor) -> Tensor:
    """The reference gathers every group's matrix twice over, while this reads only those in use."""
    ends = offs.clamp(0, len(a)).cummax(0).values.tolist()
    *parts, rest = a.tensor_split(ends)
    products = map(_times, parts, b.unbind())
    return torch.cat([*products, rest.new_zeros(len(rest), b.shape[2])])


grouped_mm.kernel(
    "loop",
    backward="autograd",
    priority=-1,
    requires=[
        eager_cpu(),
        Requirement(
            lambda call: len(call["a"].shape) < len(call["b"].shape) and call["b"].shape[0] > 0,
            "the groups are not rows",
        ),
    ],
)(by_loop)


@grouped_mm.samples
def _(make: Any) -> Iterator[Any]:
    yield make(17, 25), make(4, 25, 50), make.offsets(5, 0, 9, 0)[1:].int()
    yield make(210, 72), make(3, 136, 72).mT, make.offsets(140, 1, 66)[1:]
    yield make(130, 64), make(2, 64, 32), make.offsets(0, 130)[1:]
    yield make(12, 45), make(45, 24), make.offsets(0, 37, 6)[1:]
    yield make(2, 9, 16), make(16, 21), make.offsets(13, 5)[1:]
    yield make(0, 8), make(2, 8, 8), make.integers(0, 0)
    yield make(3, 0), make(2, 0, 8), make.integers(1, 3)
    yield make(2, 3, 8), make(2, 8, 5)


@grouped_mm.workloads
def _(make: Any) -> Iterator[Any]:
    for groups, most, k, n in ((8, 1500, 4096, 4096), (64, 600, 2048, 1408), (64, 9, 2048, 1408)):
        offs = make.random_offsets(groups, most)[1:].int()
        yield {"a": make(int(offs[-1]), k), "b": make(groups, n, k).mT, "offs": offs}


@grouped_mm.flops
def _(a: Tensor, b: Tensor, offs: Tensor | None) -> float:
    return 2 * a.shape[-2] * a.shape[-1] * b.shape[-1] * (a.shape[0] if offs is None else 1)
