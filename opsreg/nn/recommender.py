"""A retriever's search of a catalogue, as a module that packages."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from opsreg.errors import ArgumentError
from opsreg.nn.embedding.tables import DynamicEmbedding
from opsreg.nn.features import expect_features
from opsreg.nn.retriever import HSTURetriever
from opsreg.ops import jagged_offsets, topk_items
from opsreg.ops.expect import INTEGERS, Shapes, at_least
from opsreg.ops.jagged.rows import locate, pad, take
from opsreg.ops.ranges import wide


class HSTURecommender(nn.Module):
    """Each user's k best items. It keeps no copy of their vectors, so follows any new weights.

    Args:
        catalogue: the distinct ids [N] to choose from. By default, all of a static table's.
            One that a dynamic table lacks is passed over. It is a buffer, so a delta carries it.
        features: the retriever's item features, with a row for each id of the catalogue.
        exclude_seen: whether to pass over the items of a user's own history.
    """

    catalogue: Tensor | None

    def __init__(
        self,
        retriever: HSTURetriever,
        k: int,
        *,
        catalogue: Tensor | None = None,
        features: Mapping[str, Tensor] | None = None,
        exclude_seen: bool = False,
    ) -> None:
        super().__init__()
        at_least("k", k, 1)
        is_bare = isinstance(retriever.items, Tensor) and not retriever.item_features.names
        if catalogue is None and not is_bare:
            raise ArgumentError("catalogue is None, but the items are a module or have features")
        shapes = Shapes()
        shapes.expect("catalogue", catalogue, "items", INTEGERS)
        expect_features(shapes, features, retriever.item_features.axes("items"))
        if catalogue is not None and len(catalogue.unique()) < len(catalogue):
            raise ArgumentError("catalogue has an id twice, but its ids must be distinct")
        self.retriever, self.k, self.exclude_seen = retriever, k, exclude_seen
        held = {f"of_{name}": x for name, x in (features or {}).items()} | {"catalogue": catalogue}
        for name, x in held.items():
            self.register_buffer(
                name, x if x is None else x.to(retriever.positions.device, copy=True)
            )

    def forward(
        self,
        ids: Tensor,
        lengths: Tensor,
        timestamps: Tensor | None = None,
        now: Tensor | None = None,
        features: Mapping[str, Tensor] | None = None,
    ) -> dict[str, Tensor]:
        """`item_ids` and `scores`, each [B, k], from the best down. A score of -∞ is no item.

        It takes the retriever's arguments, but a time bias needs only `now` [B] for the queries.
        """
        if (timestamps is None) != (now is None):
            raise ArgumentError("timestamps and now must be given together")
        shapes = Shapes()
        for name, x in ("ids", ids), ("timestamps", timestamps), ("lengths", lengths), ("now", now):
            shapes.expect(name, x, "batch" if name in ("lengths", "now") else "tokens", INTEGERS)
        offsets = jagged_offsets(lengths, total=ids.shape[0])
        later = None if timestamps is None else _next_times(timestamps, now, offsets)
        users = self.retriever.encode(ids, lengths, timestamps, later, features)
        rows, is_hidden = self._rows()
        scales = torch.linalg.vector_norm(rows, dim=1, dtype=wide(rows.dtype)).clamp(min=1e-6) ** -1
        wanted = self.k + self.exclude_seen * self.retriever.max_len
        bias = torch.zeros_like(scales).masked_fill(is_hidden, -torch.inf)
        scores, found = topk_items(users.to(rows.dtype), rows, wanted, scales, bias)
        if self.catalogue is not None:
            found = take(self.catalogue.long(), found, found >= 0, -1)
        if self.exclude_seen:
            is_seen = _among(found, ids, offsets, self.retriever.max_len)
            order = is_seen.byte().sort(dim=1, stable=True).indices[:, : self.k]
            scores, found = scores.gather(1, order), found.gather(1, order)
            scores = scores.masked_fill(is_seen.gather(1, order), -torch.inf)
        return {"item_ids": found.masked_fill(scores == -torch.inf, -1), "scores": scores}

    def _rows(self) -> tuple[Tensor, Tensor]:
        """The items' vectors before their norm, and which are no item."""
        model, ids = self.retriever, self.catalogue
        if ids is None:
            return model.items, torch.arange(len(model.items), device=model.items.device) == 0
        rows = model._rows(ids)
        is_hidden = (ids == 0) & isinstance(model.items, Tensor)
        if isinstance(model.items, DynamicEmbedding):
            is_hidden = (rows == 0).all(1)
        features = {name: getattr(self, f"of_{name}") for name in model.item_features.names}
        return model.item_features(rows, features), is_hidden


def _next_times(timestamps: Tensor, now: Any, offsets: Tensor) -> Tensor:
    sequence, _, owned = locate(offsets, timestamps.shape[0])
    after = torch.arange(1, timestamps.shape[0] + 1, device=now.device)
    has_next = after < take(offsets, sequence + 1, owned)
    return take(timestamps.long(), after, has_next).where(
        has_next, take(now.long(), sequence, owned)
    )


def _among(found: Tensor, ids: Tensor, offsets: Tensor, max_len: int) -> Tensor:
    """Whether each of `found` [B, n] is in its user's history."""
    history = pad(ids.long(), offsets, max_len + 1, 2**63 - 1).sort(dim=1).values
    at = torch.searchsorted(history.contiguous(), found.contiguous()).clamp(max=max_len)
    return (history.gather(1, at) == found) & (at < offsets.diff()[:, None])
