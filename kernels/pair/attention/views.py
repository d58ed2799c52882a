"""A *view* is a pointer and the strides of [batch, row, head, token], over adjacent channels.

A *place* is a (batch, row, head).
"""

from typing import Any, NamedTuple

from opsreg._triton import tl, triton
from opsreg.kernels.arithmetic import multiple


class View(NamedTuple):
    start: Any
    batch: Any
    row: Any
    head: Any
    token: Any


@triton.jit
def strided(x, UNIT: tl.constexpr):
    """A `View` whose strides the compiler knows to be multiples of UNIT."""
    batch, row = multiple(x.batch, UNIT), multiple(x.row, UNIT)
    return x.start, batch, row, multiple(x.head, UNIT), multiple(x.token, UNIT)


@triton.jit
def dense(x, rows, tokens, HEADS: tl.constexpr, WIDTH: tl.constexpr, HEADS_LAST: tl.constexpr):
    """Of a tensor that we made. With HEADS_LAST, a token's heads are side by side."""
    width = tl.full((), WIDTH, tl.int64)
    row = width * HEADS * tokens
    if HEADS_LAST:
        view = x, row * rows, row, width, width * HEADS
    else:
        view = x, row * rows, row, width * tokens, width
    return view


@triton.constexpr_function
def columns(width):
    return max(16, 1 << (width - 1).bit_length())


@triton.jit
def _addresses(view, place, token, mask, WIDTH: tl.constexpr):
    column, inside = tl.arange(0, columns(WIDTH))[None, :], mask[:, None]
    if columns(WIDTH) > WIDTH:
        inside &= column < WIDTH
    base = view[0] + (place[0] * view[1] + place[1] * view[2] + place[2] * view[3])
    return base + (token[:, None] * view[4] + column), inside


@triton.jit
def load_tokens(view, place, token, mask, WIDTH: tl.constexpr):
    at, inside = _addresses(view, place, token, mask, WIDTH)
    return tl.load(at, inside, other=0.0)


@triton.jit
def store_tokens(view, place, token, mask, values, WIDTH: tl.constexpr):
    at, inside = _addresses(view, place, token, mask, WIDTH)
    tl.store(at, values, inside)
