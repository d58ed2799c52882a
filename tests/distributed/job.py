"""Trains in several ways, in one process or under torchrun, and writes what came of each."""

import os
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import nn
from torch.distributed.checkpoint.state_dict import get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.optim.swa_utils import AveragedModel

from opsreg import ArgumentError, distributed
from opsreg.compat import nvidia
from opsreg.export import DeltaWriter
from opsreg.nn import DynamicEmbedding, DynamicEmbeddingCollection, HSTUConfig, HSTURanker

CONFIG = HSTUConfig.nvidia(width=8, heads=2, qk_width=4, v_width=4, divisor=30)
STEPS, PAUSE, USERS = 8, 4, 7


class Model(nn.Module):
    """The items' table grows, fills and evicts. One bucket of contexts leaves ranks without any."""

    def __init__(self, eviction="recency"):
        super().__init__()
        items = DynamicEmbedding(
            8, 640, initial_capacity=1, optimizer="adam", init_bound=0.3, eviction=eviction
        )
        contexts = DynamicEmbedding(8, 128, optimizer="sgd", lr=1.0, eviction="frequency")
        self.ranker = HSTURanker(
            CONFIG, layers=1, items=items, actions=3, contexts=contexts, max_len=200
        )
        self.bags = DynamicEmbeddingCollection(
            2, {"a": 300, "b": 900}, pooling="mean", initial_capacity=1, eviction="step"
        )

    def forward(self, items, lengths, candidates, counts):
        logits = self.ranker(items, items % 3, lengths, candidates, counts, candidates, counts)
        pooled = self.bags(torch.cat([items, candidates]), torch.cat([lengths, counts]))
        return logits[:, 0] + pooled.sum(1).repeat_interleave(counts)


def batch(step, rank, ranks):
    """In most steps some rank has no users, and in one step none has."""
    draw, users = torch.Generator().manual_seed(step), 0 if step == 2 else USERS
    lengths, counts = (torch.randint(n, (users,), generator=draw) for n in (80, 4))
    ids = [
        (torch.rand(int(n.sum()), generator=draw) ** 2 * 3000).long() - 5 for n in (lengths, counts)
    ]
    cuts = [users * r // ranks for r in range(ranks + 1)]
    if ranks > 1 and step % 4:
        cuts[max(step % ranks, 1)] = cuts[0 if step % ranks == 0 else step % ranks + 1]
    is_own = (torch.arange(users) >= cuts[rank]) & (torch.arange(users) < cuts[rank + 1])
    items, candidates = (
        x[is_own.repeat_interleave(n)] for x, n in zip(ids, (lengths, counts), strict=True)
    )
    return items, lengths[is_own], candidates, counts[is_own]


def train(way, steps, device="cpu", load=None, save=None, dump=None):
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    torch.manual_seed(0 if load is None else 1)
    model = inner = distributed.shard(
        Model("step" if "step" in way else "recency").to(device, torch.float64)
    )
    if "fsdp" in way:
        for module in (*model.ranker.stack.layers, model):
            fully_shard(module, mesh=init_device_mesh(device, (ranks,)))
    elif way:
        model = nn.parallel.DistributedDataParallel(model)
    optimizer, losses = torch.optim.Adam(model.parameters(), lr=0.01), []
    scaler = torch.amp.GradScaler(device, enabled="step" not in way)
    if load is not None:
        assert distributed.load(load, model, optimizer) == {"step": steps[0]}
    for step in steps:
        items, lengths, candidates, counts = batch(step, rank, ranks)
        if "balanced" in way:
            move = distributed.balance(distributed.hstu_flops(CONFIG, 2 * lengths), refine=True)
            moved = move(items, lengths), move(lengths), move(candidates, counts), move(counts)
            items, lengths, candidates, counts = moved
            assert step == 2 or len(lengths) in (USERS // ranks, -(-USERS // ranks))
        logits = model(*(x.to(device) for x in (items, lengths, candidates, counts)))
        labels = (candidates % 2).to(logits)
        loss = distributed.global_mean(
            F.binary_cross_entropy_with_logits(logits, labels, reduction="none")
        )
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        if step % 2:
            norm = nn.utils.clip_grad_norm_(model.parameters(), 0.1, 2 if step < 5 else 1)
            loss = loss + (norm.full_tensor() if hasattr(norm, "full_tensor") else norm)
        scaler.step(optimizer)
        scaler.update()
        for table in (inner.ranker.items, inner.ranker.contexts, inner.bags) if step % 3 else ():
            table.step()
        inner.bags.erase("b", candidates.to(device) + 1)
        losses.append(loss.detach())
    if save is not None:
        distributed.save(save, model, optimizer, extra={"step": steps[-1] + 1})
    if dump is not None:
        inner.bags.erase("a", torch.arange(-4, 0, device=device))
        inner.bags.erase("b", torch.arange(-4, 0, device=device))
        nvidia.dump_embeddings(inner.bags, dump)
        nvidia.load_embeddings(inner.bags, dump)
    state = {
        k: x.full_tensor() if hasattr(x, "full_tensor") else x
        for k, x in get_model_state_dict(model).items()
    }
    return state | {"losses": torch.stack(losses)}


def refuses_an_unsharded_table(folder):
    table = DynamicEmbedding(2, 99)
    table(torch.tensor([dist.get_rank()])).sum().backward()
    for call in (table.step, lambda: distributed.save(folder, table)):
        with pytest.raises(ArgumentError, match=r"unsharded .* call opsreg.distributed.shard"):
            call()


def following(steps, device="cpu", folder=None, load=None):
    """Tiered tables that admit and expire, with prefetching and deltas. Gives all that was read."""
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    torch.manual_seed(0)
    tables = DynamicEmbeddingCollection(
        {"a": 2, "b": 3}, {"a": 200, "b": 900}, pooling="sum", eviction="frequency", lr=0.1,
        initial_capacity=1, gpu_budget=900 if folder else None, admit_after=2, max_age=3,
        admission_capacity=300, device=device, dtype=torch.float64,
    )  # fmt: skip
    distributed.shard(tables)
    if load is not None:
        distributed.load(load, tables)

    def request(step):
        items, lengths, candidates, counts = (x.to(device) for x in batch(step, rank, ranks))
        return torch.cat([items // 3, candidates // 300]), torch.cat([lengths, counts])

    writer, totals = DeltaWriter(tables), []
    for step in steps:
        total = tables(*request(step)).sin().sum()
        if folder:  # In one step a rank prefetches the wrong ids, and in another nobody does.
            ids, lengths = request(step + 1)
            tables.prefetch(ids + (step == 4 and rank == 1), lengths) if step != 5 else None
        (ranks * total).backward()
        tables.step()
        totals.append(total.detach())
        if folder:
            writer.write(folder / f"{ranks} {step}.delta", whole=step == 5)
    if folder:
        distributed.save(folder / f"{ranks} following", tables)
        dist.all_reduce(totals := torch.stack(totals))
    return tables, torch.stack(list(totals)).cpu()


def sends_each_id_once_and_prefetches_its_row(device):
    table = distributed.shard(DynamicEmbedding(7, 999, device=device))
    ids, swap = torch.arange(300, device=device) % 30, dist.all_to_all_single
    with mock.patch.object(dist, "all_to_all_single", side_effect=swap) as spy:
        table(ids).sum().backward()
        table.prefetch(ids + 20)
        table.step()
        assert {len(call.args[1]) for call in spy.call_args_list if call.args[1].shape[1] < 7} == {
            30
        }
        spy.reset_mock()
        table(ids + 20)
        sent = [call.args[0] for call in spy.call_args_list]
    assert [len(x) for x in sent if x.ndim > 1] == [10]  # The rows that the step has changed.


def averages_a_table_whose_ids_move_to_other_ranks(device):
    table = distributed.shard(DynamicEmbedding(2, 9999, initial_capacity=1, device=device))
    average, ids, rows = AveragedModel(table), torch.arange(20, device=device), []
    for capacity in (1, 9999):
        table.reserve(capacity)
        table.train()(ids).sum().backward()
        table.step()
        rows.append(table.eval()(ids))
        average.update_parameters(table)
    torch.testing.assert_close(average.eval()(ids), sum(rows) / 2)


if __name__ == "__main__":
    folder, device = Path(sys.argv[1]), sys.argv[2]
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    # Balancing reorders a batch, which eviction by recency would follow, but that by step not.
    ranks, pause = dist.get_world_size(), folder / "pause"
    ways = {way: (way, range(STEPS), {}) for way in ("ddp", "fsdp", "step", "step balanced")}
    ways["dumped"] = "ddp", range(PAUSE), {"dump": folder / f"dump-{ranks}"}
    for way, other in ("ddp", "fsdp"), ("fsdp", "ddp"):
        if ranks < 3:
            ways[f"{way} paused"] = way, range(PAUSE), {"save": pause / way}
        else:
            ways[f"{way} resumed"] = way, range(PAUSE, STEPS), {"load": pause / other}
    for name, (way, steps, options) in ways.items():
        results = train(way, steps, device, **options)
        if os.environ["RANK"] == "0":
            save_file({k: x.cpu().clone() for k, x in results.items()}, folder / f"{ranks} {name}")
    torch.manual_seed(dist.get_rank())
    table = distributed.shard(DynamicEmbedding(2, 999, device="meta")).to_empty(device=device)
    rows = table(torch.arange(99, device=device)).detach().cpu()
    torch.manual_seed(0)
    torch.testing.assert_close(rows, DynamicEmbedding(2, 999)(torch.arange(99)).detach())
    _, totals = following(range(STEPS), device, folder)
    if os.environ["RANK"] == "0":
        save_file({"totals": totals}, folder / f"{ranks} totals")
    sends_each_id_once_and_prefetches_its_row(device)
    averages_a_table_whose_ids_move_to_other_ranks(device)
    if ranks > 1:
        refuses_an_unsharded_table(folder / "unsharded")
    dist.barrier()
    dist.destroy_process_group()
    os._exit(0)  # A thread of gloo's that frees a tensor while Python ends would abort it.
