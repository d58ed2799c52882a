"""The retrieval model of the HSTU paper: from a user's items to a vector near the next one."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from opsreg.errors import ArgumentError
from opsreg.nn.config import HSTUConfig
from opsreg.nn.features import (
    Features,
    Table,
    Tables,
    check_input,
    expect_features,
    require_distinct,
    table_of,
)
from opsreg.nn.inputs import check_ids, check_lengths
from opsreg.nn.stack import HSTUStack
from opsreg.ops import jagged_offsets
from opsreg.ops.expect import INTEGERS, Shapes, at_least, one_of, rate
from opsreg.ops.jagged.rows import locate, take

OUTPUT_NORMS = ("l2_norm", "layer_norm")


def embed(x: Tensor, positions: Tensor, offsets: Tensor, dropout: float) -> Tensor:
    """dropout(sqrt(D) · x + position)"""
    position = locate(offsets, x.shape[0])[1].clamp(0, positions.shape[0] - 1)
    return F.dropout(x * x.shape[1] ** 0.5 + F.embedding(position, positions), dropout)


def normalize(x: Tensor, norm: str) -> Tensor:
    if norm == "layer_norm":
        return F.layer_norm(x, x.shape[-1:], eps=1e-6)
    return F.normalize(x, dim=-1, eps=1e-6)


def last_rows(x: Tensor, offsets: Tensor) -> Tensor:
    """Each sequence's last row, and zeros for an empty one."""
    return take(x, offsets[1:] - 1, offsets.diff() > 0)


class HSTURetriever(nn.Module):
    """From each history of at most `max_len` items to a vector near that of its next item.

    Args:
        items: their number, where ids run from 1 and 0 pads. Or a module such as a
            `DynamicEmbedding`, and then no id pads.
        item_features, event_features, user_features: further tables by name, as for `HSTURanker`.
            An action is a feature of its event.
    """

    def __init__(
        self,
        config: HSTUConfig,
        *,
        layers: int,
        items: Table,
        max_len: int,
        item_features: Tables = None,
        event_features: Tables = None,
        user_features: Tables = None,
        input_dropout: float = 0.0,
        output_norm: str = "l2_norm",
    ) -> None:
        super().__init__()
        at_least("max_len", max_len, 1)
        rate("input_dropout", input_dropout)
        one_of("output_norm", output_norm, OUTPUT_NORMS)
        self.max_len, self.input_dropout, self.output_norm = max_len, input_dropout, output_norm
        self.items: Any
        if isinstance(items, nn.Module):
            self.items = table_of("items", items, config.width)
        else:
            at_least("items", items, 1)
            table = torch.empty(items + 1, config.width)
            self.items = nn.Parameter(nn.init.trunc_normal_(table, 0, 0.02, -0.04, 0.04))
        self.positions = nn.Parameter(nn.init.xavier_normal_(torch.empty(max_len, config.width)))
        self.stack = HSTUStack(config, layers=layers)
        self.item_features = Features(item_features, config.width)
        self.event_features = Features(event_features, config.width)
        self.user_features = Features(user_features, config.width)
        require_distinct(self._feature_axes)

    def forward(
        self,
        ids: Tensor,
        lengths: Tensor,
        timestamps: Tensor | None = None,
        query_timestamps: Tensor | None = None,
        features: Mapping[str, Tensor] | None = None,
    ) -> Tensor:
        """A normalised vector [T, width] after each of the `ids` [T], which run oldest first.

        With a time bias, `timestamps` [T] says when each item came, and `query_timestamps` [T]
        when the item after it, the one to predict, comes. `features` has a row for each of the
        ids, or for each user.
        """
        shapes = Shapes()
        shapes.expect("ids", ids, "tokens", INTEGERS)
        shapes.expect("lengths", lengths, "batch", INTEGERS)
        expect_features(shapes, features, self._feature_axes)
        check_lengths("lengths", lengths, "ids", ids)
        offsets = jagged_offsets(lengths, total=ids.shape[0])
        x = self.event_features(self.item_features(self._rows(ids), features), features)
        x = self.user_features.of_users(x, features, offsets)
        x = embed(x, self.positions, offsets, self.input_dropout if self.training else 0.0)
        x = self.stack(
            x * (ids != 0)[:, None] if isinstance(self.items, Tensor) else x, offsets,
            max_len=self.max_len, timestamps=timestamps, query_timestamps=query_timestamps,
        )  # fmt: skip
        return normalize(x, self.output_norm)

    def encode(
        self,
        ids: Tensor,
        lengths: Tensor,
        timestamps: Tensor | None = None,
        query_timestamps: Tensor | None = None,
        features: Mapping[str, Tensor] | None = None,
    ) -> Tensor:
        """Each user's vector after their last item, as [B, width]."""
        vectors = self(ids, lengths, timestamps, query_timestamps, features)
        return last_rows(vectors, jagged_offsets(lengths))

    def item_vectors(
        self, ids: Tensor | None = None, features: Mapping[str, Tensor] | None = None
    ) -> Tensor:
        """L2-normalised, so that their products with a user's vector rank the items.

        They are those of `ids` [N] with the items' `features`, or by default a static table's all.
        """
        if ids is None and not isinstance(self.items, Tensor):
            raise ArgumentError("the items are a module, so item_vectors needs their ids")
        shapes = Shapes()
        shapes.expect("ids", ids, "items", INTEGERS)
        rows = self.items if ids is None else self._rows(ids)
        shapes.expect_rows("the table" if ids is None else "ids", rows, "items")
        expect_features(shapes, features, self.item_features.axes("items"))
        return normalize(self.item_features(rows, features), "l2_norm")

    @property
    def _feature_axes(self) -> list[tuple[str, str]]:
        of_events = self.item_features.axes("tokens") + self.event_features.axes("tokens")
        return of_events + self.user_features.axes("batch")

    def _rows(self, ids: Tensor) -> Tensor:
        if isinstance(self.items, Tensor):
            check_ids("ids", ids, self.items.shape[0])
            return F.embedding(ids, self.items, padding_idx=0)
        check_input("ids", ids, self.items)
        return self.items(ids)
