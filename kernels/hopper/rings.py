"""Rings of slots in shared memory, which a producer fills and consumers empty in the same order.

A *turn* counts the fills. It names a slot, and the phase of that slot's two barriers.
"""

from typing import Any, NamedTuple

from opsreg._triton import gl, gluon, hopper
from opsreg.kernels.hopper.products import ROWS


class Ring(NamedTuple):
    slots: Any
    full: Any
    empty: Any


@gluon.jit
def new_slots(dtype: gl.constexpr, SLOTS: gl.constexpr, HEIGHT: gl.constexpr, WIDTH: gl.constexpr):
    """For 16-bit tiles, at least 64 wide."""
    LAYOUT: gl.constexpr = gl.NVMMASharedLayout(128, 16, 2)
    return gl.allocate_shared_memory(dtype, [SLOTS, HEIGHT, WIDTH], LAYOUT)


@gluon.jit
def new_barriers(SLOTS: gl.constexpr, ARRIVALS: gl.constexpr):
    barriers = gl.allocate_shared_memory(gl.int64, [SLOTS, 1], hopper.mbarrier.MBarrierLayout())
    for n in gl.static_range(SLOTS):
        hopper.mbarrier.init(barriers.index(n), count=ARRIVALS)
    return barriers


@gluon.jit
def new_ring(
    dtype: gl.constexpr, SLOTS: gl.constexpr, HEIGHT: gl.constexpr, WIDTH: gl.constexpr,
    READERS: gl.constexpr,
):
    """A slot is empty once READERS have released it."""
    slots = new_slots(dtype, SLOTS, HEIGHT, WIDTH)
    return Ring(slots, new_barriers(SLOTS, 1), new_barriers(SLOTS, READERS))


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
def release(ring, turn):
    hopper.mbarrier.arrive(at(ring.empty, turn))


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
def new_notes(ring):
    """An integer beside each slot, which is written before the slot is filled."""
    LAYOUT: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    return gl.allocate_shared_memory(gl.int32, [ring.slots.shape[0], 1], LAYOUT)


@gluon.jit
def write_note(notes, turn, note):
    LAYOUT: gl.constexpr = gl.BlockedLayout([1], [32], [gl.num_warps()], [0])
    at(notes, turn).store(gl.full([1], note, gl.int32, LAYOUT))


@gluon.jit
def read_note(notes, turn):
    LAYOUT: gl.constexpr = gl.BlockedLayout([1], [32], [gl.num_warps()], [0])
    return gl.max(at(notes, turn).load(LAYOUT), 0)


@gluon.jit
def fill(ring, turn, descriptor, corner):
    """Starts to load a tile, once its slot is empty. Gives the next turn."""
    wait_until_empty(ring, turn)
    full, slot = at(ring.full, turn), at(ring.slots, turn)
    hopper.mbarrier.expect(full, descriptor.block_type.nbytes)
    hopper.tma.async_copy_global_to_shared(descriptor, corner, full, slot)
    return turn + 1


@gluon.jit
def store(descriptor, corner, slot, tile):
    """By way of `slot`, which is in use until `tma.store_wait`."""
    slot.store(tile.to(slot.dtype))
    hopper.fence_async_shared()
    hopper.tma.async_copy_shared_to_global(descriptor, corner, slot)
