"""Torch's private APIs for its two dispatch modes that go by operator.

They are `FlopCounterMode` and those of selective checkpointing. A composite op is gone before it
reaches a mode, so these are told of it directly.
"""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch.utils import checkpoint
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack, _pop_mode, _push_mode

_CHECKPOINTS = checkpoint._CachingTorchDispatchMode, checkpoint._CachedTorchDispatchMode
_SAVING = checkpoint.CheckpointPolicy.MUST_SAVE, checkpoint.CheckpointPolicy.PREFER_SAVE, True

backward_number = torch._C._current_graph_task_id  # type: ignore[attr-defined]


def _is_counter(mode: Any) -> bool:
    return isinstance(
        mode, getattr(sys.modules.get("torch.utils.flop_counter"), "_FlopCounterMode", ())
    )


def _is_observer(mode: Any) -> bool:
    return isinstance(mode, _CHECKPOINTS) or _is_counter(mode)


def any_active() -> bool:
    return any(map(_is_observer, _get_current_dispatch_mode_stack()))


def counters() -> list[Any]:
    return [mode.counter for mode in _get_current_dispatch_mode_stack() if _is_counter(mode)]  # type: ignore[attr-defined]


def checkpointing() -> tuple[Any, bool]:
    """The innermost selective checkpoint's mode, if any, and whether it is recomputing."""
    modes = [mode for mode in _get_current_dispatch_mode_stack() if isinstance(mode, _CHECKPOINTS)]
    return (modes[-1], isinstance(modes[-1], _CHECKPOINTS[1])) if modes else (None, False)


@contextmanager
def lifted() -> Iterator[None]:
    """Other modes stay. None is entered again, which would reset it."""
    modes = [_pop_mode() for _ in _get_current_dispatch_mode_stack()][::-1]
    others = [mode for mode in modes if not _is_observer(mode)]
    for mode in others:
        _push_mode(mode)
    try:
        yield
    finally:
        for _ in others:
            _pop_mode()
        for mode in modes:
            _push_mode(mode)


def count(counter: Any, operator: Any, flops: int) -> None:
    for module in set(counter.mod_tracker.parents) if flops else ():
        counter.flop_counts[module][operator.overloadpacket] += flops


def shared_store(mode: Any) -> dict[str, Any]:
    """One that a checkpoint's forward and its recomputation both see."""
    return mode.storage.setdefault("opsreg", {})


def saving_policy(mode: Any, operator: Any, args: Any, kwargs: Any, results: Any = None) -> Any:
    """The policy's answer, if that is to save the call."""
    context = checkpoint.SelectiveCheckpointContext(is_recompute=False)
    if hasattr(context, "op_output"):
        context.op_output = results
    answer = mode.policy_fn(context, operator, *args, **kwargs)
    return answer if any(answer is x for x in _SAVING) else None


@contextmanager
def traced_as_one(operator: Any, args: Any, kwargs: Any, results: Any) -> Iterator[None]:
    """Under a tracer: a policy that saves the operator saves all that it is traced into."""
    mode, is_recomputing = checkpointing()
    with ExitStack() as stack:
        if mode and not is_recomputing:
            with lifted():
                answer = saving_policy(mode, operator, args, kwargs, results())
            if answer:
                stack.enter_context(patch.object(mode, "policy_fn", lambda *_, **__: answer))
        yield
