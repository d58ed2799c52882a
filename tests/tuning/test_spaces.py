"""An author's own search space, table and timings."""

import json
import sys

import pytest
import torch

import opsreg
from opsreg import cli, targets
from opsreg.cli import models, tune
from opsreg.kernels import tables
from opsreg.testing import simulation
from opsreg.tuning import calls, comparison, timing

LIBRARY = """
from pathlib import Path
import torch, triton, triton.language as tl, opsreg

@triton.jit
def kernel(x, out, size, BLOCK: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + index, 2 * tl.load(x + index, index < size), index < size)

tiles = opsreg.tunable(
    "mine::double", kernel, key=["dtype"], space={"BLOCK": [64, 128, 256]},
    table=Path(__file__).with_name("tuned.json"),
)

@opsreg.op("NAME")
def double(x: torch.Tensor) -> torch.Tensor:
    return 2 * x

@double.kernel("triton", requires=[opsreg.gpu(), opsreg.dtypes(torch.float32)], replay=True)
def _(x):
    out, config = x.new_empty(x.shape), tiles(x, dtype=x.dtype)
    kernel[(triton.cdiv(x.numel(), config["BLOCK"]),)](x.contiguous(), out, x.numel(), **config)
    return out

double.kernel("off", requires=[opsreg.dtypes(torch.float32)], priority=-1)(lambda x: 3 * x)
double.workloads(lambda make: [make(300)])
"""


@pytest.fixture
def library(name, tmp_path, monkeypatch):
    (path := tmp_path / "authors_ops.py").write_text(LIBRARY.replace("NAME", name))
    monkeypatch.setattr(tables, "TUNABLES", dict(tables.TUNABLES))
    monkeypatch.setattr(sys, "path", [*sys.path])
    yield models.import_code(str(path))
    del sys.modules["authors_ops"]
    tables.forget()


@pytest.fixture
def run(monkeypatch, capfd):
    def run(*args):
        monkeypatch.setattr(sys, "argv", ["opsreg", *map(str, args)])
        with pytest.raises(SystemExit) as ended:
            cli.main()
        printed = capfd.readouterr()
        return printed.err if ended.value.code else printed.out

    return run


def test_tuning_a_file_writes_the_table_that_ships_with_it(library, run, tmp_path, monkeypatch):
    declared, x = calls.declared, torch.ones(1)
    monkeypatch.setattr(tune, "_gpu", lambda: targets.named("sm90"))
    monkeypatch.setattr(calls, "declared", lambda entry, _, dtype: declared(entry, "cpu", dtype))
    monkeypatch.setattr(
        timing, "milliseconds", lambda own, _: 1 + abs(own[0].arguments["BLOCK"] - 128)
    )
    with simulation.simulated("sm90"):
        assert library.tiles(x, dtype=x.dtype) == {"BLOCK": 64}
        assert f"Wrote {tmp_path / 'tuned.json'}" in run("tune", library.__file__)
        assert library.tiles(x, dtype=x.dtype) == {"BLOCK": 128}
        assert library.tiles(x, dtype=torch.float16) == {"BLOCK": 64}
        monkeypatch.setenv("OPSREG_TUNING", str(tmp_path / "users.json"))
        entries = {"mine::double": {"dtype=float32": {"BLOCK": 256}}}
        tables.write(tmp_path / "users.json", {"sm90": entries})
        assert library.tiles(x, dtype=x.dtype) == {"BLOCK": 256}


def test_a_shipped_table_outside_the_space_is_refused(library, tmp_path):
    tables.write(
        tmp_path / "tuned.json", {"sm90": {"mine::double": {"dtype=float32": {"BLOCK": 3}}}}
    )
    with pytest.raises(opsreg.TuningError, match=r"tuned.json cannot be used: .* has BLOCK 3"):
        library.tiles(torch.ones(1), dtype=torch.float32)


def test_bench_times_each_route_and_shows_a_wrong_one(library, run, tmp_path, device):
    found = json.loads(run("bench", library.__file__, "--json", "--chart", tmp_path / "c.svg"))
    rows = {row["route"]: row for row in found["rows"] if row["passes"] == "forward"}
    assert rows["off"]["error"] == pytest.approx(0.5)
    assert all(rows[route]["wall_ms"] > 0 for route in ("off", "reference", "compiled reference"))
    assert rows["triton"]["skipped"] == ("" if device == "cuda" else "the target is cpu")
    assert ("ceiling" in rows) == (device == "cuda")
    assert "compiled reference" in (tmp_path / "c.svg").read_text()


def test_the_ceiling_is_that_of_the_flops_or_of_the_bytes(library):
    entry = library.double._entry
    (workload,) = calls.declared(entry, "cpu", torch.float32)
    card = {"tflops": 1e-9, "tb_per_s": 1e-9}
    assert [comparison.least_ms(w, card) for w in (workload.frozen(), workload)] == pytest.approx(
        [2400, 6000]
    )
    library.double.flops(lambda x: 10_000)
    assert comparison.least_ms(workload, card) == pytest.approx(30_000)


def test_bench_needs_workloads(library, run):
    library.double._entry.workloads = None
    assert "add some with @op.workloads" in run("bench", library.double.name)
