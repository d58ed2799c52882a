"""The report as data, and as JSON."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any, get_args

from opsreg.registry.call import Mode
from opsreg.registry.entry import REFERENCE
from opsreg.registry.routing import Decision

FORMAT = 1
MODES: tuple[Mode, ...] = get_args(Mode)
FUSED = "fused"
"""The route of a call inside a reference, in a mode where the outer op takes its kernel."""
KINDS: tuple[str, ...] = (
    "graph_breaks",
    "blockers",
    "host_syncs",
    "specialized",
    "fallbacks",
    "rewrites",
)
KINDS += ("opaque", "advice")


@dataclass(frozen=True)
class OpCall:
    op: str
    source: str
    decisions: dict[str, Decision]
    """By mode: `"eager"`, `"compile"` and `"export"`."""
    module: str = ""
    shapes: Mapping[str, str] = field(default_factory=dict)
    flops: float = 0
    backward: bool = False
    inner: tuple["OpCall", ...] = ()
    """The op calls of its reference, if that is its route in some mode."""


@dataclass(frozen=True)
class Finding:
    source: str
    reason: str
    remedy: str = ""
    function: str = ""
    code: str = ""
    count: int = 1
    ms: float = field(default=0, compare=False)
    """The time that mending it might save in one run, over all its `count` times."""


@dataclass(frozen=True)
class Timing:
    op: str
    source: str
    route: str | None
    """None for what is no registry op."""
    ms: float


@dataclass(frozen=True)
class Report:
    calls: tuple[OpCall, ...]
    """Every call that the model makes, in order."""
    target: str = ""
    train: bool = False
    flops: float = 0
    graph_breaks: tuple[Finding, ...] = ()
    blockers: tuple[Finding, ...] = ()
    host_syncs: tuple[Finding, ...] = ()
    specialized: tuple[Finding, ...] = ()
    fallbacks: tuple[Finding, ...] = ()
    rewrites: tuple[Finding, ...] = ()
    timings: tuple[Timing, ...] = ()
    notes: tuple[str, ...] = ()
    """What the report assumed or could not see."""
    opaque: tuple[Finding, ...] = ()
    advice: tuple[Finding, ...] = ()
    estimates: tuple[Timing, ...] = ()
    """Of each line's kernels in eager code, worst first."""
    stopped: str = ""
    """How far the model's run got, if not to its end."""

    @property
    def ranked(self) -> list[tuple[str, Finding]]:
        """The findings that cost time, the worst first, each with its kind."""
        every = ((kind, one) for kind in KINDS for one in getattr(self, kind) if one.ms > 0)
        return sorted(every, key=lambda pair: -pair[1].ms)

    def as_json(self) -> dict[str, Any]:
        """With the calls grouped over repeated layers."""
        return {
            "format": FORMAT,
            "target": self.target,
            "train": self.train,
            "flops": self.flops,
            "coverage": self._coverage(),
            "calls": _grouped(self.calls),
            **{kind: [asdict(one) for one in getattr(self, kind)] for kind in KINDS},
            "ranked": [asdict(one) | {"kind": kind} for kind, one in self.ranked],
            "estimates": [asdict(timing) for timing in self.estimates],
            "stopped": self.stopped,
            "timings": [asdict(timing) for timing in self.timings],
            "notes": list(self.notes),
        }

    def _coverage(self) -> dict[str, dict[str, dict[str, float]]]:
        """By measure and mode: how much is on kernels, on references, and in no registry op."""

        def split(amounts: Iterable[tuple[str | None, float]]) -> dict[str, float]:
            totals = dict.fromkeys(("kernel", REFERENCE, "other"), 0.0)
            for route, amount in amounts:
                totals["other" if route is None else route if route == REFERENCE else "kernel"] += (
                    amount
                )
            return totals

        other = None, self.flops - sum(call.flops for call in self.calls)
        coverage = {
            "calls": {m: split((r, 1) for r, _ in _running(self.calls, m)) for m in MODES},
            "flops": {m: split([*_running(self.calls, m), other]) for m in MODES},
        }
        if self.timings:
            coverage["time"] = {"eager": split((t.route, t.ms) for t in self.timings)}
        return coverage  # type: ignore[return-value]


def counted(findings: Iterable[Finding]) -> tuple[Finding, ...]:
    times: dict[Finding, list[float]] = {}
    for finding in findings:
        times.setdefault(finding, []).append(finding.ms)
    return tuple(replace(one, count=len(own), ms=sum(own)) for one, own in times.items())


def any_layer(module: str) -> str:
    return re.sub(r"(?<![^.])\d+(?![^.])", "*", module)


def _running(calls: Iterable[OpCall], mode: str) -> Iterator[tuple[str, float]]:
    """The route and the own FLOPs of each call that is made in this mode."""
    for call in calls:
        route = call.decisions[mode].route
        inner = call.inner if route == REFERENCE else ()
        yield route, max(call.flops - sum(one.flops for one in inner), 0)
        yield from _running(inner, mode)


def _grouped(calls: Iterable[OpCall], within: str | None = None) -> list[dict[str, Any]]:
    groups: dict[str, list[OpCall]] = {}
    for call in calls:
        key = call.op, call.source, any_layer(call.module), call.shapes, call.decisions
        groups.setdefault(repr((key, call.backward)), []).append(call)
    rows = []
    for first, *rest in groups.values():
        objections: dict[Any, list[str]] = {}
        for mode, decision in first.decisions.items():
            for objection in decision.objections:
                objections.setdefault(objection, []).append(mode)
        repeated = any(call.module != first.module for call in rest)
        rows.append({
            "op": first.op,
            "module": any_layer(first.module) if repeated else first.module,
            "source": first.source,
            "within": within,
            "count": 1 + len(rest),
            "shapes": dict(first.shapes),
            "routes": {mode: decision.route for mode, decision in first.decisions.items()},
            "objections": [asdict(one) | {"modes": modes} for one, modes in objections.items()],
            "backward": first.backward,
            "flops": sum(call.flops for call in (first, *rest)),
        })  # fmt: skip
        rows += _grouped((one for call in (first, *rest) for one in call.inner), first.op)
    return rows
