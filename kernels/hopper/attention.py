"""The frame of an attention kernel: a producer, two consumers and a storer.

An item is 128 rows of one side. Each consumer *holds* 64 of them. Both *walk* the rows of the other
side, so one's activation overlaps the other's products. A consumer leaves its results in the slots
that it holds, from which they are stored.
"""

from typing import Any, NamedTuple

from opsreg._triton import gl, gluon, hopper
from opsreg.kernels.hopper import items, rings
from opsreg.kernels.hopper.products import ROWS

TILE = 128
CONSUMERS = gl.constexpr(2)
_ELEMENTS = gl.constexpr(112 * 1024)
"""That fit in shared memory."""


class Shared(NamedTuple):
    queue: Any
    held: Any
    """A ring whose slots the consumers take in turn."""
    results: Any
    """The same slots, which are full once the consumer has replaced what it held."""
    walked: Any
    """A ring for both consumers, with two slots to a step."""


@gluon.jit
def new_shared(
    dtype: gl.constexpr, INTEGERS: gl.constexpr, HELD: gl.constexpr, STEP: gl.constexpr,
    WIDTH: gl.constexpr,
):
    """For items of this many INTEGERS."""
    WALKED: gl.constexpr = min((_ELEMENTS // WIDTH - HELD * ROWS) // STEP, 8)
    held = rings.new_ring(dtype, HELD, ROWS, WIDTH, 1)
    results = rings.Ring(held.slots, rings.new_barriers(HELD, 1), held.empty)
    walked = rings.new_ring(dtype, WALKED, STEP, WIDTH, CONSUMERS)
    return Shared(items.new_queue(INTEGERS, CONSUMERS + 1), held, results, walked)


@gluon.jit
def leave(results, shared, turn):
    """A consumer's, in the slots that it holds from `turn` on."""
    for n in gl.static_range(len(results)):
        rings.at(shared.held.slots, turn + n).store(results[n].to(shared.held.slots.dtype))
    hopper.fence_async_shared()
    rings.mark_full(shared.results, turn)


@gluon.jit
def store(descriptors, corner, shared, turn, HELD: gl.constexpr):
    """What a consumer has left in its HELD slots. Gives the next turn."""
    rings.wait_until_full(shared.results, turn)
    for n in gl.static_range(len(descriptors)):
        slot = rings.at(shared.held.slots, turn + n)
        hopper.tma.async_copy_shared_to_global(descriptors[n], corner, slot)
    hopper.tma.store_wait(0)
    for n in gl.static_range(HELD):
        rings.release(shared.held, turn + n)
    return turn + HELD


@gluon.jit
def _consume(CONSUME: gl.constexpr, context, queue, HELD: gl.constexpr, NUMBER: gl.constexpr):
    turns = gl.to_tensor(NUMBER * HELD), gl.to_tensor(0)
    items.follow(queue, CONSUME, context, turns, NUMBER)


@gluon.jit
def run(
    PRODUCE: gl.constexpr, CONSUME: gl.constexpr, STORE: gl.constexpr, context,
    HELD: gl.constexpr, REGISTERS: gl.constexpr = 240,
):
    """Each gets the members of `context`, which ends with a `Shared`. CONSUME, which holds HELD
    slots, then gets its number, an item and its turns at the two rings. The others loop themselves.
    """
    SPARE: gl.constexpr = 504 - 2 * REGISTERS
    gl.warp_specialize(
        [
            (_consume, (CONSUME, context, context[-1].queue, HELD, gl.constexpr(0))),
            (_consume, (CONSUME, context, context[-1].queue, HELD, gl.constexpr(1))),
            (items.call, (PRODUCE, context)),
            (items.call, (STORE, context)),
        ],
        worker_num_warps=[4, 1, 1],
        worker_num_regs=[REGISTERS, SPARE, SPARE],
    )
