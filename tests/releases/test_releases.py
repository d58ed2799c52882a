"""Files that a release wrote by `write.py` open whole."""

import json
import runpy
import subprocess
import zipfile
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

import opsreg
from opsreg.coverage import locks
from opsreg.export.program import portable
from opsreg.kernels import tables

HERE = Path(__file__).parent
RELEASE = "b16ffdd"
FILES = HERE / RELEASE


@pytest.fixture(scope="module")
def writer():
    return SimpleNamespace(**runpy.run_path(str(HERE / "write.py")))


def from_state_dicts(model, optimizer):
    model.load_state_dict(load_file(FILES / "model.safetensors"))
    with safe_open(FILES / "optimizer.safetensors", "pt") as file:
        stored = {"param_groups": json.loads(file.metadata()["groups"]), "state": {}}
    for key, x in load_file(FILES / "optimizer.safetensors").items():
        number, name = key.split(".")
        stored["state"].setdefault(int(number), {})[name] = x
    optimizer.load_state_dict(opsreg.nn.with_table_parameters(stored, optimizer))


def from_checkpoint(model, optimizer):
    assert opsreg.distributed.load(FILES / "checkpoint", model, optimizer) == {"step": 3}


@pytest.mark.parametrize("load", [from_state_dicts, from_checkpoint])
def test_training_goes_on_as_it_would_have(writer, load):
    load(*(pair := writer.made()))
    torch.testing.assert_close(writer.seen(pair[0]), load_file(FILES / "saved.safetensors"))
    writer.train(*pair, range(3, 5))
    torch.testing.assert_close(writer.seen(pair[0]), load_file(FILES / "resumed.safetensors"))


def test_tables_keep_their_scores_and_counts(writer):
    (model, _), stored = writer.made(), load_file(FILES / "model.safetensors")
    model.load_state_dict(stored)

    def scores(state):
        held = state["bags.store.tags"] != 0
        return sorted(
            zip(*(state[f"bags.store.{x}"][held].tolist() for x in ("ids", "scores")), strict=True)
        )

    assert scores(model.state_dict()) == scores(stored) != []
    assert model.bags.counts("a") == (17, 128, 0, 0)


def test_the_tuning_table_the_lock_and_the_report(writer):
    assert tables.read(FILES / "tuning.json") == {
        "sm90": {"hstu_norm.forward": {"bytes=2 width=512 gated=True": {"num_warps": 2}}}
    }
    report = writer.report(writer.made()[0])
    assert locks.regressions(locks.read(FILES / "routes.lock"), report) == []
    old, new = json.loads((FILES / "report.json").read_text()), report.as_json()
    assert (old["format"], old.keys() - new.keys()) == (new["format"], set())
    assert old["calls"][0].keys() <= new["calls"][0].keys()


def test_a_packaged_scorer_and_a_portable_program(writer, python, root, tmp_path):
    source = subprocess.run(["git", "archive", RELEASE], cwd=root, capture_output=True)
    if source.returncode:
        pytest.skip(f"needs the commit {RELEASE}, to build with")
    subprocess.run(["tar", "-x", "-C", tmp_path], input=source.stdout, check=True)
    python([HERE / "write.py", "compiled", tmp_path], cwd=tmp_path, finding=tmp_path)
    expected, request = load_file(tmp_path / "logits.safetensors")["logits"], writer.request(1)

    package = opsreg.export.load(tmp_path / "scorer.pt2")
    assert "epsilon" not in json.loads(zipped(tmp_path / "scorer.pt2", "opsreg.json"))
    package.load_state_dict(load_file(tmp_path / "weights.safetensors"))
    weights = load_file(tmp_path / "weights.safetensors")
    package.load_state_dict({key: x for key, x in weights.items() if ".store." not in key})
    cache = opsreg.nn.HSTUUserCache(package, pages=4)
    for _ in range(2):
        torch.testing.assert_close(cache(torch.arange(2), *request), expected)
    program, _, shapes = portable.restored(tmp_path / "program.pt2", torch.device("cpu"), {})
    torch.testing.assert_close(program(*request), expected)
    assert shapes[0][0].__name__ == "events"


def zipped(path, name):
    with zipfile.ZipFile(path) as archive:
        return archive.read(next(x for x in archive.namelist() if x.endswith(name)))
