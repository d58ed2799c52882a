"""Our jagged ops under FBGEMM's names and arguments, for one jagged dimension."""

from collections.abc import Sequence
from typing import Any

import numpy
import torch.nn.functional as F
from torch import Tensor

from opsreg import ops
from opsreg.errors import ArgumentError
from opsreg.ops.expect import INTEGERS, Shapes


def asynchronous_complete_cumsum(t_in: Any = None, *, lengths: Tensor | None = None) -> Tensor:
    """The offsets of lengths [B], or of each row of [F, B]. `lengths` may stand for `t_in`."""
    t_in = lengths if t_in is None else t_in
    if isinstance(t_in, Tensor) and t_in.ndim == 2:
        Shapes().expect("t_in", t_in, "features batch", INTEGERS)
        return F.pad(t_in, (1, 0)).cumsum(1, dtype=t_in.dtype)
    return ops.jagged_offsets(t_in)


def jagged_to_padded_dense(
    values: Tensor,
    offsets: Sequence[Tensor],
    max_lengths: Sequence[int],
    padding_value: float = 0.0,
) -> Tensor:
    is_vector = isinstance(max_lengths, Tensor | numpy.ndarray) and max_lengths.ndim == 1
    length = _only("max_lengths", list(max_lengths) if is_vector else max_lengths)
    return ops.jagged_to_padded(values, _only("offsets", offsets), length, fill=padding_value)


def dense_to_jagged(
    dense: Tensor,
    x_offsets: Sequence[Tensor] | None = None,
    total_L: int | None = None,
    *,
    offsets: Sequence[Tensor] | None = None,
) -> tuple[Tensor, list[Tensor]]:
    """The values and the offsets. Without `total_L` it reads the last offset from the device.

    `offsets`, which is `jagged_to_padded_dense`'s name for them, may stand for `x_offsets`.
    """
    only = _only("x_offsets", offsets if x_offsets is None else x_offsets)
    rows = only[-1].item() if total_L is None else total_L
    return ops.jagged_from_padded(dense, only, rows), [only]


def _only(name: str, items: Any) -> Any:
    if not isinstance(items, list | tuple):
        raise ArgumentError(f"{name} is of type {type(items).__name__}, but must be a list of one")
    if len(items) != 1:
        raise ArgumentError(
            f"{name} has {len(items)} entries, but one jagged dimension is supported"
        )
    return items[0]
