"""Building a package takes about a minute, so the quick tests share the ranker's."""

import json
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from expecttest import assert_expected_inline
from torch import Tensor, nn
from torch.export import Dim

import opsreg
from opsreg.export import load, package
from opsreg.nn import HSTUConfig, HSTURanker

pytestmark = pytest.mark.xdist_group("packages")


def request(lengths, device):
    lengths = torch.tensor(lengths, dtype=torch.int64)
    counts = lengths % 3 + 1
    items, candidates = (torch.randint(50, (int(n.sum()),)) for n in (lengths, counts))
    return tuple(x.to(device) for x in (items, items % 3, lengths, candidates, counts))


@pytest.fixture(scope="module")
def built(tmp_path_factory, device):
    torch.manual_seed(0)
    config = HSTUConfig.nvidia(width=16, heads=2, qk_width=8, v_width=8, divisor=30, dropout=0.5)
    model = HSTURanker(config, layers=1, items=50, actions=3, max_len=30).to(device)
    events, users = {0: Dim("events")}, {0: Dim("users", min=1, max=64)}
    shapes = (events, events, users, {0: Dim("candidates")}, users)
    path = tmp_path_factory.mktemp("package") / "ranker.pt2"
    with opsreg.pin("triton" if device == "cuda" else "reference"):
        package(model, request([4, 9, 2], device), path, dynamic_shapes=shapes)
    assert model.training
    assert list(path.parent.iterdir()) == [path]
    return model.eval(), path


@pytest.mark.parametrize("lengths", [[1], [0], [12], [3, 0, 7, 12], [5] * 64])
def test_one_package_serves_every_batch(built, device, lengths):
    model, path = built
    args = request(lengths, device)
    torch.testing.assert_close(load(path)(*args), model(*args))


def test_stock_torch_runs_it_with_no_opsreg_triton_or_compiler(built, device, python, tmp_path):
    model, path = built
    args = request([7], device)
    done = python(
        f"""
        import json, sys
        sys.modules["opsreg"] = sys.modules["triton"] = None
        import torch
        model = torch._C._aoti.AOTIModelPackageLoader({str(path)!r}, "model", False, 1, -1)
        args = [torch.tensor(x, device={device!r}) for x in {[x.tolist() for x in args]}]
        print(json.dumps(model.run(args)[0].tolist()))
        """,
        cwd=tmp_path,
        PATH="",
    )
    torch.testing.assert_close(torch.tensor(json.loads(done.stdout)), model(*args).cpu())


def test_strided_inputs_are_read_right(built, device):
    model, path = built
    args = request([4, 6], device)
    strided = [x.repeat_interleave(2)[1::2] for x in args]
    torch.testing.assert_close(load(path)(*strided), model(*args))


def test_threads_may_share_it(built, device):
    model, path = built
    requests, loaded = [request([n, 3], device) for n in range(12)], load(path)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda args: loaded(*args), requests))
    torch.testing.assert_close(results, [model(*args) for args in requests])


def test_a_bad_request_is_named(built, device):
    loaded, good = load(built[1]), request([4, 6], device)

    def refusal(*args):
        with pytest.raises(opsreg.ArgumentError) as caught:
            loaded(*args)
        return str(caught.value).replace(str(good[0].device), "DEVICE")

    messages = [
        refusal(good[0].int(), *good[1:]),
        refusal(good[0][None], *good[1:]),
        refusal(good[0].to("meta"), *good[1:]),
        refusal(good[0].tolist(), *good[1:]),
        refusal(good[0][1:], *good[1:]),
        refusal(*request([1] * 65, device)),
    ]
    assert_expected_inline(
        "\n".join(messages),
        """\
item_ids is int32, but must be int64
item_ids has shape [1, 10], but must have 1 axes
item_ids is on meta, but must be on DEVICE
item_ids is of type list, but must be a Tensor
action_ids.shape[0] is 10, but must be 9 to agree with item_ids.shape[0]
lengths.shape[0] is 65, but must be from 1 to 64""",
    )
    assert "takes item_ids, action_ids, lengths, candidate_ids, num_candidates" in refusal(good[0])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": 99}, "has format 99, but this opsreg reads up to 2; upgrade"),
        ({"torch_version": "2.3.0"}, "was built for torch 2.3.0, but this is torch"),
        ({"gpu": "sm12"}, "was built for an sm12 GPU"),
        ({"processor": "sparc"}, "was built for sparc"),
        ({"inputs": 3}, "is damaged"),
    ],
)
def test_a_package_for_another_machine_is_refused(built, tmp_path, change, message):
    with zipfile.ZipFile(built[1]) as source:
        (entry,) = [name for name in source.namelist() if name.endswith("opsreg.json")]
        fields = json.loads(source.read(entry))
    with zipfile.ZipFile(tmp_path / "other.pt2", "w") as archive:
        archive.writestr(entry, json.dumps(fields | change))
    with pytest.raises(opsreg.PackageError, match=message):
        load(tmp_path / "other.pt2")


def test_a_missing_cut_or_foreign_file_is_refused(built, tmp_path):
    (tmp_path / "cut.pt2").write_bytes(built[1].read_bytes()[:5000])
    torch.save({}, tmp_path / "weights.pt")
    for file, message in (
        ("absent.pt2", "cannot be read"),
        ("cut.pt2", "is damaged"),
        ("weights.pt", "was not written by opsreg"),
    ):
        with pytest.raises(opsreg.PackageError, match=message):
            load(tmp_path / file)


@torch.library.custom_op("test_package::opaque", mutates_args=())
def opaque(x: Tensor) -> Tensor:
    return x + 1


opaque.register_fake(torch.empty_like)


class Opaque(nn.Module):
    def forward(self, x):
        return opaque(x) * 2


class Branching(nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else -x


@pytest.mark.parametrize(
    ("model", "message"),
    [(Opaque, "test_package::opaque, called at"), (Branching, "cannot be exported at")],
)
def test_a_refusal_names_the_line_and_keeps_the_old_file(tmp_path, model, message):
    path, line = tmp_path / "model.pt2", model.forward.__code__.co_firstlineno + 1
    path.write_text("old")
    with pytest.raises(opsreg.PackageError, match=f"{message} test_package.py:{line}"):
        package(model(), (torch.ones(3),), path)
    assert (list(tmp_path.iterdir()), path.read_text()) == ([path], "old")


def test_a_bad_path_is_refused_before_building(tmp_path):
    with pytest.raises(opsreg.ArgumentError, match="is in a folder that does not exist"):
        package(Opaque(), (torch.ones(3),), tmp_path / "absent" / "model.pt2")


@pytest.mark.full
def test_an_in_place_op_writes_once_and_to_the_callers_tensor(name, tmp_path, device):
    @opsreg.op(name, mutates="total")
    def accumulate(total: Tensor, x: Tensor) -> None:
        total.add_(x)

    class Model(nn.Module):
        def forward(self, total, x, factor):
            accumulate(total, x * factor)
            return {"sum": total.sum()}

    total, x = torch.zeros(3, 2, device=device), torch.ones(3, device=device)
    loaded = load(package(Model(), (total[:, 0], x, 2), tmp_path / "model.pt2"))
    assert [loaded(total[:, 0], x, 2)["sum"] for _ in range(2)] == [6, 12]
    assert total.tolist() == [[4, 0]] * 3
    with pytest.raises(opsreg.ArgumentError, match="factor is 3, but was compiled in as 2"):
        loaded(total[:, 0], x, 3)


@pytest.mark.full
def test_a_model_with_no_op_of_ours_serves_a_batch_of_one(tmp_path, device):
    model = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True, device=device).eval()
    x, shapes = torch.randn(5, 6, 8, device=device), ({0: Dim("batch")},)
    loaded = load(package(model, (x[:3],), tmp_path / "model.pt2", dynamic_shapes=shapes))
    for batch in (x[:1], x):
        torch.testing.assert_close(loaded(batch), model(batch))
