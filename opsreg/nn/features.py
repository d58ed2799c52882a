"""A model's tables, and its further features of items, events and users."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from opsreg.errors import ArgumentError
from opsreg.nn.embedding.tables import DynamicEmbedding
from opsreg.nn.inputs import check_ids
from opsreg.ops.expect import FLOATS, INTEGERS, Shapes, at_least, one_of
from opsreg.ops.jagged.rows import locate, take

Table = int | nn.Module
"""The rows of a static table, or any module that gives a vector for each id or row of numbers."""
Tables = Mapping[str, Table] | None

ANY_ID = -1
"""In place of the number of rows of a table that has no such limit."""


def table_of(name: str, table: Table, width: int) -> nn.Module:
    if isinstance(table, nn.Module):
        one_of(f"the dim of {name}", _width_of(table) or width, [width])
        return table
    at_least(name, table, 1)
    static = nn.Embedding(table, width)
    nn.init.uniform_(static.weight, -(table**-0.5), table**-0.5)
    return static


def rows_of(table: Any) -> int:
    return 0 if table is None else getattr(table, "num_embeddings", ANY_ID)


def check_input(name: str, x: Tensor | None, table: Any) -> None:
    """What can be known of a table's input without running it."""
    if (rows := rows_of(table)) != ANY_ID or isinstance(table, DynamicEmbedding):
        Shapes().expect(name, x, "...", INTEGERS)
    if rows != ANY_ID:
        check_ids(name, x, rows)


def frozen_rows(table: nn.Module, ids: Tensor) -> Tensor:
    return table._peek(ids) if isinstance(table, DynamicEmbedding) else table(ids)


def _width_of(table: nn.Module) -> int | None:
    if isinstance(table, DynamicEmbedding):
        return table.dim
    return getattr(table, "embedding_dim", None) or getattr(table, "out_features", None)


class _Feature(nn.Module):
    def __init__(self, name: str, table: Table, width: int) -> None:
        super().__init__()
        own = (isinstance(table, nn.Module) and _width_of(table)) or width
        self.table, self.width = table_of(name, table, own), own
        self.projection = nn.Identity() if own == width else nn.Linear(own, width, bias=False)

    def forward(self, name: str, x: Tensor) -> Tensor:
        check_input(name, x, self.table)
        if isinstance(self.table, nn.Linear):
            shapes = Shapes()
            shapes.define("numbers", self.table.in_features, "the feature's nn.Linear")
            shapes.expect(name, x, "rows numbers", FLOATS)
            x = x.to(self.table.weight.dtype)
        vectors = self.table(x)
        if vectors.ndim < 2 or vectors.shape[-1] != self.width:
            came = f"the module of {name} gives the shape {list(vectors.shape)}"
            raise ArgumentError(f"{came}, but must give vectors of width {self.width}")
        return self.projection(vectors.flatten(1, -2).sum(1) if vectors.ndim > 2 else vectors)


class Features(nn.Module):
    """Adds each feature's vector to the rows that it describes."""

    def __init__(self, tables: Tables, width: int) -> None:
        super().__init__()
        if not isinstance(tables, Mapping | None):
            raise ArgumentError(f"the features are {tables!r}, but must be like {{'genre': 20}}")
        self.names = tuple(tables or ())
        for name, table in (tables or {}).items():
            if not (isinstance(name, str) and name.isidentifier()):
                raise ArgumentError(f"a feature is named {name!r}, but needs a Python name")
            self.add_module(f"of_{name}", _Feature(name, table, width))

    def forward(self, x: Tensor, given: Any, prefix: str = "") -> Tensor:
        for name, feature in zip(self.names, self.children(), strict=True):
            x = x + feature(prefix + name, given[prefix + name]).to(x.dtype)
        return x

    def of_users(self, x: Tensor, given: Any, offsets: Tensor) -> Tensor:
        """Each user's go to all of their rows."""
        if not self.names:
            return x
        sequence, _, owned = locate(offsets, x.shape[0])
        return x + take(self(x.new_zeros(offsets.shape[0] - 1, x.shape[1]), given), sequence, owned)

    def axes(self, axis: str, prefix: str = "") -> list[tuple[str, str]]:
        return [(prefix + name, axis) for name in self.names]


def require_distinct(axes: list[tuple[str, str]]) -> None:
    names = [name for name, _ in axes]
    if twice := [name for name in names if names.count(name) > 1]:
        raise ArgumentError(f"two features have the name {twice[0]!r}")


def expect_features(shapes: Shapes, given: Any, axes: list[tuple[str, str]]) -> None:
    """`axes` has each feature's name, and what its first axis counts."""
    names = [name for name, _ in axes]
    if not isinstance(given, Mapping | None) or set(given or ()) != set(names):
        came = list(given) if isinstance(given, Mapping) else given
        raise ArgumentError(f"features has {came}, but the model needs a dict of {names}")
    for name, axis in axes:
        x = (given or {})[name]
        if not isinstance(x, Tensor):
            raise ArgumentError(f"{name} is of type {type(x).__name__}, but must be a Tensor")
        Shapes().expect(name, x, f"{axis} ...")
        shapes.expect_rows(name, x, axis)
