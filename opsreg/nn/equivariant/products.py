"""Linear maps and tensor products, whose weights are their own or come with each call."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from opsreg.errors import ArgumentError
from opsreg.nn.equivariant.irreps import in_layouts, irreps_of, layout_of, library
from opsreg.nn.equivariant.polynomial import SegmentedPolynomial
from opsreg.ops.expect import at_least
from opsreg.polynomials import Polynomial


class _Weighted(nn.Module):
    """The weights are its polynomial's first input."""

    weight: nn.Parameter | None

    def __init__(
        self,
        polynomial: Polynomial,
        shared_weights: bool,
        internal_weights: bool | None,
        math_dtype: Any,
        classes: int = 1,
        **factory: Any,
    ) -> None:
        super().__init__()
        self.shared_weights, self.weight_numel = shared_weights, polynomial.sizes[0]
        self.internal_weights = shared_weights if internal_weights is None else internal_weights
        if not shared_weights and (self.internal_weights or classes > 1):
            raise ArgumentError("internal weights, and classes of them, need shared_weights=True")
        self.register_parameter("weight", None)
        if self.internal_weights:
            self.weight = nn.Parameter(torch.randn(classes, self.weight_numel, **factory))
        shared = [0] * self.internal_weights
        names = ["weight", "x"] if len(polynomial.inputs) == 2 else ["weight", "x1", "x2"]
        self.f = SegmentedPolynomial(
            polynomial, math_dtype=math_dtype, shared_inputs=shared, names=names
        )

    def extra_repr(self) -> str:
        return ", ".join(f"{n}={x}" for n, x in vars(self).items() if n.startswith("irreps"))

    def _weight(self, given: Tensor | None) -> Tensor:
        own = self.weight
        if own is not None and given is not None:
            raise ArgumentError("weight is given, but the module has internal weights")
        if (weight := given if own is None else own) is None:
            raise ArgumentError("weight must be given, since the module has no internal weights")
        return weight


class EquivariantLinear(_Weighted):
    """Mixes the channels of each irrep, with no bias. It is e3nn's `o3.Linear`.

    With several `weight_classes`, `weight_indices` picks each row's class, in any order.
    """

    def __init__(
        self,
        irreps_in: Any,
        irreps_out: Any,
        *,
        layout: Any = None,
        layout_in: Any = None,
        layout_out: Any = None,
        shared_weights: bool = True,
        internal_weights: bool | None = None,
        weight_classes: int | None = 1,
        device: Any = None,
        dtype: torch.dtype | None = None,
        math_dtype: torch.dtype | str | None = None,
    ) -> None:
        irreps = irreps_of(irreps_in=irreps_in, irreps_out=irreps_out)
        layouts = {1: layout_of(layout_in, layout), 2: layout_of(layout_out, layout)}
        polynomial = in_layouts(library().descriptors.linear(*irreps), layouts)
        at_least("weight_classes", weight_classes, 1)
        options = shared_weights, internal_weights, math_dtype, weight_classes or 1
        super().__init__(polynomial, *options, device=device, dtype=dtype)
        (self.irreps_in, self.irreps_out), self.weight_classes = irreps, weight_classes or 1

    def forward(
        self, x: Tensor, weight: Tensor | None = None, weight_indices: Tensor | None = None
    ) -> Tensor:
        if weight_indices is None and self.weight_classes > 1:
            raise ArgumentError(f"weight_indices must pick among the {self.weight_classes} classes")
        return self.f([self._weight(weight), x], _given({0: weight_indices}))[0]


class FullyConnectedTensorProduct(_Weighted):
    """Couples every channel of `x1` with every one of `x2`, as e3nn's module of this name does."""

    def __init__(
        self,
        irreps_in1: Any,
        irreps_in2: Any,
        irreps_out: Any,
        *,
        layout: Any = None,
        layout_in1: Any = None,
        layout_in2: Any = None,
        layout_out: Any = None,
        shared_weights: bool = True,
        internal_weights: bool | None = None,
        device: Any = None,
        dtype: torch.dtype | None = None,
        math_dtype: torch.dtype | str | None = None,
    ) -> None:
        irreps = irreps_of(irreps_in1=irreps_in1, irreps_in2=irreps_in2, irreps_out=irreps_out)
        descriptor = library().descriptors.fully_connected_tensor_product(*irreps)
        layouts = (layout_of(x, layout) for x in (layout_in1, layout_in2, layout_out))
        polynomial = in_layouts(descriptor, dict(enumerate(layouts, 1)))
        options = shared_weights, internal_weights, math_dtype
        super().__init__(polynomial, *options, device=device, dtype=dtype)
        self.irreps_in1, self.irreps_in2, self.irreps_out = irreps

    def forward(self, x1: Tensor, x2: Tensor, weight: Tensor | None = None) -> Tensor:
        return self.f([self._weight(weight), x1, x2])[0]


class ChannelWiseTensorProduct(_Weighted):
    """Couples each pair of blocks to each irrep that the filter has, with no sum over channels.

    With indices it is a convolution over edges, whose messages are never stored.
    """

    def __init__(
        self,
        irreps_in1: Any,
        irreps_in2: Any,
        filter_irreps_out: Sequence[Any] | None = None,
        *,
        layout: Any = None,
        layout_in1: Any = None,
        layout_in2: Any = None,
        layout_out: Any = None,
        shared_weights: bool = True,
        internal_weights: bool | None = None,
        device: Any = None,
        dtype: torch.dtype | None = None,
        math_dtype: torch.dtype | str | None = None,
    ) -> None:
        irreps = irreps_of(irreps_in1=irreps_in1, irreps_in2=irreps_in2)
        descriptor = library().descriptors.channelwise_tensor_product(*irreps, filter_irreps_out)
        layouts = (layout_of(x, layout) for x in (layout_in1, layout_in2, layout_out))
        polynomial = in_layouts(descriptor, dict(enumerate(layouts, 1)))
        options = shared_weights, internal_weights, math_dtype
        super().__init__(polynomial, *options, device=device, dtype=dtype)
        self.irreps_in1, self.irreps_in2, self.irreps_out = *irreps, descriptor.outputs[0].irreps

    def forward(
        self,
        x1: Tensor,
        x2: Tensor,
        weight: Tensor | None = None,
        indices_1: Tensor | None = None,
        indices_2: Tensor | None = None,
        indices_out: Tensor | None = None,
        size_out: int | None = None,
    ) -> Tensor:
        """Row e couples `x1[indices_1[e]]` and `x2[indices_2[e]]` into `indices_out[e]`."""
        if indices_out is not None and size_out is None:
            raise ArgumentError("indices_out is given, so size_out must be too")
        gathers, scatters = _given({1: indices_1, 2: indices_2}), _given({0: indices_out})
        heights = dict.fromkeys(scatters, size_out)
        return self.f([self._weight(weight), x1, x2], gathers, heights, scatters)[0]


def _given(indices: dict[int, Tensor | None]) -> dict[int, Tensor]:
    return {n: index for n, index in indices.items() if index is not None}
