"""Copies keys and values to their slots, in one launch."""

from torch import Tensor

from opsreg._triton import tl, triton
from opsreg.kernels.arithmetic import program_range
from opsreg.kernels.fp8 import to_fp8
from opsreg.kernels.launch import as_matrix, ceil_div, packed, row_tile
from opsreg.kernels.paged.pages import scale_of, scales_of
from opsreg.launching import launch


@triton.jit
def _scatter(
    cache, source, stride, scale, row, slot, wanted,
    WIDTH: tl.constexpr, HEAD: tl.constexpr, BLOCK_C: tl.constexpr,
):
    for first in range(0, WIDTH, BLOCK_C):
        column = (first + tl.arange(0, BLOCK_C))[None, :]
        mask = wanted[:, None] & (column < WIDTH)
        values = tl.load(source + row[:, None] * stride + column, mask)
        if values.dtype != cache.dtype.element_ty:
            values = to_fp8(values, scale_of(scale, tl.minimum(column, WIDTH - 1) // HEAD))
        tl.store(cache + slot[:, None] * WIDTH + column, values, mask)


@triton.jit(do_not_specialize=["rows", "capacity"])
def _write_kernel(
    key_cache, value_cache, k, v, slots, k_stride, v_stride, scales, rows, capacity,
    K: tl.constexpr, V: tl.constexpr, K_HEAD: tl.constexpr, V_HEAD: tl.constexpr,
    BLOCK_R: tl.constexpr, BLOCK_C: tl.constexpr,
):
    row = program_range(0, BLOCK_R)
    slot = tl.load(slots + row, row < rows, other=-1).to(tl.int64)
    wanted = (slot >= 0) & (slot < capacity)
    _scatter(key_cache, k, k_stride, scales[0], row, slot, wanted, K, K_HEAD, BLOCK_C)
    _scatter(value_cache, v, v_stride, scales[1], row, slot, wanted, V, V_HEAD, BLOCK_C)


def forward(
    key_cache: Tensor, value_cache: Tensor, k: Tensor, v: Tensor, slots: Tensor,
    k_scale: Tensor | None = None, v_scale: Tensor | None = None,
) -> None:
    """The caches are contiguous."""
    k, v, rows = as_matrix(k), as_matrix(v), slots.shape[0]
    widths = int(k.shape[1]), int(v.shape[1])
    heads = [1 if x is None else max(int(x.shape[0]), 1) for x in (k_scale, v_scale)]
    block_rows, block_columns = row_tile(max(widths))
    launch(
        _write_kernel, (ceil_div(rows, block_rows),),
        key_cache, value_cache, k, v, packed(slots), k.stride(0), v.stride(0),
        scales_of(k_scale, v_scale), rows, key_cache.shape[0] * key_cache.shape[1],
        K=widths[0], V=widths[1], K_HEAD=widths[0] // heads[0], V_HEAD=widths[1] // heads[1],
        BLOCK_R=block_rows, BLOCK_C=block_columns,
    )
