"""A producer, two consumers and a storer, which take items of work until there are none left.

An *item* is one head of one tile of the schedule. Each consumer *holds* 64 of its rows. Both *walk*
the rows of the other side, so one's activation overlaps the other's products. A consumer leaves its
results in the slots that it holds, from which they are stored.

The backward takes a sequence's tiles of keys and of queries by turns, so that both find its rows in
the cache. The card is at its power limit here, and a byte saved is time saved. Taking the next item
a few steps early saves nothing.

It makes the scores twice. Making them once, and adding dq into float32 by TMA, is no faster on any
workload, takes half as much memory again, and gives other bits each time.
"""

from typing import Any, NamedTuple

from opsreg._triton import gl, gluon, hopper
from opsreg.kernels.arithmetic import silu_of_half
from opsreg.kernels.hopper import jagged, rings
from opsreg.kernels.hopper.products import ROWS
from opsreg.kernels.hstu.attention.arguments import Rows
from opsreg.kernels.hstu.attention.hopper.keys import sum_over_queries
from opsreg.kernels.hstu.attention.hopper.queries import sum_over_keys
from opsreg.kernels.hstu.attention.mask import CLEAR, WHOLE, step_count, tile_of_step
from opsreg.kernels.hstu.attention.schedule import counter_in, read_tile
from opsreg.launching import grouped

TILE = 128
_CONSUMERS, _TILE, _NO_MORE = gl.constexpr(2), gl.constexpr(TILE), gl.constexpr(-1)
_ELEMENTS = gl.constexpr(112 * 1024)
"""That fit in shared memory."""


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


class _Shared(NamedTuple):
    held: Any
    """A ring whose slots the consumers take in turn: one each, or in the backward two."""
    items: Any
    """Beside a consumer's first slot of `held`, whose rows those are."""
    results: Any
    """The same slots, which are full once the consumer has replaced what it held."""
    walked: Any
    """A ring for both consumers, with two slots to a step."""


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
    described = ()
    for n in gl.static_range(len(tensors)):
        described += (jagged.describe(tensors[n], work.HEADS, ring),)
    return described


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
def _load_item(work, item, held, walked, before_silu, shared, turns, OF_KEYS: gl.constexpr):
    first, start, count, _, walk = _read_item(work, item)
    head, held_turn, turn = item % work.HEADS, turns[0], turns[1]
    if first < count:
        for at in range(first, first + _TILE, ROWS):
            rings.wait_until_empty(shared.held, held_turn)
            rings.write_note(shared.items, held_turn, item)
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
def _produce(work, query_rows, key_rows, outputs, shared):
    queries = _describe(query_rows, work, shared.held)
    keys, z = _describe(key_rows, work, shared.walked), ()
    if outputs[0].before_silu is not None:
        z = _describe_outputs(outputs, work, shared.walked, True)
    item, turns = gl.program_id(0), (gl.to_tensor(0), gl.to_tensor(0))
    while item < work.items:
        if work.BACKWARD and _is_of_keys(work, item):
            turns = _load_item(work, item, keys, queries, z[1:], shared, turns, True)
        else:
            turns = _load_item(work, item, queries, keys, z[:1], shared, turns, False)
        taken = gl.atomic_add(counter_in(work.schedule), 1, sem="relaxed")
        item = gl.num_programs(0) + taken.to(gl.int32)
    for n in gl.static_range(_CONSUMERS):
        last = turns[0] + n * len(queries)
        rings.wait_until_empty(shared.held, last)
        rings.write_note(shared.items, last, _NO_MORE)
        rings.mark_full(shared.held, last)


@gluon.jit
def _through_silu(grads, ring, turn, NUMBER: gl.constexpr):
    """Times SiLU's slope at its inputs, which follow the walk, a consumer's at a time."""
    LAYOUT: gl.constexpr = grads[0].type.layout
    through = ()
    for owner in gl.static_range(_CONSUMERS):
        for n in gl.static_range(len(grads)):
            if owner == NUMBER:
                z = rings.take(ring, turn, 0, LAYOUT).to(gl.float32)
                through += (grads[n] * silu_of_half(0.5 * z, True)[1],)
            else:
                rings.pass_over(ring, turn)
            turn += 1
    return through, turn


@gluon.jit
def _leave(results, held, outputs, ring, turn, NUMBER: gl.constexpr):
    if outputs[0].before_silu is not None:
        results, turn = _through_silu(results, ring, turn, NUMBER)
    for n in gl.static_range(len(results)):
        held[n].store(results[n].to(held[n].dtype))
    hopper.fence_async_shared()
    return turn


@gluon.jit
def _next_item(shared, turn):
    rings.wait_until_full(shared.held, turn)
    return rings.read_note(shared.items, turn)


@gluon.jit
def _consume(work, outputs, shared, NUMBER: gl.constexpr):
    HELD: gl.constexpr = 2 if work.BACKWARD else 1
    ring, held_turn, turn = shared.walked, gl.to_tensor(NUMBER * HELD), 0
    item = _next_item(shared, held_turn)
    while item >= 0:
        first, start, count, sequence, walk = _read_item(work, item)
        first, after_walk = first + NUMBER * ROWS, turn + 2 * step_count(walk, WHOLE)
        held = ()
        for n in gl.static_range(HELD):
            held += (rings.wait_until_full(shared.held, held_turn + n),)
        if work.BACKWARD and _is_of_keys(work, item):
            of_keys = sum_over_queries(work, held, first, sequence, walk, ring, turn)
            turn = _leave(of_keys, held, outputs, ring, after_walk, NUMBER)
        else:
            own = sum_over_keys(work, held, first, start, count, sequence, walk, ring, turn)
            turn = _leave((own,), held, outputs, ring, after_walk, NUMBER)
        rings.mark_full(shared.results, held_turn)
        held_turn += HELD * _CONSUMERS
        item = _next_item(shared, held_turn)


@gluon.jit
def _store(work, outputs, shared):
    HELD: gl.constexpr = 2 if work.BACKWARD else 1
    described, turn = _describe_outputs(outputs, work, shared.held, False), gl.to_tensor(0)
    item = _next_item(shared, turn)
    while item >= 0:
        first, start, count = _read_item(work, item)[:3]
        for at in range(first, first + _TILE, ROWS):
            slot = rings.wait_until_full(shared.results, turn)
            corner = jagged.corner(described[0], item % work.HEADS, start + at, count - at)
            if work.BACKWARD and _is_of_keys(work, item):
                second = rings.at(shared.held.slots, turn + 1)
                hopper.tma.async_copy_shared_to_global(described[1], corner, slot)
                hopper.tma.async_copy_shared_to_global(described[2], corner, second)
            else:
                hopper.tma.async_copy_shared_to_global(described[0], corner, slot)
            hopper.tma.store_wait(0)
            for n in gl.static_range(HELD):
                rings.release(shared.held, turn + n)
            turn += HELD
        item = _next_item(shared, turn)


@gluon.jit
def _run(work, query_rows, key_rows, outputs):
    dtype: gl.constexpr = key_rows[0].start.dtype.element_ty
    HELD: gl.constexpr = 2 * _CONSUMERS * len(query_rows)
    WALKED: gl.constexpr = min((_ELEMENTS // work.WIDTH - HELD * ROWS) // work.STEP, 8)
    held = rings.new_ring(dtype, HELD, ROWS, work.WIDTH, 1)
    results = rings.Ring(held.slots, rings.new_barriers(HELD, 1), held.empty)
    walked = rings.new_ring(dtype, WALKED, work.STEP, work.WIDTH, _CONSUMERS)
    shared = _Shared(held, rings.new_notes(held), results, walked)
    gl.warp_specialize(
        [
            (_consume, (work, outputs, shared, gl.constexpr(0))),
            (_consume, (work, outputs, shared, gl.constexpr(1))),
            (_produce, (work, query_rows, key_rows, outputs, shared)),
            (_store, (work, outputs, shared)),
        ],
        worker_num_warps=[4, 1, 1],
        worker_num_regs=[240, 24, 24],
    )


@grouped
@gluon.jit(do_not_specialize=["work"])
def hopper_forward_kernel(work, q, k, v, out):
    _run(work, (q,), (k, v), (out,))


@grouped
@gluon.jit(do_not_specialize=["work"])
def hopper_backward_kernel(work, q, k, v, grad, grad_q, grad_k, grad_v):
    _run(work, (q, grad), (k, v), (grad_q, grad_k, grad_v))
