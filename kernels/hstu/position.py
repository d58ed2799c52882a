"""Adds position and time embeddings. The forward saves the table rows that it picked."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opsreg._triton import tl, triton
from opsreg.kernels.arithmetic import clamp, program_range
from opsreg.kernels.jagged.search import locate_rows, span
from opsreg.kernels.launch import ceil_div, packed, row_tile, unit_stride, varying
from opsreg.kernels.streaming import Streaming
from opsreg.launching import launch


@triton.jit(do_not_specialize=["rows", "batch"])
def _position_forward_kernel(
    x, offsets, timestamps, num_targets, position_table, time_table, out, picked,
    x_stride, position_stride, time_stride, rows, batch, positions, times, context, alpha,
    LOG: tl.constexpr, ROUND: tl.constexpr, WIDTH: tl.constexpr, BLOCK_R: tl.constexpr,
    BLOCK_C: tl.constexpr,
):
    row = program_range(0, BLOCK_R)
    sequence, i, inside = locate_rows(offsets, None, batch, row)
    start, length = span(offsets, sequence, batch, rows)
    inside &= (row < rows) & (length > 0)

    history = length
    if num_targets is not None:
        history -= tl.load(num_targets + sequence, inside, other=0)
    position = tl.where(i < context, i, tl.maximum(history - i, 0) + context)
    position = clamp(position, 0, positions - 1)

    latest = tl.load(timestamps + start + length - 1, inside, other=0).to(tl.int64)
    age = tl.maximum(latest - tl.load(timestamps + row, inside, other=0), 0)
    # In float64 no whole number of seconds falls into the wrong bucket.
    if LOG:
        time = tl.log(tl.maximum(age, 60).to(tl.float64) / 60.0)
    else:
        time = tl.sqrt((age // 60).to(tl.float64))
    time = clamp(time.to(tl.int64), 0, times - 1)
    tl.store(picked + 2 * row, tl.where(inside, position, -1), row < rows)
    tl.store(picked + 2 * row + 1, time, row < rows)

    for first in range(0, WIDTH, BLOCK_C):
        column = (first + tl.arange(0, BLOCK_C))[None, :]
        mask = inside[:, None] & (column < WIDTH)
        y = tl.load(x + row[:, None] * x_stride + column, mask, other=0.0).to(tl.float32)
        a = tl.load(position_table + position[:, None] * position_stride + column, mask, other=0.0)
        t = tl.load(time_table + time[:, None] * time_stride + column, mask, other=0.0)
        y, added = (y * alpha).to(tl.float32), a.to(tl.float32) + t.to(tl.float32)
        if ROUND:
            y = y.to(out.dtype.element_ty).to(tl.float32)
            added = added.to(out.dtype.element_ty).to(tl.float32)
        y += added
        tl.store(out + row[:, None] * WIDTH + column, y, (row < rows)[:, None] & (column < WIDTH))


@triton.jit(do_not_specialize=["rows"])
def _position_backward_kernel(
    grad, picked, grad_x, grad_positions, grad_times, grad_stride, rows, alpha,
    WIDTH: tl.constexpr, BLOCK_R: tl.constexpr, BLOCK_C: tl.constexpr,
):
    row, column = program_range(0, BLOCK_R)[:, None], program_range(1, BLOCK_C)[None, :]
    position = tl.load(picked + 2 * row, row < rows, other=-1).to(tl.int64)
    time = tl.load(picked + 2 * row + 1, row < rows, other=0).to(tl.int64)
    mask = (position >= 0) & (column < WIDTH)
    d = tl.load(grad + row * grad_stride + column, mask, other=0.0).to(tl.float32)
    d_x = d * alpha
    tl.store(grad_x + row * WIDTH + column, d_x, (row < rows) & (column < WIDTH))
    if grad_positions is not None:
        tl.atomic_add(grad_positions + position * WIDTH + column, d, mask, sem="relaxed")
    if grad_times is not None:
        tl.atomic_add(grad_times + time * WIDTH + column, d, mask, sem="relaxed")


_FORWARD = Streaming("hstu_position_time.forward", _position_forward_kernel)


def forward(
    x: Tensor,
    offsets: Tensor,
    timestamps: Tensor,
    position_table: Tensor,
    time_table: Tensor,
    num_targets: Tensor | None,
    alpha: float,
    context: int,
    time_buckets: str,
    round_terms: bool,
) -> tuple[Tensor, Tensor]:
    x, position_table, time_table = map(unit_stride, (x, position_table, time_table))
    rows, width = x.shape[0], int(x.shape[1])
    out, picked = x.new_empty(rows, width), x.new_empty(rows, 2, dtype=torch.int32)
    tile = _FORWARD.tile(x)
    launch(
        _position_forward_kernel, (ceil_div(rows, tile["BLOCK_R"]),),
        x, packed(offsets), packed(timestamps), packed(num_targets), position_table, time_table,
        out, picked, x.stride(0), position_table.stride(0), time_table.stride(0),
        rows, offsets.shape[0] - 1, position_table.shape[0], time_table.shape[0],
        context, varying(alpha),
        LOG=time_buckets == "log", ROUND=round_terms, **tile,
    )
    return out, picked


def backward(
    grad: Tensor,
    picked: Tensor,
    position_table_shape: Sequence[int],
    time_table_shape: Sequence[int],
    alpha: float,
    needs_grad: tuple[str, ...],
) -> dict[str, Any]:
    grad = unit_stride(grad)
    rows, width = grad.shape[0], int(grad.shape[1])
    shapes = {"position_table": position_table_shape, "time_table": time_table_shape}
    tables = {
        name: grad.new_zeros(shape, dtype=torch.float32) if name in needs_grad else None
        for name, shape in shapes.items()
    }
    grad_x = grad.new_empty(rows, width)
    block_r, block_c = row_tile(width)
    launch(
        _position_backward_kernel, (ceil_div(rows, block_r), ceil_div(width, block_c)),
        grad, picked, grad_x, *tables.values(), grad.stride(0), rows, varying(alpha),
        WIDTH=width, BLOCK_R=block_r, BLOCK_C=block_c,
    )
    return {"x": grad_x, **tables}
