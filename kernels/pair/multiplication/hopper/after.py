"""The stage after the product: σ(g) · p(u), where u = norm(t) and the stage before has made g.

Given the gradient of that, it writes those of p and g instead. What it makes of g replaces g.
"""

from typing import Any, NamedTuple

from opsreg._triton import gl, gluon
from opsreg.kernels.arithmetic import sigmoid
from opsreg.kernels.hopper import products
from opsreg.kernels.pair.multiplication.hopper import frame, tiles
from opsreg.kernels.pair.multiplication.hopper.tiles import CHANNELS
from opsreg.launching import grouped


class Given(NamedTuple):
    source: Any
    """t if the stage normalises, and otherwise u."""
    norm: Any
    u: Any
    """Where to keep it."""
    p: Any
    gates: Any
    """The caller's result, or with a gradient our rows."""
    grad: Any
    grad_p: Any
    WIDTH: gl.constexpr


@gluon.jit
def _describe_gates(form, given):
    return tiles.describe_rows(given.gates, form, given.WIDTH, given.grad is not None)


@gluon.jit
def _produce(form, given, shared):
    source = tiles.describe_planes(given.source, form, form.DEPTH)
    gates, turn = _describe_gates(form, given), 0
    if given.grad is not None:
        grad = tiles.describe_rows(given.grad, form, given.WIDTH, False)
    if form.RESIDENT == 0:
        weights = tiles.describe_weights(given.p[0], given.WIDTH, form.DEPTH)
    start, stop, step = frame.own_pixels(form)
    for first in range(start, stop, step):
        pixels = tiles.pixels_at(form, first)
        turn = frame.load_factor(form, shared.ring, turn, source, pixels)
        for column in range(0, given.WIDTH, CHANNELS):
            if form.RESIDENT == 0:
                turn = frame.load_weights(form, shared.ring, turn, weights, column)
            turn = frame.load(shared.ring, turn, gates, pixels, column)
            if given.grad is not None:
                turn = frame.load(shared.ring, turn, grad, pixels, column)


@gluon.jit
def _prepare(form, given, shared):
    if form.RESIDENT:
        weights, turn = tiles.describe_weights(given.p[0], given.WIDTH, form.DEPTH), 0
        for column in range(0, given.WIDTH, CHANNELS):
            turn = frame.load_weights(form, shared.weights, turn, weights, column)


@gluon.jit
def _store(form, given, exits):
    if given.u is not None:
        u = tiles.describe_planes(given.u, form, form.DEPTH)
    gates, turn = _describe_gates(form, given), 0
    if given.grad is not None:
        grad_p = tiles.describe_rows(given.grad_p, form, given.WIDTH, True)
    start, stop, step = frame.own_pixels(form)
    for first in range(start, stop, step):
        pixels = tiles.pixels_at(form, first)
        if given.u is not None:
            turn = frame.store_all(exits, turn, u, pixels, form.DEPTH)
        for column in range(0, given.WIDTH, CHANNELS):
            if given.grad is not None:
                turn = frame.store(exits, turn, grad_p, pixels, column)
            turn = frame.store(exits, turn, gates, pixels, column)


@gluon.jit
def _consume(form, given, shared):
    TAKEN: gl.constexpr = 1 if given.grad is None else 2
    start, stop, step = frame.own_pixels(form)
    turn, exit_turn = 0, 0
    for _ in range(start, stop, step):
        pieces, turn, exit_turn = frame.left_factor(
            form, shared, turn, exit_turn, given.norm, given.u is not None, True
        )
        for nth in range(given.WIDTH // CHANNELS):
            started = frame.start(form, shared, pieces, nth, turn)
            taken, later = frame.take(shared.ring, frame.after_weights(form, turn), TAKEN, False)
            gate = products.computed(sigmoid(taken[0].to(gl.float32), True))
            p = frame.finish(form, shared, pieces, started, turn)
            p, turn = frame.biased(p, given.p[1], nth * CHANNELS), later
            if given.grad is None:
                results = (gate * p,)
            else:
                grad_p = gate * taken[1].to(gl.float32)
                results = grad_p, grad_p * p * (1.0 - gate)
            exit_turn = frame.leave(shared.exits, exit_turn, results, False)


@grouped
@gluon.jit(do_not_specialize=["form"])
def after_kernel(form, given):
    frame.run(_consume, _store, _produce, _prepare, form, given)
