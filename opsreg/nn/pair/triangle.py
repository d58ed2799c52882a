"""The two triangle updates of a pair. Neither adds its residual."""

import math
from collections.abc import Mapping
from typing import ClassVar

from torch import Tensor, nn

from opsreg.kernels.products import PASSES
from opsreg.nn.pair.keys import Aliased
from opsreg.ops import triangle_attention, triangle_multiplication
from opsreg.ops.expect import FLOATS, Shapes, at_least, one_of


class TriangleMultiplication(Aliased):
    """`ops.triangle_multiplication` of [..., N, N, width], with its parameters.

    It loads Boltz's state_dict, and with `bias=True` either of OpenFold's.
    """

    aliases: ClassVar[Mapping[tuple[str, ...], str]] = {
        ("layer_norm_in",): "norm_in",
        ("linear_a_p", "linear_b_p"): "p_in",
        ("linear_a_g", "linear_b_g"): "g_in",
        ("linear_ab_p",): "p_in",
        ("linear_ab_g",): "g_in",
        ("layer_norm_out",): "norm_out",
        ("linear_z",): "p_out",
        ("linear_g",): "g_out",
    }

    def __init__(
        self,
        width: int,
        hidden: int | None = None,
        *,
        direction: str = "outgoing",
        bias: bool = False,
        eps: float = 1e-5,
        precision: str | None = None,
    ) -> None:
        super().__init__()
        hidden = width if hidden is None else hidden
        at_least("width", width, 1)
        at_least("hidden", hidden, 1)
        one_of("direction", direction, ("outgoing", "incoming"))
        one_of("precision", precision, (None, *PASSES))
        self.direction, self.eps, self.precision = direction, eps, precision
        self.norm_in = nn.LayerNorm(width, eps)
        self.p_in, self.g_in = (nn.Linear(width, 2 * hidden, bias) for _ in range(2))
        self.norm_out = nn.LayerNorm(hidden, eps)
        self.p_out, self.g_out = nn.Linear(hidden, width, bias), nn.Linear(width, width, bias)

    def extra_repr(self) -> str:
        return f"direction={self.direction!r}"

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        parameters = {
            f"{name}_{kind}": getattr(getattr(self, name), kind)
            for name in ("norm_in", "p_in", "g_in", "norm_out", "p_out", "g_out")
            for kind in ("weight", "bias")
        }
        return triangle_multiplication(
            x, mask, **parameters, direction=self.direction, eps=self.eps, precision=self.precision
        )


class TriangleAttention(nn.Module):
    """Attention along each row of [..., N, N, width], or for the `"ending"` node each column.

    It loads Boltz's state_dict, and with `bias=True` OpenFold's.
    """

    def __init__(
        self,
        width: int,
        heads: int = 4,
        head_width: int = 32,
        *,
        node: str = "starting",
        bias: bool = False,
        eps: float = 1e-5,
    ) -> None:
        super().__init__()
        for name, size in (("width", width), ("heads", heads), ("head_width", head_width)):
            at_least(name, size, 1)
        one_of("node", node, ("starting", "ending"))
        self.width, self.heads, self.head_width, self.node = width, heads, head_width, node
        self.layer_norm, self.linear = nn.LayerNorm(width, eps), nn.Linear(width, heads, bias=False)
        inner = heads * head_width
        layers = {f"linear_{n}": nn.Linear(width, inner, bias and n == "g") for n in "qkvg"}
        self.mha = nn.ModuleDict(layers | {"linear_o": nn.Linear(inner, width, bias)})

    def extra_repr(self) -> str:
        return f"node={self.node!r}"

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        shapes, leading = Shapes(), " ".join([f"batch{axis}" for axis in range(x.ndim - 3)])
        shapes.define("width", self.width, "the module")
        shapes.expect("x", x, f"{leading} tokens tokens width", FLOATS)
        shapes.expect("mask", mask, f"{leading} tokens tokens")
        pixels = (math.prod(x.shape[:-3]), *x.shape[-3:-1])
        y, mask = x.reshape(*pixels, self.width), None if mask is None else mask.reshape(pixels)
        if self.node == "ending":
            y, mask = y.transpose(1, 2), None if mask is None else mask.mT
        y = self.layer_norm(y)
        q, k, v = (
            self.mha[f"linear_{n}"](y).unflatten(3, (self.heads, self.head_width)).transpose(2, 3)
            for n in "qkv"
        )
        attention = triangle_attention(q, k, v, self.linear(y).permute(0, 3, 1, 2), mask)
        gate = self.mha["linear_g"](y).sigmoid().unflatten(3, (self.heads, self.head_width))
        out = self.mha["linear_o"]((gate * attention.transpose(2, 3)).flatten(3))
        return (out.transpose(1, 2) if self.node == "ending" else out).reshape(x.shape)
