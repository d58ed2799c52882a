"""Shows a call as one operator to `FlopCounterMode`, selective checkpointing and the profiler."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opsreg import _torch
from opsreg._torch import graphs, observers, pytree
from opsreg.lowering import validation
from opsreg.lowering.autograd import Kept
from opsreg.lowering.wrapping.tape import TapedCall
from opsreg.registry import lists, pins
from opsreg.registry.call import Arguments, tensors_among
from opsreg.registry.entry import REFERENCE, Entry, Kernel

BACKWARD_FLOPS = 2
"""As a multiple of the forward's."""


def run(entry: Entry, arguments: Arguments, body: Callable[[Entry, Arguments], Any]) -> Any:
    """`body` makes the call, unseen by them."""
    arguments = {**arguments, **validation.plain_numbers(entry, arguments)}
    validation.check_types(entry, arguments)
    tensors = tensors_among(arguments) if torch.is_grad_enabled() and not entry.mutates else {}
    wanted = tuple(key for key, x in tensors.items() if x.requires_grad)
    kernel = Kernel("observed", lambda **x: body(entry, entry.bind((), x)), (*entry.defaults,))
    return _ObservedCall(entry, kernel, wanted, traced=False)(arguments)


def profiled(entry: Entry, arguments: Arguments) -> Any:
    """A range, which with `record_shapes` has the op's tensors and its declared FLOPs."""
    notes = {}
    with suppress(Exception):  # The call itself says what is wrong with its arguments.
        notes = {"flops": int(entry.call(entry.flops, arguments))} if entry.flops else {}
    return _torch.profiled_as(entry.name, [*tensors_among(arguments).values()], notes)


def as_passed(entry: Entry, arguments: Arguments) -> tuple[list[Any], dict[str, Any]]:
    """The arguments by position and by name, as torch's dispatcher would give them."""
    named = lists.nested(arguments)
    return [named.pop(name) for name in entry.positional], named


def flops(entry: Entry, arguments: Arguments) -> int:
    """Of the forward: as declared, or else as torch counts the reference's."""
    from torch.utils.flop_counter import FlopCounterMode

    given = validation.stand_ins(arguments, "meta")
    if entry.flops:
        return int(entry.call(entry.flops, given))
    with FlopCounterMode(display=False) as counter, torch.no_grad(), pins.added(REFERENCE):
        try:
            entry.call(entry.reference, given)
        except (RuntimeError, NotImplementedError):  # A size depends on data.
            counter.flop_counts.clear()
            copies = {key: x.clone() for key, x in entry.written(arguments).items()}
            entry.call(entry.reference, {**arguments, **copies})
    return counter.get_total_flops()


class _Saved(NamedTuple):
    """A call that a checkpoint's policy has chosen not to repeat."""

    results: Any
    versions: list[int]
    generators: list[tuple[torch.Generator, Tensor]]
    """With their states after it, so that later calls draw what they drew."""


class _ObservedCall(TapedCall):
    _flops = 0

    def forward(self, arguments: Arguments) -> tuple[Any, ...]:
        counters, (mode, is_recomputing) = observers.counters(), observers.checkpointing()
        with observers.lifted():
            if is_recomputing and (results := _recalled(observers.shared_store(mode))):
                return results
            results = super().forward(arguments)
            if counters:
                self._flops = flops(self.entry, arguments)
            if mode and not is_recomputing:
                self._offer(mode, arguments, results)
        for counter in counters:
            observers.count(counter, self.entry.operator, self._flops)
        return results

    def keep(self, arguments: Arguments, saved: tuple[Any, ...]) -> Kept:
        with observers.lifted():
            return super().keep(arguments, saved)

    def backward(self, grad_outputs: tuple[Any, ...], kept: dict[str, Any]) -> Any:
        for counter in observers.counters():
            observers.count(counter, self.entry.operator, BACKWARD_FLOPS * self._flops)
        with observers.lifted():
            return super().backward(grad_outputs, kept)

    def _keeps(self, x: Tensor, held: set[int]) -> bool:
        return True

    def _offer(self, mode: Any, arguments: Arguments, results: tuple[Any, ...]) -> None:
        entry, saved = self.entry, None
        outputs = validation.as_result(entry, results[: entry.outputs])
        if observers.saving_policy(mode, entry.operator, *as_passed(entry, arguments), outputs):
            device = validation.common_device(entry, arguments)
            gpus = [torch.cuda.default_generators[device.index]] if device.type == "cuda" else []
            states = [(one, one.get_state()) for one in (torch.default_generator, *gpus)]
            saved = _Saved(_detached(results), _versions(results), states)
        observers.shared_store(mode).setdefault("calls", []).append(saved)


def _recalled(store: dict[str, Any]) -> Any:
    """The next call's results, if they were saved and have not been written or taken since."""
    key = str(observers.backward_number())
    turn = store[key] = store.get(key, -1) + 1
    if turn >= len(calls := store.get("calls", [])):
        return None
    saved, calls[turn] = calls[turn], None
    if saved is None or _versions(saved.results) != saved.versions:
        return None
    for generator, state in saved.generators:
        generator.set_state(state)
    return saved.results


def _detached(results: Any) -> Any:
    return pytree.tree_map_only(Tensor, Tensor.detach, results)


def _versions(results: Any) -> list[int]:
    return [*map(_torch.writes_to, graphs.tensors_in(results))]
