"""What Inductor builds for a launch is the binary that eager code runs."""

import ast
import itertools
import os
import pickle
import re
import shutil
from unittest.mock import MagicMock, patch

import pytest
import torch
import triton
import triton.language as tl
from torch._inductor.codecache import CudaKernelParamCache, PyCodeCache
from torch._inductor.codegen.cpp_wrapper_gpu import CppWrapperGpu, DeferredTritonCallWrapper
from torch._inductor.codegen.cuda.device_op_overrides import CUDADeviceOpOverrides
from torch._inductor.runtime import triton_helpers
from torch._inductor.utils import IndentedBuffer
from torch._inductor.virtualized import V
from triton.tools.tensor_descriptor import TensorDescriptor

import opsreg
from benchmarks.products import Matrix, product, specialized_kernel
from opsreg import _torch, targets
from opsreg._torch import backends
from opsreg.launching import carrier
from opsreg.registry.entry import ENTRIES
from opsreg.testing import simulation

ROUTES = ["gluon", "capped", "clustered"]
HOPPER = "DeviceProperties(type='cuda', index=0, multi_processor_count=132, cc=90, warp_size=32)"
ENTRY = ENTRIES.pop(product.name)  # While a user's op is declared, every compilation is watched.


@pytest.fixture(autouse=True)
def _declared(monkeypatch):
    monkeypatch.setitem(ENTRIES, product.name, ENTRY)


def operands(rows, device="cpu"):
    return [torch.randn(n, 256, dtype=torch.float16, device=device) for n in (rows, 256)]


def inductors_kernels(function, *args):
    """The modules that Inductor writes for the launches, as if for Hopper."""
    torch.compiler.reset()
    sources = []
    with (
        simulation.built_for("sm90"),
        backends.writing_triton(sources) as backend,
        patch("torch._inductor.codegen.triton_utils.is_unaligned_buffer", return_value=False),
    ):
        torch.compile(function, fullgraph=True, backend=backend)(*args)
    texts = (n.value for n in ast.walk(ast.parse(sources[0])) if isinstance(n, ast.Constant))
    own = (text for text in texts if "user_autotune" in str(text))
    return [re.sub(r"DeviceProperties\([^)]*\)", HOPPER, text) for text in own]


def built(source):
    return [result.kernel for result in precompiled(source).compile_results]


def precompiled(source):
    """Through a worker process's steps, and then this one's."""
    PyCodeCache.cache_clear()
    with patch.object(triton_helpers, "set_driver_to_gpu"), patch.dict(os.environ):
        (tuner,) = (x for x in vars(PyCodeCache.load(source)).values() if hasattr(x, "triton_meta"))
        tuner.precompile(warm_cache_only=True)
        tuner.prepare_for_pickle()
        tuner = pickle.loads(pickle.dumps(tuner))
        tuner.restore_after_unpickle(None)
        with torch._inductor.config.patch(use_static_triton_launcher=False):
            tuner._precompile_worker()
    return tuner


def instructions(binary):
    """But for those that load the arguments, as a float comes in 64 bits."""
    found = re.findall(r"^\s*(?:@\S+ )?([a-z][\w.:]*)\s", binary.asm["ptx"], re.MULTILINE)
    return sorted(x for x in found if not x.startswith(("ld.param", "cvt.rn.f32.f64", "mov")))


def test_gluon_can_branch_on_a_number_that_is_one():
    """Here it counts the programs that share a sequence."""
    q, cache = (torch.ones(shape).half() for shape in ((1, 4, 64), (1, 16, 64)))
    batch = torch.tensor([0, 1]), torch.tensor([9]), torch.zeros(1, 1).long()

    def decode(*given):
        return opsreg.ops.paged_mla(*given, softmax_scale=0.1)

    with opsreg.pin("hopper"):
        sources = inductors_kernels(decode, q, q + 1, cache, cache + 1, *batch)
    (source,) = (x for x in sources if "def decode_kernel" in x)
    assert "wgmma" in built(source)[0].asm["ptx"]


@pytest.mark.parametrize("route", ROUTES)
def test_inductor_builds_eagers_binary(route):
    with opsreg.pin(route, product):
        (source,) = inductors_kernels(lambda a, b: product(a, b, 0.3), *operands(100))
        with simulation.built_for("sm90") as eager:
            product(*operands(100), 0.3)
    (binary,) = built(source)
    assert instructions(binary) == instructions(eager[0])
    for fact in ("maxnreg", "num_ctas", "num_warps", "shared", "global_scratch_size"):
        assert getattr(binary.metadata, fact) == getattr(eager[0].metadata, fact)


@pytest.mark.parametrize(
    ("route", "line"),
    [
        ("clustered", "grid_0 *= 2;"),
        ("gluon", "_size[] = {static_cast<int64_t>(256) * grid_0 * grid_1 * grid_2};"),
    ],
)
def test_cpp_launches_whole_clusters_with_descriptors_for_every_program(route, line):
    with opsreg.pin(route, product):
        (source,) = inductors_kernels(lambda a, b: product(a, b, 0.3), *operands(100))
    tuner = precompiled(source)
    (result,) = tuner.compile_results
    tuner.inductor_meta["store_cubin"] = True
    binary = type(result.kernel)
    with patch.object(binary, "_init_handles"), patch.object(CudaKernelParamCache, "set") as saved:
        tuner.save_gpu_kernel(0, result.make_launcher())
    params, code = saved.call_args.args[1], IndentedBuffer()

    wrapper, call = object.__new__(CppWrapperGpu), object.__new__(DeferredTritonCallWrapper)
    wrapper.device, wrapper.device_codegen = "cuda", CUDADeviceOpOverrides()
    wrapper.arg_var_id, wrapper.codegen_dtype = itertools.count(), str
    call.arg_types = [int] * len(params["def_args"])
    with V.set_graph_handler(MagicMock()):
        call.generate_launch_kernel(code, wrapper, "kernel", params)
    assert line in code.getvalue()


def test_a_cached_graph_needs_only_its_binaries(monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    with opsreg.pin("capped", product):
        (source,) = inductors_kernels(lambda a, b: product(a, b, 0.3), *operands(100))
    (first,) = built(source)
    monkeypatch.setattr(carrier, "_entries", {})
    assert built(source)[0].asm["cubin"] == first.asm["cubin"]
    shutil.rmtree(tmp_path)
    with pytest.raises(OSError, match="binaries of a cached graph"):
        built(source)


@triton.autotune(
    [triton.Config({"BLOCK": 32}, num_warps=1), triton.Config({"BLOCK": 64}, maxnreg=40)], key=["n"]
)
@triton.heuristics({"WIDE": lambda given: given["BLOCK"] > 32})
@triton.jit
def tuned_kernel(x, out, spare, n, BLOCK: tl.constexpr, WIDE: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, 2 * tl.load(x + at, at < n), at < n)
    if n > 1000 and WIDE:
        tl.store(spare, 1.0)


def declared(name, launcher):
    @opsreg.op(name)
    def double(x: torch.Tensor) -> torch.Tensor:
        return 2 * x

    double.kernel("triton", requires=[opsreg.gpu()])(launcher)
    return double


def tuned(x):
    out, n = torch.empty_like(x), x.numel()
    tuned_kernel[lambda meta: (triton.cdiv(n, meta["BLOCK"]),)](x, out, x.new_empty(1), n)
    return out


def test_each_configuration_keeps_its_options(name):
    (source,) = inductors_kernels(declared(name, tuned), torch.ones(100))
    assert [(x.metadata.num_warps, x.metadata.maxnreg) for x in built(source)] == [
        (1, None),
        (4, 40),
    ]


def test_a_store_that_only_some_sizes_and_configurations_make_is_seen(name, traced, graphs):
    double, x = declared(name, tuned), torch.arange(100.0)
    carrier._written.clear()
    with simulation.recorded(launching=False), targets.assume(targets.named("sm90")):
        torch.export.export(Model(double), (x,))  # Without a driver, the analysis fails.
    with simulation.simulated("sm90"):
        assert torch.equal(traced(double, dynamic=True)(x), 2 * x)
    ((_, _, written),) = _torch.triton_launches(graphs[0])
    assert list(written) == ["out", "spare"]


@pytest.mark.parametrize(("writes", "due"), [(None, ["b", "out"]), (["out"], ["out"])])
def test_gluon_writes_what_it_names_or_else_all_but_the_ops_inputs(
    name, traced, graphs, writes, due
):
    def launcher(x):
        out = torch.empty_like(x)
        opsreg.launch(specialized_kernel, (1, 2), x, x + 1, out, 256, 1.0, 256, 256, writes=writes)
        return out

    with simulation.built_for("sm90"):
        traced(declared(name, launcher))(operands(1)[1])
    assert [list(written) for *_, written in _torch.triton_launches(graphs[0])] == [due]


@triton.jit
def pair_kernel(pair):
    tl.store(pair.stride, tl.load(pair.start))


@pytest.mark.parametrize(
    ("writes", "due"), [("pair.stride", ["pair_stride"]), ("pair", ["pair_start", "pair_stride"])]
)
def test_a_launch_may_name_the_field_that_it_writes(name, traced, graphs, writes, due):
    def launcher(x):
        opsreg.launch(pair_kernel, (1,), Matrix(x + 1, out := torch.empty_like(x)), writes=[writes])
        return out

    with simulation.simulated("sm90"):
        assert traced(declared(name, launcher))(torch.ones(1)) == 2
    assert [list(written) for *_, written in _torch.triton_launches(graphs[0])] == [due]


def test_a_field_that_a_group_lacks_is_refused(name, traced):
    def launcher(x):
        opsreg.launch(pair_kernel, (1,), Matrix(x, x + 1), writes=["pair.end"])

    with simulation.simulated("sm90"), pytest.raises(Exception, match=r"no 'pair\.end' to write"):
        traced(declared(name, launcher))(torch.ones(1))


@triton.jit
def described_kernel(x, out):
    out.store([8 * tl.program_id(0), 0], 2 * x.load([8 * tl.program_id(0), 0]))


def described(x):
    out = torch.empty_like(x)
    described_kernel[(triton.cdiv(x.shape[0], 8),)](
        *(TensorDescriptor.from_tensor(y, [8, 16]) for y in (x, out))
    )
    return out


def test_a_descriptor_made_on_the_host_is_made_again_in_the_kernel(name):
    double = declared(name, described)
    (source,) = inductors_kernels(lambda x: double(x), torch.ones(20, 16))
    assert "cp.async.bulk.tensor" in built(source)[0].asm["ptx"]
    assert "'mutated_arg_names': ['out']" in source or "restore_value': ('out',)" in source


@pytest.mark.gpu
def test_a_descriptor_made_on_the_host_compiles_and_packages(name, tmp_path):
    model, shapes = Model(declared(name, described)), (({0: torch.export.Dim("n", min=2)},),)
    example = (torch.ones(20, 16, device="cuda"),)
    path = opsreg.export.package(model, example, tmp_path / "p.pt2", dynamic_shapes=shapes)
    for run in (model, torch.compile(model, fullgraph=True), opsreg.export.load(path)):
        for x in (torch.randn(n, 16, device="cuda") for n in (33, 5000)):
            assert torch.equal(run(x), 2 * x)


def test_an_argument_that_cannot_be_carried_is_named(name, traced):
    def launcher(x):
        tuned_kernel[(1,)](object(), out := torch.empty_like(x), out, 8)
        return out

    with simulation.built_for("sm90"), pytest.raises(Exception, match="takes a object as x"):
        traced(declared(name, launcher))(torch.ones(8))


def test_compiled_code_takes_the_configuration_that_eager_code_chose(name, monkeypatch):
    double, key = declared(name, tuned), (100, *["torch.float32"] * 3)
    monkeypatch.setitem(tuned_kernel.cache, key, tuned_kernel.configs[1])
    (source,) = inductors_kernels(lambda x: double(x), torch.ones(100))
    assert [binary.metadata.maxnreg for binary in built(source)] == [40]


SOURCE = """
@triton.jit
def generated(x, out):
    at = tl.arange(0, 8)
    tl.store(out + at, tl.load(x + at) * FACTOR)
"""


def test_generated_source_is_defined_once_and_compiles(name, traced):
    factor = tl.constexpr(2.0)

    def launcher(x):
        kernel = opsreg.kernel_from_source(SOURCE, "generated", FACTOR=factor)
        assert kernel is opsreg.kernel_from_source(SOURCE, "generated", FACTOR=factor)
        kernel[(1,)](x, out := torch.empty_like(x))
        return out

    double, x = declared(name, launcher), torch.arange(8.0)
    with simulation.simulated("sm90") as launches:
        assert double(x).tolist() == traced(double)(x).tolist() == (2 * x).tolist()
    assert len(launches) == 2
    assert len(built(*inductors_kernels(double, x))) == 1
    with pytest.raises(opsreg.DeclarationError, match="no kernel named 'other'"):
        opsreg.kernel_from_source(SOURCE, "other")


class Model(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


@pytest.mark.gpu
@pytest.mark.parametrize("route", ROUTES)
def test_eager_compiled_and_packaged_give_the_same_bits(route, tmp_path):
    if route != "capped" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs Hopper")
    model, shapes = Model(lambda a, b: product(a, b, 0.3)), (({0: torch.export.Dim("rows")}, None),)
    torch.compiler.reset()
    with opsreg.pin(route, product):
        path = opsreg.export.package(
            model, tuple(operands(100, "cuda")), tmp_path / "p.pt2", dynamic_shapes=shapes
        )
        others = [torch.compile(model, fullgraph=True, mode=x) for x in (None, "reduce-overhead")]
        others.append(opsreg.export.load(path))
        for rows in (3000, 77, 77, 77):
            a, b = operands(rows, "cuda")
            eager = model(a, b)
            torch.testing.assert_close(eager, (0.3 * a.float() @ b.float()).half())
            assert [torch.equal(other(a, b), eager) for other in others] == [True] * 3


@pytest.mark.gpu
def test_an_autotuned_launcher_compiles_and_packages(name, tmp_path):
    model, shapes = Model(declared(name, tuned)), (({0: torch.export.Dim("n")},),)
    example = (torch.ones(100, device="cuda"),)
    path = opsreg.export.package(model, example, tmp_path / "p.pt2", dynamic_shapes=shapes)
    for run in (model, torch.compile(model, fullgraph=True), opsreg.export.load(path)):
        for x in (torch.randn(n, device="cuda") for n in (33, 5000)):
            assert torch.equal(run(x), 2 * x)
