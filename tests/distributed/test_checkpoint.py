import json
import os
import resource
import signal
import sys
from pathlib import Path

import numpy
import pytest
import torch
from torch import nn

import opsreg
from opsreg import distributed
from opsreg.nn import DynamicEmbedding


def model_after(steps, width=2):
    model = nn.Sequential(DynamicEmbedding(2, 999, initial_capacity=1), nn.Linear(2, width))
    optimizer = torch.optim.Adam(model.parameters())
    for step in range(steps):
        model(torch.arange(100) + 100 * step).square().sum().backward()
        optimizer.step()
        model[0].step()
    return model, optimizer


def state(model, optimizer):
    return model.state_dict(), optimizer.state_dict()["state"]


@pytest.mark.skipif(torch.cuda.is_available(), reason="torch asks CUDA, which a fork cannot")
@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_a_save_killed_at_any_write_leaves_a_whole_checkpoint(tmp_path):
    versions, found = [model_after(1), model_after(3)], []
    distributed.save(tmp_path, *versions[0], extra=0)

    def die_at_the_nth_write(event, args):
        writes = event in ("os.mkdir", "os.rename", "os.remove", "os.rmdir")
        writes |= event == "open" and bool(args[2] & os.O_CREAT)
        if writes and remaining.pop() == 0:
            os.kill(os.getpid(), signal.SIGKILL)

    for moment in range(100):
        remaining = list(range(moment + 1))
        if (child := os.fork()) == 0:
            try:
                sys.addaudithook(die_at_the_nth_write)
                distributed.save(tmp_path, *versions[1], extra=1)
            finally:
                os._exit(0)
        status = os.waitpid(child, 0)[1]
        found.append(distributed.load(tmp_path, *(loaded := model_after(0))))
        torch.testing.assert_close(state(*loaded), state(*versions[found[-1]]), atol=0, rtol=0)
        if status == 0:
            break
    assert found == sorted(found)
    assert found.count(0) >= 3
    assert found[-2:] == [1, 1]
    assert len(list(tmp_path.glob("tensors-*"))) == 1


def edit_index(**fields):
    def edit(folder):
        path = folder / "checkpoint.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | fields))

    return edit


def shard(folder):
    return next(folder.glob("*/*.safetensors"))


def zero_a_stretch(folder):
    data = shard(folder).read_bytes()
    shard(folder).write_bytes(data[:-6000] + bytes(4096) + data[4096 - 6000 :])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / "checkpoint.json").unlink(), "cannot be read: No such file"),
        (lambda folder: (folder / "checkpoint.json").write_text("[1"), "is damaged"),
        (edit_index(format=3), "has format 3, but this opsreg reads up to 2"),
        (edit_index(folder="../elsewhere"), "is damaged"),
        (edit_index(folder="tensors-9"), "cannot be read"),
        (edit_index(optimizer=None), "was saved without an optimizer"),
        (edit_index(optimizer={}), "is damaged"),
        (lambda folder: shard(folder).unlink(), "cannot be read: .*No such file"),
        (lambda folder: os.truncate(shard(folder), 5000), "fails its checksum"),
        (zero_a_stretch, "fails its checksum"),
        (lambda folder: distributed.save(folder, *model_after(1, 3)), r"1.weight has shape \[3, 2"),
        (
            lambda folder: distributed.save(folder, model_after(1)[0][:1], model_after(1)[1]),
            "lacks",
        ),
    ],
)
def test_a_bad_checkpoint_is_named_and_changes_nothing(tmp_path, damage, message):
    distributed.save(tmp_path, *model_after(2))
    damage(tmp_path)
    torch.manual_seed(1)
    loaded = model_after(1)
    with pytest.raises(opsreg.ArgumentError, match=message):
        distributed.load(tmp_path, *loaded)
    torch.manual_seed(1)
    torch.testing.assert_close(state(*loaded), state(*model_after(1)), atol=0, rtol=0)


def test_what_cannot_be_saved_is_named_and_the_old_checkpoint_stays(tmp_path):
    model, optimizer = model_after(0)
    distributed.save(tmp_path, model, optimizer, extra="old")
    with pytest.raises(opsreg.ArgumentError, match="holds a PosixPath, which JSON cannot"):
        distributed.save(tmp_path, model, extra=Path())
    with pytest.raises(opsreg.ArgumentError, match="cannot be written"):
        distributed.save(tmp_path / "checkpoint.json", model)
    assert distributed.load(tmp_path, model, optimizer) == "old"
    assert not optimizer.state


def test_extra_and_the_optimizers_settings_keep_their_types(tmp_path):
    model, optimizer = model_after(1)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 4, 4])
    extra = {
        "scheduler": scheduler.state_dict(),
        (1, None): [{3}, b"\0", numpy.float32(0.5), numpy.arange(3), torch.inf, {"tensor": 1}],
        "generator": torch.get_rng_state()[:9],
    }
    distributed.save(tmp_path, model, optimizer, extra=extra)
    loaded = model_after(0)
    assert repr(distributed.load(tmp_path, *loaded)) == repr(extra)
    assert loaded[1].state_dict()["param_groups"] == optimizer.state_dict()["param_groups"]


@pytest.mark.parametrize("has_checkpoint", [False, True])
def test_a_save_that_runs_out_of_room_leaves_nothing(tmp_path, has_checkpoint):
    if has_checkpoint:
        distributed.save(tmp_path / "saved", nn.Linear(2, 2))
    before, limits = set(tmp_path.rglob("*")), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
    try:
        with pytest.raises(opsreg.ArgumentError, match="cannot be written"):
            distributed.save(tmp_path / "saved", nn.Linear(1024, 1024))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert set(tmp_path.rglob("*")) == before
