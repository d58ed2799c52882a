"""Each private torch API still does what `opsreg._torch` takes it to do."""

import re
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
import triton
import triton.language as tl
from torch.autograd import forward_ad
from torch.export import Dim
from torch.fx.experimental.proxy_tensor import make_fx

import opsreg
from opsreg import _torch
from opsreg._torch import backends, compiling, packages, patches, threads
from opsreg._torch.graphs import cancelled
from opsreg.testing import simulation


class Doubler(torch.nn.Module):
    def forward(self, x):
        return 2 * x


def exported(dim, model=None):
    return torch.export.export(model or Doubler(), (torch.ones(5),), dynamic_shapes=({0: dim},))


def first_size(program):
    return program.graph.find_nodes(op="placeholder")[0].meta["val"].shape[0]


def test_autocast_is_seen_and_lifted():
    assert not _torch.any_autocast_enabled()
    with torch.autocast("cpu"):
        assert _torch.any_autocast_enabled()
        with _torch.autocast_disabled():
            assert (torch.eye(2) @ torch.eye(2)).dtype == torch.float32


def test_several_tensors_are_copied_at_once():
    rooms = torch.zeros(2, 3)
    _torch.copy_each((rooms[0], rooms[1, :2]), (torch.ones(3), torch.full((2,), 2.0)))
    assert rooms.tolist() == [[1, 1, 1], [2, 2, 0]]


def test_resizable_buffers_compile_once_for_all_sizes(traced, graphs):
    module = torch.nn.Module()
    module.buffer, resizable = torch.nn.Buffer(torch.ones(3)), _torch.ResizableBuffers(module)
    compiled = traced(lambda: resizable.buffer.sum() + _torch.is_strict_export(), dynamic=True)
    for size in (3, 5):
        module.buffer = torch.ones(size)
        assert compiled() == size
    assert len(graphs) == 1


def test_determinism_is_seen():
    assert not _torch.deterministic()
    torch.use_deterministic_algorithms(True)
    try:
        assert _torch.deterministic()
    finally:
        torch.use_deterministic_algorithms(False)


def test_tf32_is_seen_through_every_api(python):
    done = python("""
        import torch
        from opsreg._torch import tf32_enabled
        print(tf32_enabled())
        torch.set_float32_matmul_precision("high"); print(tf32_enabled())
        torch.backends.cuda.matmul.allow_tf32 = False; print(tf32_enabled())
        torch.backends.cuda.matmul.fp32_precision = "tf32"; print(tf32_enabled())
    """)
    assert done.stdout.split() == ["False", "True", "False", "True"]


def test_transforms_are_seen():
    seen = []

    def look(x):
        seen.append(_torch.transform_active())
        return x + 1

    look(torch.ones(2))
    torch.vmap(look)(torch.ones(2))
    torch.jit.trace(look, torch.ones(2), check_trace=False)
    with forward_ad.dual_level():
        look(torch.ones(2))
    assert seen == [False, True, True, True]


def test_a_tracer_is_seen_and_can_be_evaded():
    def function(x):
        assert _torch.tracer_active()
        with _torch.unrecorded():
            torch.zeros(3).cos()
        with _torch.on_real_tensors():
            assert torch.ones(3).sum().item() == 3
        return x.sin()

    graph = make_fx(function, tracing_mode="fake")(torch.ones(2)).graph
    calls = [node.target for node in graph.nodes if _torch.is_operator(node.target)]
    assert calls == [torch.ops.aten.sin.default]
    assert not _torch.tracer_active()


def test_export_is_seen():
    class Model(Doubler):
        def forward(self, x):
            assert _torch.exporting()
            assert type(x) in _torch.TRACING_TENSORS
            return x + 1

    exported(Dim("n"), Model())
    assert not _torch.exporting()


def test_wrap_triton_can_be_switched_off():
    triton = pytest.importorskip("triton")
    kernel = triton.language.cdiv
    before = _torch.trace_launches(False)
    try:
        assert torch.library.wrap_triton(kernel) is kernel
    finally:
        _torch.trace_launches(before)
    assert torch.library.wrap_triton(kernel) is not kernel


def test_bare_apply_records_a_backward():
    class Triple(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, grad: 3 * grad)

    x = torch.ones((), requires_grad=True)
    _torch.bare_apply(Triple)(x).backward()
    assert x.grad == 3


def test_an_added_key_reaches_the_saved_configuration():
    from torch._inductor import config

    with config.patch(unsafe_marked_cacheable_functions={}):
        before = config.save_config_portable()
        compiling.add_to_cache_keys("a hash")
        assert config.save_config_portable() != before


def test_sizes_start_at_zero_only_on_the_thread_that_asks():
    def guesses():
        return bool(torch.fx.experimental._config.backed_size_oblivious)

    with patches.sizes_from_zero(), ThreadPoolExecutor(1) as other:
        assert (guesses(), other.submit(guesses).result()) == (True, False)
    assert torch.fx.experimental._config.backed_size_oblivious is False


def test_threads_may_replace_a_function_and_leave_in_any_order():
    owner = SimpleNamespace(f=(original := lambda: 1))
    first, second = (threads.replacing(owner, "f", lambda f, n=n: f() + n) for n in (10, 20))
    with ThreadPoolExecutor(1) as other:
        with first:
            assert other.submit(owner.f).result() == 1
            other.submit(second.__enter__).result()
            assert owner.f() == 11
        assert (owner.f(), other.submit(owner.f).result()) == (1, 21)
        other.submit(second.__exit__, None, None, None).result()
    assert owner.f is original


def test_an_op_can_be_unregistered():
    library = torch.library.Library("test_torch", "FRAGMENT")
    library.define("gone(Tensor x) -> Tensor")
    assert _torch.parse_schema("op(Tensor? x) -> ()").arguments[0].name == "x"
    assert hasattr(torch.ops.test_torch, "gone")
    _torch.unregister(library)
    assert not hasattr(torch.ops.test_torch, "gone")


def test_ranges_are_read_without_a_guard():
    size = first_size(exported(Dim("n", max=40)))
    assert _torch.bounds(size) == (0, 40)
    assert _torch.bounds(2 * size + 1) == (1, 81)
    assert _torch.example_value(size) == 5
    assert _torch.expression(size).is_Symbol


def test_sizes_can_start_at_zero_and_be_capped():
    with patches.sizes_from_zero():
        program = exported(Dim("n"))
        _torch.cap_sizes(program, 1000)
        assert _torch.bounds(first_size(program)) == (0, 1000)
    assert [(r.lower, r.upper) for r in program.range_constraints.values()] == [(0, 1000)]


def test_a_dim_that_is_no_axiss_own_size_starts_at_zero_too():
    class Differing(torch.nn.Module):
        def forward(self, x):
            return x[1:] - x[:-1]

    with patches.sizes_from_zero():
        assert _torch.bounds(first_size(exported(Dim("n", max=9) + 1, Differing()))) == (1, 10)


def test_only_a_models_own_branch_on_a_size_of_one_is_guarded():
    class Copying(torch.nn.Module):
        def forward(self, x):
            return torch.stack([x, x]).T.contiguous()

    class Branching(torch.nn.Module):
        def forward(self, x):
            return x + 1 if x.shape[0] == 1 else x + 2

    with patches.sizes_from_zero():
        assert _torch.bounds(first_size(exported(Dim("n", max=9), Copying()))) == (0, 9)
        with pytest.raises(Exception, match="Constraints violated"):
            exported(Dim("n"), Branching())


def test_a_write_through_a_view_is_found():
    class Writer(torch.nn.Module):
        def forward(self, cache, x):
            cache[1].add_(x)
            return x.clone().mul_(2)

    program = torch.export.export(Writer(), (torch.ones(2, 3), torch.ones(3)))
    assert packages.written_inputs(program) == {"cache"}


def test_a_marked_size_cannot_be_specialised(traced):
    x = torch.ones(5)
    _torch.mark_dynamic(x, 0)
    with pytest.raises(Exception, match=r"Constraints violated"):
        traced(lambda x: x.view(5) + 1)(x)


def test_what_is_known_of_a_size_adds_no_guard():
    size = first_size(exported(Dim("n")))
    assert [_torch.is_known(x % 2 == 0) for x in (4, 2 * size, size, size + 1)] == [1, 1, 0, 0]
    assert not size.node.shape_env.guards


def test_only_exact_divisions_are_cancelled():
    size = first_size(exported(Dim("n")))
    side = (size * size) // size
    exact, inexact = (_torch.expression(x) for x in ((side * side) // side, (size * size) // 3))
    assert (cancelled(exact), cancelled(inexact)) == (_torch.expression(size), inexact)


@pytest.mark.full
def test_inductor_writes_triton_for_both_passes_without_a_gpu():
    sources, x = [], torch.arange(3.0, requires_grad=True)
    with backends.writing_triton(sources) as backend:
        torch.compile(lambda x: (x * x).sum(), backend=backend)(x).backward()
    assert ["@triton.jit" in source for source in sources] == [True, True]
    assert x.grad.tolist() == [0, 2, 4]


@pytest.mark.parametrize(("rows", "grid"), [(0, (2, 0, 0)), (9, (2, 9, 1)), (70000, (2, 35000, 2))])
def test_a_grid_of_two_axes_may_be_empty(rows, grid):
    from torch._inductor.runtime.triton_heuristics import GridExpr

    with patches.allowing_empty_grids():
        made = GridExpr.from_meta({"grid_type": "Grid2DWithYZOverflow"}, {"XBLOCK": 4, "YBLOCK": 1})
    assert made.eval_slow({"xnumel": 8, "ynumel": rows}) == grid


def test_an_array_is_declared_once_in_each_place():
    from torch._inductor.codegen.cpp_wrapper_cpu import CppWrapperCpu

    places, wrapper = ([], []), SimpleNamespace(codegen_int_array_var_cache={})
    wrapper._codegen_int_array_var_impl = lambda array, writeline, _: writeline(array)
    with patches.declaring_arrays():
        for place in places * 2:
            CppWrapperCpu.codegen_int_array_var(wrapper, "{1}", place.append)
    assert places == (["{1}"], ["{1}"])


def test_a_package_for_the_cpu_may_hold_float8(tmp_path):
    class Rounding(torch.nn.Module):
        def forward(self, x):
            return x.to(torch.float8_e4m3fn), x.to(torch.float8_e5m2)

    packages.compile_package(exported(None, Rounding()), path := tmp_path / "model.pt2")
    got = packages.loader(path, -1).run([torch.full((5,), 9.0)])
    assert [x.float().tolist() for x in got] == [[9] * 5, [8] * 5]


def test_a_kernel_can_be_saved_without_a_launch():
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    saved = []
    tuner = SimpleNamespace(launchers=["a", "b"], save_gpu_kernel=lambda *x: saved.append(x))
    assert {"launchers", "precompile", "save_gpu_kernel"} <= {
        *CachingAutotuner.run.__code__.co_names
    }
    with patches.launching_nothing():
        CachingAutotuner.run(tuner, "tensor", stream=7)
    assert saved == [(7, "a")]


def test_only_a_launchs_tensors_keep_their_own_strides():
    from torch._inductor import ir
    from torch._inductor.virtualized import V

    def matched(target):
        graph = SimpleNamespace(current_node=SimpleNamespace(target=target))
        with V.set_graph_handler(graph), patches.keeping_equal_layouts():
            return ir.try_match_insignificant_strides("tensor", [1])

    assert "try_match_insignificant_strides" in ir.ExternKernel.require_strides.__code__.co_names
    with patch.object(ir, "try_match_insignificant_strides", return_value="wrapped"):
        assert matched(torch.ops.higher_order.triton_kernel_wrapper_mutation) == "tensor"
        assert matched(torch.ops.aten.mm.default) == "wrapped"


def test_a_thread_without_an_allocator_gets_memory_for_descriptors():
    allocation = pytest.importorskip("triton").runtime._allocation
    patches.provide_scratch()
    with ThreadPoolExecutor(1) as other, patch("torch.empty") as empty:
        other.submit(lambda: allocation._allocator.get()(256, 128, 0)).result()
    empty.assert_called_once_with(256, dtype=torch.int8, device="cuda")


def test_a_tables_gradient_leaves_the_others_to_be_clipped_at_once():
    from torch.utils._foreach_utils import _has_foreach_support

    from opsreg.nn.embedding.row_gradient import RowGradient

    assert _has_foreach_support([torch.ones(()).as_subclass(RowGradient)], torch.device("cpu"))


def test_a_live_tensor_is_copied_before_a_launch_that_takes_its_size(name):
    @triton.jit
    def kernel(x, size):
        tl.store(x + tl.arange(0, 64), 1.0, tl.arange(0, 64) < size)

    @opsreg.op(name)
    def ones(x: torch.Tensor) -> torch.Tensor:
        return torch.ones_like(x)

    @ones.kernel("in_place")
    def _(x):
        kernel[(1,)](copy := x.clone(), x.numel())
        return copy

    x, sources = torch.zeros(5, 7), []
    torch.compiler.reset()
    _torch.mark_dynamic(x, 0)
    with simulation.simulated("sm90"), backends.writing_triton(sources) as backend:
        assert torch.compile(lambda x: ones(x), backend=backend)(x).all()
    assert re.search(r"(?s)triton_poi\w+\.run\(arg1_1, buf0.*kernel_0\.run\(buf0,", sources[0])


@torch._inductor.config.patch({"cpp.threads": 2})
def test_transposed_rows_are_scattered_to_their_own_places(name):
    @opsreg.op(name)
    def scatter(columns: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        rows = ids.where((ids >= 0) & (ids < 4), 4)
        return columns.new_zeros(5, 3).index_add(0, rows, (columns @ torch.eye(len(ids))).T)

    given = torch.randn(3, 40), torch.randint(4, (40, 2))[:, 0]
    torch.testing.assert_close(torch.compile(scatter, dynamic=True)(*given), scatter(*given))
