"""Runs a kernel, under autograd if gradients are needed.

Eager and traced calls take the same path. They differ only in who is handed the launches.
"""

from typing import Any

import torch

from opsreg import _torch, targets
from opsreg._torch import subclasses
from opsreg.errors import DeclarationError, RouteError
from opsreg.launching import carrier
from opsreg.launching.replay import Replay, facts
from opsreg.lowering.unchecked import spoiled_on_gpu
from opsreg.lowering.validation import as_tuple
from opsreg.registry import pins
from opsreg.registry.call import Arguments
from opsreg.registry.entry import REFERENCE, Entry, Kernel

NEEDS_GRAD = "needs_grad"
TRAITS = ("shape", "dtype")
"""What a backward may take of a tensor, as `<tensor>_<trait>`, without keeping it."""
_DROPPED = object()
"""In place of a tensor that the backward does not take."""


class KernelCall:
    """A kernel, ready for any arguments with the static facts that it was chosen on.

    With `spoils` it overwrites its outputs itself where offsets are bad.
    """

    def __init__(
        self,
        entry: Entry,
        kernel: Kernel,
        needs_grad: tuple[str, ...],
        *,
        traced: bool,
        spoils: bool,
    ) -> None:
        self.entry, self.kernel, self.needs_grad = entry, kernel, needs_grad
        self._traced, self._spoils = traced, spoils
        self._forwards = Replay(self._forward) if kernel.replay and not traced else None
        self._backwards: dict[Any, Replay] = {}
        self.not_kept = tuple(name for name in entry.defaults if name not in kernel.backward_takes)

    def __str__(self) -> str:
        return f"{self.entry.name}'s kernel {self.kernel.name!r}"

    def __call__(self, arguments: Arguments) -> Any:
        entry, is_torchs = self.entry, self.kernel.backward == "autograd"
        if self.needs_grad and not is_torchs:
            outputs = _apply(self, arguments, *[arguments[name] for name in self.needs_grad])
        else:
            if is_torchs and not (self._traced or entry.mutates):
                arguments = {name: _aligned(x) for name, x in arguments.items()}
            outputs = self.forward(arguments)
            if entry.mutates and not self._traced:
                written = [arguments[name] for name in entry.mutates]
                torch.autograd.graph.increment_version([x for x in written if x is not None])
        return outputs[0] if entry.outputs == 1 else outputs[: entry.outputs] or None

    def forward(self, arguments: Arguments) -> tuple[Any, ...]:
        """The op's outputs, then the tensors that the kernel saves."""
        return self._forwards.run(arguments) if self._forwards else self._forward(arguments)

    def backward(self, grad_outputs: tuple[Any, ...], kept: dict[str, Any]) -> Any:
        """The gradients of the tensors that need one."""
        given = dict(enumerate(grad_outputs)) | kept
        if self._forwards is None:
            return self._backward(given)
        key = (
            _torch.deterministic(),
            _torch.tf32_enabled(),
            targets.assumed(),
            facts(given.values()),
        )
        if key not in self._backwards:
            self._backwards[key] = Replay(self._backward)
        return self._backwards[key].run(given)

    def backward_of_reference(
        self, grad_outputs: tuple[Any, ...], arguments: Arguments, wanted: str
    ) -> tuple[Any, ...]:
        """Where autograd or `vmap` has to see the backward. `wanted` says what asks for that."""
        entry, create_graph = self.entry, torch.is_grad_enabled()
        lost = [name for name in entry.tensors if arguments[name] is _DROPPED]
        if lost or (entry.dropout and arguments[entry.dropout]):
            cause = f"it does not keep {', '.join(lost)}" if lost else "it drops other elements"
            raise RouteError(
                f"{self} cannot give {wanted}, nor can the reference after it, since {cause}; "
                "run the forward under opsreg.pin('reference')"
            )
        with torch.enable_grad(), pins.added(REFERENCE):
            # One tensor may be several arguments, and each must get only its own gradient.
            own = {name: arguments[name].view_as(arguments[name]) for name in self.needs_grad}
            outputs = as_tuple(
                entry.reference(**{name: arguments[name] for name in entry.defaults} | own)
            )
        pairs = [pair for pair in zip(outputs, grad_outputs, strict=True) if pair[0].requires_grad]
        return torch.autograd.grad(
            [output for output, _ in pairs], [*own.values()], [grad for _, grad in pairs],
            create_graph=create_graph, materialize_grads=True,
        )  # fmt: skip

    def _forward(self, arguments: Arguments) -> tuple[Any, ...]:
        entry, kernel, taken = self.entry, self.kernel, arguments
        if NEEDS_GRAD in kernel.forward_takes or len(kernel.forward_takes) < len(arguments):
            known = {NEEDS_GRAD: self.needs_grad, **arguments}
            taken = {name: known[name] for name in kernel.forward_takes}
        results = as_tuple(self._launching(arguments, kernel.forward, (), taken))
        if len(results) != entry.outputs + len(kernel.saves):
            raise DeclarationError(
                f"{self} returned {len(results)} values, but the op has {entry.outputs} "
                f"outputs and the kernel saves {len(kernel.saves)} more"
            )
        if not self._spoils:
            return results
        outputs, saved = results[: entry.outputs], results[entry.outputs :]
        return *self._launching({}, spoiled_on_gpu, (entry, arguments, outputs), {}), *saved

    def _backward(self, given: dict[Any, Any]) -> tuple[Any, ...]:
        """`given` has the outputs' gradients by number, and what was kept by name."""
        grad_outputs = [given[n] for n in range(self.entry.outputs)]
        kept = {name: given[name] for name in self.kernel.backward_takes}
        grads = self._launching(given, self.kernel.backward, grad_outputs, kept)
        if not isinstance(grads, dict):
            grads = dict(zip(self.entry.tensors, as_tuple(grads), strict=False))
        for name in self.needs_grad:
            if grads.get(name) is None:
                raise DeclarationError(f"the backward of {self} gave no gradient for {name}")
        return tuple(grads[name] for name in self.needs_grad)

    def _launching(self, given: Arguments, launcher: Any, args: Any, kwargs: Arguments) -> Any:
        before = _torch.trace_launches(False)  # `wrap_triton` then gives the kernel itself.
        try:
            if not self._traced:
                return launcher(*args, **kwargs)
            with carrier.tracing(x for name, x in given.items() if name not in self.entry.mutates):
                return launcher(*args, **kwargs)
        finally:
            _torch.trace_launches(before)


def _aligned(x: Any) -> Any:
    """Torch's fused attention fails on misaligned rows whose width would let them be aligned."""
    if not (isinstance(x, torch.Tensor) and x.ndim > 1 and x.stride(-1) == 1):
        return x
    width, *steps = (
        n * x.itemsize % 16 for n in (x.shape[-1], x.storage_offset(), *x.stride()[:-1])
    )
    return x.clone(memory_format=torch.contiguous_format) if any(steps) and not width else x


class _KernelFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: KernelCall, arguments: Arguments, *inputs: torch.Tensor) -> Any:
        results = call.forward(arguments)
        count = call.entry.outputs
        known = dict(zip(call.kernel.saves, results[count:], strict=True), **arguments)
        known[NEEDS_GRAD] = call.needs_grad
        tensors, constants = {}, {}
        for name in call.kernel.backward_takes:
            if name not in known:
                owner, _, trait = name.rpartition("_")
                constants[name] = getattr(known[owner], trait, None)
            elif (value := known[name]) is not None and isinstance(value, torch.Tensor):
                tensors[name] = value
            else:
                constants[name] = value
        for name in call.not_kept:
            constants[name] = _DROPPED if isinstance(x := arguments[name], torch.Tensor) else x
        ctx.kept = call, tuple(tensors), constants
        ctx.save_for_backward(*tensors.values())
        return results[:count]

    @staticmethod
    def backward(ctx: Any, *grad_outputs: torch.Tensor) -> Any:
        call, names, constants = ctx.kept
        kept = dict(zip(names, ctx.saved_tensors, strict=True), **constants)
        with _torch.autocast_disabled():
            if torch.is_grad_enabled():
                grads = call.backward_of_reference(grad_outputs, kept, "a second derivative")
            elif any(map(subclasses.is_batched, grad_outputs)):
                grads = call.backward_of_reference(grad_outputs, kept, "batched gradients")
            else:
                grads = call.backward(tuple(map(subclasses.waited, grad_outputs)), kept)
        return None, None, *grads


_apply = _torch.bare_apply(_KernelFunction)
