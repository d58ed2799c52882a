"""The sums over a query's keys: the output, and dq.

Overlapping the activation with the products within one consumer too gains under 2%, and spills.

The loops are shaped for ptxas, whose faults `hopper.products` describes. So the queries stay in
registers, and the half step follows the masked ones in place of being a branch among them.
"""

from opsreg._triton import gl, gluon, hopper
from opsreg.kernels.arithmetic import half_silu_gradient, silu_of_half
from opsreg.kernels.hopper import products, rings
from opsreg.kernels.hopper.products import ROWS
from opsreg.kernels.hstu.attention.mask import (
    CLEAR,
    HIDDEN,
    MASKED,
    step_count,
    tile_of_step,
    visible_keys,
)


@gluon.jit
def _masked(h, visible, start, work):
    """`visible` is as `visible_keys` gives it."""
    j = gl.arange(0, h.shape[1], gl.SliceLayout(0, h.type.layout))[None, :]
    bounds = ()
    for n in gl.static_range(4):
        bound = gl.convert_layout(visible[n] - start, gl.SliceLayout(1, h.type.layout), True)
        bounds += (bound[:, None],)
    low, high, own, i = bounds
    in_past = (j >= low) & (j < high) if work.WINDOWED else j < high
    in_group = (j >= own) & (j <= i) if work.GROUP > 1 else j == i
    return gl.where(in_past | in_group, h, HIDDEN)


@gluon.jit
def _half_scores(scores, visible, start, work):
    h = scores * (0.5 * gl.cast(work.alpha, gl.float32))
    return h if visible is None else _masked(h, visible, start, work)


@gluon.jit
def _add_keys(acc, held, ring, turn, visible, start, work, COUNT: gl.constexpr):
    """The first COUNT of a step. `held` is q and, for dq, the output's gradient."""
    k = rings.wait_until_full(ring, turn).slice(0, COUNT)
    q = gl.convert_layout(held[0], products.operand_layout(COUNT), True)
    if not work.BACKWARD:
        scores = products.product(q, k.permute((1, 0)))
        rings.release(ring, turn)
        weight = silu_of_half(_half_scores(scores, visible, start, work), True)[0]
        weight = products.as_operand(weight, k.dtype, work.WIDTH)
        acc = products.product(weight, rings.wait_until_full(ring, turn + 1).slice(0, COUNT), acc)
        rings.release(ring, turn + 1)
    else:
        v = rings.wait_until_full(ring, turn + 1).slice(0, COUNT)
        grad = gl.convert_layout(held[1], q.type.layout, True)
        scores = products.start(q, k.permute((1, 0)))
        d_weight = products.start(grad, v.permute((1, 0)))
        scores, d_weight = hopper.warpgroup_mma_wait(0, (scores, d_weight, q, grad))[:2]
        d_h = half_silu_gradient(_half_scores(scores, visible, start, work), d_weight, True)
        acc = products.product(products.as_operand(d_h, k.dtype, work.WIDTH), k, acc)
        rings.release(ring, turn)
        rings.release(ring, turn + 1)
    return acc


@gluon.jit
def sum_over_keys(work, slots, first, q_start, queries, sequence, walk, ring, turn):
    STEP: gl.constexpr = work.STEP
    held = ()
    for n in gl.static_range(len(slots)):
        held += (slots[n].load(products.operand_layout(STEP)),)
    acc = products.zeros(work.WIDTH)
    index = first + gl.arange(0, ROWS, gl.SliceLayout(1, acc.type.layout))
    clear = gl.where(first < queries, step_count(walk, CLEAR), 0)
    for _ in range(clear):
        acc = _add_keys(acc, held, ring, turn, None, 0, work, STEP)
        turn += 2

    # The walk is that of both consumers' queries. This one passes over what its own cannot see.
    visible = visible_keys(index, sequence, work.GROUP)
    end = gl.maximum(visible_keys(first, sequence, work.GROUP)[1], first + ROWS)
    end = gl.where(first < queries, gl.minimum(end, queries), 0)
    step, steps = clear - step_count(walk, CLEAR), step_count(walk, MASKED)
    start = gl.maximum(tile_of_step(walk, step, MASKED, False)[0], 0) * STEP
    while (step < steps) & (start + (STEP - ROWS) < end):
        acc = _add_keys(acc, held, ring, turn, visible, start, work, STEP)
        step, turn = step + 1, turn + 2
        start = tile_of_step(walk, step, MASKED, False)[0] * STEP
    if STEP > ROWS and (step < steps) & (start < end):
        acc = _add_keys(acc, held, ring, turn, visible, start, work, ROWS)
        step, turn = step + 1, turn + 2
    for unseen in range(turn, turn + 2 * (steps - step)):
        rings.pass_over(ring, unseen)

    factor = 1.0 / gl.cast(work.divisor, gl.float32)
    if work.BACKWARD:
        factor *= 0.5 * gl.cast(work.alpha, gl.float32)
    if work.scale is not None:
        at = work.scale + (q_start + index) * work.scale_stride
        factor = (factor * gl.load(at, index < sequence[0], other=0.0).to(gl.float32))[:, None]
    return acc * factor
