"""Several dynamic tables in one lookup."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, Self, TypeGuard

import torch
from torch import Tensor, nn

from opsreg.errors import ArgumentError
from opsreg.nn.embedding.settings import check_budget
from opsreg.nn.embedding.store import UNKNOWN
from opsreg.nn.embedding.tables import Counts, Tables, expect_ids
from opsreg.nn.inputs import check_lengths
from opsreg.ops import embedding_gather, jagged_offsets
from opsreg.ops.expect import FLOATS, INTEGERS, Shapes, at_least, fails, one_of
from opsreg.ops.ranges import wide


class Keyed(Protocol):
    """TorchRec's `KeyedJaggedTensor`."""

    def keys(self) -> list[str]: ...
    def values(self) -> Tensor: ...
    def lengths(self) -> Tensor: ...
    def weights_or_none(self) -> Tensor | None: ...
    def variable_stride_per_key(self) -> bool: ...


class _Bags(NamedTuple):
    keys: tuple[str, ...]
    values: Tensor
    lengths: Tensor
    offsets: Tensor
    key_numbers: Tensor
    """Of each value."""


class DynamicEmbeddingCollection(Tables):
    """Tables in one lookup for each width. The other options are those of `DynamicEmbedding`.

    Args:
        dim: the width of all tables, or each one's by name. Only pooled tables may differ.
        max_capacities: each table's, by name.
        features: each feature's table, in the result's order. By default each table is a feature.
        pooling: `"sum"` or `"mean"` over each user's ids of a feature, one of those for each table
            by name, or None.
    """

    feature_tables: Tensor

    def __init__(
        self,
        dim: int | Mapping[str, int],
        max_capacities: Mapping[str, int],
        *,
        features: Mapping[str, str] | None = None,
        pooling: str | Mapping[str, str] | None = None,
        **options: Any,
    ) -> None:
        if not isinstance(max_capacities, Mapping):
            raise ArgumentError(
                f"max_capacities is {max_capacities!r}, but must be like {{'items': 1000}}"
            )
        at_least("the number of tables", len(max_capacities), 1)
        dims, poolings = (
            _each("dim", dim, max_capacities),
            _each("pooling", pooling, max_capacities),
        )
        for kind in poolings.values():
            one_of("pooling", kind, (None, "sum", "mean")[isinstance(pooling, Mapping) :])
        groups = _by_width(dims, max_capacities, options)
        if len(groups) > 1 and pooling is None:
            raise ArgumentError(f"dim is {dim}, but tables that are not pooled need one width")
        super().__init__(*groups[0][:2], **groups[0][2])
        self.others = nn.ModuleList(
            DynamicEmbeddingCollection(width, capacities, **own)
            for width, capacities, own in groups[1:]
        )
        """The tables of each further width."""
        self.features = {n: n for n in max_capacities} if features is None else dict(features)
        self.pooling, self._poolings = pooling, poolings
        at_least("the number of features", len(self.features), 1)
        for table in self.features.values():
            one_of("the table", table, list(max_capacities))
        for part in self.parts():
            part.features = self.features
            part._list_features()

    def forward(
        self,
        values: Tensor | Keyed,
        lengths: Tensor | None = None,
        scores: Tensor | None = None,
        *,
        weights: Tensor | None = None,
        keys: Sequence[str] | None = None,
    ) -> Tensor:
        """Pooled, [B, the features' widths]. Otherwise [N, dim] in the order of `values`.

        It takes a `KeyedJaggedTensor`, or its parts: `lengths` [keys · B] divides `values` [N] by
        key and then by user, and `weights` [N] multiply the rows. `keys` are by default the
        features. They may come in any order, and one that is no feature gives zeros.
        """
        if weights is None and is_keyed(values):
            weights = values.weights_or_none()
        bags, shapes = self._bags(values, lengths, keys), Shapes()
        shapes.expect("values", bags.values, "ids", INTEGERS)
        shapes.expect("scores", scores, "ids", INTEGERS)
        shapes.expect("weights", weights, "ids", FLOATS)
        if self.pooling is None:
            rows = self._read(bags.values, tables := self._tables_of(bags), scores, None)
            if len(bags.keys) > len(self.features):
                rows = rows.masked_fill(tables[:, None] == -1, 0)
            return rows if weights is None else (rows * weights[:, None]).to(rows.dtype)
        pooled: dict[str, Tensor] = {}
        for part in self.parts():
            pooled |= part._pooled(bags, scores, weights, self._poolings)
        return torch.cat([pooled[feature] for feature in self.features], 1)

    @torch.compiler.disable(reason="it starts work on another stream")
    def prefetch(
        self, values: Tensor | Keyed, lengths: Tensor | None = None, *,
        keys: Sequence[str] | None = None,
    ) -> None:  # fmt: skip
        """Starts to fetch the rows of a coming lookup, from arguments on the tables' device."""
        bags = self._bags(values, lengths, keys)
        for part in self.parts():
            part.store.prefetch(bags.values.long(), part._tables_of(bags))

    def counts(self, table: str) -> Counts:
        part, number = self._place(table)
        return part._counts(number)

    def items(self, table: str) -> tuple[Tensor, Tensor]:
        part, number = self._place(table)
        return part._items(number)

    def erase(self, table: str, ids: Tensor) -> None:
        part, number = self._place(table)
        part._erase(number, ids)

    def reserve(self, table: str, capacity: int) -> None:
        part, number = self._place(table)
        part._reserve(number, capacity)

    def parts(self) -> list[Any]:
        return [self, *self.others]

    def _bags(self, values: Any, lengths: Any, keys: Sequence[str] | None) -> _Bags:
        if is_keyed(values):
            if lengths is not None or keys is not None:
                raise ArgumentError(
                    "a KeyedJaggedTensor has its own lengths and keys; pass it alone"
                )
            require_one_batch_size(values)
            values, lengths, keys = values.values(), values.lengths(), values.keys()
        keys, shapes = tuple(self.features if keys is None else keys), Shapes()
        for feature in self.features:
            if keys.count(feature) != 1:
                raise ArgumentError(f"the keys are {list(keys)}, but must have {feature!r} once")
        expect_ids(shapes, "values", values, "ids")
        expect_ids(shapes, "lengths", lengths, "bags")
        if fails(shapes["bags"] % len(keys) == 0):
            raise ArgumentError(
                f"lengths has {shapes['bags']} entries, but needs one for each user in each of "
                f"{len(keys)} features"
            )
        check_lengths("lengths", lengths, "values", values)
        users = shapes["bags"] // len(keys)
        offsets = jagged_offsets(lengths.long(), total=values.shape[0])
        ends = offsets[torch.arange(1, len(keys) + 1, device=offsets.device) * users]
        at = torch.arange(values.shape[0], device=values.device)
        return _Bags(keys, values, lengths, offsets, torch.searchsorted(ends, at, right=True))

    def _tables_of(self, bags: _Bags) -> Tensor:
        """Each value's number among this part's tables, or -1."""
        numbers, features = self.feature_tables, tuple(self.features)
        if bags.keys != features:
            places = (features.index(key) if key in features else -1 for key in bags.keys)
            numbers = torch.stack([numbers[place] for place in (*places, -1)])
        return numbers[bags.key_numbers].masked_fill(bags.offsets[0] < 0, UNKNOWN)

    def _pooled(
        self,
        bags: _Bags,
        scores: Tensor | None,
        weights: Tensor | None,
        poolings: Mapping[str, Any],
    ) -> dict[str, Tensor]:
        """[B, dim] for each feature of this part's tables."""
        own, dtype = self.store.settings.max_capacities, self.trainer.stand_in.dtype
        kinds = {key: poolings[table] for key, table in self.features.items() if table in own}
        has_means = "mean" in kinds.values()
        # The sum of a mean may be past float16's range.
        is_apart = weights is not None or (has_means and dtype == torch.float16)
        sums = self._read(
            bags.values, self._tables_of(bags), scores, None if is_apart else bags.offsets
        )
        if is_apart:
            rows = sums.to(wide(dtype)) * (1 if weights is None else weights[:, None])
            at = torch.arange(rows.shape[0], device=rows.device)
            sums = embedding_gather(rows, at, bags.offsets)
        shape = len(bags.keys), bags.lengths.shape[0] // len(bags.keys), self.dim
        results = {"sum": sums}
        if has_means:
            results["mean"] = sums / bags.lengths.clamp(min=1)[:, None]
        by_key = {kind: x.to(dtype).view(shape).unbind() for kind, x in results.items()}
        return {key: by_key[kind][bags.keys.index(key)] for key, kind in kinds.items()}

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)._list_features()  # `to_empty` leaves a buffer undefined.
        return self

    def _list_features(self) -> None:
        own = list(self.store.settings.max_capacities)
        numbers = [own.index(table) if table in own else -1 for table in self.features.values()]
        numbers_on_device = self.store.ids.new_tensor([*numbers, -1])
        self.register_buffer("feature_tables", numbers_on_device, persistent=False)

    def _place(self, table: str) -> tuple[Tables, int]:
        places = {
            name: (part, number)
            for part in self.parts()
            for number, name in enumerate(part.store.settings.max_capacities)
        }
        one_of("the table", table, list(places))
        return places[table]


def is_keyed(x: Any) -> TypeGuard[Keyed]:
    return hasattr(x, "weights_or_none") and hasattr(x, "variable_stride_per_key")


def require_one_batch_size(features: Keyed) -> None:
    if features.variable_stride_per_key():
        raise ArgumentError(
            "the KeyedJaggedTensor has a batch size for each key, but must have one for all"
        )


def _each(option: str, given: Any, tables: Mapping[str, int]) -> dict[str, Any]:
    if not isinstance(given, Mapping):
        return dict.fromkeys(tables, given)
    if given.keys() != tables.keys():
        raise ArgumentError(f"{option} names {list(given)}, but the tables are {list(tables)}")
    return {table: given[table] for table in tables}


def _by_width(
    dims: Mapping[str, int], capacities: Mapping[str, int], options: dict[str, Any]
) -> list[tuple[int, dict[str, int], dict[str, Any]]]:
    """Each width's tables and options. They share a budget in proportion to their sizes."""
    groups: dict[int, dict[str, int]] = {}
    for table, dim in dims.items():
        groups.setdefault(dim, {})[table] = capacities[table]
    check_budget(budget := options.get("gpu_budget"))
    if not budget or len(groups) == 1:
        return [(dim, own, options) for dim, own in groups.items()]
    sizes = {dim: dim * sum(own.values()) for dim, own in groups.items()}
    share = budget / max(sum(sizes.values()), 1)
    return [(dim, own, options | {"gpu_budget": share * sizes[dim]}) for dim, own in groups.items()]
