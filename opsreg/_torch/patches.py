"""Every change that opsreg makes to torch's and Triton's code. Each has a test of its own.

A context manager changes only the calling thread, until its block ends. The plain functions
at the end last, as torch runs that code outside any call of ours, and each says how far it reaches.
The conformance suite's simulation of a GPU is apart, in `opsreg.testing`.
"""

import functools
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from traceback import FrameSummary
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode

from opsreg._torch.dynamic import PrivateMode
from opsreg._torch.threads import replacing, turning_on

Interceptor = Callable[[FakeTensorMode, Any, Any, dict[str, Any], Callable[[], Any]], Any]
"""Takes the mode, the operator, its arguments, and a function that makes the call."""

NOT_IN_GRAPHS = {"prim", "profiler"}
_CARRIED = "opsreg_clusters"
"""Marks a carried kernel, with the size of its last built binary's clusters by configuration."""


@contextmanager
def intercepting_launches(run: Callable[..., Any]) -> Iterator[None]:
    """`kernel[grid](...)` calls `run` with Triton's own method, the kernel and the arguments."""
    import triton

    with replacing(triton.JITFunction, "run", run), replacing(triton.runtime.Autotuner, "run", run):
        yield


def watching_launches(run: Callable[..., Any]) -> Any:
    """The same beneath any autotuner, so for each launch of a bare kernel."""
    import triton

    if not triton.knobs.runtime.interpret:
        return replacing(triton.JITFunction, "run", run)
    return replacing(triton.runtime.interpreter.InterpretedFunction, "run", run)


def unspecialize_groups(kernel: Any) -> None:
    """Makes this kernel's `do_not_specialize` reach the integers in tuples. Triton's does not."""
    from triton.runtime.jit import native_specialize_impl

    def create_binder() -> tuple[Any, ...]:
        *others, backend, binder = kernel.create_binder()

        def kind(x: Any) -> tuple[Any, Any]:
            if not isinstance(x, tuple):
                return native_specialize_impl(backend, x, False, not isinstance(x, int), True)
            make, kinds = getattr(type(x), "_make", tuple), [*map(kind, x)]
            return make(name for name, _ in kinds), make(key for _, key in kinds)

        def bind(*args: Any, **kwargs: Any) -> tuple[Any, ...]:
            arguments, kinds, options = binder(*args, **kwargs)
            for parameter in kernel.params:
                if parameter.do_not_specialize and isinstance(arguments[parameter.name], tuple):
                    kinds[parameter.num] = kind(arguments[parameter.name])
            return arguments, kinds, options

        return *others, backend, bind

    kernel.device_caches.default_factory = create_binder


def build_instead(module: dict[str, Any], build: Callable[[Any, Any], Any]) -> None:
    """Has the kernel in a module of Inductor's take its binaries from `build(source, target)`.

    It changes that one object, which is then built in this process and not in a worker.
    """
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    tuner: Any = next(x for x in module.values() if isinstance(x, CachingAutotuner))
    tuner.precompile = functools.partial(_precompile_here, tuner)
    tuner._precompile_config = functools.partial(_precompile_config, tuner, build)


def _precompile_here(tuner: Any, warm_cache_only: bool = False, **options: Any) -> None:
    from torch._inductor.runtime.runtime_utils import triton_cache_dir

    if not warm_cache_only:
        # As Inductor does wherever it builds, so that it finds the binaries to cache with a graph.
        os.environ.setdefault("TRITON_CACHE_DIR", triton_cache_dir(tuner.triton_meta["device"]))
        type(tuner).precompile(tuner, **options)


def _precompile_config(tuner: Any, build: Any, config: Any, **options: Any) -> Any:
    import triton

    def compile_instead(_: Any, source: Any, target: Any, options: Any) -> Any:
        binary = build(source, target)
        binary.src = source  # Inductor pickles it, and the real kernel may not allow that.
        clusters = tuner.inductor_meta.setdefault(_CARRIED, {})
        clusters[str(config.kwargs["CHOICE"])] = binary.metadata.num_ctas
        return binary

    with replacing(triton, "compile", compile_instead):
        return type(tuner)._precompile_config(tuner, config, **options)


@contextmanager
def sizes_from_zero() -> Iterator[None]:
    """Stops the tracer from assuming that a dynamic size is at least 2.

    Torch still asks whether a size is 0 or 1, to skip a copy or pick a layout. It gets the answer
    for larger sizes, as in any export, and no guard. A model's own branch is guarded, so refused.
    """
    from torch._dynamo.source import ConstantSource
    from torch.fx.experimental import _config
    from torch.fx.experimental.sym_node import SymNode
    from torch.fx.experimental.symbolic_shapes import ShapeEnv
    from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

    def created(
        create_symbol: Any, shape_env: Any, val: Any, source: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """A `Dim` that is no axis's own size, as in `Dim("users") + 1`, has a constant source."""
        if args or not (isinstance(source, ConstantSource) and _config.backed_size_oblivious):
            return create_symbol(shape_env, val, source, *args, **kwargs)
        kwargs["do_not_specialize_zero_one"] = True
        shape_env.size_like.add(symbol := create_symbol(shape_env, val, source, **kwargs))
        return symbol

    def answer(guard_bool: Any, node: Any, cpp_file: str, line: int) -> bool:
        of_layout = cpp_file or sys._getframe(4).f_code.co_name.startswith("are_strides_like")
        if of_layout and node.hint is not None and _config.backed_size_oblivious:
            known = {s: node.shape_env.var_to_range[s] for s in node.expr.free_symbols}
            small = {s: r for s, r in known.items() if 0 <= r.lower < 2 <= r.upper}
            larger = known | {s: ValueRanges(2, r.upper) for s, r in small.items()}
            if (found := bound_sympy(node.expr, larger)).is_singleton():
                return bool(found.lower)
        return guard_bool(node, cpp_file, line)

    with (
        turning_on(_config, "backed_size_oblivious"),
        replacing(SymNode, "guard_bool", answer),
        replacing(ShapeEnv, "create_symbol", created),
    ):
        yield


@contextmanager
def keeping_equal_layouts() -> Iterator[None]:
    """Stops Inductor from wrapping a launch's tensor anew where only the strides' spelling differs.

    A size that may be 0 makes a stride Max(1, n) in the graph and n in Inductor. It would take the
    wrapped tensor for a copy, copy that back into itself, and fail.
    """
    from torch._inductor import ir
    from torch._inductor.virtualized import V

    def matched(match: Any, tensor: Any, strides: Any) -> Any:
        is_launch = "triton_kernel_wrapper" in str(getattr(V.graph.current_node, "target", ""))
        return tensor if is_launch else match(tensor, strides)

    with replacing(ir, "try_match_insignificant_strides", matched):
        yield


@contextmanager
def allowing_empty_grids() -> Iterator[None]:
    """Torch 2.11 splits a grid's second axis into parts, and divides by their count even if 0."""
    from torch._inductor.runtime.triton_heuristics import Grid2DWithYZOverflow

    def guarded(generate: Any, grid: Any, *args: Any, **kwargs: Any) -> None:
        generate(grid, *args, **kwargs)
        if grid.y_grid == grid.ceildiv("y_grid_raw_", "y_grid_div_"):
            grid.y_grid = grid.ceildiv("y_grid_raw_", "(y_grid_div_ + (y_grid_div_ == 0))")

    with replacing(Grid2DWithYZOverflow, "generate", guarded):
        yield


@contextmanager
def declaring_arrays() -> Iterator[None]:
    """Torch 2.11 tells the places where C++ is written by the `id` of a method that it then drops.

    Another may get that `id`, and so now and then an array is used before it is declared.
    """
    from torch._inductor.codegen.cpp_wrapper_cpu import CppWrapperCpu

    kept: dict[Any, Any] = {}

    def declared(declare: Any, own: Any, array: str, writeline: Any, *args: Any, **kw: Any) -> Any:
        return declare(own, array, kept.setdefault(writeline, writeline), *args, **kw)

    with replacing(CppWrapperCpu, "codegen_int_array_var", declared):
        yield


@contextmanager
def including_float8() -> Iterator[None]:
    """Torch 2.11 names these types in a package for the CPU, but includes no header with them."""
    from torch._inductor.codegen.cpp_wrapper_cpu import CppWrapperCpu

    def included(include: Any, own: Any, device: str) -> None:
        include(own, device)
        for kind in ("e4m3fn", "e5m2") if own.device == "cpu" else ():
            own.header.splice(f"#include <c10/util/Float8_{kind}.h>")

    with replacing(CppWrapperCpu, "add_device_include", included):
        yield


@contextmanager
def launching_nothing() -> Iterator[None]:
    """Packaging keeps each kernel's first configuration, and does not try it on made-up tensors.

    Sizes that come from data are made up too, so an index can fail and end the GPU's context.
    """
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    def saved(_: Any, tuner: Any, *args: Any, stream: Any, **kwargs: Any) -> None:
        if not tuner.launchers:
            tuner.precompile()
        del tuner.launchers[1:]
        tuner.save_gpu_kernel(stream, tuner.launchers[0])

    with replacing(CachingAutotuner, "run", saved):
        yield


@contextmanager
def stopping_at_source(sources: list[str]) -> Iterator[None]:
    """Inductor lists the code that it writes for a graph and then raises, with no driver needed."""
    from torch._inductor.graph import GraphLowering
    from torch.utils import _triton

    def stop(_: Any, lowering: GraphLowering) -> None:
        sources.append(lowering.codegen()[0].value)
        raise NotImplementedError("Triton cannot build for the CPU")

    with (
        replacing(_triton, "triton_hash_with_backend", lambda _: ""),
        replacing(GraphLowering, "compile_to_module", stop),
    ):
        yield


def intercepting(interceptor: Interceptor) -> Any:
    """Passes every fake mode's calls through `interceptor`. Dynamo would refuse another mode."""

    def dispatch(
        original: Any, mode: Any, f: Any, types: Any, args: Any = (), kw: Any = None
    ) -> Any:
        proceed = functools.partial(original, mode, f, types, args, kw or {})
        is_in_graphs = isinstance(f, torch._ops.OpOverload) and f.namespace not in NOT_IN_GRAPHS
        if not is_in_graphs or isinstance(mode, PrivateMode):
            return proceed()
        return interceptor(mode, f, args, kw or {}, proceed)

    return replacing(FakeTensorMode, "dispatch", dispatch)


@contextmanager
def replacing_fake_methods(methods: dict[str, Callable[..., Any]]) -> Iterator[None]:
    def call(replacement: Any, original: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(x.fake_mode, PrivateMode):
            return original(x, *args, **kwargs)
        return replacement(original, x, *args, **kwargs)

    with ExitStack() as stack:
        for name, replacement in methods.items():
            own = functools.partial(call, replacement)
            stack.enter_context(replacing(FakeTensor, name, own, torch.compiler.disable))
        yield


@contextmanager
def graph_breaks(note: Callable[[list[FrameSummary], str], None]) -> Iterator[None]:
    """Tells `note` the stack and the reason of each break that Dynamo logs."""
    from torch._dynamo.symbolic_convert import InstructionTranslatorBase
    from torch._guards import TracingContext

    def log(original: Any, self: Any, code_options: Any, reason: str, exc: Any) -> None:
        if not exc.logged:
            stack = getattr(exc, "real_stack", None) or TracingContext.extract_stack()
            note(stack, getattr(exc, "msg", reason))
        original(self, code_options, reason, exc)

    with replacing(InstructionTranslatorBase, "log_graph_break", log):
        yield


@contextmanager
def guards(
    undecidable: Callable[[Any], dict[Any, Any]], changed: Callable[[Any | None], None]
) -> Iterator[None]:
    """Watches the tracer decide conditions on sizes.

    One that depends on data is decided by the symbols' values that `undecidable` gives. `changed`
    is told each new guard, and None when a symbol is replaced.
    """
    from torch.fx.experimental.sym_node import SymNode
    from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, ShapeEnv

    def evaluate(original: Any, node: Any, *args: Any, **kwargs: Any) -> Any:
        known = len(node.shape_env.guards)
        try:
            result = original(node, *args, **kwargs)
        except GuardOnDataDependentSymNode:
            values = {**node.shape_env.backed_var_to_val, **undecidable(node.expr)}
            return node.expr.xreplace({s: values.get(s, 2) for s in node.expr.free_symbols})
        for guard in node.shape_env.guards[known:]:
            changed(guard.expr)
        return result

    telling = threading.Lock()

    def replace(original: Any, *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        if telling.acquire(blocking=False):  # Reading a size may replace a symbol again.
            try:
                changed(None)
            finally:
                telling.release()

    with (
        replacing(SymNode, "evaluate", evaluate),
        replacing(ShapeEnv, "_set_replacement", replace),
    ):
        yield


@functools.cache
def launch_whole_from_cpp() -> None:
    """Mends how a package launches carried kernels, and no others.

    Inductor's C++ does not multiply the grid by a cluster's size, and on torch 2.11 it allocates
    the descriptors of one program for all.
    """
    from torch._inductor.codegen.cpp_wrapper_gpu import DeferredTritonCallWrapper
    from torch._inductor.codegen.cuda.device_op_overrides import CUDADeviceOpOverrides

    original: Any = DeferredTritonCallWrapper.generate_launch_kernel

    def for_all(scratch: Any, *args: Any, workspace: Any, **kwargs: Any) -> Any:
        (lines, name), size = scratch(*args, workspace=workspace, **kwargs), workspace.size
        whole = f"_size[] = {{static_cast<int64_t>({size}) * grid_0 * grid_1 * grid_2}}"
        return [line.replace(f"_size[] = {{{size}}}", whole) for line in lines], name

    def generate(own: Any, code: Any, wrapper: Any, variable: str, params: Any) -> None:
        if _CARRIED not in params["inductor_meta"]:
            return original(own, code, wrapper, variable, params)
        code.writeline(
            f"grid_0 *= {params['inductor_meta'][_CARRIED][str(params['config']['CHOICE'])]};"
        )
        with replacing(CUDADeviceOpOverrides, "cpp_scratch", for_all):
            return original(own, code, wrapper, variable, params)

    DeferredTritonCallWrapper.generate_launch_kernel = generate  # type: ignore[assignment]


@functools.cache
def copy_before_launches(kind: type) -> None:
    """Mends how Inductor copies a live tensor that a kernel of this class is about to write.

    Its own copy computes the tensor's extent, and torch 2.11 fails if the launch takes that too.
    """
    from torch._higher_order_ops import triton_kernel_wrap as wrap
    from torch._inductor.fx_passes import post_grad
    from torch._prims_common import is_non_overlapping_and_dense_or_false as is_dense

    original = post_grad.decompose_triton_kernel_wrapper_functional

    def decompose(graph: Any) -> None:
        for node in graph.find_nodes(
            op="call_function", target=wrap.triton_kernel_wrapper_functional
        ):
            kernel = wrap.kernel_side_table.get_kernel(node.kwargs["kernel_idx"])
            given, left = dict(node.kwargs["kwargs"]), list(node.kwargs["tensors_to_clone"])
            if not (left and isinstance(getattr(kernel, "fn", None), kind)):
                continue
            for name in [name for name in left if is_dense(given[name].meta["val"])]:
                with graph.inserting_before(node), (x := given[name].meta["val"]).fake_mode:
                    given[name] = graph.call_function(torch.ops.aten.clone.default, (given[name],))
                    given[name].meta["val"] = x.clone()
                for user in [user for user in node.users if user.args[1] == name]:
                    user.replace_all_uses_with(given[name])
                    graph.erase_node(user)
                left.remove(name)
            node.kwargs = {**node.kwargs, "kwargs": given, "tensors_to_clone": left}
            if traced := node.meta.get("eager_input_vals"):
                own = {**traced[1], "tensors_to_clone": node.kwargs["tensors_to_clone"]}
                node.meta["eager_input_vals"] = traced[0], own
        original(graph)

    post_grad.decompose_triton_kernel_wrapper_functional = decompose


@functools.cache
def scatter_tiles_once() -> None:
    """Mends Inductor's C++ for a scatter of transposed rows on several threads, in any graph.

    Torch 2.11 adds a tile's row to the address twice, so `index_add` and the gradient of a gather
    go to wrong places. Later versions that have mended it are left alone.
    """
    from torch._inductor import config
    from torch._inductor.codegen.cpp import CppTile2DKernel, CppVecKernel

    original = CppTile2DKernel.store

    def store(kernel: Any, name: str, index: Any, value: Any, mode: Any = None) -> Any:
        is_parallel = mode == "atomic_add" and (
            config.cpp.dynamic_threads or kernel.num_threads > 1
        )
        if is_parallel and not kernel.need_vec_transpose(kernel.rename_indexing(index)):
            return CppVecKernel.store(kernel, name, index, value, mode)
        return original(kernel, name, index, value, mode)

    if not hasattr(CppTile2DKernel, "_use_parallel_atomic_add"):
        CppTile2DKernel.store = store  # type: ignore[method-assign,assignment]


@functools.cache
def provide_scratch() -> None:
    """Gives kernels memory for their descriptors where Triton would raise for want of an allocator.

    Torch 2.14's compiled code sets one only on the thread that runs a kernel first.
    """
    import triton

    def allocate(_: Any, size: int, *__: Any) -> Any:
        return torch.empty(size, dtype=torch.int8, device="cuda")

    triton.runtime._allocation.NullAllocator.__call__ = allocate


def allow_in_foreach(subclass: type[torch.Tensor]) -> None:
    """Lists our subclass. Else one such gradient has all of a model's clipped one by one."""
    from torch.utils import _foreach_utils

    _foreach_utils._foreach_supported_types.append(subclass)
