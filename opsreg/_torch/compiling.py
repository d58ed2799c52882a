"""Torch's private APIs for telling Dynamo and its caches what an op's body depends on."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
import torch.utils._pytree as pytree
from torch._guards import CompileContext, TracingContext
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

_KEY = "opsreg"


def current() -> dict[Any, Any] | None:
    """A store that lasts for one attempt of Dynamo's at one graph, if it is making one."""
    context = TracingContext.try_get()
    if context is None or CompileContext.current_compile_id() is None:
        return None
    return vars(context).setdefault("_opsreg", {})


def add_to_cache_keys(digest: str) -> None:
    """Makes it part of AOTAutograd's key for the graph that is being made."""
    from torch._inductor import config

    store = current()
    digests = set() if store is None else store.setdefault(_KEY, set())
    digests.add(digest)
    # A change in place would not reach the key on 2.14, which memoises the config.
    config.unsafe_marked_cacheable_functions = {
        **config.unsafe_marked_cacheable_functions,
        _KEY: hashlib.sha256(" ".join(sorted(digests)).encode()).hexdigest(),
    }


def guard(make: Callable[[], Callable[[], bool]], what: str) -> None:
    """Once the graph is compiled, `make` gives a test without which it is compiled again."""
    from torch._dynamo.guards import install_guard
    from torch._dynamo.source import GlobalStateSource

    def create(builder: Any, own: Any) -> None:
        holds = make()
        builder.guard_manager.root.add_lambda_guard(lambda _: holds(), [what], own.user_stack)

    install_guard(GlobalStateSource().make_guard(create))


class _Recorder(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, lines: list[str]) -> None:
        super().__init__()
        self._lines, self._numbers = lines, dict[int, tuple[int, Any]]()

    def __torch_dispatch__(self, f: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        results = f(*args, **(kwargs or {}))
        if getattr(f, "namespace", "") != "prim":
            self.note(f, args, _with_sources(kwargs or {}), results)
        return results

    def note(self, *things: Any) -> None:
        self._lines.append(repr(pytree.tree_map(self._shown, things)))

    def _shown(self, x: Any) -> str:
        if isinstance(x, torch.fx.GraphModule):
            return x.print_readable(print_output=False)
        if not isinstance(x, torch.Tensor):
            return repr(x)
        number, _ = self._numbers.setdefault(id(x), (len(self._numbers), x))
        real = x.constant if isinstance(x, FakeTensor) else x
        if real is None or real.is_meta:
            return f"#{number}"
        with _disable_current_modes():
            data = real.detach().cpu().flatten().contiguous().view(torch.uint8).numpy()
        return f"#{number} {real.dtype} {real.shape} {hashlib.sha256(data.data).hexdigest()}"


def _with_sources(kwargs: dict[str, Any]) -> dict[str, Any]:
    """A launch names its kernel and its constants by their places in a table."""
    if "kernel_idx" not in kwargs:
        return kwargs
    from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table

    kernel: Any = kernel_side_table.get_kernel(kwargs["kernel_idx"])
    configs = [config.all_kwargs() for config in getattr(kernel, "configs", ())]
    while not hasattr(kernel, "cache_key"):
        kernel = kernel.fn
    constants = kernel_side_table.get_constant_args(kwargs["constant_args_idx"])
    source = kernel.cache_key, kernel.do_not_specialize, configs
    return kwargs | {"kernel_idx": source, "constant_args_idx": constants}


@contextmanager
def recording(lines: list[str]) -> Iterator[Callable[..., None]]:
    """Lists the operations and launches on fake tensors, and gives a function that adds to that."""
    mode = TracingContext.get().fake_mode
    shape_env = mode and mode.shape_env
    with (
        shape_env.ignore_fresh_unbacked_symbols() if shape_env else nullcontext(),
        torch.autograd.set_multithreading_enabled(False),
        torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x),  # Not a checkpoint's.
        _Recorder(lines) as recorder,
    ):
        yield recorder.note


def hide_from_dynamo(function: Any) -> None:
    """Dynamo compiles neither it nor its callees, when code around it has fallen back to eager."""
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
