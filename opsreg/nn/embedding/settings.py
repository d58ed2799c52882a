"""The options of tables."""

import math
from dataclasses import dataclass
from numbers import Real

from opsreg.errors import ArgumentError
from opsreg.nn.embedding.layout import buckets_for, capacity_of
from opsreg.ops.embedding.update import check_settings, state_width
from opsreg.ops.expect import at_least, fits_int32, one_of

EVICTIONS = ("recency", "step", "frequency", "score")
_MOST_WAITING = 2**22


def check_budget(budget: object) -> None:
    if not (budget is None or (isinstance(budget, Real) and 0 <= float(budget) < math.inf)):
        raise ArgumentError(f"gpu_budget is {budget!r}, but must be a number of bytes, such as 4e9")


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
    gpu_budget: float | None
    admit_after: int
    admission_capacity: int | None
    max_age: int | None

    def __post_init__(self) -> None:
        sizes = [("dim", self.dim), *(("max_capacity", n) for n in self.max_capacities.values())]
        optional = ("initial_capacity", "admission_capacity", "max_age")
        sizes += [(name, n) for name in optional if (n := getattr(self, name)) is not None]
        sizes.append(("admit_after", self.admit_after))
        for name, size in sizes:
            if not hasattr(size, "__index__"):
                raise ArgumentError(f"{name} is {size!r}, but must be an integer")
            at_least(name, size, 1)
        at_least("the number of tables", len(self.max_capacities), 1)
        check_budget(self.gpu_budget)
        for name in ("admit_after", "admission_capacity", "max_age"):
            fits_int32(name, getattr(self, name) or 0)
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
    def counting_buckets(self) -> int:
        """Of the ids that wait for admission."""
        default = min(sum(self.max_capacities.values()), _MOST_WAITING)
        return buckets_for(int(self.admission_capacity or default))

    @property
    def bound(self) -> float:
        default = max(self.max_capacities.values()) ** -0.5
        return float(default if self.init_bound is None else self.init_bound)
