"""The private torch APIs through which dynamic tables follow a training loop."""

import inspect
import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

backward_number = torch._C._current_graph_task_id
never_compiled = torch._disable_dynamo
subclasses_disabled = torch._C.DisableTorchFunctionSubclass
unscale_each = torch._amp_foreach_non_finite_check_and_unscale_
zero_each = torch._foreach_zero_

_call_sites = itertools.count()


def in_backward() -> bool:
    return backward_number() != -1


def may_be_recomputed() -> bool:
    """Whether this could be the first pass of a checkpoint, be it reentrant or not."""
    is_in_function = not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
    return is_in_function or torch._C._autograd._top_saved_tensors_default_hooks(False) is not None


def after_backward(callback: Callable[[], Any]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def has_accumulation_hook(x: torch.Tensor, hook: Any) -> bool:
    return hook in (x._post_accumulate_grad_hooks or {}).values()


def call_site_number() -> int:
    """Another for each call that Dynamo traces."""
    return next(_call_sites)


call_site_number._dynamo_marked_constant = True  # type: ignore[attr-defined]


def called_by_grad_scaler() -> bool:
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_qualname != "GradScaler.step":
        frame = frame.f_back
    return frame is not None and frame.f_locals["self"].is_enabled()


@contextmanager
def holding_only(module: torch.nn.Module, parameter: torch.Tensor) -> Iterator[None]:
    """In the block a module without parameters has this one, and no buffers."""
    buffers = dict(module._buffers)
    module._buffers.clear()
    module._parameters["only"] = torch.nn.Parameter(parameter, requires_grad=False)
    try:
        yield
    finally:
        module._parameters.clear()
        module._buffers.update(buffers)
