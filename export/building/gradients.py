"""Lets a packaged model call `torch.autograd.grad`, as a potential does for its forces.

Export records operations above autograd, so it would lose what a backward has saved. The call
therefore stays one node, and autograd runs when the compiler traces the program's ops.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from opsreg import _torch
from opsreg.errors import PackageError

NAMES = "opsreg::requiring_grad", "opsreg::grad"
"""Saved programs hold these, so their schemas are a stored format."""

_library = torch.library.Library("opsreg", "FRAGMENT")
_library.define("requiring_grad(Tensor(a) x) -> Tensor(a)")
_library.define(
    "grad(Tensor[] outputs, Tensor[] inputs, Tensor[] grad_outputs, bool create_graph, "
    "bool allow_unused) -> Tensor[]"
)
_SETTERS = Tensor.requires_grad_, Tensor.requires_grad.__set__  # type: ignore[attr-defined]


def _requiring_grad(x: Tensor) -> Tensor:
    return x.view_as(x) if x.requires_grad else x.detach().requires_grad_()


def _grad(
    outputs: Any, inputs: Any, grad_outputs: Any, create_graph: bool, allow_unused: bool
) -> list[Tensor]:
    if all(x.requires_grad for x in (*outputs, *inputs)):
        options = {
            "retain_graph": True,
            "create_graph": create_graph,
            "materialize_grads": allow_unused,
        }
        # A GPU's own thread would lack this one's pins and settings.
        with torch.autograd.set_multithreading_enabled(False):
            return [*torch.autograd.grad(outputs, inputs, grad_outputs, **options)]
    if _torch.tracer_active() and not _torch.tracer_records():  # Only the shapes are wanted.
        return [torch.empty_like(x) for x in inputs]
    raise PackageError(
        "the model calls torch.autograd.grad on tensors that require no gradient. A package is "
        "traced under no_grad, so compute them inside `with torch.enable_grad():`"
    )


_library.impl("requiring_grad", _requiring_grad, "CompositeImplicitAutograd")
_library.impl("grad", _grad, "CompositeImplicitAutograd")


@contextmanager
def as_nodes(model: nn.Module) -> Iterator[None]:
    """Export `model` in the block. Export's own calls, around the model's, are left alone."""
    mode = _AsNodes()
    starting = model.register_forward_pre_hook(lambda *_: setattr(mode, "in_model", True))
    ending = model.register_forward_hook(lambda *_: setattr(mode, "in_model", False))
    with starting, ending, mode:
        yield


class _AsNodes(torch.overrides.TorchFunctionMode):
    def __init__(self) -> None:
        self.in_model = False
        self._replaced: dict[int, tuple[Tensor, Tensor]] = {}
        """Tensors that came to require a gradient, each with what stands for it since."""

    def __torch_function__(self, f: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not self.in_model:
            return f(*args, **kwargs)
        if (
            f in _SETTERS
            and [*args, *kwargs.values(), True][1]
            and id(args[0]) not in self._replaced
        ):
            self._replaced[id(args[0])] = args[0], torch.ops.opsreg.requiring_grad(args[0])
            return args[0]
        if self._replaced:
            args, kwargs = _torch.pytree.tree_map_only(Tensor, self._current, (args, kwargs))
        return _as_node(*args, **kwargs) if f is torch.autograd.grad else f(*args, **kwargs)

    def _current(self, x: Tensor) -> Tensor:
        return self._replaced.get(id(x), (x, x))[1]


def _as_node(outputs: Any, inputs: Any, grad_outputs: Any, **options: Any) -> tuple[Tensor, ...]:
    if options["is_grads_batched"]:
        raise PackageError("a package cannot hold torch.autograd.grad with is_grads_batched=True")
    given = (
        [grad_outputs] if torch.is_tensor(grad_outputs) else grad_outputs or [None] * len(outputs)
    )
    seeds = [torch.ones_like(x) if g is None else g for x, g in zip(outputs, given, strict=True)]
    return tuple(
        torch.ops.opsreg.grad(
            outputs, inputs, seeds, options["create_graph"], bool(options["allow_unused"])
        )
    )
