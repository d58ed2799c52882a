"""Torch's private APIs for sizes and numbers that depend on a tensor's values."""

import dataclasses
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensorMode,
)
from torch.utils._python_dispatch import _disable_current_modes


def _shape_env() -> Any:
    mode: Any = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE)
    return mode and mode.shape_env


def dynamic_size(most: int | None = None) -> Any:
    """For a fake: a size that depends on the tensors' values, and is at most `most` if given."""
    if (shape_env := _shape_env()) is None:
        return 0
    size = shape_env.create_unbacked_symint()
    torch._check(size >= 0)
    if most is not None:
        torch._check(size <= most)
    return size


class PrivateMode(FakeTensorMode):
    """Its tensors are no part of any model's run."""


@contextmanager
def symbolic_sizes(sizes: Iterable[Any] = ()) -> Iterator[None]:
    """New tensors are fake. They leave no trace in a graph, nor among the guards of `sizes`."""
    from torch._functorch import config
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    symbolic = (x for x in sizes if type(x) in (torch.SymInt, torch.SymFloat))
    shape_env = next((x.node.shape_env for x in symbolic), None) or ShapeEnv()
    with config.patch(fake_tensor_allow_unsafe_data_ptr_access=False):
        mode = PrivateMode(shape_env=shape_env, allow_non_fake_inputs=True)
    with (
        _disable_current_modes(),
        torch._guards.tracing(None),
        shape_env.suppress_guards(),
        shape_env.ignore_fresh_unbacked_symbols(),
        mode,
    ):
        yield


def needs_values(error: BaseException) -> bool:
    """Whether a tracer has refused a size or a number that depends on data."""
    return isinstance(error, DynamicOutputShapeException | DataDependentOutputException)


def has_read(operator: Any, args: Any, results: Any) -> bool:
    """Whether this call on fake tensors has made a symbol for what only their values can say."""
    if {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}.isdisjoint(operator.tags):
        return False
    return is_new(results, args)


def is_new(x: Any, given: Any) -> bool:
    """Whether it has a symbol that depends on data, and is in none of the `given`."""
    from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

    kinds = torch.Tensor, torch.SymInt
    known = [one for one in torch.utils._pytree.tree_leaves(given) if isinstance(one, kinds)]
    return bool(free_unbacked_symbols(x) - free_unbacked_symbols(known))


def allow() -> bool:
    """Lets the graph being traced have such sizes. Gives whether that has changed anything."""
    if (shape_env := _shape_env()) is None:
        return False
    before = shape_env.settings
    shape_env.settings = dataclasses.replace(
        before, allow_scalar_outputs=True, allow_dynamic_output_shape_ops=True
    )
    return shape_env.settings != before


def dropping_symbols() -> AbstractContextManager[Any]:
    """For calls on stand-ins, made only to check them, so that no node need bind their symbols."""
    shape_env = _shape_env()
    return shape_env.ignore_fresh_unbacked_symbols() if shape_env else nullcontext()


def keep_symbols_of(tensors: list[torch.Tensor]) -> None:
    """A node binds the symbols in its results. Torch refuses one that made others on the way."""
    from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

    if (shape_env := _shape_env()) and (pending := shape_env.pending_fresh_unbacked_symbols):
        shown = free_unbacked_symbols(tensors)
        pending[:] = [symbol for symbol in pending if symbol in shown]
