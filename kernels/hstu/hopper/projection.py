"""LN(x) @ weight + bias, where 128 rows of LN(x) stay in registers while the weights stream by.

The tiles of the result are numbered along its rows, and each program takes an equal run of them.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from opsreg._triton import gl, gluon, hopper
from opsreg.kernels.arithmetic import silu_of_half
from opsreg.kernels.hopper import matrices, products, rings
from opsreg.kernels.hopper.matrices import Matrix, matrix
from opsreg.kernels.hopper.products import ROWS
from opsreg.kernels.hstu.norm import Norm, inverse_deviation_of
from opsreg.kernels.launch import ceil_div, multiprocessors, packed
from opsreg.launching import group, grouped, launch

_TILE = gl.constexpr(128)
DEPTHS = (128, 256, 384, 512)
"""The widths of x that fill whole slots, and that the registers can hold."""


class _Sizes(NamedTuple):
    rows: Any
    eps: Any
    slots: Any
    """That a row of x fills. As a constant it would unroll the norm, out of the code's cache."""
    K: gl.constexpr
    N: gl.constexpr


@gluon.jit
def _run_of_tiles(sizes):
    """This program's first tile and the one after its last, then the same in rows of tiles."""
    ACROSS: gl.constexpr = sizes.N // _TILE
    tiles, programs = gl.cdiv(gl.cast(sizes.rows, gl.int64), _TILE) * ACROSS, gl.num_programs(0)
    begin = (tiles * gl.program_id(0) // programs).to(gl.int32)
    end = (tiles * (gl.program_id(0) + 1) // programs).to(gl.int32)
    return begin, end, begin // ACROSS, gl.cdiv(end, ACROSS)


@gluon.jit
def _columns(sizes, begin, end, row_tile):
    ACROSS: gl.constexpr = sizes.N // _TILE
    before = row_tile * ACROSS
    return gl.maximum(begin - before, 0) * _TILE, gl.minimum(end - before, ACROSS) * _TILE


@gluon.jit
def _produce(sizes, x_matrix, weight_matrix, ring):
    x = matrices.describe(x_matrix, sizes.rows, sizes.K, ring.slots)
    weight = matrices.describe(weight_matrix, sizes.K, sizes.N, ring.slots)
    begin, end, top, bottom = _run_of_tiles(sizes)
    turn = 0
    for row_tile in range(top, bottom):
        for k in gl.static_range(0, sizes.K, _TILE):
            turn = rings.fill(ring, turn, x, (row_tile * _TILE, k))
        left, right = _columns(sizes, begin, end, row_tile)
        for column in range(left, right, _TILE):
            for k in gl.static_range(0, sizes.K, _TILE):
                turn = rings.fill(ring, turn, weight, (k, column))


@gluon.jit
def _moments(sizes, ring, turn, NUMBER: gl.constexpr):
    """The mean and the inverse deviation of the consumer's rows, merged from slot to slot."""
    LAYOUT: gl.constexpr = products.sums_layout(_TILE)
    mean = gl.full([ROWS, 1], 0, gl.float32, LAYOUT)
    variance = mean
    for n in range(gl.cast(sizes.slots, gl.int32)):
        x = rings.wait_until_full(ring, turn + n).slice(NUMBER * ROWS, ROWS).load(LAYOUT)
        own = gl.sum(x.to(gl.float32), 1)[:, None] * (1.0 / _TILE)
        spread = gl.sum((x - own) * (x - own), 1)[:, None] * (1.0 / _TILE)
        share, shift = 1.0 / gl.cast(n + 1, gl.float32), own - mean
        variance = (1.0 - share) * (variance + share * shift * shift) + share * spread
        mean += share * shift
    return mean, inverse_deviation_of(variance, sizes.eps)


@gluon.jit
def _normalize(sizes, affine, ring, turn, NUMBER: gl.constexpr):
    """The consumer's rows are normalised in their slots, and then taken into registers."""
    mean, inverse_deviation = _moments(sizes, ring, turn, NUMBER)
    for n in range(gl.cast(sizes.slots, gl.int32)):
        own = rings.at(ring.slots, turn + n).slice(NUMBER * ROWS, ROWS)
        normed = (own.load(mean.type.layout) - mean) * inverse_deviation
        if affine[0] is not None:
            normed *= products.load_columns(affine[0] + n * _TILE, _TILE)
        if affine[1] is not None:
            normed += products.load_columns(affine[1] + n * _TILE, _TILE)
        own.store(normed.to(own.dtype))
    pieces = ()
    for n in gl.static_range(sizes.K // _TILE):
        pieces += (rings.take(ring, turn + n, NUMBER * ROWS, products.operand_layout(_TILE)),)
    return pieces


@gluon.jit
def _consume(sizes, affine, bias, z, activated, ring, exits, NUMBER: gl.constexpr):
    if z is not None:
        z_tiles = matrices.describe(z, sizes.rows, sizes.N, exits)
    if activated is not None:
        activated_tiles = matrices.describe(activated, sizes.rows, sizes.N, exits)
    begin, end, top, bottom = _run_of_tiles(sizes)
    turn = 0
    for row_tile in range(top, bottom):
        pieces = _normalize(sizes, affine, ring, turn, NUMBER)
        turn += sizes.K // _TILE
        left, right = _columns(sizes, begin, end, row_tile)
        for column in range(left, right, _TILE):
            if bias is not None:
                added = products.load_columns(bias + column, _TILE)
            acc = rings.multiply(pieces, ring, turn)
            turn += sizes.K // _TILE
            if bias is not None:
                acc += added
            corner = row_tile * _TILE + NUMBER * ROWS, column
            hopper.tma.store_wait(0)
            if z is not None:
                rings.store(z_tiles, corner, exits.index(NUMBER), acc)
            if activated is not None:
                slot = exits.index(exits.shape[0] - 2 + NUMBER)
                rings.store(activated_tiles, corner, slot, silu_of_half(0.5 * acc, True)[0])
    hopper.tma.store_wait(0)


@grouped
@gluon.jit(do_not_specialize=["sizes"])
def projection_kernel(sizes, x, affine, weight, bias, z, activated):
    dtype: gl.constexpr = x.start.dtype.element_ty
    OUTPUTS: gl.constexpr = 2 if z is not None and activated is not None else 1
    ring = rings.new_ring(dtype, 7 - OUTPUTS, _TILE, _TILE, 2)
    exits = rings.new_slots(dtype, 2 * OUTPUTS, ROWS, _TILE)
    gl.warp_specialize(
        [
            (_consume, (sizes, affine, bias, z, activated, ring, exits, gl.constexpr(0))),
            (_consume, (sizes, affine, bias, z, activated, ring, exits, gl.constexpr(1))),
            (_produce, (sizes, x, weight, ring)),
        ],
        worker_num_warps=[4, 1],
        worker_num_regs=[240, 24],
    )


def project(
    norm: Norm, weight: Tensor, bias: Tensor | None, *, plain: bool, silu: bool
) -> tuple[Any, Any]:
    """The projection if `plain`, and its SiLU if `silu`."""
    x, (k, n) = norm.x, map(int, weight.shape)
    z, activated = (x.new_empty(x.shape[0], n) if wanted else None for wanted in (plain, silu))
    tiles = ceil_div(x.shape[0], _TILE.value) * (n // _TILE.value)
    launch(
        projection_kernel, (torch.sym_min(tiles, multiprocessors(x.device)),),
        group(_Sizes, x.shape[0], float(norm.eps), k // _TILE.value, k, n), matrix(x),
        (packed(norm.weight), packed(norm.bias)), matrix(weight), packed(bias),
        *(None if y is None else Matrix(y, n) for y in (z, activated)), writes=["z", "activated"],
    )
    return z, activated
