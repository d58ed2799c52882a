import torch
from torch.export import Dim

import opsreg


class Model(torch.nn.Module):
    def forward(self, q, lengths):
        with opsreg.pin("reference"):
            offsets = opsreg.ops.jagged_offsets(lengths)
        return opsreg.ops.hstu_attention(q, q, q, offsets, max_len=9)


def routes(**options):
    found = opsreg.coverage.report(Model(), (torch.ones(7, 2, 8), torch.tensor([3, 4])), **options)
    return {c.source: [d.route for d in c.decisions.values()] for c in found.calls}


def test_each_call_has_its_line_and_its_route_in_each_mode():
    first = Model.forward.__code__.co_firstlineno
    assert routes() == {
        f"test_routes.py:{first + 2}": ["reference"] * 3,
        f"test_routes.py:{first + 3}": ["blocks", "reference", "reference"],
    }


def test_a_gpus_routes_need_no_gpu_and_follow_the_declared_ranges():
    def attention(dim):
        return list(routes(target="sm90", dynamic_shapes=({2: dim}, None)).values())

    assert attention(Dim("width", min=2, max=256)) == [["reference"] * 3, ["triton"] * 3]
    assert attention(Dim("width", min=2))[1] == ["triton", "triton", "reference"]
