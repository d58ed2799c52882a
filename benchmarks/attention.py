"""HSTU attention, beside Meta's kernels if `generative_recommenders` can be imported."""

import importlib
from functools import partial
from typing import Any

import torch
from torch import Tensor

import opsreg
from benchmarks import batches, ways
from benchmarks.measure import Run, Workload, relative_error


def attention(
    batch: int,
    longest: int,
    width: int,
    *,
    skewed: bool = False,
    heads: int = 4,
    dtype: torch.dtype = torch.bfloat16,
    window: int = 0,
    biased: bool = False,
) -> Workload:
    offsets, targets = batches.histories(batch, longest, skewed=skewed)
    tokens, alpha = int(offsets[-1]), width**-0.5
    leaves = [batches.rows(tokens, heads, width, dtype=dtype) for _ in range(3)]
    tables = (
        [batches.rows(n, dtype=torch.float32) for n in (2 * longest - 1, 129)] if biased else []
    )
    times = [batches.timestamps(tokens)] if biased else []

    def attend(
        q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, targets: Tensor, *bias: Tensor
    ) -> Tensor:
        named = dict(zip(("position_bias", "time_bias", "timestamps"), bias, strict=False))
        return opsreg.ops.hstu_attention(
            q, k, v, offsets, max_len=longest, alpha=alpha, divisor=longest, num_targets=targets,
            window=window, **named,
        )  # fmt: skip

    def error(run: Run) -> float:
        """Of the output and gradients of the first and the last sequence."""
        out, errors = run(), []
        grad = torch.randn_like(out)
        got = [out, *(torch.autograd.grad(out, leaves, grad) if out.requires_grad else ())]
        for b in (0, batch - 1):
            own = slice(*offsets[b : b + 2].tolist())
            inputs = [x[own].detach().float().requires_grad_() for x in leaves]
            with opsreg.pin("reference"):
                exact = attend(
                    *inputs,
                    offsets[b : b + 2] - offsets[b],
                    targets[b : b + 1],
                    *tables,
                    *(t[own] for t in times),
                )
            expected = [exact, *torch.autograd.grad(exact, inputs, grad[own].float())]
            errors.append(relative_error([x[own] for x in got], expected[: len(got)]))
        return torch.tensor(errors).max().item()

    def metas(module: str, function: str, **options: Any) -> Run | None:
        try:
            found = importlib.import_module(f"generative_recommenders.ops.{module}")
        except ImportError:
            return None
        given = offsets.int(), targets.int()
        if "cuda" in function and not hasattr(torch.ops.hstu, "hstu_mha"):
            return None
        ends, counts = given if "cuda" in function else (offsets, targets)
        return partial(
            getattr(found, function), longest, alpha, *leaves, ends, num_targets=counts,
            max_attn_len=window, sort_by_length=True, **options,
        )  # fmt: skip

    contenders = ways.of(attend, (*leaves, offsets, targets, *tables, *times))
    del contenders["compiled reference"]  # It would not fit in memory.
    if not biased and width & (width - 1) == 0:
        triton = "triton.triton_hstu_attention", "triton_hstu_mha"
        contenders["Meta Triton"] = partial(metas, *triton, enable_tma=True)
        contenders["Meta CUTLASS"] = partial(
            metas, "cpp.cuda_hstu_attention", "cuda_hstu_mha", causal=True
        )
    lengths = offsets.diff().double()
    hidden = (lengths - window).clamp(min=0) if window else 0 * lengths
    flops = 2 * heads * width * (lengths**2 - hidden**2).sum().item()
    return Workload(
        contenders, error, ("forward", "both"), lambda run: leaves + tables,
        flops={"forward": flops, "both": 3.5 * flops},
    )  # fmt: skip


def delta(batch: int, longest: int, queries: int) -> Workload:
    """Few queries against long histories, which is bound by reading the keys and values."""
    steps = torch.arange(batch + 1, device="cuda")
    q, k, v = (batches.rows(batch * n, 4, 128).detach() for n in (queries, longest, longest))

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return opsreg.ops.hstu_delta_attention(
            q, k, v, queries * steps, longest * steps,
            max_len=longest, max_queries=queries, alpha=128**-0.5, divisor=longest,
        )  # fmt: skip

    def error(run: Run) -> float:
        with opsreg.pin("reference"):
            exact = attend(q.float(), k.float(), v.float())
        return relative_error([run()], [exact])

    moved = {"forward": 2.0 * k.nbytes}
    return Workload(ways.of(attend, (q, k, v)), error, ("forward",), bytes_moved=moved)


WORKLOADS = {
    "A1": partial(attention, 512, 1024, 128),
    "A2": partial(attention, 64, 4096, 128),
    "A3": partial(attention, 256, 2048, 64),
    "A4": partial(attention, 256, 8192, 128, skewed=True),
    "A5": partial(attention, 8, 2048, 128),
    "A2-window": partial(attention, 64, 4096, 128, window=256),
    "B1": partial(attention, 256, 2048, 64, biased=True),
    "A2-batch-37": partial(attention, 37, 4096, 128),
    "A2-batch-640": partial(attention, 640, 4096, 128),
    "A2-heads-2": partial(attention, 64, 4096, 128, heads=2),
    "A2-heads-8": partial(attention, 64, 4096, 128, heads=8),
    "A2-width-96": partial(attention, 64, 4096, 96),
    "A2-float16": partial(attention, 64, 4096, 128, dtype=torch.float16),
    "delta": partial(delta, 2, 16384, 16),
}
