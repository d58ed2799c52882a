"""Runs a model on fake tensors, past all that would stop such a run."""

import logging
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from opsreg import _torch
from opsreg._torch import dynamic, graphs, patches, watching
from opsreg._torch.graphs import tensors_in
from opsreg.coverage.stand_ins import MOST_ELEMENTS, StandIns
from opsreg.export.building import sources
from opsreg.launching.launches import read_by
from opsreg.lowering import dispatch, validation
from opsreg.registry.call import Arguments
from opsreg.registry.entry import Entry

_READS = {
    "numpy": ".numpy()",
    "__array__": ".numpy()",
    "tolist": ".tolist()",
    "__format__": "a tensor to print",
}


class Rehearsal:
    """One run. Subclasses watch it through `on_call`, `on_read`, `on_missing_fake` and `run_op`."""

    def __init__(
        self, first: "Rehearsal | None" = None, denied: frozenset[str] = frozenset()
    ) -> None:
        """A later run takes the guesses of the `first`, and the shapes that it learnt."""
        self.stand_ins: StandIns = StandIns(first.stand_ins.denied if first else denied)
        self.reads: dict[str, list[Any]] = defaultdict(list)
        """The numbers that each line read from tensors, in order."""
        self._results: dict[Any, Any] = first._results if first else {}
        self._depth = 0
        self.refusal: Exception | None = None
        """The last error with which one of torch's operators has refused its arguments."""

    def prepared(self, model: nn.Module, args: Any, *, train: bool) -> tuple[nn.Module, Any]:
        model, args = self.stand_ins.of(model), self.stand_ins.of(tuple(args))
        if not (train and model.training):
            for module in model.modules():
                module.training = train
        return model, args

    @contextmanager
    def running(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(patches.intercepting(self._intercept))
            stack.enter_context(patches.replacing_fake_methods(self.methods()))
            stack.enter_context(dispatch.watched(self.run_op))
            # The tracers log and warn of each thing that the report goes on to list.
            stack.enter_context(warnings.catch_warnings(action="ignore"))
            stack.callback(logging.disable, logging.root.manager.disable)
            logging.disable(logging.ERROR)
            # A model's own launch must never get a fake tensor's address.
            stack.enter_context(read_by(lambda launch: None))
            yield

    def run_op(self, entry: Entry, arguments: Arguments) -> Any:
        validation.check_types(entry, arguments)
        if entry.fake:
            self._depth += 1  # The fake's calls are no part of the run.
            try:
                with dynamic.dropping_symbols():
                    validation.fake_outputs(entry, arguments)
            finally:
                self._depth -= 1
        return entry.call(entry.reference, arguments)

    def on_call(self, operator: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        """After each operator that the model calls."""

    def on_read(self, how: str) -> None:
        """When the host waits for a tensor's values."""

    def on_missing_fake(self, operator: Any) -> None:
        pass

    def methods(self) -> dict[str, Callable[..., Any]]:
        """In place of those of a fake tensor that need its values."""

        def reading(name: str) -> Callable[..., Any]:
            def read(original: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
                if x.fake_mode is not self.stand_ins.mode:  # type: ignore[attr-defined]
                    return original(x, *args, **kwargs)
                self.on_read(_READS[name])
                source = sources.here().source
                value = self.stand_ins.value(x, source)
                with _torch.on_real_tensors():
                    if name == "tolist":
                        self.reads[source] += value.flatten().tolist()
                    return getattr(value.detach().cpu(), name)(*args, **kwargs)

            return read

        return {name: reading(name) for name in _READS}

    def _intercept(self, mode: Any, operator: Any, args: Any, kwargs: Any, proceed: Any) -> Any:
        if self._depth:
            return proceed()
        self._depth += 1
        try:
            try:
                result = proceed()
            except Exception as error:
                is_own = mode is self.stand_ins.mode
                if is_own and watching.compares_values(error):
                    with mode:
                        return self._compared(operator, args, kwargs)
                if watching.lacks_fake(error):
                    self.on_missing_fake(operator)
                elif not (is_own and self._runs_for_real(operator, args, kwargs)):
                    self.refusal = error if operator.namespace == "aten" else None
                    raise
                with mode:
                    result = self._without_fake(mode, operator, args, kwargs)
            if mode is self.stand_ins.mode:
                if any(map(_depends_on_data, _torch.pytree.tree_leaves(result))):
                    with mode:
                        result = self._settled(operator, args, kwargs, result)
                self.stand_ins.record(operator, args, kwargs, result)
            with mode:
                self.on_call(operator, args, kwargs, result)
            return result
        finally:
            self._depth -= 1

    def _settled(self, operator: Any, args: Any, kwargs: Any, result: Any) -> Any:
        """With a number for each that depends on data."""
        watching.forget_unbacked(self.stand_ins.mode)
        source = sources.here().source
        if not tensors_in(result):
            self.on_read("a number or a condition")
            real = [self.stand_ins.value(x, source) if torch.is_tensor(x) else x for x in args]
            with _torch.on_real_tensors():
                self.reads[source].append(operator(*real, **kwargs))
            return self.reads[source][-1]
        self.on_read(f"the size of {graphs.bare_name(operator)}'s result")
        if (real := self._on_values(operator, args, kwargs)) is not None:
            return _torch.pytree.tree_map_only(Tensor, _empty_like, real)
        self.stand_ins.guessed[source] += 1
        most = max(x.numel() for x in tensors_in(args))

        def filled(x: Tensor) -> Tensor:
            sizes = (_torch.bounds(n)[1] if isinstance(n, torch.SymInt) else n for n in x.shape)
            return x.new_empty([int(min(size, most)) for size in sizes])

        return _torch.pytree.tree_map_only(Tensor, filled, result)

    def _compared(self, operator: Any, args: Any, kwargs: Any) -> bool:
        """As by `torch.equal`, for which fake tensors have no symbol to give."""
        self.on_read("a number or a condition")
        if (answer := self._on_values(operator, args, kwargs)) is None:
            return self.stand_ins.guess(sources.here().source)
        return answer

    def _runs_for_real(self, operator: Any, args: Any, kwargs: Any) -> bool:
        """Some of torch's fakes refuse what its kernels take. The tracers' runs then name that."""
        if operator.namespace != "aten":
            return False
        if (real := self._on_values(operator, args, kwargs, or_zeros=True)) is not None:
            self._results.setdefault(_signature(operator, tensors_in((args, kwargs))), real)
        return real is not None

    def _on_values(self, operator: Any, args: Any, kwargs: Any, *, or_zeros: bool = False) -> Any:
        given = self.stand_ins.values((args, kwargs))
        size = sum(x.numel() for x in tensors_in((args, kwargs)))
        if size > MOST_ELEMENTS or (given is None and not or_zeros):
            return None
        with _torch.on_real_tensors(), torch.no_grad():
            fresh = torch.clone if given else lambda x: _empty_like(x).zero_()
            args, kwargs = _torch.pytree.tree_map_only(Tensor, fresh, given or (args, kwargs))
            try:
                return operator(*args, **kwargs)
            except (RuntimeError, IndexError, ValueError):
                return None

    def _without_fake(self, mode: Any, operator: Any, args: Any, kwargs: Any) -> Any:
        """Shapes from a real call if that is small, and else the first argument's."""
        inputs = tensors_in((args, kwargs))
        key = _signature(operator, inputs)
        if key not in self._results and mode is self.stand_ins.mode:
            self._results[key] = self._on_values(operator, args, kwargs, or_zeros=True)
        if self._results.get(key) is None:
            self.stand_ins.guessed[sources.here().source] += 1
            outputs = [_empty_like(inputs[0]) for _ in range(graphs.output_count(operator))]
            return outputs[0] if len(outputs) == 1 else tuple(outputs) or None
        symbolic = {_torch.example_size(n): n for x in inputs[::-1] for n in x.shape[::-1]}

        def like(x: Tensor) -> Tensor:
            return inputs[0].new_empty([symbolic.get(n, n) for n in x.shape], dtype=x.dtype)

        return _torch.pytree.tree_map_only(Tensor, like, self._results[key])


def _signature(operator: Any, inputs: list[Tensor]) -> Any:
    return operator, tuple(tuple(map(_torch.example_size, x.shape)) for x in inputs)


def _depends_on_data(x: Any) -> bool:
    if isinstance(x, Tensor):
        return any(isinstance(size, torch.SymInt) for size in x.shape)
    return isinstance(x, torch.SymInt | torch.SymFloat | torch.SymBool)


def _empty_like(x: Tensor) -> Tensor:
    return torch.empty(x.shape, dtype=x.dtype, device=x.device)
