"""aᵀ @ b over each group's rows, which is the gradient of the groups' matrices."""

from torch import Tensor

from opsreg import targets
from opsreg._triton import tl, triton
from opsreg.kernels.arithmetic import block_range, clamp, multiple
from opsreg.kernels.launch import (
    ceil_div,
    is_multiple,
    packed,
    power_of_two,
    unit_stride,
    uses_tf32,
)
from opsreg.kernels.products import multiply_deep
from opsreg.kernels.scheduling import swizzled
from opsreg.kernels.tables import Config, Tunable
from opsreg.launching import launch
from opsreg.targets import Target


@triton.jit(do_not_specialize=["rows"])
def _outer_kernel(
    a, a_stride, b, b_stride, ends, out, rows, M: tl.constexpr, N: tl.constexpr,
    UNIT: tl.constexpr, TF32: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):
    DOWN: tl.constexpr = (M + BLOCK_M - 1) // BLOCK_M
    ACROSS: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    group = (tl.program_id(0) // (DOWN * ACROSS)).to(tl.int64)
    down, across = swizzled(tl.program_id(0) % (DOWN * ACROSS), DOWN, ACROSS, 8, False)
    m, n = block_range(down * BLOCK_M, BLOCK_M), block_range(across * BLOCK_N, BLOCK_N)[None, :]
    start = clamp(tl.load(ends + group - 1, group > 0, other=0), 0, rows).to(tl.int32)
    stop = clamp(tl.load(ends + group), start, rows).to(tl.int32)
    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for first in range(start, stop, BLOCK_K):
        row = block_range(first, BLOCK_K)[:, None]
        left_at = a + row * multiple(a_stride, UNIT) + m[None, :]
        left = tl.load(left_at, (row < stop) & (m < M)[None, :], other=0.0)
        right = tl.load(b + row * multiple(b_stride, UNIT) + n, (row < stop) & (n < N), other=0.0)
        acc = multiply_deep(tl.trans(left), right, acc, TF32)
    tl.store(out + (group * M + m[:, None]) * N + n, acc, (m < M)[:, None] & (n < N))


def _default(target: Target, bytes: int) -> Config:
    side = 128 if bytes == 2 else 64
    return {"BLOCK_M": side, "BLOCK_N": side, "BLOCK_K": 32, "num_warps": 4, "num_stages": 3}


def _worth_trying(c: Config, bytes: int) -> bool:
    sums = c["BLOCK_M"] * c["BLOCK_N"] // (32 * c["num_warps"])
    return sums in ((64, 128) if bytes == 2 else (32,)) and c["BLOCK_M"] >= 16 * c["num_warps"]


_SPACE = {
    "BLOCK_M": (64, 128),
    "BLOCK_N": (64, 128, 256),
    "BLOCK_K": (32, 64),
    "num_warps": (4, 8),
    "num_stages": (3, 4),
}
_TUNABLE = Tunable("grouped_mm.outer", _outer_kernel, ("bytes",), _SPACE, _default, _worth_trying)


def grouped_outer(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    a, b, m, n = unit_stride(a), unit_stride(b), int(a.shape[1]), int(b.shape[1])
    c = _TUNABLE.choose(targets.of(a.device), bytes=a.element_size())
    block_m = min(c["BLOCK_M"], power_of_two(m, 16))
    block_n = min(c["BLOCK_N"], power_of_two(n, 16))
    out = a.new_empty(ends.shape[0], m, n)
    launch(
        _outer_kernel, (ends.shape[0] * ceil_div(m, block_m) * ceil_div(n, block_n),),
        a, a.stride(0), b, b.stride(0), packed(ends), out, a.shape[0], M=m, N=n,
        UNIT=8 if all(is_multiple(x.stride(0), 8) for x in (a, b)) else 1, TF32=uses_tf32(a),
        BLOCK_M=block_m, BLOCK_N=block_n, BLOCK_K=c["BLOCK_K"],
        num_warps=c["num_warps"], num_stages=c["num_stages"],
    )
    return out
