"""The options of tables."""

from dataclasses import dataclass

from opsreg.errors import ArgumentError
from opsreg.nn.embedding.layout import buckets_for, capacity_of
from opsreg.ops.embedding.update import check_settings, state_width
from opsreg.ops.expect import at_least, fits_int32, one_of

EVICTIONS = ("recency", "step", "frequency", "score")


@dataclass(frozen=True, kw_only=True)
class Settings:
    """`DynamicEmbedding` says what the fields mean."""

    dim: int
    max_capacities: dict[str, int]
    initial_capacity: int | None
    eviction: str
    optimizer: str
    eps: float
    betas: tuple[float, float]
    init_bound: float | None

    def __post_init__(self) -> None:
        sizes = [("dim", self.dim), *(("max_capacity", n) for n in self.max_capacities.values())]
        if self.initial_capacity is not None:
            sizes.append(("initial_capacity", self.initial_capacity))
        for name, size in sizes:
            if not hasattr(size, "__index__"):
                raise ArgumentError(f"{name} is {size!r}, but must be an integer")
            at_least(name, size, 1)
        at_least("the number of tables", len(self.max_capacities), 1)
        at_least("init_bound", self.init_bound, 0)
        fits_int32("max_capacity", sum(map(capacity_of, self.most_buckets)))
        one_of("eviction", self.eviction, EVICTIONS)
        check_settings(0, self.eps, self.betas)
        state_width(self.optimizer, self.dim)

    @property
    def most_buckets(self) -> tuple[int, ...]:
        return tuple(buckets_for(int(rows)) for rows in self.max_capacities.values())

    @property
    def first_buckets(self) -> tuple[int, ...]:
        wanted = self.initial_capacity and buckets_for(int(self.initial_capacity))
        return tuple(min(most, wanted or most) for most in self.most_buckets)

    @property
    def bound(self) -> float:
        default = max(self.max_capacities.values()) ** -0.5
        return float(default if self.init_bound is None else self.init_bound)
