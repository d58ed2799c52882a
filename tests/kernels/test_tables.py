import json
from unittest.mock import patch

import pytest
import torch
from torch._inductor import config

import opsreg
from opsreg import targets
from opsreg.kernels import tables
from opsreg.kernels.hstu.attention import launchers, tiles
from opsreg.launching import replay
from opsreg.testing import simulation
from opsreg.testing.trial import Trial

KEY = "precision=float32 width=32 bias=False long=False"


@pytest.fixture
def install(tmp_path, monkeypatch):
    def install(content):
        text = content if isinstance(content, str) else json.dumps(content)
        (tmp_path / "tuning.json").write_text(text)
        tables.forget()

    monkeypatch.setenv("OPSREG_TUNING", str(tmp_path / "tuning.json"))
    yield install
    tables.forget()


def table(settings, kernel="hstu_attention.forward", target="sm90"):
    return {"format": 2, "targets": {target: {kernel: {KEY: settings}}}}


def tile_launched(attend=opsreg.ops.hstu_attention, tokens=40):
    q = torch.randn(tokens, 1, 24)
    replay.forget()
    with (
        simulation.simulated("sm90"),
        patch.object(launchers, "launch", wraps=launchers.launch) as launch,
    ):
        attend(q, q, q, torch.tensor([0, tokens]), max_len=99)
    return [launch.call_args.kwargs[name] for name in ("BLOCK_M", "BLOCK_N")]


def test_a_users_entry_overrides_ours_eager_and_compiled_at_any_size(install, traced):
    install(table({"BLOCK_M": 64}))
    assert tile_launched() == tile_launched(tokens=3) == [64, 32]
    assert tile_launched(traced(opsreg.ops.hstu_attention)) == [64, 32]
    before = dict(config.unsafe_marked_cacheable_functions)
    install(table({"BLOCK_M": 64}, target="sm80"))
    assert tile_launched() == [32, 32]
    torch.compiler.reset()
    assert tile_launched(traced(opsreg.ops.hstu_attention)) == [32, 32]
    assert config.unsafe_marked_cacheable_functions != before


def test_an_entry_for_a_kernel_that_is_not_imported_is_left_alone(install):
    content = table({"BLOCK_M": 64})
    content["targets"]["sm90"]["mylib.kernel"] = {"width=8": {"block": 3}}
    install(content)
    assert tile_launched() == [64, 32]


def test_a_users_table_leaves_our_other_entries_in_force(install):
    install(table({"BLOCK_M": 64}))
    key = {"precision": "16-bit", "width": 128, "bias": False, "long": True}
    shipped = tables.read(tables.SHIPPED)["sm90"][tiles.FORWARD.name][tables.key_text(key)]
    assert tiles.FORWARD.choose(targets.named("sm90"), **key) == shipped


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (json.dumps(table({"BLOCK_M": 64}))[:-5], "Expecting"),
        ("[]", "the file holds list"),
        ({"format": 3}, "its format is 3, but this opsreg reads 1 and 2"),
        (table({"BLOCK_M": 48}), r"has BLOCK_M 48, but needs one of \(16, 32"),
        (table({"BLOCK_M": 64.0}), "has BLOCK_M 64.0"),
        (table({"hold": 64}), "has 'hold', but takes only BLOCK_M, BLOCK_N"),
        (json.dumps(table({})).replace("width=", "widht="), "its keys are like 'precision="),
        (table({}, target="H100"), "the target is 'H100'"),
    ],
)
def test_a_damaged_table_is_named_every_time(install, content, message):
    install(content)
    for _ in range(2):
        with pytest.raises(opsreg.TuningError, match=f"tuning.json cannot be used: .*{message}"):
            tile_launched()


def test_launchers_ask_for_the_keys_that_tables_may_hold():
    asked = {}
    with tables.choosing(asked.__setitem__), simulation.recorded(launching=False):
        hstu = "hstu_attention_layer", "hstu_paged_attention", "hstu_position_time"
        pair = "triangle_multiplication", "triangle_attention", "pair_bias"
        llm = "grouped_mm", "paged_attention", "paged_mla"
        for op in (*hstu, *pair, *llm, "jagged_concat", "jagged_bmm"):
            trial = Trial(getattr(opsreg.ops, op), "triton", 1, torch.float16, "cpu", True)
            with targets.assume(targets.named("sm90")), opsreg.pin("triton"):
                trial.evaluate(trial.op, trial.arguments())
    assert {tunable.name for tunable in asked} == set(tables.TUNABLES)
    assert all(tuple(key) == tunable.key for tunable, key in asked.items())


def test_a_named_table_that_is_missing_is_an_error(install):
    tables.forget()
    with pytest.raises(opsreg.TuningError, match=r"tuning\.json cannot be read"):
        tile_launched()


def test_a_table_survives_writing_and_reading(tmp_path):
    entries = table({"BLOCK_M": 64, "BLOCK_N": 16})["targets"] | {"sm80": {}}
    tables.write(tmp_path / "new" / "tuning.json", entries)
    assert tables.read(tmp_path / "new" / "tuning.json") == entries
    assert len(list((tmp_path / "new").iterdir())) == 1
