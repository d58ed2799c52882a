"""The producer of aᵀ @ b over each group's rows."""

from typing import Any, NamedTuple

from opsreg._triton import gl, gluon, hopper
from opsreg.kernels.arithmetic import clamp
from opsreg.kernels.hopper import items, jagged, rings
from opsreg.kernels.hopper.products import ROWS
from opsreg.kernels.moe.hopper import tiles
from opsreg.kernels.moe.hopper.tiles import COLUMNS, CONSUMERS, TILE
from opsreg.kernels.scheduling import swizzled
from opsreg.launching import grouped

_PANEL = gl.constexpr(8)


class Work(NamedTuple):
    ends: Any
    counter: Any
    items: Any
    rows: Any
    M: gl.constexpr
    DOWN: gl.constexpr
    ACROSS: gl.constexpr
    """These two count a group's tiles."""


@gluon.jit
def _find(work, form, descriptors, shared, number):
    group, within = number // (work.DOWN * work.ACROSS), number % (work.DOWN * work.ACROSS)
    start = clamp(gl.load(work.ends + group - 1, group > 0, other=0), 0, work.rows).to(gl.int32)
    count = clamp(gl.load(work.ends + group), start, work.rows).to(gl.int32) - start
    down, across = swizzled(within, work.DOWN, work.ACROSS, _PANEL, True)
    m, steps = down * TILE, gl.cdiv(count, form.STEP)
    return True, (group * work.M + m, work.M - m, across * COLUMNS, steps, start, count)


@gluon.jit
def _load(work, form, descriptors, shared, item, turn):
    a, b = descriptors
    below, column, start, count = item[1], item[2], item[4], item[5]
    for k in range(0, count, form.STEP):
        full = tiles.begin_step(form, shared, turn)
        for n in gl.static_range(CONSUMERS):
            corner = jagged.corner(a, 0, start + k, count - k, work.M - below + n * ROWS)
            hopper.tma.async_copy_global_to_shared(a, corner, full, rings.at(shared.lefts[n], turn))
        corner = jagged.corner(b, 0, start + k, count - k, column)
        hopper.tma.async_copy_global_to_shared(b, corner, full, rings.at(shared.ring.slots, turn))
        turn += 1
    return turn


@gluon.jit
def _produce(work, form, a, b, shared):
    descriptors = (
        jagged.describe(a, 1, work.M, form.STEP, ROWS),
        jagged.describe(b, 1, form.N, form.STEP, COLUMNS),
    )
    items.lead(
        shared.queue, work.counter, work.items, _find, _load, (work, form, descriptors, shared),
        gl.to_tensor(0),
    )


@grouped
@gluon.jit(do_not_specialize=["work", "scales"])
def outer_kernel(work, form, a, b, scales, outputs):
    shared = tiles.new_shared(form, a.start.dtype.element_ty, a.start.dtype.element_ty, 6)
    tiles.run(_produce, (work, form, a, b, shared), form, scales, outputs, shared)
