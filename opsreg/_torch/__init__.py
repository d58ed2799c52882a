"""Every private torch API that opsreg uses, here and in this package's modules.

Imports of the compiler stay inside functions: they take seconds, and eager users need none.
"""

import dataclasses
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
import torch.utils._pytree as pytree
from torch._library.triton import wrap_triton_enabled
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.utils._python_dispatch import _disable_current_modes

__all__ = ["pytree"]

PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)
TRACING_TENSORS = (FakeTensor, FunctionalTensor)
MODULE_PARTS = ("_parameters", "_buffers", "_modules")

any_autocast_enabled = torch._C._is_any_autocast_enabled
autocast_disabled = torch._C._DisableAutocast
assume = torch._check
copy_each = torch._foreach_copy_
deterministic = torch._C._get_deterministic_algorithms
innermost_function_mode = torch.overrides._get_current_function_mode
is_profiling = torch._C._autograd._profiler_enabled
profiled_as = torch._C._profiler._RecordFunctionFast
"""Unlike `record_function` it adds no event to the GPU's timeline, whose times would be summed."""
mode_count = torch._C._len_torch_dispatch_stack
raw_stream = getattr(torch._C, "_cuda_getCurrentRawStream", None)


def tf32_enabled() -> bool:
    """Whichever of torch's two APIs set it. The public getter raises once they were mixed."""
    return torch._C._get_fp32_precision_getter("cuda", "matmul") == "tf32"


empty_on_gpu: Any = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]
"""Takes sizes, strides and a dtype."""


def bare_allocator(like: torch.Tensor) -> Any:
    """What Inductor's code calls with sizes, strides and a dtype, if it can stand for `new_empty`.

    It takes the current GPU, and fills nothing for deterministic mode.
    """
    if type(like) not in PLAIN_TENSORS or deterministic():
        return None
    guards: Any = torch._C._dynamo.guards
    if like.is_cuda and like.device.index == torch.cuda.current_device():
        return empty_on_gpu
    return guards._empty_strided_cpu if like.is_cpu else None


def transform_active() -> bool:
    """Whether `torch.func`, forward-mode AD or `jit.trace` is watching. None sees a kernel."""
    return (
        torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or torch._C._is_tracing()
    )


def tracer_active() -> bool:
    return torch._C._len_torch_dispatch_stack() > 0 and (
        torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None
        or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None
    )


def tracer_records() -> bool:
    """Whether calls are going into a graph, and not just onto fake tensors."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None


def exporting() -> bool:
    """Whether `torch.export` or AOTInductor is tracing, where a guard would narrow a range."""
    virtualized = sys.modules.get("torch._inductor.virtualized")
    return torch.compiler.is_exporting() or (
        virtualized is not None and virtualized.V.aot_compilation is True
    )


def wrapping_in_cpp() -> bool:
    """Whether `torch.compile` is tracing for Inductor's C++ wrapper."""
    config = sys.modules.get("torch._inductor.config")
    return bool(config and config.cpp_wrapper) and not exporting()


def is_strict_export() -> bool:
    """For Dynamo, which on torch 2.11 takes `is_exporting` to be true wherever it meets it."""
    return torch.compiler.is_exporting()


is_strict_export._dynamo_marked_constant = True  # type: ignore[attr-defined]


def trace_launches(enabled: bool) -> bool:
    """Sets whether `wrap_triton` records a launch or just makes it. Returns the old setting."""
    before = getattr(wrap_triton_enabled, "value", True)
    wrap_triton_enabled.value = enabled
    return before


def trace_launch(kernel: Any, grid: Any, args: Iterable[Any]) -> None:
    before = trace_launches(True)
    try:
        torch.library.wrap_triton(kernel)[grid](*args)
    finally:
        trace_launches(before)


def stored_to(kernel: Any, dtypes: dict[str, torch.dtype], constants: dict[str, Any]) -> list[str]:
    """Which pointers of a Triton kernel it may store through. All, if torch cannot tell."""
    from torch._higher_order_ops import triton_kernel_wrap as wrap

    table = wrap.kernel_side_table
    with on_real_tensors():
        tensors = {name: torch.empty(2, dtype=dtype) for name, dtype in dtypes.items()}
        places = table.add_kernel(kernel), table.add_constant_args(constants)
        return wrap.get_mutated_tensors(*places, tensors, {})


def is_view(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and x._is_view()


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without its Python prelude, which serves only `torch.func`."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def unrecorded() -> AbstractContextManager[Any]:
    """Keeps the calls in the block out of the graph being traced."""
    from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing

    return disable_proxy_modes_tracing()


def on_real_tensors() -> AbstractContextManager[Any]:
    """Lifts every dispatch mode, the tracer's included."""
    return _disable_current_modes()


def exporting_to_onnx() -> bool:
    onnx = sys.modules.get("torch.onnx")
    return onnx is not None and onnx.is_in_onnx_export()


def writes_to(x: torch.Tensor) -> int:
    """A count that rises with each operation in place, except in inference mode."""
    return 0 if x.is_inference() else x._version


def assert_on_device(condition: torch.Tensor, message: str) -> None:
    """The host does not wait for it."""
    torch._assert_async(condition, message)


def unregister(library: torch.library.Library) -> None:
    library._destroy()


def parse_schema(schema: str) -> Any:
    return torch._C.parse_schema(schema)


def size_ranges(symbolic: Any) -> dict[Any, Any]:
    """The range of each sympy symbol in a `SymInt` or `SymBool`."""
    from torch.fx.experimental import _config
    from torch.utils._sympy.value_ranges import ValueRanges

    known = symbolic.node.shape_env.var_to_range
    ranges = {symbol: known[symbol] for symbol in symbolic.node.expr.free_symbols}
    if _config.backed_size_oblivious:
        return ranges
    # Torch records a lower bound of 2 for a size that an exported program accepts from 0.
    return {s: ValueRanges(0, r.upper) if r.lower == 2 else r for s, r in ranges.items()}


def bounds(symbolic: Any) -> tuple[Any, Any]:
    """The least and greatest value of a `SymInt` or `SymBool`, found without a guard."""
    from torch.utils._sympy.value_ranges import bound_sympy

    found = bound_sympy(symbolic.node.expr, size_ranges(symbolic))
    return found.lower, found.upper


def example_value(symbolic: Any) -> Any:
    """What a symbolic value was in the traced example, or None if it depends on data."""
    return symbolic.node.hint


def is_symbolic(size: Any) -> bool:
    """Whether it is a tracer's. A size in a recording is an `int` as well as a `SymInt`."""
    return isinstance(size, torch.SymInt) and not isinstance(size, int)


def example_size(size: Any) -> int:
    """A size, or its example's. One that depends on data counts as 0."""
    return int(example_value(size) or 0) if is_symbolic(size) else size


def has_static_value(number: Any) -> bool:
    """For Dynamo, to which a symbolic number looks like any other."""
    return torch.fx.experimental.symbolic_shapes.has_static_value(number)


def _allow_items() -> bool:
    shape_env: Any = torch._guards.TracingContext.get().fake_mode.shape_env  # type: ignore[union-attr]
    shape_env.settings = dataclasses.replace(shape_env.settings, allow_scalar_outputs=True)
    return True


_allow_items._dynamo_marked_constant = True  # type: ignore[attr-defined]


def item_in_graph(x: torch.Tensor) -> Any:
    """For Dynamo, which without `fullgraph` would break the graph."""
    _allow_items()
    with torch._dynamo.patch_dynamo_config(capture_scalar_outputs=True):
        return x.item()


def is_known(condition: bool | torch.SymBool) -> bool:
    """Whether it holds at every size, found without a guard."""
    if isinstance(condition, bool):
        return condition
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(condition)


def can_exceed(size: Any, limit: int) -> bool:
    """Whether it does at some multiple of the example's sizes that the guards let through."""
    if not isinstance(size, torch.SymInt):
        return size > limit
    node: Any = size.node
    known, symbols = node.shape_env.backed_var_to_val, node.expr.free_symbols
    guards = [node.shape_env.replace(guard.expr) for guard in node.shape_env.guards]
    guards = [guard for guard in guards if guard.free_symbols & symbols]
    for factor in (2**n for n in range(0, 40, 2)):
        at = known | {symbol: known.get(symbol, 2) * factor for symbol in symbols}
        if node.expr.xreplace(at) > limit and all(guard.xreplace(at) for guard in guards):
            return True
    return False


def expression(symbolic: Any) -> Any:
    return symbolic.node.expr


def cap_sizes(program: torch.export.ExportedProgram, largest: int) -> None:
    """Bounds the program's unbounded input sizes, for the compiler and in its constraints."""
    inputs = (node.meta.get("val") for node in program.graph.find_nodes(op="placeholder"))
    sizes: list[Any] = [size for x in inputs if isinstance(x, torch.Tensor) for size in x.shape]
    for size in (size for size in sizes if isinstance(size, torch.SymInt)):
        shape_env: Any = size.node.shape_env
        for symbol, known in size_ranges(size).items():
            if known.upper > 2**62:
                shape_env.constrain_symbol_range(symbol, known.lower, largest)
                program.range_constraints[symbol] = shape_env.var_to_range[symbol]


@contextmanager
def inspecting_lowered_graphs(inspect: Callable[[torch.fx.Graph], None]) -> Iterator[None]:
    """Shows `inspect` each graph that Inductor is about to lower, after the user's own pass."""
    from torch._inductor import config

    users: Any = config.post_grad_custom_pre_pass
    thread = threading.get_ident()  # On torch 2.11 all threads share the config.

    def run(graph: torch.fx.Graph) -> None:
        for custom in users if isinstance(users, Sequence) else [users] if users else []:
            custom(graph)
        if threading.get_ident() == thread:
            inspect(graph)

    with config.patch(post_grad_custom_pre_pass=run, fx_graph_cache=False):
        yield


def is_operator(target: object) -> bool:
    return isinstance(target, torch._ops.OpOverload)


def operator_name(function: Any) -> str:
    """As `aten::add` for an operator or any overload of one, and otherwise empty."""
    packet = getattr(function, "overloadpacket", function)
    return packet._qualified_op_name if isinstance(packet, torch._ops.OpOverloadPacket) else ""


def custom_op(function: Any) -> tuple[Any, int, bool] | None:
    """Of a custom op: its code, how many arguments go by position, and if it has a backward."""
    from torch._library.custom_ops import OPDEFS, CustomOpDef

    if isinstance(function, torch._ops.OpOverloadPacket):
        function = getattr(function, function.overloads()[0])
    operator = function._opoverload if isinstance(function, CustomOpDef) else function
    if not is_operator(operator):
        return None
    definition = OPDEFS.get(operator.name())
    positional = sum(not argument.kwarg_only for argument in operator._schema.arguments)
    if definition is None:
        return operator, positional, True
    return definition._init_fn, positional, definition._backward_fn is not None


class ResizableBuffers:
    """A module's buffers by attribute. Dynamo fixes the sizes of those read off the module."""

    def __init__(self, module: torch.nn.Module) -> None:
        self._held = module._buffers

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return self._held[name]


def mark_dynamic(x: torch.Tensor, dim: int) -> None:
    torch._dynamo.mark_dynamic(x, dim)


def maybe_mark_dynamic(x: torch.Tensor, dim: int) -> None:
    torch._dynamo.maybe_mark_dynamic(x, dim)


def triton_launches(
    graph: torch.fx.Graph,
) -> Iterator[tuple[str, list[Any], dict[str, torch.fx.Node]]]:
    """Each launch's kernel name and grid, and the tensors that Inductor takes it to write."""
    from torch._higher_order_ops import triton_kernel_wrap as wrap

    for node in graph.find_nodes(op="call_function", target=wrap.triton_kernel_wrapper_functional):
        given: Any = node.kwargs
        kernel: Any = wrap.kernel_side_table.get_kernel(given["kernel_idx"])
        grid = [size.meta["val"] if hasattr(size, "meta") else size for size in given["grid"][0]]
        written = {name: given["kwargs"][name] for name in given["tensors_to_clone"]}
        yield kernel.base_fn.__name__, grid, written
