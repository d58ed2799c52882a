"""Two processes' side of test_distributed.py. The first prints what they found, as JSON."""

import json
import os
import sys
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

import opsreg
from opsreg.lowering import dispatch
from opsreg.nn import HSTUConfig, HSTULayer

OFFSETS = torch.tensor([0, 4, 9])


def whole(x):
    return x.full_tensor() if isinstance(x, DTensor) else x


def compared(mesh, function, tensors, placements, *, compiled=False):
    """The greatest error against one process, and the shapes that each op's route was given."""
    leaves = [x.detach().requires_grad_(x.is_floating_point()) for x in tensors]
    (due := function(*leaves)).square().sum().backward()
    own = [
        (x.detach() if p is None else distribute_tensor(x.detach(), mesh, [p])).requires_grad_(
            x.requires_grad
        )
        for x, p in zip(leaves, placements, strict=True)
    ]
    shapes, prepared = {}, dispatch._Prepared.__call__

    def noting(self, arguments):
        first = [list(x.shape) for x in arguments.values() if torch.is_tensor(x)]
        shapes.setdefault(self._entry.name.removeprefix("opsreg::"), first)
        return prepared(self, arguments)

    run = torch.compile(function, backend="aot_eager", fullgraph=True) if compiled else function
    with patch.object(dispatch._Prepared, "__call__", noting):
        out = run(*own)
    whole(out).square().sum().backward()
    pairs = [
        (out, due),
        *((x.grad, y.grad) for x, y in zip(own, leaves, strict=True) if y.requires_grad),
    ]
    return max(
        float(((whole(x) - y).abs().max() / y.abs().max()).detach()) for x, y in pairs
    ), shapes


def layer(mesh, x_placement, **options):
    config = HSTUConfig.meta_production(
        width=8, heads=2, qk_width=4, v_width=6, divisor=5, dropout=0.0
    )
    module = HSTULayer(config)
    names = [name for name, _ in module.named_parameters()]
    split = {"uvqk_weight": Shard(1), "uvqk_bias": Shard(0), "output_weight": Shard(0)}

    def run(x, *weights):
        given = dict(zip(names, weights, strict=True))
        return torch.func.functional_call(module, given, (x, OFFSETS), {"max_len": 5})

    if options.get("compiled"):
        run = lambda x, *w: opsreg.nn.layer.run_layer(  # noqa: E731
            config,
            opsreg.nn.layer.Weights(**dict(zip(names, w, strict=True))),
            x,
            OFFSETS,
            training=False,
            max_len=5,
        )
    tensors = [torch.randn(9, 8), *(x + torch.randn_like(x) / 3 for x in module.parameters())]
    return compared(mesh, run, tensors, [x_placement, *map(split.get, names)], **options)


def experts(mesh, **options):
    weights, indices = torch.randn(7, 4).softmax(1).topk(2)
    tensors = torch.randn(7, 8), indices, weights, torch.randn(4, 12, 8), torch.randn(4, 8, 6)
    run = lambda *x: opsreg.ops.moe_experts(*x)  # noqa: E731
    return compared(mesh, run, tensors, [None, None, None, Shard(0), Shard(0)], **options)


def attend(q, **more):
    return opsreg.ops.hstu_attention(q, q, q, OFFSETS, max_len=5, **more)


def written(mesh, dim):
    cache = distribute_tensor(torch.zeros(2, 4, 2, 8), mesh, [Shard(dim)])
    opsreg.ops.paged_write(cache, cache.clone(), rows := torch.randn(1, 2, 8), rows, OFFSETS[1:2])
    return torch.equal(cache.full_tensor()[1, 0], rows[0])


def refusal(call):
    try:
        call()
    except opsreg.ArgumentError as error:
        return str(error)


def main(rank, store):
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    mesh = dist.device_mesh.init_device_mesh("cpu", (2,))
    torch.manual_seed(0)
    q = torch.randn(9, 3, 8)
    found = {
        "replicated": compared(mesh, attend, [q], [Replicate()]),
        "odd heads": compared(mesh, attend, [q], [Shard(1)]),
        "sharded by rows": compared(mesh, attend, [q], [Shard(0)]),
        "layer": layer(mesh, Replicate()),
        "layer by tokens": layer(mesh, Shard(0)),
        "compiled layer": layer(mesh, Replicate(), compiled=True),
        "experts": experts(mesh),
        "compiled experts": experts(mesh, compiled=True),
        "written": written(mesh, 2),
        "written apart": refusal(lambda: written(mesh, 0)),
        "dropped": refusal(lambda: attend(distribute_tensor(q, mesh, [Replicate()]), dropout=0.5)),
    }
    if rank == 0:
        print(json.dumps(found), flush=True)
    dist.barrier()
    dist.destroy_process_group()
    os._exit(0)  # A thread of gloo's that frees a tensor while Python ends would abort it.


if __name__ == "__main__":
    torch.multiprocessing.spawn(main, (sys.argv[1],), nprocs=2)
