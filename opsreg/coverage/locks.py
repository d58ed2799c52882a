"""A record of a report's routes and breaks, with no line numbers, and what has got worse since."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from opsreg import _files, targets
from opsreg.coverage.results import FUSED, MODES, OpCall, Report, any_layer
from opsreg.errors import ArgumentError
from opsreg.registry.entry import ENTRIES, REFERENCE

FORMAT = 1
_LARGEST = 2**24
_KINDS = {"graph_breaks": "graph break", "blockers": "blocker"}
_CALL = {"op": str, "module": str, "count": int} | dict.fromkeys(MODES, str)
_FINDING = {"file": str, "function": str, "code": str, "kind": str}

Lock = dict[str, Any]


def of(report: Report) -> Lock:
    counts = Counter(
        (call.op, any_layer(call.module), *(call.decisions[mode].route for mode in MODES))
        for call in _every(report.calls)
    )
    calls = [
        {"op": op, "module": module, "count": count, **dict(zip(MODES, routes, strict=True))}
        for (op, module, *routes), count in sorted(counts.items())
    ]
    lock = {"format": FORMAT, "target": report.target, "train": report.train, "calls": calls}
    for kind in _KINDS:
        rows = sorted(_row(finding) for finding in getattr(report, kind))
        lock[kind] = [dict(zip(_FINDING, row, strict=True)) for row in rows]
    return lock


def write(path: Path, lock: Lock) -> None:
    """With a line for each entry."""

    def text(value: Any) -> str:
        if not isinstance(value, list) or not value:
            return json.dumps(value)
        return "[\n" + ",\n".join(f"    {json.dumps(entry)}" for entry in value) + "\n  ]"

    fields = ",\n".join(f'  "{name}": {text(value)}' for name, value in lock.items())
    _files.write(path, f"{{\n{fields}\n}}\n", "the lock", ArgumentError)


def read(path: Path) -> Lock:
    data = _files.read(path, _LARGEST, "the lock", ArgumentError)
    try:
        lock = json.loads(data)
        _require("the file", lock, {"format": int})
        if lock["format"] != FORMAT:
            raise ValueError(f"its format is {lock['format']}, but this opsreg reads {FORMAT}")
        lists = {"calls": _CALL} | dict.fromkeys(_KINDS, _FINDING)
        _require("the file", lock, {"target": str, "train": bool} | dict.fromkeys(lists, list))
        targets.named(lock["target"])
        for name, fields in lists.items():
            for index, entry in enumerate(lock[name]):
                _require(f"{name}[{index}]", entry, fields)
    except (ValueError, RecursionError) as error:
        raise ArgumentError(
            f"the lock {path} cannot be used: {error}. Restore it, or write it again with --lock"
        ) from None
    return lock


def regressions(lock: Lock, report: Report) -> list[str]:
    """The lines of a diff. More layers, fewer layers and better routes are no regression."""
    now = of(report)
    sources: dict[Any, dict[str, None]] = defaultdict(dict)
    for call in _every(report.calls):
        sources[call.op, any_layer(call.module)][call.source] = None
    lines = []
    for (op, module), falls in _falls(lock["calls"], now["calls"]).items():
        at = "".join([f" in {module}" * bool(module), *(f" at {s}" for s in sources[op, module])])
        lines.append(f"{op}{at}")
        lines.append("- " + ", ".join(f"{mode}: {was}" for mode, was, _ in falls))
        lines.append("+ " + ", ".join(f"{mode}: {route}" for mode, _, route in falls))
        lines += _reasons(report, op, module)
    for kind, name in _KINDS.items():
        locked = [tuple(entry[field] for field in _FINDING) for entry in lock[kind]]
        new = list(getattr(report, kind))
        # A known one may have had its line edited, its function renamed or its message reworded.
        for fields in ((0, 1, 2, 3), (0, 1, 2), (0, 1, 3), (2, 3)):
            for one in list(new):
                same = (row for row in locked if all(row[n] == _row(one)[n] for n in fields))
                if (row := next(same, None)) is not None:
                    locked.remove(row)
                    new.remove(one)
        lines += (f"+ {name} at {one.source}: {one.reason}" for one in new)
    return lines


def _falls(locked: list[Any], now: list[Any]) -> dict[tuple[str, str], list[tuple[str, str, str]]]:
    """By op and module: the mode, the kernel that was left, and the route that took its place."""

    def routes(rows: list[Any], mode: str) -> Counter[str]:
        return sum((Counter({row[mode]: row["count"]}) for row in rows), Counter())

    falls: dict[tuple[str, str], list[tuple[str, str, str]]] = defaultdict(list)
    for op, module in dict.fromkeys((row["op"], row["module"]) for row in (*now, *locked)):
        before, after = ([row for row in rows if row["op"] == op] for rows in (locked, now))
        gone = [row for row in before if all(row["module"] != other["module"] for other in after)]
        for mode in MODES:
            was, has = (
                routes([r for r in rows if r["module"] == module], mode) for rows in (before, after)
            )
            if was:
                left = (was - has) or (Counter() if REFERENCE in was else was)
                taken = list(has - was) if after else ["not called"]
            else:  # A renamed module is held to those that are gone, and a new one to the others.
                left = routes(gone or before, mode)
                taken = [name for name in has if name not in left]
            kernels = [name for name in left if name not in (REFERENCE, FUSED)]
            worse = [name for name in taken if name not in (FUSED, *kernels, *_ahead(op, kernels))]
            if kernels and worse:
                falls[op, module].append((mode, ", ".join(kernels), ", ".join(worse)))
    return falls


def _ahead(op: str, kernels: list[str]) -> list[str]:
    """The routes that the op prefers to these, such as one that a later release has added."""
    routes = ENTRIES[op].routes if op in ENTRIES else []
    return routes[: min((routes.index(name) for name in kernels if name in routes), default=0)]


def _reasons(report: Report, op: str, module: str) -> list[str]:
    calls = (c for c in _every(report.calls) if (c.op, any_layer(c.module)) == (op, module))
    decisions = (decision for call in calls for decision in call.decisions.values())
    reasons = (
        one for d in decisions for one in d.objections or ["pinned"] * (d.reason == "pinned")
    )
    return list(dict.fromkeys(f"  {reason}" for reason in reasons))


def _row(finding: Any) -> tuple[str, ...]:
    kind = finding.reason.partition(": ")[0].partition("\n")[0]
    return finding.source.rpartition(":")[0], finding.function, finding.code, kind


def _every(calls: tuple[OpCall, ...]) -> Iterator[OpCall]:
    for call in calls:
        yield call
        yield from _every(call.inner)


def _require(what: str, entry: Any, fields: dict[str, Any]) -> None:
    if not isinstance(entry, dict):
        raise ValueError(f"{what} holds {type(entry).__name__}, but must hold an object")
    for name, kind in fields.items():
        if type(entry.get(name)) is not kind:
            raise ValueError(f'{what} needs "{name}", of type {kind.__name__}')
