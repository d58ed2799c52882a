"""The stage before the product: planes of mask · σ(g(y)) · p(y), and rows of the output's g(y).

It may make either alone. Given the gradient of the planes, it writes those of p and g instead.
"""

from typing import Any, NamedTuple

from opsreg._triton import gl, gluon
from opsreg.kernels.arithmetic import fast_inverse
from opsreg.kernels.hopper import products, rings
from opsreg.kernels.pair.multiplication.hopper import frame, tiles
from opsreg.kernels.pair.multiplication.hopper.tiles import CHANNELS, PIXELS
from opsreg.kernels.pair.multiplication.pixels import pixel_space, place_of
from opsreg.kernels.pair.multiplication.stages import masked
from opsreg.kernels.softmax import LOG2_E
from opsreg.launching import grouped


class Given(NamedTuple):
    source: Any
    """The caller's x if the stage normalises, and otherwise y."""
    norm: Any
    y: Any
    """Where to keep it."""
    p: Any
    g: Any
    g_out: Any
    """These three and `norm` each have a weight and a bias."""
    mask: Any
    planes: Any
    grad: Any
    gates: Any
    PLANES: gl.constexpr
    HIDES: gl.constexpr
    OUR_GATES: gl.constexpr
    """Whether those are our rows, and not the caller's."""


@gluon.jit
def _describe_weights(form, given):
    inner, outer = (), ()
    if given.planes is not None:
        inner = [tiles.describe_weights(x[0], given.PLANES, form.DEPTH) for x in (given.g, given.p)]
    if given.gates is not None:
        outer = (tiles.describe_weights(given.g_out[0], form.DEPTH, form.DEPTH),)
    return inner, outer


@gluon.jit
def _load_products(form, given, ring, turn, inner, outer, grad, pixels):
    """Their weights and their gradients, of which any may be empty."""
    for channel in range(0, given.PLANES, CHANNELS):
        for n in gl.static_range(len(inner)):
            turn = frame.load_weights(form, ring, turn, inner[n], channel)
        if len(grad) > 0:
            turn = frame.load(ring, turn, grad[0], pixels, channel)
    if len(outer) > 0:
        for column in range(0, form.DEPTH, CHANNELS):
            turn = frame.load_weights(form, ring, turn, outer[0], column)
    return turn


@gluon.jit
def _produce(form, given, shared):
    source = tiles.describe_rows(given.source, form, form.DEPTH, not form.NORMALIZES)
    grad = () if given.grad is None else (tiles.describe_planes(given.grad, form, given.PLANES),)
    weights, turn = ((), ()) if form.RESIDENT else _describe_weights(form, given), 0
    start, stop, step = frame.own_pixels(form)
    for first in range(start, stop, step):
        pixels = tiles.pixels_at(form, first)
        turn = frame.load_factor(form, shared.ring, turn, source, pixels)
        turn = _load_products(form, given, shared.ring, turn, *weights, grad, pixels)


@gluon.jit
def _prepare(form, given, shared):
    if form.RESIDENT:
        weights = _describe_weights(form, given)
        _load_products(form, given, shared.weights, gl.to_tensor(0), *weights, (), ())
    if given.planes is not None:
        pixel, turn = gl.arange(0, PIXELS, gl.BlockedLayout([1], [32], [1], [0])), 0
        start, stop, step = frame.own_pixels(form)
        for first in range(start, stop, step):
            place, kept = place_of(pixel_space(form.batch, form.n), first.to(gl.int64), pixel)
            if given.mask is not None:
                kept = gl.load(given.mask + place, kept, other=0)
            rings.wait_until_empty(shared.masks, turn)
            rings.at(shared.masks.slots, turn).store(kept.to(gl.float32))
            rings.mark_full(shared.masks, turn)
            turn += 1


@gluon.jit
def _store(form, given, exits):
    SIDES: gl.constexpr = 1 if given.grad is None else 2
    if given.y is not None:
        y = tiles.describe_rows(given.y, form, form.DEPTH, True)
    if given.planes is not None:
        planes = tiles.describe_planes(given.planes, form, SIDES * given.PLANES)
    if given.gates is not None:
        gates = tiles.describe_rows(given.gates, form, form.DEPTH, given.OUR_GATES)
    start, stop, step = frame.own_pixels(form)
    turn = 0
    for first in range(start, stop, step):
        pixels = tiles.pixels_at(form, first)
        if given.y is not None:
            turn = frame.store_all(exits, turn, y, pixels, form.DEPTH)
        if given.planes is not None:
            for channel in range(0, given.PLANES, CHANNELS):
                for side in gl.static_range(SIDES):
                    turn = frame.store(exits, turn, planes, pixels, side * given.PLANES + channel)
        if given.gates is not None:
            turn = frame.store_all(exits, turn, gates, pixels, form.DEPTH)


@gluon.jit
def _project(form, given, shared, pieces, nth, g, turn):
    """1 + exp(-g) and p of the `nth` channels, and the turn after p's weights."""
    p = frame.start(form, shared, pieces, 2 * nth + 1, turn)
    g = frame.biased(g, given.g[1], nth * CHANNELS)
    divisor = products.computed(1.0 + gl.exp2(g * -LOG2_E))
    p = frame.biased(frame.finish(form, shared, pieces, p, turn), given.p[1], nth * CHANNELS)
    return divisor, p, frame.after_weights(form, turn)


@gluon.jit
def _gate(given, shared, divisor, p, kept, turn, exit_turn):
    gate = fast_inverse(divisor)
    if given.grad is None:
        results = (gate * p,)
    else:
        grad_p = gate * frame.take(shared.ring, turn, 1, True)[0][0].to(gl.float32)
        results = grad_p, grad_p * p * (1.0 - gate)
    results = [masked(x, kept, given.HIDES) for x in results]
    return frame.leave(shared.exits, exit_turn, results, True)


@gluon.jit
def _make_planes(form, given, shared, pieces, kept, turn, exit_turn):
    GRADS: gl.constexpr = 0 if given.grad is None else 1
    g = frame.finish(form, shared, pieces, frame.start(form, shared, pieces, 0, turn), turn)
    divisor, p, turn = _project(form, given, shared, pieces, 0, g, frame.after_weights(form, turn))
    for nth in range(1, given.PLANES // CHANNELS):
        started = frame.start(form, shared, pieces, 2 * nth, turn + GRADS)
        exit_turn = _gate(given, shared, divisor, p, kept, turn, exit_turn)
        g = frame.finish(form, shared, pieces, started, turn + GRADS)
        turn = frame.after_weights(form, turn + GRADS)
        divisor, p, turn = _project(form, given, shared, pieces, nth, g, turn)
    return turn + GRADS, _gate(given, shared, divisor, p, kept, turn, exit_turn)


@gluon.jit
def _make_gates(form, given, shared, pieces, turn, exit_turn):
    BEFORE: gl.constexpr = 0 if given.planes is None else 2 * given.PLANES // CHANNELS
    last = products.zeros(CHANNELS, 16, PIXELS).to(pieces[0].dtype)
    for nth in range(form.DEPTH // CHANNELS):
        started = frame.start(form, shared, pieces, BEFORE + nth, turn)
        if nth > 0:
            exit_turn = frame.leave(shared.exits, exit_turn, (last,), False)
        g = frame.finish(form, shared, pieces, started, turn)
        last = frame.biased(g, given.g_out[1], nth * CHANNELS).to(last.dtype)
        turn = frame.after_weights(form, turn)
    return turn, frame.leave(shared.exits, exit_turn, (last,), False)


@gluon.jit
def _consume(form, given, shared):
    start, stop, step = frame.own_pixels(form)
    turn, exit_turn = 0, 0
    for mask_turn in range(gl.cdiv(stop - start, step)):
        pieces, turn, exit_turn = frame.left_factor(
            form, shared, turn, exit_turn, given.norm, given.y is not None, False
        )
        if given.planes is not None:
            own = rings.wait_until_full(shared.masks, mask_turn)
            kept = own.load(gl.SliceLayout(1, products.sums_layout(CHANNELS, 16, PIXELS)))[:, None]
            rings.release(shared.masks, mask_turn)
            turn, exit_turn = _make_planes(form, given, shared, pieces, kept, turn, exit_turn)
        if given.gates is not None:
            turn, exit_turn = _make_gates(form, given, shared, pieces, turn, exit_turn)


@grouped
@gluon.jit(do_not_specialize=["form"])
def before_kernel(form, given):
    frame.run(_consume, _store, _produce, _prepare, form, given)
