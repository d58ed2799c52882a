"""FBGEMM's jagged operations, for one jagged dimension."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from opsreg import ops
from opsreg.errors import ArgumentError

__all__ = ["asynchronous_complete_cumsum", "dense_to_jagged", "jagged_to_padded_dense"]


def asynchronous_complete_cumsum(lengths: Tensor) -> Tensor:
    return ops.jagged_offsets(lengths)


def jagged_to_padded_dense(
    values: Tensor,
    offsets: Sequence[Tensor],
    max_lengths: Sequence[int],
    padding_value: float = 0.0,
) -> Tensor:
    length = _only("max_lengths", max_lengths)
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
