"""Offsets from lengths."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from opsreg.declare import op
from opsreg.kernels.jagged import offsets as kernel
from opsreg.ops.expect import INTEGERS, Shapes
from opsreg.registry.requirements import gpu


@op("opsreg::jagged_offsets")
def jagged_offsets(lengths: Tensor) -> Tensor:
    """0, then the running sums of `lengths` [B], as [B + 1] in the same integer type."""
    return torch.cat([lengths.new_zeros(1), lengths]).cumsum(0, dtype=lengths.dtype)


@jagged_offsets.fake
def _(lengths: Tensor) -> Tensor:
    Shapes().expect("lengths", lengths, "batch", INTEGERS)
    return lengths.new_empty(lengths.shape[0] + 1)


jagged_offsets.kernel("triton", requires=[gpu()])(kernel.forward)


@jagged_offsets.samples
def _(make: Any) -> Iterator[Any]:
    yield make.integers(3, 0, 5)
    yield make.randint(0, 1000, (2500,)).int()
    yield make.integers()
