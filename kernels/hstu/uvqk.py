"""The UVQK stage: the norm, the matrix product and SiLU."""

from typing import Any

import torch
from torch import Tensor

from opsreg._triton import tl, triton
from opsreg.kernels.arithmetic import program_range, silu_of_half
from opsreg.kernels.hstu.norm import Norm
from opsreg.kernels.launch import as_matrix, ceil_div, row_tile
from opsreg.kernels.linear import linear, linear_silu
from opsreg.launching import launch


@triton.jit(do_not_specialize=["rows"])
def _silu_kernel(
    z, out, rows,
    COLUMNS: tl.constexpr, WIDTH: tl.constexpr, BLOCK_R: tl.constexpr, BLOCK_C: tl.constexpr,
):
    row, column = program_range(0, BLOCK_R)[:, None], program_range(1, BLOCK_C)[None, :]
    mask = (row < rows) & (column < WIDTH)
    x = tl.load(z + row * COLUMNS + column, mask, other=0.0).to(tl.float32)
    y, _ = silu_of_half(0.5 * x, False)
    tl.store(out + row * WIDTH + column, y, mask)


@triton.jit
def _join_part(grad, z, grad_z, at, mask, SILU: tl.constexpr):
    d = tl.load(grad, mask, other=0.0).to(tl.float32)
    if SILU:
        _, slope = silu_of_half(0.5 * tl.load(z + at, mask, other=0.0).to(tl.float32), False)
        d *= slope
    tl.store(grad_z + at, d, mask)


@triton.jit(do_not_specialize=["rows"])
def _join_gradients_kernel(
    grad_u, grad_v, grad_q, grad_k, z, grad_z, u_stride, v_stride, q_stride, k_stride, rows,
    HV: tl.constexpr, HA: tl.constexpr, SILU_ALL: tl.constexpr,
    BLOCK_R: tl.constexpr, BLOCK_C: tl.constexpr,
):
    row, column = program_range(0, BLOCK_R)[:, None], program_range(1, BLOCK_C)[None, :]
    at = row * (2 * HV + 2 * HA) + column
    in_v, in_q = (row < rows) & (column < HV), (row < rows) & (column < HA)
    _join_part(grad_u + row * u_stride + column, z, grad_z, at, in_v, True)
    _join_part(grad_v + row * v_stride + column, z, grad_z, at + HV, in_v, SILU_ALL)
    _join_part(grad_q + row * q_stride + column, z, grad_z, at + 2 * HV, in_q, SILU_ALL)
    _join_part(grad_k + row * k_stride + column, z, grad_z, at + 2 * HV + HA, in_q, SILU_ALL)


def project_and_activate(
    normed: Tensor, weight: Tensor, bias: Tensor | None, keep: bool
) -> tuple[Any, Tensor]:
    """The projection, which may be None unless `keep`, and its SiLU."""
    if normed.element_size() == 4:  # In float32 the product outweighs a second pass.
        z = linear(normed, weight, bias)
        return z, _silu(z, int(z.shape[1]))
    return linear_silu(normed, weight, bias, keep)


def split(z: Tensor, heads: int, qk_width: int, v_width: int) -> tuple[Tensor, ...]:
    """u, q, k and v, as views of the columns u, v, q, k."""
    u, v, q, k = z.split_with_sizes([heads * v_width] * 2 + [heads * qk_width] * 2, 1)
    return u, *(torch.unflatten(x, 1, (heads, -1)) for x in (q, k, v))


def _silu(z: Tensor, width: int) -> Tensor:
    """Of the first `width` columns."""
    rows, (block_r, block_c) = z.shape[0], row_tile(width)
    out = z.new_empty(rows, width)
    launch(
        _silu_kernel, (ceil_div(rows, block_r), ceil_div(width, block_c)), z, out, rows,
        COLUMNS=int(z.shape[1]), WIDTH=width, BLOCK_R=block_r, BLOCK_C=block_c,
    )
    return out


def forward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    norm_weight: Tensor | None,
    norm_bias: Tensor | None,
    heads: int,
    qk_width: int,
    v_width: int,
    eps: float,
    silu_all: bool,
    needs_grad: tuple[str, ...],
) -> tuple[Tensor, ...]:
    normed = Norm(x, norm_weight, norm_bias, eps).forward()
    if silu_all:
        z, activated = project_and_activate(normed, weight, bias, keep=bool(needs_grad))
        return *split(activated, heads, qk_width, v_width), z
    z = linear(normed, weight, bias)
    u, q, k, v = split(z, heads, qk_width, v_width)
    return _silu(z, int(u.shape[1])), q, k, v, z


def backward(
    grad_u: Tensor,
    grad_q: Tensor,
    grad_k: Tensor,
    grad_v: Tensor,
    x: Tensor,
    weight: Tensor,
    norm_weight: Tensor | None,
    norm_bias: Tensor | None,
    eps: float,
    silu_all: bool,
    z: Tensor,
    needs_grad: tuple[str, ...],
) -> dict[str, Any]:
    parts = [as_matrix(grad) for grad in (grad_u, grad_v, grad_q, grad_k)]
    rows, hv, ha = z.shape[0], int(parts[0].shape[1]), int(parts[2].shape[1])
    grad_z = z.new_empty(z.shape)
    block_r, block_c = row_tile(max(hv, ha), elements=1024)
    launch(
        _join_gradients_kernel, (ceil_div(rows, block_r), ceil_div(max(hv, ha), block_c)),
        *parts, z, grad_z, *(part.stride(0) for part in parts), rows,
        HV=hv, HA=ha, SILU_ALL=silu_all, BLOCK_R=block_r, BLOCK_C=block_c,
    )
    normed, grads = Norm(x, norm_weight, norm_bias, eps).backward(grad_z @ weight.T)
    return {
        "x": grads.x,
        "weight": normed.T @ grad_z if "weight" in needs_grad else None,
        "bias": grad_z.sum(0) if "bias" in needs_grad else None,
        "norm_weight": grads.weight,
        "norm_bias": grads.bias,
    }
