"""A layer whose dense stages are plain PyTorch, compiled with and without the rewriting pass."""

import copy
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import opsreg
from benchmarks import batches
from benchmarks.measure import OURS, Run, Workload, relative_error

BATCH, LONGEST, WIDTH, HEADS = 128, 2048, 512, 4


class Layer(nn.Module):
    """Meta's form has SiLU on u and concatenates. NVIDIA's has SiLU on all four parts."""

    def __init__(self, metas: bool) -> None:
        super().__init__()
        self.metas, self.norm, self.output_norm = metas, nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.uvqk = nn.Linear(WIDTH, 4 * WIDTH)
        self.output = nn.Linear(3 * WIDTH if metas else WIDTH, WIDTH, bias=False)

    def forward(self, x: Tensor, offsets: Tensor) -> Tensor:
        z = self.uvqk(self.norm(x))
        u, v, q, k = (z if self.metas else F.silu(z)).chunk(4, dim=1)
        u = F.silu(u) if self.metas else u
        q, k, v = (part.view(-1, HEADS, WIDTH // HEADS) for part in (q, k, v))
        attention = opsreg.ops.hstu_attention(
            q, k, v, offsets, max_len=LONGEST, alpha=(WIDTH // HEADS) ** -0.5, divisor=LONGEST
        ).flatten(1)
        y = u * self.output_norm(attention)
        y = torch.cat([u, attention, y], dim=1) if self.metas else y
        return x + self.output(F.dropout(y, 0.1, training=torch.is_grad_enabled()))


def layer(metas: bool) -> Workload:
    offsets, _ = batches.histories(BATCH, LONGEST)
    x = batches.rows(int(offsets[-1]), WIDTH)
    model = Layer(metas).to(x)

    def compiled(options: Any = None) -> Run:
        torch.compiler.reset()
        return partial(torch.compile(model, fullgraph=True, options=options), x, offsets)

    @torch.no_grad()
    def error(run: Run) -> float:
        """Of the first sequence's output, without dropout."""
        with opsreg.pin("reference"):
            exact = copy.deepcopy(model).float()(x[:LONGEST].float(), offsets[:2])
        return relative_error([run()[:LONGEST]], [exact])

    products = 2 * len(x) * sum(p.numel() for p in model.parameters())
    attention = 2 * WIDTH * offsets.diff().double().square().sum().item()
    return Workload(
        {f"{OURS} rewritten": lambda: compiled(opsreg.rewriting()), "compiled formula": compiled},
        error, ("forward", "both"), lambda run: [x, *model.parameters()],
        {"forward": products + attention, "both": 3 * products + 3.5 * attention},
    )  # fmt: skip


WORKLOADS = {"R1": partial(layer, metas=True), "R2": partial(layer, metas=False)}
