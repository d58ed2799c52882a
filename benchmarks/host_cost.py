"""The host's time for an eager call on tiny tensors, with a new token count on every call.

python -m benchmarks.host_cost
"""

import itertools
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

import opsreg

CALLS, ROUNDS = 200, 15


@triton.jit
def double_kernel(x, out, size, BLOCK: tl.constexpr):
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + index, 2 * tl.load(x + index, index < size), index < size)


def launch_double(x: Tensor) -> Tensor:
    out, size = torch.empty_like(x), x.numel()
    double_kernel[((size + 1023) // 1024,)](x, out, size, BLOCK=1024)
    return out


def declared(name: str, *, replay: bool) -> Any:
    @opsreg.op(f"benchmarks::{name}")
    def double(x: Tensor) -> Tensor:
        return 2 * x

    requires = [opsreg.gpu()]
    double.kernel("triton", requires=requires, backward=launch_double, replay=replay)(launch_double)
    return double


def microseconds(works: dict[str, Callable[..., Any]], gradients: bool) -> dict[str, float]:
    """Medians of rounds, in which the works take turns. No work sees a token count twice."""
    counts, rounds = itertools.count(8), {name: list[float]() for name in works}
    rows = torch.randn(8 + CALLS * ROUNDS, 1, 16, device="cuda", dtype=torch.bfloat16)
    offsets = torch.tensor([0, 3, 8], device="cuda")
    for _ in range(ROUNDS):
        batches = [rows[: next(counts)].requires_grad_(gradients) for _ in range(CALLS)]
        for name, work in works.items():
            torch.cuda.synchronize()
            start = time.perf_counter()
            for x in batches:
                work(x, offsets)
            rounds[name].append((time.perf_counter() - start) / CALLS * 1e6)
    return {name: statistics.median(times) for name, times in rounds.items()}


def main() -> None:
    ops, plain = opsreg.ops, declared("plain", replay=False)
    replayed = declared("replayed", replay=True)
    works = {
        "x * 2": lambda x, _: x * 2,
        "kernel[grid] alone": lambda x, _: launch_double(x),
        "a one-kernel op": lambda x, _: replayed(x),
        "that, without replay": lambda x, _: plain(x),
        "jagged_concat": lambda x, offsets: ops.jagged_concat(x, x, offsets, offsets),
        "hstu_attention": lambda x, offsets: ops.hstu_attention(x, x, x, offsets, max_len=8),
    }
    print(f"{torch.cuda.get_device_name()}: microseconds a call, and over those of x * 2")
    print(f"{'':22} {'no gradients':>14} {'gradients':>14}")
    columns = [microseconds(works, gradients) for gradients in (False, True)]
    for name in works:
        print(f"{name:22}", *(f"{us[name]:7.1f} {us[name] / us['x * 2']:5.1f}×" for us in columns))


if __name__ == "__main__":
    main()
