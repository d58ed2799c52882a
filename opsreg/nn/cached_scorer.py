"""The tensor work behind `HSTUUserCache`, as a module that compiles and packages."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.export import Dim

from opsreg.errors import ArgumentError
from opsreg.nn.embedding.tables import DynamicEmbedding
from opsreg.nn.features import ANY_ID, rows_of
from opsreg.nn.layer import PagedPast
from opsreg.nn.ranker import HSTURanker
from opsreg.ops.jagged.rows import locate, take
from opsreg.ops.paged.rows import put, slots_of

FORMAT = 1
"""Of the scorer's arguments, which stored packages hold."""
_EXAMPLE_TIMES = 10**6


class Limits(NamedTuple):
    """What a cache must know of a ranker. A package holds them as constant inputs."""

    format: int
    max_len: int
    context: int
    items: int
    actions: int
    contexts: int


class CachedScorer(nn.Module):
    def __init__(self, ranker: HSTURanker) -> None:
        super().__init__()
        self.ranker = ranker

    def forward(
        self,
        limits: tuple[int, ...],
        keys: tuple[Tensor, ...],
        values: tuple[Tensor, ...],
        page_table: Tensor,
        cached_lengths: Tensor,
        item_ids: Tensor,
        action_ids: Tensor,
        lengths: Tensor,
        candidate_ids: Tensor,
        num_candidates: Tensor,
        context_ids: Tensor | None = None,
        context_lengths: Tensor | None = None,
        whole_context_lengths: Tensor | None = None,
        timestamps: Tensor | None = None,
        candidate_timestamps: Tensor | None = None,
        time_cache: Tensor | None = None,
    ) -> Tensor:
        """The ranker's logits, without dropout, from the ids of only the tokens not yet cached.

        Those tokens' keys, values and times are written to whatever pages the table lists for them.
        """
        ranker = self.ranker
        batch = ranker._embed(
            item_ids, action_ids, lengths, candidate_ids, num_candidates,
            context_ids, context_lengths, None, timestamps, candidate_timestamps,
            starts=cached_lengths, frozen=True,
        )  # fmt: skip
        x, offsets = batch.x, batch.offsets
        sequence, position, owned = locate(offsets, x.shape[0])
        is_past = position < take(offsets.diff() - num_candidates, sequence, owned)
        slots = slots_of(keys[0], page_table, offsets, x.shape[0], cached_lengths)
        slots = torch.where(is_past, slots, -1)
        if time_cache is not None and batch.timestamps is not None:
            put(time_cache, slots, batch.timestamps)
        for layer, k, v in zip(ranker.stack._each(), keys, values, strict=True):
            x, _, _ = layer._run(
                x, offsets, past=PagedPast(k, v, page_table, cached_lengths, slots), training=False,
                max_len=ranker.max_len, num_targets=num_candidates,
                timestamps=batch.timestamps, time_cache=time_cache,
                context_lengths=None if ranker.disable_contextual_mask else whole_context_lengths,
            )  # fmt: skip
        return ranker._predict(x, batch)


@dataclass(frozen=True)
class Layout:
    """The arguments that a scorer takes."""

    limits: Limits
    layers: int
    key_page: tuple[int, ...]
    value_page: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    is_timed: bool

    @classmethod
    def of_ranker(cls, ranker: HSTURanker, page_size: int) -> Self:
        tables = (x for x in (ranker.items, ranker.contexts) if x is not None)
        is_plain = all(isinstance(x, nn.Embedding | DynamicEmbedding) for x in tables)
        if not (is_plain and isinstance(ranker.actions, nn.Embedding)) or ranker._feature_axes:
            raise ArgumentError(
                "a cache of users needs a ranker with a static table of actions, static or "
                "dynamic tables of items and contexts, and no further features"
            )
        c, table = next(ranker.stack._each()).config, ranker.actions.weight
        rows = map(rows_of, (ranker.items, ranker.actions, ranker.contexts))
        pages = (page_size, c.heads, c.qk_width), (page_size, c.heads, c.v_width)
        limits = Limits(FORMAT, ranker.max_len, c.context, *rows)
        layers = len(ranker.stack.layers)
        return cls(limits, layers, *pages, table.dtype, table.device, ranker._is_timed)

    @classmethod
    def of_manifest(cls, manifest: Mapping[str, Any]) -> Self:
        keys, values, limits, times = (
            [x for x in manifest["inputs"] if x["name"].startswith(prefix)]
            for prefix in ("keys_", "values_", "limits_", "time_cache")
        )
        if not (keys and values and limits):
            raise ArgumentError("the package was not built from HSTUUserCache.example()")
        if (version := limits[0]["value"]) != FORMAT:
            raise ArgumentError(
                f"the package's scorer has format {version}, but this opsreg reads {FORMAT}"
            )
        key_page, value_page = (
            tuple(size["constant"] for size in x[0]["shape"][1:]) for x in (keys, values)
        )
        return cls(
            Limits(*(x["value"] for x in limits)), len(keys), key_page, value_page,
            getattr(torch, keys[0]["dtype"]), torch.device(keys[0]["device"]), bool(times),
        )  # fmt: skip

    @property
    def page_size(self) -> int:
        return self.key_page[0]

    @property
    def columns(self) -> int:
        return -(-self.limits.max_len // self.page_size)

    def caches(self, pages: int) -> tuple[tuple[Tensor, ...], ...]:
        """A buffer for each layer: the compiler would copy one that it wrote through a view."""
        like: dict[str, Any] = {"dtype": self.dtype, "device": self.device}
        with torch.inference_mode(False):
            return tuple(
                tuple(torch.empty(pages, *page, **like) for _ in range(self.layers))
                for page in (self.key_page, self.value_page)
            )

    def time_cache(self, pages: int) -> Tensor | None:
        if not self.is_timed:
            return None
        with torch.inference_mode(False):
            return torch.zeros(pages, self.page_size, dtype=torch.int64, device=self.device)

    def example(self) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        """A small request, and its `dynamic_shapes`."""
        limits, users, generator = self.limits, 4, torch.Generator().manual_seed(0)
        each = min(max(limits.max_len // 8, 1), 8)
        used = min(-(-5 * each // self.page_size), self.columns)
        table = torch.full((users, self.columns), -1)
        table[:, :used] = torch.arange(users * used).view(users, used)
        keys, values = self.caches(users * used)
        for cache in keys + values:
            cache.copy_(torch.randn(cache.shape, generator=generator))

        by_user = {0: Dim("users", min=1)}

        def counts(count: int) -> tuple[Tensor, Any]:
            return torch.full((users,), count), by_user

        def ids(rows: int, dim: Any) -> tuple[Tensor, Any]:
            end = 2**62 if rows == ANY_ID else rows
            return torch.randint(end, (users * each,), generator=generator), {0: dim}

        events, candidates, by_page = Dim("events"), Dim("candidates"), {0: Dim("pages", min=1)}
        given: list[tuple[Any, Any]] = [(table, by_user), counts(2 * each)]
        given += ids(limits.items, events), ids(limits.actions, events), counts(each)
        given += ids(limits.items, candidates), counts(each)
        if limits.contexts:
            given += ids(limits.contexts, Dim("contexts")), counts(each), counts(each)
        if self.is_timed:
            given += [] if limits.contexts else [(None, None)] * 3
            given += ids(_EXAMPLE_TIMES, events), ids(_EXAMPLE_TIMES, candidates)
            given.append((self.time_cache(users * used), by_page))
        by_layer = (by_page,) * self.layers
        return (
            (
                tuple(limits),
                keys,
                values,
                *(x if x is None else x.to(self.device) for x, _ in given),
            ),
            ((None,) * len(limits), by_layer, by_layer, *(shape for _, shape in given)),
        )
