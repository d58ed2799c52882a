"""Prefill in `hopper.attention`'s frame. An item is a tile of queries of PACK heads of a group.

A consumer scores one step's keys while it adds the values of the step before, and weighs the scores
while that product runs. Without that overlap it takes 10% longer.
"""

from typing import Any, NamedTuple

from opsreg._triton import gl, gluon, hopper
from opsreg.kernels.hopper import attention, items, jagged, products, rings
from opsreg.kernels.hopper.attention import CONSUMERS, TILE
from opsreg.kernels.hopper.products import ROWS
from opsreg.kernels.paged.attention.hopper import pages as paging
from opsreg.kernels.paged.attention.hopper.scores import View, step_scores
from opsreg.kernels.paged.attention.scores import score_factor, sink_of
from opsreg.kernels.paged.attention.tiles import find_tile, keys_seen
from opsreg.kernels.softmax import finish_row, weigh_keys
from opsreg.launching import grouped

_TILE = gl.constexpr(TILE)


class Work(NamedTuple):
    batch: Any
    counter: Any
    items: Any
    window: Any
    HEADS: gl.constexpr
    GROUP: gl.constexpr
    PACK: gl.constexpr
    WIDTH: gl.constexpr
    BLOCK_D: gl.constexpr
    WINDOWED: gl.constexpr


class _Item(NamedTuple):
    row: Any
    queries: Any
    """From that row to the sequence's end."""
    head: Any
    position: Any
    length: Any
    sequence: Any


@gluon.jit
def _find(work, pages, descriptors, shared, number):
    PACKS: gl.constexpr = work.HEADS // work.PACK
    tile = find_tile(work.batch, number // PACKS, work.PACK, _TILE)
    place, sequence, q_start, queries, length = tile
    first = (place // work.PACK).to(gl.int32)
    row, left, head = q_start.to(gl.int32) + first, queries - first, number % PACKS * work.PACK
    return place >= 0, (row, left, head, length - left, length, sequence.to(gl.int32))


@gluon.jit
def _walk(work, pages, item):
    """The keys that an item sees, its first step's first key, and its steps: at least one."""
    latest = item.position + gl.minimum(item.queries, _TILE // work.PACK) - 1
    low, high = keys_seen(item.position, latest, item.length, work.window)
    if not work.WINDOWED:
        low = gl.to_tensor(0)
    begin = low - low % pages.BOX
    return low, high, begin, gl.maximum(gl.cdiv(high - begin, pages.STEP), 1)


@gluon.jit
def _own_rows(descriptor, work, item, NUMBER: gl.constexpr):
    BEFORE: gl.constexpr = NUMBER * ROWS // work.PACK
    return jagged.corner(descriptor, item.head, item.row + BEFORE, item.queries - BEFORE)


@gluon.jit
def _load(work, pages, descriptors, shared, fields, turns):
    q, item, held_turn, turn = descriptors[0], _Item(*fields), turns[0], turns[1]
    key_head = item.head // work.GROUP
    low, high, begin, steps = _walk(work, pages, item)
    ahead = paging.look_up(pages, item.sequence, begin, high)
    for n in gl.static_range(CONSUMERS):
        held_turn = rings.fill(shared.held, held_turn, q, _own_rows(q, work, item, n))
    for first in range(begin, begin + steps * pages.STEP, pages.STEP):
        boxes = paging.locate(pages, ahead, first, low, high)
        ahead = paging.look_up(pages, item.sequence, first + pages.STEP, high)
        for n in gl.static_range(2):
            full = rings.begin_fill(shared.walked, turn, 2 * pages.STEP * work.BLOCK_D)
            paging.gather(shared.walked.slots, turn, full, descriptors[1 + n], boxes, key_head)
            turn += 1
    return held_turn, turn


@gluon.jit
def _describe_queries(x, work):
    return jagged.describe(x, work.HEADS, work.WIDTH, ROWS, work.BLOCK_D, work.PACK)


@gluon.jit
def _produce(work, pages, scoring, q, k, v, out, shared):
    keys = paging.describe(k, pages, work.HEADS // work.GROUP, work.WIDTH)
    values = paging.describe(v, pages, work.HEADS // work.GROUP, work.WIDTH)
    items.lead(
        shared.queue, work.counter, work.items, _find, _load,
        (work, pages, (_describe_queries(q, work), keys, values), shared),
        (gl.to_tensor(0), gl.to_tensor(0)),
    )


@gluon.jit
def _start_scores(q, ring, turn):
    return products.start(q, rings.wait_until_full(ring, turn).permute((1, 0)))


@gluon.jit
def _consume(work, pages, scoring, _q, _k, _v, _out, shared, NUMBER: gl.constexpr, fields, turns):
    QUERIES: gl.constexpr = ROWS // work.PACK
    dtype: gl.constexpr = shared.held.slots.dtype
    item, held_turn, turn, ring = _Item(*fields), turns[0], turns[1], shared.walked
    low, high, begin, steps = _walk(work, pages, item)
    earliest = item.position + NUMBER * QUERIES
    row = gl.arange(0, ROWS, gl.SliceLayout(1, products.sums_layout(pages.STEP)))
    inner, outer = keys_seen(earliest + QUERIES - 1, earliest, high, work.window)
    view = View(earliest + row % QUERIES, item.head + row // QUERIES, low, high, inner, outer)
    factor = score_factor(scoring)
    q = rings.wait_until_full(shared.held, held_turn)
    if work.BLOCK_D <= 128:
        q = q.load(products.operand_layout(pages.STEP))

    dots = hopper.warpgroup_mma_wait(0, (_start_scores(q, ring, turn), q))[0]
    rings.release(ring, turn)
    scores = step_scores(dots, work, pages, scoring, view, begin)
    row_max = gl.full([ROWS], -3e38, gl.float32, row.type.layout)
    row_max, weights, rescale = weigh_keys(row_max, scores, factor)
    row_sum, acc = gl.sum(weights, 1), products.zeros(work.BLOCK_D)
    left = products.as_operand(weights, dtype, work.BLOCK_D)
    for step in range(1, steps):
        dots = _start_scores(q, ring, turn + 2)
        sums = products.start(left, rings.wait_until_full(ring, turn + 1), acc)
        dots = hopper.warpgroup_mma_wait(1, (dots, q))[0]
        rings.release(ring, turn + 2)
        scores = step_scores(dots, work, pages, scoring, view, begin + step * pages.STEP)
        row_max, weights, rescale = weigh_keys(row_max, scores, factor)
        row_sum = row_sum * rescale + gl.sum(weights, 1)
        rings.wait_until_full(ring, turn + 1)  # Its branch keeps ptxas from waiting any earlier.
        acc, _, weights = hopper.warpgroup_mma_wait(0, (sums, left, weights))
        rings.release(ring, turn + 1)
        left, turn = products.as_operand(weights, dtype, work.BLOCK_D), turn + 2
        acc *= products.along(rescale, acc, 0)[:, None]
    acc = products.product(left, rings.wait_until_full(ring, turn + 1), acc)
    rings.release(ring, turn + 1)

    share = finish_row(row_max, row_sum, sink_of(scoring, view.head, True))[0]
    attention.leave((acc * products.along(share, acc, 0)[:, None],), shared, held_turn)
    return held_turn + CONSUMERS, turn + 2


@gluon.jit
def _store_item(work, out, shared, _, fields, turn):
    for n in gl.static_range(CONSUMERS):
        turn = attention.store(out, _own_rows(out[0], work, _Item(*fields), n), shared, turn, 1)
    return turn


@gluon.jit
def _store(work, pages, scoring, q, k, v, out, shared):
    described = _describe_queries(out, work)
    items.follow(shared.queue, _store_item, (work, (described,), shared), gl.to_tensor(0))


@grouped
@gluon.jit(do_not_specialize=["work", "pages"])
def prefill_kernel(work, pages, scoring, q, k, v, out):
    HELD: gl.constexpr = 2 * CONSUMERS if work.BLOCK_D <= 128 else CONSUMERS
    shared = attention.new_shared(q.start.dtype.element_ty, 6, HELD, pages.STEP, work.BLOCK_D)
    attention.run(_produce, _consume, _store, (work, pages, scoring, q, k, v, out, shared), 1, 232)
