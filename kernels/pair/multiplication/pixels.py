"""The layouts of a pair tensor's pixels, and the layer norm over each pixel's channels.

The caller's tensors are [batch, N, N, width]. Ours pad N to a multiple of 16, so that every N is
aligned and a tile never spans two entries of the batch. They are *rows*, [pixels, width], or
*planes*, [width, pixels], which the product of each channel takes as matrices. Padding holds zeros.
"""

from typing import Any

import torch
from torch import Tensor

from opsreg._triton import tl, triton
from opsreg.kernels.launch import ceil_div, power_of_two
from opsreg.launching import launch

_PROGRAMS = 1056


def padded(n: Any) -> Any:
    return ceil_div(n, 16) * 16


@triton.constexpr_function
def _run(width):
    """A norm takes the channels in runs this long, so that a pixel's stay within a warp."""
    return max(16, 1 << (width - 1).bit_length()) if width <= 128 else 64


@triton.constexpr_function
def _runs(width):
    return 1 if width <= 128 else (width + 63) // 64


@triton.constexpr_function
def _step(width, rows):
    """How many of a program's rows it normalises at a time."""
    return min(rows, 64 if width <= 128 else 32 if width <= 256 else 16)


@triton.jit
def pixel_space(batch, n):
    """N, the padded N and the count of pixels, whose alignment the compiler thus knows."""
    side = tl.cdiv(tl.cast(n, tl.int32), 16) * 16
    return tl.cast(n, tl.int32), side, tl.cast(batch, tl.int64) * side * side


@triton.jit
def coordinates(space, first, further):
    """(entry, i, j) of the pixels that are so much `further` than `first`, in the same tile."""
    side = space[1]
    line = (first // 16).to(tl.int32) // (side // 16)  # Dividing in 64 bits is slow.
    along = (first - line.to(tl.int64) * side).to(tl.int32) + further
    return line // side, line % side + along // side, along % side


@triton.jit
def place_of(space, first, further):
    """Where the caller's tensors hold those pixels, and whether they do."""
    entry, i, j = coordinates(space, first, further)
    return (entry * space[0] + i).to(tl.int64) * space[0] + j, (i < space[0]) & (j < space[0])


@triton.jit
def locate(space, first, ROWS: tl.constexpr):
    return place_of(space, first, tl.arange(0, ROWS))


@triton.jit
def _own(x, space, first, column, ROWS: tl.constexpr, WIDTH: tl.constexpr, PLANES: tl.constexpr):
    pixel = tl.arange(0, ROWS)[:, None]
    if PLANES:
        at = x + first + (column * space[2] + pixel)
    else:
        at = x + first * WIDTH + (pixel * WIDTH + column)
    return at


@triton.jit
def _channels(run, WIDTH: tl.constexpr):
    column = run * _run(WIDTH) + tl.arange(0, _run(WIDTH))[None, :]
    return column, column < WIDTH


@triton.jit
def _given(x, space, first, run, ROWS: tl.constexpr, WIDTH: tl.constexpr, PLANES: tl.constexpr):
    """The addresses and mask of a norm's input, which is planes or else the caller's."""
    column, mask = _channels(run, WIDTH)
    if PLANES:
        at = _own(x, space, first, column, ROWS, WIDTH, True)
    else:
        place, real = locate(space, first, ROWS)
        at, mask = x + place[:, None] * WIDTH + column, real[:, None] & mask
    return at, mask


@triton.jit
def _parameters(pointer, ABSENT: tl.constexpr, WIDTH: tl.constexpr):
    """Load them before the data: Triton computes in the layout of the later load."""
    runs = ()
    for run in tl.static_range(_runs(WIDTH)):
        column, inside = _channels(run, WIDTH)
        if pointer is None:
            runs += (tl.full(column.shape, ABSENT, tl.float32),)
        else:
            runs += (tl.load(pointer + column, inside, other=0.0).to(tl.float32),)
    return runs


@triton.jit
def _standardized(
    x, space, first, eps, ROWS: tl.constexpr, WIDTH: tl.constexpr, PLANES: tl.constexpr
):
    """The runs of (x - mean) / deviation, and 1 / deviation. Both are zero in the padding."""
    runs, centered = (), ()
    for run in tl.static_range(_runs(WIDTH)):
        at, mask = _given(x, space, first, run, ROWS, WIDTH, PLANES)
        runs += (tl.load(at, mask, other=0.0).to(tl.float32),)
    mean = _mean(runs, WIDTH)
    for run in tl.static_range(len(runs)):
        centered += (tl.where(_channels(run, WIDTH)[1], runs[run] - mean, 0.0),)
    variance = _mean([part * part for part in centered], WIDTH)
    real = locate(space, first, ROWS)[1][:, None]
    inverse_deviation = tl.where(real, tl.rsqrt(variance + tl.cast(eps, tl.float32)), 0.0)
    return [part * inverse_deviation for part in centered], inverse_deviation


@triton.jit
def _mean(runs, WIDTH: tl.constexpr):
    total = runs[0]
    for run in tl.static_range(1, len(runs)):
        total += runs[run]
    return tl.sum(total, 1)[:, None] / WIDTH


@triton.jit
def _normalize(
    x, scales, shifts, out, space, first, eps,
    ROWS: tl.constexpr, WIDTH: tl.constexpr, PLANES: tl.constexpr,
):
    """Returns the last run."""
    standard, _ = _standardized(x, space, first, eps, ROWS, WIDTH, PLANES)
    for run in tl.static_range(len(standard)):
        y = standard[run] * scales[run] + shifts[run]
        if out is not None:
            column, inside = _channels(run, WIDTH)
            tl.store(_own(out, space, first, column, ROWS, WIDTH, PLANES), y, inside)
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
    resident, scales, shifts = 0, _parameters(weight, 1.0, WIDTH), _parameters(bias, 0.0, WIDTH)
    if WIDTH > DEPTH:
        if x is not None:
            STEP: tl.constexpr = _step(WIDTH, ROWS)
            for offset in tl.range(0, ROWS, STEP, num_stages=3):
                part = first + offset
                _normalize(x, scales, shifts, normed, space, part, eps, STEP, WIDTH, PLANES)
            tl.debug_barrier()
    elif x is None:
        resident = _read(normed, space, first, 0, ROWS, WIDTH, DEPTH, PLANES)
    else:
        resident = _normalize(x, scales, shifts, normed, space, first, eps, ROWS, WIDTH, PLANES)
        resident = resident.to(like.dtype.element_ty)
    return resident


@triton.jit
def _read(
    normed, space, first, start,
    ROWS: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr, PLANES: tl.constexpr,
):
    column = start + tl.arange(0, DEPTH)[None, :]
    at = _own(normed, space, first, column, ROWS, WIDTH, PLANES)
    return tl.load(at) if WIDTH % DEPTH == 0 else tl.load(at, column < WIDTH, other=0.0)


@triton.jit
def operand_tile(
    resident, normed, space, first, start,
    ROWS: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr, PLANES: tl.constexpr,
):
    """The columns from `start` of what `prepare_operand` made."""
    if WIDTH > DEPTH:
        tile = _read(normed, space, first, start, ROWS, WIDTH, DEPTH, PLANES)
    else:
        tile = resident
    return tile


@triton.jit(do_not_specialize=["batch", "n"])
def _norm_kernel(
    x, weight, bias, out, batch, n, eps,
    ROWS: tl.constexpr, WIDTH: tl.constexpr, PLANES: tl.constexpr,
):
    scales, shifts = _parameters(weight, 1.0, WIDTH), _parameters(bias, 0.0, WIDTH)
    space, first = pixel_space(batch, n), tl.program_id(0).to(tl.int64) * ROWS
    _normalize(x, scales, shifts, out, space, first, eps, ROWS, WIDTH, PLANES)


def norm_into(out: Tensor, x: Tensor, affine: Any, batch: Any, n: Any, eps: float) -> Tensor:
    """Planes of planes, or rows of the caller's tensor."""
    planes = x.ndim == 2
    width = int(x.shape[0 if planes else -1])
    rows = min(max(8192 // power_of_two(width), 16), 64)
    launch(
        _norm_kernel, (batch * padded(n) ** 2 // rows,), x, *affine, out, batch, n, eps,
        ROWS=rows, WIDTH=width, PLANES=planes,
    )
    return out


@triton.jit(do_not_specialize=["batch", "n"])
def _norm_backward_kernel(
    x, weight, grad, second_grad, third_grad, grad_x, partial_sums, batch, n, eps,
    ROWS: tl.constexpr, WIDTH: tl.constexpr, PLANES: tl.constexpr,
):
    space, scales = pixel_space(batch, n), _parameters(weight, 1.0, WIDTH)
    RUN: tl.constexpr = _run(WIDTH)
    grad_weight = [tl.zeros((ROWS, RUN), tl.float32) for _ in scales]
    grad_bias = grad_weight
    for tile in range(tl.program_id(0), space[2] // ROWS, tl.num_programs(0)):
        first = tl.cast(tile, tl.int64) * ROWS
        standard, inverse_deviation = _standardized(x, space, first, eps, ROWS, WIDTH, PLANES)
        scaled, along, weight_sums, bias_sums = (), (), (), ()
        for run in tl.static_range(len(scales)):
            d = _read(grad, space, first, run * RUN, ROWS, WIDTH, RUN, PLANES).to(tl.float32)
            if second_grad is not None:
                d += _read(second_grad, space, first, run * RUN, ROWS, WIDTH, RUN, PLANES)
                d += _read(third_grad, space, first, run * RUN, ROWS, WIDTH, RUN, PLANES)
            weight_sums += (grad_weight[run] + d * standard[run],)
            bias_sums += (grad_bias[run] + d,)
            scaled += (d * scales[run],)
            along += (scaled[run] * standard[run],)
        grad_weight, grad_bias = weight_sums, bias_sums
        mean, slope = _mean(scaled, WIDTH), _mean(along, WIDTH)
        for run in tl.static_range(len(scales)):
            at, mask = _given(grad_x, space, first, run, ROWS, WIDTH, PLANES)
            result = (scaled[run] - mean - standard[run] * slope) * inverse_deviation
            tl.store(at, result, mask)
    for run in tl.static_range(len(scales)):
        column, inside = _channels(run, WIDTH)
        sums = partial_sums + tl.program_id(0) * (2 * WIDTH) + column
        tl.store(sums, tl.sum(grad_weight[run], 0)[None, :], inside)
        tl.store(sums + WIDTH, tl.sum(grad_bias[run], 0)[None, :], inside)


def norm_backward(
    x: Tensor, weight: Tensor | None, grads: list[Tensor], batch: Any, n: Any, eps: float
) -> tuple[Tensor, ...]:
    """The gradients of x, the weight and the bias, from one or three parts of the result's."""
    planes = x.ndim == 2
    width = int(x.shape[0 if planes else -1])
    columns = power_of_two(width, 16)
    rows = min(max((4096 if planes else 2048) // columns, 16), 128)
    programs = _PROGRAMS
    if isinstance(pixels := batch * padded(n) ** 2, int):
        programs = min(programs, pixels // rows)
    grad_x, partial = x.new_empty(x.shape), x.new_empty(programs, 2, width, dtype=torch.float32)
    launch(
        _norm_backward_kernel, (programs,),
        x, weight, *[*grads, None, None][:3], grad_x, partial, batch, n, float(eps),
        ROWS=rows, WIDTH=width, PLANES=planes, num_warps=8 if rows * width > 6144 else 4,
    )
    return grad_x, *partial.sum(0).unbind()
