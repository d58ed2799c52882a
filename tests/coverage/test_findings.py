"""Each finding names its line, and is what torch itself does there."""

import inspect

import numpy
import pytest
import torch
from torch import Tensor, nn
from torch.export import Dim

import opsreg
from opsreg._torch import graphs
from opsreg.coverage.stand_ins import MOST_ELEMENTS


@torch.library.custom_op("findings::opaque", mutates_args=())
def opaque(x: Tensor) -> Tensor:
    return x + 1


opaque.register_fake(lambda x: torch.empty_like(x))


@torch.library.custom_op("findings::fakeless", mutates_args=())
def fakeless(x: Tensor) -> Tensor:
    return x[:, :3].clone()


def lines(findings, model):
    """What the comments on the findings' lines say."""
    text, first = inspect.getsourcelines(type(model))
    assert all(one.source.startswith("test_findings.py:") for one in findings), findings
    numbers = sorted({int(one.source.partition(":")[2]) for one in findings})
    return [text[number - first].partition("# ")[2].strip() for number in numbers]


class Planted(nn.Linear):
    def forward(self, x):
        x = super().forward(x)
        print("a line")  # print
        x = x.cos()
        if x.sum() > -1e30:  # branch
            x = x.sin()
        x = opaque(x)  # opaque
        return opsreg.ops.jagged_offsets(x[:, 0].long())  # op


@pytest.mark.parametrize("rows", [5, 8 * MOST_ELEMENTS])
def test_a_print_a_branch_and_an_opaque_op_are_all_named(rows):
    model, x = Planted(4, 4), torch.ones(1, 4).expand(rows, 4)
    found = opsreg.coverage.report(model, (x,), target="sm90")
    assert lines(found.graph_breaks, model) == ["print", "branch"]
    assert lines(found.blockers, model) == ["branch", "opaque"]
    assert lines(found.host_syncs, model) == ["branch"]
    assert lines(found.calls, model) == ["op"]
    assert len(found.notes) == (rows > 5)


class Comparing(nn.Linear):
    def forward(self, x):
        if torch.equal(x, x + 1):  # equal
            return opaque(x)  # not taken
        if not torch.allclose(x, x):  # allclose
            raise ValueError("not a number")
        return opsreg.ops.jagged_offsets(x[:, 0].long())  # op


def test_a_comparison_of_tensors_is_a_wait_and_takes_its_true_branch():
    model = Comparing(4, 4)
    found = opsreg.coverage.report(model, (torch.ones(5, 4),), target="sm90")
    assert lines(found.host_syncs, model) == ["equal", "allclose"]
    assert lines(found.calls, model) == ["op"]


def test_a_comparison_of_large_tensors_is_guessed():
    model = Comparing(4, 4)
    found = opsreg.coverage.report(model, (torch.ones(1, 4).expand(MOST_ELEMENTS, 4),))
    assert lines(found.host_syncs, model) == ["equal"]
    assert "was guessed" in found.notes[0]


class Noisy(nn.Linear):
    def forward(self, x):
        x = super().forward(x)
        print("in a layer")
        return x.sin()


class Nested(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = Noisy(4, 4)

    def forward(self, x):
        x = self.inner(x.cos())
        return x * (x.tan() + x.amax().item()).exp()


@pytest.mark.parametrize(
    "model", [Planted(4, 4), Nested(), nn.TransformerEncoderLayer(4, 2, 8)], ids=type
)
def test_the_breaks_are_those_that_dynamo_finds(model):
    x = torch.randn(5, 4)
    with torch.no_grad():
        explained = torch._dynamo.explain(model.eval())(x)
    theirs = {f"test_findings.py:{r.user_stack[-1].lineno}" for r in explained.break_reasons}
    assert {one.source for one in opsreg.coverage.report(model, (x,)).graph_breaks} == theirs


class Awkward(nn.Linear):
    def forward(self, x):
        x = super().forward(x)
        if x.isnan().any():  # guard
            raise ValueError("not a number")
        self.kept = y = fakeless(x)  # fakeless
        self.seen = [f"{y.mean():.3f}"]  # format
        y = y + torch.from_numpy(numpy.abs(y.detach().numpy())).sum()  # numpy
        chosen = x[x[:, 0] > 0].cpu()  # mask
        for _ in range(x.shape[0]):  # loop
            y = y + 1
        return torch.linalg.eigvalsh(y.T @ y), chosen  # fallback


def test_no_blocker_hides_the_rest():
    model = Awkward(4, 4)
    found = opsreg.coverage.report(model, (torch.randn(5, 4),), dynamic_shapes=({0: Dim("rows")},))
    assert lines(found.blockers, model) == ["guard", "fakeless", "format", "numpy", "loop"]
    assert lines(found.host_syncs, model) == ["guard", "format", "numpy", "mask"]
    assert lines(found.fallbacks, model) == ["fallback"]
    assert lines(found.specialized, model) == ["loop"]
    assert found.specialized[0].reason == "x.shape[0] is declared dynamic, but is fixed to 5 here"
    assert any("has no fake" in one.reason for one in found.blockers)
    assert not hasattr(model, "kept")


class Guarded(nn.Module):
    def forward(self, x):
        if x.isnan().any():
            raise ValueError("not a number")
        while x.sum() > 1:
            x = x / 2
        return opsreg.ops.jagged_offsets(x.long())  # op


def test_a_wrong_guess_is_taken_back_and_a_loop_on_one_ends():
    found = opsreg.coverage.report(Guarded(), (torch.empty(9, device="meta"),))
    assert lines(found.calls, Guarded()) == ["op"]


class Padding(nn.Module):
    def forward(self, x, lengths):
        lengths = lengths.clone()
        lengths[1:].mul_(2)
        offsets = opsreg.ops.jagged_offsets(lengths)
        padded = opsreg.ops.jagged_to_padded(x, offsets, int(offsets.diff().max()))
        return opsreg.ops.jagged_from_padded(padded, offsets, len(x))


def test_a_small_value_is_computed_beside_a_large_activation():
    x, lengths = torch.ones(1, 1).expand(11, 2**24), torch.tensor([3, 4])
    found = opsreg.coverage.report(Padding(), (x, lengths))
    assert (found.calls[-1].shapes["padded"], found.notes) == ("float32[2, 8, 16777216]", ())
    assert lengths.tolist() == [3, 4]


class Narrowing(nn.Module):
    def forward(self, x):
        return x * 2 if x.shape[0] > 4 else x  # condition


class Fixing(nn.Module):
    def forward(self, x):
        return x + torch.ones(6)  # broadcast


class Reading(nn.Module):
    def forward(self, x):
        return x * x.amax().item()


def test_blockers_are_what_export_refuses():
    x = torch.ones(6)
    for model, dim, expected in [
        (Narrowing(), Dim("n"), ["condition"]),
        (Narrowing(), Dim("n", min=5), []),
        (Fixing(), Dim("n", min=2), ["broadcast"]),
        (Fixing(), Dim.AUTO, []),
        (Reading(), Dim("n", min=1), []),
    ]:
        found = opsreg.coverage.report(model, (x,), dynamic_shapes=({0: dim},))
        assert lines(found.blockers, model) == expected
        assert bool(found.specialized) == isinstance(model, Fixing)
        refusal = pytest.raises(opsreg.PackageError) if expected else torch.no_grad()
        with refusal, opsreg.export.building.tracing.for_inference(model):
            opsreg.export.building.tracing.trace(model, (x,), ({0: dim},))


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.norm = nn.Embedding(9, 8), nn.LayerNorm(8)

    def forward(self, ids):
        x = nn.functional.dropout(self.norm(self.table(ids)).relu_(), 0.1, self.training)
        x = x.softmax(1).cumsum(1).sort(1)[0] @ x.T
        return torch.cdist(x, x + 1).median(1)[0] + torch.linalg.inv(x)[0]


@pytest.mark.full
@pytest.mark.parametrize("train", [False, True])
def test_fallbacks_are_those_that_inductor_makes(train, monkeypatch):
    from torch._inductor import ir

    model, ids, made = Mixed().train(train), torch.arange(5), set()
    create = ir.FallbackKernel.create.__func__
    spy = lambda cls, f, *a, **k: (made.add(graphs.bare_name(f)), create(cls, f, *a, **k))[1]  # noqa: E731
    monkeypatch.setattr(ir.FallbackKernel, "create", classmethod(spy))
    with torch.set_grad_enabled(train), torch._inductor.config.patch(force_disable_caches=True):
        out = torch.compile(model)(ids)
        if train:
            out.sum().backward()
    found = opsreg.coverage.report(model, (ids,), train=train)
    assert {one.reason for one in found.fallbacks} == made


class Untrainable(nn.Linear):
    def forward(self, x):
        x = super().forward(x)
        x = opaque(x)  # opaque
        return x.sin()


def test_training_names_an_op_without_a_backward():
    model = Untrainable(4, 4)
    found = opsreg.coverage.report(model, (torch.ones(2, 4),), train=True)
    assert lines([one for one in found.blockers if "backward" in one.reason], model) == ["opaque"]


class Leaving(nn.Module):
    def forward(self, x):
        x = x.to(torch.float64).to(x.device)
        y = x.to("cpu")  # to
        print(y)  # print
        return y.tolist()  # tolist


def test_copies_to_the_host_are_named_on_a_machine_without_a_gpu():
    found = opsreg.coverage.report(Leaving(), (torch.ones(2),), target="sm90")
    assert lines(found.host_syncs, Leaving()) == ["to", "print", "tolist"]


def test_a_traced_module_is_reported_and_torchscript_is_refused():
    model, args = nn.Sequential(nn.Linear(4, 3)), (torch.ones(2, 4),)
    assert opsreg.coverage.report(torch.fx.symbolic_trace(model), args).flops == 2 * 2 * 4 * 3
    with pytest.raises(opsreg.ArgumentError, match="TorchScript"):
        opsreg.coverage.report(torch.jit.script(model), args)


def test_a_model_that_raises_is_an_error():
    with pytest.raises(
        opsreg.ArgumentError, match=r"at test_findings.py:\d+ the model raised Runt"
    ):
        opsreg.coverage.report(Planted(4, 4), (torch.ones(2, 3),))
