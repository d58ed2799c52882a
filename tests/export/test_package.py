import json

import pytest
import torch
from torch import Tensor, nn
from torch.export import Dim

import opsreg
from opsreg.export import load, package

pytestmark = pytest.mark.xdist_group("packages")


@pytest.mark.parametrize("lengths", [[1], [0], [12], [3, 0, 7, 12], [5] * 64])
def test_one_package_serves_every_batch(built, ranking, lengths):
    model, path = built
    args = ranking(lengths)
    torch.testing.assert_close(load(path)(*args), model(*args))


def test_stock_torch_runs_it_with_no_opsreg_triton_or_compiler(
    built, ranking, device, python, tmp_path
):
    model, path = built
    args = ranking([7])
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


def test_strided_inputs_are_read_right(built, ranking):
    model, path = built
    args = ranking([4, 6])
    strided = [x.repeat_interleave(2)[1::2] for x in args]
    torch.testing.assert_close(load(path)(*strided), model(*args))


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


@pytest.mark.parametrize("rows", [0, 3])
def test_a_failure_to_compile_names_an_empty_example(tmp_path, monkeypatch, rows):
    monkeypatch.setattr("opsreg._torch.packages.compile_package", lambda *args: 1 / 0)
    with pytest.raises(opsreg.PackageError, match="cannot be compiled") as caught:
        package(
            nn.ReLU(),
            (torch.ones(rows, 2),),
            tmp_path / "m.pt2",
            dynamic_shapes=({0: Dim("rows")},),
        )
    assert ("The example's input is empty" in str(caught.value)) == (rows == 0)
