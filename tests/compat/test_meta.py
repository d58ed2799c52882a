import enum
import itertools

import pytest
import torch
import torch.nn.functional as F

import opsreg
from opsreg.compat import meta
from opsreg.export.building import tracing


def offsets_of(lengths, device):
    return torch.tensor([0, *itertools.accumulate(lengths)], device=device)


@pytest.mark.parametrize("route", ["reference", "triton"])
@pytest.mark.parametrize("context", [0, 2])
def test_a_prefix_goes_between_the_context_and_the_rest(route, routed, context, device):
    lengths = (3, 0, 1, 0), (5, 2, 2, 0)
    prefix, l2 = (torch.randn(sum(n), 4, device=device) for n in lengths)
    left, right = (offsets_of(n, device) for n in lengths)
    with routed(route):
        joined = meta.hstu_concat_l2_embeddings(3, prefix, left, 5, l2, right, context)
        parted = meta.hstu_split_l2_embeddings(8, joined, left, right, context)
    pairs = zip(prefix.split(lengths[0]), l2.split(lengths[1]), strict=True)
    expected = [x for a, b in pairs for x in (b[:context], a, b[context:])]
    assert torch.equal(joined, torch.cat(expected))
    assert all(map(torch.equal, parted, (prefix, l2)))


def test_the_norms_take_float32_weights_and_round_once():
    x, weight, bias = torch.randn(5, 24).bfloat16(), torch.randn(24), torch.randn(24)
    normed = F.layer_norm(x.float(), [24], weight, bias)
    assert torch.equal(meta.layer_norm(x, weight, bias), normed.bfloat16())
    assert torch.equal(meta.swish_layer_norm(x, weight, bias), (x * normed.sigmoid()).bfloat16())
    gated = F.silu(F.rms_norm(x.float(), [24], weight, 1e-5))
    assert torch.equal(meta.rms_norm(x, weight, silu=True), gated.bfloat16())


def test_a_kernel_equals_metas_own():
    theirs, other = (enum.Enum(name, ["TRITON", "PYTORCH"]) for name in ("HammerKernel", "Other"))
    assert theirs.TRITON == meta.HammerKernel.TRITON != theirs.PYTORCH
    assert meta.HammerKernel.TRITON in {theirs.TRITON}
    assert other.TRITON != meta.HammerKernel.TRITON


def test_a_layer_that_stochastic_depth_skips_keeps_its_targets():
    layer, none = meta.STULayer(meta.STULayerConfig(8, 1, 8, 8)), torch.zeros(3).long()
    assert layer(torch.empty(0, 8), none[1:], none, 1, torch.tensor([2, 1])).shape == (0, 8)
    with pytest.raises(opsreg.ArgumentError, match=r"num_targets\[0\] is 2"):
        layer(torch.ones(1, 8), none[1:], torch.tensor([0, 1, 1]), 1, torch.tensor([2, 0]))


def test_positions_count_no_more_targets_than_rows():
    x, tables, lengths = torch.randn(5, 4), torch.randn(2, 9, 4), torch.tensor([2, 3])

    def embedded(*targets, interleaved):
        batch = offsets_of([2, 3], "cpu"), lengths, x, torch.arange(5), torch.tensor(targets)
        return meta.add_timestamp_positional_embeddings(1.0, 3, 0, *tables, *batch, interleaved)

    assert torch.equal(embedded(4, 1, interleaved=True), embedded(2, 2, interleaved=False))


def test_an_export_has_our_ops_in_place_of_fbgemms():
    library = torch.library.Library("fbgemm", "FRAGMENT")
    if not hasattr(torch.ops.fbgemm, "asynchronous_complete_cumsum"):
        library.define("asynchronous_complete_cumsum(Tensor t_in) -> Tensor")

    class Offsets(torch.nn.Module):
        def forward(self, lengths):
            return torch.ops.fbgemm.asynchronous_complete_cumsum(t_in=lengths)

    program = tracing.trace(Offsets(), (torch.tensor([2, 3]),), None)
    assert "fbgemm" not in " ".join(str(node.target) for node in program.graph.nodes)
    assert program.module()(torch.tensor([4, 1])).tolist() == [0, 4, 5]


def test_installing_without_metas_package_says_so(monkeypatch):
    monkeypatch.setattr(meta.installing, "_PACKAGE", "absent")
    with pytest.raises(opsreg.OpsregError, match="needs Meta's absent on the path"):
        meta.install.__wrapped__()


def test_installing_reaches_names_that_were_imported_before(python, tmp_path):
    norm = "def layer_norm(x, weight, bias, eps=1e-5, kernel=None): return 'theirs'"
    sources = dict.fromkeys((f"ops/{name}" for name in meta.installing._OURS), "")
    sources |= {"ops/layer_norm": norm, "common": "def fx_infer_max_len(lengths): ..."}
    sources["modules/stu"] = (
        "from ..ops.layer_norm import layer_norm\nclass STULayer:\n  def forward(self): ..."
    )
    for name, source in sources.items():
        path = tmp_path / f"generative_recommenders/{name}.py"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(source)
    (tmp_path / "generative_recommenders/__init__.py").touch()
    code = """
        import torch
        from generative_recommenders.modules import stu
        from opsreg.compat import meta
        meta.install()
        given = torch.tensor([1.0, 3.0]), torch.ones(2), torch.zeros(2), 0.0
        print(stu.layer_norm(*given).tolist(), stu.layer_norm(*given, meta.HammerKernel.PYTORCH))
    """
    assert python(code, cwd=tmp_path).stdout == "[-1.0, 1.0] theirs\n"
