"""Each sequence's rows times that sequence's own matrix."""

from typing import Any

from torch import Tensor

from opsreg import targets
from opsreg._triton import tl, triton
from opsreg.kernels.arithmetic import block_range, dot, program_range
from opsreg.kernels.jagged.search import locate_rows, span
from opsreg.kernels.launch import ceil_div, packed, power_of_two, precision, unit_stride
from opsreg.kernels.tables import Config, Tunable
from opsreg.launching import launch


@triton.jit(do_not_specialize=["rows", "batch"])
def _bmm_kernel(
    values, offsets, weight, bias, out,
    values_stride, weight_stride_b, weight_stride_k, weight_stride_m, rows, batch,
    K: tl.constexpr, N: tl.constexpr, TF32: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_N: tl.constexpr,
):
    row, n = program_range(0, BLOCK_M), program_range(1, BLOCK_N)
    owner, _, owned = locate_rows(offsets, None, batch, row)
    owned &= row < rows
    out += row[:, None] * N + n[None, :]
    unowned = ((row < rows) & ~owned)[:, None] & (n < N)[None, :]
    tl.store(out, tl.zeros((BLOCK_M, BLOCK_N), out.dtype.element_ty), unowned)

    first, last = tl.min(tl.where(owned, owner, batch)), tl.max(tl.where(owned, owner, -1))
    for sequence in range(first, last + 1):
        b = tl.cast(sequence, tl.int64)
        mine = (owned & (owner == b))[:, None]
        acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for start in range(0, K, BLOCK_K):
            k = block_range(start, BLOCK_K)
            x_at = values + row[:, None] * values_stride + k[None, :]
            w_at = b * weight_stride_b + k[:, None] * weight_stride_k + n[None, :] * weight_stride_m
            x = tl.load(x_at, mine & (k < K)[None, :], other=0.0)
            w = tl.load(weight + w_at, (k < K)[:, None] & (n < N)[None, :], other=0.0)
            acc = dot(x, w, acc, TF32)
        if bias is not None:
            acc += tl.load(bias + b * N + n, n < N)[None, :]
        tl.store(out, acc, mine & (n < N)[None, :])


@triton.jit(do_not_specialize=["rows", "batch"])
def _weight_gradient_kernel(
    values, offsets, grad, grad_weight, grad_bias, values_stride, grad_stride, rows, batch,
    K: tl.constexpr, N: tl.constexpr, TF32: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_N: tl.constexpr,
):
    b = tl.program_id(0).to(tl.int64)
    k, n = program_range(1, BLOCK_K), program_range(2, BLOCK_N)
    start, length = span(offsets, b, batch, rows)
    acc = tl.zeros((BLOCK_K, BLOCK_N), tl.float32)
    bias_sum = tl.zeros((BLOCK_N,), tl.float32)
    for first in range(0, length, BLOCK_M):
        position = block_range(first, BLOCK_M)[:, None]
        row, mine = start + position, position < length
        x = tl.load(values + row * values_stride + k[None, :], mine & (k < K)[None, :], other=0.0)
        g = tl.load(grad + row * grad_stride + n[None, :], mine & (n < N)[None, :], other=0.0)
        acc = dot(tl.trans(x), g, acc, TF32)
        if grad_bias is not None:
            bias_sum += tl.sum(g.to(tl.float32), 0)
    mask = (k < K)[:, None] & (n < N)[None, :]
    tl.store(grad_weight + (b * K + k[:, None]) * N + n[None, :], acc, mask)
    if grad_bias is not None:
        tl.store(grad_bias + b * N + n, bias_sum, (n < N) & (tl.program_id(1) == 0))


def _default(target: targets.Target, precision: str) -> Config:
    side = 64 if precision == "16-bit" else 32
    return {"BLOCK_M": side, "BLOCK_K": side, "BLOCK_N": 2 * side, "num_warps": 4, "num_stages": 3}


def _tunable(name: str, kernel: Any, side: str, step: str) -> Tunable:
    """A program sums a tile of `side` by columns, in steps of `step`."""

    def worth_trying(c: Config, precision: str) -> bool:
        sums = c[side] * c["BLOCK_N"] // (32 * c["num_warps"])
        return sums in ((64, 128) if precision == "16-bit" else (16, 32)) and c[step] <= 64

    sides = {"BLOCK_M": (32, 64, 128), "BLOCK_K": (32, 64, 128), "BLOCK_N": (64, 128, 256)}
    space = sides | {"num_warps": (4, 8), "num_stages": (3, 4)}
    return Tunable(name, kernel, ("precision",), space, _default, worth_trying)


_PRODUCT = _tunable("jagged_bmm.product", _bmm_kernel, "BLOCK_M", "BLOCK_K")
_GRAD_WEIGHT = _tunable("jagged_bmm.grad_weight", _weight_gradient_kernel, "BLOCK_K", "BLOCK_M")


def _constants(tunable: Tunable, values: Tensor, weight: Tensor) -> dict[str, Any]:
    k, n = int(weight.shape[1]), int(weight.shape[2])
    c = tunable.choose(targets.of(values.device), precision=precision(values))
    return {
        "K": k,
        "N": n,
        "TF32": precision(values) == "tf32",
        "BLOCK_M": c["BLOCK_M"],
        "BLOCK_K": min(power_of_two(k, 16), c["BLOCK_K"]),
        "BLOCK_N": min(power_of_two(n, 16), c["BLOCK_N"]),
        "num_warps": c["num_warps"],
        "num_stages": c["num_stages"],
    }


def forward(
    values: Tensor, offsets: Tensor, weight: Tensor, bias: Tensor | None, **_: int
) -> Tensor:
    values, rows, c = unit_stride(values), values.shape[0], _constants(_PRODUCT, values, weight)
    out = values.new_empty(rows, c["N"])
    launch(
        _bmm_kernel, (ceil_div(rows, c["BLOCK_M"]), ceil_div(c["N"], c["BLOCK_N"])),
        values, packed(offsets), weight, packed(bias), out,
        values.stride(0), *weight.stride(), rows, weight.shape[0], **c,
    )
    return out


def backward(
    grad: Tensor, values: Tensor, offsets: Tensor, weight: Tensor, needs_grad: tuple[str, ...]
) -> dict[str, Tensor | None]:
    grad, values, batch = unit_stride(grad), unit_stride(values), weight.shape[0]
    c = _constants(_GRAD_WEIGHT, values, weight)
    grad_weight = weight.new_empty(weight.shape)
    grad_bias = weight.new_empty(batch, c["N"]) if "bias" in needs_grad else None
    launch(
        _weight_gradient_kernel,
        (batch, max(ceil_div(c["K"], c["BLOCK_K"]), 1), ceil_div(c["N"], c["BLOCK_N"])),
        values, packed(offsets), grad, grad_weight, grad_bias,
        values.stride(0), grad.stride(0), values.shape[0], batch, **c,
    )
    grad_values = forward(grad, offsets, weight.mT, None) if "values" in needs_grad else None
    return {"values": grad_values, "weight": grad_weight, "bias": grad_bias}
