"""Replays a function of tensors as straight-line Python that allocates and launches.

The paths that calls have taken form a tree, whose forks are comparisons of sizes. A new token count
follows a known path, and only a new class of size has to be recorded.
"""

import functools
import re
import textwrap
import threading
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from opsreg import _torch
from opsreg.launching.binaries import is_unwatched
from opsreg.launching.recording import Line, Miss, Path, Recorder

_MOST_PATHS = 32
_TENSOR_FACTS = "{0}.dtype, {0}.device, {0}.ndim, {0}.requires_grad, "
_VARIABLE = re.compile(r"\b(?:[tn]\d+|direct)\b")

_used: "weakref.WeakSet[Replay]" = weakref.WeakSet()
"""Those that have anything to forget."""
_suspensions: list[None] = []
_lock = threading.Lock()


def facts(values: Collection[Any]) -> tuple[Any, ...]:
    """What all calls of one `Replay` must share: everything but sizes, strides and numbers."""
    return _reader_of_facts(*map(type, values))(*values)


@functools.cache
def _reader_of_facts(*kinds: type) -> Callable[..., tuple[Any, ...]]:
    """It is generated, to spare every eager call a loop over its arguments."""
    forms = {int: "", float: "", type(None): "", torch.Size: "len({0}), ", list: "tuple({0}), "}
    names, parts = [f"x{n}" for n in range(len(kinds))], ""
    for name, kind in zip(names, kinds, strict=True):
        form = _TENSOR_FACTS if issubclass(kind, torch.Tensor) else forms.get(kind, "{0}, ")
        parts += form.format(name)
    return eval(f"lambda {', '.join(names)}: (kinds, {parts})", {"kinds": object()})


class Replay:
    """Call `run` in place of `function`, which takes a dict of arguments.

    The function must depend on nothing else, and have no effects but torch's calls and launches.
    With `checks_only` it has none at all, and gives a constant.
    """

    def __init__(self, function: Callable[[Any], Any], *, checks_only: bool = False) -> None:
        self._function, self._checks_only = function, checks_only
        self._patience = 1000
        self.forget()

    def forget(self, wait: float = 1) -> None:
        """The first call is not recorded, as many are never repeated."""
        self.run: Callable[[Mapping[Any, Any]], Any] = self._unprepared
        self._wait = wait
        self._paths: list[Path] = []
        self._scope: dict[str, Any] = {"is_unwatched": is_unwatched, "stream_of": _torch.raw_stream}

    def _unprepared(self, arguments: Mapping[Any, Any]) -> Any:
        if self._wait <= 0 and not _suspensions:
            return self._record(arguments, None)
        result = self._function(arguments)
        with _lock:
            self._wait -= 1
            _used.add(self)
        return result

    def _record(self, arguments: Mapping[Any, Any], miss: Miss | None) -> Any:
        scope = self._scope
        try:
            result, path = Recorder(scope, miss, self._checks_only).run(self._function, arguments)
        except Exception:
            if not self._checks_only:
                raise
            result, path = self._function(arguments), None  # A true fault is raised again.
        with _lock:
            _used.add(self)
            if path is None or len(self._paths) == _MOST_PATHS:  # Recording would not pay.
                self.forget(self._patience)
                self._patience *= 4
            elif scope is self._scope and not _suspensions:
                self._paths.append(path)
                self._compile()
        return result

    def _compile(self) -> None:
        paths = list(self._paths)
        lines = [Line("direct = is_unwatched()", sets=("direct",)), *_tree(paths, paths, 0)]
        body = textwrap.indent("\n".join(_without_spare(lines)), "    ")
        source, defined = f"def replay(arguments):\n{body}\n", dict[str, Any]()
        exec(compile(source, "<replay>", "exec"), self._scope, defined)
        replay = defined["replay"]

        def run(arguments: Mapping[Any, Any]) -> Any:
            if type(result := replay(arguments)) is not _Stop:
                return result
            return self._record(arguments, Miss(paths[result[0]], *result[1:]))

        self._scope["Stop"], self.run = _Stop, run


class _Stop(tuple[Any, ...]):
    """The number of a path, how many of its guards held, and the replay's variables."""


def _tree(every: list[Path], paths: list[Path], depth: int) -> Iterator[Line]:
    """The lines from guard `depth` on, of paths that agree until then."""
    stretches = {id(path): _stretches(path) for path in paths}
    while True:
        lines, guard = stretches[id(paths[0])][depth]
        yield from lines
        if guard is None:
            return
        forks: dict[Any, list[Path]] = {}
        for path in paths:
            forks.setdefault(stretches[id(path)][depth][1], []).append(path)
        paths = forks.pop(guard)
        for condition, others in forks.items():
            yield Line(f"if {condition}:")
            for line in _tree(every, others, depth + 1):
                yield line._replace(text=textwrap.indent(line.text, "    "))
        number = next(n for n, path in enumerate(every) if path is paths[0])
        yield Line(f"if not ({guard}): return Stop(({number}, {depth}, locals()))")
        depth += 1


def _stretches(path: Path) -> list[tuple[list[Line], str | None]]:
    """The lines before each guard, with it, and then the last lines."""
    stretches, lines = list[tuple[list[Line], str | None]](), list[Line]()
    for line in path.lines:
        if line.is_guard:
            stretches.append((lines, line.text))
            lines = []
        else:
            lines.append(line)
    return [*stretches, (lines, None)]


def _without_spare(lines: list[Line]) -> list[str]:
    kept, read = [], set[str]()
    for line in reversed(lines):
        if line.sets is None or not read.isdisjoint(line.sets):
            kept.append(line.text)
            read.update(_VARIABLE.findall(line.text))
    return kept[::-1]


def forget() -> None:
    """For when something has changed that launchers read, such as a tuning table."""
    with _lock:
        for replay in list(_used):
            replay.forget()
        _used.clear()


@contextmanager
def suspended() -> Iterator[None]:
    """In the block, and on every thread, launchers run as they are written."""
    _suspensions.append(None)
    forget()
    try:
        yield
    finally:
        _suspensions.pop()


def is_suspended() -> bool:
    return bool(_suspensions)
