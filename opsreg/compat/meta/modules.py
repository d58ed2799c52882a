"""Meta's production modules, with their parameters under Meta's names."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from opsreg import ops
from opsreg.compat.meta.functions import targets_among
from opsreg.compat.meta.hammer import HammerModule, time_rows
from opsreg.compat.meta.jagged import even_shares
from opsreg.errors import ArgumentError
from opsreg.lowering.validation import check_bound
from opsreg.nn import HSTUConfig
from opsreg.nn.layer import Past, Weights, initial_weights, run_layer, run_stages
from opsreg.nn.stack import leading_rows
from opsreg.ops.expect import INTEGERS, Shapes, one_of, values_are_checked
from opsreg.registry.entry import Bound

_PARAMETERS = {
    "uvqk_weight": "_uvqk_weight",
    "uvqk_bias": "_uvqk_beta",
    "input_norm_weight": "_input_norm_weight",
    "input_norm_bias": "_input_norm_bias",
    "output_weight": "_output_weight",
    "output_norm_weight": "_output_norm_weight",
    "output_norm_bias": "_output_norm_bias",
}


@dataclass
class STULayerConfig:
    embedding_dim: int
    num_heads: int
    hidden_dim: int
    attention_dim: int
    output_dropout_ratio: float = 0.3
    causal: bool = True
    target_aware: bool = True
    max_attn_len: int | None = None
    attn_alpha: float | None = None
    use_group_norm: bool = False
    recompute_normed_x: bool = True
    recompute_uvqk: bool = True
    recompute_y: bool = True
    sort_by_length: bool = True
    contextual_seq_len: int = 0


class STULayer(HammerModule):
    def __init__(self, config: STULayerConfig, is_inference: bool = False) -> None:
        super().__init__(is_inference)
        one_of("causal", config.causal, [True])
        self._target_aware = config.target_aware
        self._config = HSTUConfig.meta_production(
            width=config.embedding_dim,
            heads=config.num_heads,
            qk_width=config.attention_dim,
            v_width=config.hidden_dim,
            divisor=1,  # Each call brings its own.
            alpha=config.attn_alpha or None,
            group_norm=config.use_group_norm,
            dropout=config.output_dropout_ratio,
            context=config.contextual_seq_len,
            window=config.max_attn_len or 0,
            recompute=config.recompute_uvqk,
        )
        weights = initial_weights(self._config)
        nn.init.xavier_uniform_(weights.uvqk_weight)
        for ours, theirs in _PARAMETERS.items():
            self.register_parameter(theirs, nn.Parameter(getattr(weights, ours)))
        self.reset_kv_cache()

    def reset_kv_cache(self) -> None:
        self.k_cache: Tensor | None = None
        self.v_cache: Tensor | None = None
        self.kv_caching_offsets: Tensor | None = None
        # Two numbers, kept as the sizes of empty tensors: Dynamo would specialise an int attribute.
        self._prefill_bound: Tensor | None = None
        self._given_caching_len: Tensor | None = None

    def forward(
        self,
        x: Tensor,
        x_lengths: Tensor,
        x_offsets: Tensor,
        max_seq_len: int,
        num_targets: Tensor | None,
        max_kv_caching_len: int = 0,
        kv_caching_lengths: Tensor | None = None,
    ) -> Tensor:
        options = {"max_len": max_seq_len, "divisor": max_seq_len}
        if kv_caching_lengths is None:
            return self._run(run_layer, x, x_offsets, num_targets, **options)
        out, k, v = self._run(run_stages, x, x_offsets, num_targets, **options)
        _check_caching_lengths(kv_caching_lengths, x_offsets)
        self.kv_caching_offsets = kept = ops.jagged_offsets(kv_caching_lengths)
        self.k_cache = leading_rows(k, x_offsets, kept)
        self.v_cache = leading_rows(v, x_offsets, kept)
        self._prefill_bound = x_offsets.new_empty(max_seq_len, 0)
        given = max_kv_caching_len > 0
        self._given_caching_len = x_offsets.new_empty(max_kv_caching_len, 0) if given else None
        return out

    def cached_forward(
        self,
        delta_x: Tensor,
        num_targets: Tensor | None,
        max_kv_caching_len: int = 0,
        kv_caching_lengths: Tensor | None = None,
    ) -> Tensor:
        k, v, kept, bound = self.k_cache, self.v_cache, self.kv_caching_offsets, self._prefill_bound
        if k is None or v is None or kept is None or bound is None:
            raise ArgumentError("there is no cache; call forward with kv_caching_lengths first")
        if kv_caching_lengths is not None:
            raise ArgumentError(
                "kv_caching_lengths is given, but cached_forward cannot extend the cache"
            )
        delta, offsets = even_shares("delta_x", delta_x, kept)
        if self._given_caching_len is not None:
            divide: dict[str, Any] = {"divisor": self._given_caching_len.shape[0] + delta}
        else:
            longest = kept.diff(prepend=kept[:1]).max()
            divide = {
                "scale": 1 / (longest + delta).to(torch.promote_types(k.dtype, torch.float32))
            }
        return self._run(
            run_stages, delta_x, offsets, num_targets, past=Past(k, v, kept),
            max_len=bound.shape[0] + delta, max_queries=delta, **divide,
        )[0]  # fmt: skip

    def _run(
        self, run: Any, x: Tensor, offsets: Tensor, num_targets: Tensor | None, **options: Any
    ) -> Any:
        return run_stu(run, self, self._config, x, offsets, num_targets, **options)


def run_stu(
    run: Any, layer: Any, config: HSTUConfig, x: Tensor, offsets: Tensor,
    num_targets: Tensor | None, **options: Any,
) -> Any:  # fmt: skip
    """The `layer` is our `STULayer` or Meta's."""
    weights = Weights(**{ours: getattr(layer, theirs) for ours, theirs in _PARAMETERS.items()})
    targets = targets_among(x, num_targets) if layer._target_aware else None
    return run(config, weights, x, offsets, training=layer.training, num_targets=targets, **options)


def _check_caching_lengths(lengths: Tensor, offsets: Tensor) -> None:
    shapes = Shapes()
    shapes.expect_offsets("x_offsets", offsets)
    shapes.expect("kv_caching_lengths", lengths, "batch", INTEGERS)
    if values_are_checked(lengths):
        check_bound(Bound("kv_caching_lengths", lengths, offsets.diff(), "its sequence's length"))


class STUStack(HammerModule):
    def __init__(self, stu_list: Iterable[nn.Module], is_inference: bool = False) -> None:
        super().__init__(is_inference)
        self._stu_layers: Any = nn.ModuleList(stu_list)

    def forward(
        self,
        x: Tensor,
        x_lengths: Tensor,
        x_offsets: Tensor,
        max_seq_len: int,
        num_targets: Tensor | None,
        max_kv_caching_len: int = 0,
        kv_caching_lengths: Tensor | None = None,
    ) -> Tensor:
        for layer in self._stu_layers:
            x = layer(
                x, x_lengths, x_offsets, max_seq_len, num_targets,
                max_kv_caching_len, kv_caching_lengths,
            )  # fmt: skip
        return x

    def cached_forward(
        self,
        delta_x: Tensor,
        num_targets: Tensor | None,
        max_kv_caching_len: int = 0,
        kv_caching_lengths: Tensor | None = None,
    ) -> Tensor:
        for layer in self._stu_layers:
            delta_x = layer.cached_forward(
                delta_x, num_targets, max_kv_caching_len, kv_caching_lengths
            )
        return delta_x


class HSTUPositionalEncoder(HammerModule):
    def __init__(
        self,
        num_position_buckets: int,
        num_time_buckets: int,
        embedding_dim: int,
        contextual_seq_len: int,
        is_inference: bool = True,
    ) -> None:
        super().__init__(is_inference)
        self._contextual_seq_len = contextual_seq_len

        def table(rows: int, buckets: int) -> nn.Parameter:
            return nn.Parameter((2 * torch.rand(rows, embedding_dim) - 1) * buckets**-0.5)

        self._position_embeddings_weight = table(num_position_buckets, num_position_buckets)
        self._timestamp_embeddings_weight = table(num_time_buckets + 1, num_time_buckets)

    def forward(
        self,
        max_seq_len: int,
        seq_lengths: Tensor,
        seq_offsets: Tensor,
        seq_timestamps: Tensor,
        seq_embeddings: Tensor,
        num_targets: Tensor | None,
    ) -> Tensor:
        positions = self._position_embeddings_weight
        times = time_rows(self._timestamp_embeddings_weight, self._hammer_kernel)
        return ops.hstu_position_time(
            seq_embeddings, seq_offsets, seq_timestamps,
            positions, times, num_targets,
            alpha=positions.shape[1] ** 0.5, context=self._contextual_seq_len, round_terms=True,
        )  # fmt: skip
