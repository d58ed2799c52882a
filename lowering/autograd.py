"""Runs a kernel, under autograd if gradients are needed.

Eager and traced calls take the same path. They differ only in who is handed the launches.
"""

from typing import Any

import torch

from opsreg import _torch, targets
from opsreg._torch import autograd, graphs, subclasses
from opsreg.errors import RouteError
from opsreg.launching import carrier
from opsreg.launching.replay import Replay, facts
from opsreg.lowering.unchecked import spoiled_on_gpu
from opsreg.lowering.validation import as_tuple, outputs_of
from opsreg.registry import lists, pins
from opsreg.registry.call import Arguments
from opsreg.registry.entry import REFERENCE, Entry, Kernel
from opsreg.registry.signatures import LIST, fault

NEEDS_GRAD = "needs_grad"
TRAITS = ("shape", "dtype")
"""What a backward may take of a tensor, as `<tensor>_<trait>`, without keeping it."""
_SKIPPED = "skipped gradients"
DROPPED = object()
"""In place of a tensor that the backward does not take."""

Kept = tuple[dict[str, torch.Tensor], dict[str, Any]]
"""What a backward is given: the tensors, and all else."""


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
        spoils: bool = False,
    ) -> None:
        self.entry, self.kernel, self.needs_grad = entry, kernel, needs_grad
        self.gives_lists = LIST in entry.returns
        self._traced, self._spoils = traced, spoils
        self._is_torchs = kernel.backward == "autograd"
        self._wanted = tuple(dict.fromkeys(map(lists.owner, needs_grad)))
        self._forwards = Replay(self._forward) if kernel.replay and not traced else None
        self._replays_backward = self._forwards and not (self.gives_lists or kernel.backward_is_op)
        self._backwards: dict[Any, Replay] = {}
        self._not_kept = [name for name in entry.defaults if name not in kernel.backward_takes]

    def __str__(self) -> str:
        return f"{self.entry.name}'s kernel {self.kernel.name!r}"

    def __call__(self, arguments: Arguments) -> Any:
        entry = self.entry
        if self.needs_grad and not self._is_torchs:
            outputs = _apply(self, arguments, *[arguments[name] for name in self.needs_grad])
            if self.gives_lists:
                outputs = _torch.pytree.tree_unflatten(outputs[:-1], outputs[-1])
        else:
            if self._is_torchs and not (self._traced or entry.mutates):
                arguments = {name: _aligned(x) for name, x in arguments.items()}
            outputs = self.forward(arguments)
            if entry.mutates and not self._traced:
                torch.autograd.graph.increment_version([*entry.written(arguments).values()])
        return outputs[0] if entry.outputs == 1 else outputs[: entry.outputs] or None

    def forward(self, arguments: Arguments) -> tuple[Any, ...]:
        """The op's outputs, then the values that the kernel saves."""
        return self._forwards.run(arguments) if self._forwards else self._forward(arguments)

    def keep(self, arguments: Arguments, saved: tuple[Any, ...]) -> Kept:
        known = dict(zip(self.kernel.saves, saved, strict=True), **arguments)
        known[NEEDS_GRAD] = self._wanted
        takes, others = self.kernel.backward_takes, self._not_kept
        if self.entry.lists or list in map(type, saved):
            known = lists.flattened(known, self.kernel.saves)
            members = [key for key in known if key != lists.owner(key)]
            takes = (*takes, *(key for key in members if lists.owner(key) in takes))
            others = [key for key in arguments if key not in takes]
        tensors, constants = {}, {}
        for name in takes:
            if name not in known:
                owner, _, trait = name.rpartition("_")
                constants[name] = getattr(known[owner], trait, None)
            elif (value := known[name]) is not None and isinstance(value, torch.Tensor):
                tensors[name] = value
            else:
                constants[name] = value
        for name in others:
            constants[name] = DROPPED if isinstance(x := arguments[name], torch.Tensor) else x
        return tensors, constants

    def narrowed(self, wanted: list[bool]) -> dict[str, tuple[str, ...]]:
        """What the backward is told, if only some of the gradients will be used."""
        keys = [key for key, is_wanted in zip(self.needs_grad, wanted, strict=True) if is_wanted]
        keys = keys or [*self.needs_grad]
        skipped = tuple(key for key in self.needs_grad if key not in keys)
        return {
            NEEDS_GRAD: tuple(dict.fromkeys([*map(lists.owner, keys), *keys])),
            _SKIPPED: skipped,
        }

    def backward(self, grad_outputs: tuple[Any, ...], kept: dict[str, Any]) -> Any:
        """The gradients of the tensors that need one."""
        given = dict(enumerate(grad_outputs)) | kept
        if not self._replays_backward:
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

    def visible_backward(
        self, grad_outputs: tuple[Any, ...], kept: dict[str, Any], *, batched: bool
    ) -> tuple[Any, ...]:
        """Where autograd or `vmap` has to see it. What a kernel saves has no history for them."""
        entry, kernel, create_graph = self.entry, self.kernel, torch.is_grad_enabled()
        if kernel.backward_is_op and not {*kernel.saves} & {*kernel.backward_takes}:
            with pins.added(REFERENCE if batched else ""):
                return self.backward(grad_outputs, kept)
        arguments = {key: x for key, x in kept.items() if lists.owner(key) in entry.defaults}
        arguments = {key: arguments[key] for key in sorted(arguments, key=self._place)}
        lost = [key for key, x in arguments.items() if x is DROPPED]
        if lost or (entry.dropout and arguments[entry.dropout]):
            wanted = "batched gradients" if batched else "a second derivative"
            cause = f"it does not keep {', '.join(lost)}" if lost else "it drops other elements"
            raise RouteError(
                f"{self} cannot give {wanted}, nor can the reference after it, since {cause}; "
                "run the forward under opsreg.pin('reference')"
            )
        with torch.enable_grad(), pins.added(REFERENCE):
            # One tensor may be several arguments, and each must get only its own gradient.
            own = {name: arguments[name].view_as(arguments[name]) for name in self.needs_grad}
            outputs = outputs_of(entry, entry.call(entry.reference, arguments | own))
        pairs = zip(*map(_torch.pytree.tree_leaves, (outputs, grad_outputs)), strict=True)
        ends, grads = zip(
            *((x, g) for x, g in pairs if x is not None and x.requires_grad), strict=True
        )
        return torch.autograd.grad(
            ends, [*own.values()], grads, create_graph=create_graph, materialize_grads=True
        )

    def _place(self, key: str) -> int:
        return [*self.entry.defaults].index(lists.owner(key))

    def _forward(self, arguments: Arguments) -> tuple[Any, ...]:
        entry, kernel = self.entry, self.kernel
        results = self._launching(arguments, kernel.forward, (), self._taken(arguments))
        results = as_tuple(results) if kernel.saves else outputs_of(entry, results)
        if len(results) != entry.outputs + len(kernel.saves):
            raise fault(
                kernel.forward,
                f"{self} returned {len(results)} values, but the op has {entry.outputs} "
                f"outputs and the kernel saves {len(kernel.saves)} more",
            )
        if not self._spoils:
            return results
        outputs, saved = results[: entry.outputs], results[entry.outputs :]
        return *self._launching({}, spoiled_on_gpu, (entry, arguments, outputs), {}), *saved

    def _taken(self, arguments: Arguments) -> Arguments:
        takes = self.kernel.forward_takes
        if NEEDS_GRAD not in takes and len(takes) == len(arguments):
            return lists.nested(arguments) if self.entry.lists else arguments
        known = {NEEDS_GRAD: self._wanted, **arguments}
        return {name: lists.value(known, name) for name in takes}

    def _backward(self, given: dict[Any, Any]) -> tuple[Any, ...]:
        """`given` has the outputs' gradients by number, and what was kept by name."""
        entry, backward = self.entry, self.kernel.backward
        grad_outputs = [given[n] for n in range(entry.outputs)]
        kept = {name: lists.value(given, name) for name in self.kernel.backward_takes}
        grads = self._launching(given, backward, grad_outputs, kept)
        if not isinstance(grads, dict):
            is_one_list = entry.tensors == entry.lists[:1] and isinstance(grads, list)
            grads = dict(
                zip(entry.tensors, [grads] if is_one_list else as_tuple(grads), strict=False)
            )
        grads = lists.flattened(grads, entry.lists) if entry.lists else grads
        found = [grads.get(name) for name in self.needs_grad]
        return self._require(backward, found, given.get(_SKIPPED, ()))

    def _require(self, function: Any, grads: Any, skipped: Any = ()) -> tuple[Any, ...]:
        for name, grad in zip(self.needs_grad, grads, strict=True):
            if grad is None and name not in skipped:
                raise fault(
                    function,
                    f"the backward of {self} gave no gradient for {name}; return one, or add "
                    f"opsreg.no_gradients({lists.owner(name)!r}) to its requirements",
                )
        return tuple(grads)

    def _launching(self, given: Arguments, launcher: Any, args: Any, kwargs: Arguments) -> Any:
        before = _torch.trace_launches(False)  # `wrap_triton` then gives the kernel itself.
        try:
            if not self._traced:
                return launcher(*args, **kwargs)
            read_only = [x for key, x in given.items() if not self.entry.writes(str(key))]
            with carrier.tracing(graphs.tensors_in(read_only)):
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
        results, count = call.forward(arguments), call.entry.outputs
        tensors, constants = call.keep(arguments, results[count:])
        ctx.kept = call, tuple(tensors), constants
        ctx.save_for_backward(*tensors.values())
        if not call.gives_lists:
            return results[:count]
        leaves, ctx.layout = _torch.pytree.tree_flatten(results[:count])
        return *leaves, ctx.layout

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> Any:
        call, names, constants = ctx.kept
        kept = dict(zip(names, ctx.saved_tensors, strict=True), **constants)
        if call.kernel.backward_is_op and NEEDS_GRAD in kept:
            kept |= call.narrowed(autograd.wanted_now(ctx))
        batched = any(map(subclasses.is_batched, grads))
        grads = tuple(map(subclasses.waited, grads))
        if call.gives_lists:
            grads = _torch.pytree.tree_unflatten(grads[:-1], ctx.layout)
        with _torch.autocast_disabled():
            if batched or torch.is_grad_enabled():
                return None, None, *call.visible_backward(grads, kept, batched=batched)
            if not _torch.is_profiling():
                return None, None, *call.backward(grads, kept)
            with _torch.profiled_as(f"{call.entry.name} backward"):
                return None, None, *call.backward(grads, kept)


_apply = _torch.bare_apply(_KernelFunction)
