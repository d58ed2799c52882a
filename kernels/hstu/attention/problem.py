"""The arguments of full and of delta attention, in the one form that every route takes."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

TIME_BUCKET_STEP = 0.301
"""The width of a relative time bucket, in the natural logarithm of the gap."""


class Paged(NamedTuple):
    """Row j of sequence b is at [table[b, j // P], j % P] of each cache [pages, P, ...]."""

    keys: Tensor
    values: Tensor
    table: Tensor
    lengths: Tensor
    times: Tensor | None

    @property
    def capacity(self) -> Any:
        """The rows that the table can list for one sequence."""
        return self.table.shape[1] * self.keys.shape[1]


@dataclass(kw_only=True, slots=True)
class Problem:
    """`opsreg.ops.hstu_attention` says what the fields mean."""

    q: Tensor
    k: Tensor
    v: Tensor
    offsets: Tensor
    max_len: int
    alpha: float
    divisor: int
    scale: Tensor | None
    num_targets: Tensor | None
    context: int
    context_lengths: Tensor | None
    window: int
    full_tail: int
    target_group: int | None
    position_bias: Tensor | None
    time_bias: Tensor | None
    timestamps: Tensor | None
    query_timestamps: Tensor | None
    dropout: float = 0.0
    query_offsets: Tensor | None = None
    max_queries: int | None = None
    paged: Paged | None = None
    """Keys and values that come before those in `k` and `v`."""

    @property
    def q_offsets(self) -> Tensor:
        return self.offsets if self.query_offsets is None else self.query_offsets

    @property
    def q_times(self) -> Tensor | None:
        return self.timestamps if self.query_timestamps is None else self.query_timestamps

    @property
    def scale_stride(self) -> Any:
        return self.scale.stride(0) if self.scale is not None and self.scale.ndim else 0
