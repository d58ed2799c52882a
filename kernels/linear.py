"""A 16-bit matrix product with SiLU in its epilogue, which spares a pass over the result."""

from typing import Any

from torch import Tensor

from opsreg import targets
from opsreg._triton import tl, triton
from opsreg.kernels.arithmetic import block_range, silu_of_half
from opsreg.kernels.launch import ceil_div, packed, power_of_two, unit_stride, uses_fast_tanh
from opsreg.kernels.scheduling import swizzled
from opsreg.kernels.tables import Config, Tunable
from opsreg.launching import launch
from opsreg.targets import Target


@triton.jit(do_not_specialize=["rows"])
def _linear_silu_kernel(
    x, weight, bias, out, before_silu, x_stride, k_stride, n_stride, rows,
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
    if before_silu is not None:
        tl.store(before_silu + row * N + column, acc, mask)
    acc, _ = silu_of_half(0.5 * acc, FAST)
    tl.store(out + row * N + column, acc, mask)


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
_TUNABLE = Tunable(
    "linear_silu", _linear_silu_kernel, ("keeping",), _SPACE, _default, _worth_trying
)


def linear_silu(x: Tensor, weight: Tensor, bias: Tensor | None, keep: bool) -> tuple[Any, Tensor]:
    """z = x @ weight + bias if `keep`, and silu(z)."""
    x, rows, (k, n) = unit_stride(x), x.shape[0], map(int, weight.shape)
    c = _TUNABLE.choose(targets.of(x.device), keeping=keep)
    block_n = min(c["BLOCK_N"], power_of_two(n, 16))
    block_k = min(c["BLOCK_K"], power_of_two(k, 16))
    z, out = x.new_empty(rows, n) if keep else None, x.new_empty(rows, n)
    launch(
        _linear_silu_kernel, (ceil_div(rows, c["BLOCK_M"]) * ceil_div(n, block_n),),
        x, weight, packed(bias), out, z, x.stride(0), *weight.stride(), rows,
        K=k, N=n, FAST=uses_fast_tanh(x), BLOCK_M=c["BLOCK_M"], BLOCK_N=block_n, BLOCK_K=block_k,
        num_warps=c["num_warps"], num_stages=c["num_stages"],
    )
    return z, out
