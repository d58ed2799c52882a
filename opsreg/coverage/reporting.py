"""Runs the model in each mode, and asks the router about each op call."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from opsreg import targets
from opsreg._torch import patches, watching
from opsreg._torch.graphs import tensors_in
from opsreg.coverage import advice, profiling, programs
from opsreg.coverage.compiling import Compilation
from opsreg.coverage.eager import Scope, Seen, Walk, finding
from opsreg.coverage.estimates import Step
from opsreg.coverage.exporting import Export
from opsreg.coverage.results import FUSED, KINDS, MODES, Finding, OpCall, Report, counted
from opsreg.errors import ArgumentError, OpsregError
from opsreg.export.building import sources
from opsreg.export.building.sources import Place
from opsreg.export.building.tracing import LARGEST_SIZE
from opsreg.registry import pins
from opsreg.registry.call import Mode, dtype_name
from opsreg.registry.entry import REFERENCE
from opsreg.registry.routing import Decision, route
from opsreg.registry.symbolic import at_example_sizes, show, span

_MOST_RETRIES = 8
_MODE_OF: dict[str, Mode] = {"blockers": "export", "fallbacks": "compile", "host_syncs": "eager"}


def report(
    model: "nn.Module | torch.export.ExportedProgram | str | os.PathLike[str]",
    args: tuple[Any, ...] = (),
    *,
    dynamic_shapes: Any = None,
    target: str | None = None,
    train: bool = False,
    profile: bool = False,
) -> Report:
    """What each part of a model, an exported program or a saved one will run on.

    Eager and compiled routes are those of the example's sizes, and exported ones hold for all of
    `dynamic_shapes`. `target`, such as `"sm90"`, needs no such GPU. `train` adds the backward to
    the eager and compiled forms. Only `profile` runs the model on real tensors.

    For a live model it calls `torch.compiler.reset()`.
    """
    assumed = None if target is None else targets.named(target)
    if isinstance(model, torch.jit.ScriptModule):
        raise ArgumentError("model is TorchScript, which torch.compile and export do not take")
    if isinstance(model, nn.Module):
        if not isinstance(args, tuple | list):
            raise ArgumentError(f"args is of type {type(args).__name__}, but must be a tuple")
        device = _device([*tensors_in(args), *model.parameters()])
        if profile and assumed not in (None, targets.of(device)):
            raise ArgumentError(
                f"profiling runs the model where it is, on {targets.of(device).name}, "
                f"so the target cannot be {target}"
            )
        with targets.assume(assumed) if assumed else nullcontext():
            found = _of_model(model, args, dynamic_shapes, targets.of(device), train)
        timings = profiling.timings(model, args, device, train=train) if profile else ()
        return replace(found, timings=timings)

    if isinstance(model, str | os.PathLike):
        graph, kind = programs.read(Path(model))
        device = torch.device(kind)
    elif isinstance(model, torch.export.ExportedProgram):
        graph = model.graph
        device = _device(tensors_in([node.meta.get("val") for node in graph.nodes]))
    else:
        raise ArgumentError(
            f"model is of type {type(model).__name__}, "
            "but must be an nn.Module, an ExportedProgram or the path of one"
        )
    if train or profile or dynamic_shapes is not None:
        raise ArgumentError("train, profile and dynamic_shapes need a live model, not a program")
    with targets.assume(assumed or targets.of(device)):
        walk, findings = programs.ProgramWalk(targets.of(device)), list[tuple[str, Finding]]()
        walk.read(graph)
        calls = _calls(walk.top, walk.top, MODES, findings, set())
        note = "A program keeps no graph breaks, nor which sizes were declared dynamic."
        return _report(calls, walk, findings, targets.of(device), False, [note], Place(), True)


def _device(tensors: list[torch.Tensor]) -> torch.device:
    devices = (x.device for x in tensors if x.device.type not in ("cpu", "meta"))
    return next(devices, torch.device("cpu"))


def _of_model(
    model: nn.Module, args: Any, dynamic_shapes: Any, target: targets.Target, train: bool
) -> Report:
    walk = _walked(model, args, target, train)
    compilation, export = Compilation(walk), Export(walk)
    compilation.run(model, args, train=train)
    findings = compilation.findings
    with patches.sizes_from_zero():
        export.run(model, args, dynamic_shapes)
        calls = _calls(walk.top, export.top, MODES, findings, compilation.uncompiled)
    findings += (one for one in export.top.findings if one not in findings)
    notes = [
        f"What {source} reads was too large to compute, or unknown, and was guessed."
        for source in walk.stand_ins.guessed
    ]
    bare = watching.uncompiled(model)
    place, is_compiled = sources.of_function(bare.forward), bare is not model
    return _report(calls, walk, findings, target, train, notes, place, is_compiled)


def _walked(model: nn.Module, args: Any, target: targets.Target, train: bool) -> Walk:
    """If the model raises after a guess at a value, it is run again with the other guess."""
    denied = frozenset[str]()
    while True:
        walk = Walk(target, denied)
        try:
            walk.run(model, args, train=train)
            return walk
        except OpsregError:
            raise
        except Exception as error:
            place, cause = sources.of_error(error), sources.summary(error, 2)
            untried = [source for source in walk.stand_ins.guessed if source not in denied]
            if untried and len(denied) < _MOST_RETRIES:
                denied |= {untried[-1]}
                continue
            is_of_fakes = walk.stand_ins.guessed or re.search("FakeTensor|data pointer", cause)
            is_refused = walk.refusal is not None and str(walk.refusal) == str(error)
            if not is_of_fakes and (is_refused or not walk.modules):
                raise ArgumentError(f"at {place.source} the model raised {cause}") from error
            reason = f"the report ends here, since without data the model raises {cause}"
            walk.top.findings.append(("blockers", finding(place, reason)))
            leaves = [path for path, module in model.named_modules() if not any(module.children())]
            reached = f"{len(walk.modules & {*leaves})} of {len(leaves)} innermost modules"
            walk.stopped = f"{place.source}, after {len(walk.top.steps)} operations in {reached}"
            return walk


def _report(
    calls: tuple[OpCall, ...], walk: Walk, findings: list[tuple[str, Finding]],
    target: targets.Target, train: bool, notes: list[str], place: Place, is_compiled: bool,
) -> Report:  # fmt: skip
    steps = _steps(walk.top, "compile", findings)
    findings += (("advice", one) for one in advice.of_model(steps, target, place, is_compiled))
    lists: dict[str, Any] = {k: counted(f for kind, f in findings if kind == k) for k in KINDS}
    lists |= {"estimates": advice.by_line(_steps(walk.top, "eager", []), target)}
    lists |= {"notes": tuple(notes), "stopped": walk.stopped}
    return Report(calls, target.name, train, walk.top.flops, **lists)


def _steps(scope: Scope, mode: Mode, findings: list[tuple[str, Finding]]) -> list[Step]:
    """With each op on its route. What its route costs in compiled code is added to `findings`."""
    steps = []
    for one in scope.steps:
        if isinstance(one, Step):
            steps.append(one)
        elif (decision := _decision(one, mode)).route == REFERENCE:
            steps += (own := _steps(one, mode, findings))
            has_ops = any(isinstance(inner, Seen) for inner in one.steps)
            if not has_ops and (found := advice.of_reference(one, own, decision)):
                findings.append(("advice", found))
        else:
            steps.append(one.as_one_step())
            call = at_example_sizes(replace(one.call, mode=mode))
            if mode == "compile" and (found := advice.of_opaque(one, call, decision.route)):
                findings.append(("opaque", found))
    return steps


def _calls(
    eager: Scope, exported: Scope | None, modes: tuple[Mode, ...],
    findings: list[tuple[str, Finding]], uncompiled: set[tuple[str, str]],
) -> tuple[OpCall, ...]:  # fmt: skip
    """A scope's calls. It runs in `modes`, and what happens in it there is added to `findings`."""
    findings += (one for one in eager.findings if _MODE_OF.get(one[0], "compile") in modes)
    calls = []
    for seen, twin in _paired(eager, exported):
        decisions: dict[str, Decision] = {}
        for mode in MODES:
            stays_eager = mode == "compile" and (seen.entry.name, seen.place.source) in uncompiled
            if mode not in modes:
                decisions[mode] = Decision(
                    seen.entry.name, seen.call.target.name, FUSED, "in a kernel"
                )
            elif mode == "export":
                decisions[mode] = _decision(twin or seen, mode)
            else:
                decisions[mode] = _decision(seen, "eager" if stays_eager else mode)
        opened = tuple(mode for mode in modes if decisions[mode].route == REFERENCE)
        shapes = {
            name: f"{dtype_name(x.dtype)}[{', '.join(map(_shown, x.shape))}]"
            for name, x in (twin or seen).call.tensors.items()
        }
        inner = _calls(seen, twin, opened, findings, uncompiled) if opened else ()
        place, backward = seen.place, bool(seen.call.needs_grad)
        calls.append(
            OpCall(
                seen.entry.name,
                place.source,
                decisions,
                place.module,
                shapes,
                seen.flops,
                backward,
                inner,
            )
        )
    return tuple(calls)


def _paired(eager: Scope, exported: Scope | None) -> Iterator[tuple[Seen, Seen | None]]:
    """Each call with the one from the same line under export, if that made it too."""
    twins: dict[Any, list[Seen]] = defaultdict(list)
    for seen in reversed(exported.calls if exported else []):
        twins[seen.entry, seen.place.source].append(seen)
    for seen in eager.calls:
        waiting = twins[seen.entry, seen.place.source]
        yield seen, waiting.pop() if waiting else None


def _decision(seen: Seen, mode: Mode) -> Decision:
    call = replace(seen.call, mode=mode)
    call = replace(call, needs_grad=frozenset()) if mode == "export" else at_example_sizes(call)
    with pins.added(seen.pins):
        return route(seen.entry, call, pins.route_of(seen.entry.name, seen.pins))


def _shown(size: Any) -> str:
    """Without the bound that packaging gives to a size that has none."""
    low, high = span(size)
    return f"{low}.." if low != high and (high or 0) > LARGEST_SIZE // 64 else show(size)
