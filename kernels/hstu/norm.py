"""Layer norm with HSTU's optional gate, concatenation and dropout, in one pass each way.

    y = dropout([u, x or LN(x), act(u) · LN(x)])        without u, y = LN(x)

The backward recomputes the statistics and y, so neither is kept between the passes.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opsreg import targets
from opsreg._triton import tl, triton
from opsreg.kernels.arithmetic import block_range, program_range, sigmoid
from opsreg.kernels.launch import ceil_div, packed, power_of_two, unit_stride, varying
from opsreg.kernels.tables import Config, Tunable
from opsreg.launching import launch
from opsreg.targets import Target

WIDEST = 8192
_BACKWARD_PROGRAMS = 1024


@triton.jit
def _normalize(x, mask, eps, WIDTH: tl.constexpr):
    centered = tl.where(mask, x - tl.sum(x, 1)[:, None] / WIDTH, 0.0)
    variance = tl.sum(centered * centered, 1)[:, None] / WIDTH
    inverse_deviation = 1.0 / tl.sqrt_rn(variance + tl.cast(eps, tl.float32))
    return tl.where(mask, centered * inverse_deviation, 0.0), inverse_deviation


@triton.jit
def _load_affine(pointer, column, in_row, ABSENT: tl.constexpr, PER_GROUP: tl.constexpr):
    if pointer is None:
        values = tl.full(column.shape, ABSENT, tl.float32)
    elif PER_GROUP:
        values = tl.where(in_row, tl.load(pointer + tl.program_id(1)).to(tl.float32), 0.0)
    else:
        values = tl.load(pointer + column, in_row, other=0.0).to(tl.float32)
    return values


@triton.jit
def _activate(u, ACTIVATION: tl.constexpr):
    """The gate and its derivative."""
    if ACTIVATION == 0:
        gate, slope = u, tl.full(u.shape, 1.0, tl.float32)
    elif ACTIVATION == 1:
        s = sigmoid(u)
        gate, slope = u * s, s + u * s * (1.0 - s)
    else:
        gate = sigmoid(u)
        slope = gate * (1.0 - gate)
    return gate, slope


@triton.jit
def _factors(bits, dropped, kept):
    draws = tl.interleave(bits & 0xFFFF, bits >> 16).to(tl.int32)
    return tl.where(draws < dropped, 0.0, kept)


@triton.jit
def _dropout_factors(seed, rate, first, BLOCK_W: tl.constexpr):
    """What each of the three parts of y is multiplied by, in rows whose first elements are given.

    Random bits cost more than the memory traffic. So an element takes 16, with the rate rounded to
    match, from the 7 rounds that Philox needs to pass BigCrush.
    """
    if seed is None:
        one = tl.full((first.shape[0], BLOCK_W), 1.0, tl.float32)
        a, b, c = one, one, one
    else:
        dropped = tl.cast(rate * 65536.0 + 0.5, tl.int32)
        kept = 65536.0 / tl.maximum(65536 - dropped, 1)
        a, b, c, _ = tl.randint4x(tl.load(seed), first + tl.arange(0, BLOCK_W // 2)[None, :], 7)
        a, b, c = _factors(a, dropped, kept), _factors(b, dropped, kept), _factors(c, dropped, kept)
    return a, b, c


@triton.jit
def _store_y(
    y, mask, x, u, normed, product, keep_u, keep_x, keep_product,
    COLUMNS: tl.constexpr, CONCAT_U: tl.constexpr, CONCAT_X: tl.constexpr,
):
    if CONCAT_U:
        tl.store(y, u * keep_u, mask)
    if CONCAT_X == 1:
        tl.store(y + CONCAT_U * COLUMNS, x * keep_x, mask)
    if CONCAT_X == 2:
        tl.store(y + CONCAT_U * COLUMNS, normed * keep_x, mask)
    tl.store(y + (CONCAT_U + (CONCAT_X + 1) // 2) * COLUMNS, product * keep_product, mask)


@triton.jit(do_not_specialize=["rows"])
def _norm_forward_kernel(
    x_ptr, u_ptr, weight_ptr, bias_ptr, seed, y, x_stride, u_stride, rows, eps, rate,
    COLUMNS: tl.constexpr, WIDTH: tl.constexpr, PER_GROUP: tl.constexpr, PARTS: tl.constexpr,
    SILU_U: tl.constexpr, ACTIVATION: tl.constexpr, CONCAT_U: tl.constexpr, CONCAT_X: tl.constexpr,
    BLOCK_R: tl.constexpr, BLOCK_W: tl.constexpr,
):
    row = program_range(0, BLOCK_R)[:, None]
    in_row = (tl.arange(0, BLOCK_W) < WIDTH)[None, :]
    column = (tl.program_id(1) * WIDTH + tl.arange(0, BLOCK_W))[None, :]
    mask = (row < rows) & in_row
    x = tl.load(x_ptr + row * x_stride + column, mask, other=0.0).to(tl.float32)
    weight = _load_affine(weight_ptr, column, in_row, 1.0, PER_GROUP)
    bias = _load_affine(bias_ptr, column, in_row, 0.0, PER_GROUP)
    standard, _ = _normalize(x, mask, eps, WIDTH)
    normed = standard * weight + bias
    if u_ptr is None:
        tl.store(y + row * COLUMNS + column, normed, mask)
    else:
        u = tl.load(u_ptr + row * u_stride + column, mask, other=0.0).to(tl.float32)
        u, _u_slope = _activate(u, SILU_U)
        gate, _slope = _activate(u, ACTIVATION)
        first = row * COLUMNS + tl.program_id(1) * WIDTH
        keep_u, keep_x, keep_product = _dropout_factors(seed, rate, first, BLOCK_W)
        _store_y(
            y + row * (PARTS * COLUMNS) + column, mask, x, u, normed, gate * normed,
            keep_u, keep_x, keep_product, COLUMNS, CONCAT_U, CONCAT_X,
        )


@triton.jit(do_not_specialize=["rows"])
def _norm_backward_kernel(
    x_ptr, u_ptr, weight_ptr, bias_ptr, seed, grad_y, bypass, y, grad_x, grad_u, partial_sums,
    x_stride, u_stride, rows, eps, rate, GRAD_U_ROW: tl.constexpr,
    COLUMNS: tl.constexpr, WIDTH: tl.constexpr, PER_GROUP: tl.constexpr, PARTS: tl.constexpr,
    SILU_U: tl.constexpr, ACTIVATION: tl.constexpr, CONCAT_U: tl.constexpr, CONCAT_X: tl.constexpr,
    BLOCK_R: tl.constexpr, BLOCK_W: tl.constexpr,
):
    in_row = (tl.arange(0, BLOCK_W) < WIDTH)[None, :]
    column = (tl.program_id(1) * WIDTH + tl.arange(0, BLOCK_W))[None, :]
    weight = _load_affine(weight_ptr, column, in_row, 1.0, PER_GROUP)
    bias = _load_affine(bias_ptr, column, in_row, 0.0, PER_GROUP)
    grad_weight = tl.zeros((BLOCK_R, BLOCK_W), tl.float32)
    grad_bias = tl.zeros((BLOCK_R, BLOCK_W), tl.float32)

    for tile in range(tl.program_id(0), (rows + BLOCK_R - 1) // BLOCK_R, tl.num_programs(0)):
        row = block_range(tl.cast(tile, tl.int64) * BLOCK_R, BLOCK_R)[:, None]
        mask = (row < rows) & in_row
        element, in_y = row * COLUMNS + column, row * (PARTS * COLUMNS) + column
        x = tl.load(x_ptr + row * x_stride + column, mask, other=0.0).to(tl.float32)
        d_normed = tl.load(grad_y + in_y + (PARTS - 1) * COLUMNS, mask, other=0.0).to(tl.float32)
        standard, inverse_deviation = _normalize(x, mask, eps, WIDTH)
        normed = standard * weight + bias
        d_x = tl.zeros((BLOCK_R, BLOCK_W), tl.float32)
        if u_ptr is None:
            if y is not None:
                tl.store(y + in_y, normed, mask)
        else:
            u = tl.load(u_ptr + row * u_stride + column, mask, other=0.0).to(tl.float32)
            u, u_slope = _activate(u, SILU_U)
            gate, slope = _activate(u, ACTIVATION)
            first = row * COLUMNS + tl.program_id(1) * WIDTH
            keep_u, keep_x, keep_product = _dropout_factors(seed, rate, first, BLOCK_W)
            _store_y(
                y + in_y, mask, x, u, normed, gate * normed,
                keep_u, keep_x, keep_product, COLUMNS, CONCAT_U, CONCAT_X,
            )
            d_u = d_normed * keep_product * normed * slope
            d_normed *= keep_product * gate
            if CONCAT_U:
                d_u += tl.load(grad_y + in_y, mask, other=0.0) * keep_u
            tl.store(grad_u + row * GRAD_U_ROW + column, d_u * u_slope, mask)
            if CONCAT_X == 1:
                d_x = tl.load(grad_y + in_y + CONCAT_U * COLUMNS, mask, other=0.0) * keep_x
            if CONCAT_X == 2:
                d_normed += tl.load(grad_y + in_y + CONCAT_U * COLUMNS, mask, other=0.0) * keep_x

        if bypass is not None:
            d_x += tl.load(bypass + element, mask, other=0.0)
        grad_weight += d_normed * standard
        grad_bias += d_normed
        d = d_normed * weight
        centering = (tl.sum(d, 1)[:, None] + standard * tl.sum(d * standard, 1)[:, None]) / WIDTH
        if WIDTH > 1:  # One column's is zero, but an FMA would leave a rounding over √eps.
            d_x += (d - centering) * inverse_deviation
        tl.store(grad_x + element, d_x, mask)

    if partial_sums is not None:
        sums = partial_sums + tl.program_id(0).to(tl.int64) * (2 * COLUMNS) + column
        tl.store(sums, tl.sum(grad_weight, 0)[None, :], in_row)
        tl.store(sums + COLUMNS, tl.sum(grad_bias, 0)[None, :], in_row)


def _default(target: Target, width: int, **_: Any) -> Config:
    return {"BLOCK_SIZE": 1024, "num_warps": min(max(width // 256, 4), 16)}


def _worth_trying(c: Config, width: int, **_: Any) -> bool:
    per_thread = max(c["BLOCK_SIZE"], width) // (32 * c["num_warps"])
    return c["BLOCK_SIZE"] >= min(width, 4096) and 4 <= per_thread <= 32


_SPACE = {"BLOCK_SIZE": (512, 1024, 2048, 4096), "num_warps": (1, 2, 4, 8, 16)}
_SEARCH = ("bytes", "width", "gated"), _SPACE, _default, _worth_trying
_FORWARD = Tunable("hstu_norm.forward", _norm_forward_kernel, *_SEARCH)
_BACKWARD = Tunable("hstu_norm.backward", _norm_backward_kernel, *_SEARCH)


class Gradients(NamedTuple):
    x: Tensor
    u: Tensor | None
    weight: Tensor | None
    bias: Tensor | None


@dataclass(frozen=True)
class Norm:
    x: Tensor
    weight: Tensor | None
    bias: Tensor | None
    eps: float
    groups: int | None = None
    """Normalises this many runs of columns apart, with one weight and bias for each."""
    u: Tensor | None = None
    silu_u: bool = False
    """Whether `u` has yet to go through SiLU, before everything else."""
    activation: str = "none"
    concat_u: bool = False
    concat_x: str | None = None
    dropout: float = 0.0
    seed: Tensor | None = None

    def forward(self) -> Tensor:
        inputs, scalars, c = self._arguments(_FORWARD)
        y = self.x.new_empty(self.x.shape[0], c["PARTS"] * c["COLUMNS"])
        grid = (ceil_div(self.x.shape[0], c["BLOCK_R"]), c["COLUMNS"] // c["WIDTH"])
        launch(_norm_forward_kernel, grid, *inputs, y, *scalars, **c)
        return y

    def backward(
        self, grad_y: Tensor, *,
        grad_u: Tensor | None = None, bypass: Tensor | None = None, wants_y: bool = True,
    ) -> tuple[Any, Gradients]:
        """y again, and the gradients.

        u's goes into the first columns of `grad_u`, if that is given. `bypass` is added to x's.
        """
        inputs, scalars, c = self._arguments(_BACKWARD)
        x, rows, programs = self.x, self.x.shape[0], _BACKWARD_PROGRAMS
        if isinstance(rows, int):
            programs = min(programs, ceil_div(rows, c["BLOCK_R"]))
        y, grad_x = grad_y.new_empty(grad_y.shape) if wants_y else None, grad_y.new_empty(x.shape)
        if self.u is not None and grad_u is None:
            grad_u = grad_y.new_empty(x.shape)
        affine = self.weight is not None or self.bias is not None
        partial = x.new_empty(programs, 2, c["COLUMNS"], dtype=torch.float32) if affine else None
        launch(
            _norm_backward_kernel, (programs, c["COLUMNS"] // c["WIDTH"]),
            *inputs, grad_y.contiguous(), packed(bypass), y, grad_x, grad_u, partial, *scalars,
            GRAD_U_ROW=0 if grad_u is None else int(grad_u.shape[1]), **c,
        )
        if partial is None:
            return y, Gradients(grad_x, grad_u, None, None)
        sums = partial.sum(0)
        if self.groups is not None:
            sums = sums.unflatten(1, (self.groups, c["WIDTH"])).sum(2)
        return y, Gradients(grad_x, grad_u, sums[0], sums[1])

    def _arguments(self, tunable: Tunable) -> tuple[Any, Any, dict[str, Any]]:
        x, u = unit_stride(self.x), None if self.u is None else unit_stride(self.u)
        columns = int(x.shape[1])
        width = columns // int(self.groups or 1)
        block_w = power_of_two(width, 2)
        config = tunable.choose(
            targets.of(x.device), bytes=x.element_size(), width=block_w, gated=u is not None
        )
        constants = {
            "COLUMNS": columns,
            "WIDTH": width,
            "PER_GROUP": self.groups is not None,
            "PARTS": 1 + self.concat_u + (self.concat_x is not None),
            "SILU_U": int(self.silu_u),
            "ACTIVATION": ("none", "silu", "sigmoid").index(self.activation),
            "CONCAT_U": int(self.concat_u),
            "CONCAT_X": (None, "raw", "normalized").index(self.concat_x),
            "BLOCK_R": min(max(config["BLOCK_SIZE"] // block_w, 1), 64),
            "BLOCK_W": block_w,
            "num_warps": config["num_warps"],
        }
        inputs = x, u, packed(self.weight), packed(self.bias), self.seed
        u_stride = 0 if u is None else u.stride(0)
        scalars = x.stride(0), u_stride, x.shape[0], float(self.eps), varying(self.dropout)
        return inputs, scalars, constants
