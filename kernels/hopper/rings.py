"""Rings of slots in shared memory, which a producer fills and consumers empty in the same order.

A *turn* counts the fills. It names a slot, and the phase of that slot's two barriers.
"""

from typing import Any, NamedTuple

from opsreg._triton import gl, gluon, hopper


class Ring(NamedTuple):
    slots: Any
    full: Any
    empty: Any


@gluon.jit
def new_ring(
    dtype: gl.constexpr, SLOTS: gl.constexpr, ROWS: gl.constexpr, WIDTH: gl.constexpr,
    READERS: gl.constexpr,
):
    """Of 16-bit tiles, at least 64 wide. A slot is empty once READERS have released it."""
    LAYOUT: gl.constexpr = gl.NVMMASharedLayout(128, 16, 2)
    slots = gl.allocate_shared_memory(dtype, [SLOTS, ROWS, WIDTH], LAYOUT)
    full = gl.allocate_shared_memory(gl.int64, [SLOTS, 1], hopper.mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [SLOTS, 1], hopper.mbarrier.MBarrierLayout())
    for n in gl.static_range(SLOTS):
        hopper.mbarrier.init(full.index(n), count=1)
        hopper.mbarrier.init(empty.index(n), count=READERS)
    return Ring(slots, full, empty)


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
def release(ring, turn, wanted=True):
    hopper.mbarrier.arrive(at(ring.empty, turn), pred=wanted)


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
