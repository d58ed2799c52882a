"""The stage before the product: planes of mask · σ(g(y)) · p(y), and rows of the output's g(y).

Given the gradient of the planes, it writes those of p and g instead.
"""

from typing import Any, NamedTuple

from opsreg._triton import gl, gluon
from opsreg.kernels.arithmetic import sigmoid
from opsreg.kernels.hopper import products, rings
from opsreg.kernels.pair.multiplication.hopper import frame, tiles
from opsreg.kernels.pair.multiplication.hopper.frame import BOTH
from opsreg.kernels.pair.multiplication.hopper.tiles import SIDE
from opsreg.kernels.pair.multiplication.pixels import pixel_space, place_of
from opsreg.kernels.pair.multiplication.stages import masked
from opsreg.launching import grouped


class Given(NamedTuple):
    source: Any
    """The caller's x if the stage normalises, and otherwise y."""
    norm: Any
    p: Any
    g: Any
    g_out: Any
    """These four each have a weight and a bias."""
    mask: Any
    y: Any
    """Where to keep it."""
    planes: Any
    grad: Any
    gates: Any
    PLANES: gl.constexpr
    HIDES: gl.constexpr
    OUR_GATES: gl.constexpr
    """Whether those are our rows, for the backward, and not the caller's."""
    REMAKES: gl.constexpr
    """Whether the planes themselves replace their gradient."""


@gluon.jit
def _describe_weights(form, given):
    weights = [tiles.describe_matrix(x[0], given.PLANES, form.DEPTH) for x in (given.p, given.g)]
    if given.gates is not None:
        weights += (tiles.describe_matrix(given.g_out[0], form.DEPTH, form.DEPTH),)
    return weights


@gluon.jit
def _load_products(form, given, ring, turn, weights, grad, pixels):
    """Their `weights` and their gradients, of which either may be empty."""
    for channel in range(0, given.PLANES, SIDE):
        if len(weights) > 0:
            for column in range(0, form.DEPTH, SIDE):
                full = rings.begin_fill(ring, turn, 2 * BOTH * SIDE)
                for n in gl.static_range(2):
                    tiles.move(weights[n], (channel,), column, ring.slots, 2 * turn + n, full)
                turn += 1
        if len(grad) > 0:
            turn = frame.load(ring, turn, grad[0], pixels, channel)
    if len(weights) > 2:
        for row in range(0, form.DEPTH, BOTH):
            turn = frame.load_factor(form, ring, turn, weights[2], (row,))
    return turn


@gluon.jit
def _produce(form, given, shared):
    source = tiles.describe_rows(given.source, form, form.DEPTH, not form.NORMALIZES)
    grad = () if given.grad is None else (tiles.describe_planes(given.grad, form, given.PLANES),)
    weights, turn = () if form.RESIDENT else _describe_weights(form, given), 0
    start, stop, step = frame.own_pixels(form)
    for first in range(start, stop, step):
        pixels = tiles.pixels_at(form, first)
        turn = frame.load_factor(form, shared.ring, turn, source, pixels)
        turn = _load_products(form, given, shared.ring, turn, weights, grad, pixels)


@gluon.jit
def _prepare(form, given, shared):
    if form.RESIDENT:
        weights = _describe_weights(form, given)
        _load_products(form, given, shared.weights, gl.to_tensor(0), weights, (), ())
    pixel = gl.arange(0, BOTH, gl.BlockedLayout([1], [32], [1], [0]))
    start, stop, step = frame.own_pixels(form)
    for turn in range(gl.cdiv(stop - start, step)):
        first = (start + turn * step).to(gl.int64)
        place, kept = place_of(pixel_space(form.batch, form.n), first, pixel)
        if given.mask is not None:
            kept = gl.load(given.mask + place, kept, other=0)
        rings.wait_until_empty(shared.masks, turn)
        rings.at(shared.masks.slots, turn).store(kept.to(gl.float32))
        rings.mark_full(shared.masks, turn)


@gluon.jit
def _store(form, given, exits, NUMBER: gl.constexpr):
    COUNT: gl.constexpr = given.PLANES * (1 if given.grad is None else 2)
    planes = tiles.describe_planes(given.planes, form, COUNT)
    if given.y is not None:
        y = tiles.describe_rows(given.y, form, form.DEPTH, True)
    if given.REMAKES:
        remade = tiles.describe_planes(given.grad, form, given.PLANES)
    if given.gates is not None:
        gates = tiles.describe_rows(given.gates, form, form.DEPTH, given.OUR_GATES)
    start, stop, step = frame.own_pixels(form)
    turn = 0
    for first in range(start, stop, step):
        pixels = tiles.pixels_at(form, first + NUMBER * SIDE)
        if given.y is not None:
            turn = frame.store_all(exits, turn, y, pixels, form.DEPTH)
        for at in range(0, given.PLANES, SIDE):
            if given.REMAKES:
                turn = frame.store(exits, turn, (remade,), pixels, (at,))
            channels = (at,) if given.grad is None else (at, given.PLANES + at)
            turn = frame.store(exits, turn, (planes, planes), pixels, channels)
        if given.gates is not None:
            turn = frame.store_all(exits, turn, gates, pixels, form.DEPTH)


@gluon.jit
def _gate(given, shared, turn, exit_turn, channel, halves, kept, NUMBER: gl.constexpr):
    p = frame.biased(halves[0], given.p[1], channel, given.PLANES)
    gate = sigmoid(frame.biased(halves[1], given.g[1], channel, given.PLANES), True)
    if given.grad is not None:
        grad, turn = frame.take(shared.ring, turn, 1, True, NUMBER)
    if given.grad is None or given.REMAKES:
        side = masked(gate * p, kept, given.HIDES)
        exit_turn = frame.leave(shared.exits, exit_turn, (side,), True)
    if given.grad is not None:
        grad_p = gate * frame.widened(grad[0])
        grads = [masked(x, kept, given.HIDES) for x in (grad_p, grad_p * p * (1.0 - gate))]
        exit_turn = frame.leave(shared.exits, exit_turn, grads, True)
    return turn, exit_turn


@gluon.jit
def _consume(form, given, shared, NUMBER: gl.constexpr):
    INNER: gl.constexpr = given.PLANES // SIDE
    start, stop, step = frame.own_pixels(form)
    turn, exit_turn = 0, 0
    for mask_turn in range(gl.cdiv(stop - start, step)):
        pieces, turn, exit_turn = frame.left_factor(
            form, shared, turn, exit_turn, given.norm, given.y is not None, False, NUMBER
        )
        own = rings.wait_until_full(shared.masks, mask_turn).slice(NUMBER * SIDE, SIDE)
        kept = own.load(gl.SliceLayout(1, products.sums_layout(SIDE)))[:, None]
        rings.release(shared.masks, mask_turn)
        for nth in range(INNER):
            halves, turn = frame.multiply(form, shared, pieces, nth, turn)
            channel = nth * SIDE
            turn, exit_turn = _gate(given, shared, turn, exit_turn, channel, halves, kept, NUMBER)
        if given.gates is not None:
            for nth in range(gl.cdiv(form.DEPTH, BOTH)):
                halves, turn = frame.multiply(form, shared, pieces, INNER + nth, turn)
                halves = frame.both_biased(halves, given.g_out[1], nth * BOTH, form.DEPTH)
                exit_turn = frame.leave(shared.exits, exit_turn, halves, False)


@grouped
@gluon.jit(do_not_specialize=["form"])
def before_kernel(form, given):
    LAYOUT: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    masks = rings.ring_of(gl.allocate_shared_memory(gl.float32, [2, BOTH], LAYOUT), 2)
    frame.run(_consume, _store, _produce, _prepare, form, given, masks)
