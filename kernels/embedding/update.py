"""Writes rows: their first values, and the optimizers' steps.

A step sorts the batch by slot and sums each run without atomics, so it repeats exactly. Blocks that
lie whole in one run are summed first and in parallel, so that a popular id holds nothing up.
"""

import math
from typing import Any

import torch
from torch import Tensor

from opsreg._triton import tl, triton
from opsreg.kernels.arithmetic import block_range, program_range
from opsreg.kernels.embedding.hashing import bits_of, first_row
from opsreg.kernels.embedding.sorting import by_slot
from opsreg.kernels.launch import ceil_div, packed, power_of_two, unit_stride, varying
from opsreg.launching import launch

WIDEST = 4096
_BLOCK, _ENTRIES, _ROWS, _RESETS = 128, 32, 8, 64


def row_constants(dim: int) -> dict[str, Any]:
    """For a program that holds one row at a time."""
    columns = power_of_two(dim)
    return {"DIM": dim, "COLUMNS": columns, "num_warps": min(max(columns // 128, 1), 8)}


@triton.jit
def row_start(home, cache, lines, line_count, row, exists, WIDTH):
    """Where a row lies: in its line of the cache if it has one, and otherwise at home."""
    start = home + row * WIDTH
    if cache is not None:
        line = tl.load(lines + row, exists, other=-1).to(tl.int64)
        start = tl.where((line >= 0) & (line < line_count), cache + line * WIDTH, start)
    return start


def given(**tensors: Tensor | None) -> list[str]:
    """The names of those that are not None."""
    return [name for name, x in tensors.items() if x is not None]


@triton.jit(do_not_specialize=["line_count", "count", "capacity"])
def _reset_kernel(
    weight, state, cache, cache_state, lines, line_count, slots, seeds, count, capacity, bound,
    STATE: tl.constexpr, ENTRIES: tl.constexpr, DIM: tl.constexpr, COLUMNS: tl.constexpr,
):
    at, column = program_range(0, ENTRIES), tl.arange(0, COLUMNS)
    slot = tl.load(slots + at, at < count, other=-1)
    waiting = (slot >= 0) & (slot < capacity)
    for _ in range(tl.sum(waiting.to(tl.int32))):
        entry = tl.min(tl.where(waiting, at, count))
        waiting &= at != entry
        row = tl.load(slots + entry).to(tl.int64)
        values = first_row(tl.load(seeds + entry), column, bound)
        start = row_start(weight, cache, lines, line_count, row, row >= 0, DIM)
        tl.store(start + column, values, column < DIM)
        if state is not None:
            own_state = row_start(state, cache_state, lines, line_count, row, row >= 0, STATE)
            for first in range(0, STATE, COLUMNS):
                tl.store(own_state + first + column, 0.0, first + column < STATE)


def reset(
    weight: Tensor, state: Tensor | None, slots: Tensor, seeds: Tensor, bound: float,
    cache: Tensor | None, cache_state: Tensor | None, lines: Tensor | None,
) -> None:
    """What it writes is contiguous."""
    count = slots.shape[0]
    launch(
        _reset_kernel, (ceil_div(count, _RESETS),),
        weight, state, cache, cache_state, packed(lines), 0 if cache is None else cache.shape[0],
        packed(slots), packed(seeds), count, weight.shape[0] * weight.shape[1],
        float(bound), STATE=0 if state is None else int(state.shape[2]), ENTRIES=_RESETS,
        writes=given(weight=weight, state=state, cache=cache, cache_state=cache_state),
        **row_constants(int(weight.shape[2])),
    )


@triton.jit
def _sum_rows(
    rows, stride, row_count, index, begin, end,
    ROWS: tl.constexpr, DIM: tl.constexpr, COLUMNS: tl.constexpr,
):
    """Of `rows[index[begin:end]]`, or without an index of `rows[begin:end]`, where those exist."""
    column, acc = tl.arange(0, COLUMNS)[None, :], tl.zeros((COLUMNS,), tl.float32)
    for first in range(begin, end, ROWS):
        row = block_range(first, ROWS)
        wanted = row < end
        if index is not None:
            row = tl.load(index + row, wanted, other=-1).to(tl.int64)
            wanted = (row >= 0) & (row < row_count)
        tile = tl.load(rows + row[:, None] * stride + column, wanted[:, None] & (column < DIM), 0.0)
        acc += tl.sum(tile.to(tl.float32), 0)
    return acc


@triton.jit(do_not_specialize=["count", "rows"])
def _block_sums_kernel(
    grads, stride, rows, slots, sources, ends, sums, count,
    BLOCK: tl.constexpr, ROWS: tl.constexpr, DIM: tl.constexpr, COLUMNS: tl.constexpr,
):
    block, column = tl.program_id(0).to(tl.int64), tl.arange(0, COLUMNS)
    begin = block * BLOCK
    if (tl.load(slots + begin) >= 0) & (tl.load(ends + begin) >= begin + BLOCK):
        acc = _sum_rows(grads, stride, rows, sources, begin, begin + BLOCK, ROWS, DIM, COLUMNS)
        tl.store(sums + block * DIM + column, acc, column < DIM)


@triton.jit
def _blend(moment, inside, value, share):
    old = tl.load(moment, inside, other=0.0)
    new = old + tl.cast(share, tl.float32) * (value - old)
    tl.debug_barrier()  # Several threads may hold one element.
    tl.store(moment, new, inside)
    return new


@triton.jit
def _decayed(log_beta, step):
    """1 - beta^step, which float32 would lose to cancellation."""
    return (1.0 - tl.exp(tl.cast(log_beta, tl.float64) * step.to(tl.float64))).to(tl.float32)


@triton.jit
def _rounded_at_random(x, bits, dtype: tl.constexpr):
    """One of the two nearest values of a 16-bit `dtype`, so that the mean is `x`."""
    power = (x.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
    if dtype == tl.float16:
        unit = tl.maximum(power * 2.0**-10, 2.0**-24)
    else:
        unit = tl.maximum(power * 2.0**-7, 2.0**-120)
    below = tl.floor(x / unit)
    is_up = x / unit - below > bits * 2.0**-24
    return tl.where(power < float("inf"), (below + is_up.to(tl.float32)) * unit, x)


@triton.jit(do_not_specialize=["line_count", "count", "rows"])
def _update_kernel(
    weight, state, cache, cache_state, lines, line_count,
    step, seed, grads, stride, rows, slots, sources, ends, sums, count,
    lr, eps, share1, share2, log_beta1, log_beta2,
    BLOCK: tl.constexpr, ENTRIES: tl.constexpr,
    ROWS: tl.constexpr, DIM: tl.constexpr, COLUMNS: tl.constexpr,
):
    """Each program serves the runs that begin among its entries.

    It is Adam with `step`, row-wise Adagrad with only `state`, and otherwise SGD.
    """
    start, column = tl.program_id(0).to(tl.int64) * ENTRIES, tl.arange(0, COLUMNS)
    inside, rate, floor = column < DIM, lr, tl.cast(eps, tl.float32)
    if step is not None:
        rate /= _decayed(log_beta1, tl.load(step))
        decayed = _decayed(log_beta2, tl.load(step))
    begin = tl.load(ends + start - 1, start > 0, other=0)
    while begin < tl.minimum(start + ENTRIES, count):
        slot, end = tl.load(slots + begin).to(tl.int64), tl.load(ends + begin)
        if slot >= 0:
            values = row_start(weight, cache, lines, line_count, slot, slot >= 0, DIM) + column
            row = tl.load(values, inside).to(tl.float32)
            if state is not None:
                STATE: tl.constexpr = 1 if step is None else 2 * DIM
                own_state = row_start(state, cache_state, lines, line_count, slot, slot >= 0, STATE)
                if step is None:
                    squares = tl.load(own_state)
            low = tl.minimum(tl.cdiv(begin, BLOCK) * BLOCK, end)
            high = tl.maximum(end // BLOCK * BLOCK, low)
            grad = _sum_rows(grads, stride, rows, sources, begin, low, ROWS, DIM, COLUMNS)
            grad += _sum_rows(sums, DIM, 0, None, low // BLOCK, high // BLOCK, ROWS, DIM, COLUMNS)
            grad += _sum_rows(grads, stride, rows, sources, high, end, ROWS, DIM, COLUMNS)
            if step is not None:
                moments = own_state + column
                square = _blend(moments + DIM, inside, grad * grad, share2)
                grad = _blend(moments, inside, grad, share1) / (tl.sqrt(square / decayed) + floor)
            elif state is not None:
                squares += tl.sum(grad * grad) / DIM
                grad /= tl.sqrt(squares) + floor
            tl.debug_barrier()
            if state is not None and step is None:
                tl.store(own_state, squares)
            row -= rate * grad
            if seed is not None:
                bits = bits_of((tl.load(seed).to(tl.int64) << 32) + slot, column)
                row = _rounded_at_random(row, bits, weight.dtype.element_ty)
            tl.store(values, row, inside)
        begin = end


def update(
    weight: Tensor, slots: Tensor, grads: Tensor, *, lr: float, sources: Tensor | None = None,
    state: Tensor | None = None, step: Tensor | None = None, eps: float = 0.0,
    beta1: float = 0.0, beta2: float = 0.0, rounding_seed: Tensor | None = None,
    cache: Tensor | None = None, cache_state: Tensor | None = None, lines: Tensor | None = None,
) -> None:
    """What it writes is contiguous."""
    grads, count, dim = unit_stride(grads), slots.shape[0], int(weight.shape[2])
    runs = by_slot(slots, weight.shape[0] * weight.shape[1], sources, grads.shape[0])
    blocks = ceil_div(count, _BLOCK)
    sums = grads.new_empty(blocks, dim, dtype=torch.float32)
    batch = grads, grads.stride(0), grads.shape[0], *map(packed, runs), sums, count
    constants = {"BLOCK": _BLOCK, "ROWS": _ROWS, **row_constants(dim)}
    launch(_block_sums_kernel, (blocks,), *batch, **constants)
    logs = (math.log(max(beta, 1e-30)) for beta in (beta1, beta2))
    launch(
        _update_kernel, (ceil_div(count, _ENTRIES),),
        weight, state, cache, cache_state, packed(lines), 0 if cache is None else cache.shape[0],
        step, rounding_seed if weight.element_size() == 2 else None, *batch,
        varying(lr), float(eps), 1.0 - beta1, 1.0 - beta2, *logs,
        writes=given(weight=weight, state=state, cache=cache, cache_state=cache_state),
        ENTRIES=_ENTRIES, **constants,
    )
