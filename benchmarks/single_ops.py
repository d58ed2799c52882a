"""The ops beside attention, each on about 256 MB of rows."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

import opsreg
from benchmarks import batches, ways
from benchmarks.measure import Run, Workload, outputs, relative_error
from opsreg import ops

BATCH, LONGEST, WIDTH = 256, 2048, 512


def _workload(
    function: Callable[..., Any],
    args: tuple[Tensor, ...],
    rows_moved: tuple[int, int] = (0, 0),
    products: int = 0,
) -> Workload:
    """`rows_moved` is of the forward and the backward, and `products` counts rows times WIDTH²."""

    def error(run: Run) -> float:
        with torch.no_grad():
            with opsreg.pin("reference"):
                exact = function(*(x.float() if x.is_floating_point() else x for x in args))
            return relative_error(outputs(run()), outputs(exact))

    flops, row = 2.0 * products * WIDTH**2, 2.0 * WIDTH
    return Workload(
        ways.of(function, args, ours="triton"), error, ("forward", "both"),
        lambda run: [x for x in args if x.requires_grad],
        flops={"forward": flops, "both": 3 * flops},
        bytes_moved={"forward": row * rows_moved[0], "both": row * sum(rows_moved)},
    )  # fmt: skip


def _jagged(longest: int = LONGEST) -> tuple[Tensor, Tensor]:
    offsets, _ = batches.histories(BATCH, longest)
    return batches.rows(int(offsets[-1]), WIDTH), offsets


def concat() -> Workload:
    (left, left_offsets), (right, right_offsets) = _jagged(1800), _jagged(248)
    moved = 2 * (len(left) + len(right))
    return _workload(ops.jagged_concat, (left, right, left_offsets, right_offsets), (moved, moved))


def split() -> Workload:
    (left, left_offsets), (right, right_offsets) = _jagged(1800), _jagged(248)
    rows, moved = len(left), 2 * (len(left) + len(right))
    args = batches.rows(len(left) + len(right), WIDTH), left_offsets, right_offsets
    return _workload(lambda *args: ops.jagged_split(*args, rows), args, (moved, moved))


def to_padded() -> Workload:
    values, offsets = _jagged()
    moved = len(values) + BATCH * LONGEST, 2 * len(values)
    return _workload(lambda *args: ops.jagged_to_padded(*args, LONGEST), (values, offsets), moved)


def from_padded() -> Workload:
    offsets, _ = batches.histories(BATCH, LONGEST)
    rows, padded = int(offsets[-1]), batches.rows(BATCH, LONGEST, WIDTH)
    moved = 2 * rows, rows + BATCH * LONGEST
    return _workload(lambda *args: ops.jagged_from_padded(*args, rows), (padded, offsets), moved)


def position() -> Workload:
    x, offsets = _jagged()
    tables = (batches.rows(rows, WIDTH) for rows in (8192, 2049))
    args = x, offsets, batches.timestamps(len(x)), *tables
    return _workload(ops.hstu_position_time, args, (2 * len(x), 2 * len(x)))


def bmm() -> Workload:
    values, offsets = _jagged()
    args = values, offsets, batches.rows(BATCH, WIDTH, WIDTH), batches.rows(BATCH, WIDTH)
    return _workload(partial(ops.jagged_bmm, max_len=LONGEST), args, products=len(values))


def uvqk(silu_all: bool = False) -> Workload:
    x, _ = _jagged()
    shapes = (WIDTH, 4 * WIDTH), (4 * WIDTH,), (WIDTH,), (WIDTH,)
    sizes = {"heads": 4, "qk_width": WIDTH // 4, "v_width": WIDTH // 4}
    function = partial(ops.hstu_uvqk, **sizes, silu_all=silu_all)
    return _workload(function, (x, *(batches.rows(*s) for s in shapes)), products=4 * len(x))


def output(dropout: float = 0.0) -> Workload:
    attention, u, residual = (_jagged()[0] for _ in range(3))

    def function(*args: Tensor) -> Tensor:
        rate = dropout if torch.is_grad_enabled() else 0.0  # The check is of inference.
        options: dict[str, Any] = {"concat_u": True, "concat_attention": "raw", "dropout": rate}
        return ops.hstu_output(*args[:4], None, *args[4:], **options)

    weights = batches.rows(3 * WIDTH, WIDTH), batches.rows(WIDTH), batches.rows(WIDTH)
    workload = _workload(function, (attention, u, residual, *weights), products=3 * len(u))
    return replace(workload, passes=("both",)) if dropout else workload


WORKLOADS = {
    "concat": concat,
    "split": split,
    "to-padded": to_padded,
    "from-padded": from_padded,
    "position": position,
    "bmm": bmm,
    "uvqk": uvqk,
    "uvqk-silu": partial(uvqk, silu_all=True),
    "output": output,
    "output-dropout": partial(output, dropout=0.1),
}
