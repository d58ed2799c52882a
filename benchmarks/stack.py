"""Meta's production stack, in opsreg and, if it can be imported, in Meta's own code."""

import copy
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

import opsreg
from benchmarks import batches, ways
from benchmarks.measure import Run, Workload, relative_error
from opsreg.compat import meta

LAYERS, WIDTH, HEADS = 8, 512, 4


class Model(torch.nn.Module):
    def __init__(self, library: Any, longest: int) -> None:
        super().__init__()
        config = library.STULayerConfig(WIDTH, HEADS, WIDTH // HEADS, WIDTH // HEADS, 0.1)
        self.stack = library.STUStack([library.STULayer(config) for _ in range(LAYERS)])
        self.longest = longest

    def forward(self, x: Tensor, lengths: Tensor, offsets: Tensor, targets: Tensor) -> Tensor:
        return self.stack(x, lengths, offsets, self.longest, targets)


def stack(batch: int, longest: int, *, training: bool = False) -> Workload:
    offsets, targets = batches.histories(batch, longest)
    x, lengths = batches.rows(int(offsets[-1]), WIDTH), offsets.diff()
    args = x, lengths, offsets, targets
    models = [Model(meta, longest).to(x).train(training)]

    def metas() -> Run | None:
        try:
            from generative_recommenders.common import HammerKernel
            from generative_recommenders.modules import stu
            from generative_recommenders.ops.triton import (
                triton_hstu_preprocess_and_attention as stage,
            )
        except ImportError:
            return None
        theirs = Model(stu, longest).to(x).train(training)
        theirs.load_state_dict(models[0].state_dict())
        theirs.stack.set_hammer_kernel(HammerKernel.TRITON)
        models.append(theirs)
        # On Hopper it turns on TMA, and then misreads q, k and v as contiguous. Without TMA its
        # backward's autotuning crashes, so training keeps it and fails the check.
        without_tma = patch.object(stage, "_should_enable_tma", lambda: False)
        return partial(theirs, *args) if training else without_tma(lambda: theirs(*args))

    def error(run: Run) -> float:
        """Of the first sequence's output, without dropout."""
        with torch.no_grad():
            with opsreg.pin("reference"):
                wide = copy.deepcopy(models[0]).float().eval()
                exact = wide(x[:longest].float(), lengths[:1], offsets[:2], targets[:1])
            for model in models:
                model.eval()
            out = run()
        for model in models:
            model.train(training)
        return relative_error([out[:longest]], [exact])

    def leaves(run: Run) -> list[Tensor]:
        return [x, *(run.func if isinstance(run, partial) else models[0]).parameters()]

    products = LAYERS * 2 * 7 * WIDTH**2 * len(x)
    attention = LAYERS * 2 * WIDTH * lengths.double().square().sum().item()
    flops = {"forward": products + attention, "both": 3 * products + 3.5 * attention}
    contenders = ways.of(models[0], args) | {"Meta Triton": metas}
    return Workload(contenders, error, ("both" if training else "forward",), leaves, flops)


WORKLOADS = {
    "M1": partial(stack, 1, 512),
    "M2": partial(stack, 8, 2048),
    "M3": partial(stack, 128, 2048),
    "M4": partial(stack, 128, 2048, training=True),
}
