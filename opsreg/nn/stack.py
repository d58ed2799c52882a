"""A stack of HSTU layers, with prefill and cached scoring."""

from collections.abc import Iterator
from typing import Any, NamedTuple, cast

from torch import Tensor, nn

from opsreg.errors import ArgumentError
from opsreg.nn.config import HSTUConfig
from opsreg.nn.layer import HSTULayer, Past
from opsreg.ops import jagged_concat, jagged_offsets
from opsreg.ops.expect import INTEGERS, Shapes, at_least
from opsreg.ops.jagged.rows import locate, take


class KVCache(NamedTuple):
    """Each layer's keys and values for a batch of histories, as `HSTUStack.prefill` leaves them."""

    keys: tuple[Tensor, ...]
    values: tuple[Tensor, ...]
    offsets: Tensor
    context_lengths: Tensor | None
    timestamps: Tensor | None


def leading_rows(values: Tensor, offsets: Tensor, kept_offsets: Tensor) -> Tensor:
    """Each sequence's first rows, then zeros. The size stays, so the device is not read."""
    sequence, position, kept = locate(kept_offsets, values.shape[0])
    return take(values, offsets[sequence] + position, kept)


class HSTUStack(nn.Module):
    """Layers in a row, with no final norm."""

    def __init__(self, config: HSTUConfig, *, layers: int) -> None:
        super().__init__()
        at_least("layers", layers, 1)
        self.layers = nn.ModuleList(HSTULayer(config) for _ in range(layers))

    def forward(self, x: Tensor, offsets: Tensor, *, max_len: int, **sequences: Any) -> Tensor:
        """Takes what `HSTULayer.forward` takes."""
        for layer in self.layers:
            x = layer(x, offsets, max_len=max_len, **sequences)
        return x

    def prefill(
        self,
        x: Tensor,
        offsets: Tensor,
        *,
        max_len: int,
        num_targets: Tensor | None = None,
        context_lengths: Tensor | None = None,
        timestamps: Tensor | None = None,
        query_timestamps: Tensor | None = None,
    ) -> tuple[Tensor, KVCache]:
        """`forward`, and a cache of every row but the targets."""
        keys, values = [], []
        for layer in self._each():
            x, k, v = layer._run(
                x, offsets, max_len=max_len, num_targets=num_targets,
                context_lengths=context_lengths, timestamps=timestamps,
                query_timestamps=query_timestamps,
            )  # fmt: skip
            keys.append(k)
            values.append(v)
        kept = offsets if num_targets is None else jagged_offsets(offsets.diff() - num_targets)

        def history(rows: Tensor) -> Tensor:
            return leading_rows(rows, offsets, kept)

        times = None if timestamps is None else history(timestamps)
        cached = tuple(history(k) for k in keys), tuple(history(v) for v in values)
        return x, KVCache(*cached, kept, context_lengths, times)

    def score(
        self,
        x: Tensor,
        offsets: Tensor,
        cache: KVCache,
        *,
        max_len: int,
        timestamps: Tensor | None = None,
        query_timestamps: Tensor | None = None,
    ) -> Tensor:
        """What `forward` would give for the targets `x`, placed after the cached histories.

        `offsets` and the timestamps describe `x` alone. `max_len` bounds a history and its targets
        together. The cache does not change.
        """
        shapes = Shapes()
        shapes.expect_offsets("offsets", offsets)
        shapes.expect_offsets("cache.offsets", cache.offsets)
        shapes.expect("timestamps", timestamps, "targets", INTEGERS)
        if len(cache.keys) != len(self.layers):
            raise ArgumentError(f"cache has {len(cache.keys)} layers, not {len(self.layers)}")
        if (timestamps is None) != (cache.timestamps is None):
            raise ArgumentError("timestamps must be given to both prefill and score, or to neither")
        all_times = None
        if timestamps is not None and cache.timestamps is not None:
            all_times = jagged_concat(
                cache.timestamps.long(), timestamps.long(), cache.offsets, offsets
            )
        for layer, k, v in zip(self._each(), cache.keys, cache.values, strict=True):
            x, _, _ = layer._run(
                x, offsets, past=Past(k, v, cache.offsets), max_len=max_len,
                num_targets=offsets.diff(), context_lengths=cache.context_lengths,
                timestamps=all_times,
                query_timestamps=timestamps if query_timestamps is None else query_timestamps,
            )  # fmt: skip
        return x

    def _each(self) -> Iterator[HSTULayer]:
        return cast(Iterator[HSTULayer], iter(self.layers))
