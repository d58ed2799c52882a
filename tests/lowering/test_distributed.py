"""Ops on `DTensor`s in two processes, against one process."""

import json

import pytest
import torch
import torch.distributed as dist
from torch import Tensor

import opsreg

pytestmark = pytest.mark.xdist_group("dtensors")


@pytest.fixture(scope="module")
def found(python, root, tmp_path_factory):
    if not dist.is_gloo_available():
        pytest.skip("needs gloo")
    command = [root / "tests/lowering/ranks.py", tmp_path_factory.mktemp("ranks") / "store"]
    return json.loads(python(command, GLOO_SOCKET_IFNAME="lo").stdout.splitlines()[-1])


@pytest.mark.parametrize(
    ("case", "shapes"),
    [
        ("replicated", {"hstu_attention": (0, [9, 3, 8])}),
        ("odd heads", {"hstu_attention": (0, [9, 2, 8])}),
        ("sharded by rows", {"hstu_attention": (0, [9, 2, 8])}),
        (
            "layer",
            {
                "hstu_uvqk": (1, [8, 20]),
                "hstu_attention": (0, [9, 1, 4]),
                "hstu_output": (0, [5, 12]),
            },
        ),
        ("layer by tokens", {"hstu_uvqk": (0, [5, 8]), "hstu_attention": (0, [9, 1, 4])}),
        ("compiled layer", {}),
        ("experts", {"moe_experts": (3, [2, 12, 8])}),
        ("compiled experts", {}),
    ],
)
def test_a_rank_does_its_part_and_all_give_the_whole(found, case, shapes):
    error, seen = found[case]
    assert error < 1e-5
    assert {op: (n, seen[op][n]) for op, (n, _) in shapes.items()} == shapes


def test_only_a_declared_axis_is_written_in_place(found):
    assert found["written"] is True
    assert "key_cache is written in place, so must be replicated or" in found["written apart"]


def test_ranks_may_not_drop_other_elements_of_one_result(found):
    assert "dropout must be 0 unless" in found["dropped"]


def test_the_suite_finds_an_axis_that_cannot_be_divided(name):
    @opsreg.op(name)
    def normalised(x: Tensor) -> Tensor:
        return torch.softmax(x, 1)

    normalised.samples(lambda make: [make(4, 6)])
    normalised.shard("rows", {"x": 0}, outputs=0)
    (case,) = (case for case in opsreg.testing.cases(normalised) if case.labels[2] == "shards")
    case.run()
    normalised.shard("columns", {"x": 1}, outputs=1)
    with pytest.raises(AssertionError, match="divided by columns among 2 ranks, output 0 differs"):
        case.run()
