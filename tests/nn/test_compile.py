"""Whole models compile with no graph break, once for all sizes, on the routes that are reported."""

import contextlib
from collections import Counter

import pytest
import torch

import opsreg
from opsreg import _torch
from opsreg._torch import backends
from opsreg.compat import meta
from opsreg.nn import HSTUConfig, HSTURanker, HSTURetriever, HSTUStack
from opsreg.testing import simulation

SIZES = {"width": 24, "heads": 2, "qk_width": 8, "v_width": 16, "divisor": 40}
BATCHES = [(7, 19, 5), (9, 4), (3, 0, 33, 8, 11, 6)]


def offsets_of(lengths):
    return torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])


def stack():
    model = HSTUStack(HSTUConfig.meta_production(**SIZES, window=9, context=2), layers=1)

    def inputs(lengths):
        return torch.randn(int(lengths.sum()), 24), offsets_of(lengths), lengths.clamp(max=2)

    return model, lambda x, offsets, n: model(x, offsets, max_len=40, num_targets=n), inputs


def prefill_and_score():
    model = HSTUStack(HSTUConfig.nvidia(**SIZES), layers=1)

    def run(x, offsets, new, new_offsets):
        out, cache = model.prefill(x, offsets, max_len=40)
        return torch.cat([out, model.score(new, new_offsets, cache, max_len=40)])

    def inputs(lengths):
        counts = lengths % 3 + 4
        x, new = (torch.randn(int(n.sum()), 24) for n in (lengths, counts))
        return x, offsets_of(lengths), new, offsets_of(counts)

    return model, run, inputs


def retriever():
    model = HSTURetriever(HSTUConfig.meta_research(**SIZES), layers=1, items=50, max_len=40)

    def inputs(lengths):
        times = torch.randint(10**6, (int(lengths.sum()),))
        return times % 51, lengths, times, times + 5

    return model, model.encode, inputs


def ranker():
    model = HSTURanker(
        HSTUConfig.nvidia(**SIZES), layers=1, items=50, actions=3, contexts=9, max_len=80,
        positions=30, embedding_width=10, head=(12, 2),
    )  # fmt: skip

    def inputs(lengths):
        candidates, contexts = lengths % 3 + 4, lengths % 2 + 1
        ids, candidate_ids, context_ids = (
            torch.randint(9, (int(n.sum()),)) for n in (lengths, candidates, contexts)
        )
        return ids, ids % 3, lengths, candidate_ids, candidates, context_ids, contexts

    return model, model, inputs


def metas_stack():
    config = meta.STULayerConfig(24, 2, 16, 8, output_dropout_ratio=0.0)
    model = meta.STUStack([meta.STULayer(config)])

    def run(x, lengths, offsets, bound, delta):
        out = model(x, lengths, offsets, bound.shape[0], None, kv_caching_lengths=lengths)
        return torch.cat([out, model.cached_forward(delta, torch.full_like(lengths, 3))])

    def inputs(lengths):
        x, delta = torch.randn(int(lengths.sum()), 24), torch.randn(3 * len(lengths), 24)
        return x, lengths, offsets_of(lengths), torch.zeros(int(lengths.max())), delta

    return model, run, inputs


def with_gradients(model, function, args):
    out = function(*args)
    upstream = torch.linspace(-1, 1, out.numel(), device=out.device).view(out.shape)
    return out, torch.autograd.grad(out, list(model.parameters()), upstream)


MODELS = [stack, prefill_and_score, retriever, ranker, metas_stack]
QUICK = {
    "traced reference": (stack,),
    "traced kernels": (stack, retriever, ranker),
}


def marks(make, way):
    is_quick = make in QUICK.get(way, ())
    return pytest.mark.gpu if "gpu" in way else () if is_quick else pytest.mark.full


@pytest.mark.parametrize(
    ("make", "way"),
    [
        pytest.param(make, way, marks=marks(make, way))
        for make in MODELS
        for way in (*QUICK, "inductor on the cpu", "inductor on the gpu")
    ],
)
def test_compiles_whole_and_once(make, way, monkeypatch):
    monkeypatch.setattr("opsreg.kernels.hstu.norm._BACKWARD_PROGRAMS", 3)  # Quick to interpret.
    device, graphs = "cuda" if "gpu" in way else "cpu", []
    model, function, inputs = make()
    model.to(device)
    torch.compiler.reset()
    backend = "inductor" if "inductor" in way else backends.collecting(graphs)
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend=backend)
    on_kernels = way in ("traced kernels", "inductor on the gpu")

    for index, lengths in enumerate(BATCHES):
        args = [x.to(device) for x in inputs(torch.tensor(lengths))]
        with contextlib.ExitStack() as stack:
            stack.enter_context(opsreg.pin("triton" if on_kernels else "reference"))
            stack.enter_context(
                torch.compiler.set_stance("fail_on_recompile" if index else "default")
            )
            if way == "traced kernels":
                stack.enter_context(simulation.simulated("sm90"))
            got = with_gradients(model, compiled, args)
        with opsreg.pin("reference"):
            expected = with_gradients(model, function, args)
        torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4)
    if way == "traced kernels":
        assert len(graphs) == 2
        assert all(list(_torch.triton_launches(graph)) for graph in graphs)


@pytest.mark.gpu
def test_16_bit_epilogues_and_split_keys_compile_to_eagers_results():
    sizes = {"width": 128, "heads": 2, "qk_width": 96, "v_width": 64, "divisor": 40}
    model = HSTUStack(HSTUConfig.nvidia(**sizes), layers=2).to("cuda", torch.bfloat16)
    x, new = (torch.randn(n, 128, device="cuda").bfloat16() for n in (3000, 7))
    args = x, torch.tensor([0, 2500, 3000]).cuda(), new, torch.tensor([0, 3, 7]).cuda()

    def run(x, offsets, new, new_offsets):
        _, cache = model.prefill(x, offsets, max_len=2600)
        scores = model.score(new, new_offsets, cache, max_len=2600)
        return torch.cat([model(x, offsets, max_len=2600), scores])

    with opsreg.pin("triton"):
        with simulation.recorded() as launches:
            out, grads = with_gradients(model, run, args)
        got, got_grads = with_gradients(model, torch.compile(run, fullgraph=True), args)
    assert "_linear_kernel" in {launch.kernel.fn.__name__ for launch in launches}
    assert max(s.programs for one in launches if (s := one.arguments.get("splits"))) > 1
    for a, b in zip((got, *got_grads), (out, *grads), strict=True):
        assert (a - b).float().norm() <= 2**-6 * b.float().norm()


def too_wide_for_attention():
    model = HSTUStack(HSTUConfig.nvidia(**SIZES | {"qk_width": 272}), layers=2)
    return model, lambda x, offsets, n: model(x, offsets, max_len=40, num_targets=n), stack()[2]


class Whole(torch.nn.Module):
    def __init__(self, make):
        super().__init__()
        self.model, self.function, self.inputs = make()

    def forward(self, *args):
        return self.function(*args)


FORWARD_LAUNCHES = {
    "hstu_attention_layer": ["attention_query_kernel", *2 * ["_norm_forward_kernel"]],
    "hstu_attention": ["attention_query_kernel"],
    "hstu_delta_attention": ["attention_query_kernel"],
    "hstu_uvqk": ["_norm_forward_kernel"],
    "hstu_output": ["_norm_forward_kernel"],
    "jagged_offsets": ["_offsets_kernel"],
    "jagged_concat": ["_concat_kernel"],
    "jagged_split": ["_repack_kernel"],
    "jagged_to_padded": ["_repack_kernel"],
    "jagged_from_padded": ["_repack_kernel"],
}
TELLING = sorted({name for names in FORWARD_LAUNCHES.values() for name in names})


def reported_launches(make, mode, train):
    """From the model on the CPU."""
    model = Whole(make)
    args = model.inputs(torch.tensor(BATCHES[0]))
    calls = opsreg.coverage.report(model, args, target="sm90", train=train).as_json()["calls"]
    on_kernels = [call for call in calls if call["routes"][mode] == "triton"]
    return telling(
        name for call in on_kernels for name in call["count"] * FORWARD_LAUNCHES[call["op"][8:]]
    )


def telling(names):
    """A split has a launch for each half, but Inductor drops that of a half that is not used."""
    counts = Counter(kernel for name in names for kernel in TELLING if name.startswith(kernel))
    return {name: min(n, 1) if name == "_repack_kernel" else n for name, n in counts.items()}


@pytest.mark.parametrize("make", [*MODELS, too_wide_for_attention])
def test_the_report_foretells_the_eager_launches(make):
    model = Whole(make).eval()
    with torch.no_grad(), simulation.simulated("sm90") as launches:
        model(*model.inputs(torch.tensor(BATCHES[0])))
    launched = telling(launch.kernel.fn.__name__ for launch in launches)
    assert launched
    assert launched == reported_launches(make, "eager", False)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("make", "mode", "train"),
    [
        *(
            (m, mode, False)
            for mode in ("export", "compile", "eager")
            for m in (*MODELS, too_wide_for_attention)
        ),
        (prefill_and_score, "compile", True),
    ],
)
def test_the_report_foretells_what_the_profiler_sees(make, mode, train, tmp_path):
    model = Whole(make).cuda().train(train)
    args = tuple(x.cuda() for x in model.inputs(torch.tensor(BATCHES[0])))
    run = torch.compile(model, fullgraph=True) if mode == "compile" else model
    if mode == "export":
        run = opsreg.export.load(opsreg.export.package(model, args, tmp_path / "model.pt2"))
    with torch.set_grad_enabled(train):
        run(*args)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            run(*args)
            torch.cuda.synchronize()
    on_gpu = (e for e in profile.events() if e.device_type == torch.autograd.DeviceType.CUDA)
    launched = telling(event.name for event in on_gpu)
    print(make.__name__, mode, train, sorted(launched.items()))
    assert launched
    assert launched == reported_launches(make, mode, train)
