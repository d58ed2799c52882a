"""The groups in which the attention kernel takes its arguments."""

from typing import Any, NamedTuple

from opsreg._triton import tl


class Queries(NamedTuple):
    """[tokens, heads, WIDTH]"""

    start: Any
    token_stride: Any
    head_stride: Any
    WIDTH: tl.constexpr


class Scoring(NamedTuple):
    scale: Any
    softcap: Any
    slopes: Any
    CAPPED: tl.constexpr
    POSITIVE: tl.constexpr
    """Whether `scale` is."""
