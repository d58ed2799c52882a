"""The eager run: op calls, FLOPs, host synchronisations, opaque ops and Inductor's fallbacks."""

import bisect
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from opsreg import _torch, targets
from opsreg._torch import graphs, watching
from opsreg._torch.graphs import tensors_in
from opsreg.coverage import estimates, flops
from opsreg.coverage.estimates import Step
from opsreg.coverage.rehearsal import Rehearsal
from opsreg.coverage.results import Finding
from opsreg.export.building import sources
from opsreg.export.building.sources import Place
from opsreg.lowering import validation
from opsreg.registry import pins
from opsreg.registry.call import Arguments, Call, describe
from opsreg.registry.entry import Entry

_WAITS = {"cpu": "a copy to the CPU", "to": "a copy to the CPU", "__repr__": "a tensor to print"}


@dataclass
class Scope:
    """What happens in the model, or in one op's reference."""

    calls: list["Seen"] = field(default_factory=list)
    findings: list[tuple[str, Finding]] = field(default_factory=list)
    """Each with the name of its list in the report."""
    flops: float = 0
    steps: list["Step | Seen"] = field(default_factory=list)
    """Of both passes, in order. An op's backward is among its own."""


@dataclass(kw_only=True)
class Seen(Scope):
    """An op call, with all that its routes are decided from."""

    entry: Entry
    place: Place
    call: Call
    pins: str
    moved: int = 0
    """The bytes of its inputs and outputs."""

    @classmethod
    def now(cls, entry: Entry, arguments: Arguments, place: Place) -> "Seen":
        validation.check_types(entry, arguments)
        target = targets.of(validation.common_device(entry, arguments))
        call = describe(arguments, target, "eager")
        return cls(entry=entry, place=place, call=call, pins=pins.current())

    def as_one_step(self) -> Step:
        """On a kernel that reads and writes each tensor once in each pass."""
        kinds = [x.dtype for x in self.call.tensors.values() if x.dtype.is_floating_point]
        moved = self.moved * flops.passes(bool(self.call.needs_grad))
        return Step(
            self.entry.name, self.place, "other", self.flops, moved, [*kinds, torch.float32][0]
        )


def finding(place: Place, reason: str, remedy: str = "", ms: float = 0) -> Finding:
    return Finding(place.source, reason, remedy, place.function, place.code, ms=ms)


def opaque(place: Place, name: str) -> Finding:
    reason = f"{name} is an opaque custom op, so a package would need Python or its library"
    return finding(place, reason, "declare it with @opsreg.op")


def _as_on_real_tensors() -> AbstractContextManager[Any]:
    """transformers skips the checks that wait for the device when it is given fake tensors."""
    utilities = sys.modules.get("transformers.utils.import_utils")
    if utilities is None or not hasattr(utilities, "is_fake_tensor"):
        return nullcontext()
    return patch.object(utilities, "is_fake_tensor", lambda x: False)


class Walk(Rehearsal):
    def __init__(self, target: targets.Target, denied: frozenset[str] = frozenset()) -> None:
        super().__init__(denied=denied)
        self.target = target
        self.modules: set[str] = set()
        """The paths of those in which anything has run."""
        self.top = Scope()
        self.place: Callable[[], Place] = sources.here
        self.stopped = ""
        self._scopes = [self.top]
        self._opaque: dict[str, Place] = {}
        self._fallbacks: dict[Any, set[str]] = {}
        self._forward: list[tuple[int, Scope, Place]] = []
        """By autograd's sequence number, to give a backward operation its forward's line."""

    def run(self, model: nn.Module, args: Any, *, train: bool) -> None:
        model, args = self.prepared(model, args, train=train)
        paths = {id(module): path for path, module in model.named_modules()}
        self.place = lambda: sources.here(paths)
        with self.running(), self.stand_ins.mode, torch.compiler.set_stance("force_eager"):
            with torch.set_grad_enabled(train), _as_on_real_tensors():
                ends = [x for x in tensors_in(model(*args)) if x.requires_grad]
            with torch.autograd.set_multithreading_enabled(False):
                self._backward(ends)

    def _backward(self, ends: list[Tensor]) -> None:
        try:
            torch.autograd.backward(ends, [torch.ones_like(x) for x in ends])
        except Exception as error:
            named = (place for op, place in self._opaque.items() if f" {op} " in str(error))
            reason = f"on fake tensors the backward raises {sources.summary(error, 1)}"
            place = next(named, sources.of_error(error))
            self.top.findings.append(("blockers", finding(place, reason)))

    def run_op(self, entry: Entry, arguments: Arguments) -> Any:
        seen = Seen.now(entry, arguments, self.place())
        self._scopes.append(seen)
        try:
            results = super().run_op(entry, arguments)
        finally:
            self._scopes.pop()
        if entry.flops:
            seen.flops = flops.as_declared(entry, arguments)
            seen.flops *= flops.passes(bool(seen.call.needs_grad))
        seen.moved = sum(map(estimates.size_of, tensors_in((arguments, results))))
        self._scopes[-1].steps.append(seen)
        if watching.running_backward() is None:  # Not a checkpoint's second run.
            self._scopes[-1].calls.append(seen)
            self._scopes[-1].flops += seen.flops
        return results

    def on_call(self, operator: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        inputs, scope = tensors_in((args, kwargs)), self._scopes[-1]
        is_forward = watching.running_backward() is None
        if is_forward:
            tracked = torch.is_grad_enabled() and any(x.requires_grad for x in inputs)
            scope.flops += flops.of_operator(operator, args, kwargs, result) * flops.passes(tracked)
            if tracked:
                self._forward.append((watching.sequence_number(), scope, self.place()))
        if watching.waits_inside(operator, args, kwargs, result):
            self.on_read("a copy between the host and the GPU")
        is_opaque, fallbacks = watching.is_opaque(operator), []
        if not is_opaque and (tensors_in(result) or "check_errors" in operator.name()):
            fallbacks = self._fallbacks_of(operator, args, kwargs, inputs)
        owner, place = self._origin()
        self.modules.add(place.module)
        if step := estimates.step(operator, args, kwargs, result, place, bool(fallbacks)):
            owner.steps.append(step)
        for name in fallbacks:  # Fused, its operands would not pass through memory.
            ms = estimates.traffic_ms(step.moved, estimates.card_of(self.target)) if step else 0
            ms *= step is not None and step.kind != "product"
            self._note("fallbacks", name, ms=ms / len(fallbacks))
        if is_opaque and is_forward:
            self._opaque[str(operator)] = place
            scope.findings.append(("blockers", opaque(place, graphs.bare_name(operator))))

    def _fallbacks_of(
        self, operator: Any, args: Any, kwargs: Any, inputs: list[Tensor]
    ) -> list[str]:
        key = operator, tuple((x.dtype, str(x.shape)) for x in inputs)
        if key not in self._fallbacks:
            on_gpu = targets.of(inputs[0].device if inputs else torch.device("cpu")).arch > 0
            args, kwargs = _torch.pytree.tree_map_only(Tensor, torch.empty_like, (args, kwargs))
            self._fallbacks[key] = watching.inductors_fallbacks(operator, args, kwargs, on_gpu)
            watching.forget_unbacked(self.stand_ins.mode)
        return sorted(self._fallbacks[key])

    def on_read(self, how: str) -> None:
        self._note(
            "host_syncs", f"the host waits for {how}", ms=estimates.WAIT * bool(self.target.arch)
        )

    def on_missing_fake(self, operator: Any) -> None:
        reason = f"{graphs.bare_name(operator)} has no fake, so neither compiles nor exports"
        self._note("blockers", reason, "declare it with @opsreg.op, or register a fake")

    def methods(self) -> dict[str, Callable[..., Any]]:
        """On CPU tensors these wait for nothing, so no operator shows them."""

        def noting(how: str, original: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
            names_cpu = any(isinstance(a, str) and a == "cpu" for a in (*args, *kwargs.values()))
            waits = (names_cpu or original.__name__ != "to") and (
                x.is_cpu or how == _WAITS["__repr__"]
            )
            if waits and not self._depth and not sources.is_torchs_call():
                self.on_read(how)
            return original(x, *args, **kwargs)

        return super().methods() | {name: partial(noting, how) for name, how in _WAITS.items()}

    def _note(self, kind: str, reason: str, remedy: str = "", ms: float = 0) -> None:
        scope, place = self._origin()
        scope.findings.append((kind, finding(place, reason, remedy, ms)))

    def _origin(self) -> tuple[Scope, Place]:
        """Of the running call, or in a backward of its forward."""
        if (number := watching.running_backward()) is None or not self._forward:
            return self._scopes[-1], self.place()
        after = bisect.bisect_right(self._forward, number, key=lambda step: step[0])
        return self._forward[min(after, len(self._forward) - 1)][1:]
