"""From a pair tensor to attention's bias in one pass each way: residual, norm, projection and mask.

The norm's weight is folded into the projection, so that each run of columns is multiplied as it
comes, and the statistics apply to the few results. Those results also give the backward the sums
that a norm's gradient needs, so it too never holds a whole row.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from opsreg import targets
from opsreg._triton import tl, triton
from opsreg.kernels.arithmetic import block_range
from opsreg.kernels.launch import ceil_div, hint, launch, packed, power_of_two
from opsreg.kernels.products import multiply, multiply_now, passes
from opsreg.kernels.tables import Config, Tunable
from opsreg.targets import Target

WIDEST, MOST_HEADS = 1024, 64
NORMS = (None, "rms_norm", "layer_norm")
_NARROW = 32
"""Under this width a norm's gradient nearly cancels, so it is made from float32 results."""


@triton.jit
def _fold_kernel(
    weight, bias, norm_weight, norm_bias, folded, centered, offsets,
    WIDTH: tl.constexpr, NORM: tl.constexpr, BLOCK: tl.constexpr,
):
    head, column = tl.program_id(0), tl.arange(0, BLOCK)
    at, inside = head * WIDTH + column, column < WIDTH
    row = tl.load(weight + at, inside, other=0.0).to(tl.float32)
    constant = tl.zeros((), tl.float32)
    if bias is not None:
        constant += tl.load(bias + head).to(tl.float32)
    if norm_bias is not None:
        constant += tl.sum(row * tl.load(norm_bias + column, inside, other=0.0).to(tl.float32))
    if norm_weight is not None:
        row *= tl.load(norm_weight + column, inside, other=0.0).to(tl.float32)
    rounded = row.to(folded.dtype.element_ty)
    total = tl.sum(rounded.to(tl.float32))
    tl.store(folded + at, rounded, inside)
    tl.store(centered + at, (rounded - total / WIDTH) * (WIDTH > 1) if NORM == 2 else rounded, inside)
    tl.store(offsets + 2 * head, total)
    tl.store(offsets + 2 * head + 1, constant)


@triton.jit
def _updated(pair, update, at, mask):
    z = tl.load(pair + at, mask, other=0.0)
    if update is not None:
        z = (z.to(tl.float32) + tl.load(update + at, mask, other=0.0).to(tl.float32)).to(z.dtype)
    return z


@triton.jit(do_not_specialize=["keys"])
def _forward_kernel(
    pair, update, folded, offsets, mask, out_pair, out, standard, statistics, area, keys, eps, inf,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, NORM: tl.constexpr, MASKS_KEYS: tl.constexpr,
    PASSES: tl.constexpr, BLOCK_H: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK_C: tl.constexpr,
):
    tiles = tl.cdiv(area, BLOCK_P)
    batch = tl.program_id(0).to(tl.int64) // tiles
    pixel = block_range(tl.program_id(0).to(tl.int64) % tiles * BLOCK_P, BLOCK_P)[:, None]
    row, real = batch * area + pixel, pixel < area
    head, lane = tl.arange(0, BLOCK_H)[None, :], tl.arange(0, BLOCK_C)

    # Moments about the mean of the first columns lose nothing to a large mean.
    pivot = tl.zeros((BLOCK_P, 1), tl.float32)
    if NORM == 2:
        some = _updated(pair, update, row * WIDTH + lane[None, :], real & (lane[None, :] < WIDTH))
        pivot = tl.sum(some.to(tl.float32), 1)[:, None] / min(WIDTH, BLOCK_C)
    sums, squares = tl.zeros((BLOCK_P, BLOCK_C), tl.float32), tl.zeros((BLOCK_P, BLOCK_C), tl.float32)
    acc = tl.zeros((BLOCK_P, BLOCK_H), tl.float32)
    for start in range(0, WIDTH, BLOCK_C):
        column = start + lane
        at, inside = row * WIDTH + column[None, :], real & (column[None, :] < WIDTH)
        z = _updated(pair, update, at, inside)
        if update is not None:
            tl.store(out_pair + at, z, inside)
        moved = z.to(tl.float32) - pivot
        if WIDTH % BLOCK_C != 0:
            moved = tl.where(column[None, :] < WIDTH, moved, 0.0)
        sums += moved
        squares += moved * moved
        weights = tl.load(
            folded + head * WIDTH + column[:, None], (head < HEADS) & (column[:, None] < WIDTH), other=0.0
        )
        acc = multiply_now(moved if weights.dtype == tl.float32 else z, weights, acc, PASSES)

    if NORM > 0:
        mean, variance = pivot, tl.sum(squares, 1)[:, None] / WIDTH
        if NORM == 2:
            rest = tl.sum(sums, 1)[:, None] / WIDTH
            mean, variance = pivot + rest, tl.maximum(variance - rest * rest, 0.0)
            total = tl.load(offsets + 2 * head, head < HEADS, other=0.0)
            acc -= (rest if folded.dtype.element_ty == tl.float32 else mean) * total
        inverse_deviation = 1.0 / tl.sqrt_rn(variance + tl.cast(eps, tl.float32))
        acc *= inverse_deviation
        if standard is not None:
            tl.store(standard + row * BLOCK_H + head, acc, real)
            tl.store(statistics + 2 * row, mean, real)
            tl.store(statistics + 2 * row + 1, inverse_deviation, real)
    acc += tl.load(offsets + 2 * head + 1, head < HEADS, other=0.0)
    if mask is not None:
        valid = tl.load(mask + (batch * keys + pixel % keys if MASKS_KEYS else row), real, other=0)
        acc -= tl.cast(inf, tl.float32) * (1.0 - valid.to(tl.float32))
    tl.store(out + (batch * HEADS + head) * area + pixel, acc, real & (head < HEADS))


@triton.jit(do_not_specialize=["programs"])
def _backward_kernel(
    pair, centered, standard, statistics, grad, bypass, grad_pair, partial_sums, area, programs,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, NORM: tl.constexpr, PASSES: tl.constexpr,
    BLOCK_H: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK_C: tl.constexpr, STAGES: tl.constexpr,
):
    """`programs` share the pixels of each entry of the batch and each run of columns.

    Each sums a [WIDTH + 1, HEADS]: the folded weight's gradient, and then the bias's.
    """
    RUNS: tl.constexpr = (WIDTH + BLOCK_C - 1) // BLOCK_C
    program, run = tl.program_id(0).to(tl.int64) // RUNS, tl.program_id(0) % RUNS
    entry, pixel = program // programs, tl.arange(0, BLOCK_P)[:, None]
    head, column = tl.arange(0, BLOCK_H), run * BLOCK_C + tl.arange(0, BLOCK_C)
    in_weights = (head[:, None] < HEADS) & (column[None, :] < WIDTH)
    weights = tl.load(centered + head[:, None] * WIDTH + column[None, :], in_weights, other=0.0)
    grad += (entry * HEADS + head[None, :]) * area + pixel
    grad_weights = tl.zeros((BLOCK_C, BLOCK_H), tl.float32)
    grad_bias = tl.zeros((BLOCK_P, BLOCK_H), tl.float32)
    for tile in tl.range(program % programs, tl.cdiv(area, BLOCK_P), programs, num_stages=STAGES):
        first = tl.cast(tile, tl.int64) * BLOCK_P
        row, real = entry * area + first, first + pixel < area
        at, inside = pixel * WIDTH + column[None, :], real & (column[None, :] < WIDTH)
        z = tl.load(pair + row * WIDTH + at, inside, other=0.0).to(tl.float32)
        d = tl.load(grad + first, real & (head[None, :] < HEADS), other=0.0)
        grad_bias += d.to(tl.float32)
        grad_z = multiply(d.to(weights.dtype), weights, None, PASSES)
        if NORM > 0:
            results = tl.load(standard + row * BLOCK_H + (pixel * BLOCK_H + head[None, :]), real, 0.0)
            along = tl.sum(d.to(tl.float32) * results.to(tl.float32), 1)[:, None] / WIDTH
            inverse_deviation = tl.load(statistics + 2 * row + (2 * pixel + 1), real, other=0.0)
            if NORM == 2:
                z -= tl.load(statistics + 2 * row + 2 * pixel, real, other=0.0)
            z *= inverse_deviation
            grad_z = (grad_z - z * along) * inverse_deviation
        if bypass is not None:
            grad_z += tl.load(bypass + row * WIDTH + at, inside, other=0.0).to(tl.float32)
        tl.store(grad_pair + row * WIDTH + at, grad_z, inside)
        z, d = z.to(weights.dtype), d.to(weights.dtype)
        grad_weights = multiply_now(tl.trans(z), d, grad_weights, PASSES)
    sums = partial_sums + program * ((WIDTH + 1) * HEADS)
    tl.store(sums + column[:, None] * HEADS + head[None, :], grad_weights, tl.trans(in_weights))
    tl.store(sums + WIDTH * HEADS + head, tl.sum(grad_bias, 0), (head < HEADS) & (run == 0))


def _default(target: Target, bytes: int) -> Config:
    return {"pixels": 64, "columns": 128 // bytes, "warps": 4, "stages": 3 if bytes == 2 else 2}


def _worth_trying(c: Config, bytes: int) -> bool:
    return 16 <= c["pixels"] * c["columns"] // (32 * c["warps"]) <= 64 and c["pixels"] >= 16 * c["warps"] and c["stages"] > 1


_SPACE = {"pixels": (64, 128), "columns": (32, 64, 128), "warps": (4, 8), "stages": (1, 2, 3, 4)}
_FORWARD = Tunable("pair_bias.forward", _forward_kernel, ("bytes",), _SPACE, _default, _worth_trying)
_BACKWARD = Tunable("pair_bias.backward", _backward_kernel, ("bytes",), _SPACE, _default, _worth_trying)
_BACKWARD_PROGRAMS = 1584


class Saved(NamedTuple):
    updated: Tensor
    centered: Tensor
    standard: Tensor | None
    statistics: Tensor | None


def _constants(tunable: Tunable, folded: Tensor, weight: Tensor, norm: str | None) -> dict[str, Any]:
    heads, width = map(int, weight.shape)
    c = tunable.choose(targets.of(folded.device), bytes=folded.element_size())
    return {
        "HEADS": heads,
        "WIDTH": width,
        "NORM": NORMS.index(norm),
        "PASSES": passes(folded, "tf32" if weight.element_size() == 2 else None),
        "BLOCK_H": power_of_two(heads, 16),
        "BLOCK_P": c["pixels"],
        "BLOCK_C": min(c["columns"], power_of_two(width, 16)),
        "num_warps": c["warps"],
        "num_stages": c["stages"],
    }


def forward(
    pair: Tensor, update: Tensor | None, weight: Tensor, bias: Any, norm_weight: Any, norm_bias: Any,
    mask: Any, norm: str | None, eps: float, inf: float, dtype: torch.dtype, keep: bool,
) -> tuple[Tensor, Saved]:
    pair, (batch, queries, keys, _), (heads, width) = pair.contiguous(), pair.shape, map(int, weight.shape)
    # A float32 pair may pass float16's range before its norm, so it is multiplied as it is.
    working = pair.dtype if pair.dtype == weight.dtype else torch.float32
    folded, centered = (pair.new_empty(heads, width, dtype=working) for _ in range(2))
    offsets = pair.new_empty(heads, 2, dtype=torch.float32)
    launch(
        _fold_kernel, (heads,), *map(packed, (weight, bias, norm_weight, norm_bias)),
        folded, centered, offsets, WIDTH=width, NORM=NORMS.index(norm), BLOCK=power_of_two(width),
    )
    c, area = _constants(_FORWARD, folded, weight, norm), queries * keys
    standard = statistics = None
    if keep and norm is not None:
        kind = torch.float32 if width < _NARROW else weight.dtype
        standard = pair.new_empty(batch * area, c["BLOCK_H"], dtype=kind)
        statistics = pair.new_empty(batch * area, 2, dtype=torch.float32)
    updated = None if update is None else pair.new_empty(pair.shape)
    out = pair.new_empty(batch, heads, queries, keys, dtype=dtype)
    launch(
        _forward_kernel, (batch * ceil_div(area, c["BLOCK_P"]),),
        pair, packed(update), folded, offsets, packed(mask), updated, out, standard, statistics,
        area, keys, float(eps), float(inf), MASKS_KEYS=mask is not None and mask.ndim == 2, **c,
    )
    return out, Saved(pair if updated is None else updated, centered, standard, statistics)


def backward(
    grad: Tensor, bypass: Tensor | None, saved: Saved,
    weight: Tensor, norm_weight: Any, norm_bias: Any, norm: str | None,
) -> dict[str, Tensor]:
    """`bypass` is added to the pair's gradient."""
    pair, c = saved.updated, _constants(_BACKWARD, saved.centered, weight, norm)
    batch, area, runs = pair.shape[0], pair.shape[1] * pair.shape[2], ceil_div(c["WIDTH"], c["BLOCK_C"])
    programs = ceil_div(_BACKWARD_PROGRAMS, runs * max(hint(batch), 1))
    if isinstance(area, int):
        programs = min(programs, ceil_div(area, c["BLOCK_P"]))
    grad_pair = pair.new_empty(pair.shape)
    partial = pair.new_empty(batch * programs, c["WIDTH"] + 1, c["HEADS"], dtype=torch.float32)
    launch(
        _backward_kernel, (batch * programs * runs,), *saved, grad.contiguous(), packed(bypass),
        grad_pair, partial, area, programs, STAGES=c["num_stages"], **c,
    )
    sums = partial.sum(0)
    grad_folded, grad_bias = sums[:-1].T, sums[-1]
    grads = {"pair": grad_pair, "weight": grad_folded, "bias": grad_bias}
    if norm_weight is not None:
        grads |= {"weight": grad_folded * norm_weight, "norm_weight": (grad_folded * weight).sum(0)}
    if norm_bias is not None:
        grads["weight"] = torch.addcmul(grads["weight"], grad_bias[:, None], norm_bias)
        grads["norm_bias"] = (grad_bias[:, None] * weight).sum(0)
    return grads
