"""The forward is three passes. Only the product is kept, and the backward makes the rest again."""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from opsreg.kernels.launch import packed
from opsreg.kernels.pair.multiplication import stages
from opsreg.kernels.pair.multiplication.pixels import norm_backward, padded
from opsreg.kernels.products import BF16X6, PASSES, passes, product, product_in_float32
from opsreg.launching import launch

WIDEST = 512
_LAYERS = ("norm_in", "p_in", "g_in", "norm_out", "p_out", "g_out")
_SPLITS = 64


class Layer(NamedTuple):
    weight: Any
    bias: Any

    def half(self, side: int) -> "Layer":
        return Layer(*(x if x is None else x.chunk(2)[side] for x in self))


@dataclass(frozen=True)
class Problem:
    x: Tensor
    mask: Tensor | None
    batch: Any
    n: Any
    eps: float
    passes: int
    outgoing: bool
    norm_in: Layer
    p_in: Layer
    g_in: Layer
    norm_out: Layer
    p_out: Layer
    g_out: Layer

    @classmethod
    def of(cls, x: Tensor, mask: Any, direction: str, eps: float, **rest: Any) -> "Problem":
        layers = (Layer(packed(rest[f"{n}_weight"]), packed(rest[f"{n}_bias"])) for n in _LAYERS)
        least = passes(rest["p_in_weight"], rest["precision"])
        # Through this many products in a row, TF32x3 breaks the accuracy rule.
        used = BF16X6 if least == PASSES["tf32x3"] else least
        return cls(
            x.contiguous(), packed(mask), math.prod(x.shape[:-3]), x.shape[-2], float(eps),
            used, direction == "outgoing", *layers,
        )

    @property
    def pixels(self) -> Any:
        return self.batch * padded(self.n) * padded(self.n)

    def rows(self) -> Tensor:
        return self.g_out.weight.new_empty(self.pixels, self.x.shape[-1])

    def planes(self, channels: int) -> Tensor:
        return self.g_out.weight.new_empty(channels, self.pixels)

    def multiply(self, a: Tensor, b: Tensor, transposed: tuple[bool, bool]) -> Tensor:
        """Planes of each channel's a @ b. Of float16 they are float32, as it may not hold them."""
        shape = a.shape[0] * self.batch, padded(self.n), padded(self.n)
        left, right = a.view(shape), b.view(shape)
        left, right = left.mT if transposed[0] else left, right.mT if transposed[1] else right
        if a.dtype == torch.float16:
            return product_in_float32(left, right).view(a.shape)
        return product(left, right, self.passes).view(a.shape)

    def sides(self) -> list[Self]:
        """The same problem with only a's projections, and with only b's."""
        return [replace(self, p_in=self.p_in.half(n), g_in=self.g_in.half(n)) for n in (0, 1)]

    def planes_and_rows(self) -> tuple[Tensor, Any]:
        """The planes of a and b, and what `result` needs of x."""
        y = self.rows() if stages.is_wide(self.p_in.weight) else None
        return self.input_stage(y, normalize=True), y

    def result(self, y: Any, t: Tensor, *, keeps_t: bool) -> Tensor:
        keeps_t = keeps_t or t.dtype != self.p_out.weight.dtype
        u = self.planes(t.shape[0]) if keeps_t and stages.is_wide(self.p_out.weight) else None
        out = self.p_out.weight.new_empty(self.x.shape)
        self._output_stage(y, t, u, out, normalize=y is None)
        return out

    def output_gradients(self, t: Tensor, grad: Tensor) -> tuple[Any, ...]:
        """y, u, the gradients of the output's two projections, and b if that comes cheap."""
        y, u, grad_p, grad_g = self.rows(), self.planes(t.shape[0]), self.rows(), self.rows()
        self._output_stage(y, t, u, grad_p, normalize=True, grad=grad, grad_g=grad_g)
        return y, u, grad_p, grad_g, None

    def product_gradients(self, t: Tensor, grad_u: Tensor) -> tuple[Tensor, ...]:
        """Those of t, and of its norm's weight and bias."""
        return norm_backward(t, self.norm_out.weight, [grad_u], self.batch, self.n, self.eps)

    def side_gradients(
        self, y: Tensor, grad: Tensor, grad_mask: Any, *, remakes: bool
    ) -> tuple[Tensor, Tensor | None]:
        """Those of a side's two projections. If it `remakes`, the side may replace `grad`."""
        return self.input_stage(y, grad=grad, grad_mask=grad_mask), None

    def input_stage(
        self, y: Tensor | None, *, normalize: bool = False, grad: Any = None, grad_mask: Any = None
    ) -> Tensor:
        channels, width = map(int, self.p_in.weight.shape)
        out = self.planes(channels if grad is None else 2 * channels)
        c = stages.tiles(stages.INPUT, grad is not None, DEPTH=self.p_in.weight)
        launch(
            stages.input_stage_kernel, (self.pixels // c["BLOCK_P"],),
            *((self.x, *self.norm_in) if normalize else [None] * 3), y, *self.p_in, *self.g_in,
            self.mask, out, grad, grad_mask, self.batch, self.n, self.eps,
            WIDTH=width, CHANNELS=channels, PASSES=self.passes,
            HIDES=self.mask is None or self.mask.dtype == torch.bool, **c,
        )
        return out

    def _output_stage(
        self, y: Any, t: Tensor, u: Any, out: Tensor, *,
        normalize: bool, grad: Any = None, grad_g: Any = None,
    ) -> None:
        width, channels = map(int, self.p_out.weight.shape)
        weights = {"Y_DEPTH": self.g_out.weight, "U_DEPTH": self.p_out.weight}
        c = stages.tiles(stages.OUTPUT, grad is not None, **weights)
        launch(
            stages.output_stage_kernel, (self.pixels // c["BLOCK_P"],),
            *((self.x, *self.norm_in) if normalize else [None] * 3), y, t, *self.norm_out, u,
            *self.p_out, *self.g_out, out, grad, grad_g, self.batch, self.n, self.eps,
            WIDTH=width, CHANNELS=channels, PASSES=self.passes, **c,
        )

    def layer_gradients(self, layer: Layer, grad_planes: Tensor, input_rows: Tensor) -> Layer:
        weight = product(grad_planes, input_rows, self.passes, splits=_SPLITS)
        return Layer(weight, None if layer.bias is None else grad_planes.sum(1))


def forward(p: Problem, needs_grad: Any) -> tuple[Tensor, Tensor]:
    planes, rows = p.planes_and_rows()
    a, b = planes.chunk(2)
    t = p.multiply(a, b, (not p.outgoing, p.outgoing))
    del planes, a, b
    return p.result(rows, t, keeps_t=bool(needs_grad)), t


def _largest(x: Tensor) -> Tensor:
    if isinstance(x.numel(), int) and not x.numel():
        return x.new_ones(())
    return torch.linalg.vector_norm(x, torch.inf).clamp(min=2.0**-100)


def backward(p: Problem, grad: Tensor, t: Tensor, needs_grad: Any) -> dict[str, Any]:
    """Each buffer is let go once it is read for the last time, which sets the peak of memory."""
    (y, u, grad_p, grad_g, remade), layers = p.output_gradients(t, grad.contiguous()), {}
    layers["p_out"] = p.layer_gradients(p.p_out, grad_p.T, u.T)
    layers["g_out"] = p.layer_gradients(p.g_out, grad_g.T, y)
    del u
    grad_u = product(p.p_out.weight.T, grad_p.T, p.passes)
    grads_y = [product(grad_g, p.g_out.weight, p.passes)]
    del grad_p, grad_g
    grad_t, *sums = p.product_gradients(t, grad_u)
    layers["norm_out"] = Layer(*sums)
    del grad_u
    unit = None
    if grad_t.dtype != y.dtype:  # Where t is large its gradient is too small for float16.
        unit = _largest(grad_t).log2().floor().exp2() / 2**12
        grad_t = (grad_t / unit).to(y.dtype)

    sides = p.sides()
    grad_masks: list[Any] = []
    halves = []
    for is_b, side in enumerate(sides):
        other, remade = sides[1 - is_b].input_stage(y) if remade is None else remade, None
        if p.outgoing:
            grad_side = p.multiply(grad_t, other, (bool(is_b), False))
        else:
            grad_side = p.multiply(other, grad_t, (False, not is_b))
        del other
        grad_side = grad_side if unit is None else grad_side * unit
        if is_b:
            del grad_t
        wanted = "mask" in needs_grad
        grad_masks += [p.x.new_empty(p.x.shape[:-1], dtype=torch.float32) if wanted else None]
        grad_pg, remade = side.side_gradients(y, grad_side, grad_masks[-1], remakes=not is_b)
        del grad_side
        biased = side.g_in if side.p_in.bias is None else side.p_in
        halves.append(p.layer_gradients(biased, grad_pg, y))
        weights = torch.cat([side.p_in.weight, side.g_in.weight])
        grads_y.append(product(grad_pg.T, weights, p.passes))
        del grad_pg
    del y
    for index, name in enumerate(("p_in", "g_in")):
        parts = zip(*(half.half(index) for half in halves), strict=True)
        layers[name] = Layer(*(None if a is None else torch.cat([a, b]) for a, b in parts))

    grad_x, *sums = norm_backward(p.x, p.norm_in.weight, grads_y, p.batch, p.n, p.eps)
    layers["norm_in"] = Layer(*sums)
    grads = {f"{n}_{kind}": x for n, layer in layers.items() for kind, x in layer._asdict().items()}
    return grads | {"x": grad_x, "mask": torch.add(*grad_masks) if "mask" in needs_grad else None}
