"""The stage after the product: σ(g) · p(u), where u = norm(t) and the stage before has made g.

Given the gradient of that, it writes those of p and g instead. What it makes of g replaces g.
"""

from typing import Any, NamedTuple

from opsreg._triton import gl, gluon
from opsreg.kernels.arithmetic import sigmoid
from opsreg.kernels.hopper import products
from opsreg.kernels.pair.multiplication.hopper import frame
from opsreg.kernels.pair.multiplication.hopper.frame import COLUMNS, SIDE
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
def _load_weights(form, given, ring):
    p, turn = frame.describe_weights(given.p[0], given.WIDTH, form), 0
    for _ in range(frame.passes_of_weights(form)):
        for column in range(0, given.WIDTH, COLUMNS):
            turn = frame.load_weights(form, ring, turn, p, column, p, column + SIDE)


@gluon.jit
def _load_tiles(form, given, ring, NUMBER: gl.constexpr):
    source = frame.describe_planes(given.source, form, form.DEPTH * SIDE)
    gates = frame.describe_rows(given.gates, form, given.WIDTH, given.grad is not None)
    if given.grad is not None:
        grad = frame.describe_rows(given.grad, form, given.WIDTH, False)
    start, stop, step = frame.tiles_of(form, NUMBER)
    turn = 0
    for first in range(start, stop, step):
        pixels = frame.pixels_at(form, first)
        for channel in range(0, form.DEPTH * SIDE, SIDE):
            turn = frame.load(ring, turn, source, pixels, channel)
        for column in range(0, given.WIDTH, SIDE):
            turn = frame.load(ring, turn, gates, pixels, column)
            if given.grad is not None:
                turn = frame.load(ring, turn, grad, pixels, column)


@gluon.jit
def _gate(form, given, own, turn, outputs, pixels, column, p, SECOND: gl.constexpr):
    gate = sigmoid(frame.take(own, turn, False, products.sums_layout(SIDE)).to(gl.float32), True)
    p = frame.biased(p, given.p[1], column, given.WIDTH)
    if given.grad is None:
        frame.leave(form, own, outputs[0], pixels, column, gate * p, SECOND)
    else:
        grad_p = gate * frame.take(own, turn + 1, False, products.sums_layout(SIDE)).to(gl.float32)
        frame.leave(form, own, outputs[1], pixels, column, grad_p)
        frame.leave(form, own, outputs[0], pixels, column, grad_p * p * (1.0 - gate), True)
    return turn + len(outputs)


@gluon.jit
def _consume(form, given, own, NUMBER: gl.constexpr):
    u = () if given.u is None else (frame.describe_planes(given.u, form, form.DEPTH * SIDE),)
    outputs = (frame.describe_rows(given.gates, form, given.WIDTH, given.grad is not None),)
    if given.grad is not None:
        outputs += (frame.describe_rows(given.grad_p, form, given.WIDTH, True),)
    start, stop, step = frame.tiles_of(form, NUMBER)
    turn, weights = 0, 0
    for first in range(start, stop, step):
        pixels, real = frame.pixels_at(form, first), frame.places(form, first)[1]
        pieces = frame.operand(form, own, turn, given.norm, u, pixels, real, True)
        turn += form.DEPTH
        for column in range(0, given.WIDTH, COLUMNS):
            left, right = frame.multiply(form, own, pieces, weights, NUMBER)
            turn = _gate(form, given, own, turn, outputs, pixels, column, left, False)
            if given.WIDTH % COLUMNS == 0 or column + SIDE < given.WIDTH:
                turn = _gate(form, given, own, turn, outputs, pixels, column + SIDE, right, True)
            weights += form.DEPTH


@grouped
@gluon.jit(do_not_specialize=["form"])
def after_kernel(form, given):
    frame.run(_consume, _load_tiles, _load_weights, form, given)
