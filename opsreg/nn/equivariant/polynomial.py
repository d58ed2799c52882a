"""A segmented polynomial as a module, which works out each call's indexing."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from opsreg import _torch, ops
from opsreg.errors import ArgumentError
from opsreg.ops.expect import FLOATS, fails
from opsreg.polynomials import OWN, SHARED, Indexing, Polynomial, Row
from opsreg.registry.call import dtype_name


class SegmentedPolynomial(nn.Module):
    """Evaluates one of `cuequivariance`'s polynomials, with its gathers and scatters fused.

    Args:
        math_dtype: the least precision of the arithmetic, which is never below any input's.
        output_dtype_map: for each output, the input whose dtype it has, or -1 for that of the
            arithmetic. By default it is the first input.
        shared_inputs: inputs that always have one row. Naming them spares a batch of one element
            kernels of its own.
        names: what errors call the inputs.
    """

    def __init__(
        self,
        polynomial: Any,
        *,
        math_dtype: torch.dtype | str | None = None,
        output_dtype_map: Sequence[int] | None = None,
        shared_inputs: Sequence[int] = (),
        names: Sequence[str] = (),
    ) -> None:
        super().__init__()
        if not isinstance(polynomial, Polynomial):
            polynomial = Polynomial.from_descriptor(polynomial)
        self.text = polynomial.text
        self.num_inputs, self.num_outputs = len(polynomial.inputs), len(polynomial.outputs)
        self.shared_inputs = tuple(shared_inputs)
        names = names or [f"inputs[{n}]" for n in range(self.num_inputs)]
        self.input_sizes = tuple(zip(names, polynomial.sizes[: self.num_inputs], strict=True))
        named: dict[Any, torch.dtype] = {key: x for x in FLOATS for key in (x, dtype_name(x))}
        if math_dtype is not None and math_dtype not in named:
            raise ArgumentError(f"math_dtype is {math_dtype!r}, but must be like torch.float32")
        self.math_dtype = named.get(math_dtype)
        sources = tuple(output_dtype_map or [0] * self.num_outputs)
        if len(sources) != self.num_outputs or not {*sources} <= {*range(-1, self.num_inputs)}:
            raise ArgumentError(
                f"output_dtype_map is {output_dtype_map}, but must name one of the "
                f"{self.num_inputs} inputs for each of the {self.num_outputs} outputs"
            )
        self.output_dtype_map = sources

    def extra_repr(self) -> str:
        polynomial = Polynomial.from_text(self.text)
        sizes, paths = polynomial.sizes, len(polynomial.paths)
        return f"{sizes[: self.num_inputs]} -> {sizes[self.num_inputs :]}, {paths} paths"

    def forward(
        self,
        inputs: Sequence[Tensor],
        input_indices: Mapping[int, Tensor] | None = None,
        output_shapes: Mapping[int, Tensor | int] | None = None,
        output_indices: Mapping[int, Tensor] | None = None,
    ) -> list[Tensor]:
        """Each operand is [rows, size], and each index [elements].

        Element e reads row `input_indices[i][e]` of input i, or else row e, or the only row. It
        adds to the outputs likewise. `output_shapes` has an output's rows, or a tensor that tall.
        """
        settings = (
            self.text,
            self.input_sizes,
            self.shared_inputs,
            self.math_dtype,
            self.output_dtype_map,
        )
        return _evaluate(
            settings, inputs, input_indices or {}, output_shapes or {}, output_indices or {}
        )


@torch.fx.wrap  # MACE traces some of its blocks symbolically before it compiles them.
def _evaluate(settings: Any, inputs: Any, gathers: Any, shapes: Any, scatters: Any) -> list[Tensor]:
    text, input_sizes, shared_inputs, math_dtype, output_dtype_map = settings
    num_outputs = len(output_dtype_map)
    heights = {n: x.shape[0] if isinstance(x, Tensor) else x for n, x in shapes.items()}
    _check(input_sizes, num_outputs, inputs, gathers, scatters, heights)
    indices: list[Tensor] = []
    for index in [*gathers.values(), *scatters.values()]:
        if not any(index is other for other in indices):
            indices.append(index)
    counts = [x.shape[0] for x in indices]
    counts += [x.shape[0] for n, x in enumerate(inputs) if n not in gathers]
    count = ([n for n in counts if not _is_one(n)] + [1])[0]

    def row(index: Tensor | None, height: Any) -> Row:
        if index is not None:
            return [index is other for other in indices].index(True)
        return SHARED if _is_one(height) and not _is_one(count) else OWN

    reads = [
        SHARED if n in shared_inputs and n not in gathers else row(gathers.get(n), x.shape[0])
        for n, x in enumerate(inputs)
    ]
    adds = [row(scatters.get(n), heights.get(n, count)) for n in range(num_outputs)]
    for n, height in heights.items():
        if adds[n] == OWN and fails(height == count):
            raise ArgumentError(
                f"output_shapes[{n}] has {height} rows, but with no index it must have 1, "
                f"or one for each of the {count} elements"
            )
    dtype = math_dtype or inputs[0].dtype
    for x in inputs:
        dtype = dtype if x.dtype == dtype else torch.promote_types(dtype, x.dtype)
    outputs = ops.segmented_polynomial(
        [_cast(x, dtype) for x in inputs],
        text,
        Indexing.spelt(reads, adds),
        indices,
        torch.Size([heights[n] for n in sorted(scatters)]),  # type: ignore[arg-type]
    )
    dtypes = [*(x.dtype for x in inputs), dtype]
    return [_cast(x, dtypes[n]) for x, n in zip(outputs, output_dtype_map, strict=True)]


def _check(
    input_sizes: Any, num_outputs: int, inputs: Any, gathers: Any, scatters: Any, heights: Any
) -> None:
    num_inputs = len(input_sizes)
    if isinstance(inputs, Tensor) or len(inputs) != num_inputs:
        raise ArgumentError(f"inputs must be a list of {num_inputs} tensors")
    for x, (name, size) in zip(inputs, input_sizes, strict=True):
        if not (isinstance(x, Tensor) and x.is_floating_point()):
            raise ArgumentError(f"{name} must be a floating tensor")
        if x.ndim != 2 or fails(x.shape[1] == size):
            raise ArgumentError(f"{name} has shape {list(x.shape)}, but must be [rows, {size}]")
    for name, given, count in (
        ("input_indices", gathers, num_inputs),
        ("output_indices", scatters, num_outputs),
        ("output_shapes", heights, num_outputs),
    ):
        for n, x in given.items():
            if n not in range(count):
                raise ArgumentError(f"{name} has the key {n!r}, but needs 0 to {count - 1}")
            if name != "output_shapes" and not (isinstance(x, Tensor) and x.ndim == 1):
                raise ArgumentError(f"{name}[{n}] must be a tensor of shape [elements]")
    for n in scatters:
        if n not in heights:
            raise ArgumentError(f"output {n} has an index, so output_shapes must give its rows")


def _is_one(size: Any) -> bool:
    """A dynamic size is taken for the batch's."""
    return _torch.is_known(size == 1)


def _cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x if x.dtype == dtype else x.to(dtype)
