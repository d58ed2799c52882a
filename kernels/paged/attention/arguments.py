"""The groups in which the attention kernels take their arguments."""

from typing import Any, NamedTuple

from opsreg._triton import tl


class Queries(NamedTuple):
    """[tokens, heads, WIDTH]"""

    start: Any
    token_stride: Any
    head_stride: Any
    WIDTH: tl.constexpr


class Batch(NamedTuple):
    offsets: Any
    lengths: Any
    sequences: Any
    tokens: Any
    capacity: Any
    """The keys that a row of the page table can list."""


class Scoring(NamedTuple):
    scale: Any
    softcap: Any
    slopes: Any
    sinks: Any
    CAPPED: tl.constexpr
    POSITIVE: tl.constexpr
    """Whether `scale` is."""
