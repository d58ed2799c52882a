"""The paper's research model, on padded batches and with its checkpoints' keys."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from opsreg import ops
from opsreg.compat.checkpoints import load_exactly
from opsreg.lowering.validation import check_bound
from opsreg.nn import HSTUConfig
from opsreg.nn.inputs import check_ids
from opsreg.nn.layer import Weights, initial_weights, run_layer
from opsreg.nn.retriever import OUTPUT_NORMS, embed, last_rows, normalize
from opsreg.ops.expect import INTEGERS, Shapes, at_least, one_of, values_are_checked
from opsreg.registry.entry import Bound


def research_hstu(
    state_dict: Mapping[str, Tensor],
    *,
    max_sequence_len: int,
    max_output_len: int,
    embedding_dim: int,
    num_blocks: int,
    num_heads: int,
    linear_dim: int,
    attention_dim: int,
    num_items: int,
    linear_dropout_rate: float = 0.0,
    input_dropout_rate: float | None = None,
    attn_dropout_rate: float = 0.0,
    concat_ua: bool = False,
    enable_relative_attention_bias: bool = True,
    user_embedding_norm: str = "l2_norm",
    normalization: str = "rel_bias",
    linear_config: str = "uvqk",
    linear_activation: str = "silu",
) -> "ResearchHSTU":
    """The model of a checkpoint, in evaluation mode and on the checkpoint's device.

    `input_dropout_rate` defaults to `linear_dropout_rate`. Meta's model never uses
    `attn_dropout_rate`, and neither does this one.
    """
    one_of("normalization", normalization, ["rel_bias"])
    one_of("linear_config", linear_config, ["uvqk"])
    one_of("linear_activation", linear_activation, ["silu"])
    one_of("user_embedding_norm", user_embedding_norm, OUTPUT_NORMS)
    unbiased = {"relative_positions": 0, "time_buckets": 0}
    config = HSTUConfig.meta_research(
        width=embedding_dim,
        heads=num_heads,
        qk_width=attention_dim,
        v_width=linear_dim,
        divisor=max_sequence_len + max_output_len,
        dropout=linear_dropout_rate,
        concat_u=concat_ua,
        concat_attention="normalized" if concat_ua else None,
        **({} if enable_relative_attention_bias else unbiased),
    )
    dropout = linear_dropout_rate if input_dropout_rate is None else input_dropout_rate
    model = ResearchHSTU(config, num_blocks, num_items, dropout, user_embedding_norm)
    if isinstance(items := state_dict.get("_embedding_module._item_emb.weight"), Tensor):
        model.to(items.device, items.dtype)
    load_exactly(model, state_dict)
    return model.eval()


class _Holder(nn.Module):
    """A level of the checkpoint's keys."""

    def __init__(self, **members: Any) -> None:
        super().__init__()
        for name, member in members.items():
            setattr(self, name, nn.Parameter(member) if isinstance(member, Tensor) else member)


class ResearchHSTU(nn.Module):
    def __init__(
        self, config: HSTUConfig, blocks: int, items: int, input_dropout: float, norm: str
    ) -> None:
        super().__init__()
        self._config, self._input_dropout, self._norm = config, input_dropout, norm
        n, width = config.divisor, config.width
        self._embedding_module: Any = _Holder(_item_emb=nn.Embedding(items + 1, width))
        self._input_features_preproc: Any = _Holder(_pos_emb=nn.Embedding(n, width))
        layers = nn.ModuleList(_block(initial_weights(config)) for _ in range(blocks))
        self._hstu: Any = _Holder(_attention_layers=layers)
        self.register_buffer("_attn_mask", torch.ones(n, n, dtype=torch.bool).triu(1))

    def forward(self, past_lengths: Tensor, past_ids: Tensor, timestamps: Tensor | None) -> Tensor:
        """[B, N, D]. Slot L of `timestamps` holds the time of the item to be predicted."""
        x, offsets = self._jagged(past_lengths, past_ids, timestamps)
        return ops.jagged_to_padded(x, offsets, past_ids.shape[1])

    def encode(self, past_lengths: Tensor, past_ids: Tensor, timestamps: Tensor | None) -> Tensor:
        """[B, D], each user's last row."""
        return last_rows(*self._jagged(past_lengths, past_ids, timestamps))

    def _jagged(self, lengths: Tensor, ids: Tensor, times: Tensor | None) -> tuple[Tensor, Tensor]:
        items = self._embedding_module._item_emb.weight
        shapes = Shapes()
        shapes.expect("past_lengths", lengths, "batch", INTEGERS)
        shapes.expect("past_ids", ids, "batch slots", INTEGERS)
        shapes.expect("timestamps", times, "batch slots", INTEGERS)
        slots = ids.shape[1]
        at_least("the model's N less the columns of past_ids", self._config.divisor - slots, 0)
        check_ids("past_ids", ids, items.shape[0])
        if values_are_checked(lengths):
            check_bound(Bound("past_lengths", lengths, slots, "the columns of past_ids"))
        offsets = ops.jagged_offsets(lengths)

        def rows(padded: Tensor) -> Tensor:  # Room for all slots spares a read from the device.
            return ops.jagged_from_padded(padded, offsets, ids.numel())

        timing: dict[str, Any] = {}
        if times is not None and self._config.time_buckets:
            later = torch.cat([times[:, 1:], times[:, -1:]], dim=1)
            timing = {"timestamps": rows(times), "query_timestamps": rows(later)}
        positions = self._input_features_preproc._pos_emb.weight
        x = nn.functional.embedding(flat := rows(ids), items, padding_idx=0)
        x = embed(x, positions, offsets, self._input_dropout * self.training) * (flat != 0)[:, None]
        for block in self._hstu._attention_layers:
            bias = block._rel_attn_bias
            tables = {"position_bias": bias._pos_w, "time_bias": bias._ts_w} if timing else {}
            weights = Weights(block._uvqk, block._o.weight.T, output_bias=block._o.bias, **tables)
            x = run_layer(
                self._config, weights, x, offsets, training=self.training, max_len=slots, **timing
            )
        return normalize(x, self._norm), offsets


def _block(w: Weights) -> nn.Module:
    return _Holder(
        _uvqk=w.uvqk_weight,
        _rel_attn_bias=_Holder(_ts_w=w.time_bias, _pos_w=w.position_bias),
        _o=nn.Linear(*w.output_weight.shape),
    )
