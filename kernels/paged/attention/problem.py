"""One call of paged attention or of MLA, and its arguments as kernels take them."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from opsreg.kernels.jagged.spoil import Limited
from opsreg.kernels.launch import hint, packed, unit_stride, varying
from opsreg.kernels.paged.attention.arguments import Batch, Queries, Scoring
from opsreg.launching import group

UNBOUNDED = 2**30
"""A side of a window that is no limit. No sequence may have more keys."""
FEW_ROWS = 32
"""With no more in the mean sequence, the time is that of reading the cache."""


@dataclass(frozen=True)
class Problem:
    """Caches are [pages, P, heads, width]. Without `values`, the keys are the values."""

    q: Tensor
    keys: Tensor
    values: Any
    offsets: Tensor
    lengths: Tensor
    table: Tensor
    scale: float
    window: tuple[int, int]
    softcap: float = 0.0
    slopes: Tensor | None = None
    sinks: Tensor | None = None
    k_scale: Tensor | None = None
    v_scale: Tensor | None = None
    skip_missing_pages: bool = False
    q_rope: Any = None
    ropes: Any = None

    @property
    def group(self) -> int:
        return int(self.q.shape[1]) // int(self.keys.shape[2])

    @property
    def second_cache(self) -> Tensor:
        return self.ropes if self.values is None else self.values

    @property
    def is_windowed(self) -> bool:
        return bool(self.window[0] < UNBOUNDED)

    @property
    def capacity(self) -> Any:
        return self.table.shape[1] * int(self.keys.shape[1])

    @property
    def limited(self) -> Limited:
        return [(self.offsets, self.q.shape[0])]

    @property
    def has_few_rows(self) -> bool:
        return hint(self.q.shape[0]) * self.group <= FEW_ROWS * hint(self.lengths.shape[0])

    def new_result(self) -> Tensor:
        width = (self.keys if self.values is None else self.values).shape[3]
        return self.q.new_empty(*self.q.shape[:2], width)

    def batch(self) -> Batch:
        sizes = self.lengths.shape[0], self.q.shape[0], self.capacity
        return Batch(packed(self.offsets), packed(self.lengths), *sizes)

    def queries(self) -> tuple[Queries, Queries | None]:
        return _queries(self.q), None if self.q_rope is None else _queries(self.q_rope)

    def scoring(self) -> Scoring:
        return group(
            Scoring, varying(self.scale), float(self.softcap), packed(self.slopes),
            packed(self.sinks), bool(self.softcap > 0), bool(self.scale > 0),
        )


def _queries(q: Tensor) -> Queries:
    q = unit_stride(q)
    return group(Queries, q, *q.stride()[:2], int(q.shape[2]))
