"""Offsets from lengths."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from opsreg import _torch
from opsreg.declare import op
from opsreg.kernels.jagged import offsets as kernel
from opsreg.ops.expect import INTEGERS, Shapes
from opsreg.registry.entry import Bound
from opsreg.registry.requirements import gpu


@op("opsreg::jagged_offsets")
def jagged_offsets(lengths: Tensor, *, total: int | None = None) -> Tensor:
    """0, then the running sums of `lengths` [B], as [B + 1] in the same integer type.

    With `total`, if one is negative or they do not sum to that, all offsets are -1, which
    every op refuses or answers with NaN. In a package, which may be padded, they may sum to less.
    """
    offsets = torch.cat([lengths.new_zeros(1), lengths]).cumsum(0, dtype=lengths.dtype)
    if total is None:
        return offsets
    whole = lengths.long().clamp(max=total + 1).sum()
    is_bad = (lengths < 0).any() | (whole > total) | (whole < _least(total))
    return offsets.masked_fill(is_bad, -1)


def _least(total: int) -> int:
    return 0 if _torch.exporting() else total


@jagged_offsets.fake
def _(lengths: Tensor, total: int | None) -> Tensor:
    Shapes().expect("lengths", lengths, "batch", INTEGERS)
    return lengths.new_empty(lengths.shape[0] + 1)


@jagged_offsets.bounds
def _(lengths: Tensor, total: int | None) -> Iterator[Bound]:
    if total is not None:
        yield Bound("lengths", lengths, total, "total")
        yield Bound("the sum of lengths", lengths.sum(), total, "total", least=total)


@jagged_offsets.kernel("triton", requires=[gpu()], replay=True)
def _(lengths: Tensor, total: int | None) -> Tensor:
    return kernel.forward(lengths, None if total is None else (_least(total), total))


@jagged_offsets.samples
def _(make: Any) -> Iterator[Any]:
    yield make.integers(3, 0, 5)
    yield {"lengths": make.integers(3, 0, 5), "total": 8}
    yield make.randint(0, 1000, (2500,)).int()
    yield make.integers()
