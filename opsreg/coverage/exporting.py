"""The run under `torch.export`: ranges of sizes, specialised dimensions and blockers."""

import inspect
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from opsreg import _torch
from opsreg._torch import graphs, patches, watching
from opsreg.coverage.eager import Scope, Seen, finding, opaque
from opsreg.coverage.rehearsal import Rehearsal
from opsreg.export.building import gradients, sources, tracing
from opsreg.export.building.sources import Place
from opsreg.lowering import dispatch
from opsreg.registry.call import Arguments
from opsreg.registry.entry import Entry


class Export(Rehearsal):
    """It goes on past a branch on data, by the way that the eager run took."""

    def __init__(self, first: Rehearsal) -> None:
        super().__init__(first)
        self.top = Scope()
        self._scopes, self._first = [self.top], first
        self._values: dict[Any, Any] = {}
        self._turn: Counter[str] = Counter()
        self._dynamic: dict[str, Any] = {}
        self._guards: dict[Place, Any] = {}

    def run(self, model: nn.Module, args: Any, dynamic_shapes: Any) -> None:
        """Call it under `sizes_from_zero`."""
        model, args = self.prepared(model, args, train=False)
        model.register_forward_pre_hook(self._note_inputs, prepend=True)
        examples = tracing.examples(args)
        try:
            guards = patches.guards(self._undecidable, self._changed)
            with self.running(), guards, torch.no_grad(), gradients.as_nodes(model):
                program = torch.export.export(model, examples, dynamic_shapes=dynamic_shapes)
            _torch.cap_sizes(program, tracing.LARGEST_SIZE)
        except Exception as error:
            self._failed(error, sources.of_function(model.forward))

    def run_op(self, entry: Entry, arguments: Arguments) -> Any:
        """On its real route, since a kernel too may fix a size."""
        seen = Seen.now(entry, arguments, sources.here())
        self._scopes[-1].calls.append(seen)
        self._scopes.append(seen)
        try:
            return dispatch.routed(entry, arguments)
        except (RuntimeError, AssertionError):
            if torch.cuda.is_available():
                raise
            seen.calls.clear()  # The kernel asked something of a GPU that is not here.
            return super().run_op(entry, arguments)
        finally:
            self._scopes.pop()

    def on_call(self, operator: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        if watching.is_opaque(operator):
            self._block(opaque(sources.here(), graphs.bare_name(operator)))
        elif isinstance(result, torch.SymInt | torch.SymFloat | torch.SymBool):
            source = sources.here().source
            if reads := self._first.reads.get(source):
                value = reads[self._turn[source] % len(reads)]
                for symbol in _torch.expression(result).free_symbols - self._values.keys():
                    self._values[symbol] = int(value) if isinstance(value, bool) else value
                    self._turn[source] += 1

    def methods(self) -> dict[str, Callable[..., Any]]:
        def numpy(original: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
            reason = "a tensor goes to NumPy, which export cannot follow"
            self._block(finding(sources.here(), reason, "use torch's operations"))
            shape, dtype = [*map(_torch.example_size, x.shape)], x.dtype
            with _torch.on_real_tensors(), graphs.no_torch_function():
                return torch.ones((), dtype=dtype).expand(shape).numpy()

        def formatted(original: Any, x: Tensor, form: str) -> str:
            if form:
                self._block(finding(sources.here(), "a tensor is formatted as a number", "drop it"))
            return original(x, "")

        return {"numpy": numpy, "__array__": numpy, "__format__": formatted}

    def _block(self, one: Any) -> None:
        if ("blockers", one) not in self.top.findings:
            self.top.findings.append(("blockers", one))

    def _undecidable(self, condition: Any) -> dict[Any, Any]:
        reason = "Python needs a tensor's value here, to branch or as a fixed number"
        remedy = "use torch.where or torch.cond, or state what holds with torch._check"
        self._block(finding(sources.here(), reason, remedy))
        return self._values

    def _note_inputs(self, model: nn.Module, args: tuple[Any, ...]) -> None:
        names = list(inspect.signature(model.forward).parameters)
        for (first, *rest), x in _torch.pytree.tree_flatten_with_path(args)[0]:
            index = first.idx  # type: ignore[attr-defined]
            name = names[index] if len(args) <= len(names) else f"args[{index}]"
            for dim, size in enumerate(x.shape if isinstance(x, Tensor) else ()):
                if isinstance(size, torch.SymInt):
                    self._dynamic[f"{name}{_torch.pytree.keystr(tuple(rest))}.shape[{dim}]"] = size

    def _changed(self, guard: Any) -> None:
        for name, size in list(self._dynamic.items()):
            if (value := _torch.expression(size)).is_number and self._dynamic.pop(
                name, None
            ) is not None:
                reason = f"{name} is declared dynamic, but is fixed to {value} here"
                remedy = "keep the size symbolic: no int(), len(), range() or == on it"
                self.top.findings.append(("specialized", finding(sources.here(), reason, remedy)))
        if guard is not None and len(guard.free_symbols) == 1:
            self._guards.setdefault(sources.here(), guard)

    def _failed(self, error: Exception, otherwise: Place) -> None:
        place = sources.of_error(error, otherwise)
        if "Constraints violated" not in str(error) and "Dim.DYNAMIC" not in str(error):
            if all(one.source != place.source for _, one in self.top.findings):
                self._block(finding(place, f"export fails with {sources.summary(error, 1)}"))
            return
        fixed = [one for kind, one in self.top.findings if kind == "specialized"]
        for one in fixed:
            self._block(one)
        suggestion = " ".join(str(error).partition("Suggested fixes:")[2].split("\n\n")[0].split())
        remedy = f"declare {suggestion}" if suggestion else "narrow the Dim, or drop the condition"
        lines = {one.source for one in fixed}
        conditions = {at: guard for at, guard in self._guards.items() if at.source not in lines}
        for at, guard in conditions.items():
            self._block(
                finding(at, f"{guard} holds for only part of a dynamic size's range", remedy)
            )
        if not fixed and not conditions:
            self._block(finding(place, f"export fails with {sources.summary(error, 2)}", remedy))
