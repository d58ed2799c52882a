"""Trains a ranker with a dynamic table of items, in one process or in many.

    python examples/train_ranker.py [RATINGS]
    torchrun --standalone --nproc-per-node 2 examples/train_ranker.py [RATINGS]

RATINGS is a MovieLens file, as for serve_ranker.py. Without one it makes up a log. The global
batches are the same at any number of processes, and so are the losses.
"""

import argparse
import os
import random
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from stars import ACTIONS, HELD_OUT, LONGEST, auc, read_stars, request
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import opsreg
from opsreg import distributed
from opsreg.logs import Log, visits
from opsreg.nn import DynamicEmbedding, HSTUConfig, HSTURanker

CONFIG = HSTUConfig.nvidia(width=32, heads=2, qk_width=16, v_width=16, divisor=64)
RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


def say(text: str) -> None:
    if RANK == 0:
        print(text, flush=True)


def made_up_ratings() -> Log:
    """Everyone likes the same half of some items, whose ids are all over int64."""
    draw = random.Random(0)
    items = [draw.getrandbits(64) - 2**63 for _ in range(300)]
    events = ((user, t) for user in range(100) for t in range(draw.randint(5, 120)))
    users, times, picks = torch.tensor([(*event, draw.choice(items)) for event in events]).T
    return Log.of(users, picks, times, numbers={"rating": 2.0 + 3 * (picks % 2)})


def in_parallel(model: HSTURanker, fsdp: bool, device: torch.device) -> nn.Module:
    if not dist.is_initialized():
        return model
    distributed.shard(model)
    if not fsdp:
        return nn.parallel.DistributedDataParallel(model)
    mesh = init_device_mesh(device.type, (RANKS,))
    for module in (*model.stack.layers, model):
        fully_shard(module, mesh=mesh)
    return model


def balanced(inputs: tuple[Tensor, ...], labels: Tensor) -> tuple[tuple[Tensor, ...], Tensor]:
    items, actions, lengths, candidates, counts = inputs
    move = distributed.balance(distributed.hstu_flops(CONFIG, 2 * lengths + counts), refine=True)
    history = move(items, lengths), move(actions, lengths), move(lengths)
    return (*history, move(candidates, counts), move(counts)), move(labels, counts)


@torch.no_grad()
def evaluate(model: nn.Module, log: Log, device: torch.device) -> float:
    """Every rank scores all the held-out ratings."""
    model.eval()
    requests = [request(log, x) for x in visits.batches(visits.for_testing(log, HELD_OUT), 256)]
    scores = [model(*(x.to(device) for x in inputs))[:, 0].cpu() for inputs, _ in requests]
    return auc(torch.cat(scores), torch.cat([labels for _, labels in requests]))


def run(options: argparse.Namespace, device: torch.device) -> None:
    log = read_stars(options) if options.ratings else made_up_ratings()
    if not visits.for_testing(log, HELD_OUT):
        raise opsreg.LogError(f"{options.ratings}: it needs a user with at least 5 ratings")
    say(f"{log}, on {RANKS} × {device.type}")

    torch.manual_seed(options.seed)
    items = DynamicEmbedding(32, options.capacity, initial_capacity=256, lr=0.05, init_bound=0.02)
    ranker = HSTURanker(
        CONFIG, layers=2, items=items, actions=ACTIONS, max_len=LONGEST, head=(32, 1)
    )
    model = in_parallel(ranker.to(device), options.fsdp, device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3, weight_decay=0.05)
    done = 0
    if options.checkpoint and (options.checkpoint / "checkpoint.json").exists():
        done = distributed.load(options.checkpoint, model, optimizer)["epochs"]
        say(f"Resuming after epoch {done}")

    for epoch in range(done, options.epochs):
        torch.manual_seed(options.seed + epoch)
        losses, every = [], visits.for_training(log, HELD_OUT)
        for first in range(0, len(every), options.batch):
            batch = every[first : first + options.batch]
            share = -(-len(batch) // RANKS)
            inputs, labels = request(log, visits.rows_of(batch[RANK * share : (RANK + 1) * share]))
            if options.balance:
                inputs, labels = balanced(inputs, labels)
            logits = model(*(x.to(device) for x in inputs))[:, 0]
            each = F.binary_cross_entropy_with_logits(logits, labels.to(logits), reduction="none")
            loss = distributed.global_mean(each)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.detach())
        say(f"epoch {epoch + 1:2}  loss {torch.stack(losses).mean():.4f}  {items.counts()}")
        if options.checkpoint:
            distributed.save(options.checkpoint, model, optimizer, extra={"epochs": epoch + 1})
    say(f"AUC {evaluate(model, log, device):.4f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("ratings", metavar="RATINGS", type=Path, nargs="?")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--batch", type=int, default=32, help="users in a step, over all processes")
    parser.add_argument("--capacity", type=int, default=2**20, help="the most items to hold")
    parser.add_argument("--checkpoint", type=Path, metavar="FOLDER", help="to resume and to save")
    parser.add_argument("--fsdp", action="store_true", help="FSDP2 in place of DDP")
    parser.add_argument("--balance", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--date-order", choices=["dmy", "mdy"], help="for dates like 01/02/1998")
    options = parser.parse_args()
    for name, least in ("epochs", 0), ("batch", 1), ("capacity", 1):
        if getattr(options, name) < least:
            parser.error(f"--{name} is {getattr(options, name)}, but must be at least {least}")

    device, local = torch.device("cpu"), int(os.environ.get("LOCAL_RANK", 0))
    if torch.cuda.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", 1)):
        torch.cuda.set_device(device := torch.device("cuda", local))
    if "RANK" in os.environ:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        run(options, device)
    except opsreg.OpsregError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()


if __name__ == "__main__":
    main()
