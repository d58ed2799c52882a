"""Matrix products whose float32 precision is an argument, where cuBLAS would follow a global."""

import torch
from torch import Tensor

from opsreg import _torch, targets
from opsreg._triton import tl, triton
from opsreg.kernels.arithmetic import block_range, dot
from opsreg.kernels.launch import ceil_div, uses_tf32
from opsreg.launching import launch

PASSES = {"ieee": 0, "tf32": 1, "tf32x3": 3}
"""How many TF32 products stand for one in float32."""
BF16X6 = 6
"""Six bfloat16 products cost about as much as TF32x3, and are as accurate as float32's own."""
_BLOCK, _DEPTH = 64, 32


def passes(x: Tensor, precision: str | None = None) -> int:
    """For products of `x`. By default TF32 if torch allows it, and otherwise TF32x3."""
    if x.dtype != torch.float32 or not targets.of(x.device).arch:
        return 0
    return PASSES[precision or ("tf32" if uses_tf32(x) else "tf32x3")]


@triton.jit
def multiply(a, b, acc, PASSES: tl.constexpr):
    """`acc + a @ b` in float32."""
    if PASSES == 3:
        acc = tl.dot(a, b, acc, input_precision="tf32x3")
    elif PASSES == 6:
        acc = tl.dot(a, b, acc, input_precision="bf16x6")
    else:
        acc = dot(a, b, acc, PASSES)
    return acc


@triton.jit
def multiply_now(a, b, acc, PASSES: tl.constexpr):
    """`multiply`, for a loop in which a loaded operand has other readers too.

    On sm90 Triton gives such an operand one buffer too few, and then prefetches into the one that
    an unfinished product is reading. A product that is added apart is waited for.
    """
    return tl.fma(multiply(a, b, None, PASSES), 1.0, acc)


@triton.jit
def multiply_deep(a, b, acc, TF32: tl.constexpr):
    """`multiply`, for a long sum. In full float32 one run of additions would lose digits."""
    if a.dtype == tl.float32 and not TF32:
        acc = multiply_now(a, b, acc, 0)
    else:
        acc = dot(a, b, acc, TF32)
    return acc


@triton.jit(do_not_specialize=["batches"])
def _product_kernel(
    a, a_batch, a_row, a_inner, b, b_batch, b_inner, b_column, out, batches, rows, columns, inner,
    SPLITS: tl.constexpr, PASSES: tl.constexpr, BLOCK: tl.constexpr, DEPTH: tl.constexpr,
):
    program = tl.program_id(0).to(tl.int64)
    across, down = tl.cdiv(columns, BLOCK), tl.cdiv(rows, BLOCK)
    column = block_range(program % across * BLOCK, BLOCK)[None, :]
    row = block_range(program // across % down * BLOCK, BLOCK)[:, None]
    batch, split = program // (across * down), tl.program_id(1).to(tl.int64)
    a += batch * a_batch + row * a_row
    b += batch * b_batch + column * b_column
    acc = tl.zeros((BLOCK, BLOCK), tl.float32)
    for start in range(split * DEPTH, inner, SPLITS * DEPTH):
        k = block_range(start, DEPTH)
        left = tl.load(a + k[None, :] * a_inner, (row < rows) & (k[None, :] < inner), other=0.0)
        right = tl.load(
            b + k[:, None] * b_inner, (k[:, None] < inner) & (column < columns), other=0.0
        )
        acc = multiply(left, right, acc, PASSES)
    at = ((split * batches + batch) * rows + row) * columns + column
    tl.store(out + at, acc, (row < rows) & (column < columns))


def product(a: Tensor, b: Tensor, passes: int, *, splits: int = 1) -> Tensor:
    """`a @ b` of two matrices or two batches. In float32, `splits` programs share each sum."""
    if a.element_size() == 2 or not targets.of(a.device).arch:
        return torch.mm(a, b) if a.ndim == 2 else torch.bmm(a, b)
    if a.ndim == 2:
        return product(a[None], b[None], passes, splits=splits)[0]
    parts = _parts(a, b, splits, PASSES=passes, BLOCK=_BLOCK, DEPTH=_DEPTH, num_stages=2)
    return parts[0] if splits == 1 else parts.sum(0)


def product_in_float32(a: Tensor, b: Tensor) -> Tensor:
    """Of two batches in 16 bits. Inductor's C++ cannot ask cuBLAS for that."""
    if not targets.of(a.device).arch:
        return torch.bmm(a.float(), b.float())
    if a.is_cuda and not (_torch.exporting() or _torch.wrapping_in_cpp()):
        return torch.bmm(a, b, out_dtype=torch.float32)
    return _parts(a, b, 1, PASSES=0, BLOCK=128, DEPTH=64, num_warps=8, num_stages=3)[0]


def _parts(a: Tensor, b: Tensor, splits: int, **tiles: int) -> Tensor:
    (batches, rows, inner), columns, block = a.shape, b.shape[2], tiles["BLOCK"]
    out = a.new_empty(splits, batches, rows, columns, dtype=torch.float32)
    launch(
        _product_kernel, (batches * ceil_div(rows, block) * ceil_div(columns, block), splits),
        a, *a.stride(), b, *b.stride(), out, batches, rows, columns, inner, SPLITS=splits, **tiles,
    )
    return out
