"""The producer of each group's rows times its own matrix.

A group's tiles go down its rows first, so that its matrix is read from memory once.
"""

from typing import Any, NamedTuple

from opsreg._triton import gl, gluon, hopper
from opsreg.kernels.hopper import items, jagged, matrices, rings
from opsreg.kernels.hopper.products import ROWS
from opsreg.kernels.moe.hopper import tiles
from opsreg.kernels.moe.hopper.tiles import COLUMNS, CONSUMERS, HALF, TILE
from opsreg.kernels.moe.tiling import counter_in, tile_at, tile_counts
from opsreg.kernels.scheduling import swizzled
from opsreg.launching import grouped

_PANEL = gl.constexpr(12)


class Work(NamedTuple):
    schedule: Any
    groups: Any
    K: gl.constexpr
    ACROSS: gl.constexpr
    """The tiles in a row of them."""


@gluon.jit
def _find(work, form, descriptors, shared, number):
    group, start, stop, nth = tile_at(work.schedule, number // work.ACROSS)
    within, height = nth * work.ACROSS + number % work.ACROSS, gl.cdiv(stop - start, TILE)
    down, across = swizzled(within, height, work.ACROSS, _PANEL, False)
    row, steps = start + down * TILE, gl.where(group < work.groups, gl.cdiv(work.K, form.STEP), 0)
    return True, (row, stop - row, across * (HALF if form.ACTIVATION else COLUMNS), steps, group)


@gluon.jit
def _load(work, form, descriptors, shared, item, turn):
    a, b = descriptors
    row, count, column, steps, group = item
    halves = shared.ring.slots._reinterpret(
        b.dtype, [2 * form.STAGES, b.block_shape[1], b.block_shape[2]], shared.ring.slots.layout
    )
    for k in range(0, steps * form.STEP, form.STEP):
        full = tiles.begin_step(form, shared, turn)
        for n in gl.static_range(CONSUMERS):
            corner = jagged.corner(a, 0, row + n * ROWS, count - n * ROWS, k)
            hopper.tma.async_copy_global_to_shared(a, corner, full, rings.at(shared.lefts[n], turn))
        for n in gl.static_range(2):
            first = column + n * (form.N if form.ACTIVATION else HALF)
            place = (group, first, k) if form.RIGHT_TRANSPOSED else (group, k, first)
            hopper.tma.async_copy_global_to_shared(b, place, full, rings.at(halves, 2 * turn + n))
        turn += 1
    return turn


@gluon.jit
def _produce(work, form, a, b, shared):
    N: gl.constexpr = 2 * form.N if form.ACTIVATION else form.N
    strides = b.head_stride, b.row_stride
    if form.RIGHT_TRANSPOSED:
        right = matrices.describe_many(b.start, (work.groups, N, work.K), strides, HALF, form.STEP)
    else:
        right = matrices.describe_many(b.start, (work.groups, work.K, N), strides, form.STEP, HALF)
    items.lead(
        shared.queue, counter_in(work.schedule), tile_counts(work.schedule)[1] * work.ACROSS, _find,
        _load, (work, form, (jagged.describe(a, 1, work.K, ROWS, form.STEP), right), shared),
        gl.to_tensor(0),
    )


@grouped
@gluon.jit(do_not_specialize=["work", "scales"])
def product_kernel(work, form, a, b, scales, outputs):
    """`outputs` has the result, and may have what came before the activation, as two heads."""
    shared = tiles.new_shared(form, a.start.dtype.element_ty, outputs[0].start.dtype.element_ty, 5)
    tiles.run(_produce, (work, form, a, b, shared), form, scales, outputs, shared)
