import json
import zipfile

import pytest
import torch
from torch.export import Dim

import opsreg


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.uvqk = torch.nn.LayerNorm(8), torch.nn.Linear(8, 32)

    def forward(self, x, q, lengths):
        offsets = opsreg.ops.jagged_offsets(lengths)
        with torch.autocast("cpu"):
            y = opsreg.ops.hstu_attention(q, q, q, offsets, max_len=2 * x.shape[0] + 1)
        u, *parts = torch.nn.functional.silu(self.uvqk(self.norm(x))).chunk(4, 1)
        return y * offsets[-1].item(), u, *(part.view(-1, 2, 4) for part in parts)


def exported(width):
    rows = Dim("rows")
    args = torch.ones(7, 8), torch.ones(7, 2, 32), torch.tensor([3, 4])
    return torch.export.export(Model(), args, dynamic_shapes=({0: rows}, {0: rows, 2: width}, None))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("programs") / "model.pt2"
    torch.export.save(exported(Dim("width")), path)
    return path


@pytest.mark.parametrize(
    ("width", "shown", "route"),
    [(Dim("width"), "0..", "reference"), (8 * Dim("eighth", min=3, max=32), "24..256", "triton")],
)
def test_a_program_and_its_file_give_one_report(width, shown, route, tmp_path):
    program = exported(width)
    torch.export.save(program, tmp_path / "model.pt2")
    found = opsreg.coverage.report(tmp_path / "model.pt2", target="sm90").as_json()
    assert found == opsreg.coverage.report(program, target="sm90").as_json()
    _, attention = found["calls"]
    assert attention["source"] == f"test_programs.py:{Model.forward.__code__.co_firstlineno + 3}"
    assert attention["shapes"]["q"] == f"bfloat16[0.., 2, {shown}]"
    assert list(attention["routes"].values()) == ["triton", "triton", route]
    assert (len(found["host_syncs"]), len(found["rewrites"]), found["blockers"]) == (1, 1, [])


def edited(path, to, change):
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(to, "w") as new:
        for name in old.namelist():
            new.writestr(name, change(name, old.read(name)))
    return to


def test_nothing_in_a_file_is_run(saved, tmp_path):
    marker = tmp_path / "ran"
    code = json.dumps(f"open({str(marker)!r}, 'w') or Symbol('s')")[1:-1].encode()

    def change(name, data):
        if name.endswith("models/model.json"):
            return data.replace(b'"expr_str": "Add', b'"expr_str": "' + code + b" or Add")
        return (
            b"cbuiltins\nopen\n(V%s\nVw\ntR." % str(marker).encode() if "/data/" in name else data
        )

    assert len(opsreg.coverage.report(edited(saved, tmp_path / "edited.pt2", change)).calls) == 2
    assert not marker.exists()


def test_an_op_that_is_not_declared_here_is_a_blocker(saved, tmp_path):
    change = lambda _, data: data.replace(b"ops.opsreg.jagged_offsets", b"ops.mylib.offsets")  # noqa: E731
    found = opsreg.coverage.report(edited(saved, tmp_path / "edited.pt2", change))
    assert [call.op for call in found.calls] == ["opsreg::hstu_attention"]
    assert ["mylib::offsets" in one.reason for one in found.blockers] == [True]


def test_a_file_that_is_no_program_is_refused_by_name(saved, tmp_path):
    (tmp_path / "cut.pt2").write_bytes(saved.read_bytes()[:999])
    edited(saved, tmp_path / "gutted.pt2", lambda _, data: data.replace(b'"nodes"', b'"other"'))
    for name in ("absent.pt2", "cut.pt2", "gutted.pt2"):
        with pytest.raises(opsreg.ArgumentError, match=name):
            opsreg.coverage.report(tmp_path / name)
    with pytest.raises(opsreg.ArgumentError, match="need a live model"):
        opsreg.coverage.report(saved, train=True)
