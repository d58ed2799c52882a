"""A kernel that already exists becomes a route, unchanged: python examples/wrap_kernel.py

`opsreg check` and `opsreg bench` take this file too.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra import libdevice

import opsreg

# What exists. It knows nothing of opsreg, and its backward writes over the gradient that it gets.


@triton.jit
def softcap_kernel(x, out, size, cap, BACKWARD: tl.constexpr, BLOCK: tl.constexpr):
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    y = libdevice.tanh(tl.load(x + index, index < size).to(tl.float32) / cap)
    y = tl.load(out + index, index < size) * (1 - y * y) if BACKWARD else cap * y
    tl.store(out + index, y, index < size)


def launch(x: Tensor, out: Tensor, cap: float, backward: bool) -> Tensor:
    softcap_kernel[(triton.cdiv(x.numel(), 2048),)](x, out, x.numel(), cap, backward, 2048)
    return out


class Softcap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cap: float) -> Tensor:
        ctx.save_for_backward(x := x.contiguous())
        ctx.cap = cap
        return launch(x, torch.empty_like(x), cap, backward=False)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return launch(ctx.saved_tensors[0], grad.contiguous(), ctx.cap, backward=True), None


# What is added: the formula, one line for the route, and inputs for the tests and the timings.


@opsreg.op("example::softcap")
def softcap(x: Tensor, cap: float) -> Tensor:
    return (cap * torch.tanh(x.float() / cap)).to(x.dtype).contiguous()


softcap.wrap(
    "triton", Softcap, requires=[opsreg.gpu(), opsreg.dtypes(torch.float32, torch.bfloat16)]
)
softcap.samples(lambda make: [(make(37, 50, scale=20), 30.0), (make(0, 8), 1.0)])
softcap.workloads(lambda make: [(make(4096, 32000), 30.0)])

if __name__ == "__main__":
    x = torch.randn(8, 64, device="cuda" if torch.cuda.is_available() else "cpu").requires_grad_()
    print(softcap.explain(x, 30.0), softcap.explain(x, 30.0, target="sm90"), sep="\n")
    opsreg.testing.check(softcap)
    # The sum hands one gradient to both of its terms, so the kernel is given a copy to overwrite.
    step = torch.compile(lambda x: (softcap(x, 2.0) + x).square().sum(), fullgraph=True)
    plain = (2 * torch.tanh(x / 2) + x).square().sum()
    torch.testing.assert_close(torch.autograd.grad(step(x), x), torch.autograd.grad(plain, x))
    print("It conforms, and compiles with the formula's gradient.")
