"""The eager run: op calls, FLOPs, host synchronisations, opaque ops and Inductor's fallbacks."""

import bisect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from opsreg import _torch, targets
from opsreg._torch import graphs, watching
from opsreg._torch.graphs import tensors_in
from opsreg.coverage.rehearsal import Rehearsal
from opsreg.coverage.results import Finding
from opsreg.export import sources
from opsreg.export.sources import Place
from opsreg.lowering import validation
from opsreg.registry import pins
from opsreg.registry.call import Arguments, Call, describe, tensors_among
from opsreg.registry.entry import Entry


@dataclass
class Scope:
    """What happens in the model, or in one op's reference."""

    calls: list["Seen"] = field(default_factory=list)
    findings: list[tuple[str, Finding]] = field(default_factory=list)
    """Each with the name of its list in the report."""
    flops: float = 0


@dataclass(kw_only=True)
class Seen(Scope):
    """An op call, with all that its routes are decided from."""

    entry: Entry
    place: Place
    call: Call
    pins: str

    @classmethod
    def now(cls, entry: Entry, arguments: Arguments, place: Place) -> "Seen":
        validation.check_types(entry, arguments)
        target = targets.of(validation.common_device(entry, arguments))
        call = describe(arguments, target, "eager")
        return cls(entry=entry, place=place, call=call, pins=pins.current())


def finding(place: Place, reason: str, remedy: str = "") -> Finding:
    return Finding(place.source, reason, remedy, place.function, place.code)


def opaque(place: Place, name: str) -> Finding:
    reason = f"{name} is an opaque custom op, so a package would need Python or its library"
    return finding(place, reason, "declare it with @opsreg.op")


class Walk(Rehearsal):
    def __init__(self, denied: frozenset[str] = frozenset()) -> None:
        super().__init__(denied=denied)
        self.top = Scope()
        self.place: Callable[[], Place] = sources.here
        self._scopes = [self.top]
        self._fallbacks: dict[Any, set[str]] = {}
        self._forward: list[tuple[int, Scope, Place]] = []
        """By autograd's sequence number, to give a backward operation its forward's line."""

    def run(self, model: nn.Module, args: Any, *, train: bool) -> None:
        model, args = self.prepared(model, args, train=train)
        paths = {id(module): path for path, module in model.named_modules()}
        self.place = lambda: sources.here(paths)
        with self.running(), self.stand_ins.mode, torch.compiler.set_stance("force_eager"):
            with torch.set_grad_enabled(train):
                ends = [x for x in tensors_in(model(*args)) if x.requires_grad]
            with torch.autograd.set_multithreading_enabled(False):
                self._backward(ends)

    def _backward(self, ends: list[Tensor]) -> None:
        try:
            torch.autograd.backward(ends, [torch.ones_like(x) for x in ends])
        except RuntimeError as error:
            name = str(error).partition("backward through ")[2].partition(" ")[0]
            named = (
                f
                for _, f in self.top.findings
                if name and ".".join(name.split(".")[:2]) in f.reason.replace("::", ".")
            )
            place = next(
                (Place(f.source, f.function, f.code) for f in named), sources.of_error(error)
            )
            self.top.findings.append(
                ("blockers", finding(place, f"the backward raises {sources.summary(error, 1)}"))
            )

    def run_op(self, entry: Entry, arguments: Arguments) -> Any:
        seen, outer = Seen.now(entry, arguments, self.place()), self._scopes[-1]
        if watching.running_backward() is None:  # Not a checkpoint's second run.
            outer.calls.append(seen)
        with self._inside(seen):
            results = super().run_op(entry, arguments)
        if entry.flops:
            sizes = {
                n: [*map(_torch.example_size, x.shape)] for n, x in tensors_among(arguments).items()
            }
            with _torch.on_real_tensors():
                shaped = {name: torch.empty(size, device="meta") for name, size in sizes.items()}
            numbers = {
                n: _torch.example_size(x)
                for n, x in arguments.items()
                if isinstance(x, torch.SymInt)
            }
            seen.flops = entry.flops(**{**arguments, **numbers, **shaped}) * _passes(
                bool(seen.call.needs_grad)
            )
        if watching.running_backward() is None:
            outer.flops += seen.flops
        return results

    @contextmanager
    def _inside(self, scope: Scope) -> Iterator[None]:
        self._scopes.append(scope)
        try:
            yield
        finally:
            self._scopes.pop()

    def on_call(self, operator: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        inputs, outputs = tensors_in((args, kwargs)), tensors_in(result)
        if watching.running_backward() is None:
            tracked = torch.is_grad_enabled() and any(x.requires_grad for x in inputs)
            if tracked:
                self._forward.append((watching.sequence_number(), self._scopes[-1], self.place()))
            flops = watching.flops(operator, args, kwargs, result)
            if flops is None:  # One for each element of arithmetic, and none for a copy.
                is_arithmetic = {torch.Tag.pointwise, torch.Tag.reduction} & {*operator.tags}
                counts = is_arithmetic or "norm" in operator.name() or "softmax" in operator.name()
                sizes = (_torch.example_size(x.numel()) for x in inputs + outputs)
                flops = max(sizes, default=0) if counts else 0
            self._scopes[-1].flops += _torch.example_size(flops) * _passes(tracked)
        if watching.is_opaque(operator):
            if watching.running_backward() is None:
                self._note("blockers", lambda place: opaque(place, graphs.bare_name(operator)))
        elif outputs or "check_errors" in operator.name():
            for name in self._fallbacks_of(operator, args, kwargs, inputs):
                self._note("fallbacks", lambda place, name=name: finding(place, name))  # type: ignore[misc]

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
        self._note("host_syncs", lambda place: finding(place, f"the host waits for {how}"))

    def on_missing_fake(self, operator: Any) -> None:
        reason = f"{graphs.bare_name(operator)} has no fake, so neither compiles nor exports"
        remedy = "declare it with @opsreg.op, or use torch.library.register_fake"
        self._note("blockers", lambda place: finding(place, reason, remedy))

    def methods(self) -> dict[str, Callable[..., Any]]:
        def noting(how: str, waits: Callable[..., bool] = lambda *_: True) -> Callable[..., Any]:
            def method(original: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
                if (
                    waits(*args, *kwargs.values())
                    and not self._depth
                    and not sources.is_torchs_call()
                ):
                    self.on_read(how)
                return original(x, *args, **kwargs)

            return method

        names_cpu = lambda *args: any(isinstance(x, str) and x == "cpu" for x in args)  # noqa: E731
        copies = {"cpu": noting("a copy to the CPU"), "to": noting("a copy to the CPU", names_cpu)}
        return super().methods() | copies | {"__repr__": noting("a tensor to print")}

    def _note(self, kind: str, make: Callable[[Place], Finding]) -> None:
        scope, number = self._scopes[-1], watching.running_backward()
        if number is None or not self._forward:
            place = self.place()
        else:
            after = bisect.bisect_right(self._forward, number, key=lambda step: step[0])
            _, scope, place = self._forward[min(after, len(self._forward) - 1)]
        scope.findings.append((kind, make(place)))


def _passes(has_backward: bool) -> int:
    """A backward is taken to be twice its forward."""
    return 3 if has_backward else 1
