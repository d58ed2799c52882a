"""From jagged to padded, and back."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from opsreg.declare import op
from opsreg.kernels.jagged import copy
from opsreg.ops.expect import KERNEL_FLOATS, Shapes, at_least
from opsreg.ops.jagged.rows import pad, unpad
from opsreg.registry.requirements import dtypes, gpu

COPYABLE = [gpu(), dtypes(*KERNEL_FLOATS, torch.float64)]


@op("opsreg::jagged_to_padded", jagged={"offsets": "values"})
def jagged_to_padded(values: Tensor, offsets: Tensor, length: int, *, fill: float = 0.0) -> Tensor:
    """`values` [T, ...] as [B, length, ...]: each sequence, cut to `length`, then `fill`."""
    return pad(values, offsets, length, fill)


@jagged_to_padded.fake
def _(values: Tensor, offsets: Tensor, length: int, fill: float) -> Tensor:
    shapes = Shapes()
    shapes.expect("values", values, "tokens ...")
    shapes.expect_offsets("offsets", offsets)
    at_least("length", length, 0)
    return values.new_empty(shapes["batch"], length, *values.shape[1:])


jagged_to_padded.kernel("triton", requires=COPYABLE, backward=copy.to_padded_backward, replay=True)(
    copy.to_padded
)


@jagged_to_padded.samples
def _(make: Any) -> Iterator[Any]:
    yield {"values": make(14, 50), "offsets": make.offsets(3, 0, 9, 2), "length": 6, "fill": -1.5}
    yield make(150, 3, 200), make.offsets(140, 7, start=2).int(), 141
    yield make.randint(-(2**62), 2**62, (5,)), make.offsets(1, 4), 3
    yield make(0, 4), make.offsets(), 3
    yield make(3, 4), make.offsets(3), 0


@op("opsreg::jagged_from_padded", jagged={"offsets": ()})
def jagged_from_padded(padded: Tensor, offsets: Tensor, rows: int) -> Tensor:
    """The sequences at the front of `padded` [B, N, ...], as [rows, ...]. Past N they are zero."""
    return unpad(padded, offsets, rows)


@jagged_from_padded.fake
def _(padded: Tensor, offsets: Tensor, rows: int) -> Tensor:
    shapes = Shapes()
    shapes.expect("padded", padded, "batch length ...")
    shapes.expect_offsets("offsets", offsets)
    at_least("rows", rows, 0)
    return padded.new_empty(rows, *padded.shape[2:])


jagged_from_padded.ends(lambda rows, **_: {"offsets": (rows, "rows")})
jagged_from_padded.kernel(
    "triton", requires=COPYABLE, backward=copy.from_padded_backward, replay=True
)(copy.from_padded)


@jagged_from_padded.samples
def _(make: Any) -> Iterator[Any]:
    yield make(4, 6, 50), make.offsets(3, 0, 9, 2), 14
    yield make(2, 141, 3, 200), make.offsets(140, 7, start=2).int(), 152
    yield make(0, 3, 4), make.offsets(), 0
    yield make(2, 0, 4), make.offsets(0, 2), 2
