"""The forward on Hopper: a persistent kernel with a producer and two consumers of 64 queries each.

One consumer's activation overlaps the other's products. Overlapping them within a consumer too
gains under 2% at width 128, and spills.

The queries stay in registers. From shared memory Triton 3.6's ptxas makes their descriptor ahead of
the loop over clear tiles only, and so the masked tiles read garbage where that loop is skipped.
"""

from typing import Any, NamedTuple

from opsreg._triton import gl, gluon, hopper
from opsreg.kernels.arithmetic import silu_of_half
from opsreg.kernels.hopper import jagged, rings
from opsreg.kernels.hstu.attention.mask import CLEAR, MASKED, step_count, tile_of_step, visible_keys
from opsreg.kernels.hstu.attention.schedule import counter_in, read_tile
from opsreg.launching import grouped

BLOCK_M, BLOCK_N = 128, 128

_CONSUMERS, _ROWS, _KEYS = gl.constexpr(2), gl.constexpr(BLOCK_M // 2), gl.constexpr(BLOCK_N)
_NO_MORE = gl.constexpr(-1)


class Work(NamedTuple):
    schedule: Any
    count: Any
    """Of items. An item is one head of one tile of the schedule."""
    window: Any
    full_tail: Any
    HEADS: gl.constexpr
    GROUP: gl.constexpr
    WINDOWED: gl.constexpr


class Factors(NamedTuple):
    alpha: Any
    divisor: Any
    scale: Any
    scale_stride: Any


class Shared(NamedTuple):
    """What lies in shared memory."""

    queries: Any
    """A ring whose slots the consumers take in turn. Each stores its result by way of its slot."""
    items: Any
    """Beside each slot of `queries`, whose they are."""
    keys: Any
    """A ring for both consumers, of a tile's keys and then its values."""


@gluon.jit
def _read_item(work, item):
    return read_tile(work.schedule, item // work.HEADS, work.window, work.full_tail)


@gluon.jit
def _produce(work, q_rows, k_rows, v_rows, shared):
    q = jagged.describe(q_rows, work.HEADS, shared.queries)
    k = jagged.describe(k_rows, work.HEADS, shared.keys)
    v = jagged.describe(v_rows, work.HEADS, shared.keys)
    item, q_turn, turn = gl.program_id(0), 0, 0
    while item < work.count:
        first, q_start, queries, k_start, sequence, walk = _read_item(work, item)
        if first < queries:
            head = item % work.HEADS
            for _ in gl.static_range(_CONSUMERS):
                rings.wait_until_empty(shared.queries, q_turn)
                rings.write_note(shared.items, q_turn, item)
                jagged.load_tile(q, head, q_start + first, queries - first, shared.queries, q_turn)
                first, q_turn = first + _ROWS, q_turn + 1
            for PART in gl.static_range(CLEAR, MASKED + 1):
                for step in range(step_count(walk, PART)):
                    start = tile_of_step(walk, step, PART, False)[0] * _KEYS
                    row, left = k_start + start, sequence[0] - start
                    rings.wait_until_empty(shared.keys, turn)
                    jagged.load_tile(k, head, row, left, shared.keys, turn)
                    rings.wait_until_empty(shared.keys, turn + 1)
                    jagged.load_tile(v, head, row, left, shared.keys, turn + 1)
                    turn += 2
        taken = gl.atomic_add(counter_in(work.schedule), 1, sem="relaxed")
        item = gl.num_programs(0) + taken.to(gl.int32)
    for n in gl.static_range(_CONSUMERS):
        rings.wait_until_empty(shared.queries, q_turn + n)
        rings.write_note(shared.items, q_turn + n, _NO_MORE)
        hopper.mbarrier.arrive(rings.at(shared.queries.full, q_turn + n))


@gluon.constexpr_function
def _sums(columns):
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])


@gluon.jit
def _product(a, b, acc, ADDING: gl.constexpr):
    """`acc + a @ b`, or just `a @ b`, where `a` is in registers."""
    a = gl.convert_layout(a, gl.DotOperandLayout(0, acc.type.layout, 2), assert_trivial=True)
    running = hopper.warpgroup_mma(a, b, acc, use_acc=ADDING, is_async=True)
    return hopper.warpgroup_mma_wait(0, (running, a))[0]


@gluon.jit
def _masked(h, visible, start, work):
    """With 0, whose SiLU is 0, for the hidden keys. `visible` is as `visible_keys` gives it."""
    j = gl.arange(0, h.shape[1], gl.SliceLayout(0, h.type.layout))[None, :]
    bounds = ()
    for n in gl.static_range(4):
        bound = gl.convert_layout(visible[n] - start, gl.SliceLayout(1, h.type.layout), True)
        bounds += (bound[:, None],)
    low, high, own, i = bounds
    in_past = (j >= low) & (j < high) if work.WINDOWED else j < high
    in_group = (j >= own) & (j <= i) if work.GROUP > 1 else j == i
    return gl.where(in_past | in_group, h, 0.0)


@gluon.jit
def _add_keys(acc, q, half_alpha, keys, turn, visible, start, work, COUNT: gl.constexpr):
    """The first COUNT of a tile."""
    k = rings.wait_until_full(keys, turn).slice(0, COUNT)
    unset = gl.full([_ROWS, COUNT], 0, gl.float32, _sums(COUNT))
    h = _product(q, k.permute((1, 0)), unset, False)
    rings.release(keys, turn)
    h *= half_alpha
    if visible is not None:
        h = _masked(h, visible, start, work)
    weight = silu_of_half(h, True)[0].to(k.dtype)
    acc = _product(weight, rings.wait_until_full(keys, turn + 1).slice(0, COUNT), acc, True)
    rings.release(keys, turn + 1)
    return acc


@gluon.jit
def _attend(q, half_alpha, first, queries, sequence, walk, keys, turn, work):
    """The unscaled sums of the queries from `first` on, and their indices."""
    acc = gl.full(q.shape, 0, gl.float32, _sums(q.shape[1]))
    index = first + gl.arange(0, _ROWS, gl.SliceLayout(1, acc.type.layout))
    clear = gl.where(first < queries, step_count(walk, CLEAR), 0)
    for _ in range(clear):
        acc = _add_keys(acc, q, half_alpha, keys, turn, None, 0, work, _KEYS)
        turn += 2

    # The walk is that of both consumers' queries. This one passes over what its own cannot see.
    visible = visible_keys(index, sequence, work.GROUP)
    end = gl.maximum(visible_keys(first, sequence, work.GROUP)[1], first + _ROWS)
    end = gl.where(first < queries, gl.minimum(end, queries), 0)
    for step in range(clear - step_count(walk, CLEAR), step_count(walk, MASKED)):
        start = gl.maximum(tile_of_step(walk, step, MASKED, False)[0], 0) * _KEYS
        if start >= end:
            for n in gl.static_range(2):
                rings.wait_until_full(keys, turn + n)
                rings.release(keys, turn + n)
        elif start + _KEYS // 2 >= end:
            acc = _add_keys(acc, q, half_alpha, keys, turn, visible, start, work, _KEYS // 2)
        else:
            acc = _add_keys(acc, q, half_alpha, keys, turn, visible, start, work, _KEYS)
        turn += 2
    return acc, index


@gluon.jit
def _consume(work, factors, out_rows, shared, NUMBER: gl.constexpr):
    out = jagged.describe(out_rows, work.HEADS, shared.queries)
    half_alpha = 0.5 * gl.cast(factors.alpha, gl.float32)
    q_turn, turn = gl.to_tensor(NUMBER), 0
    rings.wait_until_full(shared.queries, q_turn)
    item = rings.read_note(shared.items, q_turn)
    while item >= 0:
        first, q_start, queries, _, sequence, walk = _read_item(work, item)
        first += NUMBER * _ROWS
        slot = rings.at(shared.queries.slots, q_turn)
        q = slot.load(gl.DotOperandLayout(0, _sums(_KEYS), 2))
        hopper.tma.store_wait(0)  # Of the last result, which left from this consumer's other slot.
        rings.release(shared.queries, q_turn + _CONSUMERS, q_turn >= _CONSUMERS)

        acc, index = _attend(q, half_alpha, first, queries, sequence, walk, shared.keys, turn, work)
        turn += 2 * (step_count(walk, CLEAR) + step_count(walk, MASKED))
        factor = 1.0 / gl.cast(factors.divisor, gl.float32)
        if factors.scale is not None:
            at = factors.scale + (q_start + index) * factors.scale_stride
            acc *= (factor * gl.load(at, index < sequence[0], other=0.0).to(gl.float32))[:, None]
        else:
            acc *= factor
        jagged.store_tile(out, item % work.HEADS, q_start + first, queries - first, slot, acc)
        q_turn += _CONSUMERS
        rings.wait_until_full(shared.queries, q_turn)
        item = rings.read_note(shared.items, q_turn)
    hopper.tma.store_wait(0)


@grouped
@gluon.jit(do_not_specialize=["work", "factors"])
def attention_hopper_kernel(work, factors, q_rows, k_rows, v_rows, out_rows, WIDTH: gl.constexpr):
    dtype: gl.constexpr = q_rows.start.dtype.element_ty
    queries = rings.new_ring(dtype, 2 * _CONSUMERS, _ROWS, WIDTH, 1)
    keys = rings.new_ring(dtype, 5 if WIDTH == 128 else 8, _KEYS, WIDTH, _CONSUMERS)
    shared = Shared(queries, rings.new_notes(queries), keys)
    gl.warp_specialize(
        [
            (_consume, (work, factors, out_rows, shared, gl.constexpr(0))),
            (_consume, (work, factors, out_rows, shared, gl.constexpr(1))),
            (_produce, (work, q_rows, k_rows, v_rows, shared)),
        ],
        worker_num_warps=[4, 1],
        worker_num_regs=[232, 40],
    )
