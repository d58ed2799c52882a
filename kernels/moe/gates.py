"""A gated unit, act(gate) · up. Each activation is x · σ(u(x))."""

import torch
from torch import Tensor

from opsreg._triton import tl, triton
from opsreg.kernels.arithmetic import program_range, sigmoid
from opsreg.kernels.launch import ceil_div, row_tile
from opsreg.launching import launch

ACTIVATIONS = (None, "silu", "gelu_tanh")
"""Kernels take their places here."""


@triton.jit
def activate(x, ACTIVATION: tl.constexpr):
    """The value and the derivative."""
    if ACTIVATION == 1:
        u, slope = x, 1.0
    else:
        u = x * (1.5957691216057308 + 0.07135481627260025 * x * x)
        slope = 1.5957691216057308 + 0.21406444881780073 * x * x
    gate = sigmoid(u)
    return x * gate, gate + x * gate * (1.0 - gate) * slope


@triton.jit(do_not_specialize=["rows"])
def _backward_kernel(
    before, grad, order, weights, grad_before, weighted, grad_weights, rows,
    WIDTH: tl.constexpr, ACTIVATION: tl.constexpr, BLOCK_R: tl.constexpr, BLOCK_C: tl.constexpr,
):
    row = program_range(0, BLOCK_R)[:, None]
    choice = tl.load(order + row, row < rows, other=0)
    weight = tl.load(weights + choice, row < rows, other=0.0).to(tl.float32)
    sums = tl.zeros((BLOCK_R, BLOCK_C), tl.float32)
    for first in range(0, WIDTH, BLOCK_C):
        column = first + tl.arange(0, BLOCK_C)[None, :]
        at, inside = row * (2 * WIDTH) + column, (row < rows) & (column < WIDTH)
        gate, slope = activate(tl.load(before + at, inside, other=0.0).to(tl.float32), ACTIVATION)
        up = tl.load(before + at + WIDTH, inside, other=0.0).to(tl.float32)
        d = tl.load(grad + row * WIDTH + column, inside, other=0.0).to(tl.float32)
        sums += d * gate * up
        tl.store(weighted + row * WIDTH + column, weight * gate * up, inside)
        tl.store(grad_before + at, weight * d * slope * up, inside)
        tl.store(grad_before + at + WIDTH, weight * d * gate, inside)
    tl.store(grad_weights + choice, tl.sum(sums, 1)[:, None], row < rows)


def backward(
    before: Tensor, grad: Tensor, order: Tensor, weights: Tensor, activation: str
) -> tuple[Tensor, Tensor, Tensor]:
    """Of weights[order] · unit(before): its value, and the gradients of `before` and `weights`."""
    rows, width = grad.shape[0], int(grad.shape[1])
    weighted, grad_before = torch.empty_like(grad), torch.empty_like(before)
    grad_weights, (block_rows, block_columns) = torch.empty_like(weights), row_tile(width, 1024)
    launch(
        _backward_kernel, (ceil_div(rows, block_rows),),
        before, grad, order, weights, grad_before, weighted, grad_weights, rows, WIDTH=width,
        ACTIVATION=ACTIVATIONS.index(activation), BLOCK_R=block_rows, BLOCK_C=block_columns,
    )
    return weighted, grad_before, grad_weights
