"""The layouts of a pair tensor's pixels, and the layer norm over each pixel's channels.

The caller's tensors are [batch, N, N, width]. Ours pad N to a multiple of 16, so that every N is
aligned and a tile never spans two entries of the batch. They are *rows*, [pixels, width], or
*planes*, [width, pixels], which the product of each channel takes as matrices. Padding holds zeros.
"""

from typing import Any

import torch
from torch import Tensor

from opsreg._triton import tl, triton
from opsreg.kernels.arithmetic import block_range
from opsreg.kernels.launch import ceil_div, launch, power_of_two

_PROGRAMS = 1056


def padded(n: Any) -> Any:
    return ceil_div(n, 16) * 16


@triton.constexpr_function
def _columns(width):
    return max(16, 1 << (width - 1).bit_length())


@triton.jit
def pixel_space(batch, n):
    """N, the padded N and the count of pixels, whose alignment the compiler thus knows."""
    side = tl.cdiv(tl.cast(n, tl.int32), 16) * 16
    return n, side, tl.cast(batch, tl.int64) * side * side


@triton.jit
def locate(space, first, ROWS: tl.constexpr):
    """Where the caller's tensors hold the pixels from `first` on, and whether they do."""
    n, side, _ = space
    line = first // side
    along = (first % side).to(tl.int32) + tl.arange(0, ROWS)
    i, j = (line % side).to(tl.int32) + along // side, along % side
    return (line // side * n + i) * n + j, (i < n) & (j < n)


@triton.jit
def _own(space, first, column, ROWS: tl.constexpr, WIDTH: tl.constexpr, PLANES: tl.constexpr):
    pixel = block_range(first, ROWS)[:, None]
    return column * space[2] + pixel if PLANES else pixel * WIDTH + column


@triton.jit
def _given(space, first, ROWS: tl.constexpr, WIDTH: tl.constexpr, PLANES: tl.constexpr):
    """The offsets and mask of a norm's input, which is planes or else the caller's."""
    column = tl.arange(0, _columns(WIDTH))[None, :]
    place, real = locate(space, first, ROWS)
    if PLANES:
        at, mask = _own(space, first, column, ROWS, WIDTH, True), column < WIDTH
    else:
        at, mask = place[:, None] * WIDTH + column, real[:, None] & (column < WIDTH)
    return at, mask, real[:, None]


@triton.jit
def _standardize(x, real, eps, WIDTH: tl.constexpr):
    centered = x - tl.sum(x, 1)[:, None] / WIDTH
    if x.shape[1] > WIDTH:
        centered = tl.where(tl.arange(0, x.shape[1])[None, :] < WIDTH, centered, 0.0)
    variance = tl.sum(centered * centered, 1)[:, None] / WIDTH
    inverse_deviation = tl.where(real, tl.rsqrt(variance + tl.cast(eps, tl.float32)), 0.0)
    return centered * inverse_deviation, inverse_deviation


@triton.jit
def _parameter(pointer, ABSENT: tl.constexpr, WIDTH: tl.constexpr):
    """Load it before the data: Triton computes in the layout of the later load."""
    column = tl.arange(0, _columns(WIDTH))[None, :]
    if pointer is None:
        values = tl.full(column.shape, ABSENT, tl.float32)
    else:
        values = tl.load(pointer + column, column < WIDTH, other=0.0).to(tl.float32)
    return values


@triton.jit
def _normalize(
    x, weight, bias, out, space, first, eps,
    ROWS: tl.constexpr, WIDTH: tl.constexpr, PLANES: tl.constexpr,
):
    column = tl.arange(0, _columns(WIDTH))[None, :]
    scale, shift = _parameter(weight, 1.0, WIDTH), _parameter(bias, 0.0, WIDTH)
    at, mask, real = _given(space, first, ROWS, WIDTH, PLANES)
    y, _ = _standardize(tl.load(x + at, mask, other=0.0).to(tl.float32), real, eps, WIDTH)
    y = y * scale + shift
    if out is not None:
        tl.store(out + _own(space, first, column, ROWS, WIDTH, PLANES), y, column < WIDTH)
    return y


@triton.jit
def prepare_operand(
    x, weight, bias, normed, like, space, first, eps,
    ROWS: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr, PLANES: tl.constexpr,
):
    """Normalises the program's pixels of `x` into `normed`, unless `x` is None and they are there.

    If one tile of DEPTH columns holds them it is returned, and `normed` may be None. Wider ones are
    read back a tile at a time, from the cache.
    """
    held = 0
    if WIDTH > DEPTH:
        if x is not None:
            STEP: tl.constexpr = min(ROWS, max(16, 8192 // _columns(WIDTH)))
            for offset in tl.range(0, ROWS, STEP, num_stages=3):
                _normalize(x, weight, bias, normed, space, first + offset, eps, STEP, WIDTH, PLANES)
            tl.debug_barrier()
    elif x is None:
        held = _read(normed, space, first, 0, ROWS, WIDTH, DEPTH, PLANES)
    else:
        held = _normalize(x, weight, bias, normed, space, first, eps, ROWS, WIDTH, PLANES)
        held = held.to(like.dtype.element_ty)
    return held


@triton.jit
def _read(
    normed, space, first, start,
    ROWS: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr, PLANES: tl.constexpr,
):
    column = start + tl.arange(0, DEPTH)[None, :]
    at = normed + _own(space, first, column, ROWS, WIDTH, PLANES)
    return tl.load(at) if WIDTH % DEPTH == 0 else tl.load(at, column < WIDTH, other=0.0)


@triton.jit
def operand_tile(
    held, normed, space, first, start,
    ROWS: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr, PLANES: tl.constexpr,
):
    """The columns from `start` of what `prepare_operand` made."""
    if WIDTH > DEPTH:
        tile = _read(normed, space, first, start, ROWS, WIDTH, DEPTH, PLANES)
    else:
        tile = held
    return tile


@triton.jit(do_not_specialize=["batch", "n"])
def _norm_backward_kernel(
    x, weight, grad, second_grad, third_grad, grad_x, partial_sums, batch, n, eps,
    ROWS: tl.constexpr, WIDTH: tl.constexpr, PLANES: tl.constexpr,
):
    space, scale = pixel_space(batch, n), _parameter(weight, 1.0, WIDTH)
    column = tl.arange(0, _columns(WIDTH))[None, :]
    grad_weight = tl.zeros((ROWS, _columns(WIDTH)), tl.float32)
    grad_bias = tl.zeros((ROWS, _columns(WIDTH)), tl.float32)
    for tile in range(tl.program_id(0), space[2] // ROWS, tl.num_programs(0)):
        first = tl.cast(tile, tl.int64) * ROWS
        at, mask, real = _given(space, first, ROWS, WIDTH, PLANES)
        own = _own(space, first, column, ROWS, WIDTH, PLANES)
        values = tl.load(x + at, mask, other=0.0).to(tl.float32)
        d = tl.load(grad + own, column < WIDTH, other=0.0).to(tl.float32)
        if second_grad is not None:
            d += tl.load(second_grad + own, column < WIDTH, other=0.0).to(tl.float32)
            d += tl.load(third_grad + own, column < WIDTH, other=0.0).to(tl.float32)
        standard, inverse_deviation = _standardize(values, real, eps, WIDTH)
        grad_weight += d * standard
        grad_bias += d
        d *= scale
        centering = (tl.sum(d, 1)[:, None] + standard * tl.sum(d * standard, 1)[:, None]) / WIDTH
        # One column's is zero, but an FMA would leave a rounding over √eps.
        tl.store(grad_x + at, (d - centering) * inverse_deviation * (WIDTH > 1), mask)
    sums = partial_sums + tl.program_id(0) * (2 * WIDTH) + column
    tl.store(sums, tl.sum(grad_weight, 0)[None, :], column < WIDTH)
    tl.store(sums + WIDTH, tl.sum(grad_bias, 0)[None, :], column < WIDTH)


def norm_backward(
    x: Tensor, weight: Tensor | None, grads: list[Tensor], batch: Any, n: Any, eps: float
) -> tuple[Tensor, ...]:
    """The gradients of x, the weight and the bias, from one or three parts of the result's."""
    planes = x.ndim == 2
    width = int(x.shape[0 if planes else -1])
    columns = power_of_two(width, 16)
    rows = min(max(4096 // columns, 16) if planes else 2048 // columns, 128)
    programs = _PROGRAMS
    if isinstance(pixels := batch * padded(n) ** 2, int):
        programs = min(programs, pixels // rows)
    grad_x, partial = x.new_empty(x.shape), x.new_empty(programs, 2, width, dtype=torch.float32)
    launch(
        _norm_backward_kernel, (programs,),
        x, weight, *[*grads, None, None][:3], grad_x, partial, batch, n, float(eps),
        ROWS=rows, WIDTH=width, PLANES=planes, num_warps=8 if rows * columns > 4096 else 4,
    )
    return grad_x, *partial.sum(0).unbind()
