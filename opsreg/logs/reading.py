"""A log of events, by user and in order of time."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import numpy
import torch
from torch import Tensor

from opsreg.errors import LogError
from opsreg.logs import cells
from opsreg.logs.tables import read_table
from opsreg.ops import jagged_offsets
from opsreg.ops.expect import one_of


@dataclass(frozen=True)
class Log:
    """Each tensor has a row for each event. User b has those from `offsets[b]` on, oldest first."""

    offsets: Tensor
    users: Tensor
    items: Tensor
    times: Tensor | None
    """Seconds since 1970."""
    ids: Mapping[str, Tensor] = field(default_factory=dict)
    numbers: Mapping[str, Tensor] = field(default_factory=dict)

    @classmethod
    def of(
        cls,
        users: Tensor,
        items: Tensor,
        times: Tensor | None = None,
        ids: Mapping[str, Tensor] | None = None,
        numbers: Mapping[str, Tensor] | None = None,
    ) -> Self:
        """From columns in any order. Events of equal times, or of none, keep theirs."""
        order = torch.arange(len(users)) if times is None else times.argsort(stable=True)
        order = order[users[order].argsort(stable=True)]
        lengths = users[order].unique_consecutive(return_counts=True)[1]
        ids, numbers = ({n: x[order] for n, x in (own or {}).items()} for own in (ids, numbers))
        times = None if times is None else times[order].floor().long()
        return cls(jagged_offsets(lengths), users[order], items[order], times, ids, numbers)

    def __str__(self) -> str:
        users, items = len(self.offsets) - 1, len(self.items.unique())
        return f"{len(self.items):,} events of {users:,} users and {items:,} items"


def read_log(
    path: str | os.PathLike[str],
    *,
    user: str | None = None,
    item: str | None = None,
    time: str | None = None,
    ids: Sequence[str] = (),
    numbers: Sequence[str] = (),
    timed: bool = True,
    text_ids: bool = False,
    date_order: str | None = None,
) -> Log:
    """Reads CSV or Parquet, whole. It raises `LogError` for what it would have to guess.

    Args:
        user, item, time: those columns' names. By default they have any of the usual ones.
        ids, numbers: further columns, to be read as ids by `id_of`, or as floats.
        timed: without it no time is read, and the rows are taken to be oldest first.
        text_ids: allows text among ids that are mostly numbers, and ids that differ only in case.
        date_order: `"dmy"` or `"mdy"`, for dates that the file leaves open.
    """
    one_of("date_order", date_order, (None, "dmy", "mdy"))
    wanted = {"user": user, "item": item} | ({"time": time} if timed else {})
    further = {name: f"column {name}" for name in (*ids, *numbers)}
    try:
        table = read_table(Path(path), wanted | {word: name for name, word in further.items()})
        if table.empty:
            raise LogError("it holds no events")
        keys = (cells.ids(table[word], is_key=True, is_text=text_ids) for word in ("user", "item"))
        users, items = map(_tensor, keys)
        own = {name: table[word].rename(name) for name, word in further.items()}
        return Log.of(
            users, items, _tensor(cells.seconds(table["time"], date_order)) if timed else None,
            {name: _tensor(cells.ids(own[name], is_text=text_ids)) for name in ids},
            {name: _tensor(cells.numbers(own[name])) for name in numbers},
        )  # fmt: skip
    except LogError as error:
        raise LogError(f"{path}: {error}") from None


def _tensor(x: numpy.ndarray) -> Tensor:
    return torch.tensor(x, device="cpu")
