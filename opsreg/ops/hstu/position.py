"""Position and time embeddings, counted back from each sequence's end."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from opsreg.declare import op
from opsreg.kernels.hstu import position as kernel
from opsreg.ops.expect import FLOATS, INTEGERS, KERNEL_FLOATS, Shapes, at_least, one_of
from opsreg.ops.jagged.rows import locate, take
from opsreg.registry.entry import Bound
from opsreg.registry.requirements import atomic_gradients, dtypes, gpu

TABLES = ("position_table", "time_table")


@op("opsreg::hstu_position_time", keep_dtype=TABLES, jagged={"offsets": ("x", "timestamps")})
def hstu_position_time(
    x: Tensor,
    offsets: Tensor,
    timestamps: Tensor,
    position_table: Tensor,
    time_table: Tensor,
    num_targets: Tensor | None = None,
    *,
    alpha: float = 1.0,
    context: int = 0,
    time_buckets: str = "sqrt",
    round_terms: bool = False,
) -> Tensor:
    """alpha · x + position_table[a] + time_table[t], as [T, D] in x's dtype.

    In a sequence of L tokens with n targets, token i has a = i if it is one of the first `context`,
    and otherwise max(L - n - i, 0) + context. t is the floor of the `"sqrt"` or `"log"` of its age
    in minutes at the last token, from integer `timestamps` [T] in seconds. Both stop at their
    table's last row. With `round_terms`, alpha · x and the tables' sum are each rounded to x's
    dtype before they are added, as Meta's are.
    """
    sequence, i, owned = locate(offsets, x.shape[0])
    end = take(offsets, sequence + 1, owned)
    history = end - offsets[sequence]
    if num_targets is not None:
        history = history - take(num_targets, sequence, owned)
    a = torch.where(i < context, i, (history - i).clamp(min=0) + context)

    age = (take(timestamps, end - 1, owned).long() - timestamps).clamp(min=0)
    if time_buckets == "log":
        t = (age.clamp(min=60).double() / 60).log().long()
    else:
        t = (age // 60).double().sqrt().long()

    positions = position_table.index_select(0, a.clamp(0, position_table.shape[0] - 1))
    times = time_table.index_select(0, t.clamp(0, time_table.shape[0] - 1))
    total = (
        alpha * x + (positions + times).to(x.dtype)
        if round_terms
        else alpha * x + positions + times
    )
    return torch.where(owned[:, None], total, 0).to(x.dtype).contiguous()


@hstu_position_time.fake
def _(x: Tensor, **rest: Any) -> Tensor:
    one_of("time_buckets", rest["time_buckets"], ("sqrt", "log"))
    at_least("context", rest["context"], 0)
    shapes = Shapes()
    shapes.expect("x", x, "tokens width", FLOATS)
    shapes.expect_offsets("offsets", rest["offsets"])
    shapes.expect("timestamps", rest["timestamps"], "tokens", INTEGERS)
    shapes.expect("num_targets", rest["num_targets"], "batch", INTEGERS)
    for table in TABLES:
        shapes.expect(table, rest[table], f"{table}_rows width", FLOATS)
        at_least(f"the number of rows in {table}", rest[table].shape[0], 1)
    return x.new_empty(x.shape)


@hstu_position_time.bounds
def _(offsets: Tensor, num_targets: Tensor | None, **_: Any) -> Iterator[Bound]:
    yield Bound("num_targets", num_targets, offsets.diff(), "its sequence's length")


hstu_position_time.kernel(
    "triton",
    requires=[gpu(), dtypes(*KERNEL_FLOATS), atomic_gradients(*TABLES)],
    backward=kernel.backward,
    saves=["picked"],
    replay=True,
)(kernel.forward)


@hstu_position_time.samples
def _(make: Any) -> Iterator[Any]:
    def sample(rows: int, width: int, offsets: Tensor, **options: Any) -> dict[str, Any]:
        times = 1_700_000_000 + make.randint(0, 20_000, (rows,))
        tables = {"position_table": make(12, width), "time_table": make(15, width)}
        return {
            "x": make(rows, width),
            "offsets": offsets,
            "timestamps": times,
            **tables,
            **options,
        }

    targets = make.integers(2, 0, 3, 1)
    yield sample(30, 50, make.offsets(9, 0, 20, 1), num_targets=targets, context=2, alpha=3.0)
    yield sample(25, 520, make.offsets(14, 7, start=2).int(), time_buckets="log", round_terms=True)
    yield sample(0, 8, make.offsets(0, 0))
    yield sample(2, 8, make.offsets())


@hstu_position_time.workloads
def _(make: Any) -> Iterator[Any]:
    for width in (64, 128, 256, 512):
        offsets = make.random_offsets(2**16 // width, 2000)
        times = make.randint(0, 10**4, (int(offsets[-1]),)).cumsum(0)
        tables = {name: make(2048, width).detach() for name in TABLES}
        yield {"x": make(len(times), width), "offsets": offsets, "timestamps": times, **tables}
