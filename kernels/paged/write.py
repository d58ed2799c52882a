"""Copies keys and values to their slots, in one launch."""

from torch import Tensor

from opsreg._triton import tl, triton
from opsreg.kernels.arithmetic import program_range
from opsreg.kernels.launch import as_matrix, ceil_div, packed, row_tile
from opsreg.launching import launch


@triton.jit
def _scatter(cache, source, stride, row, slot, wanted, WIDTH: tl.constexpr, BLOCK_C: tl.constexpr):
    for first in range(0, WIDTH, BLOCK_C):
        column = (first + tl.arange(0, BLOCK_C))[None, :]
        mask = wanted[:, None] & (column < WIDTH)
        values = tl.load(source + row[:, None] * stride + column, mask)
        tl.store(cache + slot[:, None] * WIDTH + column, values, mask)


@triton.jit(do_not_specialize=["rows", "capacity"])
def _write_kernel(
    key_cache, value_cache, k, v, slots, k_stride, v_stride, rows, capacity,
    K: tl.constexpr, V: tl.constexpr, BLOCK_R: tl.constexpr, BLOCK_C: tl.constexpr,
):
    row = program_range(0, BLOCK_R)
    slot = tl.load(slots + row, row < rows, other=-1).to(tl.int64)
    wanted = (slot >= 0) & (slot < capacity)
    _scatter(key_cache, k, k_stride, row, slot, wanted, K, BLOCK_C)
    _scatter(value_cache, v, v_stride, row, slot, wanted, V, BLOCK_C)


def forward(key_cache: Tensor, value_cache: Tensor, k: Tensor, v: Tensor, slots: Tensor) -> None:
    """The caches are contiguous."""
    k, v, rows = as_matrix(k), as_matrix(v), slots.shape[0]
    widths = int(k.shape[1]), int(v.shape[1])
    block_rows, block_columns = row_tile(max(widths))
    launch(
        _write_kernel, (ceil_div(rows, block_rows),),
        key_cache, value_cache, k, v, packed(slots), k.stride(0), v.stride(0),
        rows, key_cache.shape[0] * key_cache.shape[1],
        K=widths[0], V=widths[1], BLOCK_R=block_rows, BLOCK_C=block_columns,
    )
