"""One block of AlphaFold 3's trunk."""

from collections.abc import Mapping
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from opsreg.nn.pair.attention import PairBiasAttention, projected
from opsreg.nn.pair.keys import Aliased
from opsreg.nn.pair.triangle import TriangleAttention, TriangleMultiplication
from opsreg.ops.expect import FLOATS, Shapes, rate


class Transition(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.fc1, self.fc2 = (nn.Linear(width, 4 * width, bias=False) for _ in range(2))
        self.fc3 = nn.Linear(4 * width, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        y = self.norm(x)
        return self.fc3(F.silu(self.fc1(y)) * self.fc2(y))


class PairformerBlock(Aliased):
    """Updates `pair` [B, N, N, pair_width], and under its bias `single` [B, N, width].

    It loads the state_dict of Boltz-1's or Boltz-2's `PairformerLayer`. With `bias=True` its four
    triangle modules load OpenFold's. Autocast leaves the single's path in the parameters' dtype.
    """

    aliases: ClassVar[Mapping[tuple[str, ...], str]] = {("pre_norm_s",): "attention.norm_s"}

    def __init__(
        self,
        width: int,
        pair_width: int,
        heads: int = 16,
        *,
        triangle_heads: int = 4,
        triangle_head_width: int = 32,
        dropout: float = 0.25,
        bias: bool = False,
    ) -> None:
        super().__init__()
        rate("dropout", dropout)
        self.width, self.pair_width, self.dropout = width, pair_width, dropout
        self.attention = PairBiasAttention(width, pair_width, heads)
        self.tri_mul_out, self.tri_mul_in = (
            TriangleMultiplication(pair_width, direction=direction, bias=bias)
            for direction in ("outgoing", "incoming")
        )
        self.tri_att_start, self.tri_att_end = (
            TriangleAttention(pair_width, triangle_heads, triangle_head_width, node=node, bias=bias)
            for node in ("starting", "ending")
        )
        self.transition_s, self.transition_z = Transition(width), Transition(pair_width)

    def forward(
        self,
        single: Tensor,
        pair: Tensor,
        mask: Tensor | None = None,
        pair_mask: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """`mask` is [B, N]. `pair_mask` is [B, N, N], by default where both tokens are valid."""
        shapes = Shapes()
        shapes.define("width", self.width, "the module")
        shapes.define("pair_width", self.pair_width, "the module")
        shapes.expect("single", single, "batch tokens width", FLOATS)
        shapes.expect("pair", pair, "batch tokens tokens pair_width", FLOATS)
        shapes.expect("mask", mask, "batch tokens")
        shapes.expect("pair_mask", pair_mask, "batch tokens tokens")
        if pair_mask is None and mask is not None:
            pair_mask = mask[:, :, None] * mask[:, None, :]
        for module in (self.tri_mul_out, self.tri_mul_in, self.tri_att_start):
            pair = pair + self._dropped(module(pair, pair_mask), shared_axis=2)
        pair = pair + self._dropped(self.tri_att_end(pair, pair_mask), shared_axis=1)
        update, device = self.transition_z(pair), pair.device.type
        if device == "meta" or not torch.is_autocast_enabled(device):
            return self._finish(single, pair, update, mask)
        with torch.autocast(device, enabled=False):
            return self._finish(single.to(self.attention.proj_q.weight.dtype), pair, update, mask)

    def _dropped(self, update: Tensor, shared_axis: int) -> Tensor:
        """One draw for each row or each column."""
        if not self.training or not self.dropout:
            return update
        shape = [1 if axis in (shared_axis, 3) else size for axis, size in enumerate(update.shape)]
        return update * F.dropout(update.new_ones(shape), self.dropout)

    def _finish(
        self, single: Tensor, pair: Tensor, update: Tensor, mask: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        pair, bias = projected(pair, self.attention.proj_z[0], self.attention.proj_z[1], update)
        single = single + self.attention(single, bias, mask, cached=True)
        return single + self.transition_s(single), pair
