"""The body of every op: cast, check, route, run."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from opsreg import _torch, _triton, targets
from opsreg._torch import compiling, dynamic, graphs, observers, patches, subclasses
from opsreg.errors import RouteError
from opsreg.launching.replay import Replay, facts
from opsreg.lowering import autocast, distributed, freshness, observed, unchecked, validation
from opsreg.lowering.accepted import AcceptedSizes
from opsreg.lowering.autograd import KernelCall
from opsreg.lowering.wrapping import obstacles
from opsreg.lowering.wrapping.opaque import OpaqueCall
from opsreg.lowering.wrapping.shield import ShieldedCall
from opsreg.lowering.wrapping.tape import TapedCall
from opsreg.registry import pins
from opsreg.registry.call import Arguments, Call, Mode, describe, is_transformed
from opsreg.registry.entry import REFERENCE, Entry, Kernel
from opsreg.registry.routing import Decision, route
from opsreg.registry.symbolic import at_example_sizes

_MOST_PREPARED = 1024

Watcher = Callable[[Entry, Arguments], Any]


class _State(threading.local):
    watcher: Watcher | None = None


_state = _State()


@dataclass(slots=True)
class _Route:
    run: Callable[[Arguments], Any]
    needs_spoiling: bool
    """Whether bad offsets are yet to be shown in what `run` gives."""


class _Prepared:
    """An op's eager calls with the same static facts, at any sizes."""

    def __init__(self, entry: Entry, arguments: Arguments) -> None:
        validation.check_types(entry, arguments)
        device = validation.common_device(entry, arguments)
        self._entry, self._call = entry, describe(arguments, targets.of(device), "eager")
        self._has_values, self._on_cpu = (
            _has_values(entry, self._call, device),
            device.type == "cpu",
        )
        # Triton launches on the current device.
        self._gpu = (
            device.index if device.type == "cuda" and torch.cuda.device_count() > 1 else None
        )
        self._choice = Replay(self._choose, checks_only=True)
        self._accepted = AcceptedSizes(entry)
        self._routes: dict[str, _Route] = {}

    def __call__(self, arguments: Arguments) -> Any:
        if self._gpu is not None and self._gpu != torch.cuda.current_device():
            with torch.cuda.device(self._gpu):
                return self(arguments)
        chosen = self._choice.run(arguments)
        if is_checked := self._has_values and validation.wants_values_checked(self._on_cpu):
            validation.check_values(self._entry, arguments)
        if (taken := self._routes.get(chosen)) is not None:
            results = taken.run(arguments)
        else:
            taken = _route(self._entry, self._call, chosen)
            results = taken.run(arguments)
            entry = self._entry
            if kernel := _kernel(entry, chosen):
                validation.check_results(entry, arguments, kernel, results)
            else:
                validation.check_kinds(entry, f"{entry.name}'s reference", entry.reference, results)
            self._routes[chosen] = taken
        if taken.needs_spoiling and not is_checked:
            return unchecked.spoiled(self._entry, arguments, results)
        return results

    def _choose(self, arguments: Arguments) -> str:
        device = validation.common_device(entry := self._entry, arguments)
        if entry.fake:
            validation.fake_outputs(entry, arguments)
        chosen = _chosen(entry, describe(arguments, self._call.target, "eager"), device)
        if chosen != REFERENCE and not entry.fake:
            self._accepted.require(arguments)
        return chosen


def run(entry: Entry, arguments: Arguments) -> Any:
    if torch.jit.is_tracing():
        raise RouteError(
            f"torch.jit.trace cannot record {entry.name}, as it sees no kernel's launch; use "
            "opsreg.export.package or torch.export"
        )
    if not _torch.any_autocast_enabled():
        return _run(entry, arguments)
    arguments = autocast.cast(entry, arguments)
    with _torch.autocast_disabled():
        return _run(entry, arguments)


compiling.hide_from_dynamo(run)


def explain(
    entry: Entry, arguments: Arguments, target: str | None, mode: Mode, *, on_example: bool = False
) -> Decision:
    """`on_example` takes each symbolic size at the value that it was traced with."""
    arguments = autocast.cast(entry, {**arguments, **validation.plain_numbers(entry, arguments)})
    validation.check_types(entry, arguments)
    device = validation.common_device(entry, arguments)
    if device.type == "meta":
        device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    call = describe(arguments, targets.named(target) if target else targets.of(device), mode)
    if on_example:
        call = at_example_sizes(call)
    return route(entry, call, pins.route_of(entry.name, pins.current()))


def _run(entry: Entry, arguments: Arguments) -> Any:
    if _torch.mode_count():
        is_traced = _torch.tracer_active()
        is_seen = observers.counters() if is_traced else observers.any_active()
        if is_seen and not (_torch.tracer_records() or is_transformed(arguments)):
            return observed.run(entry, arguments, _run)
        if is_traced:
            return _trace(entry, arguments)
    key = (
        pins.current(),
        targets.assumed(),
        torch.is_grad_enabled(),
        _torch.deterministic(),
        _torch.tf32_enabled(),
        _torch.transform_active(),
        facts(arguments.values()),
    )
    try:
        prepared = entry.prepared.get(key)
    except TypeError:  # An argument has no hash.
        prepared, key = None, None  # type: ignore[assignment]
    if prepared is None:
        if any(map(subclasses.is_distributed, arguments.values())):
            return distributed.run(entry, arguments, _run)
        if any(map(subclasses.is_collective, arguments.values())):
            return _run(entry, {name: subclasses.waited(x) for name, x in arguments.items()})
        if any(type(x) in _torch.TRACING_TENSORS for x in arguments.values()):
            return _trace(entry, arguments)
        if numbers := validation.plain_numbers(entry, arguments):
            return _run(entry, {**arguments, **numbers})
        if len(entry.prepared) >= _MOST_PREPARED:
            entry.prepared.clear()
        prepared = entry.prepared[key] = _Prepared(entry, arguments)
    return prepared(arguments)


@contextmanager
def watched(watcher: Watcher | None) -> Iterator[None]:
    """Has `watcher` make this thread's calls on fake tensors, in place of `routed`."""
    before, _state.watcher = _state.watcher, watcher
    try:
        yield
    finally:
        _state.watcher = before


def _trace(entry: Entry, arguments: Arguments) -> Any:
    if any(map(subclasses.is_distributed, arguments.values())):
        return distributed.run(entry, arguments, _trace)
    arguments = {**arguments, **validation.plain_numbers(entry, arguments)}
    call = partial(_state.watcher or _as_one, entry, arguments)
    try:
        results = call()
    except Exception as error:  # Without `fullgraph`, Dynamo would break the graph.
        if not (dynamic.needs_values(error) and dynamic.allow()):
            raise
        results = call()
    if not _torch.tracer_records():
        dynamic.keep_symbols_of(graphs.tensors_in(results))
    return results


def _as_one(entry: Entry, arguments: Arguments) -> Any:
    def outputs() -> Any:
        return validation.as_result(entry, _check_unrecorded(entry, arguments))

    with observers.traced_as_one(entry.operator, *observed.as_passed(entry, arguments), outputs):
        return routed(entry, arguments)


def routed(entry: Entry, arguments: Arguments) -> Any:
    """A traced call, on its route."""
    mode: Mode = "export" if _torch.exporting() else "compile"
    validation.check_types(entry, arguments)
    device = validation.common_device(entry, arguments)
    if device.type == "cpu":
        patches.scatter_tiles_once()
    if entry.fake:
        _check_unrecorded(entry, arguments)
    call = describe(arguments, targets.of(device), mode)
    if (chosen := _chosen(entry, call, device)) != REFERENCE and not entry.fake:
        _check_unrecorded(entry, arguments)
    if mode == "compile" and not _torch.tracer_records():
        freshness.follow(entry, arguments, lambda given: routed(entry, given))
    is_checked = mode == "compile" and pins.CHECKED in pins.current().split(",")
    if is_checked and _has_values(entry, call, device):
        arguments = unchecked.checked_when_run(entry, arguments)
    taken = _route(entry, call, chosen)
    results = taken.run(arguments)
    function = kernel.forward if (kernel := _kernel(entry, chosen)) else entry.reference
    validation.check_kinds(entry, f"{entry.name}'s route {chosen!r}", function, results)
    return unchecked.spoiled(entry, arguments, results) if taken.needs_spoiling else results


def _check_unrecorded(entry: Entry, arguments: Arguments) -> tuple[Any, ...]:
    """On stand-ins: using a traced view may replay it, and the graph must not miss that."""
    with _torch.unrecorded(), dynamic.dropping_symbols():
        return validation.fake_outputs(entry, validation.stand_ins(arguments))


def _chosen(entry: Entry, call: Call, device: torch.device) -> str:
    is_formula = device.type == "meta" or (call.mode != "eager" and _torch.exporting_to_onnx())
    pinned = REFERENCE if is_formula else pins.route_of(entry.name, pins.current())
    return route(entry, call, pinned, worded=False).route


def _has_values(entry: Entry, call: Call, device: torch.device) -> bool:
    return entry.asks_of_values and not (device.type == "meta" or call.transformed)


def _kernel(entry: Entry, name: str) -> Kernel | None:
    return next((kernel for kernel in entry.kernels if kernel.name == name), None)


def _route(entry: Entry, call: Call, name: str) -> _Route:
    has_offsets = bool(entry.jagged or entry.ends)
    if (kernel := _kernel(entry, name)) is None:
        return _Route(partial(entry.call, entry.reference), has_offsets)
    has_offsets = has_offsets and not kernel.checks_offsets
    wanted = tuple(key for key in call.tensors if key in call.needs_grad)
    traced = call.mode != "eager"
    if kernel.is_wrapped:
        # Under export the route's requirements have tried it already.
        obstacle = call.mode == "compile" and obstacles.find(entry, kernel, call)
        if obstacle and not obstacle.is_traced:
            return _Route(OpaqueCall(entry, kernel, wanted), has_offsets)
        return _Route(ShieldedCall(entry, kernel, wanted, traced=traced), has_offsets)
    if kernel.backward == "autograd" and traced and wanted and not (entry.mutates or kernel.saves):
        return _Route(TapedCall(entry, kernel, wanted, traced=True), has_offsets)
    has_triton = _triton.INSTALLED and (call.target.arch >= 80 or call.target.interpreted)
    spoils = has_offsets and has_triton and kernel.backward != "autograd"
    run = KernelCall(entry, kernel, wanted, traced=traced, spoils=spoils)
    return _Route(run, has_offsets and not spoils)
