"""The groups in which the attention kernels take their arguments."""

from typing import Any, NamedTuple

from opsreg._triton import tl


class Rows(NamedTuple):
    """A tensor [rows, heads, width], over adjacent columns."""

    start: Any
    row_stride: Any
    head_stride: Any


class Form(NamedTuple):
    HEADS: tl.constexpr
    TOGETHER: tl.constexpr
    """How many heads a program takes. See `bias`."""
    A: tl.constexpr
    """The width of q and k."""
    V: tl.constexpr
    GROUP: tl.constexpr
    """See `mask`."""
    FAST: tl.constexpr
    """See `silu_of_half`."""
    TF32: tl.constexpr
    SPLIT: tl.constexpr
    """See `pieces`."""


class Bias(NamedTuple):
    """Either table may be None."""

    positions: Any
    times: Any
    edges: Any
    q_times: Any
    k_times: Any
    POSITIONS: tl.constexpr
    BUCKETS: tl.constexpr


class Output(NamedTuple):
    """Rows of ROW elements, whose heads begin at column AT."""

    start: Any
    before_silu: Any
    """If given, in the same layout, what is stored is multiplied by SiLU's slope there."""
    ROW: tl.constexpr
    AT: tl.constexpr


class SmallGradients(NamedTuple):
    """Any may be None."""

    scale: Any
    positions: Any
    times: Any
