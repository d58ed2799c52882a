"""Your own op with a Triton kernel, from declaration to package: python examples/custom_op.py"""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

import opsreg
from opsreg.testing import Maker


@opsreg.op("example::swiglu", autocast="lower")
def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return (nn.functional.silu(gate) * up).contiguous()


@triton.jit
def swiglu_kernel(gate, up, out, size, BLOCK: tl.constexpr):
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(gate + index, index < size).to(tl.float32)
    tl.store(out + index, x * tl.sigmoid(x) * tl.load(up + index, index < size), index < size)


# It has no backward, so a call that needs gradients takes the reference.
@swiglu.kernel("triton", requires=[opsreg.gpu(), opsreg.dtypes(torch.float32, torch.bfloat16)])
def _(gate: Tensor, up: Tensor) -> Tensor:
    gate, up = (x.contiguous() for x in torch.broadcast_tensors(gate, up))
    out = gate.new_empty(gate.shape, dtype=torch.result_type(gate, up))
    grid = (triton.cdiv(out.numel(), 1024),)
    torch.library.wrap_triton(swiglu_kernel)[grid](gate, up, out, out.numel(), BLOCK=1024)
    return out


@swiglu.samples
def _(make: Maker) -> Iterator[tuple[Tensor, Tensor]]:
    yield make(37, 50), make(37, 50)
    yield make(0, 8), make(0, 8)


class FeedForward(nn.Module):
    def __init__(self, width: int = 64) -> None:
        super().__init__()
        self.gate, self.up, self.down = (nn.Linear(width, width) for _ in range(3))

    def forward(self, x: Tensor) -> Tensor:
        return self.down(swiglu(self.gate(x), self.up(x)))


def build() -> tuple[nn.Module, tuple[Tensor], object]:  # opsreg report examples/custom_op.py:build
    device = "cuda" if torch.cuda.is_available() else "cpu"
    x = torch.randn(8, 64, device=device)
    return FeedForward().to(device), (x,), ({0: torch.export.Dim("batch")},)


if __name__ == "__main__":
    model, (x,), dynamic_shapes = build()
    print(swiglu.explain(x, x), swiglu.explain(x, x, target="sm90"), sep="\n")
    opsreg.testing.check(swiglu)
    print("It conforms. Compiling and packaging, which takes a minute or two ...", flush=True)
    with torch.no_grad(), tempfile.TemporaryDirectory() as folder:
        torch.testing.assert_close(torch.compile(model, fullgraph=True)(x), model(x))
        path = opsreg.export.package(model, (x,), Path(folder, "ff.pt2"), dynamic_shapes=dynamic_shapes)
        torch.testing.assert_close(opsreg.export.load(path)(x[:1]), model(x[:1]))
    print("The compiled model and the package match eager.")
