"""The ops that only move memory, on about 256 MB of rows."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import opsreg
from benchmarks import batches, ways
from benchmarks.measure import Run, Workload, relative_error
from opsreg import ops

BATCH, LONGEST, WIDTH = 256, 2048, 512


def _workload(function: Callable[..., Any], args: tuple[Tensor, ...], rows_moved: int) -> Workload:
    def joined(outputs: Any) -> Tensor:
        return outputs if isinstance(outputs, Tensor) else torch.cat(outputs)

    def error(run: Run) -> float:
        with opsreg.pin("reference"):
            exact = joined(function(*args)).float()
        return relative_error([joined(run())], [exact])

    return Workload(
        ways.of(function, args), error, ("forward",), bytes_moved=2 * WIDTH * rows_moved
    )


def _jagged(longest: int = LONGEST) -> tuple[Tensor, Tensor]:
    offsets, _ = batches.histories(BATCH, longest)
    return batches.rows(int(offsets[-1]), WIDTH).detach(), offsets


def concat() -> Workload:
    (left, left_offsets), (right, right_offsets) = _jagged(1800), _jagged(248)
    args = left, right, left_offsets, right_offsets
    return _workload(ops.jagged_concat, args, 2 * (len(left) + len(right)))


def split() -> Workload:
    (left, left_offsets), (right, right_offsets) = _jagged(1800), _jagged(248)
    rows = len(left)

    values = torch.cat([left, right])
    args = values, left_offsets, right_offsets
    return _workload(lambda *args: ops.jagged_split(*args, rows), args, 2 * len(values))


def to_padded() -> Workload:
    values, offsets = _jagged()
    moved = len(values) + BATCH * LONGEST
    return _workload(lambda *args: ops.jagged_to_padded(*args, LONGEST), (values, offsets), moved)


def from_padded() -> Workload:
    offsets, _ = batches.histories(BATCH, LONGEST)
    rows, padded = int(offsets[-1]), batches.rows(BATCH, LONGEST, WIDTH).detach()
    return _workload(lambda *args: ops.jagged_from_padded(*args, rows), (padded, offsets), 2 * rows)


def position() -> Workload:
    x, offsets = _jagged()
    tables = (batches.rows(rows, WIDTH).detach() for rows in (8192, 2049))
    args = x, offsets, batches.timestamps(len(x)), *tables
    return _workload(ops.hstu_position_time, args, 2 * len(x))


WORKLOADS = {
    f.__name__.replace("_", "-"): f for f in (concat, split, to_padded, from_padded, position)
}
