"""The norms of the layers around Meta's stack."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from opsreg.declare import op
from opsreg.kernels.hstu.norm import WIDEST, Norm
from opsreg.ops.expect import FLOATS, KERNEL_FLOATS, Shapes, at_least
from opsreg.ops.hstu.norm import layer_norm
from opsreg.ops.ranges import widened
from opsreg.registry.requirements import Requirement, at_most, dtypes, gpu


@op("opsreg::hstu_norm", keep_dtype=("x", "weight", "bias"))
def hstu_norm(
    x: Tensor, weight: Tensor, bias: Tensor, *, eps: float = 1e-5, swish: bool = False
) -> Tensor:
    """LN(x) of the rows of `x` [T, D], or with `swish` x · σ(LN(x)). Only the result is rounded."""
    exact = widened(x)
    y = layer_norm(exact, weight, bias, eps)
    return (exact * y.sigmoid() if swish else y).to(x.dtype).contiguous()


@hstu_norm.fake
def _(x: Tensor, weight: Tensor, bias: Tensor, eps: float, **_: Any) -> Tensor:
    shapes = Shapes()
    shapes.expect("x", x, "tokens width", FLOATS)
    shapes.expect("weight", weight, "width", FLOATS)
    shapes.expect("bias", bias, "width", FLOATS)
    at_least("the width of x", shapes["width"], 1)
    at_least("eps", eps, 0)
    return x.new_empty(x.shape)


def _norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float, swish: bool) -> Norm:
    return Norm(x, weight, bias, eps, activation="sigmoid" if swish else "none")


def _backward(
    grad: Tensor, x: Tensor, weight: Tensor, bias: Tensor, eps: float, swish: bool
) -> tuple[Any, ...]:
    grads = _norm(x, weight, bias, eps, swish).backward(grad, wants_y=False)[1]
    return grads.x, grads.weight, grads.bias


_EAGER = Requirement(
    lambda call: call.mode == "eager",
    "the compiler fuses the reference with its neighbours",
    advisory=True,
)
hstu_norm.kernel(
    "triton",
    requires=[gpu(), dtypes(*KERNEL_FLOATS), at_most("x", 1, WIDEST), _EAGER],
    backward=_backward,
    replay=True,
)(lambda **given: _norm(**given).forward())


@hstu_norm.samples
def _(make: Any) -> Iterator[Any]:
    for rows, width, swish in (37, 50, True), (5, 600, False), (0, 8, True):
        yield {"x": make(rows, width), "weight": make(width), "bias": make(width), "swish": swish}


@hstu_norm.workloads
def _(make: Any) -> Iterator[Any]:
    yield {"x": make(2**17, 256), "weight": make(256), "bias": make(256), "swish": True}
