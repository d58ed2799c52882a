"""Finds the fastest right configuration of each kernel that some workloads launch."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from opsreg.errors import TuningError
from opsreg.kernels import tables
from opsreg.kernels.tables import Config, Tunable
from opsreg.targets import Target
from opsreg.testing import simulation
from opsreg.testing.simulation import Launch
from opsreg.tuning.building import Builder
from opsreg.tuning.calls import Workload

Timer = Callable[[Sequence[Launch], int], float]

_FINALISTS, _FIRST_REPEATS, _FINAL_REPEATS = 4, 3, 25


@dataclass
class Candidate:
    config: Config
    builds: list[Future[str | None]] = field(default_factory=list)
    times: list[float] = field(default_factory=list)
    """In ms, for each workload."""
    rejection: str | None = None

    @property
    def time(self) -> float:
        """Every workload counts alike, so that the largest does not decide."""
        return statistics.geometric_mean(self.times)


@dataclass
class Search:
    """One entry of the table. The first candidate is the configuration in force."""

    tunable: Tunable
    key: Mapping[str, Any]
    workloads: list[Workload] = field(default_factory=list)
    candidates: list[Candidate] = field(default_factory=list)

    def __str__(self) -> str:
        return f"{self.tunable.name} for {tables.key_text(self.key)}"


def prepare(workloads: Sequence[Workload], target: Target, builder: Builder) -> list[Search]:
    """Lists the searches, and starts compiling all their candidates."""
    searches: dict[str, Search] = {}
    for workload in workloads:
        for search in _entries_read_by(workload):
            known = searches.setdefault(str(search), search).workloads
            known += [] if workload in known else [workload]
    for search in searches.values():
        current = search.tunable.choose(target, **search.key)
        others = (config for config in search.tunable.candidates(search.key) if config != current)
        search.candidates = [Candidate(config) for config in (current, *others)]
        for candidate in search.candidates:
            for workload in search.workloads:
                with simulation.recorded(launching=False) as launches:
                    _run(search, candidate, workload, launches)
                candidate.builds += builder.start(launches)
    return list(searches.values())


def conclude(search: Search, timer: Timer) -> Candidate:
    """Checks and times each candidate. The best few are timed again, with the current one."""
    for candidate in search.candidates:
        candidate.rejection = next(filter(None, (b.result() for b in candidate.builds)), None)
    current = search.candidates[0]
    if current.rejection:
        raise TuningError(
            f"{search} is set to {current.config}, which cannot run: {current.rejection}"
        )
    _time(search, search.candidates, timer, _FIRST_REPEATS)
    ranked = sorted((c for c in search.candidates[1:] if not c.rejection), key=lambda c: c.time)
    finalists = [current, *ranked[:_FINALISTS]]
    _time(search, finalists, timer, _FINAL_REPEATS)
    return min((c for c in finalists if not c.rejection), key=lambda c: c.time)


def _entries_read_by(workload: Workload) -> list[Search]:
    read: list[Search] = []
    with (
        tables.choosing(lambda *entry: read.append(Search(*entry))),
        simulation.recorded(launching=False),
    ):
        workload.run()
    return read


def _time(search: Search, candidates: list[Candidate], timer: Timer, repeats: int) -> None:
    for candidate in candidates:
        candidate.times = []
    for workload in search.workloads:
        expected = None
        for candidate in (c for c in candidates if not c.rejection):
            with simulation.recorded() as launches, simulation.poisoned_memory():
                results, own = _run(search, candidate, workload, launches)
            launches.clear()
            expected = expected or results
            if candidate is candidates[0] or all(map(_agrees, results, expected)):
                candidate.times.append(timer(own, repeats))
            else:
                candidate.rejection = "wrong"


def _run(
    search: Search, candidate: Candidate, workload: Workload, launches: list[Launch]
) -> tuple[list[Tensor], list[Launch]]:
    """The results, and the launches from each choice of the candidate up to its kernel's."""
    starts = []

    def choose(tunable: Tunable, key: Mapping[str, Any]) -> Config | None:
        if tunable is not search.tunable or key != search.key:
            return None
        starts.append(len(launches))
        return candidate.config

    with tables.choosing(choose):
        results = workload.run()
    kernels = [launch.kernel for launch in launches]
    if any(search.tunable.kernel not in kernels[start:] for start in starts):
        raise TuningError(f"a launcher asks for {search}, but does not then launch that kernel")
    ends = (kernels.index(search.tunable.kernel, start) + 1 for start in starts)
    return results, [
        x for start, end in zip(starts, ends, strict=True) for x in launches[start:end]
    ]


def _agrees(got: Tensor, expected: Tensor) -> bool:
    """Tiles change only the order of float32 sums, so results differ by a few roundings."""
    if not got.is_floating_point() or not got.numel():
        return torch.equal(got, expected)
    step = max(torch.finfo(got.dtype).eps, 2**-12)
    got, expected = (x.float() if x.itemsize == 1 else x for x in (got, expected))
    return bool((got - expected).abs().max() <= 4 * step * expected.abs().max())
