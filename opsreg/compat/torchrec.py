"""Dynamic tables in the place of TorchRec's two collections. Importing this needs `torchrec`.

Each takes the peer's configs, and then the options of `opsreg.nn.DynamicEmbedding`. A config's
`num_embeddings` is its table's `max_capacity`. `load_state_dict` also takes the peer's weights,
whose row n becomes the id n.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torchrec import JaggedTensor, KeyedJaggedTensor, KeyedTensor, PoolingType

from opsreg.errors import ArgumentError
from opsreg.nn import DynamicEmbeddingCollection
from opsreg.nn.embedding.collection import require_one_batch_size
from opsreg.nn.embedding.storage import Rows
from opsreg.nn.embedding.tables import Tables
from opsreg.ops.ranges import wide

__all__ = ["EmbeddingBagCollection", "EmbeddingCollection"]

_POOLINGS = {PoolingType.SUM: "sum", PoolingType.MEAN: "mean"}


class _Collection(nn.Module):
    _PEERS_PREFIX: ClassVar[str]

    def __init__(self, tables: Sequence[Any], is_pooled: bool, **options: Any) -> None:
        super().__init__()
        self._configs = list(tables)
        self._features = {c.name: list(c.feature_names or [c.name]) for c in tables}
        if len(self._features) != len(tables) or not tables:
            raise ArgumentError(f"the tables are {[c.name for c in tables]}, but need a name each")
        uses = Counter(feature for features in self._features.values() for feature in features)
        self._names = {
            (table, feature): feature if uses[feature] == 1 else f"{feature}@{table}"
            for table, features in self._features.items()
            for feature in features
        }
        groups, budget = self._groups(), options.pop("gpu_budget", None)
        sizes = [sum(c.num_embeddings * c.embedding_dim for c in group) for group in groups]
        self.collections: Any = nn.ModuleList(
            DynamicEmbeddingCollection(
                {c.name: c.embedding_dim for c in group},
                {c.name: c.num_embeddings for c in group},
                features={feature: c.name for c in group for feature in self._features[c.name]},
                pooling={c.name: _POOLINGS.get(c.pooling, c.pooling) for c in group}
                if is_pooled
                else None,
                gpu_budget=budget and budget * (size / sum(sizes)),
                **options,
            )
            for group, size in zip(groups, sizes, strict=True)
        )
        """One, unless a feature has several tables."""

    @property
    def device(self) -> torch.device:
        return self.collections[0].store.ids.device

    def step(self) -> None:
        for collection in self.collections:
            collection.step()

    def prefetch(self, features: KeyedJaggedTensor) -> None:
        for collection in self.collections:
            collection.prefetch(features)

    def _groups(self) -> list[list[Any]]:
        """No two tables of a group share a feature."""
        groups: list[list[Any]] = []
        for config in self._configs:
            own = set(self._features[config.name])
            fitting = (g for g in groups if all(own.isdisjoint(self._features[c.name]) for c in g))
            if (group := next(fitting, None)) is None:
                groups.append(group := [])
            group.append(config)
        return groups

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        """Turns the peer's weights into the entries that the stores then load."""
        keys = {c.name: f"{prefix}{self._PEERS_PREFIX}.{c.name}.weight" for c in self._configs}
        if any(key in state_dict for key in keys.values()):
            weights = {c.name: _weight(state_dict, keys[c.name], c) for c in self._configs}
            parts = {name: x for name, x in self.named_modules() if isinstance(x, Tables)}
            for load in [_loading(part, weights) for part in parts.values()]:
                load()
            for key in keys.values():
                del state_dict[key]
            for name, part in parts.items():
                state_dict.update(part.store.state_dict(prefix=f"{prefix}{name}.store."))
        super()._load_from_state_dict(state_dict, prefix, *args)


class EmbeddingBagCollection(_Collection):
    _PEERS_PREFIX = "embedding_bags"

    def __init__(
        self, tables: Sequence[Any], is_weighted: bool = False, device: Any = None, **options: Any
    ) -> None:
        super().__init__(tables, True, device=device, **options)
        self._is_weighted, dims = is_weighted, {c.name: c.embedding_dim for c in tables}
        self._widths = {(table, feature): dims[table] for table, feature in self._names}

    def forward(self, features: KeyedJaggedTensor) -> KeyedTensor:
        weights = features.weights() if self._is_weighted else None
        pooled: dict[Any, Tensor] = {}
        for collection in self.collections:
            own = [(table, feature) for feature, table in collection.features.items()]
            values = collection(*_parts(features), weights=weights, keys=features.keys())
            pooled |= dict(zip(own, values.split([self._widths[x] for x in own], 1), strict=True))
        if len(self.collections) > 1:
            values = torch.cat([pooled[x] for x in self._names], 1)
        keys, widths = list(self._names.values()), list(self._widths.values())
        return KeyedTensor(keys=keys, length_per_key=widths, values=values.to(wide(values.dtype)))

    def is_weighted(self) -> bool:
        return self._is_weighted

    def embedding_bag_configs(self) -> list[Any]:
        return self._configs


class EmbeddingCollection(_Collection):
    _PEERS_PREFIX = "embeddings"

    def __init__(
        self, tables: Sequence[Any], device: Any = None, need_indices: bool = False, **options: Any
    ) -> None:
        super().__init__(tables, False, device=device, **options)
        self._need_indices = need_indices

    def forward(self, features: KeyedJaggedTensor) -> dict[str, JaggedTensor]:
        given, results, keys = features.to_dict(), {}, features.keys()
        sizes = [given[key].values().shape[0] for key in keys]
        for collection in self.collections:
            rows = collection(*_parts(features), keys=keys)
            by_key = rows.to(wide(rows.dtype)).split(sizes)
            for feature, table in collection.features.items():
                results[table, feature] = JaggedTensor(
                    values=by_key[keys.index(feature)],
                    lengths=given[feature].lengths(),
                    weights=given[feature].values() if self._need_indices else None,
                )
        return {name: results[x] for x, name in self._names.items()}

    def need_indices(self) -> bool:
        return self._need_indices

    def embedding_dim(self) -> int:
        return self._configs[0].embedding_dim

    def embedding_configs(self) -> list[Any]:
        return self._configs

    def embedding_names_by_table(self) -> list[list[str]]:
        return [[self._names[table, x] for x in own] for table, own in self._features.items()]


def _parts(features: KeyedJaggedTensor) -> tuple[Tensor, Tensor]:
    require_one_batch_size(features)
    return features.values(), features.lengths()


def _weight(state_dict: Any, key: str, config: Any) -> Tensor:
    x = state_dict.get(key)
    if not isinstance(x, Tensor) or hasattr(x, "local_shards") or hasattr(x, "to_local"):
        raise ArgumentError(f"state_dict lacks the whole tensor {key}")
    if x.shape[1:] != (config.embedding_dim,):
        raise ArgumentError(
            f"{key} has shape {list(x.shape)}, but must be {config.embedding_dim} wide"
        )
    return x.detach()


def _loading(part: Tables, weights: dict[str, Tensor]) -> Callable[[], None]:
    """The optimizer's state starts afresh."""
    store = part.store
    own = [weights[name] for name in store.settings.max_capacities]
    buckets = store.buckets_to_hold([len(x) for x in own], "state_dict")

    def load() -> None:
        share = slice(store.rank, None, store.ranks)
        ids = [torch.arange(len(x), device=store.ids.device)[share] for x in own]
        tables = torch.cat([torch.full_like(x, number) for number, x in enumerate(ids)])
        weight = torch.cat([x[share].to(store.roomy_device) for x in own])
        rows = Rows(tables, torch.cat(ids), torch.zeros_like(tables), weight, None)
        store.refill(buckets, rows, [[0, 0]] * len(buckets), "state_dict")

    return load
