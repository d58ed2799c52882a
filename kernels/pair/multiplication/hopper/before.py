"""The stage before the product: planes of mask · σ(g(y)) · p(y), and rows of the output's g(y).

It may make either alone. Given the gradient of the planes, it writes those of p and g instead.
"""

from typing import Any, NamedTuple

from opsreg._triton import gl, gluon
from opsreg.kernels.arithmetic import sigmoid
from opsreg.kernels.hopper import products
from opsreg.kernels.pair.multiplication.hopper import frame
from opsreg.kernels.pair.multiplication.hopper.frame import COLUMNS, SIDE
from opsreg.kernels.pair.multiplication.stages import masked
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
    CHANNELS: gl.constexpr
    HIDES: gl.constexpr
    PADDED_GATES: gl.constexpr


@gluon.jit
def _load_weights(form, given, ring):
    WIDTH: gl.constexpr = form.DEPTH * SIDE
    if given.planes is not None:
        p = frame.describe_weights(given.p[0], given.CHANNELS, form)
        g = frame.describe_weights(given.g[0], given.CHANNELS, form)
    if given.gates is not None:
        g_out = frame.describe_weights(given.g_out[0], WIDTH, form)
    turn = 0
    for _ in range(frame.passes_of_weights(form)):
        if given.planes is not None:
            for channel in range(0, given.CHANNELS, SIDE):
                turn = frame.load_weights(form, ring, turn, p, channel, g, channel)
        if given.gates is not None:
            for column in range(0, WIDTH, COLUMNS):
                turn = frame.load_weights(form, ring, turn, g_out, column, g_out, column + SIDE)


@gluon.jit
def _load_tiles(form, given, ring, NUMBER: gl.constexpr):
    source = frame.describe_rows(given.source, form, form.DEPTH * SIDE, not form.NORMALIZES)
    if given.grad is not None:
        grad = frame.describe_planes(given.grad, form, given.CHANNELS)
    start, stop, step = frame.tiles_of(form, NUMBER)
    turn = 0
    for first in range(start, stop, step):
        pixels = frame.pixels_at(form, first)
        for column in range(0, form.DEPTH * SIDE, SIDE):
            turn = frame.load(ring, turn, source, pixels, column)
        if given.grad is not None:
            for channel in range(0, given.CHANNELS, SIDE):
                turn = frame.load(ring, turn, grad, pixels, channel)


@gluon.jit
def _gate(form, given, own, turn, planes, pixels, kept, channel, p, g):
    p = frame.biased(p, given.p[1], channel, given.CHANNELS)
    gate = sigmoid(frame.biased(g, given.g[1], channel, given.CHANNELS), True)
    if given.grad is None:
        frame.leave(form, own, planes, pixels, channel, masked(gate * p, kept, given.HIDES))
    else:
        grad_p = gate * frame.take(own, turn, True, products.sums_layout(SIDE)).to(gl.float32)
        frame.leave(form, own, planes, pixels, channel, masked(grad_p, kept, given.HIDES))
        grad_g = masked(grad_p * p * (1.0 - gate), kept, given.HIDES)
        frame.leave(form, own, planes, pixels, given.CHANNELS + channel, grad_g, True)
        turn += 1
    return turn


@gluon.jit
def _consume(form, given, own, NUMBER: gl.constexpr):
    WIDTH: gl.constexpr = form.DEPTH * SIDE
    PLANES: gl.constexpr = given.CHANNELS * (1 if given.grad is None else 2)
    y = () if given.y is None else (frame.describe_rows(given.y, form, WIDTH, True),)
    if given.planes is not None:
        planes = frame.describe_planes(given.planes, form, PLANES)
    if given.gates is not None:
        gates = frame.describe_rows(given.gates, form, WIDTH, given.PADDED_GATES)
    start, stop, step = frame.tiles_of(form, NUMBER)
    turn, weights = 0, 0
    for first in range(start, stop, step):
        pixels = frame.pixels_at(form, first)
        place, real = frame.places(form, first)
        kept = real if given.mask is None else gl.load(given.mask + place, real, other=0)
        pieces = frame.operand(form, own, turn, given.norm, y, pixels, real, False)
        turn += form.DEPTH
        if given.planes is not None:
            for channel in range(0, given.CHANNELS, SIDE):
                p, g = frame.multiply(form, own, pieces, weights, NUMBER)
                turn = _gate(form, given, own, turn, planes, pixels, kept, channel, p, g)
                weights += form.DEPTH
        if given.gates is not None:
            for column in range(0, WIDTH, COLUMNS):
                halves = frame.multiply(form, own, pieces, weights, NUMBER)
                for n in gl.static_range(2):
                    half = frame.biased(halves[n], given.g_out[1], column + n * SIDE, WIDTH)
                    frame.leave(form, own, gates, pixels, column + n * SIDE, half, n == 1)
                weights += form.DEPTH


@grouped
@gluon.jit(do_not_specialize=["form"])
def before_kernel(form, given):
    frame.run(_consume, _load_tiles, _load_weights, form, given)
