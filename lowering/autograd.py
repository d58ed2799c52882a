"""Runs a kernel, under autograd if gradients are needed.

Eager and traced calls take the same path. They differ only in whether `wrap_triton` makes a
launch or records it for Inductor.
"""

from dataclasses import dataclass
from typing import Any

import torch

from opsreg import _torch
from opsreg.errors import DeclarationError, RouteError
from opsreg.lowering.unchecked import spoiled_on_gpu
from opsreg.lowering.validation import as_tuple
from opsreg.registry.call import Arguments
from opsreg.registry.entry import Entry, Function, Kernel

NEEDS_GRAD = "needs_grad"
TRAITS = ("shape", "dtype")
"""What a backward may take of a tensor, as `<tensor>_<trait>`, without keeping it."""


@dataclass(frozen=True, slots=True)
class KernelCall:
    """A kernel, ready for any arguments with the facts that it was chosen on."""

    entry: Entry
    kernel: Kernel
    needs_grad: tuple[str, ...]
    traced: bool
    spoils: bool
    """Whether it overwrites its outputs itself where offsets are bad."""

    def __str__(self) -> str:
        return f"{self.entry.name}'s kernel {self.kernel.name!r}"

    def __call__(self, arguments: Arguments) -> Any:
        if self.needs_grad and self.kernel.backward != "autograd":
            inputs = [arguments[name] for name in self.needs_grad]
            outputs = _apply(self, arguments, *inputs)
        else:
            if self.kernel.backward == "autograd" and not (self.traced or self.entry.mutates):
                arguments = {name: _aligned(x) for name, x in arguments.items()}
            outputs = self.forward(arguments)[: self.entry.outputs]
            if self.entry.mutates and not self.traced:
                written = [arguments[name] for name in self.entry.mutates]
                torch.autograd.graph.increment_version([x for x in written if x is not None])
        return outputs[0] if len(outputs) == 1 else outputs or None

    def forward(self, arguments: Arguments) -> tuple[Any, ...]:
        """The op's outputs, then the tensors that the kernel saves."""
        kernel, given = self.kernel, arguments
        if NEEDS_GRAD in kernel.forward_takes:
            arguments = {NEEDS_GRAD: self.needs_grad, **arguments}
        if len(kernel.forward_takes) < len(arguments):
            arguments = {name: arguments[name] for name in kernel.forward_takes}
        results = as_tuple(self.launching(kernel.forward, (), arguments))
        if len(results) != self.entry.outputs + len(kernel.saves):
            raise DeclarationError(
                f"{self} returned {len(results)} values, but the op has {self.entry.outputs} "
                f"outputs and the kernel saves {len(kernel.saves)} more"
            )
        if self.spoils:
            outputs, saved = results[: self.entry.outputs], results[self.entry.outputs :]
            return *self.launching(spoiled_on_gpu, (self.entry, given, outputs), {}), *saved
        return results

    def launching(self, function: Function, args: tuple[Any, ...], kwargs: Arguments) -> Any:
        before = _torch.trace_launches(self.traced)
        try:
            return function(*args, **kwargs)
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
        ctx.kept = call, tuple(tensors), constants
        ctx.save_for_backward(*tensors.values())
        return results[:count]

    @staticmethod
    def backward(ctx: Any, *grad_outputs: torch.Tensor) -> Any:
        call, names, constants = ctx.kept
        if torch.is_grad_enabled():
            raise RouteError(
                f"{call} has no second derivative, which create_graph=True asks for; "
                "run the forward under opsreg.pin('reference')"
            )
        kept = dict(zip(names, ctx.saved_tensors, strict=True), **constants)
        with _torch.autocast_disabled():
            grads = call.launching(call.kernel.backward, grad_outputs, kept)
        if not isinstance(grads, dict):
            grads = dict(zip(call.entry.tensors, as_tuple(grads), strict=False))
        for name in call.needs_grad:
            if grads.get(name) is None:
                raise DeclarationError(f"the backward of {call} gave no gradient for {name}")
        return None, None, *(grads[name] for name in call.needs_grad)


_apply = _torch.bare_apply(_KernelFunction)
