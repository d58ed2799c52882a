"""Layer norm with HSTU's optional gate, concatenation and dropout, in one pass each way.

    y = dropout([u, x or LN(x), act(u) · LN(x)])        without u, y = LN(x) or x · σ(LN(x))

The backward recomputes the statistics and y, so neither is kept between the passes.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opsreg import targets
from opsreg._triton import tl, triton
from opsreg.kernels.arithmetic import block_range, program_range, sigmoid
from opsreg.kernels.dropout import dropout_factors
from opsreg.kernels.launch import (
    ceil_div,
    packed,
    power_of_two,
    unit_stride,
    uses_fast_tanh,
    varying,
)
from opsreg.kernels.tables import Config, Tunable
from opsreg.launching import group, launch
from opsreg.targets import Target

WIDEST = 8192
_BACKWARD_PROGRAMS = 1024
_PREFETCHED = 4096
"""The bytes of the largest tile that the gate's backward loads ahead, by way of shared memory."""


class Form(NamedTuple):
    COLUMNS: tl.constexpr
    WIDTH: tl.constexpr
    """Of a group of columns that is normalised together."""
    PER_GROUP: tl.constexpr
    """Whether a group has one weight and one bias."""
    PARTS: tl.constexpr
    SILU_U: tl.constexpr
    ACTIVATION: tl.constexpr
    CONCAT_U: tl.constexpr
    CONCAT_X: tl.constexpr
    FAST: tl.constexpr
    """See `sigmoid`."""


class Parameters(NamedTuple):
    """Any tensor may be None."""

    weight: Any
    bias: Any
    seed: Any
    rate: Any
    eps: Any


@triton.jit
def inverse_deviation_of(variance, eps):
    return 1.0 / tl.sqrt_rn(variance + tl.cast(eps, tl.float32))


@triton.jit
def _normalize(x, is_row, in_row, form, parameters):
    """The standardised rows, which are 0 outside the tensor, and their two moments."""
    mean = tl.sum(x, 1)[:, None] / form.WIDTH
    centered = tl.where(in_row, x - mean, 0.0)
    variance = tl.where(is_row, tl.sum(centered * centered, 1)[:, None] / form.WIDTH, 1.0)
    inverse_deviation = inverse_deviation_of(variance, parameters.eps)
    return centered * inverse_deviation, mean, inverse_deviation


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
def activate(u, ACTIVATION: tl.constexpr, FAST: tl.constexpr):
    """The gate and its derivative."""
    if ACTIVATION == 0:
        gate, slope = u, 1.0
    elif ACTIVATION == 1:
        s = sigmoid(u, FAST)
        gate, slope = u * s, s + u * s * (1.0 - s)
    else:
        gate = sigmoid(u, FAST)
        slope = gate * (1.0 - gate)
    return gate, slope


@triton.jit
def _dropout_factors(parameters, form, row, x):
    if parameters.seed is None:
        return 1.0, 1.0, 1.0
    else:
        first = row * form.COLUMNS + tl.program_id(1) * form.WIDTH
        return dropout_factors(parameters.seed, parameters.rate, first, x)


@triton.jit
def _store_y(y, mask, form, x, u, normed, gate, kept):
    if form.CONCAT_U:
        tl.store(y, u * kept[0], mask)
    if form.CONCAT_X:
        second = x if form.CONCAT_X == 1 else normed
        tl.store(y + form.CONCAT_U * form.COLUMNS, second * kept[1], mask)
    tl.store(y + (form.PARTS - 1) * form.COLUMNS, gate * normed * kept[2], mask)


@triton.jit(do_not_specialize=["rows"])
def _norm_forward_kernel(
    form, parameters, x_ptr, u_ptr, x_stride, u_stride, rows, y, moments,
    BLOCK_R: tl.constexpr, BLOCK_W: tl.constexpr,
):
    row = program_range(0, BLOCK_R)[:, None]
    in_row = (tl.arange(0, BLOCK_W) < form.WIDTH)[None, :]
    column = (tl.program_id(1) * form.WIDTH + tl.arange(0, BLOCK_W))[None, :]
    mask = (row < rows) & in_row
    x = tl.load(x_ptr + row * x_stride + column, mask, other=0.0).to(tl.float32)
    if u_ptr is not None:
        u = tl.load(u_ptr + row * u_stride + column, mask, other=0.0).to(tl.float32)
    weight = _load_affine(parameters.weight, column, in_row, 1.0, form.PER_GROUP)
    bias = _load_affine(parameters.bias, column, in_row, 0.0, form.PER_GROUP)
    standard, mean, inverse_deviation = _normalize(x, row < rows, in_row, form, parameters)
    normed = standard * weight + bias
    if y is None:
        at = moments + 2 * (row * tl.num_programs(1) + tl.program_id(1))
        tl.store(at, mean, row < rows)
        tl.store(at + 1, inverse_deviation, row < rows)
    elif u_ptr is None:
        if form.ACTIVATION:
            normed = x * sigmoid(normed, form.FAST)
        tl.store(y + row * form.COLUMNS + column, normed, mask)
    else:
        u = activate(u, form.SILU_U, form.FAST)[0]
        gate = activate(u, form.ACTIVATION, form.FAST)[0]
        kept = _dropout_factors(parameters, form, row, x)
        in_y = row * (form.PARTS * form.COLUMNS) + column
        _store_y(y + in_y, mask, form, x, u, normed, gate, kept)


@triton.jit(do_not_specialize=["rows"])
def _norm_backward_kernel(
    form, parameters, x_ptr, u_ptr, x_stride, u_stride, rows, grad_y, bypass, y, grad_x, grad_u,
    partial_sums, GRAD_U_ROW: tl.constexpr, ONES: tl.constexpr, BLOCK_R: tl.constexpr,
    BLOCK_W: tl.constexpr, STAGES: tl.constexpr,
):
    COLUMNS: tl.constexpr = form.COLUMNS
    in_row = (tl.arange(0, BLOCK_W) < form.WIDTH)[None, :]
    column = (tl.program_id(1) * form.WIDTH + tl.arange(0, BLOCK_W))[None, :]
    weight = _load_affine(parameters.weight, column, in_row, 1.0, form.PER_GROUP)
    bias = _load_affine(parameters.bias, column, in_row, 0.0, form.PER_GROUP)
    grad_weight = tl.zeros((BLOCK_R, BLOCK_W), tl.float32)
    grad_bias = tl.zeros((BLOCK_R, BLOCK_W), tl.float32)

    tiles = (rows + BLOCK_R - 1) // BLOCK_R
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), num_stages=STAGES):
        row = block_range(tl.cast(tile, tl.int64) * BLOCK_R, BLOCK_R)[:, None]
        mask = (row < rows) & in_row
        element, in_y = row * COLUMNS + column, row * (form.PARTS * COLUMNS) + column
        # All loads come first. The compiler would not move one past a store.
        x = tl.load(x_ptr + row * x_stride + column, mask, other=0.0).to(tl.float32)
        d_y = grad_y + in_y
        d_normed = tl.load(d_y + (form.PARTS - 1) * COLUMNS, mask, other=0.0).to(tl.float32)
        if form.CONCAT_U:
            d_first = tl.load(d_y, mask, other=0.0).to(tl.float32)
        if form.CONCAT_X:
            d_second = tl.load(d_y + form.CONCAT_U * COLUMNS, mask, other=0.0).to(tl.float32)
        if u_ptr is not None:
            u = tl.load(u_ptr + row * u_stride + column, mask, other=0.0).to(tl.float32)
        d_x = tl.zeros((BLOCK_R, BLOCK_W), tl.float32)
        if bypass is not None:
            d_x = tl.load(bypass + element, mask, other=0.0).to(tl.float32)

        standard, _, inverse_deviation = _normalize(x, row < rows, in_row, form, parameters)
        normed = standard * weight + bias
        if u_ptr is None:
            if form.ACTIVATION:
                d_x += d_normed * sigmoid(normed, form.FAST)
                d_normed *= x * sigmoid(normed, form.FAST) * sigmoid(-normed, form.FAST)
            if y is not None:
                tl.store(y + in_y + row * ONES, normed, mask)
            if ONES:
                beside = COLUMNS + tl.arange(0, ONES)[None, :]
                tl.store(y + row * (COLUMNS + ONES) + beside, 1.0, row < rows)
        else:
            u, u_slope = activate(u, form.SILU_U, form.FAST)
            gate, slope = activate(u, form.ACTIVATION, form.FAST)
            kept = _dropout_factors(parameters, form, row, x)
            _store_y(y + in_y, mask, form, x, u, normed, gate, kept)
            d_u = d_normed * kept[2] * normed * slope
            d_normed = d_normed * kept[2] * gate
            if form.CONCAT_U:
                d_u += d_first * kept[0]
            tl.store(grad_u + row * GRAD_U_ROW + column, d_u * u_slope, mask)
            if form.CONCAT_X == 1:
                d_x += d_second * kept[1]
            if form.CONCAT_X == 2:
                d_normed += d_second * kept[1]

        grad_weight += d_normed * standard
        grad_bias += d_normed
        d = d_normed * weight
        sums = tl.sum(d, 1)[:, None] + standard * tl.sum(d * standard, 1)[:, None]
        if form.WIDTH > 1:  # One column's is zero, but an FMA would leave a rounding over √eps.
            d_x += (d - sums / form.WIDTH) * inverse_deviation
        tl.store(grad_x + element, d_x, mask)

    if partial_sums is not None:
        at = partial_sums + tl.program_id(0).to(tl.int64) * (2 * COLUMNS) + column
        tl.store(at, tl.sum(grad_weight, 0)[None, :], in_row)
        tl.store(at + COLUMNS, tl.sum(grad_bias, 0)[None, :], in_row)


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

    @property
    def form(self) -> Form:
        columns = int(self.x.shape[1])
        return group(
            Form, COLUMNS=columns, WIDTH=columns // self._groups,
            PER_GROUP=self.groups is not None,
            PARTS=1 + self.concat_u + (self.concat_x is not None), SILU_U=int(self.silu_u),
            ACTIVATION=("none", "silu", "sigmoid").index(self.activation),
            CONCAT_U=int(self.concat_u), CONCAT_X=(None, "raw", "normalized").index(self.concat_x),
            FAST=uses_fast_tanh(self.x),
        )

    @property
    def parameters(self) -> Parameters:
        affine = packed(self.weight), packed(self.bias)
        return Parameters(*affine, self.seed, varying(self.dropout), float(self.eps))

    def forward(self) -> Tensor:
        y = self.x.new_empty(self.x.shape[0], self.form.PARTS.value * int(self.x.shape[1]))
        self._launch_forward(y, None)
        return y

    def moments(self) -> Tensor:
        """[rows, groups, 2]: each group's mean and inverse deviation."""
        moments = self.x.new_empty(self.x.shape[0], self._groups, 2, dtype=torch.float32)
        Norm(self.x, None, None, self.eps, self.groups)._launch_forward(None, moments)
        return moments

    def backward(
        self, grad_y: Tensor, *, grad_u: Tensor | None = None, bypass: Tensor | None = None,
        wants_y: bool = True, ones: int = 0,
    ) -> tuple[Any, Gradients]:
        """y again, and the gradients.

        u's goes into the first columns of `grad_u`, if that is given. `bypass` is added to x's.
        Without u, `ones` columns of 1 follow y's. Their number is 0 or a power of two.
        """
        arguments, c = self._arguments(_BACKWARD)
        x, rows, programs = self.x, self.x.shape[0], _BACKWARD_PROGRAMS
        if isinstance(rows, int):
            programs = min(programs, ceil_div(rows, c["BLOCK_R"]))
        y = grad_y.new_empty(rows, grad_y.shape[1] + ones) if wants_y else None
        grad_x = grad_y.new_empty(x.shape)
        if self.u is not None and grad_u is None:
            grad_u = grad_y.new_empty(x.shape)
        affine = self.weight is not None or self.bias is not None
        partial = x.new_empty(programs, 2, x.shape[1], dtype=torch.float32) if affine else None
        is_small = c["BLOCK_R"] * c["BLOCK_W"] * x.element_size() <= _PREFETCHED
        launch(
            _norm_backward_kernel, (programs, self._groups),
            *arguments, grad_y.contiguous(), packed(bypass), y, grad_x, grad_u, partial,
            GRAD_U_ROW=0 if grad_u is None else int(grad_u.shape[1]), ONES=ones,
            STAGES=3 if is_small and self.u is not None else 1, **c,
        )
        if partial is None:
            return y, Gradients(grad_x, grad_u, None, None)
        sums = partial.sum(0)
        if self.groups is not None:
            sums = sums.unflatten(1, (self._groups, -1)).sum(2)
        return y, Gradients(grad_x, grad_u, sums[0], sums[1])

    @property
    def _groups(self) -> int:
        return int(self.groups or 1)

    def _launch_forward(self, y: Tensor | None, moments: Tensor | None) -> None:
        arguments, c = self._arguments(_FORWARD)
        grid = (ceil_div(self.x.shape[0], c["BLOCK_R"]), self._groups)
        launch(_norm_forward_kernel, grid, *arguments, y, moments, **c)

    def _arguments(self, tunable: Tunable) -> tuple[Any, dict[str, Any]]:
        """Those that both kernels begin with, and their tile."""
        x, u = unit_stride(self.x), None if self.u is None else unit_stride(self.u)
        block_w = power_of_two(int(x.shape[1]) // self._groups, 2)
        c = tunable.choose(
            targets.of(x.device), bytes=x.element_size(), width=block_w, gated=u is not None
        )
        block_r = min(max(c["BLOCK_SIZE"] // block_w, 1), 64)
        strides = x.stride(0), 0 if u is None else u.stride(0)
        tile = {"BLOCK_R": block_r, "BLOCK_W": block_w, "num_warps": c["num_warps"]}
        return (self.form, self.parameters, x, u, *strides, x.shape[0]), tile
