"""The scheduler of persistent programs, which take *items* of work until there are none left.

A program's producer takes the next item from a counter, and passes a few integers about it down a
queue. The other warps follow that queue. Taking an item a few steps early saves nothing.

A `context` holds only tuples. Beside a bare tensor, Triton 3.6 would forget their constants.
"""

from typing import Any, NamedTuple

from opsreg._triton import gl, gluon
from opsreg.kernels.hopper import rings

_DEPTH, _NO_MORE = gl.constexpr(2), gl.constexpr(-1)


class Queue(NamedTuple):
    ring: Any
    notes: Any
    """An array of shared memory for each integer. The ring's slots are the first."""


@gluon.jit
def new_queue(INTEGERS: gl.constexpr, FOLLOWERS: gl.constexpr):
    LAYOUT: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    notes = ()
    for _ in gl.static_range(INTEGERS):
        notes += (gl.allocate_shared_memory(gl.int32, [_DEPTH, 1], LAYOUT),)
    return Queue(rings.ring_of(notes[0], FOLLOWERS), notes)  # type: ignore[misc]


@gluon.jit
def _send(queue, turn, item):
    LAYOUT: gl.constexpr = gl.BlockedLayout([1], [32], [gl.num_warps()], [0])
    rings.wait_until_empty(queue.ring, turn)
    for n in gl.static_range(len(item)):
        rings.at(queue.notes[n], turn).store(gl.full([1], item[n], gl.int32, LAYOUT))
    rings.mark_full(queue.ring, turn)


@gluon.jit
def _receive(queue, turn):
    LAYOUT: gl.constexpr = gl.BlockedLayout([1], [32], [gl.num_warps()], [0])
    rings.wait_until_full(queue.ring, turn)
    item = ()
    for n in gl.static_range(len(queue.notes)):
        item += (gl.max(rings.at(queue.notes[n], turn).load(LAYOUT), 0),)
    rings.release(queue.ring, turn)
    return item


@gluon.jit
def lead(queue, counter, count, READ: gl.constexpr, LOAD: gl.constexpr, context, turns):
    """The producer's loop, over numbers below `count`. `counter` points to a zero. Without one,
    programs take the numbers by turns.

    `READ(*context, number)` gives whether there is work, and the item: integers, of which the first
    is not negative. `LOAD(*context, item, turns)` gives the next `turns`.
    """
    number, turn = gl.program_id(0), 0
    while number < count:
        has_work, item = READ(*context, number)
        if has_work:
            _send(queue, turn, item)
            turn, turns = turn + 1, LOAD(*context, item, turns)
        if counter is not None:
            number = gl.atomic_add(counter, 1, sem="relaxed").to(gl.int32)
        number += gl.num_programs(0)
    _send(queue, turn, (_NO_MORE,))


@gluon.jit
def follow(queue, DO: gl.constexpr, context, turns, NUMBER: gl.constexpr = 0):
    """Another warp's loop. `DO(*context, NUMBER, item, turns)` gives the next `turns`."""
    item, turn = _receive(queue, 0), 1
    while item[0] != _NO_MORE:
        turns = DO(*context, NUMBER, item, turns)
        item, turn = _receive(queue, turn), turn + 1


@gluon.jit
def call(ROLE: gl.constexpr, context):
    """For `warp_specialize`, which takes no role that is itself an argument."""
    ROLE(*context)
