"""The grouped products of which `grouped_mm` and a layer of experts are made, on any GPU."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from opsreg.kernels.launch import is_by_column
from opsreg.kernels.moe.outer import grouped_outer
from opsreg.kernels.moe.product import Factors, grouped_product


@dataclass(frozen=True)
class Products:
    always: bool = False
    """Whether a route's own kernels take every size that they can."""

    def choose(self, by_copies: Any, in_place: Any, few: bool, *args: Any) -> Any:
        """How a layer of experts sorts its rows, which may be `few`. Each way takes the `args`."""
        return in_place

    def product(self, f: Factors, **options: Any) -> tuple[Tensor, Any]:
        return grouped_product(f, **options)

    def outer(self, a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
        return grouped_outer(a, b, ends)

    def times(self, rows: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
        return self.product(Factors(rows, matrices, ends))[0]

    def gradient_like(self, matrices: Tensor, rows: Tensor, grad: Tensor, ends: Tensor) -> Tensor:
        """Of `matrices` in rows @ matrices[group], in their own layout, which spares a copy."""
        if is_by_column(matrices):
            return self.outer(grad, rows, ends).mT
        return self.outer(rows, grad, ends)
