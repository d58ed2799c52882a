"""Gives a differentiable function the form of a kernel: a forward that saves, and a backward."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from opsreg._torch import autograd, graphs
from opsreg.lowering.autograd import DROPPED, Kept, KernelCall
from opsreg.registry.call import Arguments, tensors_among


def leaves_of(outputs: Sequence[Any]) -> list[Any]:
    """Each output is a tensor, None or a list. Pytree would double an eager call's cost."""
    return [x for one in outputs for x in (one if isinstance(one, list | tuple) else [one])]


def mapped(function: Callable[[Tensor], Tensor], x: Any) -> Any:
    if isinstance(x, list | tuple):
        return (list if isinstance(x, list) else tuple)([mapped(function, one) for one in x])
    return function(x) if isinstance(x, Tensor) else x


class Tape:
    """A call's autograd graph, apart from the tensors that it saves.

    Those are saved by the op's own node, so checkpointing and offloading see them once.
    """

    def record(
        self, function: Callable[[Arguments], Any], arguments: Arguments, wanted: Sequence[str]
    ) -> tuple[Any, list[Tensor]]:
        """The results and the saved tensors. Each wanted tensor must have a node of its own."""
        slots = self._slots = list[Tensor]()

        def pack(x: Tensor) -> int:
            slots.append(x.detach())
            return len(slots) - 1

        with torch.enable_grad(), autograd.without_hooks():
            self._starts = [get_gradient_edge(arguments[key]) for key in wanted]
            results = function(arguments)
            self._ends = {
                n: get_gradient_edge(x)
                for n, x in enumerate(leaves_of(results))
                if isinstance(x, Tensor) and x.requires_grad
            }
        starts, ends = ([edge.node for edge in x] for x in (self._starts, self._ends.values()))
        for one in autograd.saved_between(starts, ends):
            one.register_hooks(pack, slots.__getitem__)
        saved, slots[:] = slots[:], []
        return mapped(Tensor.detach, results), saved

    def gradients(self, grads: Sequence[Any], saved: Sequence[Tensor]) -> tuple[Any, ...]:
        """From one gradient for each leaf of the results."""
        if not self._ends:
            return (None,) * len(self._starts)
        self._slots[:] = saved
        ends, passed = [*self._ends.values()], [grads[n] for n in self._ends]
        try:
            with torch.autograd.set_multithreading_enabled(False):  # Launches are read by thread.
                return torch.autograd.grad(ends, self._starts, passed, True, allow_unused=True)
        finally:
            self._slots.clear()


class TapedCall(KernelCall):
    """A kernel whose backward is autograd's, run so that the launches in that are ours to read."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._is_torchs = False

    def keep(self, arguments: Arguments, saved: tuple[Any, ...]) -> Kept:
        """An argument whose memory is saved anyway is kept too, for a second derivative."""
        tape, tensors = saved
        held, given = {*map(graphs.storage, tensors)}, tensors_among(arguments)
        kept = {key: x for key, x in given.items() if self._keeps(x, held)}
        others = {key: DROPPED if key in given else x for key, x in arguments.items()}
        constants = {key: x for key, x in others.items() if key not in kept}
        return kept | {f"#{n}": x for n, x in enumerate(tensors)}, constants | {"#": tape}

    def backward(self, grad_outputs: tuple[Any, ...], kept: dict[str, Any]) -> Any:
        saved = [x for key, x in kept.items() if key[0] == "#" and key[1:]]
        return self.gradients(kept["#"], leaves_of(grad_outputs), saved)

    def gradients(self, tape: Tape, grads: list[Any], saved: list[Tensor]) -> Any:
        grads = self._launching({"": (grads, saved)}, tape.gradients, (grads, saved), {})
        return self._require(self.kernel.forward, grads) if self.kernel.is_wrapped else grads

    def _keeps(self, x: Tensor, held: set[int]) -> bool:
        return graphs.storage(x) in held

    def _forward(self, arguments: Arguments, fresh: Sequence[str] = ()) -> tuple[Any, ...]:
        """`fresh` names the tensors that are copies, which need no view to tell them apart."""
        if not self.needs_grad:
            return *super()._forward(arguments), None, []
        with torch.enable_grad():
            shared = (key for key in self.needs_grad if key not in fresh)
            own = {key: arguments[key].view_as(arguments[key]) for key in shared}
        tape = Tape()
        outputs, saved = tape.record(super()._forward, {**arguments, **own}, self.needs_grad)
        return *outputs, tape, saved
