"""Programs saved on a CPU, and packaged from the file alone."""

import collections
import copy
import json
import pickle
import zipfile

import pytest
import torch
from torch import nn
from torch.export import Dim

import opsreg
from opsreg.export import load, package
from opsreg.export.building.describe import describe
from opsreg.export.building.tracing import for_inference, trace
from opsreg.export.program import portable

CPU = torch.device("cpu")


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, y):
        return self.function(x, y)


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)
        self.second.weight = self.first.weight
        self.turned, self.empty = nn.Parameter(torch.randn(4, 4).t()), nn.Parameter(torch.ones(0))
        self.register_buffer("calls", torch.zeros(4))
        self.register_buffer("gain", torch.rand(4), persistent=False)
        self.plain = torch.rand(4)

    def forward(self, x, batch, factor, *, shift):
        self.calls.add_(1)
        with torch.autocast("cpu", torch.bfloat16):
            y = self.first(x)
        with torch.no_grad():
            y = y + self.second(x) @ self.turned * self.gain * self.plain * torch.tensor([2.0])
        y = torch.cond(y.sum() > 0, torch.sin, torch.cos, (y,))
        largest, where = y.max(1)
        steps = batch["ids"][1:] * factor * x.shape[0] ** 0.5 + torch.arange(x.shape[0])
        return {
            "y": y + shift + self.calls,
            "rest": (steps, None, [largest, where, *y.chunk(2, 1)]),
        }


def stock(tmp_path, model, args, kwargs=None, shapes=None, decompose=False):
    program = torch.export.export(model, args, kwargs, dynamic_shapes=shapes)
    torch.export.save(program.run_decompositions() if decompose else program, tmp_path / "p.pt2")
    return tmp_path / "p.pt2"


def manifest_of(path):
    model, args, shapes = portable.restored(path, CPU, {})
    with for_inference(model):
        return describe(trace(model, args, shapes), {})


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("decompose", [False, True])
def test_a_restored_program_is_its_model(tmp_path, monkeypatch, decompose):
    def inputs(rows):
        return torch.randn(rows, 4), {"ids": torch.arange(rows + 1)}, 3

    model, rows, shift = Mixed(), Dim("rows", max=90), torch.ones(4)
    shapes = {"x": {0: rows}, "batch": {"ids": {0: rows + 1}}, "factor": None, "shift": None}
    path = stock(tmp_path, model, inputs(6), {"shift": shift}, shapes, decompose)
    for module, name in (torch, "load"), (pickle, "load"), (pickle, "loads"):
        monkeypatch.setattr(module, name, None)
    restored, _, _ = portable.restored(path, CPU, {})
    monkeypatch.undo()
    torch.testing.assert_close(restored.state_dict(), model.state_dict())
    assert restored.first.weight is restored.second.weight
    for args in map(inputs, (2, 6, 90)):
        torch.testing.assert_close(restored(*args, shift), model(*args, shift=shift))
    manifest = manifest_of(path)
    assert [x.name for x in manifest.inputs] == ["x", "batch_ids", "factor", "shift"]
    x, ids = (item.shape[0] for item in manifest.inputs[:2])
    assert (ids.factors, ids.constant - x.constant) == (x.factors, 1)
    assert x.at({name: high for name, (_, high) in manifest.ranges.items()}) == 90


def test_a_loop_is_restored(tmp_path):
    def doubled(x, y):
        return torch.while_loop(lambda a: a.sum() < y.sum(), lambda a: (a * 2,), (x,))[0]

    path = stock(tmp_path, Function(doubled), (torch.ones(1), torch.ones(3)))
    restored, _, _ = portable.restored(path, CPU, {})
    assert restored(torch.ones(1), torch.full((3,), 7.0)).item() == 32


def test_a_program_moves_whole_to_another_device(tmp_path):
    model = Function(lambda x, y: x.to("cpu") + torch.arange(3) + y.new_ones(3) * torch.tensor(2))
    path = stock(tmp_path, model, (torch.ones(3), torch.ones(1)))
    restored, args, _ = portable.restored(path, torch.device("meta"), {})
    assert restored(*args).is_meta


def test_what_the_first_trace_assumed_is_kept(tmp_path):
    model = Function(lambda x, y: x * 2 if len(x.shape) and x.shape[0] < y.shape[0] else x)
    shapes = {0: Dim.AUTO}, {0: Dim.AUTO}
    manifest = manifest_of(stock(tmp_path, model, (torch.ones(3), torch.ones(5)), shapes=shapes))
    assert [condition.text for condition in manifest.conditions] == ["x.shape[0] < y.shape[0]"]


def test_our_own_programs_keep_names_and_ranges(tmp_path):
    rows, pairs = Dim("rows", min=2, max=9), Dim("pairs")
    args, shapes = (torch.ones(3, 4), torch.ones(4)), ({0: rows, 1: 2 * pairs}, {0: rows + 1})
    portable.save(Function(lambda x, y: (x + 1, y * 2)), args, tmp_path / "p.pt2", shapes)
    manifest = manifest_of(tmp_path / "p.pt2")
    assert manifest.ranges == {"rows": (2, 9), "pairs": (0, None)}
    assert [list(map(str, x.shape)) for x in manifest.inputs] == [
        ["rows", "2 * pairs"],
        ["rows + 1"],
    ]
    with zipfile.ZipFile(tmp_path / "p.pt2") as archive:
        stored = json.loads(archive.read("model/extra/opsreg_sizes.json"))
    assert stored["format"] == 1
    assert {"name": "rows", "min": 2, "max": 9} in stored["sizes"].values()


def test_a_container_of_another_class_becomes_a_dict(tmp_path):
    model = Function(lambda x, y: collections.OrderedDict(total=x + y))
    restored, args, _ = portable.restored(stock(tmp_path, model, (torch.ones(1),) * 2), CPU, {})
    assert list(restored(*args)) == ["total"]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("torch.ops.aten.linear.default", "os.system", "holds a call of os.system"),
        ("torch.ops.aten.linear.default", "torch.ops.aten.from_file.default", "aten::from_file"),
        ("torch.ops.aten.linear.default", "torch.ops.absent.op.default", "absent::op. Name the"),
        ('"use_pickle": false', '"use_pickle": true', "holds weight as a pickle"),
        ('"parameter_name": "bias"', '"parameter_name": "a\\"b"', "it names a weight"),
        ('"storage_offset": {"as_int": 0}', '"storage_offset": {"as_int": 9}', "is no program"),
        ('"guards_code": []', '"guards_code": ["print(1)"]', "'print.1.' cannot be read"),
    ],
)
def test_a_program_that_cannot_be_run_is_named(tmp_path, old, new, message):
    path = stock(tmp_path, nn.Linear(2, 2), (torch.ones(2),))
    with zipfile.ZipFile(path) as source, zipfile.ZipFile(tmp_path / "bad.pt2", "w") as target:
        for name in source.namelist():
            target.writestr(name, source.read(name).replace(old.encode(), new.encode()))
    with pytest.raises(opsreg.OpsregError, match=message):
        portable.restored(tmp_path / "bad.pt2", CPU, {})


def test_the_command_never_overwrites_the_program(tmp_path, python):
    path = stock(tmp_path, nn.Linear(2, 2), (torch.ones(2),))
    refused = python(["-m", "opsreg", "export", path, "-o", path], status=2)
    assert "would overwrite" in refused.stderr


@pytest.mark.full
@pytest.mark.xdist_group("packages")
def test_a_ranker_saved_on_a_cpu_gets_this_machines_kernels(built, ranking, tmp_path, python):
    model, direct = built[0], load(built[1]).manifest
    events, users = {0: Dim("events")}, {0: Dim("users", min=1, max=512)}
    shapes = events, events, users, {0: Dim("candidates")}, users
    args = tuple(x.cpu() for x in ranking([4, 9, 2]))
    path = stock(tmp_path, copy.deepcopy(model).cpu(), args, shapes=shapes)
    python(["-m", "opsreg", "export", path, "-o", tmp_path / "built.pt2"])
    loaded = load(tmp_path / "built.pt2")
    for lengths in [1], [3, 0, 12]:
        request = ranking(lengths)
        torch.testing.assert_close(loaded(*request), model(*request))
    routes = ({(x["op"], x["route"]) for x in m["routes"]} for m in (loaded.manifest, direct))
    assert next(routes) == next(routes)
    assert [x["role"] for x in loaded.manifest["inputs"]] == [x["role"] for x in direct["inputs"]]
    assert loaded.manifest["verified"]
    loaded.load_state_dict(model.state_dict())


@pytest.mark.full
def test_branches_autocast_and_state_are_packaged(tmp_path):
    model, args, shift = Mixed(), (torch.randn(6, 4), {"ids": torch.arange(7)}, 3), torch.ones(4)
    restored, made_up, _ = portable.restored(
        stock(tmp_path, model, args, {"shift": shift}), CPU, {}
    )
    loaded = load(package(restored, made_up, tmp_path / "built.pt2"))
    for _ in range(2):
        torch.testing.assert_close(
            loaded(*args, shift), model(*args, shift=shift), atol=0.02, rtol=0
        )
