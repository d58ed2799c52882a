"""The stages before and after the product. Each is a norm, two projections and a gate in one pass.

Given the gradient of its result, a stage writes those of its two projections instead.

Up to width 128 a program keeps its pixels, and past that it reads them back in tiles. Small tiles
are then bound by the L2 cache, as Triton has no multicast of weights between programs. Large ones
leave one program a multiprocessor, whose norm, products and gate take turns. Norms in passes of
their own or folded into the weights, persistent programs and a gate by cuBLAS each gain under 3%.
"""

from typing import Any

from torch import Tensor

from opsreg import targets
from opsreg._triton import tl, triton
from opsreg.kernels.arithmetic import block_range, sigmoid
from opsreg.kernels.launch import power_of_two, uses_fast_tanh
from opsreg.kernels.pair.multiplication.pixels import (
    locate,
    operand_tile,
    pixel_space,
    prepare_operand,
)
from opsreg.kernels.products import multiply
from opsreg.kernels.tables import Config, Tunable
from opsreg.targets import Target


@triton.jit
def _weights(weight, row, start, ROWS: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr):
    column = start + tl.arange(0, DEPTH)[None, :]
    at = weight + (row[:, None] * WIDTH + column)
    if tl.constexpr(ROWS) % row.shape[0] == 0 and WIDTH % DEPTH == 0:
        tile = tl.load(at)
    else:
        tile = tl.load(at, (row[:, None] < ROWS) & (column < WIDTH), other=0.0)
    return tile


@triton.jit
def _biased(acc, bias, index, COUNT: tl.constexpr):
    if bias is not None:
        acc += tl.load(bias + index, index < COUNT, other=0.0).to(tl.float32)
    return acc


@triton.jit(do_not_specialize=["batch", "n"])
def input_stage_kernel(
    x, norm_weight, norm_bias, y, p_weight, p_bias, g_weight, g_bias, mask, out, grad, grad_mask,
    batch, n, eps, WIDTH: tl.constexpr, CHANNELS: tl.constexpr, HIDES: tl.constexpr,
    FAST: tl.constexpr, PASSES: tl.constexpr,
    BLOCK_P: tl.constexpr, BLOCK_C: tl.constexpr, DEPTH: tl.constexpr,
):
    """Planes of mask · σ(g(y)) · p(y), where y = norm(x). Unless it HIDES, the mask is a factor."""
    space, first = pixel_space(batch, n), tl.program_id(0).to(tl.int64) * BLOCK_P
    resident = prepare_operand(
        x, norm_weight, norm_bias, y, p_weight, space, first, eps, BLOCK_P, WIDTH, DEPTH, False
    )
    place, real = locate(space, first, BLOCK_P)
    kept = real[None, :]
    if mask is not None:
        kept = tl.load(mask + place, real, other=0)[None, :]
    mask_sums = tl.zeros((BLOCK_P,), tl.float32)
    for first_channel in range(0, CHANNELS, BLOCK_C):
        channel = first_channel + tl.arange(0, BLOCK_C)
        p, g = tl.zeros((BLOCK_C, BLOCK_P), tl.float32), tl.zeros((BLOCK_C, BLOCK_P), tl.float32)
        for start in range(0, WIDTH, DEPTH):
            tile = operand_tile(resident, y, space, first, start, BLOCK_P, WIDTH, DEPTH, False)
            g_tile = _weights(g_weight, channel, start, CHANNELS, WIDTH, DEPTH)
            g = multiply(g_tile, tl.trans(tile), g, PASSES)
            p_tile = _weights(p_weight, channel, start, CHANNELS, WIDTH, DEPTH)
            p = multiply(p_tile, tl.trans(tile), p, PASSES)
        channel = channel[:, None]
        p = _biased(p, p_bias, channel, CHANNELS)
        gate = sigmoid(_biased(g, g_bias, channel, CHANNELS), FAST)
        at, inside = channel * space[2] + block_range(first, BLOCK_P)[None, :], channel < CHANNELS
        if grad is None:
            tl.store(out + at, masked(gate * p, kept, HIDES), inside)
        else:
            grad_p = gate * tl.load(grad + at, inside, other=0.0).to(tl.float32)
            if grad_mask is not None:
                mask_sums += tl.sum(grad_p * p, 0)
            tl.store(out + at, masked(grad_p, kept, HIDES), inside)
            grad_g = masked(grad_p * p * (1.0 - gate), kept, HIDES)
            tl.store(out + CHANNELS * space[2] + at, grad_g, inside)
    if grad_mask is not None:
        tl.store(grad_mask + place, mask_sums, real)


@triton.jit
def masked(x, kept, HIDES: tl.constexpr):
    return tl.where(kept != 0, x, 0.0) if HIDES else x * kept.to(tl.float32)


@triton.jit
def _project(
    resident, normed, weight, bias, column, space, first,
    COLUMNS: tl.constexpr, PASSES: tl.constexpr,
    BLOCK_P: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr, PLANES: tl.constexpr,
):
    acc = tl.zeros((BLOCK_P, column.shape[0]), tl.float32)
    for start in range(0, WIDTH, DEPTH):
        tile = operand_tile(resident, normed, space, first, start, BLOCK_P, WIDTH, DEPTH, PLANES)
        weights = _weights(weight, column, start, COLUMNS, WIDTH, DEPTH)
        acc = multiply(tile, tl.trans(weights), acc, PASSES)
    return _biased(acc, bias, column[None, :], COLUMNS)


@triton.jit(do_not_specialize=["batch", "n"])
def output_stage_kernel(
    x, x_weight, x_bias, y, t, t_weight, t_bias, u, p_weight, p_bias, g_weight, g_bias,
    out, grad, grad_g, batch, n, eps,
    WIDTH: tl.constexpr, CHANNELS: tl.constexpr, PASSES: tl.constexpr, BLOCK_P: tl.constexpr,
    BLOCK_C: tl.constexpr, Y_DEPTH: tl.constexpr, U_DEPTH: tl.constexpr, FAST: tl.constexpr,
):
    """σ(g(y)) · p(u), where y = norm(x), and u = norm(t) is planes that may overwrite `t`."""
    space, first = pixel_space(batch, n), tl.program_id(0).to(tl.int64) * BLOCK_P
    held_y = prepare_operand(
        x, x_weight, x_bias, y, g_weight, space, first, eps, BLOCK_P, WIDTH, Y_DEPTH, False
    )
    if u is None and CHANNELS > U_DEPTH:
        normed = t
    else:
        normed = u
    held_u = prepare_operand(
        t, t_weight, t_bias, normed, p_weight, space, first, eps, BLOCK_P, CHANNELS, U_DEPTH, True
    )
    place, real = locate(space, first, BLOCK_P)
    for first_column in range(0, WIDTH, BLOCK_C):
        column = first_column + tl.arange(0, BLOCK_C)
        g = _project(
            held_y, y, g_weight, g_bias, column, space, first,
            WIDTH, PASSES, BLOCK_P, WIDTH, Y_DEPTH, False,
        )
        gate = sigmoid(g, FAST)
        p = _project(
            held_u, normed, p_weight, p_bias, column, space, first,
            WIDTH, PASSES, BLOCK_P, CHANNELS, U_DEPTH, True,
        )
        at, inside = place[:, None] * WIDTH + column[None, :], column[None, :] < WIDTH
        if grad is None:
            tl.store(out + at, gate * p, real[:, None] & inside)
        else:
            grad_p = gate * tl.load(grad + at, real[:, None] & inside, other=0.0).to(tl.float32)
            own = block_range(first, BLOCK_P)[:, None] * WIDTH + column[None, :]
            tl.store(out + own, grad_p, inside)
            tl.store(grad_g + own, grad_p * p * (1.0 - gate), inside)


def _default(target: Target, bytes: int, wide: bool, backward: bool) -> Config:
    if bytes == 4:
        return {"BLOCK_P": 64, "BLOCK_C": 64, "BLOCK_K": 32, "num_warps": 4, "num_stages": 2}
    stages = 3 if wide else 1
    return {"BLOCK_P": 64, "BLOCK_C": 64, "BLOCK_K": 64, "num_warps": 4, "num_stages": stages}


def _worth_trying(c: Config, bytes: int, wide: bool, backward: bool) -> bool:
    sums = c["BLOCK_P"] * c["BLOCK_C"] // (32 * c["num_warps"])
    if wide:
        return sums in (32, 64) and c["num_stages"] > 2 and min(c["BLOCK_P"], c["BLOCK_C"]) >= 64
    return sums in (16, 32, 64) and c["num_stages"] < 3 and c["BLOCK_K"] == 64


_SPACE = {
    "BLOCK_P": (64, 128, 256),
    "BLOCK_C": (32, 64, 128),
    "BLOCK_K": (32, 64),
    "num_warps": (4, 8),
    "num_stages": (1, 2, 3, 4),
}
_SEARCH = ("bytes", "wide", "backward"), _SPACE, _default, _worth_trying
INPUT = Tunable("triangle_multiplication.input", input_stage_kernel, *_SEARCH)
OUTPUT = Tunable("triangle_multiplication.output", output_stage_kernel, *_SEARCH)


def is_wide(weight: Tensor) -> bool:
    """Whether the operand of this projection is too wide for a program to hold."""
    return int(weight.shape[1]) > (128 if weight.element_size() == 2 else 16)


def tiles(tunable: Tunable, backward: bool, **operands: Tensor) -> dict[str, Any]:
    """A launch's constants. Each of `operands` names the depth of the tiles of a weight."""
    weight, wide = next(iter(operands.values())), any(map(is_wide, operands.values()))
    c = tunable.choose(
        targets.of(weight.device), bytes=weight.element_size(), wide=wide, backward=backward
    )
    depths = {
        name: min(c["BLOCK_K"], power_of_two(w.shape[1]) // 2)
        if is_wide(w)
        else power_of_two(w.shape[1], 16)
        for name, w in operands.items()
    }
    return depths | {
        "FAST": uses_fast_tanh(weight),
        "BLOCK_P": c["BLOCK_P"],
        "BLOCK_C": min(c["BLOCK_C"], power_of_two(weight.shape[0], 16)),
        "num_warps": c["num_warps"],
        "num_stages": c["num_stages"],
    }
