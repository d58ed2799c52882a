"""Your own op with a Triton kernel, from declaration to package: python examples/custom_op.py"""

import tempfile

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

import opsreg


@opsreg.op("example::swiglu", autocast="lower")
def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return (nn.functional.silu(gate) * up).contiguous()


@swiglu.fake
def _(gate: Tensor, up: Tensor) -> Tensor:
    if gate.shape != up.shape or gate.dtype != up.dtype or not gate.is_floating_point():
        came = f"gate is {gate.dtype}{list(gate.shape)} and up {up.dtype}{list(up.shape)}"
        raise opsreg.ArgumentError(f"{came}, but they must be floats of one dtype and shape")
    return gate.new_empty(gate.shape)


@triton.jit
def swiglu_kernel(gate, up, out, size, BLOCK: tl.constexpr):
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(gate + index, index < size).to(tl.float32)
    tl.store(out + index, x * tl.sigmoid(x) * tl.load(up + index, index < size), index < size)


# It has no backward, so a call that needs gradients takes the reference.
@swiglu.kernel(
    "triton", requires=[opsreg.gpu(), opsreg.dtypes(torch.float32, torch.bfloat16)], replay=True
)
def _(gate: Tensor, up: Tensor) -> Tensor:
    out, size = gate.new_empty(gate.shape), gate.numel()
    grid = (triton.cdiv(size, 1024),)
    swiglu_kernel[grid](gate.contiguous(), up.contiguous(), out, size, BLOCK=1024)
    return out


swiglu.samples(lambda make: [(make(37, 50), make(37, 50)), (make(0, 8), make(0, 8))])


class Gated(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return swiglu(*super().forward(x).chunk(2, dim=1))


class PlainGated(nn.Linear):
    """A model that knows nothing of the op. The rewriting pass finds the formula in it."""

    def forward(self, x: Tensor) -> Tensor:
        gate, up = super().forward(x).chunk(2, dim=1)
        return up * (gate * gate.sigmoid())


def build() -> tuple[nn.Module, tuple[Tensor], object]:  # opsreg report examples/custom_op.py:build
    x = torch.randn(8, 64, device="cuda" if torch.cuda.is_available() else "cpu")
    return Gated(64, 128, device=x.device), (x,), ({0: torch.export.Dim("batch")},)


if __name__ == "__main__":
    model, (x,), shapes = build()
    print(swiglu.explain(x, x), swiglu.explain(x, x, target="sm90"), sep="\n")
    opsreg.testing.check(swiglu)
    plain = PlainGated(64, 128, device=x.device)
    (rewrite,) = opsreg.coverage.report(plain, (x,), target="sm90").rewrites
    print(f"In the plain model, at {rewrite.source}: {rewrite.reason}")
    print("It conforms. Compiling and packaging, which takes a minute or two ...", flush=True)
    with torch.no_grad(), tempfile.TemporaryDirectory() as folder:
        torch.testing.assert_close(torch.compile(model, fullgraph=True)(x), model(x))
        torch.testing.assert_close(torch.compile(plain, options=opsreg.rewriting())(x), plain(x))
        path = opsreg.export.package(model, (x,), f"{folder}/gated.pt2", dynamic_shapes=shapes)
        torch.testing.assert_close(opsreg.export.load(path)(x[:1]), model(x[:1]))
    print("The compiled models and the package match eager.")
