"""A layer of gated experts as a sort, two products and a sum."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from opsreg.kernels.launch import is_at_most
from opsreg.kernels.moe import gates
from opsreg.kernels.moe.launchers import Products
from opsreg.kernels.moe.permutation import FEW_CHOICES, gather_sum, sort_choices, sort_few
from opsreg.kernels.moe.product import (
    Factors,
    grouped_product,
    has_few_rows,
    product_in_short_tiles,
)
from opsreg.kernels.moe.scales import quantize
from opsreg.launching.ahead import either

SAVES = ("before", "order", "sources", "rows", "ends")


@dataclass(frozen=True)
class _Layer:
    """Each of its two matrices comes with its scales, or None."""

    products: Products
    x: Tensor
    indices: Tensor
    weights: Tensor
    gate_up: tuple[Tensor, Any]
    down: tuple[Tensor, Any]
    activation: str
    keep: bool

    def factors(self, rows: Tensor, matrices: Any, ends: Any, sources: Any = None) -> Factors:
        """With scales beside the matrices, the rows are rounded to FP8 too."""
        if matrices[1] is None:
            rows = rows if sources is None else gather_sum(rows, sources[:, None])
            return Factors(rows, matrices[0].mT, ends)
        rows, scales = quantize(rows, sources)
        return Factors(rows, matrices[0].mT, ends, scales, matrices[1].mT, self.x.dtype)

    def by_copies(self, sources: Tensor, ends: Tensor) -> tuple[Tensor, Any]:
        """Gives each sorted row's result, and what came before the activation."""
        inner, before = self.products.product(
            self.factors(self.x, self.gate_up, ends, sources), activation=self.activation,
            keep=self.keep,
        )
        return self.products.product(self.factors(inner, self.down, ends))[0], before

    def in_place(self, sources: Tensor, ends: Tensor) -> tuple[Tensor, Any]:
        """The first product gathers its rows."""
        inner, before = grouped_product(
            self.factors(self.x, self.gate_up, ends), sources=sources, activation=self.activation,
            keep=self.keep,
        )
        return grouped_product(self.factors(inner, self.down, ends))[0], before

    def at_any_size(self) -> tuple[Any, ...]:
        by = sort_choices(self.indices, self.down[0].shape[0])
        few, given = has_few_rows(by.order.shape[0], self.down[0]), (by.sources, by.ends)
        parts, before = self.products.choose(self.by_copies, self.in_place, few, *given)(*given)
        return gather_sum(parts, by.rows, self.weights), before, *by

    def as_step(self) -> tuple[Any, ...]:
        """Eager decoding waits on the host, which this spares a third of its launches."""
        sources, rows, schedule = sort_few(self.indices, self.down[0].shape[0])
        factors = self.factors(self.x, self.gate_up, None)
        inner = product_in_short_tiles(factors, schedule, sources, self.activation)
        parts = product_in_short_tiles(self.factors(inner, self.down, None), schedule)
        return gather_sum(parts, rows, self.weights), *[None] * len(SAVES)


def forward(
    products: Products, x: Tensor, indices: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor,
    activation: str, needs_grad: tuple[str, ...] = (), gate_up_scales: Tensor | None = None,
    down_scales: Tensor | None = None,
) -> tuple[Any, ...]:
    matrices = (gate_up, gate_up_scales), (down, down_scales)
    layer = _Layer(products, x, indices, weights, *matrices, activation, bool(needs_grad))
    if needs_grad or products.always:
        return layer.at_any_size()
    choices = indices.shape[0] * indices.shape[1]
    is_step = is_at_most(choices, FEW_CHOICES) and has_few_rows(choices, down)
    return either(is_step, layer.as_step, layer.at_any_size)()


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
