"""The report's content as plain text in tables."""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy

from opsreg.coverage.results import MODES

MEASURES = {"calls": "op calls", "flops": "estimated FLOPs", "time": "measured time"}
FINDINGS = {
    "blockers": "What blocks export or a Python-free package",
    "graph_breaks": "Graph breaks",
    "specialized": "Dynamic dimensions that got specialised",
    "host_syncs": "Host synchronisations",
    "fallbacks": "Left by Inductor to ATen",
    "rewrites": "Formulas that can be rewritten",
    "opaque": "Routes that the compiler cannot see into",
}
_LABELS = {"graph_breaks": "graph break: ", "fallbacks": "Inductor leaves to ATen: "}
_MOST_ESTIMATES = 6
_WORTH_DENYING = {
    "blockers": "blockers",
    "graph_breaks": "graph breaks",
    "host_syncs": "host synchronisations",
}

Data = dict[str, Any]
"""A report's JSON."""


class Section(NamedTuple):
    title: str
    headers: tuple[str, ...]
    rows: list[tuple[str, ...]]


def title(data: Data) -> str:
    return f"Routes on {data['target']}, for {'training' if data['train'] else 'inference'}"


def sections(data: Data) -> list[Section]:
    """Those that have any rows."""
    every = [coverage(data), ranking(data), calls(data), objections(data), *findings(data)]
    every.append(timings(data) if data["timings"] else estimates(data))
    return [section for section in every if section.rows]


def closing(data: Data) -> list[str]:
    lines = [] if data["calls"] else ["The model calls no registry op."]
    if stopped := data["stopped"]:
        lines.append(plain(f"The model's run ended early, at {stopped}."))
    if absent := [name for kind, name in _WORTH_DENYING.items() if not data[kind]]:
        lines.append(f"None found{' up to there' * bool(stopped)}: {', '.join(absent)}.")
    return [*lines, *map(plain, data["notes"])]


def ranking(data: Data) -> Section:
    rows = [
        (
            _ms(one["ms"]),
            one["source"],
            f"{_LABELS.get(one['kind'], '')}{one['reason']}"
            + f" ({one['count']} times)" * (one["count"] > 1),
            one["remedy"],
        )
        for one in data["ranked"]
    ]
    title = "What to do next, by estimated time saved"
    return _section(title, ("ms", "source", "what", "remedy"), rows)


def estimates(data: Data) -> Section:
    total = sum(one["ms"] for one in data["estimates"])
    rows = [
        (_short(one["op"]), one["source"], _ms(one["ms"]), share(one["ms"], total))
        for one in data["estimates"][:_MOST_ESTIMATES]
    ]
    title = f"The heaviest kernels, of an estimated {_ms(total)} ms in eager code"
    return _section(title, ("call", "source", "ms", "share"), rows)


def _ms(ms: float) -> str:
    """To two digits, which is more than an estimate has."""
    return numpy.format_float_positional(ms, 2, fractional=False, trim="-")


def coverage(data: Data) -> Section:
    def cell(measure: str, parts: dict[str, float] | None) -> str:
        if parts is None:
            return ""
        total = sum(parts.values())
        return (
            f"{parts['kernel']:.0f} of {total:.0f}"
            if measure == "calls"
            else share(parts["kernel"], total)
        )

    rows = [
        (f"by {MEASURES[measure]}", *(cell(measure, modes.get(mode)) for mode in MODES))
        for measure, modes in data["coverage"].items()
    ]
    return _section("On kernels", ("measure", *MODES), rows)


def calls(data: Data) -> Section:
    def row(call: Data) -> tuple[str, ...]:
        shapes = ", ".join(f"{name} {shape}" for name, shape in call["shapes"].items())
        return (
            name_of(call), call["module"], call["source"], str(call["count"]),
            *call["routes"].values(), share(call["flops"], data["flops"]), shapes,
        )  # fmt: skip

    headers = ("op", "module", "source", "calls", *MODES, "FLOPs", "shapes")
    return _section("Op calls", headers, list(map(row, data["calls"])))


def objections(data: Data) -> Section:
    """Calls that were passed over for one reason share a row."""
    places: dict[tuple[str, ...], dict[str, None]] = {}
    for call in data["calls"]:
        for one in call["objections"]:
            key = (
                one["kernel"],
                ", ".join(one["modes"]),
                one["verdict"],
                one["reason"],
                one["remedy"],
            )
            places.setdefault(key, {})[f"{_short(call['op'])} at {call['source']}"] = None
    rows = [(*key, ", ".join(at)) for key, at in places.items()]
    return _section(
        "Kernels passed over", ("kernel", "modes", "verdict", "reason", "remedy", "calls"), rows
    )


def findings(data: Data) -> list[Section]:
    headers = ("source", "code", "what", "remedy", "times")
    keys = ("source", "code", "reason", "remedy", "count")
    return [
        _section(heading, headers, [tuple(str(one[key]) for key in keys) for one in data[kind]])
        for kind, heading in FINDINGS.items()
    ]


def timings(data: Data) -> Section:
    total = sum(one["ms"] for one in data["timings"])
    rows = [
        (
            _short(t["op"]),
            t["source"],
            t["route"] or "torch",
            f"{t['ms']:.3f}",
            share(t["ms"], total),
        )
        for t in data["timings"]
    ]
    return _section("Time, worst first", ("call", "source", "route", "ms", "share"), rows)


def name_of(call: Data) -> str:
    inside = f" in {_short(call['within'])}" if call["within"] else ""
    return f"{_short(call['op'])}{' + backward' * call['backward']}{inside}"


def share(part: float, total: float) -> str:
    """Only none is 0%, and only all is 100%."""
    if not 0 < part < total:
        return "100%" if part else "0%"
    return f"{min(max(part / total, 0.001), 0.999):.1%}"


def plain(text: str) -> str:
    """On one line, with no character that a terminal would obey."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]", " ", text)


def _short(op: str) -> str:
    return op.removeprefix("opsreg::")


def _section(title: str, headers: tuple[str, ...], rows: Iterable[tuple[str, ...]]) -> Section:
    return Section(title, headers, [tuple(map(plain, row)) for row in rows])
