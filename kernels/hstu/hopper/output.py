"""residual + y @ weight + bias, where y is that of a gated `Norm` and never reaches memory.

A step takes 64 columns of the attention and of u, and makes every part of y from them. The rows'
moments come from a kernel of their own. With dropout that kernel stores y itself, since each tile
of columns would draw all its random bits again.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from opsreg._triton import gl, gluon, hopper
from opsreg.kernels.hopper import matrices, products, rings
from opsreg.kernels.hopper.matrices import Matrix, matrix
from opsreg.kernels.hopper.products import ROWS
from opsreg.kernels.hstu.norm import Norm, activate
from opsreg.kernels.launch import ceil_div, multiprocessors, packed
from opsreg.launching import group, grouped, launch

_TILE, _STEP = gl.constexpr(128), gl.constexpr(64)


class _Sizes(NamedTuple):
    rows: Any
    N: gl.constexpr
    BLOCK_N: gl.constexpr


class _Given(NamedTuple):
    x: Any
    u: Any
    weight: Any
    residual: Any


class _Shared(NamedTuple):
    inputs: Any
    """A ring of the attention's and u's columns."""
    weights: Any
    """A ring of the weights' rows, and then each consumer's residual, which its result replaces."""


@gluon.jit
def _tiles(sizes):
    return gl.cdiv(gl.cast(sizes.rows, gl.int32), _TILE) * (sizes.N // sizes.BLOCK_N)


@gluon.jit
def _corner(sizes, tile):
    ACROSS: gl.constexpr = sizes.N // sizes.BLOCK_N
    return tile // ACROSS * _TILE, tile % ACROSS * sizes.BLOCK_N


@gluon.jit
def _produce(sizes, form, given, shared):
    x = matrices.describe(given.x, sizes.rows, form.COLUMNS, shared.inputs.slots)
    if given.u is not None:
        u = matrices.describe(given.u, sizes.rows, form.COLUMNS, shared.inputs.slots)
    DEPTH: gl.constexpr = form.PARTS * form.COLUMNS
    weight = matrices.describe(given.weight, DEPTH, sizes.N, shared.weights.slots)
    residual = matrices.describe(given.residual, sizes.rows, sizes.N, shared.weights.slots)
    input_turn, turn = 0, 0
    for tile in range(gl.program_id(0), _tiles(sizes), gl.num_programs(0)):
        row, column = _corner(sizes, tile)
        for k in range(0, form.COLUMNS, _STEP):
            input_turn = rings.fill(shared.inputs, input_turn, x, (row, k))
            if given.u is not None:
                input_turn = rings.fill(shared.inputs, input_turn, u, (row, k))
            for n in gl.static_range(form.PARTS):
                # The attention's part goes first, since the gate can be made while it runs.
                part = 1 - n if form.PARTS == 3 and n < 2 else n
                turn = rings.fill(shared.weights, turn, weight, (part * form.COLUMNS + k, column))
        for own in gl.static_range(0, _TILE, ROWS):
            turn = rings.fill(shared.weights, turn, residual, (row + own, column))


@gluon.jit
def _affine(pointer, k, form):
    if form.PER_GROUP:
        return gl.load(pointer + k // form.WIDTH).to(gl.float32)
    else:
        return products.load_columns(pointer + k, _STEP)


@gluon.jit
def _normed(x, mean, inverse_deviation, gate, k, form):
    normed = (x - mean) * inverse_deviation
    if gate.weight is not None:
        normed *= _affine(gate.weight, k, form)
    if gate.bias is not None:
        normed += _affine(gate.bias, k, form)
    return normed


@gluon.jit
def _own_rows(ring, turn, NUMBER: gl.constexpr):
    own = rings.wait_until_full(ring, turn).slice(NUMBER * ROWS, ROWS)
    return own.load(products.sums_layout(_STEP))


@gluon.jit
def _add(acc, part, last, ring, turn):
    """Starts a part's product, and then ends that of the `last` one."""
    part = products.as_operand(part, ring.slots.dtype, ring.slots.shape[2])
    acc = products.start(part, rings.wait_until_full(ring, turn), acc)
    if last is not None:
        hopper.warpgroup_mma_wait(1, (last,))
        rings.release(ring, turn - 1)
    return acc, part, turn + 1


@gluon.jit
def _step(acc, form, gate, moments, shared, input_turn, turn, row, k, NUMBER: gl.constexpr):
    """Adds the product of y's columns from `k` on, in the rows of a column `row`."""
    ring, last = shared.weights, None
    if moments is None:
        acc, last, turn = _add(acc, _own_rows(shared.inputs, input_turn, NUMBER), last, ring, turn)
    else:
        at = moments + 2 * (row * (form.COLUMNS // form.WIDTH) + k // form.WIDTH)
        mean, factor = gl.load(at), gl.load(at + 1)
        x = _own_rows(shared.inputs, input_turn, NUMBER)
        if form.CONCAT_X == 1:
            acc, last, turn = _add(acc, x, last, ring, turn)
        if form.CONCAT_X == 2:
            acc, last, turn = _add(acc, _normed(x, mean, factor, gate, k, form), last, ring, turn)
        u = _own_rows(shared.inputs, input_turn + 1, NUMBER).to(gl.float32)
        u = activate(u, form.SILU_U, form.FAST)[0]
        if form.CONCAT_U:
            acc, last, turn = _add(acc, u, last, ring, turn)
        gated = activate(u, form.ACTIVATION, form.FAST)[0] * _normed(x, mean, factor, gate, k, form)
        acc, last, turn = _add(acc, gated, last, ring, turn)
    acc = hopper.warpgroup_mma_wait(0, (acc, last))[0]
    for n in gl.static_range(1 if moments is None else 2):
        rings.release(shared.inputs, input_turn + n)
    rings.release(ring, turn - 1)
    return acc


@gluon.jit
def _consume(sizes, form, gate, moments, bias, out_matrix, shared, NUMBER: gl.constexpr):
    ring = shared.weights
    out = matrices.describe(out_matrix, sizes.rows, sizes.N, ring.slots)
    own = NUMBER * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, products.sums_layout(_STEP)))
    input_turn, turn = 0, 0
    for tile in range(gl.program_id(0), _tiles(sizes), gl.num_programs(0)):
        first, column = _corner(sizes, tile)
        row = gl.minimum(first + own, sizes.rows - 1).to(gl.int64)[:, None]
        acc = products.zeros(sizes.BLOCK_N)
        if bias is not None:
            acc += products.load_columns(bias + column, sizes.BLOCK_N)
        for k in range(0, form.COLUMNS, _STEP):
            acc = _step(acc, form, gate, moments, shared, input_turn, turn, row, k, NUMBER)
            input_turn, turn = input_turn + (1 if moments is None else 2), turn + form.PARTS

        slot = rings.wait_until_full(ring, turn + NUMBER)
        rings.store(out, (first + NUMBER * ROWS, column), slot, acc + slot.load(acc.type.layout))
        rings.pass_over(ring, turn + 1 - NUMBER)
        hopper.tma.store_wait(0)
        rings.release(ring, turn + NUMBER)
        turn += 2


@grouped
@gluon.jit(do_not_specialize=["sizes"])
def output_kernel(sizes, form, gate, moments, given, bias, out):
    dtype: gl.constexpr = out.start.dtype.element_ty
    inputs = rings.new_ring(dtype, 4, _TILE, _STEP, 2)
    weights = rings.new_ring(dtype, 5 * 256 // sizes.BLOCK_N, _STEP, sizes.BLOCK_N, 2)
    shared = _Shared(inputs, weights)
    gl.warp_specialize(
        [
            (_consume, (sizes, form, gate, moments, bias, out, shared, gl.constexpr(0))),
            (_consume, (sizes, form, gate, moments, bias, out, shared, gl.constexpr(1))),
            (_produce, (sizes, form, given, shared)),
        ],
        worker_num_warps=[4, 1],
        worker_num_regs=[240, 24],
    )


def add_output(norm: Norm, weight: Tensor, bias: Tensor | None, residual: Tensor) -> Tensor:
    """The norm's groups must be a multiple of 64 wide, and the result a multiple of 128."""
    rows, n = residual.shape[0], int(weight.shape[1])
    out, block_n = residual.new_empty(rows, n), 256 if n % 256 == 0 else 128
    tiles = ceil_div(rows, _TILE.value) * (n // block_n)
    if norm.seed is None:
        moments = norm.moments()
    else:
        norm, moments = Norm(norm.forward(), None, None, 0.0), None
    launch(
        output_kernel, (torch.sym_min(tiles, multiprocessors(out.device)),),
        group(_Sizes, rows, n, block_n), norm.form, norm.parameters, moments,
        _Given(*map(matrix, (norm.x, norm.u, weight, residual))), packed(bias), Matrix(out, n),
        writes=["out"],
    )
    return out
