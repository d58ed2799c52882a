"""Times a ranker's whole training step, adding one optimization at a time."""

import argparse
import gc
import itertools
import math
import sys
import time
from collections.abc import Callable

import torch
from torch import Tensor

from benchmarks import ways
from benchmarks.embedding import zipf
from opsreg.distributed import hstu_flops
from opsreg.nn import DynamicEmbedding, HSTUConfig, HSTURanker

STAGES = ("reference", "kernels", "compile", "recomputation", "fused-tables")
LAYERS, WIDTH, HEADS, ITEMS, ACTIONS = 8, 1024, 8, 2**19, 8
USERS, TOKENS, CANDIDATES, STEPS = 16, 4096, 16, 20
REFERENCE_USERS = 2
"""Its padded attention fits only so many at once, so it accumulates gradients."""


def config(recompute: bool) -> HSTUConfig:
    head = WIDTH // HEADS
    return HSTUConfig.nvidia(
        width=WIDTH, heads=HEADS, qk_width=head, v_width=head, divisor=TOKENS, dropout=0.1,
        recompute=recompute,
    )  # fmt: skip


def batch(users: int) -> tuple[tuple[Tensor, ...], Tensor]:
    events = (TOKENS - CANDIDATES) // 2
    ids = zipf(ITEMS, users * (events + CANDIDATES))
    items, candidates = (x.clone() for x in ids.split(users * events))
    lengths, counts = (ids.new_full((users,), n) for n in (events, CANDIDATES))
    return (items, items % ACTIONS, lengths, candidates, counts), candidates % 2


def trainer(stage: str) -> Callable[[], Tensor]:
    """Float32 weights under bfloat16 autocast, with fused Adam."""
    has = STAGES[: STAGES.index(stage) + 1]
    with torch.device("cuda"):
        table = DynamicEmbedding(WIDTH, ITEMS * 5 // 4) if "fused-tables" in has else None
        model = HSTURanker(
            config("recomputation" in has), layers=LAYERS, items=table or ITEMS, actions=ACTIONS,
            max_len=TOKENS, head=(512, 1),
        )  # fmt: skip
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-4, fused=True)
    users = USERS if "kernels" in has else REFERENCE_USERS
    batches = itertools.cycle([batch(users) for _ in range(STEPS)])
    forward = torch.compile(model, fullgraph=True) if "compile" in has else model

    def step() -> Tensor:
        optimizer.zero_grad()
        for inputs, labels in itertools.islice(batches, USERS // users):
            with ways.on(None if "kernels" in has else "reference"):
                with torch.autocast("cuda", torch.bfloat16):
                    loss = model.loss(forward(*inputs), labels)
                (loss * users / USERS).backward()
        optimizer.step()
        return loss.detach()

    return step


def measure(stage: str, step: Callable[[], Tensor]) -> None:
    """Model FLOPs are three times the layers' forward, so recomputation adds none."""
    steps = 2 if stage == "reference" else STEPS
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    start = time.perf_counter()
    loss = float([step() for _ in range(steps)][-1])
    seconds = (time.perf_counter() - start) / steps
    if not math.isfinite(loss):
        sys.exit(f"the loss of {stage} is {loss}")
    flops = 3 * LAYERS * USERS * float(hstu_flops(config(False), torch.tensor(TOKENS)))
    print(
        f"{stage:14} {1e3 * seconds:8.1f} {USERS * TOKENS / seconds:10,.0f} "
        f"{flops / seconds / 1e12:8.0f} {torch.cuda.max_memory_allocated() / 2**30:6.1f}",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.training", description=__doc__)
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=", ".join(STAGES))
    options = parser.parse_args()
    if unknown := [name for name in options.stages if name not in STAGES]:
        parser.error(f"{unknown[0]} is no stage; choose from {', '.join(STAGES)}")
    if not torch.cuda.is_available():
        parser.error("it needs an NVIDIA GPU")
    print(torch.cuda.get_device_name())
    print(f"{'adding':14} {'ms':>8} {'tokens/s':>10} {'TFLOP/s':>8} {'GiB':>6}")
    for stage in options.stages or STAGES:
        torch.compiler.reset()
        torch.manual_seed(0)
        step = trainer(stage)
        for _ in range(2):
            step()
        measure(stage, step)
        del step
        gc.collect()


if __name__ == "__main__":
    main()
