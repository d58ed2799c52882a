"""Dense products. cuBLAS makes them, except where a 16-bit kernel of ours spares a cost.

With SiLU in its epilogue it spares a pass over the result. On a small product it spares the host,
to which a call of cuBLAS costs several times as long as the product takes.
"""

from typing import Any

import torch
from torch import Tensor

from opsreg import targets
from opsreg._triton import tl, triton
from opsreg.kernels.arithmetic import block_range, silu_of_half
from opsreg.kernels.launch import (
    ceil_div,
    is_at_most,
    packed,
    power_of_two,
    unit_stride,
    uses_fast_tanh,
)
from opsreg.kernels.scheduling import swizzled
from opsreg.kernels.tables import Config, Tunable
from opsreg.launching import build_ahead, launch
from opsreg.launching.ahead import is_building
from opsreg.targets import Target

_MOST_MULTIPLICATIONS, _DEEPEST = 2**30, 2048
"""Of a small product. Past either, cuBLAS has better tiles or shares a sum among programs."""


@triton.jit(do_not_specialize=["rows"])
def _linear_kernel(
    x, weight, bias, residual, out, activated, x_stride, k_stride, n_stride, residual_stride, rows,
    K: tl.constexpr, N: tl.constexpr, FAST: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):
    row_tiles = tl.cast((rows + BLOCK_M - 1) // BLOCK_M, tl.int32)
    row_tile, column_tile = swizzled(tl.program_id(0), row_tiles, tl.cdiv(N, BLOCK_N), 8, False)
    row = block_range(row_tile.to(tl.int64) * BLOCK_M, BLOCK_M)[:, None]
    column = block_range(column_tile * BLOCK_N, BLOCK_N)[None, :]
    k = block_range(0, BLOCK_K)
    x_at = x + tl.minimum(row, rows - 1) * x_stride + k[None, :]
    w_at = weight + k[:, None] * k_stride + column * n_stride
    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, K, BLOCK_K):
        if K % BLOCK_K == 0 and N % BLOCK_N == 0:
            a, b = tl.load(x_at), tl.load(w_at)
        else:
            a = tl.load(x_at, k[None, :] < K - start, other=0.0)
            b = tl.load(w_at, (k[:, None] < K - start) & (column < N), other=0.0)
        acc = tl.dot(a, b, acc)
        x_at += BLOCK_K
        w_at += tl.cast(k_stride, tl.int64) * BLOCK_K

    mask = (row < rows) & (column < N)
    if bias is not None:
        acc += tl.load(bias + column, column < N, other=0.0)
    if residual is not None:
        acc += tl.load(residual + row * residual_stride + column, mask, other=0.0)
    if out is not None:
        tl.store(out + row * N + column, acc, mask)
    if activated is not None:
        tl.store(activated + row * N + column, silu_of_half(0.5 * acc, FAST)[0], mask)


def _default(target: Target, keeping: bool) -> Config:
    return {"BLOCK_M": 128, "BLOCK_N": 128, "BLOCK_K": 32, "num_warps": 4, "num_stages": 3}


def _worth_trying(c: Config, keeping: bool) -> bool:
    sums = c["BLOCK_M"] * c["BLOCK_N"] // (32 * c["num_warps"])
    return sums in (64, 128) and c["BLOCK_M"] >= 16 * c["num_warps"] and c["BLOCK_N"] >= 128


_SPACE = {
    "BLOCK_M": (64, 128, 256),
    "BLOCK_N": (64, 128, 256),
    "BLOCK_K": (32, 64),
    "num_warps": (4, 8),
    "num_stages": (3, 4),
}
_TUNABLE = Tunable("linear_silu", _linear_kernel, ("keeping",), _SPACE, _default, _worth_trying)


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None = None
) -> Tensor:
    """x @ weight + bias + residual. A row count that is symbolic is taken to be large."""
    rows, (k, n) = x.shape[0], map(int, weight.shape)
    if x.element_size() == 2 and k <= _DEEPEST:
        if is_at_most(rows * (k * n), _MOST_MULTIPLICATIONS):
            return _small(x, weight, bias, residual)
        build_ahead(_small, x, weight, bias, residual)
    if is_building():
        return x.new_empty(rows, n)
    if bias is None:
        return x @ weight if residual is None else torch.addmm(residual, x, weight)
    out = torch.addmm(bias, x, weight)
    return out if residual is None else out.add_(residual)


def linear_silu(x: Tensor, weight: Tensor, bias: Tensor | None, keep: bool) -> tuple[Any, Tensor]:
    """z = x @ weight + bias if `keep`, and silu(z)."""
    rows, n = x.shape[0], int(weight.shape[1])
    c = _TUNABLE.choose(targets.of(x.device), keeping=keep)
    z, out = x.new_empty(rows, n) if keep else None, x.new_empty(rows, n)
    _launch(c, x, weight, bias, None, z, out)
    return z, out


def _small(x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None) -> Tensor:
    """On tiles that are many enough to fill the card, at the rows that the limits leave."""
    out = x.new_empty(x.shape[0], n := int(weight.shape[1]))
    block_n, stages = (128, 4) if n >= 1024 else (64, 5)
    c = {"BLOCK_M": 64, "BLOCK_N": block_n, "BLOCK_K": 64, "num_warps": 4, "num_stages": stages}
    _launch(c, x, weight, bias, residual, out, None)
    return out


def _launch(
    c: Config, x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None,
    *outputs: Tensor | None,
) -> None:
    x, rows, (k, n) = unit_stride(x), x.shape[0], map(int, weight.shape)
    residual = None if residual is None else unit_stride(residual)
    block_n = min(c["BLOCK_N"], power_of_two(n, 16))
    block_k = min(c["BLOCK_K"], power_of_two(k, 16))
    launch(
        _linear_kernel, (ceil_div(rows, c["BLOCK_M"]) * ceil_div(n, block_n),),
        x, weight, packed(bias), residual, *outputs, x.stride(0), *weight.stride(),
        None if residual is None else residual.stride(0), rows,
        K=k, N=n, FAST=uses_fast_tanh(x), **{**c, "BLOCK_N": block_n, "BLOCK_K": block_k},
    )
