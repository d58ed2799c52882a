"""Rings of slots in shared memory, which a producer fills and consumers empty in the same order.

A *turn* counts the fills. It names a slot, and the phase of that slot's two barriers.
"""

from typing import Any, NamedTuple

from opsreg._triton import gl, gluon, hopper
from opsreg.kernels.hopper import products
from opsreg.kernels.hopper.products import ROWS


class Ring(NamedTuple):
    slots: Any
    full: Any
    empty: Any


@gluon.jit
def new_slots(dtype: gl.constexpr, SLOTS: gl.constexpr, HEIGHT: gl.constexpr, WIDTH: gl.constexpr):
    """For rows of at least 128 bytes."""
    LAYOUT: gl.constexpr = gl.NVMMASharedLayout(128, dtype.primitive_bitwidth, 2)
    return gl.allocate_shared_memory(dtype, [SLOTS, HEIGHT, WIDTH], LAYOUT)


@gluon.jit
def new_barriers(SLOTS: gl.constexpr, ARRIVALS: gl.constexpr):
    barriers = gl.allocate_shared_memory(gl.int64, [SLOTS, 1], hopper.mbarrier.MBarrierLayout())
    for n in gl.static_range(SLOTS):
        hopper.mbarrier.init(barriers.index(n), count=ARRIVALS)
    return barriers


@gluon.jit
def ring_of(slots, READERS: gl.constexpr):
    """Further arrays of as many slots may share its barriers."""
    SLOTS: gl.constexpr = slots.shape[0]
    return Ring(slots, new_barriers(SLOTS, 1), new_barriers(SLOTS, READERS))


@gluon.jit
def new_ring(
    dtype: gl.constexpr, SLOTS: gl.constexpr, HEIGHT: gl.constexpr, WIDTH: gl.constexpr,
    READERS: gl.constexpr,
):
    """A slot is empty once READERS have released it."""
    return ring_of(new_slots(dtype, SLOTS, HEIGHT, WIDTH), READERS)


@gluon.jit
def at(array, turn):
    return array.index(turn % array.shape[0])


@gluon.jit
def wait_until_empty(ring, turn):
    hopper.mbarrier.wait(at(ring.empty, turn), (turn // ring.slots.shape[0] & 1) ^ 1)


@gluon.jit
def wait_until_full(ring, turn):
    """Gives the slot."""
    hopper.mbarrier.wait(at(ring.full, turn), turn // ring.slots.shape[0] & 1)
    return at(ring.slots, turn)


@gluon.jit
def mark_full(ring, turn):
    hopper.mbarrier.arrive(at(ring.full, turn))


@gluon.jit
def release(ring, turn, is_held=True):
    hopper.mbarrier.arrive(at(ring.empty, turn), pred=is_held)


@gluon.jit
def pass_over(ring, turn):
    wait_until_full(ring, turn)
    release(ring, turn)


@gluon.jit
def take(ring, turn, FIRST: gl.constexpr, LAYOUT: gl.constexpr):
    """A warpgroup's rows of a slot, from FIRST on, after which the slot is released."""
    rows = wait_until_full(ring, turn).slice(FIRST, ROWS).load(LAYOUT)
    hopper.fence_async_shared()  # Else the slot's next fill can overtake the load.
    release(ring, turn)
    return rows


@gluon.jit
def begin_fill(ring, turn, BYTES: gl.constexpr):
    """Waits until the slot is empty. Gives the barrier to which that many bytes are then owed."""
    wait_until_empty(ring, turn)
    full = at(ring.full, turn)
    hopper.mbarrier.expect(full, BYTES)
    return full


@gluon.jit
def fill(ring, turn, descriptor, corner):
    """Starts to load a tile, once its slot is empty. Gives the next turn."""
    full = begin_fill(ring, turn, descriptor.block_type.nbytes)
    hopper.tma.async_copy_global_to_shared(descriptor, corner, full, at(ring.slots, turn))
    return turn + 1


@gluon.jit
def as_boxes(slots, HEIGHT: gl.constexpr):
    """The same memory in runs of rows, each 64 columns of 16 bits, which TMA can move one by one.

    A slot has the first 64 columns of all its rows, and then the next.
    """
    COUNT: gl.constexpr = slots.shape[0] * (slots.shape[1] // HEIGHT) * (slots.shape[2] // 64)
    return slots._reinterpret(slots.dtype, [COUNT, HEIGHT, 64], slots.layout)


@gluon.jit
def store(descriptor, corner, slot, tile):
    """By way of `slot`, which is in use until `tma.store_wait`."""
    slot.store(tile.to(slot.dtype))
    hopper.fence_async_shared()
    hopper.tma.async_copy_shared_to_global(descriptor, corner, slot)


@gluon.jit
def multiply(pieces, ring, turn, TRANSPOSED: gl.constexpr = False, RUN: gl.constexpr = 1):
    """Pieces in registers, by a slot each. Each RUN of slots is released while the next runs."""
    SLOTS: gl.constexpr = len(pieces)
    acc = None
    for first in gl.static_range(0, SLOTS, RUN):
        slots = ()
        for n in gl.static_range(first, min(first + RUN, SLOTS)):
            slots += (wait_until_full(ring, turn + n),)
        for n in gl.static_range(len(slots)):
            slot = slots[n].permute((1, 0)) if TRANSPOSED else slots[n]
            acc = products.start(pieces[first + n], slot, acc)
        if first > 0:
            acc = hopper.warpgroup_mma_wait(len(slots), (acc,))
            for n in gl.static_range(first - RUN, first):
                release(ring, turn + n)
    acc = hopper.warpgroup_mma_wait(0, (acc,) + pieces)[0]
    for n in gl.static_range((SLOTS - 1) // RUN * RUN, SLOTS):
        release(ring, turn + n)
    return acc
