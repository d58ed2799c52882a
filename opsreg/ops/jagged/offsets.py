"""Offsets from lengths."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from opsreg.declare import op
from opsreg.kernels.jagged import offsets as kernel
from opsreg.ops.expect import INTEGERS, Shapes
from opsreg.registry.entry import Bound
from opsreg.registry.requirements import gpu


@op("opsreg::jagged_offsets")
def jagged_offsets(lengths: Tensor, *, total: int | None = None) -> Tensor:
    """0, then the running sums of `lengths` [B], as [B + 1] in the same integer type.

    `total` is what they must sum to where values are checked. It does not change the result.
    """
    return torch.cat([lengths.new_zeros(1), lengths]).cumsum(0, dtype=lengths.dtype)


@jagged_offsets.fake
def _(lengths: Tensor, total: int | None) -> Tensor:
    Shapes().expect("lengths", lengths, "batch", INTEGERS)
    return lengths.new_empty(lengths.shape[0] + 1)


@jagged_offsets.bounds
def _(lengths: Tensor, total: int | None) -> Iterator[Bound]:
    if total is not None:
        yield Bound("the sum of lengths", lengths.sum(), total, "total", least=total)


@jagged_offsets.kernel("triton", requires=[gpu()])
def _(lengths: Tensor, total: int | None) -> Tensor:
    return kernel.forward(lengths)


@jagged_offsets.samples
def _(make: Any) -> Iterator[Any]:
    yield make.integers(3, 0, 5)
    yield make.randint(0, 1000, (2500,)).int()
    yield make.integers()
