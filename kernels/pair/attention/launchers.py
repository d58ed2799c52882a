"""q is [batch, rows, heads, queries, width], and the bias [batch, heads, queries, keys]."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opsreg.kernels.launch import ceil_div, hint, is_multiple, packed, unit_stride, varying
from opsreg.kernels.pair.attention import prepare, tiles
from opsreg.kernels.pair.attention.backward import grad_bias_kernel, grad_kv_kernel, grad_q_kernel
from opsreg.kernels.pair.attention.forward import forward_kernel
from opsreg.kernels.pair.attention.views import View
from opsreg.kernels.products import passes
from opsreg.kernels.tables import Config
from opsreg.launching import launch

WIDEST = 128
BLANK_SCORE = -1e9
"""Of every key of a row that is masked whole."""
_ENOUGH_PROGRAMS, _MOST_SPLITS = 2048, 16
_NARROW = 8
"""Under this width float32 rounds a score so seldom that TF32x3 breaks the accuracy rule."""


class Saved(NamedTuple):
    result: Tensor
    packed_bias: Tensor
    key_bias: Tensor | None
    extents: Tensor | None
    log_sums: Tensor | None


@dataclass(frozen=True)
class Attention:
    q: Tensor
    k: Tensor
    v: Tensor
    scale: float | None
    heads_last: bool = False
    """Whether results are [batch, rows, tokens, heads, width]."""

    def forward(
        self, bias: Tensor, *, keep: bool, aux: bool = False, **masks: Tensor | None
    ) -> tuple[Saved, Any, Any]:
        """What the backward needs if `keep`, and if `aux` each query's log-sum-exp and maximum."""
        batch, rows, _, queries, _ = self.q.shape
        key_bias, extents = prepare.key_masks(batch * rows, self.k.shape[3], **masks)
        packed_bias, lifts = prepare.pack_bias(bias, with_lifts=aux)
        out = self._like(self.q)
        log_sums = self._statistics(ceil_div(queries, 16) * 16) if keep else None
        lse, greatest = (self._statistics(queries) if aux else None for _ in range(2))
        c = tiles.of(tiles.FORWARD, self.q)
        self._launch(
            forward_kernel, (self._groups(c) * ceil_div(queries, c["BLOCK_M"]),), (),
            (packed_bias, key_bias, extents, out, log_sums, lifts, lse, greatest),
            BLANK=BLANK_SCORE, HEADS_LAST=self.heads_last, **c,
        )
        return Saved(out, packed_bias, key_bias, extents, log_sums), lse, greatest

    def backward(
        self, grad: Tensor, grad_lse: Tensor | None, saved: Saved, bias_dtype: torch.dtype | None
    ) -> dict[str, Any]:
        """`grad` has the axes of q. Without `bias_dtype` the bias gets no gradient."""
        (batch, rows, heads, queries, _), keys = self.q.shape, self.k.shape[3]
        grads = {"q": self._like(self.q), "k": self._like(self.k), "v": self._like(self.k)}
        means, grad = self._statistics(ceil_div(queries, 16) * 16), unit_stride(grad)
        known = saved.packed_bias, saved.key_bias, saved.extents, saved.log_sums, means
        c, out = tiles.of(tiles.GRAD_Q, self.q), saved.result if grad.element_size() == 2 else None
        self._launch(
            grad_q_kernel, (self._groups(c) * ceil_div(queries, c["BLOCK_M"]),), (grad,),
            (*known, out, packed(grad_lse), grads["q"]), HEADS_LAST=self.heads_last, **c,
        )
        c = tiles.of(tiles.GRAD_KV, self.q)
        self._launch(
            grad_kv_kernel, (self._groups(c) * ceil_div(keys, c["BLOCK_N"]),), (grad,),
            (*known, grads["k"], grads["v"]), HEADS_LAST=self.heads_last, **c,
        )
        if bias_dtype is None:
            return grads
        c = tiles.of(tiles.GRAD_BIAS, self.q)
        programs = batch * heads * ceil_div(queries, c["BLOCK_M"]) * ceil_div(keys, c["BLOCK_N"])
        wanted = _ENOUGH_PROGRAMS // max(hint(programs), 1)
        splits = max(min(wanted, hint(rows) // 4, _MOST_SPLITS), 1)
        dtype = bias_dtype if splits == 1 else torch.float32
        partial = self.q.new_empty(splits, batch, heads, queries, keys, dtype=dtype)
        self._launch(grad_bias_kernel, (programs, splits), (grad,), (*known, partial), **c)
        return grads | {"bias": partial[0] if splits == 1 else partial.sum(0)}

    def _like(self, x: Tensor) -> Tensor:
        return x.new_empty(x.transpose(2, 3).shape if self.heads_last else x.shape)

    def _statistics(self, length: Any) -> Tensor:
        return self.q.new_empty(*self.q.shape[:3], length, dtype=torch.float32)

    def _groups(self, c: Config) -> Any:
        return self.q.shape[0] * self.q.shape[2] * ceil_div(self.q.shape[1], c["GROUP"])

    def _launch(
        self, kernel: Any, grid: Any, more_views: tuple[Tensor, ...], buffers: Any, **constants: Any
    ) -> None:
        views = [*map(unit_stride, (self.q, self.k, self.v)), *more_views]
        _, rows, heads, queries, width = self.q.shape
        scale = int(width) ** -0.5 if self.scale is None else varying(self.scale)
        aligned = all(is_multiple(stride, 8) for x in views for stride in x.stride()[:4])
        launch(
            kernel, grid, *(View(x, *x.stride()[:4]) for x in views), *buffers,
            rows, queries, self.k.shape[3], scale,
            HEADS=int(heads), WIDTH=int(width), UNIT=8 if aligned else 1,
            PASSES=passes(self.q) if int(width) >= _NARROW else 0, **constants,
        )
