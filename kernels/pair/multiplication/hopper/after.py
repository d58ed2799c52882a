"""The stage after the product: σ(g) · p(u), where u = norm(t) and the stage before has made g.

Given the gradient of that, it writes those of p and g instead. What it makes of g replaces g.
"""

from typing import Any, NamedTuple

from opsreg._triton import gl, gluon
from opsreg.kernels.arithmetic import sigmoid
from opsreg.kernels.pair.multiplication.hopper import frame, tiles
from opsreg.kernels.pair.multiplication.hopper.frame import BOTH
from opsreg.kernels.pair.multiplication.hopper.tiles import SIDE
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
        weights = tiles.describe_matrix(given.p[0], given.WIDTH, form.DEPTH)
    start, stop, step = frame.own_pixels(form)
    for first in range(start, stop, step):
        pixels = tiles.pixels_at(form, first)
        turn = frame.load_factor(form, shared.ring, turn, source, pixels)
        for column in range(0, given.WIDTH, BOTH):
            if form.RESIDENT == 0:
                turn = frame.load_factor(form, shared.ring, turn, weights, (column,))
            for at in range(column, column + min(BOTH, given.WIDTH), SIDE):
                turn = frame.load(shared.ring, turn, gates, pixels, at)
                if given.grad is not None:
                    turn = frame.load(shared.ring, turn, grad, pixels, at)


@gluon.jit
def _prepare(form, given, shared):
    if form.RESIDENT:
        weights, turn = tiles.describe_matrix(given.p[0], given.WIDTH, form.DEPTH), 0
        for row in range(0, given.WIDTH, BOTH):
            turn = frame.load_factor(form, shared.weights, turn, weights, (row,))


@gluon.jit
def _store(form, given, exits, NUMBER: gl.constexpr):
    if given.u is not None:
        u = tiles.describe_planes(given.u, form, form.DEPTH)
    gates, turn = _describe_gates(form, given), 0
    if given.grad is not None:
        grad_p = tiles.describe_rows(given.grad_p, form, given.WIDTH, True)
    start, stop, step = frame.own_pixels(form)
    for first in range(start, stop, step):
        pixels = tiles.pixels_at(form, first + NUMBER * SIDE)
        if given.u is not None:
            turn = frame.store_all(exits, turn, u, pixels, form.DEPTH)
        if given.grad is None:
            turn = frame.store_all(exits, turn, gates, pixels, given.WIDTH)
        else:
            for column in range(0, given.WIDTH, BOTH):
                for at in range(column, column + min(BOTH, given.WIDTH), SIDE):
                    turn = frame.store(exits, turn, (grad_p, gates), pixels, (at, at))


@gluon.jit
def _gate(given, shared, turn, exit_turn, halves, NUMBER: gl.constexpr):
    HALVES: gl.constexpr = min(given.WIDTH // SIDE, 2)
    if given.grad is None:
        gates, turn = frame.take(shared.ring, turn, HALVES, False, NUMBER)
        results = ()
        for n in gl.static_range(HALVES):
            results += (halves[n] * sigmoid(frame.widened(gates[n]), True),)
        exit_turn = frame.leave(shared.exits, exit_turn, results, False)
    else:
        for n in gl.static_range(HALVES):
            both, turn = frame.take(shared.ring, turn, 2, False, NUMBER)
            gate = sigmoid(frame.widened(both[0]), True)
            grad_p = gate * frame.widened(both[1])
            grads = grad_p, grad_p * halves[n] * (1.0 - gate)
            exit_turn = frame.leave(shared.exits, exit_turn, grads, False)
    return turn, exit_turn


@gluon.jit
def _consume(form, given, shared, NUMBER: gl.constexpr):
    start, stop, step = frame.own_pixels(form)
    turn, exit_turn = 0, 0
    for _ in range(start, stop, step):
        pieces, turn, exit_turn = frame.left_factor(
            form, shared, turn, exit_turn, given.norm, given.u is not None, True, NUMBER
        )
        for nth in range(gl.cdiv(given.WIDTH, BOTH)):
            halves, turn = frame.multiply(form, shared, pieces, nth, turn)
            halves = frame.both_biased(halves, given.p[1], nth * BOTH, given.WIDTH)
            turn, exit_turn = _gate(given, shared, turn, exit_turn, halves, NUMBER)


@grouped
@gluon.jit(do_not_specialize=["form"])
def after_kernel(form, given):
    frame.run(_consume, _store, _produce, _prepare, form, given, ())
