"""The op calls that a search times: an op's declared workloads, or those that a model makes."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from opsreg import _torch, targets
from opsreg._torch.graphs import tensors_in
from opsreg.lowering import autocast, dispatch
from opsreg.lowering.library import PINS_ARGUMENT
from opsreg.lowering.validation import checked, common_device
from opsreg.registry.call import Arguments, describe, is_float8, tensors_among
from opsreg.registry.entry import ENTRIES, REFERENCE, Entry
from opsreg.registry.routing import is_eligible
from opsreg.registry.samples import Maker, bound

_DTYPES = torch.bfloat16, torch.float16, torch.float32


@dataclass(frozen=True, eq=False)
class Workload:
    entry: Entry
    arguments: Arguments

    def frozen(self, keys: Iterable[str] | None = None) -> "Workload":
        """With no gradient for these tensors, or for any."""
        tensors = tensors_among(self.arguments)
        detached = {key: tensors[key].detach() for key in (tensors if keys is None else keys)}
        return Workload(self.entry, {**self.arguments, **detached})

    def takes(self, route: str | None = None) -> bool:
        """Whether it can take this route, or some kernel."""
        device = common_device(self.entry, self.arguments)
        call = describe(self.arguments, targets.of(device), "eager")
        routes = self.entry.routes[:-1] if route is None else [route]
        return any(is_eligible(self.entry, call, name) for name in routes)

    def on_a_kernel(self) -> "Workload | None":
        """With only the gradients that some kernel gives."""
        if self.takes() or not self.frozen().takes():
            return self if self.takes() else None
        every = {*tensors_among(self.arguments)}
        return self.frozen(key for key in every if not self.frozen(every - {key}).takes())

    def run(self) -> list[Tensor]:
        """Outputs, written tensors and gradients, which are the same on every run."""
        written = {key: x.clone() for key, x in self.entry.written(self.arguments).items()}
        inputs = [x for x in tensors_among(self.arguments).values() if x.requires_grad]
        torch.manual_seed(0)
        with torch.autograd.set_multithreading_enabled(False), checked(False):
            outputs = tensors_in(dispatch.run(self.entry, {**self.arguments, **written}))
            ends = [x for x in outputs if x.requires_grad]
            upstream = [torch.randn(x.shape, device=x.device).to(x.dtype) for x in ends]
            grads = (
                torch.autograd.grad(ends, inputs, upstream, materialize_grads=True) if ends else ()
            )
        return [x.detach() for x in (*outputs, *written.values(), *grads)]


class _OnDevice(Maker):
    def __call__(self, *shape: int, scale: float = 1.0) -> Tensor:
        values = torch.empty(shape, device=self.device, dtype=self.dtype).normal_(0, scale)
        return values.requires_grad_()


def declared(entry: Entry, device: str, dtype: torch.dtype) -> Iterator[Workload]:
    """With gradients for all that is made from the maker's floats."""
    for given in entry.workloads(_OnDevice(dtype, device)) if entry.workloads else ():
        arguments = bound(entry, given)
        leaves = {
            key: x.detach().requires_grad_(not entry.mutates and not is_float8(x.dtype))
            for key, x in tensors_among(arguments).items()
            if x.requires_grad
        }
        yield Workload(entry, arguments | leaves)


def first_dtype(entry: Entry, device: str) -> torch.dtype:
    """In which a kernel takes some workload, or else float32."""
    fitting = (d for d in _DTYPES if any(w.frozen().takes() for w in declared(entry, device, d)))
    return next(fitting, torch.float32)


def of_op(entry: Entry, device: str) -> Iterator[Workload]:
    """Those that take a kernel, with the gradients that it gives."""
    every = declared(entry, device, first_dtype(entry, device))
    return filter(None, (workload.on_a_kernel() for workload in every))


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
