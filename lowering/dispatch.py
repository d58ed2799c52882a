"""The body of every op: cast, check, route, run."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from opsreg import _torch, targets
from opsreg.lowering import autocast, validation
from opsreg.lowering.autograd import KernelCall
from opsreg.lowering.fingerprint import fingerprint
from opsreg.registry import pins
from opsreg.registry.call import Arguments, Mode, describe
from opsreg.registry.entry import REFERENCE, Entry
from opsreg.registry.routing import Decision, route
from opsreg.registry.symbolic import at_example_sizes

_MOST_PLANS = 1024


@dataclass(slots=True)
class _Plan:
    """What is worked out once for all calls with the same facts."""

    run: Callable[[Arguments], Any]
    device: torch.device
    target: targets.Target
    has_values: bool
    unconfirmed: list[tuple[torch.Size, torch.dtype]] | None
    """What a kernel has yet to be seen returning."""


def run(entry: Entry, arguments: Arguments) -> Any:
    if not _torch.any_autocast_enabled():
        return _run(entry, arguments)
    arguments = autocast.cast(entry, arguments)
    with _torch.autocast_disabled():
        return _run(entry, arguments)


def explain(
    entry: Entry, arguments: Arguments, target: str | None, mode: Mode, *, on_example: bool = False
) -> Decision:
    """`on_example` takes each symbolic size at the value that it was traced with."""
    arguments = autocast.cast(entry, arguments)
    validation.check_types(entry, arguments)
    device = validation.common_device(entry, arguments)
    if device.type == "meta":
        device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    call = describe(arguments, targets.named(target) if target else targets.of(device), mode)
    if on_example:
        call = at_example_sizes(call)
    return route(entry, call, pins.route_of(entry.name, pins.current()))


def _run(entry: Entry, arguments: Arguments) -> Any:
    key = _facts_key(arguments)
    if key is None:
        return _trace(entry, arguments)
    try:
        plan = entry.plans.get(key)
    except TypeError:
        validation.check_types(entry, arguments)
        raise
    if plan is None or plan.target is not targets.of(plan.device):
        if len(entry.plans) >= _MOST_PLANS:
            entry.plans.clear()
        plan = entry.plans[key] = _plan(entry, arguments, "eager")
    device = plan.device
    if plan.has_values and validation.wants_values_checked(device):
        validation.check_values(entry, arguments)
    if device.type == "cuda" and device.index != torch.cuda.current_device():
        with torch.cuda.device(device):  # Triton launches on the current device.
            results = plan.run(arguments)
    else:
        results = plan.run(arguments)
    if (expected := plan.unconfirmed) is not None:
        validation.check_results(str(plan.run), results, expected)
        plan.unconfirmed = None
    return results


def _facts_key(arguments: Arguments) -> tuple[Any, ...] | None:
    """Everything that a plan depends on but the target. None if the call is being traced."""
    if _torch.tracer_active():
        return None
    key: list[Any] = [
        pins.current(),
        torch.is_grad_enabled(),
        torch.are_deterministic_algorithms_enabled(),
        _torch.tf32_enabled(),
        _torch.transform_active(),
    ]
    for x in arguments.values():
        kind = type(x)
        if x is None or not isinstance(x, torch.Tensor):
            key += kind, tuple(x) if kind is list else x
        elif kind in _torch.TRACING_TENSORS or x.is_nested or x.layout is not torch.strided:
            return None
        else:
            key += kind, x.shape, x.stride(), x.dtype, x.device, x.requires_grad
    return tuple(key)


def _trace(entry: Entry, arguments: Arguments) -> Any:
    mode: Mode = "export" if _torch.exporting() else "compile"
    with _torch.unrecorded():
        plan = _plan(entry, arguments, mode)
    results = plan.run(arguments)
    if mode == "compile":
        # Dynamo runs this body on fake tensors before any cache is consulted.
        _torch.add_to_cache_keys(entry.name, f"{fingerprint(entry)} {plan.target.name}")
    return results


def _plan(entry: Entry, arguments: Arguments, mode: Mode) -> _Plan:
    validation.check_types(entry, arguments)
    device = validation.common_device(entry, arguments)
    outputs = validation.fake_outputs(entry, arguments) if entry.fake else None
    call = describe(arguments, targets.of(device), mode)
    on_meta = device.type == "meta"
    pinned = REFERENCE if on_meta else pins.route_of(entry.name, pins.current())
    chosen = route(entry, call, pinned).route
    has_values = bool(entry.jagged or entry.check_values) and not (on_meta or call.transformed)
    if chosen == REFERENCE:
        return _Plan(lambda given: entry.reference(**given), device, call.target, has_values, None)

    if outputs is None:
        outputs = validation.fake_outputs(entry, arguments)
    kernel = next(k for k in entry.kernels if k.name == chosen)
    needs_grad = tuple(name for name in entry.tensors if name in call.needs_grad)
    kernel_call = KernelCall(entry, kernel, needs_grad, traced=mode != "eager")
    expected = [(x.shape, x.dtype) for x in outputs]
    return _Plan(kernel_call, device, call.target, has_values, expected)
