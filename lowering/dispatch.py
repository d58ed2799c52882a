"""The body of every op: cast, check, route, run."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from opsreg import _torch, _triton, targets
from opsreg._torch import compiling
from opsreg.lowering import autocast, freshness, unchecked, validation
from opsreg.lowering.autograd import KernelCall
from opsreg.registry import pins
from opsreg.registry.call import Arguments, Mode, describe
from opsreg.registry.entry import REFERENCE, Entry
from opsreg.registry.routing import Decision, route
from opsreg.registry.symbolic import at_example_sizes

_MOST_PLANS = 1024
_SCALARS = frozenset({type(None), bool, int, float, str})


Watcher = Callable[[Entry, Arguments], Any]


class _State(threading.local):
    watcher: Watcher | None = None


_state = _State()


@dataclass(slots=True)
class _Plan:
    """What is worked out once for all calls with the same facts."""

    run: Callable[[Arguments], Any]
    on_cpu: bool
    gpu: int | None
    """The tensors' GPU, if another could be the current one."""
    has_values: bool
    needs_spoiling: bool
    """Whether bad offsets are yet to be shown in what `run` gives."""
    unconfirmed: list[tuple[torch.Size, torch.dtype]] | None
    """What a kernel has yet to be seen returning."""


def run(entry: Entry, arguments: Arguments) -> Any:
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
    if _torch.tracer_active():
        return _trace(entry, arguments)
    try:
        key = _facts_key(arguments)
        plan = None if key is None else entry.plans.get(key)
    except (TypeError, RuntimeError):  # An argument has no hash, or a tensor no strides.
        if numbers := validation.plain_numbers(entry, arguments):
            return _run(entry, {**arguments, **numbers})
        validation.check_types(entry, arguments)
        validation.common_device(entry, arguments)
        raise
    if key is None:
        return _trace(entry, arguments)
    if plan is None:
        if numbers := validation.plain_numbers(entry, arguments):
            return _run(entry, {**arguments, **numbers})
        if len(entry.plans) >= _MOST_PLANS:
            entry.plans.clear()
        plan = entry.plans[key] = _plan(entry, arguments, "eager")
    if is_checked := plan.has_values and validation.wants_values_checked(plan.on_cpu):
        validation.check_values(entry, arguments)
    if plan.gpu is not None and plan.gpu != torch.cuda.current_device():
        with torch.cuda.device(plan.gpu):  # Triton launches on the current device.
            results = plan.run(arguments)
    else:
        results = plan.run(arguments)
    if (expected := plan.unconfirmed) is not None:
        validation.check_results(str(plan.run), results, expected)
        plan.unconfirmed = None
    if plan.needs_spoiling and not is_checked:
        return unchecked.spoiled(entry, arguments, results)
    return results


def _facts_key(arguments: Arguments) -> tuple[Any, ...] | None:
    """Everything that a plan depends on, or None if the tensors are a tracer's."""
    key: list[Any] = [
        pins.current(),
        targets.assumed(),
        torch.is_grad_enabled(),
        _torch.deterministic(),
        _torch.tf32_enabled(),
        _torch.transform_active(),
    ]
    for x in arguments.values():
        kind = type(x)
        if kind in _SCALARS:
            key += kind, x
        elif kind in _torch.TRACING_TENSORS:
            return None
        elif kind is torch.Tensor or isinstance(x, torch.Tensor):
            key += kind, x.shape, x.stride(), x.dtype, x.device, x.requires_grad
        else:
            key += kind, tuple(x) if kind is list else x
    return tuple(key)


@contextmanager
def watched(watcher: Watcher | None) -> Iterator[None]:
    """Has `watcher` make this thread's calls on fake tensors, in place of `routed`."""
    before, _state.watcher = _state.watcher, watcher
    try:
        yield
    finally:
        _state.watcher = before


def _trace(entry: Entry, arguments: Arguments) -> Any:
    arguments = {**arguments, **validation.plain_numbers(entry, arguments)}
    return (_state.watcher or routed)(entry, arguments)


def routed(entry: Entry, arguments: Arguments) -> Any:
    """A traced call, on its route."""
    mode: Mode = "export" if _torch.exporting() else "compile"
    plan = _plan(entry, arguments, mode)
    if mode == "compile" and not _torch.tracer_records():
        freshness.follow(entry, arguments, lambda given: routed(entry, given))
    if plan.has_values and mode == "compile" and pins.CHECKED in pins.current().split(","):
        arguments = unchecked.checked_when_run(entry, arguments)
    results = plan.run(arguments)
    return unchecked.spoiled(entry, arguments, results) if plan.needs_spoiling else results


def _unrecorded_fake(entry: Entry, arguments: Arguments) -> tuple[torch.Tensor, ...]:
    """On stand-ins: using a traced view may replay it, and the graph must not miss that."""
    with _torch.unrecorded():
        return validation.fake_outputs(entry, validation.stand_ins(arguments))


def _plan(entry: Entry, arguments: Arguments, mode: Mode) -> _Plan:
    validation.check_types(entry, arguments)
    device = validation.common_device(entry, arguments)
    fake = validation.fake_outputs if mode == "eager" else _unrecorded_fake
    outputs = fake(entry, arguments) if entry.fake else None
    call = describe(arguments, targets.of(device), mode)
    on_meta = device.type == "meta"
    pinned = REFERENCE if on_meta else pins.route_of(entry.name, pins.current())
    chosen = route(entry, call, pinned).route
    has_values = entry.asks_of_values and not (on_meta or call.transformed)
    several = device.type == "cuda" and mode == "eager" and torch.cuda.device_count() > 1
    place = device.type == "cpu", device.index if several else None
    has_offsets = bool(entry.jagged or entry.ends)
    if chosen == REFERENCE:
        return _Plan(lambda given: entry.reference(**given), *place, has_values, has_offsets, None)

    if outputs is None:
        outputs = fake(entry, arguments)
    kernel = next(k for k in entry.kernels if k.name == chosen)
    needs_grad = tuple(name for name in entry.tensors if name in call.needs_grad)
    has_triton = _triton.INSTALLED and (call.target.arch >= 80 or call.target.interpreted)
    spoils = has_offsets and has_triton and kernel.backward != "autograd"
    if has_triton and mode != "eager":
        _triton.provide_scratch()
    return _Plan(
        KernelCall(entry, kernel, needs_grad, mode != "eager", spoils), *place, has_values,
        has_offsets and not spoils, [(x.shape, x.dtype) for x in outputs],
    )  # fmt: skip
