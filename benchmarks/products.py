"""Matrix products whose kernels need what Inductor alone would drop or refuse.

Each is `scale * a @ b`, with `a` [rows, K] and `b` [K, N] in 16 bits, and N and K multiples of 128.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

import opsreg
from opsreg.registry.requirements import same_dtype


class Matrix(NamedTuple):
    start: Any
    stride: Any


class Tile(NamedTuple):
    M: tl.constexpr
    N: tl.constexpr
    K: tl.constexpr


@gluon.jit
def _produce(a, b, a_tiles, b_tiles, full, empty, K: gl.constexpr):
    STAGES: gl.constexpr = a_tiles.shape[0]
    row, column = gl.program_id(0) * a_tiles.shape[1], gl.program_id(1) * b_tiles.shape[2]
    for step in range(K // a_tiles.shape[2]):
        n, k = step % STAGES, step * a_tiles.shape[2]
        mbarrier.wait(empty.index(n), (step // STAGES & 1) ^ 1)
        mbarrier.expect(full.index(n), a.block_type.nbytes + b.block_type.nbytes)
        tma.async_copy_global_to_shared(a, [row, k], full.index(n), a_tiles.index(n))
        tma.async_copy_global_to_shared(b, [k, column], full.index(n), b_tiles.index(n))


@gluon.jit
def _consume(out, rows, scale, a_tiles, b_tiles, full, empty, N: gl.constexpr, K: gl.constexpr):
    STAGES: gl.constexpr = a_tiles.shape[0]
    BLOCK_M: gl.constexpr = a_tiles.shape[1]
    BLOCK_N: gl.constexpr = b_tiles.shape[2]
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, BLOCK_N, 16])
    acc = gl.zeros([BLOCK_M, BLOCK_N], gl.float32, SUMS)
    for step in range(K // a_tiles.shape[2]):
        n = step % STAGES
        mbarrier.wait(full.index(n), step // STAGES & 1)
        acc = hopper.warpgroup_mma(a_tiles.index(n), b_tiles.index(n), acc)
        mbarrier.arrive(empty.index(n))
    row = gl.program_id(0) * BLOCK_M + gl.arange(0, BLOCK_M, gl.SliceLayout(1, SUMS))[:, None]
    column = gl.program_id(1) * BLOCK_N + gl.arange(0, BLOCK_N, gl.SliceLayout(0, SUMS))[None, :]
    gl.store(out + row.to(gl.int64) * N + column, (acc * scale).to(a_tiles.dtype), row < rows)


@gluon.jit(do_not_specialize=["rows"])
def specialized_kernel(a, b, out, rows, scale, N: gl.constexpr, K: gl.constexpr):
    SWIZZLED: gl.constexpr = gl.NVMMASharedLayout(128, 16, 2)
    a = tma.make_tensor_descriptor(a, [rows.to(gl.int32), K], [K, 1], [64, 64], SWIZZLED)
    b = tma.make_tensor_descriptor(b, [K, N], [N, 1], [64, 128], SWIZZLED)
    a_tiles = gl.allocate_shared_memory(a.dtype, [3, 64, 64], SWIZZLED)
    b_tiles = gl.allocate_shared_memory(b.dtype, [3, 64, 128], SWIZZLED)
    full = gl.allocate_shared_memory(gl.int64, [3, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [3, 1], mbarrier.MBarrierLayout())
    for n in gl.static_range(3):
        mbarrier.init(full.index(n), count=1)
        mbarrier.init(empty.index(n), count=1)
    gl.warp_specialize(
        [
            (_consume, (out, rows, scale, a_tiles, b_tiles, full, empty, N, K)),
            (_produce, (a, b, a_tiles, b_tiles, full, empty, K)),
        ],
        [1],
        [24],
    )


@triton.jit(do_not_specialize=["rows"])
def product_kernel(a, b, out, rows, scale, K: tl.constexpr, tile):
    row = tl.program_id(0).to(tl.int64) * tile.M + tl.arange(0, tile.M)[:, None]
    column = tl.program_id(1) * tile.N + tl.arange(0, tile.N)[None, :]
    acc = tl.zeros((tile.M, tile.N), tl.float32)
    for first in range(0, K, tile.K):
        k = first + tl.arange(0, tile.K)
        left = tl.load(a.start + row * a.stride + k[None, :], row < rows, other=0.0)
        acc = tl.dot(left, tl.load(b.start + k[:, None] * b.stride + column), acc)
    tl.store(out.start + row * out.stride + column, acc * scale, row < rows)


@opsreg.op("benchmarks::product")
def product(a: Tensor, b: Tensor, scale: float) -> Tensor:
    return scale * (a @ b)


_FITTING = [
    opsreg.dtypes(torch.float16, torch.bfloat16),
    same_dtype("a", "b"),
    opsreg.contiguous("a", "b"),
    *(opsreg.multiple_of("b", axis, 128) for axis in (0, 1)),
]
_ON_HOPPER = opsreg.Requirement(lambda call: call.target.arch == 90, "it needs Hopper")


@product.kernel("gluon", requires=[opsreg.gpu(), _ON_HOPPER, *_FITTING], replay=True)
def _(a: Tensor, b: Tensor, scale: float) -> Tensor:
    rows, (k, n) = a.shape[0], b.shape
    out, grid = a.new_empty(rows, n), (triton.cdiv(rows, 64), n // 128)
    opsreg.launch(specialized_kernel, grid, a, b, out, rows, scale, n, k, maxnreg=128)
    return out


def _launcher(tile: Tile, **options: int) -> Any:
    constants = opsreg.group(Tile, *tile)

    def run(a: Tensor, b: Tensor, scale: float) -> Tensor:
        out = a.new_empty(rows := a.shape[0], b.shape[1])
        matrices = (Matrix(x, x.stride(0)) for x in (a, b, out))
        grid = triton.cdiv(rows, tile.M), b.shape[1] // tile.N
        product_kernel[grid](*matrices, rows, scale, b.shape[0], constants, **options)
        return out

    return run


product.kernel("capped", requires=[opsreg.gpu(), *_FITTING], replay=True)(
    _launcher(Tile(128, 128, 32), num_warps=8, maxnreg=96)
)
product.kernel("clustered", requires=[opsreg.gpu("sm90"), *_FITTING], replay=True)(
    _launcher(Tile(256, 128, 32), num_warps=8, num_ctas=2)
)
