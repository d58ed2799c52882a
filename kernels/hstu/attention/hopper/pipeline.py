"""HSTU's items of work in `hopper.attention`'s frame. Each is one head of one tile of the schedule.

The backward takes a sequence's tiles of keys and of queries by turns, so that both find its rows in
the cache. The card is at its power limit here, and a byte saved is time saved.

It makes the scores twice. Making them once, and adding dq into float32 by TMA, is no faster on any
workload, takes half as much memory again, and gives other bits each time.
"""

from typing import Any, NamedTuple

from opsreg._triton import gl, gluon
from opsreg.kernels.arithmetic import silu_of_half
from opsreg.kernels.hopper import attention, items, jagged, rings
from opsreg.kernels.hopper.attention import CONSUMERS, TILE
from opsreg.kernels.hopper.products import ROWS
from opsreg.kernels.hstu.attention.hopper.keys import sum_over_queries
from opsreg.kernels.hstu.attention.hopper.queries import sum_over_keys
from opsreg.kernels.hstu.attention.mask import CLEAR, WHOLE, step_count, tile_of_step
from opsreg.kernels.hstu.attention.schedule import counter_in, read_tile
from opsreg.kernels.jagged.rows import Rows
from opsreg.launching import grouped

_TILE = gl.constexpr(TILE)


class Work(NamedTuple):
    schedule: Any
    items: Any
    window: Any
    full_tail: Any
    alpha: Any
    divisor: Any
    scale: Any
    scale_stride: Any
    BACKWARD: gl.constexpr
    HEADS: gl.constexpr
    WIDTH: gl.constexpr
    STEP: gl.constexpr
    """The rows of one step of the walk. In the backward they are as many as a consumer holds."""
    GROUP: gl.constexpr
    WINDOWED: gl.constexpr


@gluon.jit
def _is_of_keys(work, item):
    return item // work.HEADS % 2 == 0


@gluon.jit
def _read_item(work, item):
    """The first held row, its sequence's start and count of rows, and the mask."""
    first, start, count, _, sequence, walk = read_tile(
        work.schedule, item // work.HEADS, work.window, work.full_tail
    )
    if work.BACKWARD and _is_of_keys(work, item):
        count = sequence[0]
    return first, start, count, sequence, walk


@gluon.jit
def _describe(tensors, work, ring):
    HEIGHT: gl.constexpr = ring.slots.shape[1]
    return [jagged.describe(x, work.HEADS, work.WIDTH, HEIGHT, work.WIDTH) for x in tensors]


@gluon.jit
def _describe_outputs(outputs, work, ring, BEFORE_SILU: gl.constexpr):
    """Those with no buffer of their own lie in the first one's."""
    tensors = ()
    for n in gl.static_range(3 if work.BACKWARD else 1):
        owner = outputs[0] if outputs[n].start is None else outputs[n]
        start = (owner.before_silu if BEFORE_SILU else owner.start) + outputs[n].AT
        tensors += (Rows(start, outputs[n].ROW, work.WIDTH),)
    return _describe(tensors, work, ring)


@gluon.jit
def _load(descriptors, head, row, count, ring, turn):
    corner = jagged.corner(descriptors[0], head, row, count)
    for n in gl.static_range(len(descriptors)):
        turn = rings.fill(ring, turn, descriptors[n], corner)
    return turn


@gluon.jit
def _load_side(work, item, held, walked, before_silu, shared, turns, OF_KEYS: gl.constexpr):
    first, start, count, _, walk = _read_item(work, item)
    head, held_turn, turn = item % work.HEADS, turns[0], turns[1]
    for at in range(first, first + _TILE, ROWS):
        held_turn = _load(held, head, start + at, count - at, shared.held, held_turn)
    for PART in gl.static_range(WHOLE if OF_KEYS else CLEAR, WHOLE + 1 if OF_KEYS else WHOLE):
        for step in range(step_count(walk, PART)):
            at = tile_of_step(walk, step, PART, OF_KEYS)[0] * work.STEP
            turn = _load(walked, head, start + at, count - at, shared.walked, turn)
    if len(before_silu) > 0:
        for at in range(first, first + _TILE, ROWS):
            turn = _load(before_silu, head, start + at, count - at, shared.walked, turn)
    return held_turn, turn


@gluon.jit
def _find(work, descriptors, shared, number):
    first, _, count = _read_item(work, number)[:3]
    return first < count, (number,)


@gluon.jit
def _load_item(work, descriptors, shared, item, turns):
    queries, keys, z = descriptors
    if work.BACKWARD and _is_of_keys(work, item[0]):
        turns = _load_side(work, item[0], keys, queries, z[1:], shared, turns, True)
    else:
        turns = _load_side(work, item[0], queries, keys, z[:1], shared, turns, False)
    return turns


@gluon.jit
def _produce(work, query_rows, key_rows, outputs, shared):
    queries = _describe(query_rows, work, shared.held)
    keys, z = _describe(key_rows, work, shared.walked), ()
    if outputs[0].before_silu is not None:
        z = _describe_outputs(outputs, work, shared.walked, True)
    items.lead(
        shared.queue, counter_in(work.schedule), work.items, _find, _load_item,
        (work, (queries, keys, z), shared), (gl.to_tensor(0), gl.to_tensor(0)),
    )


@gluon.jit
def _through_silu(grads, ring, turn, NUMBER: gl.constexpr):
    """Times SiLU's slope at its inputs, which follow the walk, a consumer's at a time."""
    LAYOUT: gl.constexpr = grads[0].type.layout
    through = ()
    for owner in gl.static_range(CONSUMERS):
        for n in gl.static_range(len(grads)):
            if owner == NUMBER:
                z = rings.take(ring, turn, 0, LAYOUT).to(gl.float32)
                through += (grads[n] * silu_of_half(0.5 * z, True)[1],)
            else:
                rings.pass_over(ring, turn)
            turn += 1
    return through, turn


@gluon.jit
def _leave(results, outputs, shared, held_turn, turn, NUMBER: gl.constexpr):
    if outputs[0].before_silu is not None:
        results, turn = _through_silu(results, shared.walked, turn, NUMBER)
    attention.leave(results, shared, held_turn)
    return turn


@gluon.jit
def _consume(work, query_rows, key_rows, outputs, shared, NUMBER: gl.constexpr, item, turns):
    HELD: gl.constexpr = 2 if work.BACKWARD else 1
    ring, held_turn, turn = shared.walked, turns[0], turns[1]
    first, start, count, sequence, walk = _read_item(work, item[0])
    first, after_walk = first + NUMBER * ROWS, turn + 2 * step_count(walk, WHOLE)
    held = ()
    for n in gl.static_range(HELD):
        held += (rings.wait_until_full(shared.held, held_turn + n),)
    if work.BACKWARD and _is_of_keys(work, item[0]):
        of_keys = sum_over_queries(work, held, first, sequence, walk, ring, turn)
        turn = _leave(of_keys, outputs, shared, held_turn, after_walk, NUMBER)
    else:
        own = sum_over_keys(work, held, first, start, count, sequence, walk, ring, turn)
        turn = _leave((own,), outputs, shared, held_turn, after_walk, NUMBER)
    return held_turn + HELD * CONSUMERS, turn


@gluon.jit
def _store_item(work, described, shared, _, item, turn):
    HELD: gl.constexpr = 2 if work.BACKWARD else 1
    first, start, count = _read_item(work, item[0])[:3]
    for at in range(first, first + _TILE, ROWS):
        corner = jagged.corner(described[0], item[0] % work.HEADS, start + at, count - at)
        if work.BACKWARD and _is_of_keys(work, item[0]):
            turn = attention.store(described[1:], corner, shared, turn, HELD)
        else:
            turn = attention.store(described[:1], corner, shared, turn, HELD)
    return turn


@gluon.jit
def _store(work, query_rows, key_rows, outputs, shared):
    described = _describe_outputs(outputs, work, shared.held, False)
    items.follow(shared.queue, _store_item, (work, described, shared), gl.to_tensor(0))


@gluon.jit
def _run(work, query_rows, key_rows, outputs):
    dtype: gl.constexpr = key_rows[0].start.dtype.element_ty
    HELD: gl.constexpr = len(query_rows)
    shared = attention.new_shared(dtype, 1, 2 * CONSUMERS * HELD, work.STEP, work.WIDTH)
    attention.run(_produce, _consume, _store, (work, query_rows, key_rows, outputs, shared), HELD)


@grouped
@gluon.jit(do_not_specialize=["work"])
def hopper_forward_kernel(work, q, k, v, out):
    _run(work, (q,), (k, v), (out,))


@grouped
@gluon.jit(do_not_specialize=["work"])
def hopper_backward_kernel(work, q, k, v, grad, grad_q, grad_k, grad_v):
    _run(work, (q, grad), (k, v), (grad_q, grad_k, grad_v))
