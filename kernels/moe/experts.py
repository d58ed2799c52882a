"""A layer of gated experts as a sort, two products and a sum."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from opsreg.kernels.moe import gates
from opsreg.kernels.moe.launchers import Products
from opsreg.kernels.moe.permutation import Sorted, gather_sum, sort_choices
from opsreg.kernels.moe.product import Factors, grouped_product
from opsreg.kernels.moe.scales import quantize

SAVES = ("before", "order", "sources", "rows", "ends")


@dataclass(frozen=True)
class _Layer:
    products: Products
    x: Tensor
    weights: Tensor
    by: Sorted
    activation: str
    keep: bool

    def factors(self, rows: Tensor, matrices: tuple[Any, Any], sources: Any = None) -> Factors:
        """With scales beside the matrices, the rows are rounded to FP8 too."""
        if matrices[1] is None:
            rows = rows if sources is None else gather_sum(rows, sources[:, None])
            return Factors(rows, matrices[0].mT, self.by.ends)
        rows, scales = quantize(rows, sources)
        return Factors(rows, matrices[0].mT, self.by.ends, scales, matrices[1].mT, self.x.dtype)

    def by_copies(self, gate_up: Any, down: Any) -> tuple[Tensor, Any]:
        inner, before = self.products.product(
            self.factors(self.x, gate_up, self.by.sources), activation=self.activation,
            keep=self.keep,
        )
        parts = self.products.product(self.factors(inner, down))[0]
        del inner
        return gather_sum(parts, self.by.rows, self.weights), before

    def in_place(self, gate_up: Any, down: Any) -> tuple[Tensor, Any]:
        """The first product gathers its rows, and the second scatters them."""
        inner, before = grouped_product(
            self.factors(self.x, gate_up), sources=self.by.sources, activation=self.activation,
            keep=self.keep,
        )
        parts, _ = grouped_product(
            self.factors(inner, down), destinations=self.by.order, weights=self.weights
        )
        return parts.view(*self.weights.shape, self.x.shape[1]).sum(1), before


def forward(
    products: Products, x: Tensor, indices: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor,
    activation: str, needs_grad: tuple[str, ...] = (), gate_up_scales: Tensor | None = None,
    down_scales: Tensor | None = None,
) -> tuple[Any, ...]:
    by = sort_choices(indices, gate_up.shape[0])
    layer = _Layer(products, x, weights.contiguous(), by, activation, bool(needs_grad))
    matrices = (gate_up, gate_up_scales), (down, down_scales)
    way = products.choose(layer.by_copies, layer.in_place, by.order.shape[0], *matrices)
    return *way(*matrices), *by


def backward(
    products: Products, grad: Tensor, x: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor,
    activation: str, needs_grad: tuple[str, ...],
    before: Tensor, order: Tensor, sources: Tensor, rows: Tensor, ends: Tensor, **_: Any,
) -> dict[str, Tensor]:
    grad = gather_sum(grad, sources[:, None])
    weighted, grad_before, grad_weights = gates.backward(
        before, products.times(grad, down, ends), order, weights.contiguous(), activation
    )
    grads = {"weights": grad_weights}
    if "down" in needs_grad:
        grads["down"] = products.gradient_like(down.mT, weighted, grad, ends).mT
    del grad, weighted
    if "gate_up" in needs_grad:
        sorted_x = gather_sum(x, sources[:, None])
        grads["gate_up"] = products.gradient_like(gate_up.mT, sorted_x, grad_before, ends).mT
        del sorted_x
    if "x" in needs_grad:
        grads["x"] = gather_sum(products.times(grad_before, gate_up, ends), rows)
    return grads
