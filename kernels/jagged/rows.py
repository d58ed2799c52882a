"""A jagged tensor with heads, as a kernel's argument."""

from typing import Any, NamedTuple


class Rows(NamedTuple):
    """A tensor [rows, heads, width], over adjacent columns."""

    start: Any
    row_stride: Any
    head_stride: Any
