"""The C++ runner, in an empty environment."""

import json
import re
import struct
import subprocess

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.export import Dim

import opsreg
from opsreg.export import load, package

pytestmark = pytest.mark.xdist_group("packages")


@pytest.mark.parametrize("users", [1, 2, 37, 512])
def test_it_matches_eager(run, built, ranking, tmp_path, users):
    model, path = built
    args = ranking(torch.randint(13, (users,)).tolist())
    printed = run(path, args, "--repeat", "3", "--warmup", "1")
    torch.testing.assert_close(
        load_file(tmp_path / "out.safetensors"), {"output": model(*args).cpu()}
    )
    times = re.fullmatch(r"3 calls, ms: p50 (\S+)  p90 (\S+)  p99 (\S+)  max (\S+)\n", printed)
    assert 0 < float(times[1]) <= float(times[2]) == float(times[3]) == float(times[4])


def test_it_links_no_python(program):
    linked = subprocess.run(["ldd", program], capture_output=True, text=True, check=True).stdout
    names = [line.split()[0] for line in linked.splitlines()]
    assert "libtorch_cpu.so" in names
    assert not [name for name in names if "python" in name]


def test_it_refuses_requests_in_the_words_of_python(run, built, malformed, tmp_path):
    loaded = load(built[1])
    for args in malformed:
        with pytest.raises(opsreg.ArgumentError) as caught:
            loaded(*args)
        assert run(built[1], args, status=2) == str(caught.value)
    assert not (tmp_path / "out.safetensors").exists()


def test_value_checks_can_be_turned_off(run, built, ranking):
    too_long = ranking([15])
    assert "max_len" in run(built[1], too_long, status=2)
    assert run(built[1], too_long, "--no-value-checks", "--repeat", "0") == ""


def test_it_refuses_the_files_that_python_does(run, ranking, unloadable):
    for path, message in unloadable:
        assert re.search(message, run(path, ranking([1]), status=2))


def test_a_bad_file_of_inputs_is_named(run, built, ranking):
    def file(header, data=b""):
        text = json.dumps(header).encode()
        return struct.pack("<Q", len(text)) + text + data

    def holding(**changes):
        return file(
            {"x": {"dtype": "I64", "shape": [1], "data_offsets": [0, 8]} | changes}, bytes(8)
        )

    good = {
        x["name"]: y for x, y in zip(load(built[1]).manifest["inputs"], ranking([2]), strict=True)
    }
    for inputs, message in [
        (b"", "does not begin with a header's size"),
        (b"item_ids,lengths\n1,2\n", "does not begin with a header's size"),
        (file([]), "its header is no JSON object"),
        (holding(data_offsets=[0, 16]), "x ends past the end of the file"),
        (holding(shape=[2**61 + 1]), "x's shape does not fit its data"),
        (holding(shape=[-1]), "x's shape does not fit its data"),
        (holding(dtype="Q4"), "x has the unknown dtype Q4"),
        (holding(), "in.safetensors lacks item_ids"),
        (good | {"labels": torch.ones(1)}, "has labels, which the package does not take"),
    ]:
        assert message in run(built[1], inputs, status=2)


def test_a_bad_command_is_named_and_nothing_is_overwritten(run, built, ranking):
    path, args = built[1], ranking([2])
    assert "--repeat is '1x', but must be from 0" in run(path, args, "--repeat", "1x", status=2)
    assert "there is no option --fast" in run(path, args, "--fast", status=2)
    assert "would overwrite" in run(path, args, status=2, outputs=path)
    assert "cannot be written: No such file" in run(path, args, status=2, outputs="absent/out")


@pytest.mark.full
def test_offsets_columns_and_written_inputs(run, tmp_path, device):
    class Model(nn.Module):
        def forward(self, total, values, offsets, pairs, factor):
            padded = opsreg.ops.jagged_to_padded(values, offsets, 3)
            total.add_(factor)
            return {"total": padded.sum(), "rows": (values[pairs[:, 1]], padded)}

    def inputs(offsets=(0, 2, 5), pairs=((9, 0), (9, 4))):
        given = torch.zeros(1), torch.arange(10.0).view(5, 2), *map(torch.tensor, (offsets, pairs))
        names = "total", "values", "offsets", "pairs"
        return {name: x.to(device) for name, x in zip(names, given, strict=True)}

    shapes = None, {0: Dim("rows", min=1)}, {0: Dim("users") + 1}, None, None
    path = package(Model(), (*inputs().values(), 2), tmp_path / "m.pt2", dynamic_shapes=shapes)
    run(path, inputs(), "--repeat", "2")
    got = load_file(tmp_path / "out.safetensors")
    assert (got["total"], got["total_"], got["rows_0"].tolist()) == (2, 45, [[0, 1], [8, 9]])
    for bad in (
        inputs((0, 3, 2)),
        inputs((0, 2, 6)),
        inputs((-1, 2)),
        inputs(pairs=((0, 0), (0, 5))),
    ):
        with pytest.raises(opsreg.ArgumentError) as caught:
            load(path)(*bad.values(), 2)
        assert run(path, bad, status=2) == str(caught.value)


@pytest.mark.full
def test_a_condition_on_sizes_is_checked(run, tmp_path, device):
    class Model(nn.Module):
        def forward(self, x, y):
            return x * 2 if x.shape[0] % y.shape[0] == 0 else x

    def inputs(*sizes):
        return {name: torch.ones(n, device=device) for name, n in zip("xy", sizes, strict=True)}

    shapes = {0: Dim("a")}, {0: Dim("b")}
    path = package(Model(), (*inputs(6, 3).values(),), tmp_path / "m.pt2", dynamic_shapes=shapes)
    run(path, inputs(8, 2))
    assert load_file(tmp_path / "out.safetensors")["output"].tolist() == [2] * 8
    for bad in inputs(7, 2), inputs(7, 0):
        with pytest.raises(opsreg.ArgumentError, match="was traced for") as caught:
            load(path)(*bad.values())
        assert run(path, bad, status=2) == str(caught.value)
