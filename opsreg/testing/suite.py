"""Which checks run on which routes, samples and dtypes."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from opsreg import _triton, targets
from opsreg.declare import Op
from opsreg.errors import DeclarationError
from opsreg.registry.call import dtype_name, tensors_among
from opsreg.registry.entry import REFERENCE
from opsreg.registry.samples import Maker, draw
from opsreg.testing import (
    compiler_checks,
    eager_checks,
    edges,
    input_checks,
    sharding,
    state_checks,
)
from opsreg.testing.accuracy import NotRun
from opsreg.testing.trial import Trial

Check = Callable[[Trial], None]

_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


class Outcome(NamedTuple):
    op: str
    route: str
    check: str
    case: str
    fault: str
    not_run: str = ""
    """The reason. With neither this nor a fault, the case holds."""


@dataclass(frozen=True)
class Case:
    """One check of one route on one sample.

    `run` raises `AssertionError` on a fault, and `NotRun`, which pytest takes for a skip, if it
    could judge nothing.
    """

    _check: Check
    _trial: Trial
    _obstacle: str = ""

    def __str__(self) -> str:
        t = self._trial
        return f"{t.op.name}-{t.route}-{self._check.__name__}-{t.sample}-{dtype_name(t.dtype)}"

    @property
    def labels(self) -> tuple[str, str, str, str]:
        return self._trial.op.name, self._trial.route, self._check.__name__, str(self)

    def run(self) -> None:
        if self._obstacle:
            raise NotRun(self._obstacle)
        self._check(self._trial)

    def outcome(self) -> Outcome:
        try:
            self.run()
        except NotRun as reason:
            return Outcome(*self.labels, "", str(reason))
        except Exception as error:
            return Outcome(*self.labels, f"{type(error).__name__}: {error}")
        return Outcome(*self.labels, "")


def tabulated(outcomes: Iterable[Outcome]) -> dict[str, list[tuple[str, ...]]]:
    """For each op, a row of its routes and then a row for each check."""
    by_op: dict[str, dict[tuple[str, str], list[Outcome]]] = {}
    for one in outcomes:
        by_op.setdefault(one.op, {}).setdefault((one.check, one.route), []).append(one)

    def cell(own: list[Outcome] | None) -> str:
        if own is None:
            return "-"
        if failed := sum(bool(one.fault) for one in own):
            return f"FAILS {failed}/{len(own)}"
        if (left := sum(bool(one.not_run) for one in own)) == len(own):
            return "not run"
        return f"{len(own) - left} hold, {left} not run" if left else "holds"

    tables = {}
    for op, cells in by_op.items():
        checks, routes = (dict.fromkeys(names) for names in zip(*cells, strict=True))
        rows = [(name, *(cell(cells.get((name, route))) for route in routes)) for name in checks]
        tables[op] = [("check", *routes), *rows]
    return tables


def cases(op: Op[..., Any], *, full: bool = False) -> list[Case]:
    """The op's conformance cases.

    Values, gradients and layouts are checked on every sample. The costly checks take the first
    sample that a route accepts, or with `full` all of them. Only `full` builds packages.
    """
    return [case for route in op.routes for case in _route_cases(op, route, full)]


def check(op: Op[..., Any], *, full: bool = False) -> None:
    """Runs all the op's cases, and raises `AssertionError` with every fault found.

    It raises `NotRun` if a kernel's results could not be judged at all.
    """
    outcomes = [case.outcome() for case in cases(op, full=full)]
    if faults := [f"{one.case}: {one.fault}" for one in outcomes if one.fault]:
        raise AssertionError("\n".join(faults))
    if lines := unjudged(outcomes):
        raise NotRun("\n".join(lines))


def unjudged(outcomes: Sequence[Outcome]) -> list[str]:
    """A line for each kernel whose results were never compared with the reference's."""
    accuracy = [one for one in outcomes if one.check == eager_checks.accuracy.__name__]
    judged = {one[:2] for one in accuracy if not one.not_run}
    left = {one[:2]: one.not_run for one in accuracy if one[:2] not in judged}
    return [f"{op}'s kernel {route!r} was not run: {why}" for (op, route), why in left.items()]


def _route_cases(op: Op[..., Any], route: str, full: bool) -> Iterator[Case]:
    every = list(_trials(op, route))
    runnable = [t for t in every if t.accepts(t.arguments())]
    if not every and _triton.INSTALLED:
        raise DeclarationError(f"{op.name}'s kernel {route!r} accepts none of the op's samples")
    if route != REFERENCE:
        yield from (Case(eager_checks.accuracy, t) for t in runnable)
        for trial in {t.dtype: t for t in reversed(every) if t not in runnable}.values():
            why = ", as Triton's interpreter lacks bfloat16" * (trial.dtype == torch.bfloat16)
            yield Case(eager_checks.accuracy, trial, f"it needs a GPU{why}")
    one_dtype = [t for t in runnable if t.dtype == runnable[0].dtype]
    yield from (Case(eager_checks.fake, t) for t in one_dtype)
    if route == REFERENCE and op._entry.spellings:
        yield from (Case(eager_checks.spellings, t) for t in one_dtype)
    if route == REFERENCE and op._entry.axes:
        yield from (Case(sharding.shards, t) for t in one_dtype)
    for trial in one_dtype if full else one_dtype[:1]:
        yield from (Case(one, trial) for one in _costly_checks(trial, full))
    if runnable and runnable[-1].on_triton and runnable[-1].dtype != runnable[0].dtype:
        narrow = next(t for t in runnable if t.dtype == runnable[-1].dtype)
        yield from (Case(one, narrow) for one in _compiler_checks(narrow, full))
    if not _triton.INTERPRETING:
        simulated = [t for t in every if t.simulated]
        last_dtype = [t for t in simulated if t.dtype == simulated[-1].dtype]
        yield from (
            Case(compiler_checks.builds, t) for t in (simulated if full else last_dtype[:1])
        )
        yield from (Case(edges.edge_builds, t) for t in last_dtype[:1] if full)


def _trials(op: Op[..., Any], route: str) -> Iterator[Trial]:
    """Each sample and dtype that the route accepts on the CPU or on some GPU."""
    has_gpu = torch.cuda.is_available() and not _triton.INTERPRETING
    device, gpu = ("cuda", targets.of(torch.device("cuda"))) if has_gpu else ("cpu", None)
    for dtype in _DTYPES:
        for index, arguments in enumerate(draw(op._entry, Maker(dtype))):
            if dtype != _DTYPES[0] and all(
                x.dtype != dtype for x in tensors_among(arguments).values()
            ):
                continue
            gpus = [gpu] if gpu else [*map(targets.named, compiler_checks.BUILD_TARGETS)]
            trial = Trial(op, route, index, dtype, "cpu", on_triton=False)
            trial = _with_what_it_freezes(trial, arguments, [*gpus, targets.CPU])
            on_gpu = any(trial.accepts(arguments, target=target) for target in gpus)
            if trial.accepts(arguments, target=targets.CPU):
                yield replace(trial, device=device) if on_gpu else trial
            elif on_gpu:
                yield replace(trial, device=device, on_triton=True)


def _with_what_it_freezes(trial: Trial, arguments: Any, cards: list[targets.Target]) -> Trial:
    """A kernel may have no gradient for some tensors."""

    def is_accepted(frozen: Iterable[str]) -> bool:
        own = replace(trial, frozen=frozenset(frozen))
        return any(own.accepts(arguments, target=target) for target in cards)

    every = {*tensors_among(arguments)}
    if is_accepted(()) or not is_accepted(every):
        return trial
    return replace(trial, frozen=frozenset(key for key in every if not is_accepted(every - {key})))


def _costly_checks(trial: Trial, full: bool) -> Iterator[Check]:
    entry, arguments = trial.entry, trial.arguments()
    tensors = tensors_among(arguments).values()
    has_values = all(x.numel() for x in tensors)
    yield from (eager_checks.repeatable, input_checks.bad_arguments)
    if trial.dtype == torch.float32 and has_values:
        yield eager_checks.autocast
    if entry.dropout and trial.dtype == torch.float32 and trial.sample == 0:
        yield eager_checks.dropout
    if entry.jagged or entry.ends:
        yield input_checks.bad_offsets
    if entry.jagged:
        yield input_checks.leaks
    if trial.route == REFERENCE:
        yield compiler_checks.opcheck
    else:
        yield from (eager_checks.strides, state_checks.fresh_values)
        if any(kernel.replay for kernel in trial.kernels):
            yield eager_checks.replays
        if trial.differentiable and any(x.is_floating_point() for x in tensors):
            yield from (eager_checks.fewer_gradients, state_checks.backward)
        if any(isinstance(x, float) and x for x in arguments.values()):
            yield eager_checks.other_floats
        if has_values:
            yield edges.edge_sizes
        if has_values and not entry.jagged:
            yield edges.few_rows
        wide = replace(trial, dtype=torch.float64)
        widened = wide.arguments()
        has_float64 = any(x.dtype == torch.float64 for x in tensors_among(widened).values())
        if has_float64 and wide.accepts(widened):
            yield edges.float64
        if any(not x.is_floating_point() for x in tensors):
            yield input_checks.empty
    if trial.on_triton:
        yield eager_checks.overflow
    if trial.on_triton and has_values:
        yield edges.many_rows

    yield from _compiler_checks(trial, full)


def _compiler_checks(trial: Trial, full: bool) -> Iterator[Check]:
    arguments = trial.arguments()
    if not trial.accepts(arguments, "compile") or (trial.on_triton and _triton.INTERPRETING):
        return
    # The interpreter cannot run the instructions that kernels keep for 16-bit types on a GPU.
    if not trial.simulated or trial.dtype == torch.float32:
        yield from (compiler_checks.traces, compiler_checks.exports)
    if not trial.simulated and (full or trial.on_triton):
        yield compiler_checks.compiles
    if full and trial.route == REFERENCE and trial.device == "cpu" and _triton.INSTALLED:
        yield compiler_checks.schedules
    if not trial.simulated and full and all(x.numel() for x in tensors_among(arguments).values()):
        yield compiler_checks.packages
