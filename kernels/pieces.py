"""Tiles whose width is no power of two, as a tuple of one or two runs of columns that are.

A width of 96 is held as 64 + 32 columns, and so costs three quarters of what 128 does.
"""

from opsreg._triton import tl, triton
from opsreg.kernels.arithmetic import dot
from opsreg.targets import Target


def may_split(target: Target) -> bool:
    """On Blackwell, Triton miscompiles some products that share an accumulator."""
    return target.arch < 100


@triton.constexpr_function
def _columns(width, split, piece):
    """The second piece has none where padding the first does as well."""
    whole = max(16, 1 << (width - 1).bit_length())
    rest = max(16, 1 << (width - whole // 2 - 1).bit_length())
    return ((whole // 2, rest) if split and rest < whole // 2 else (whole, 0))[piece]


@triton.jit
def zero_pieces(ROWS: tl.constexpr, WIDTH: tl.constexpr, SPLIT: tl.constexpr):
    first = tl.zeros((ROWS, _columns(WIDTH, SPLIT, 0)), tl.float32)
    if _columns(WIDTH, SPLIT, 1) > 0:
        return first, tl.zeros((ROWS, _columns(WIDTH, SPLIT, 1)), tl.float32)
    else:
        return (first,)


@triton.jit
def _load_piece(base, rows, mask, AT: tl.constexpr, COLUMNS: tl.constexpr, WIDTH: tl.constexpr):
    column = AT + tl.arange(0, COLUMNS)[None, :]
    if AT + COLUMNS > WIDTH:
        inside = column < WIDTH
        if mask is not None:
            inside &= mask
        piece = tl.load(base + (rows + column), inside, other=0.0)
    elif mask is not None:
        piece = tl.load(base + (rows + column), mask, other=0.0)
    else:
        piece = tl.load(base + (rows + column))
    return piece


@triton.jit
def load_pieces(base, rows, mask, WIDTH: tl.constexpr, SPLIT: tl.constexpr):
    """The rows at a column of offsets. Those outside `mask`, if given, and padding are zero."""
    FIRST: tl.constexpr = _columns(WIDTH, SPLIT, 0)
    first = _load_piece(base, rows, mask, 0, FIRST, WIDTH)
    if WIDTH > FIRST:
        return first, _load_piece(base, rows, mask, FIRST, _columns(WIDTH, SPLIT, 1), WIDTH)
    else:
        return (first,)


@triton.jit
def row_products(a, b, TF32: tl.constexpr):
    """`a @ bᵀ`, of two tiles in pieces."""
    products = dot(a[0], tl.trans(b[0]), None, TF32)
    if len(a) > 1:
        products = dot(a[1], tl.trans(b[1]), products, TF32)
    return products


@triton.jit
def add_product(acc, weights, b, TF32: tl.constexpr):
    """`acc + weights @ b`, where `acc` and `b` are in pieces."""
    weights = weights.to(b[0].dtype)
    first = dot(weights, b[0], acc[0], TF32)
    if len(b) > 1:
        return first, dot(weights, b[1], acc[1], TF32)
    else:
        return (first,)
