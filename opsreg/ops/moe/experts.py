"""A whole layer of gated experts."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from opsreg.declare import op
from opsreg.kernels.moe import experts as kernel
from opsreg.kernels.moe.hopper.launchers import HopperProducts
from opsreg.kernels.moe.launchers import Products
from opsreg.ops.expect import FLOATS, KERNEL_FLOATS, Shapes, at_least, one_of
from opsreg.ops.moe.grouped_mm import grouped_mm
from opsreg.ops.moe.permutation import expect_choices, moe_permute, moe_unpermute
from opsreg.registry.pins import is_pinned
from opsreg.registry.requirements import dtypes, gpu, on_hopper

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
}


@op("opsreg::moe_experts", autocast="lower", keep_dtype=("weights",))
def moe_experts(
    x: Tensor,
    indices: Tensor,
    weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    *,
    activation: str = "silu",
) -> Tensor:
    """Σ weight · down[e] @ (act(gate) · up) over a token's experts e; [gate, up] = gate_up[e] @ x.

    `x` and the result are [T, D], `indices` and `weights` [T, k], `gate_up` [E, 2I, D] and `down`
    [E, D, I]. `activation` is `"silu"` or `"gelu_tanh"`. An index outside 0 to E - 1 adds nothing,
    as expert parallelism needs.
    """
    copies, rows, offs = moe_permute(x, indices, gate_up.shape[0])
    gate, up = grouped_mm(copies, gate_up.mT, offs).chunk(2, dim=1)
    parts = grouped_mm(ACTIVATIONS[activation](gate) * up, down.mT, offs)
    return moe_unpermute(parts, rows, weights)


def expect_layer(
    x: Tensor, indices: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor, activation: str,
    dtype: Any,
) -> Shapes:  # fmt: skip
    """`dtype` is that of the matrices, as `Shapes.expect` takes it."""
    one_of("activation", activation, ACTIVATIONS)
    shapes = Shapes()
    shapes.expect("x", x, "tokens width", FLOATS)
    expect_choices(shapes, indices)
    shapes.expect("weights", weights, "tokens choices", FLOATS)
    shapes.expect("down", down, "experts width inner", dtype)
    at_least("the experts of down", shapes["experts"], 1)
    at_least("the inner width of down", shapes["inner"], 1)
    shapes.define("sides", 2 * shapes["inner"], "twice the inner width of down")
    shapes.expect("gate_up", gate_up, "experts sides width", dtype)
    return shapes


@moe_experts.fake
def _(x: Tensor, **rest: Any) -> Tensor:
    expect_layer(x, dtype="x", **rest)
    return x.new_empty(x.shape)


moe_experts.kernel(
    "triton",
    requires=[gpu(), dtypes(*KERNEL_FLOATS)],
    backward=partial(kernel.backward, Products()),
    saves=kernel.SAVES,
    replay=True,
)(lambda needs_grad, **given: kernel.forward(Products(), needs_grad=needs_grad, **given))


def _hopper_backward(grad: Tensor, pinned: bool, needs_grad: Any, **kept: Any) -> Any:
    return kernel.backward(HopperProducts(pinned), grad, needs_grad=needs_grad, **kept)


@moe_experts.kernel(
    "hopper",
    requires=[on_hopper("x", dtypes(*KERNEL_FLOATS))],
    backward=_hopper_backward,
    saves=(*kernel.SAVES, "pinned"),
    replay=True,
)
def _(needs_grad: tuple[str, ...], **given: Any) -> tuple[Any, ...]:
    pinned = is_pinned(moe_experts.name)
    return *kernel.forward(HopperProducts(pinned), needs_grad=needs_grad, **given), pinned


def _sample(make: Any, indices: Tensor, experts: int, width: int, inner: int) -> dict[str, Any]:
    return {
        "x": make(len(indices), width),
        "indices": indices,
        "weights": make(*indices.shape).float(),
        "gate_up": make(experts, 2 * inner, width, scale=width**-0.5),
        "down": make(experts, width, inner, scale=inner**-0.5),
    }


@moe_experts.samples
def _(make: Any) -> Iterator[Any]:
    yield _sample(make, make.randint(-1, 4, (9, 3)) * 2, 5, 25, 20)
    yield _sample(make, make.randint(0, 2, (140, 2)).int(), 2, 72, 80) | {"activation": "gelu_tanh"}
    yield _sample(make, make.randint(0, 2, (0, 2)), 2, 8, 8)


@moe_experts.workloads
def _(make: Any) -> Iterator[Any]:
    for tokens in (40, 3000):
        yield _sample(make, make.randint(0, 64, (tokens, 6)), 64, 2048, 1408)


def flops(indices: Tensor, down: Tensor, **_: Any) -> float:
    return 6 * indices.numel() * down.shape[1] * down.shape[2]


def own_indices(rank: int, ranks: int, indices: Tensor, down: Tensor, **_: Any) -> Any:
    return {"indices": indices - rank * down.shape[0]}


moe_experts.flops(flops)
moe_experts.shard("experts", {"gate_up": 0, "down": 0}, outputs="sum", local=own_indices)
moe_experts.shard("tokens", {"x": 0, "indices": 0, "weights": 0}, outputs=0)
