"""The gradients of the norm of planes.

A thread has two pixels, and many of their channels. Triton would give it eight pixels of a few
channels, which leaves most of each sum to shuffles. For the same reason a program has few warps.
"""

from typing import Any

import torch
from torch import Tensor

from opsreg._triton import gl, gluon
from opsreg.kernels.launch import multiprocessors, power_of_two
from opsreg.kernels.pair.multiplication.hopper.frame import LEAST_VARIANCE
from opsreg.kernels.pair.multiplication.hopper.tiles import SIDE
from opsreg.kernels.pair.multiplication.pixels import pixel_space
from opsreg.launching import launch


@gluon.jit
def _means(first, second, WIDTH: gl.constexpr):
    """Of each pixel, for two tuples of runs at once."""
    both = gl.join(first[0], second[0])
    for n in gl.static_range(1, len(first)):
        both += gl.join(first[n], second[n])
    LAYOUT: gl.constexpr = gl.SliceLayout(0, first[0].type.layout)
    return [gl.convert_layout(x, LAYOUT)[None, :] / WIDTH for x in gl.sum(both, 0).split()]


@gluon.jit
def _of_thread(x):
    """The sum of its two pixels."""
    return gl.sum(x.reshape([x.shape[0], x.shape[1] // 2, 2]), 2)


@gluon.jit
def _run_at(start, own, pixels, tile, RUN: gl.constexpr):
    return start + (tile.to(gl.int64) * own.shape[1] + RUN * SIDE * pixels) + own


@gluon.jit
def _load(x, grad, own, pixels, tile, tiles, RUNS: gl.constexpr):
    given, grads = (), ()
    for run in gl.static_range(RUNS):
        given += (gl.load(_run_at(x, own, pixels, tile, run), tile < tiles),)
        grads += (gl.load(_run_at(grad, own, pixels, tile, run), tile < tiles),)
    return given, grads


@gluon.jit(do_not_specialize=["batch", "n"])
def planes_norm_backward_kernel(
    x, weight, grad, grad_x, partial_sums, batch, n, eps, WIDTH: gl.constexpr, PIXELS: gl.constexpr
):
    RUNS: gl.constexpr = WIDTH // SIDE
    LANES: gl.constexpr = [64 // PIXELS, PIXELS // 2]
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 2], LANES, [gl.num_warps(), 1], [1, 0])
    pixels = pixel_space(batch, n)[2]
    channel = gl.arange(0, SIDE, gl.SliceLayout(1, LAYOUT))[:, None]
    own = channel * pixels + gl.arange(0, PIXELS, gl.SliceLayout(0, LAYOUT))[None, :]
    zero, sums = _of_thread(gl.full([SIDE, PIXELS], 0, gl.float32, LAYOUT)), ()
    for _ in gl.static_range(2 * RUNS):
        sums += (zero,)
    tiles, scales = (pixels // PIXELS).to(gl.int32), ()
    for run in gl.static_range(RUNS):
        scales += (1.0 if weight is None else gl.load(weight + run * SIDE + channel),)
    ahead = _load(x, grad, own, pixels, gl.program_id(0), tiles, RUNS)
    for tile in range(gl.program_id(0), tiles, gl.num_programs(0)):
        given = [part.to(gl.float32) for part in ahead[0]]
        grads = [part.to(gl.float32) for part in ahead[1]]
        ahead = _load(x, grad, own, pixels, tile + gl.num_programs(0), tiles, RUNS)
        scaled, along = (), ()
        for run in gl.static_range(RUNS):
            scaled += (grads[run] * scales[run],)
        mean, shift = _means(given, scaled, WIDTH)
        centered = [part - mean for part in given]
        for run in gl.static_range(RUNS):
            along += (scaled[run] * centered[run],)
        variance, slope = _means([part * part for part in centered], along, WIDTH)
        factor = gl.rsqrt(gl.maximum(variance + gl.cast(eps, gl.float32), LEAST_VARIANCE))
        slope, added = slope * factor, ()
        for run in gl.static_range(RUNS):
            standard = centered[run] * factor
            result = (scaled[run] - shift - standard * slope) * factor
            gl.store(_run_at(grad_x, own, pixels, tile, run), result)
            added += (sums[2 * run] + _of_thread(grads[run] * standard),)
            added += (sums[2 * run + 1] + _of_thread(grads[run]),)
        sums = added
    for part in gl.static_range(2 * RUNS):
        total = gl.sum(sums[part], 1)
        at = (2 * gl.program_id(0) + part % 2) * WIDTH + part // 2 * SIDE
        gl.store(partial_sums + at + gl.arange(0, SIDE, total.type.layout), total)


def planes_norm_backward(
    x: Tensor, weight: Tensor | None, grad: Tensor, batch: Any, n: Any, eps: float
) -> tuple[Tensor, ...]:
    """The gradients of x, the weight and the bias."""
    width = int(x.shape[0])
    warps = 4 if width <= 256 else 8
    programs = 8 // warps * multiprocessors(x.device)
    grad_x, partial = x.new_empty(x.shape), x.new_empty(programs, 2, width, dtype=torch.float32)
    launch(
        planes_norm_backward_kernel, (programs,), x, weight, grad, grad_x, partial, batch, n, eps,
        WIDTH=width, PIXELS=1024 * warps // power_of_two(width), num_warps=warps,
        writes=["grad_x", "partial_sums"],
    )
    return grad_x, *partial.sum(0).unbind()
