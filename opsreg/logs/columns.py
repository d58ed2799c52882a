"""What a log's further columns are to a model."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from opsreg.errors import ArgumentError, LogError
from opsreg.logs.cells import id_of
from opsreg.logs.reading import Log
from opsreg.nn import DynamicEmbedding
from opsreg.nn.features import require_distinct

KINDS = "item", "event", "user"


class Task(NamedTuple):
    column: str
    sign: str
    operand: Any

    @classmethod
    def of(cls, text: str) -> Self:
        said = re.fullmatch(r"([^<>=]+?)\s*(?:(>=|<=|>|<)\s*(-?\d*\.?\d+)|==?\s*(.+))?", text)
        if said is None:
            forms = "'clicked', 'rating>=4' or 'event=cart,buy'"
            raise ArgumentError(f"the task is {text!r}, but must be like {forms}")
        if said[4]:
            return cls(said[1], "=", {x.strip(): id_of(x.strip()) for x in said[4].split(",")})
        return cls(said[1], said[2] or "", float(said[3] or 0))

    def labels(self, log: Log) -> Tensor:
        """0 or 1 for each event, or NaN if its number is missing."""
        if self.sign == "=":
            ids = log.ids[self.column]
            if absent := [text for text, x in self.operand.items() if x not in ids]:
                raise LogError(f"{self.column} is never {absent[0]!r}")
            return torch.isin(ids, torch.tensor([*self.operand.values()])).float()
        x = log.numbers[self.column]
        if not self.sign and (odd := x[(x != 0) & (x != 1) & ~x.isnan()]).numel():
            advice = f"give a task like '{self.column}>={odd[0]:g}'"
            raise LogError(f"{self.column} has {odd[0]:g}, but must be 0 or 1; {advice}")
        compare = {">=": x.ge, "<=": x.le, "<": x.lt}.get(self.sign, x.gt)
        return compare(self.operand).float().masked_fill(x.isnan(), torch.nan)


@dataclass(frozen=True, kw_only=True)
class Columns:
    """Each is a column's name.

    Args:
        action: what the user did, as an id.
        tasks: what a ranker predicts, like `"clicked"`, `"rating>=4"` or `"event=cart,buy"`.
        ids, numbers: the features, each with whose it is: `"item"`, `"event"` or `"user"`.
    """

    action: str | None = None
    tasks: Sequence[str] = ()
    ids: Mapping[str, str] = field(default_factory=dict)
    numbers: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        answers = {self.action, *(Task.of(text).column for text in self.tasks)}
        features = [*self.ids.items(), *self.numbers.items()]
        for column, kind in features:
            if kind not in KINDS:
                raise ArgumentError(f"{column} is a feature of {kind!r}, but needs one of {KINDS}")
            if kind != "event" and column in answers:
                raise ArgumentError(f"{column} tells what the user did, so is a feature of events")
        require_distinct([(name_of(column), kind) for column, kind in features])

    def to_read(self) -> dict[str, Any]:
        """As `read_log` takes them."""
        tasks = [*map(Task.of, self.tasks)]
        ids = [*filter(None, [self.action]), *self.ids, *(t.column for t in tasks if t.sign == "=")]
        return {"ids": ids, "numbers": [*self.numbers, *(t.column for t in tasks if t.sign != "=")]}

    def of(self, log: Log, kind: str) -> dict[str, Tensor]:
        """That kind's features, by the names that a model has for them."""
        ids = {name_of(n): log.ids[n] for n, own in self.ids.items() if own == kind}
        numbers = (n for n, own in self.numbers.items() if own == kind)
        return ids | {name_of(n): log.numbers[n].float() for n in numbers}


def name_of(column: str) -> str:
    name = re.sub(r"[^a-z0-9]+", "_", column.lower()).strip("_")
    return name if name[:1].isalpha() else f"x{name}"


class Scalar(nn.Module):
    """A number as a vector. It is standardised and its tails are drawn in. NaN has its own."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, values: Tensor, width: int) -> None:
        super().__init__()
        known = values[values.isfinite()].double()
        self.register_buffer("mean", known.mean().nan_to_num().float())
        deviation = known.std(correction=0).nan_to_num().float() if len(known) else self.mean
        self.register_buffer("deviation", deviation.masked_fill(deviation == 0, 1))
        self.linear = nn.Linear(2, width, bias=False)
        nn.init.uniform_(self.linear.weight, -0.02, 0.02)

    def forward(self, x: Tensor) -> Tensor:
        standard, is_known = ((x - self.mean) / self.deviation).asinh(), x.isfinite()
        return self.linear(torch.stack([standard.where(is_known, 0), (~is_known).to(x.dtype)], 1))


def table_for(values: Tensor, width: int) -> nn.Module:
    if values.is_floating_point():
        return Scalar(values, width)
    return DynamicEmbedding(width, 2 * len(values.unique()), lr=0.05, init_bound=0.02)
