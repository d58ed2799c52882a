"""The host's time for an eager call on tiny tensors, beside other ways to make the same launches.

python -m benchmarks.host_cost
"""

import time
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

import opsreg
from opsreg import _torch
from opsreg.kernels.hstu.attention import launchers
from opsreg.kernels.jagged import copy

ATTENTION_DEFAULTS = opsreg.ops.hstu_attention._entry.defaults


@triton.jit
def double_kernel(x, out, size, BLOCK: tl.constexpr):
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + index, 2 * tl.load(x + index, index < size), index < size)


def bare_double(x: Tensor) -> Tensor:
    out = torch.empty_like(x)
    torch.library.wrap_triton(double_kernel)[(1,)](x, out, x.numel(), BLOCK=1024)
    return out


@opsreg.op("benchmarks::double")
def double(x: Tensor) -> Tensor:
    """The least that an op can be, so that the registry's share is the greatest."""
    return 2 * x


double.kernel("triton", requires=[opsreg.gpu()], backward=bare_double)(bare_double)


def bare_attention(q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, max_len: int) -> Tensor:
    given = {"q": q, "k": k, "v": v, "offsets": offsets, "max_len": max_len}
    return launchers.forward(**ATTENTION_DEFAULTS | given)


def as_triton_op(name: str, launcher: Callable[..., Tensor]) -> Any:
    """It keeps its tensors for a backward, which is not timed."""
    op = torch.library.triton_op(f"host_cost::{name}", launcher, mutates_args=())

    def keep(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(*(x for x in inputs if isinstance(x, Tensor)))

    op.register_autograd(lambda ctx, grad: (), setup_context=keep)
    return op


def microseconds(work: Callable[[], Any], calls: int = 300) -> float:
    """The median of nine rounds."""
    rounds = []
    for _ in range(9):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            work()
        rounds.append((time.perf_counter() - start) / calls * 1e6)
    return sorted(rounds)[4]


def compare(
    op: Any, launcher: Callable[..., Tensor], floats: list[Tensor], *rest: Any, **named: int
) -> None:
    name = op.name.partition("::")[2]
    theirs = as_triton_op(name, launcher)
    before = _torch.trace_launches(False)
    bare = microseconds(lambda: launcher(*floats, *rest, **named))
    _torch.trace_launches(before)
    for gradients in (False, True):
        args = [*(x.requires_grad_(gradients) for x in floats), *rest]
        assert op.explain(*args, **named).route == "triton"
        times = [microseconds(lambda f=f, args=args: f(*args, **named)) for f in (op, theirs)]
        print(f"{name:16} {gradients!s:10} {bare:8.1f} {times[0]:8.1f} {times[1]:10.1f}")


if __name__ == "__main__":
    print(f"{torch.cuda.get_device_name()}, microseconds a call")
    print(f"{'':16} {'gradients':10} {'bare':>8} {'opsreg':>8} {'triton_op':>10}")
    offsets = torch.tensor([0, 3, 8], device="cuda")
    rows = [torch.randn(8, 2, 32, device="cuda", dtype=torch.bfloat16) for _ in range(6)]
    compare(double, bare_double, rows[5:])
    compare(opsreg.ops.jagged_concat, copy.concat, rows[:2], offsets, offsets)
    compare(opsreg.ops.hstu_attention, bare_attention, rows[2:5], offsets, max_len=8)
