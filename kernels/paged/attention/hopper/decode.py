"""Decode of MLA, and from FP8. An item is a few heads of a group, and a share of their keys.

The cache is the left factor of both products, and the heads are their columns, so 16 heads waste
nothing of a warpgroup's 64 rows. It is held in *chunks* of 64 keys by 128 bytes. A chunk of 16 bits
is one *piece* of a factor. One of FP8 becomes two in registers: its even columns, and its odd ones.
"""

from typing import Any, NamedTuple

from opsreg._triton import gl, gluon, hopper
from opsreg.kernels.fp8 import in_half_range, unpack
from opsreg.kernels.hopper import items, products, rings
from opsreg.kernels.hopper.products import ROWS
from opsreg.kernels.paged.attention.hopper import pages as paging
from opsreg.kernels.paged.attention.hopper.pages import COLUMNS
from opsreg.kernels.paged.attention.hopper.scores import View, step_scores
from opsreg.kernels.paged.attention.scores import score_factor, sink_of
from opsreg.kernels.paged.attention.tiles import find_tile, keys_seen
from opsreg.kernels.paged.pages import scale_of
from opsreg.kernels.softmax import finish_row, weigh_keys
from opsreg.kernels.splitting import FEWEST_KEYS, share_of
from opsreg.launching import grouped

_FEWEST_KEYS = gl.constexpr(FEWEST_KEYS)


class Work(NamedTuple):
    batch: Any
    items: Any
    window: Any
    KEY_HEADS: gl.constexpr
    GROUP: gl.constexpr
    TILE: gl.constexpr
    WIDTH: gl.constexpr
    SECOND_WIDTH: gl.constexpr
    LATENT: gl.constexpr
    """Whether the second cache has further columns of the keys, and the first the values."""
    PIECES: gl.constexpr
    """Of a chunk."""
    STAGES: gl.constexpr
    WINDOWED: gl.constexpr


class Given(NamedTuple):
    q: Any
    q_rope: Any
    scales: Any


class _Item(NamedTuple):
    token: Any
    place: Any
    """The first one, among that token's."""
    queries: Any
    """From that token to the sequence's end."""
    length: Any
    number: Any
    sequence: Any


class _Shared(NamedTuple):
    queue: Any
    ring: Any
    first: Any
    second: Any
    """An array of slots for each chunk of the two caches. All share the ring's barriers."""
    queries: Any
    """A slot for each piece."""
    weights: Any


@gluon.jit
def _find(work, pages, splits, descriptors, shared, number):
    tile = number // work.KEY_HEADS // gl.cast(splits.programs, gl.int32)
    place, sequence, q_start, queries, length = find_tile(work.batch, tile, work.GROUP, work.TILE)
    first, within = (place // work.GROUP).to(gl.int32), (place % work.GROUP).to(gl.int32)
    token = q_start.to(gl.int32) + first
    return place >= 0, (token, within, queries - first, length, number, sequence.to(gl.int32))


@gluon.jit
def _split(work, splits, item):
    return item.number // work.KEY_HEADS % gl.cast(splits.programs, gl.int32)


@gluon.jit
def _positions(work, item):
    """The earliest and the latest."""
    earliest = item.length - item.queries
    return earliest, gl.minimum(earliest + (item.place + work.TILE - 1) // work.GROUP, item.length)


@gluon.jit
def _walk(work, splits, item):
    """From which key, and up to which, the item's share runs."""
    low, high = keys_seen(*_positions(work, item), item.length, work.window)
    begin, end = share_of(
        low // ROWS, gl.cdiv(high, ROWS), _split(work, splits, item),
        gl.cast(splits.programs, gl.int32), _FEWEST_KEYS // ROWS,
    )
    return gl.maximum(low, begin * ROWS), gl.minimum(end * ROWS, high)


@gluon.jit
def _load(work, pages, splits, descriptors, shared, fields, turn):
    BYTES: gl.constexpr = 2 * ROWS * COLUMNS * (len(shared.first) + len(shared.second))
    item = _Item(*fields)
    low, high = _walk(work, splits, item)
    begin, head = low - low % pages.BOX, item.number % work.KEY_HEADS
    ahead = paging.look_up(pages, item.sequence, begin, high)
    for first in range(begin, high, ROWS):
        boxes = paging.locate(pages, ahead, first, low, high)
        ahead = paging.look_up(pages, item.sequence, first + ROWS, high)
        full = rings.begin_fill(shared.ring, turn, BYTES)
        for n in gl.static_range(len(shared.first)):
            paging.gather(shared.first[n], turn, full, descriptors[0], boxes, head, n * COLUMNS)
        for n in gl.static_range(len(shared.second)):
            paging.gather(shared.second[n], turn, full, descriptors[1], boxes, head, n * COLUMNS)
        turn += 1
    return turn


@gluon.jit
def _produce(work, pages, splits, first, second, shared):
    descriptors = (
        paging.describe(first, pages, work.KEY_HEADS, work.WIDTH),
        paging.describe(second, pages, work.KEY_HEADS, work.SECOND_WIDTH),
    )
    items.lead(
        shared.queue, None, work.items, _find, _load, (work, pages, splits, descriptors, shared),
        gl.to_tensor(0),
    )


@gluon.jit
def _places(work, item, LAYOUT: gl.constexpr):
    """Each one's query, counted from the item's first, and its head."""
    place = item.place + gl.arange(0, work.TILE, LAYOUT)
    return place // work.GROUP, item.number % work.KEY_HEADS * work.GROUP + place % work.GROUP


@gluon.jit
def _columns(work, PIECE: gl.constexpr, LAYOUT: gl.constexpr):
    FIRST: gl.constexpr = PIECE // work.PIECES * work.PIECES * COLUMNS + PIECE % work.PIECES
    return FIRST + work.PIECES * gl.arange(0, COLUMNS, LAYOUT)


@gluon.jit
def _load_queries(q, work, item, CHUNKS: gl.constexpr):
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    query, head = _places(work, item, gl.SliceLayout(1, LAYOUT))
    at = (item.token + query).to(gl.int64) * q.token_stride + head.to(gl.int64) * q.head_stride
    pieces = ()
    for n in gl.static_range(CHUNKS * work.PIECES):
        column = _columns(work, n, gl.SliceLayout(0, LAYOUT))[None, :]
        inside = (query < item.queries)[:, None] & (column < q.WIDTH)
        pieces += (gl.load(q.start + at[:, None] + column, inside, other=0.0),)
    return pieces


@gluon.jit
def _hold_queries(q, q_rope, work, item, shared, LAYOUT: gl.constexpr):
    """Gives what each is held in units of."""
    pieces = _load_queries(q, work, item, len(shared.first))
    if work.LATENT:
        pieces += _load_queries(q_rope, work, item, len(shared.second))
    unit = gl.full([work.TILE], 1, gl.float32, LAYOUT)
    if pieces[0].dtype != shared.queries.dtype:
        pieces, unit = in_half_range(pieces)
    for n in gl.static_range(len(pieces)):
        shared.queries.index(n).store(pieces[n])
    hopper.fence_async_shared()
    return gl.convert_layout(unit, LAYOUT)


@gluon.jit
def _pieces(chunk, work):
    if work.PIECES == 1:
        return (chunk,)
    else:
        return unpack(chunk.load(products.operand_layout(work.TILE)))


@gluon.jit
def _dots(work, chunks, shared, turn):
    """[places, keys]"""
    dots = None
    for n in gl.static_range(len(chunks)):
        pieces = _pieces(rings.at(chunks[n], turn), work)
        for m in gl.static_range(work.PIECES):
            q = shared.queries.index(n * work.PIECES + m).permute((1, 0))
            dots = products.start(pieces[m], q, dots)
        if work.PIECES > 1 or n == len(chunks) - 1:
            dots = hopper.warpgroup_mma_wait(0, (dots,) + pieces)[0]
    return dots.permute(1, 0)


@gluon.jit
def _add_values(work, accs, rescale, chunks, shared, turn):
    weights, added = shared.weights.index(0).permute((1, 0)), ()
    accs = [acc * products.along(rescale, acc, 1)[None, :] for acc in accs]
    for n in gl.static_range(len(chunks)):
        pieces, sums = _pieces(rings.at(chunks[n], turn).permute((1, 0)), work), ()
        for m in gl.static_range(work.PIECES):
            sums += (products.start(pieces[m], weights, accs[n * work.PIECES + m]),)
        if work.PIECES > 1:
            sums = hopper.warpgroup_mma_wait(0, sums + pieces)[:2]
        added += sums
    if work.PIECES == 1:
        added = hopper.warpgroup_mma_wait(0, added + (weights,))[:-1]
    return added


@gluon.jit
def _write(work, out, accs, factor, place, real):
    WIDTH: gl.constexpr = work.WIDTH if work.LATENT else work.SECOND_WIDTH
    factor = products.along(factor, accs[0], 1)[None, :]
    at = products.along(out + place * WIDTH, accs[0], 1)[None, :]
    real = products.along(real, accs[0], 1)[None, :]
    for n in gl.static_range(len(accs)):
        column = _columns(work, n, gl.SliceLayout(1, accs[0].type.layout))[:, None]
        gl.store(at + column, accs[n] * factor, real & (column < WIDTH))


@gluon.jit
def _consume(work, pages, scoring, splits, given, out, shared, _, fields, turn):
    item, sums = _Item(*fields), products.zeros(work.TILE).permute(1, 0)
    LAYOUT: gl.constexpr = gl.SliceLayout(1, sums.type.layout)
    keys = shared.first + shared.second if work.LATENT else shared.first
    values = shared.first if work.LATENT else shared.second
    unit = _hold_queries(given.q, given.q_rope, work, item, shared, LAYOUT)
    unit *= scale_of(given.scales[0], item.number % work.KEY_HEADS)
    query, head = _places(work, item, LAYOUT)
    low, high = _walk(work, splits, item)
    earliest, latest = _positions(work, item)
    inner, outer = keys_seen(latest, earliest, high, work.window)
    view = View(earliest + query, head, low, high, gl.maximum(inner, low), outer)
    row_max, accs = gl.full([work.TILE], -3e38, gl.float32, LAYOUT), ()
    for _n in gl.static_range(len(values) * work.PIECES):
        accs += (products.zeros(work.TILE),)
    for first in range(low - low % pages.BOX, high, ROWS):
        rings.wait_until_full(shared.ring, turn)
        dots = _dots(work, keys, shared, turn) * unit[:, None]
        scores = step_scores(dots, work, pages, scoring, view, first)
        row_max, weights, rescale = weigh_keys(row_max, scores, score_factor(scoring))
        shared.weights.index(0).store(weights.to(shared.weights.dtype))
        hopper.fence_async_shared()
        sums = sums * rescale[:, None] + weights
        accs = _add_values(work, accs, rescale, values, shared, turn)
        rings.release(shared.ring, turn)
        turn += 1

    split, real = _split(work, splits, item), query < item.queries
    factor, log_sum = finish_row(row_max, gl.sum(sums, 1), sink_of(scoring, head, split == 0))
    factor *= scale_of(given.scales[1], item.number % work.KEY_HEADS)
    at = (item.token + query).to(gl.int64) * (work.KEY_HEADS * work.GROUP) + head
    if splits.programs == 1:
        _write(work, out[0], accs, factor, at, real)
    else:
        at = at * splits.programs + split
        gl.store(splits.log_sums + at, log_sum, real)
        _write(work, splits.parts, accs, factor, at, real & (log_sum != -float("inf")))
    return turn


@gluon.jit
def _follow(work, pages, scoring, splits, given, out, shared):
    turn = gl.to_tensor(0)
    items.follow(shared.queue, _consume, (work, pages, scoring, splits, given, out, shared), turn)


@gluon.jit
def _new_chunks(dtype: gl.constexpr, work, WIDTH: gl.constexpr):
    chunks = ()
    for _ in gl.static_range(0, WIDTH, COLUMNS * work.PIECES):
        chunks += (rings.new_slots(dtype, work.STAGES, ROWS, COLUMNS),)
    return chunks


@grouped
@gluon.jit(do_not_specialize=["work", "pages", "splits"])
def decode_kernel(work, pages, scoring, splits, given, first, second, out):
    STORED: gl.constexpr = out.dtype.element_ty if work.PIECES == 1 else gl.int16
    dtype: gl.constexpr = out.dtype.element_ty if work.PIECES == 1 else gl.float16
    firsts = _new_chunks(STORED, work, work.WIDTH)
    seconds = _new_chunks(STORED, work, work.SECOND_WIDTH)
    PIECES: gl.constexpr = work.PIECES * (len(firsts) + work.LATENT * len(seconds))
    shared = _Shared(
        items.new_queue(6, 1), rings.ring_of(firsts[0], 1), firsts, seconds,
        rings.new_slots(dtype, PIECES, work.TILE, COLUMNS),
        rings.new_slots(dtype, 1, work.TILE, ROWS),
    )
    gl.warp_specialize(
        [
            (_follow, (work, pages, scoring, splits, given, (out,), shared)),
            (_produce, (work, pages, splits, first, second, shared)),
        ],
        worker_num_warps=[1],
        worker_num_regs=[32 if work.TILE == 8 else 40],
    )
