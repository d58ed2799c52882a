"""A ranker's request on the host, checked and divided by user."""

from typing import Any, NamedTuple

import numpy
from torch import Tensor

from opsreg.errors import ArgumentError
from opsreg.nn.cached_scorer import Layout, Limits
from opsreg.nn.features import ANY_ID
from opsreg.nn.inputs import check_times
from opsreg.ops.expect import INTEGERS, Shapes

Ids = Any
"""A NumPy array of one axis."""

NO_IDS = numpy.zeros(0, numpy.int64)


class History(NamedTuple):
    context: Ids
    events: Ids
    """Each event's item, then its action: an id for each token."""
    times: Ids
    """One for each event, or none if the ranker has no time bias."""

    @property
    def tokens(self) -> int:
        return len(self.context) + len(self.events)

    def copy(self) -> "History":
        return History(self.context.copy(), self.events.copy(), self.times.copy())

    def shared_with(self, other: "History", context: int) -> "History":
        """The leading part whose keys and values are the same in both.

        Context tokens see all of a history, so with any, a change anywhere changes every key.
        """
        length = min(len(self.events), len(other.events))
        differs = self.events[:length] != other.events[:length]
        if len(self.times):
            differs[::2] |= self.times[: length // 2] != other.times[: length // 2]
        if length and differs[first := int(differs.argmax())]:
            length = first // 2 * 2
        events = self.events[:length]
        if context or len(self.context) or len(other.context):
            same = len(events) == len(self.events) == len(other.events)
            return self if same and numpy.array_equal(self.context, other.context) else NOTHING
        return History(NO_IDS, events, self.times[: length // 2])


NOTHING = History(NO_IDS, NO_IDS, NO_IDS)

_AXES = {
    **dict.fromkeys(("user_ids", "lengths", "num_candidates", "context_lengths"), "batch"),
    **dict.fromkeys(("item_ids", "action_ids", "timestamps"), "events"),
    **dict.fromkeys(("candidate_ids", "candidate_timestamps"), "candidates"),
    "context_ids": "contexts",
}
_OPTIONAL = ("context_ids", "context_lengths", "timestamps", "candidate_timestamps")


class Request(NamedTuple):
    users: list[int]
    histories: list[History]
    candidate_ids: Ids
    num_candidates: Ids
    candidate_timestamps: Ids

    def ids(self) -> tuple[Ids, Ids]:
        """All its histories' items, and their contexts."""
        items = [history.events[::2] for history in self.histories]
        contexts = [history.context for history in self.histories]
        return numpy.concatenate([NO_IDS, *items]), numpy.concatenate([NO_IDS, *contexts])

    def histories_of(self, items: Ids, contexts: Ids) -> list[History]:
        """With these in place of `ids()`."""
        histories = [history.copy() for history in self.histories]
        for context, events, _ in histories:
            context[:], contexts = contexts[: len(context)], contexts[len(context) :]
            events[::2], items = items[: len(events) // 2], items[len(events) // 2 :]
        return histories


def read_request(layout: Layout, **given: Tensor | None) -> Request:
    """Raises for whatever the ranker would refuse."""
    limits = layout.limits
    check_times(layout.is_timed, given["timestamps"], given["candidate_timestamps"])
    if (given["context_ids"] is None) != (given["context_lengths"] is None):
        raise ArgumentError("context_ids and context_lengths must be given together")
    if given["context_ids"] is not None and not limits.contexts:
        raise ArgumentError("context_ids is given, but the model was built with contexts=0")
    shapes, ids = Shapes(), dict[str, Ids]()
    for name, x in given.items():
        if not isinstance(x, Tensor):
            if x is None and name in _OPTIONAL:
                continue
            raise ArgumentError(f"{name} is of type {type(x).__name__}, but must be a Tensor")
        shapes.expect(name, x, _AXES[name], INTEGERS)
        ids[name] = x.cpu().long().numpy()
    ids = dict.fromkeys(_OPTIONAL, NO_IDS) | {"context_lengths": 0 * ids["lengths"]} | ids
    _check_values(limits, ids)

    def divided(values: Ids, lengths: Ids) -> list[Ids]:
        ends = lengths.cumsum().tolist()
        return [values[start:end] for start, end in zip([0, *ends], ends, strict=False)]

    events = numpy.stack([ids["item_ids"], ids["action_ids"]], 1).ravel()
    contexts = divided(ids["context_ids"], ids["context_lengths"])
    times = divided(ids["timestamps"], ids["lengths"])
    histories = list(map(History, contexts, divided(events, 2 * ids["lengths"]), times))
    return Request(ids["user_ids"].tolist(), histories, *(ids[x] for x in Request._fields[2:]))


def _check_values(limits: Limits, ids: dict[str, Ids]) -> None:
    def within(name: str, values: Ids, most: int, what: str) -> None:
        unsigned = values.view(numpy.uint64)  # Which makes a negative one too large.
        if len(values) and int(unsigned[unsigned.argmax()]) > most:
            at = numpy.flatnonzero((values < 0) | (values > most))[0]
            raise ArgumentError(f"{name}[{at}] is {values[at]}, but must be 0 to {what}, {most}")

    within("action_ids", ids["action_ids"], limits.actions - 1, "the table's last row")
    for name, counts, rows in (
        ("item_ids", "lengths", limits.items),
        ("candidate_ids", "num_candidates", limits.items),
        ("context_ids", "context_lengths", limits.contexts),
    ):
        if rows != ANY_ID:
            within(name, ids[name], rows - 1, "the table's last row")
        within(counts, ids[counts], len(ids[name]), f"the size of {name}")
        if (total := ids[counts].sum()) != len(ids[name]):
            raise ArgumentError(f"{counts} sums to {total}, but {name} has {len(ids[name])}")
    tokens = ids["context_lengths"] + 2 * ids["lengths"] + ids["num_candidates"]
    within("the length of sequence", tokens, limits.max_len, "max_len")
