"""The op calls that a search times: an op's declared workloads, or those that a model makes."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from opsreg import _torch
from opsreg._torch.graphs import tensors_in
from opsreg.lowering import autocast, dispatch
from opsreg.lowering.library import PINS_ARGUMENT
from opsreg.lowering.validation import checked
from opsreg.registry.call import Arguments, tensors_among
from opsreg.registry.entry import ENTRIES, REFERENCE, Entry
from opsreg.testing import Maker


@dataclass(frozen=True, eq=False)
class Workload:
    entry: Entry
    arguments: Arguments

    def run(self) -> list[Tensor]:
        """Outputs, written tensors and gradients, which are the same on every run."""
        written = {key: x.clone() for key, x in self.entry.written(self.arguments).items()}
        inputs = [x for x in tensors_among(self.arguments).values() if x.requires_grad]
        torch.manual_seed(0)
        with torch.autograd.set_multithreading_enabled(False), checked(False):
            outputs = tensors_in(dispatch.run(self.entry, {**self.arguments, **written}))
            ends = [x for x in outputs if x.requires_grad]
            upstream = [torch.randn_like(x) for x in ends]
            grads = (
                torch.autograd.grad(ends, inputs, upstream, materialize_grads=True) if ends else ()
            )
        return [x.detach() for x in (*outputs, *written.values(), *grads)]


class _OnDevice(Maker):
    def __call__(self, *shape: int, scale: float = 1.0) -> Tensor:
        values = torch.empty(shape, device=self.device, dtype=self.dtype).normal_(0, scale)
        return values.requires_grad_()


def of_op(entry: Entry, device: str) -> Iterator[Workload]:
    """In bfloat16, with gradients."""
    for arguments in entry.workloads(_OnDevice(torch.bfloat16, device)) if entry.workloads else ():
        yield Workload(entry, entry.bind((), arguments))


def of_model(model: nn.Module, args: tuple[Any, ...]) -> list[Workload]:
    """One for each distinct call that takes a kernel, with gradients if the model is training."""
    found: dict[str, Workload] = {}

    class Recorder(torch.overrides.TorchFunctionMode):
        def __torch_function__(
            self, function: Any, _: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            if _torch.is_operator(function) and function.name() in ENTRIES:
                entry = ENTRIES[function.name()]
                named = {k: x for k, x in (kwargs or {}).items() if k != PINS_ARGUMENT}
                record(entry, autocast.cast(entry, entry.bind(args, named)))
            return function(*args, **kwargs or {})

    def record(entry: Entry, arguments: Arguments) -> None:
        tensors = tensors_among(arguments)
        facts = {**arguments, **{name: (x.shape, x.dtype) for name, x in tensors.items()}}
        if dispatch.explain(entry, arguments, None, "eager").route != REFERENCE:
            leaves = {
                n: x.detach().requires_grad_(x.requires_grad and model.training)
                for n, x in tensors.items()
            }
            found.setdefault(f"{entry.name} {facts}", Workload(entry, {**arguments, **leaves}))

    with torch.set_grad_enabled(model.training), Recorder():
        model(*args)
    return list(found.values())
