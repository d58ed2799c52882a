"""The consumers of both grouped products. Each makes 64 rows of a tile that is 256 columns wide.

An item begins with the tile's first row in the result, how many rows follow that one, its first
column, and its steps. A consumer that has none of those rows multiplies nothing.

Large products run at the card's power limit. Multicast would save some of that power, but Gluon has
none in Triton 3.6.
"""

from typing import Any, NamedTuple

from opsreg._triton import gl, gluon, hopper
from opsreg.kernels.hopper import items, jagged, products, rings
from opsreg.kernels.hopper.products import ROWS
from opsreg.kernels.moe.gates import activate

CONSUMERS, TILE, COLUMNS, HALF = map(gl.constexpr, (2, 128, 256, 128))


class Form(NamedTuple):
    N: gl.constexpr
    """The result's width."""
    STEP: gl.constexpr
    LEFT_TRANSPOSED: gl.constexpr
    RIGHT_TRANSPOSED: gl.constexpr
    ACTIVATION: gl.constexpr
    """With one, a tile's halves are gates and what they multiply."""
    STAGES: gl.constexpr
    EXITS: gl.constexpr
    """Each consumer's, of half a tile's columns."""


class Shared(NamedTuple):
    queue: Any
    ring: Any
    """Of the right factor."""
    lefts: Any
    """Each consumer's slots of the left factor, which share the ring's barriers."""
    exits: Any
    orders: Any
    """In FP8, a barrier for each consumer, at which the other lets it start its next product."""


@gluon.jit
def new_shared(form, dtype: gl.constexpr, result: gl.constexpr, INTEGERS: gl.constexpr):
    LEFT: gl.constexpr = (form.STEP, ROWS) if form.LEFT_TRANSPOSED else (ROWS, form.STEP)
    RIGHT: gl.constexpr = (COLUMNS, form.STEP) if form.RIGHT_TRANSPOSED else (form.STEP, COLUMNS)
    lefts, exits, orders = (), (), ()
    for _ in gl.static_range(CONSUMERS):
        lefts += (rings.new_slots(dtype, form.STAGES, LEFT[0], LEFT[1]),)
        exits += (rings.new_slots(result, form.EXITS, ROWS, HALF),)
        if dtype.primitive_bitwidth == 8:
            orders += (rings.new_barriers(1, 1).index(0),)
    ring = rings.new_ring(dtype, form.STAGES, RIGHT[0], RIGHT[1], CONSUMERS)
    return Shared(items.new_queue(INTEGERS, CONSUMERS), ring, lefts, exits, orders)


@gluon.jit
def begin_step(form, shared, turn):
    """Gives the barrier to which the producer owes both factors."""
    BITS: gl.constexpr = shared.ring.slots.dtype.primitive_bitwidth
    BYTES: gl.constexpr = (TILE + COLUMNS) * form.STEP * BITS // 8
    return rings.begin_fill(shared.ring, turn, BYTES)


@gluon.jit
def _multiply(form, shared, NUMBER: gl.constexpr, steps, turn):
    acc = products.zeros(COLUMNS)
    for step in range(steps):
        right = rings.wait_until_full(shared.ring, turn + step)
        left = rings.at(shared.lefts[NUMBER], turn + step)
        acc = products.start(
            left.permute((1, 0)) if form.LEFT_TRANSPOSED else left,
            right.permute((1, 0)) if form.RIGHT_TRANSPOSED else right, acc,
        )
        acc = hopper.warpgroup_mma_wait(1, (acc,))
        rings.release(shared.ring, turn + step - 1, step > 0)
    acc = hopper.warpgroup_mma_wait(0, (acc,))
    rings.release(shared.ring, turn + steps - 1, steps > 0)
    return products.halves(acc)


@gluon.jit
def _wait_for_other(shared, NUMBER: gl.constexpr, NTH: gl.constexpr):
    """Before a step's NTH half. Consumers that start together also leave the unit idle together."""
    hopper.mbarrier.wait(shared.orders[NUMBER], NTH ^ NUMBER ^ 1)


@gluon.jit
def _multiply_scaled(form, scales, shared, NUMBER: gl.constexpr, item, turn):
    """The matrix unit keeps only 14 bits of a sum of FP8, so each step's is added apart.

    It is slower with the left factor in registers, and with quarters of which two are in flight.
    The next scales are loaded once a product has started. Anywhere else, ptxas waits for them just
    when it is the consumer's turn at the unit.
    """
    first, count, column, steps, group = item
    row = NUMBER * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, products.sums_layout(HALF, 8)))
    of_rows = scales.left + (first + gl.minimum(row, count - 1)).to(gl.int64) * scales.row_stride
    other = gl.minimum(column + HALF, form.N - 1) if form.ACTIVATION == 0 else column + form.N
    own = scales.right + group.to(gl.int64) * scales.group_stride
    of_halves = [own + at // HALF * scales.column_stride for at in (column, other)]
    accs = products.zeros(HALF, 8), products.zeros(HALF, 8)
    row_scales = gl.load(of_rows, steps > 0)
    half_scales = [gl.load(x, steps > 0) for x in of_halves]
    for step in range(steps):
        factors = [products.computed(row_scales * x) for x in half_scales]
        now = turn + step & 0x7FFFFFFF  # Its slot is found sooner if it has no sign.
        left, sums = rings.at(shared.lefts[NUMBER], now), ()
        right = rings.wait_until_full(shared.ring, now)
        for n in gl.static_range(2):
            _wait_for_other(shared, NUMBER, n)
            part = products.start(left, right.slice(n * HALF, HALF).permute((1, 0)))
            hopper.mbarrier.arrive(shared.orders[1 - NUMBER])
            if n == 0:
                ahead = gl.minimum(step + 1, steps - 1).to(gl.int64)
                row_scales = gl.load(of_rows + ahead * scales.block_stride)
                half_scales = [gl.load(x + ahead * scales.stride) for x in of_halves]
            part = hopper.warpgroup_mma_wait(0, (part,))
            if n == 1:
                rings.release(shared.ring, now)
            sums += (products.computed(accs[n] + part * factors[n][:, None]),)
        accs = sums
    return accs


@gluon.jit
def _leave(form, descriptor, row, count, column, exits, EXIT: gl.constexpr, tile, part=0):
    hopper.tma.store_wait(form.EXITS - 1 if form.ACTIVATION == 0 else 0)
    corner = jagged.corner(descriptor, part, row, count, column)
    rings.store(descriptor, corner, exits.index(EXIT % form.EXITS), tile)


@gluon.jit
def _make_tile(form, scales, outputs, shared, NUMBER: gl.constexpr, item, turn):
    row, count, column, steps = item[0] + NUMBER * ROWS, item[1] - NUMBER * ROWS, item[2], item[3]
    if count > 0:
        if scales.left is None:
            left, right = _multiply(form, shared, NUMBER, steps, turn)
        else:
            left, right = _multiply_scaled(form, scales, shared, NUMBER, item, turn)
        exits = shared.exits[NUMBER]
        if form.ACTIVATION == 0:
            _leave(form, outputs[0], row, count, column, exits, 0, left)
            _leave(form, outputs[0], row, count, column + HALF, exits, 1, right)
        else:
            if len(outputs) > 1:
                _leave(form, outputs[1], row, count, column, exits, 0, left)
                _leave(form, outputs[1], row, count, column, exits, 1, right, 1)
            gated = activate(left, form.ACTIVATION)[0] * right
            _leave(form, outputs[0], row, count, column, exits, 0, gated)
    else:
        for step in range(steps):
            rings.pass_over(shared.ring, turn + step)
            for n in gl.static_range(len(shared.orders)):
                _wait_for_other(shared, NUMBER, n)
                hopper.mbarrier.arrive(shared.orders[1 - NUMBER])
    return turn + steps


@gluon.jit
def _consume(form, scales, outputs, shared, NUMBER: gl.constexpr):
    described, turn = [jagged.describe(x, 2, form.N, ROWS, HALF) for x in outputs], gl.to_tensor(0)
    items.follow(shared.queue, _make_tile, (form, scales, described, shared), turn, NUMBER)
    hopper.tma.store_wait(0)


@gluon.jit
def run(PRODUCE: gl.constexpr, context, form, scales, outputs, shared):
    gl.warp_specialize(
        [
            (_consume, (form, scales, outputs, shared, gl.constexpr(0))),
            (_consume, (form, scales, outputs, shared, gl.constexpr(1))),
            (items.call, (PRODUCE, context)),
        ],
        worker_num_warps=[4, 1],
        worker_num_regs=[232, 40],
    )
