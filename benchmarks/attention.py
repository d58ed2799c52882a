"""HSTU attention, beside Meta's Triton kernel if `generative_recommenders` can be imported.

python -m benchmarks.attention [WORKLOAD ...]
"""

import math
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

import opsreg

HEADS, TARGETS = 4, 20


class Workload(NamedTuple):
    batch: int
    max_len: int
    width: int
    skewed: bool = False


WORKLOADS = {
    "A1": Workload(512, 1024, 128),
    "A2": Workload(64, 4096, 128),
    "A3": Workload(256, 2048, 64),
    "A4": Workload(256, 8192, 128, skewed=True),
    "A5": Workload(8, 2048, 128),
}


class Batch(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    offsets: Tensor
    num_targets: Tensor
    max_len: int


def make_batch(w: Workload) -> Batch:
    generator = torch.Generator().manual_seed(0)
    if w.skewed:
        logs = torch.randn(w.batch, generator=generator) + math.log(w.max_len / 16)
        lengths = logs.exp().clamp(1, w.max_len).long()
    else:
        lengths = torch.randint(1, w.max_len + 1, (w.batch,), generator=generator)
    lengths[0] = w.max_len
    shape = (int(lengths.sum()), HEADS, w.width)
    q, k, v = (torch.randn(shape, device="cuda").bfloat16().requires_grad_() for _ in range(3))
    lengths = lengths.cuda()
    offsets = opsreg.ops.jagged_offsets(lengths)
    return Batch(q, k, v, offsets, lengths.clamp(max=TARGETS), w.max_len)


def ours(b: Batch) -> Tensor:
    with opsreg.pin("triton"):
        return opsreg.ops.hstu_attention(
            b.q, b.k, b.v, b.offsets,
            max_len=b.max_len, alpha=b.q.shape[2] ** -0.5, divisor=b.max_len,
            num_targets=b.num_targets,
        )  # fmt: skip


def contenders() -> dict[str, Callable[[Batch], Tensor]]:
    try:
        from generative_recommenders.ops.triton.triton_hstu_attention import triton_hstu_mha
    except ImportError:
        return {"opsreg": ours}

    def metas(b: Batch) -> Tensor:
        return triton_hstu_mha(
            b.max_len, b.q.shape[2] ** -0.5, b.q, b.k, b.v, b.offsets, b.num_targets,
            sort_by_length=True, enable_tma=True,
        )  # fmt: skip

    return {"opsreg": ours, "Meta Triton": metas}


def gpu_ms(work: Callable[[], Any], repeats: int = 20) -> float:
    """The mean of the summed kernel times."""
    for _ in range(3):
        work()
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(repeats):
            work()
        torch.cuda.synchronize()
    return sum(event.device_time_total for event in profile.key_averages()) / repeats / 1000


def with_gradients(attend: Callable[[Batch], Tensor], b: Batch, grad: Tensor) -> list[Tensor]:
    out = attend(b)
    return [out, *torch.autograd.grad(out, (b.q, b.k, b.v), grad)]


def error_on_longest(attend: Callable[[Batch], Tensor], b: Batch, grad: Tensor) -> float:
    """The worst relative error of the output and gradients, against the float32 reference."""
    n = b.max_len
    q, k, v = (x[:n].detach().float().requires_grad_() for x in (b.q, b.k, b.v))
    with opsreg.pin("reference"):
        out = opsreg.ops.hstu_attention(
            q, k, v, b.offsets[:2],
            max_len=n, alpha=q.shape[2] ** -0.5, divisor=n, num_targets=b.num_targets[:1],
        )  # fmt: skip
    exact = [out, *torch.autograd.grad(out, (q, k, v), grad[:n].float())]
    pairs = zip(with_gradients(attend, b, grad), exact, strict=True)
    return max(((got[:n] - x).norm() / x.norm()).item() for got, x in pairs)


def measure(name: str, who: str, attend: Callable[[Batch], Tensor]) -> None:
    b = make_batch(WORKLOADS[name])
    grad = torch.randn_like(b.v)
    error = error_on_longest(attend, b, grad)
    if attend is ours and not error < 0.01:
        sys.exit(f"{who} is off by {error:.3g} on {name}")
    with torch.no_grad():
        forward = gpu_ms(lambda: attend(b))
    both = gpu_ms(lambda: with_gradients(attend, b, grad))
    print(f"{name} {len(b.q):8} {who:12} {forward:8.3f} {both:8.3f} {error:8.4f}", flush=True)


if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(WORKLOADS):
        sys.exit(f"{', '.join(unknown)} is no workload; choose from {', '.join(WORKLOADS)}")
    print(f"{torch.cuda.get_device_name()}, GPU time in ms")
    print(f"{'tokens':>11} {'':12} {'forward':>8} {'both':>8} {'error':>8}")
    for workload in sys.argv[1:] or WORKLOADS:
        for contender in contenders().items():
            measure(workload, *contender)
