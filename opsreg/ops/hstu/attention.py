"""HSTU attention over whole sequences, and over their last positions."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from torch import Tensor

from opsreg.declare import op
from opsreg.errors import ArgumentError
from opsreg.kernels.hstu.attention import blocks, launchers
from opsreg.kernels.hstu.attention.hopper import launchers as hopper
from opsreg.kernels.hstu.attention.problem import Problem
from opsreg.kernels.hstu.attention.tiles import MOST_BUCKETS, WIDEST, WIDTHS
from opsreg.ops.expect import FLOATS, INTEGERS, KERNEL_FLOATS, Shapes, at_least, rate
from opsreg.ops.hstu import attention_formula as formula
from opsreg.ops.hstu import attention_tiles as tiles
from opsreg.registry import pins
from opsreg.registry.call import Call
from opsreg.registry.entry import Bound
from opsreg.registry.requirements import (
    Requirement,
    at_most,
    atomic_gradients,
    dtypes,
    eager_cpu,
    equals,
    gpu,
    on_hopper,
)

TABLES = ("position_bias", "time_bias")
_QUERY_ROWS, _KEY_ROWS = ("q", "scale", "query_timestamps"), ("k", "v", "timestamps")


@op(
    "opsreg::hstu_attention",
    autocast="lower",
    keep_dtype=("scale", *TABLES),
    jagged={"offsets": _QUERY_ROWS + _KEY_ROWS},
    dropout="dropout",
)
def hstu_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    offsets: Tensor,
    *,
    max_len: int,
    alpha: float = 1.0,
    divisor: int = 1,
    scale: Tensor | None = None,
    num_targets: Tensor | None = None,
    context: int = 0,
    context_lengths: Tensor | None = None,
    window: int = 0,
    full_tail: int = 0,
    target_group: int | None = None,
    position_bias: Tensor | None = None,
    time_bias: Tensor | None = None,
    timestamps: Tensor | None = None,
    query_timestamps: Tensor | None = None,
    dropout: float = 0.0,
) -> Tensor:
    """out[i] = scale[i] / divisor · Σ_j allowed(i, j) · silu(alpha · q[i]·k[j] + bias(i, j)) · v[j]

    for each head and sequence. `q` and `k` are [T, H, A]; `v` and the result are [T, H, V].
    A sequence is context, history, then targets. History is causal. A target sees the past and
    itself. Context sees all but the targets.

    Args:
        max_len: a bound on the lengths. It does not change the result.
        scale: [T], or one value for all rows.
        num_targets: [B].
        context: the number of context tokens, to which `context_lengths` [B] adds.
        window: if above 0, how many earlier tokens each one sees.
        full_tail: if above 0, this many last history tokens, and the targets, ignore the window.
        target_group: None gives all targets one window, as Meta does. With a number the window
            slides along them, and they are causal within groups of that size, as NVIDIA has it.
        position_bias: [2N - 1], read at N - 1 + j - i and held at its ends.
        time_bias: read at floor(ln(max(gap, 1)) / 0.301) and held at its end, where the gap is
            |query_timestamps[i] - timestamps[j]|. Both are integers [T], and the first defaults to
            the second.
        dropout: the share of the masked weights to drop.
    """
    return formula.padded(Problem(**locals()))


@op(
    "opsreg::hstu_delta_attention",
    autocast="lower",
    keep_dtype=("scale", *TABLES),
    jagged={"query_offsets": _QUERY_ROWS, "offsets": _KEY_ROWS},
)
def hstu_delta_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    query_offsets: Tensor,
    offsets: Tensor,
    *,
    max_len: int,
    max_queries: int | None = None,
    alpha: float = 1.0,
    divisor: int = 1,
    scale: Tensor | None = None,
    num_targets: Tensor | None = None,
    context: int = 0,
    context_lengths: Tensor | None = None,
    window: int = 0,
    full_tail: int = 0,
    target_group: int | None = None,
    position_bias: Tensor | None = None,
    time_bias: Tensor | None = None,
    timestamps: Tensor | None = None,
    query_timestamps: Tensor | None = None,
) -> Tensor:
    """The last rows of each sequence's `hstu_attention`, from only their queries.

    `q` [Q, H, A], `scale` and `query_timestamps` are divided by `query_offsets`. `k` and `v` are
    complete, new rows included. `max_queries` bounds a sequence's queries, by default at `max_len`.
    """
    return formula.padded(Problem(**locals()))


def _fake(**arguments: Any) -> Tensor:
    p, shapes = Problem(**arguments), Shapes()
    queries = "tokens" if p.query_offsets is None else "queries"
    shapes.expect("q", p.q, f"{queries} heads qk_width", FLOATS)
    shapes.expect("k", p.k, "tokens heads qk_width", "q")
    shapes.expect("v", p.v, "tokens heads v_width", "q")
    check_sequences(p, shapes)
    return p.q.new_empty(shapes[queries], shapes["heads"], shapes["v_width"])


def check_sequences(p: Problem, shapes: Shapes) -> None:
    """Checks all but q, k and v, against the axis `tokens` that `shapes` knows."""
    queries = "tokens" if p.query_offsets is None else "queries"
    shapes.expect_offsets("offsets", p.offsets)
    if p.query_offsets is not None:
        shapes.expect_offsets("query_offsets", p.query_offsets)
    shapes.expect("scale", p.scale, queries if p.scale is not None and p.scale.ndim else "", FLOATS)
    shapes.expect("num_targets", p.num_targets, "batch", INTEGERS)
    shapes.expect("context_lengths", p.context_lengths, "batch", INTEGERS)
    for name in ("max_len", "max_queries", "context", "window", "full_tail"):
        at_least(name, getattr(p, name), 0)
    at_least("divisor", p.divisor, 1)
    at_least("target_group", p.target_group, 1)
    rate("dropout", p.dropout)
    _check_bias(p, shapes, queries)


def _check_bias(p: Problem, shapes: Shapes, queries: str) -> None:
    shapes.expect("position_bias", p.position_bias, "distances", FLOATS)
    shapes.expect("time_bias", p.time_bias, "buckets", FLOATS)
    shapes.expect("timestamps", p.timestamps, "tokens", INTEGERS)
    shapes.expect("query_timestamps", p.query_timestamps, queries, INTEGERS)
    if p.position_bias is not None and shapes["distances"] % 2 == 0:
        raise ArgumentError(
            f"position_bias has {shapes['distances']} entries, but needs an odd number, 2N - 1"
        )
    if p.time_bias is None:
        if p.q_times is not None:
            raise ArgumentError("timestamps are given, but the time_bias that reads them is not")
        return
    at_least("the size of time_bias", shapes["buckets"], 1)
    if p.timestamps is None or (p.query_offsets is not None and p.query_timestamps is None):
        missing = "timestamps" if p.timestamps is None else "query_timestamps"
        raise ArgumentError(f"time_bias is given, but {missing}, which it needs, is None")


def count_bounds(p: Problem, lengths: Tensor | None = None) -> Iterator[Bound]:
    """`lengths` are the whole sequences', by default those of `p.offsets`."""
    lengths, own = p.offsets.diff() if lengths is None else lengths, "its sequence's length"
    yield Bound("the length of sequence", lengths, p.max_len, "max_len")
    yield Bound("num_targets", p.num_targets, lengths, own)
    yield Bound("context_lengths", p.context_lengths, lengths, own)
    if p.query_offsets is not None:
        queries = p.query_offsets.diff()
        yield Bound("the query count of sequence", queries, lengths, own)
        if p.max_queries is not None:
            yield Bound("the query count of sequence", queries, p.max_queries, "max_queries")


def _by_blocks(**arguments: Any) -> Tensor:
    p = Problem(**arguments)
    if p.q_offsets[-1] <= p.q_offsets[0]:  # With no block to run, the inputs would get no gradient.
        return formula.padded(replace(p, max_len=0))
    return formula.scaled(p, blocks.forward(p, formula.attend))


_TRITON = [
    gpu(),
    dtypes(*KERNEL_FLOATS),
    at_most("q", 2, WIDEST),
    at_most("v", 2, WIDEST),
    at_most("time_bias", 0, MOST_BUCKETS),
    atomic_gradients(*TABLES),
]
for _op, _more in (hstu_attention, [equals("dropout", 0.0)]), (hstu_delta_attention, []):
    _op.fake(_fake)
    _op.bounds(lambda **arguments: count_bounds(Problem(**arguments)))
    _op.kernel("blocks", requires=[eager_cpu()], backward="autograd", priority=-1)(_by_blocks)
    _op.kernel("tiles", requires=tiles.REQUIRES + _more, backward=tiles.backward, priority=-2)(
        tiles.forward
    )
    _op.kernel("triton", requires=_TRITON + _more, backward=launchers.backward, replay=True)(
        launchers.forward
    )


def fits_hopper(
    widths: Callable[[Call], tuple[Any, Any]], first: str, *more: Requirement
) -> Requirement:
    """What the Hopper kernel needs. `widths` gives q's and v's, and `first` has their dtype."""

    def widths_fit(call: Call) -> Any:
        a, v = widths(call)
        return (a == v) & ((v == 64) | (v == 128))

    return on_hopper(
        first,
        Requirement(widths_fit, "it needs one width for q, k and v, of 64 or 128"),
        Requirement(lambda call: all(call[x] is None for x in TABLES), "it takes no bias"),
        dtypes(*KERNEL_FLOATS),
        *more,
    )


def _hopper_backward(
    grad: Tensor, pinned: bool, needs_grad: tuple[str, ...], **arguments: Any
) -> Any:
    return hopper.gradients(Problem(**arguments), grad, needs_grad, always=pinned)


_HOPPER = fits_hopper(lambda c: (c["q"].shape[2], c["v"].shape[2]), "q", equals("dropout", 0.0))


@hstu_attention.kernel(
    "hopper", requires=[_HOPPER], backward=_hopper_backward, saves=("pinned",), replay=True
)
def _(**arguments: Any) -> tuple[Tensor, bool]:
    pinned = pins.is_pinned(hstu_attention.name)
    return hopper.attend(Problem(**arguments), always=pinned), pinned


def _sample(
    make: Any, offsets: Tensor, heads: int, a: int, v: int, *, spare: int = 0, **options: Any
) -> dict[str, Any]:
    rows = int(offsets[-1]) + spare
    queries = int(options["query_offsets"][-1]) + spare if "query_offsets" in options else rows
    tensors = {"q": make(queries, heads, a), "k": make(rows, heads, a), "v": make(rows, heads, v)}
    if options.pop("scaled", False):
        tensors["scale"] = make(queries)
    if options.pop("biased", False):
        tensors |= {"position_bias": make(41), "time_bias": make(30)}
        tensors["timestamps"] = 1_700_000_000 + make.randint(0, 100, (rows,)) ** 2
        tensors["query_timestamps"] = 1_700_000_000 + make.randint(0, 100, (queries,)) ** 2
    return {
        **tensors,
        "offsets": offsets,
        "max_len": 200,
        "alpha": a**-0.5,
        "divisor": 7,
        **options,
    }


@hstu_attention.samples
def _(make: Any) -> Iterator[Any]:
    offsets, counts = make.offsets, make.integers
    yield _sample(
        make, offsets(5, 0, 40, 1), 2, 25, 50, num_targets=counts(2, 0, 3, 1), scaled=True
    )
    yield _sample(make, offsets(200, 3, start=2).int(), 1, 32, 16, spare=3)
    yield _sample(make, offsets(70, 9), 2, 24, 8, biased=True, scale=make())
    meta = {"num_targets": counts(40, 2), "context": 3, "window": 70, "full_tail": 5}
    yield _sample(make, offsets(190, 6), 2, 64, 64, **meta)
    nvidia = {"num_targets": counts(100, 5), "context_lengths": counts(35, 0), "target_group": 3}
    yield _sample(make, offsets(180, 7), 1, 8, 8, window=90, **nvidia)
    yield _sample(make, offsets(20, 3), 1, 96, 128)
    yield _sample(make, offsets(20, 3), 1, 192, 256)
    yield _sample(make, offsets(0, 0, 1), 2, 8, 8)
    yield _sample(make, offsets(0, 0), 2, 8, 8, scaled=True, biased=True)
    yield _sample(make, offsets(), 2, 8, 8, spare=2)
    ranked = {"num_targets": counts(20, 0, 70, 1), "scaled": True}
    yield _sample(make, offsets(200, 0, 70, 1, start=3), 2, 128, 128, spare=2, **ranked)


@hstu_delta_attention.samples
def _(make: Any) -> Iterator[Any]:
    offsets, counts = make.offsets, make.integers
    ranked = {"query_offsets": offsets(3, 0, 4, 1), "num_targets": counts(3, 0, 4, 1)}
    yield _sample(make, offsets(9, 2, 70, 1), 2, 25, 50, scaled=True, max_queries=4, **ranked)
    windowed = {"query_offsets": offsets(70, 6, start=1), "context": 2, "window": 50}
    yield _sample(make, offsets(190, 6, start=2), 1, 16, 16, spare=2, biased=True, **windowed)
    split = {"query_offsets": offsets(2, 1), "max_len": 1600, "max_queries": 2}
    yield _sample(make, offsets(1600, 40), 1, 16, 24, scaled=True, **split)
    yield _sample(make, offsets(4, 0), 2, 8, 8, query_offsets=offsets(0, 0))


@hstu_attention.workloads
def _(make: Any) -> Iterator[Any]:
    for width in WIDTHS:
        for batch, longest in ((300, 900), (100, 2200), (10, 1800), (50, 3600), (20, 7000)):
            offsets = make.random_offsets(batch, longest)
            targets = offsets.diff().clamp(max=20)
            yield _sample(make, offsets, 4, width, width, max_len=longest, num_targets=targets)
        offsets = make.random_offsets(80, 3000)
        yield _sample(make, offsets, 4, width, width, max_len=3000, window=400)
    for width, longest in itertools.product((32, 48, 64, 96, 128), (1000, 3600)):
        offsets = make.random_offsets(25, longest)
        sample = _sample(make, offsets, 4, width, width, max_len=longest)
        times = make.randint(0, 10**5, (len(sample["q"]),)).cumsum(0)
        yield sample | {
            "position_bias": make(2 * longest - 1),
            "time_bias": make(129),
            "timestamps": times,
        }


@hstu_attention.flops
@hstu_delta_attention.flops
def _(q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, window: int, **_: Any) -> float:
    """As if all sequences were equally long."""
    queries, keys = (len(x) / max(len(offsets) - 1, 1) for x in (q, k))
    seen = min(keys - queries / 2, window or keys)
    return 2 * len(q) * seen * q.shape[1] * (q.shape[2] + v.shape[2])


hstu_attention.shard("heads", dict.fromkeys("qkv", 1), outputs=1)
hstu_delta_attention.shard("heads", dict.fromkeys("qkv", 1), outputs=1)
