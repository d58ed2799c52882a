"""The retrieval model of the HSTU paper: from a user's items to a vector near the next one."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from opsreg.nn.config import HSTUConfig
from opsreg.nn.inputs import check_ids, check_lengths
from opsreg.nn.stack import HSTUStack
from opsreg.ops import jagged_offsets
from opsreg.ops.expect import INTEGERS, Shapes, at_least, one_of, rate
from opsreg.ops.jagged.rows import locate, take

OUTPUT_NORMS = ("l2_norm", "layer_norm")


def embed(items: Tensor, positions: Tensor, ids: Tensor, offsets: Tensor, dropout: float) -> Tensor:
    """dropout(sqrt(D) · item + position), and zero where the id is 0."""
    _, position, _ = locate(offsets, ids.shape[0])
    x = F.embedding(ids, items, padding_idx=0) * items.shape[1] ** 0.5
    x = x + F.embedding(position.clamp(0, positions.shape[0] - 1), positions)
    return F.dropout(x, dropout) * (ids != 0)[:, None]


def normalize(x: Tensor, norm: str) -> Tensor:
    if norm == "layer_norm":
        return F.layer_norm(x, x.shape[-1:], eps=1e-6)
    return F.normalize(x, dim=-1, eps=1e-6)


def last_rows(x: Tensor, offsets: Tensor) -> Tensor:
    """Each sequence's last row, and zeros for an empty one."""
    return take(x, offsets[1:] - 1, offsets.diff() > 0)


class HSTURetriever(nn.Module):
    """Item ids run from 1 to `items`, and 0 pads. A history holds at most `max_len` of them."""

    def __init__(
        self,
        config: HSTUConfig,
        *,
        layers: int,
        items: int,
        max_len: int,
        input_dropout: float = 0.0,
        output_norm: str = "l2_norm",
    ) -> None:
        super().__init__()
        at_least("items", items, 1)
        at_least("max_len", max_len, 1)
        rate("input_dropout", input_dropout)
        one_of("output_norm", output_norm, OUTPUT_NORMS)
        self.max_len, self.input_dropout, self.output_norm = max_len, input_dropout, output_norm
        table = nn.init.trunc_normal_(torch.empty(items + 1, config.width), 0, 0.02, -0.04, 0.04)
        self.items = nn.Parameter(table)
        self.positions = nn.Parameter(nn.init.xavier_normal_(torch.empty(max_len, config.width)))
        self.stack = HSTUStack(config, layers=layers)

    def forward(
        self,
        ids: Tensor,
        lengths: Tensor,
        timestamps: Tensor | None = None,
        query_timestamps: Tensor | None = None,
    ) -> Tensor:
        """A normalised vector [T, width] after each of the `ids` [T], which run oldest first.

        With a time bias, `timestamps` [T] says when each item came, and `query_timestamps` [T]
        when the item after it, the one to predict, comes.
        """
        shapes = Shapes()
        shapes.expect("ids", ids, "tokens", INTEGERS)
        shapes.expect("lengths", lengths, "batch", INTEGERS)
        check_ids("ids", ids, self.items.shape[0])
        check_lengths("lengths", lengths, "ids", ids)
        offsets = jagged_offsets(lengths, total=ids.shape[0])
        dropout = self.input_dropout if self.training else 0.0
        x = self.stack(
            embed(self.items, self.positions, ids, offsets, dropout), offsets,
            max_len=self.max_len, timestamps=timestamps, query_timestamps=query_timestamps,
        )  # fmt: skip
        return normalize(x, self.output_norm)

    def encode(
        self,
        ids: Tensor,
        lengths: Tensor,
        timestamps: Tensor | None = None,
        query_timestamps: Tensor | None = None,
    ) -> Tensor:
        """Each user's vector after their last item, as [B, width]."""
        return last_rows(self(ids, lengths, timestamps, query_timestamps), jagged_offsets(lengths))

    def item_vectors(self) -> Tensor:
        """The L2-normalised item table, whose products with a user's vector rank the items."""
        return normalize(self.items, "l2_norm")
