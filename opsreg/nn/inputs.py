"""Checks of the ids and lengths that models take."""

from torch import Tensor

from opsreg.errors import ArgumentError
from opsreg.lowering.validation import check_bound
from opsreg.ops.expect import values_are_checked
from opsreg.registry.entry import Bound


def check_ids(name: str, ids: Tensor | None, rows: int) -> None:
    if ids is not None and values_are_checked(ids):
        check_bound(Bound(name, ids.flatten(), rows - 1, "the table's last row"))


def check_lengths(name: str, lengths: Tensor, ids_name: str, ids: Tensor) -> None:
    if values_are_checked(lengths):
        check_bound(Bound(name, lengths, len(ids), f"the size of {ids_name}"))
        if lengths.sum() != len(ids):
            raise ArgumentError(
                f"{name} sums to {int(lengths.sum())}, but {ids_name} has {len(ids)}"
            )


def check_times(is_timed: bool, of_events: Tensor | None, of_candidates: Tensor | None) -> None:
    for name, times in ("timestamps", of_events), ("candidate_timestamps", of_candidates):
        if is_timed and times is None:
            raise ArgumentError(f"the ranker has time_buckets, but {name} is None")
        if times is not None and not is_timed:
            raise ArgumentError(f"{name} is given, but the ranker was built with time_buckets=0")
