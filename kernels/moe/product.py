"""Each group's rows times its own matrix, on persistent programs. Rows past all groups are zero.

For a layer of experts, it can also gather its rows and gate its columns. Flattening a program's
two loops into one is no faster.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from opsreg import targets
from opsreg._triton import tl, triton
from opsreg.kernels.arithmetic import block_range, multiple
from opsreg.kernels.launch import (
    hint,
    is_by_column,
    is_describable,
    is_multiple,
    multiprocessors,
    power_of_two,
    unit_stride,
    uses_tf32,
)
from opsreg.kernels.moe.gates import ACTIVATIONS, activate
from opsreg.kernels.moe.scales import BLOCK, scales_of
from opsreg.kernels.moe.tiling import SHORT_TILE, schedule_tiles, tile_at, tile_counts
from opsreg.kernels.products import multiply_deep
from opsreg.kernels.scheduling import persistent_tiles, swizzled
from opsreg.kernels.tables import Config, Tunable
from opsreg.launching import grouped, launch
from opsreg.targets import Target

_FEW_ROWS = 32
"""With fewer in the mean group, the time is that of reading the matrices."""
_BLOCK = tl.constexpr(BLOCK)


class Factors(NamedTuple):
    """`a` [rows, K] and `b` [groups, K, N]. In FP8 they have scales, and the result a `dtype`."""

    a: Tensor
    b: Tensor
    ends: Any
    a_scales: Any = None
    b_scales: Any = None
    dtype: torch.dtype | None = None


def has_few_rows(rows: Any, b: Tensor) -> bool:
    return hint(rows) < _FEW_ROWS * hint(b.shape[0])


@triton.jit
def _matrix_tile(
    b, group_stride, stride, group, start, first_column, END: tl.constexpr, K: tl.constexpr,
    BY_COLUMN: tl.constexpr, TMA: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_N: tl.constexpr,
    WHOLE: tl.constexpr,
):
    if TMA and BY_COLUMN:
        tile = tl.trans(tl.reshape(b.load([group, first_column, start]), (BLOCK_N, BLOCK_K)))
    elif TMA:
        tile = tl.reshape(b.load([group, start, first_column]), (BLOCK_K, BLOCK_N))
    else:
        k = start + tl.arange(0, BLOCK_K)[:, None]
        column = first_column + tl.arange(0, BLOCK_N)[None, :]
        at = b + group * group_stride + (column * stride + k if BY_COLUMN else k * stride + column)
        tile = tl.load(at) if WHOLE else tl.load(at, (k < K) & (column < END), other=0.0)
    return tile


@triton.jit
def _store(out, row, column, values, real, WIDTH: tl.constexpr, END: tl.constexpr):
    tl.store(out + row[:, None] * WIDTH + column[None, :], values, real[:, None] & (column < END))


@triton.jit
def _add(acc, x, tile, scales, place, first_column, END: tl.constexpr, TF32: tl.constexpr):
    """`place` has the group, each row's source and the depth. With scales, a block has the tile."""
    if scales.left is None:
        return multiply_deep(x, tile, acc, TF32)
    else:
        group, block = place[0].to(tl.int64), tl.cast(place[2] // _BLOCK, tl.int64)
        column = tl.minimum(first_column + tl.arange(0, acc.shape[1]), END - 1) // _BLOCK
        own = scales.right + group * scales.group_stride + block * scales.stride
        left = tl.load(scales.left + place[1] * scales.row_stride + block * scales.block_stride)
        right = tl.load(own + column * scales.column_stride)
        return acc + tl.dot(x, tile) * (left[:, None] * right[None, :])


@grouped
@triton.jit(do_not_specialize=["rows", "groups", "scales"])
def _product_kernel(
    a, a_stride, b, group_stride, b_stride, scales, schedule, sources, out, before, rows, groups,
    K: tl.constexpr, N: tl.constexpr, BY_COLUMN: tl.constexpr, UNIT: tl.constexpr,
    ACTIVATION: tl.constexpr, TF32: tl.constexpr, TMA: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, STAGES: tl.constexpr,
):
    """With an ACTIVATION, b has N columns of gates and then N more.

    Triton loads the scales ahead, as it does the factors, only if the loop names its STAGES.
    """
    COLUMN_TILES: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    WHOLE: tl.constexpr = K % BLOCK_K == 0 and N % BLOCK_N == 0
    B_COLUMNS: tl.constexpr = 2 * N if ACTIVATION else N
    a_stride, b_stride = multiple(a_stride, UNIT), multiple(b_stride, UNIT)
    group_stride = multiple(group_stride, UNIT)
    rows, groups = tl.cast(rows, tl.int32), tl.cast(groups, tl.int32)
    if TMA and sources is None:
        a = tl.make_tensor_descriptor(a, [rows, K], [a_stride, 1], [BLOCK_M, BLOCK_K])
    if TMA and BY_COLUMN:
        b = tl.make_tensor_descriptor(
            b, [groups, B_COLUMNS, K], [group_stride, b_stride, 1], [1, BLOCK_N, BLOCK_K]
        )
    elif TMA:
        b = tl.make_tensor_descriptor(
            b, [groups, K, B_COLUMNS], [group_stride, b_stride, 1], [1, BLOCK_K, BLOCK_N]
        )
    row_tiles, all_row_tiles = tile_counts(schedule)
    first_tile, tiles, step = persistent_tiles(row_tiles * COLUMN_TILES)
    for tile in range(first_tile, tiles, step):
        row_tile, column_tile = swizzled(tile, row_tiles, COLUMN_TILES, 8, False)
        group, start, stop, nth = tile_at(schedule, row_tile)
        first_row, first_column = start + nth * BLOCK_M, column_tile * BLOCK_N
        source = tl.minimum(block_range(first_row, BLOCK_M), stop - 1)
        if sources is not None:
            source = tl.load(sources + source).to(tl.int64)
        acc, up = tl.zeros((BLOCK_M, BLOCK_N), tl.float32), tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for depth in tl.range(0, K, BLOCK_K, num_stages=STAGES):
            if TMA and sources is None:
                x = a.load([first_row, depth])
            else:
                k = depth + tl.arange(0, BLOCK_K)[None, :]
                at = a + source[:, None] * a_stride + k
                x = tl.load(at) if K % BLOCK_K == 0 else tl.load(at, k < K, other=0.0)
            acc = _add(acc, x, _matrix_tile(
                b, group_stride, b_stride, group, depth, first_column,
                N, K, BY_COLUMN, TMA, BLOCK_K, BLOCK_N, WHOLE,
            ), scales, (group, source, depth), first_column, N, TF32)
            if ACTIVATION:
                up = _add(up, x, _matrix_tile(
                    b, group_stride, b_stride, group, depth, N + first_column,
                    2 * N, K, BY_COLUMN, TMA, BLOCK_K, BLOCK_N, WHOLE,
                ), scales, (group, source, depth), N + first_column, 2 * N, TF32)

        row, column = block_range(first_row, BLOCK_M), first_column + tl.arange(0, BLOCK_N)
        real = row < stop
        if before is not None:
            _store(before, row, column, acc, real, 2 * N, N)
            _store(before + N, row, column, up, real, 2 * N, N)
        if ACTIVATION:
            acc = activate(acc, ACTIVATION)[0] * up
        _store(out, row, column, acc, real, N, N)

    zeros = tl.zeros((BLOCK_M, 32), out.dtype.element_ty)
    for spare in range(row_tiles + first_tile, all_row_tiles, step):
        _, spare_start, _, spare_nth = tile_at(schedule, spare)
        unowned = block_range(spare_start + spare_nth * BLOCK_M, BLOCK_M)
        inside = unowned < rows
        for first in range(0, B_COLUMNS, 32):
            _store(out, unowned, first + tl.arange(0, 32), zeros, inside, N, N)
            if before is not None:
                _store(before, unowned, first + tl.arange(0, 32), zeros, inside, 2 * N, 2 * N)


def _default(target: Target, bytes: int, few: bool, gated: bool) -> Config:
    stages = 4 if few and bytes == 1 else 3
    rest = {"num_warps": 4, "num_stages": stages, "programs_per_sm": 2, "TMA": 0}
    if bytes != 2:
        return {"BLOCK_M": 16 if few else 64, "BLOCK_N": 64, "BLOCK_K": 128 // bytes, **rest}
    return {"BLOCK_M": 16 if few else 128, "BLOCK_N": 64 if gated else 128, "BLOCK_K": 64, **rest}


def _worth_trying(c: Config, bytes: int, few: bool, gated: bool) -> bool:
    columns = c["BLOCK_N"] * (1 + gated)
    sums = c["BLOCK_M"] * columns // (32 * c["num_warps"])
    stage = (c["BLOCK_M"] + columns) * c["BLOCK_K"] * bytes
    shared = stage * c["num_stages"] * c["programs_per_sm"] // 1024
    if few:
        return c["BLOCK_M"] == 16 and c["num_warps"] == 4 and not c["TMA"] and 100 <= shared <= 160
    most, depth = (64, 128) if bytes == 1 else (128, 64)
    return c["BLOCK_M"] == 128 and sums == most and c["BLOCK_K"] == depth and 140 <= shared <= 220


_SPACE = {
    "BLOCK_M": (16, 32, 64, 128),
    "BLOCK_N": (32, 64, 128, 256),
    "BLOCK_K": (32, 64, 128),
    "num_warps": (4, 8),
    "num_stages": (3, 4, 5),
    "programs_per_sm": (1, 2, 3, 4),
    "TMA": (0, 1),
}
_KEY = "bytes", "few", "gated"
_TUNABLE = Tunable("grouped_mm.product", _product_kernel, _KEY, _SPACE, _default, _worth_trying)


def grouped_product(
    f: Factors, *, sources: Tensor | None = None, activation: str | None = None, keep: bool = False
) -> tuple[Tensor, Any]:
    """a[sources] @ b[group] by groups, and if `keep` what came before the `activation`."""
    rows, target = (f.a if sources is None else sources).shape[0], targets.of(f.a.device)
    key = {"bytes": f.a.element_size(), "few": has_few_rows(rows, f.b), "gated": bool(activation)}
    c = _TUNABLE.choose(target, **key)
    other = _TUNABLE.look_up(target, **key | {"few": not key["few"]})
    schedule = schedule_tiles(f.ends, rows, c["BLOCK_M"])
    return _launch(f, schedule, sources, activation, keep, c, other)


def product_in_short_tiles(
    f: Factors, schedule: Tensor, sources: Tensor | None = None, activation: str | None = None
) -> Tensor:
    """The same, where a `schedule` of those replaces the groups' ends."""
    target = targets.of(f.a.device)
    c = _TUNABLE.choose(target, bytes=f.a.element_size(), few=True, gated=bool(activation))
    return _launch(f, schedule, sources, activation, False, {**c, "BLOCK_M": SHORT_TILE})[0]


def _launch(
    f: Factors, schedule: Tensor, sources: Tensor | None, activation: str | None, keep: bool,
    c: Config, *ahead: Config,
) -> tuple[Tensor, Any]:
    by_column = is_by_column(f.b)
    a, b = unit_stride(f.a), f.b if by_column else unit_stride(f.b)
    unit = max(16 // a.itemsize, 8)
    strides = a.stride(0), b.stride(0), b.stride(2 if by_column else 1)
    groups, k, n = b.shape[0], int(b.shape[1]), int(b.shape[2]) // (2 if activation else 1)
    rows = (a if sources is None else sources).shape[0]
    out = a.new_empty(rows, n, dtype=f.dtype)
    before = out.new_empty(rows, 2 * n) if keep else None
    if n == 0:  # The kernel would divide by its count of column tiles.
        return out, before
    aligned = all(is_multiple(stride, unit) for stride in strides)

    def constants(c: Config) -> dict[str, Any]:
        tma = c["TMA"] and (by_column or n % unit == 0) and is_describable(a)
        return {
            "TMA": bool(tma and is_describable(b.mT if by_column else b)),
            "BLOCK_M": c["BLOCK_M"],
            "BLOCK_N": min(c["BLOCK_N"], power_of_two(n, 16)),
            "BLOCK_K": min(c["BLOCK_K"], power_of_two(k, 32 if a.itemsize == 1 else 16)),
            "num_warps": c["num_warps"],
            "num_stages": c["num_stages"],
            "STAGES": None if f.a_scales is None else c["num_stages"],
        }

    launch(
        _product_kernel, (multiprocessors(a.device) * c["programs_per_sm"],),
        a, strides[0], b, *strides[1:], scales_of(f.a_scales, f.b_scales), schedule, sources,
        out, before, rows, groups, K=k, N=n, BY_COLUMN=by_column, UNIT=unit if aligned else 1,
        ACTIVATION=ACTIVATIONS.index(activation), TF32=uses_tf32(a),
        **constants(c), ahead=[*map(constants, ahead)],
    )
    return out, before
