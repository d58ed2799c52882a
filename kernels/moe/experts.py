"""A layer of gated experts as a sort, two products and a sum. No sorted copy of x is made."""

from typing import Any

from torch import Tensor

from opsreg.kernels.moe import gates
from opsreg.kernels.moe.outer import gradient_like
from opsreg.kernels.moe.permutation import gather_sum, sort_choices
from opsreg.kernels.moe.product import grouped_product

SAVES = ("before", "order", "sources", "rows", "ends")


def forward(
    x: Tensor, indices: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor, activation: str,
    needs_grad: tuple[str, ...],
) -> tuple[Any, ...]:
    by = sort_choices(indices, gate_up.shape[0])
    inner, before = grouped_product(
        x, gate_up.mT, by.ends, sources=by.sources, activation=activation, keep=bool(needs_grad)
    )
    parts, _ = grouped_product(
        inner, down.mT, by.ends, destinations=by.order, weights=weights.contiguous()
    )
    return parts.view(*indices.shape, x.shape[1]).sum(1), before, *by


def backward(
    grad: Tensor, x: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor, activation: str,
    needs_grad: tuple[str, ...],
    before: Tensor, order: Tensor, sources: Tensor, rows: Tensor, ends: Tensor,
) -> dict[str, Tensor]:
    grad = gather_sum(grad, sources[:, None])
    weighted, grad_before, grad_weights = gates.backward(
        before, grouped_product(grad, down, ends)[0], order, weights.contiguous(), activation
    )
    grads = {"weights": grad_weights}
    if "down" in needs_grad:
        grads["down"] = gradient_like(down.mT, weighted, grad, ends).mT
    del grad, weighted
    if "gate_up" in needs_grad:
        sorted_x = gather_sum(x, sources[:, None])
        grads["gate_up"] = gradient_like(gate_up.mT, sorted_x, grad_before, ends).mT
        del sorted_x
    if "x" in needs_grad:
        grads["x"] = gather_sum(grouped_product(grad_before, gate_up, ends)[0], rows)
    return grads
