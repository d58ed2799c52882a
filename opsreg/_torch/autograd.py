"""Torch's private APIs for running autograd inside an op, and for what its nodes have saved."""

import functools
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

_hooks: Any = torch._C._autograd


@contextmanager
def without_hooks() -> Iterator[None]:
    """Lifts the hooks on saved tensors, such as a checkpoint's. `torch.func` refuses any."""
    lifted = []
    while pair := _hooks._top_saved_tensors_default_hooks(True):
        lifted.append(pair)
        _hooks._pop_saved_tensors_default_hooks()
    try:
        yield
    finally:
        for pair in reversed(lifted):
            _hooks._push_saved_tensors_default_hooks(*pair)


@contextmanager
def afresh(*, recording: bool) -> Iterator[None]:
    """Autograd works in the block as at the top of a program, also inside an operator's body."""
    keys: Any = torch._C.DispatchKey
    with ExitStack() as stack:
        if recording:
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(without_hooks())
        transforms = keys.FuncTorchDynamicLayerFrontMode, keys.FuncTorchDynamicLayerBackMode
        for key in keys.AutogradFunctionality, keys.ADInplaceOrView, *transforms:
            stack.enter_context(torch._C._SetExcludeDispatchKeyGuard(key, False))
        stack.enter_context(torch.set_grad_enabled(recording))
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        stack.enter_context(torch._C._DisableAutocast())
        yield


def wanted_now(node: Any) -> list[bool]:
    """Whether the running backward pass will use each gradient of a node's tensors."""

    def is_wanted(earlier: Any) -> bool:
        try:
            return torch._C._will_engine_execute_node(earlier)  # type: ignore[attr-defined]
        except RuntimeError:  # So it answers for a leaf that `torch.autograd.grad` was asked for.
            return True

    return [is_wanted(earlier) for earlier, _ in node.next_functions]


def saved_between(starts: Iterable[Any], ends: Iterable[Any]) -> Iterator[Any]:
    """What the nodes from `ends` back to `starts` have saved, and still take hooks for.

    It raises, as their backward would, if one has been written since.
    """
    seen, pending = {None, *starts}, [*ends]
    while pending:
        if (node := pending.pop()) in seen:
            continue
        seen.add(node)
        pending += (earlier for earlier, _ in node.next_functions)
        for name in _saving(node.__class__):
            held = getattr(node, name)
            every = held if isinstance(held, tuple | list) else [held]
            if free := [x for x in every if x.unpack_hook is None and x.data is not None]:
                unpacked = name.removeprefix("_raw")
                getattr(node, unpacked if hasattr(type(node), unpacked) else "saved_tensors")
                yield from free


@functools.cache
def _saving(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]
