"""One configuration for Meta's production layer, Meta's research layer and NVIDIA's layer."""

from dataclasses import dataclass
from typing import Any, Self

from opsreg.ops.expect import at_least, one_of, rate
from opsreg.ops.hstu.output import CONCATENATIONS


@dataclass(frozen=True, kw_only=True)
class HSTUConfig:
    """Start from `meta_production`, `meta_research` or `nvidia`, which take any other field too."""

    width: int
    heads: int
    qk_width: int
    v_width: int
    divisor: int
    """What attention is divided by. It is fixed, so a user's scores do not depend on the batch."""
    alpha: float | None = None
    """What scores are multiplied by. None is 1 / sqrt(qk_width)."""
    silu_all: bool = False
    affine_norms: bool = True
    group_norm: bool = False
    eps: float = 1e-6
    uvqk_bias: bool = True
    output_bias: bool = False
    concat_u: bool = False
    concat_attention: str | None = None
    dropout: float = 0.0
    context: int = 0
    window: int = 0
    target_group: int | None = None
    relative_positions: int = 0
    """If above 0, the layer learns a bias for each distance below this."""
    time_buckets: int = 0
    """If above 0, the layer learns a bias for this many sizes of time gap."""
    recompute: bool = True
    """Whether the kernels' backward projects again, which spares most of a layer's memory."""

    def __post_init__(self) -> None:
        for name in ("width", "heads", "qk_width", "v_width", "divisor", "target_group"):
            at_least(name, getattr(self, name), 1)
        for name in ("eps", "context", "window", "relative_positions", "time_buckets"):
            at_least(name, getattr(self, name), 0)
        rate("dropout", self.dropout)
        one_of("concat_attention", self.concat_attention, CONCATENATIONS)

    @classmethod
    def meta_production(cls, **fields: Any) -> Self:
        """The layer of Meta's `STUStack`."""
        preset: dict[str, Any] = {"concat_u": True, "concat_attention": "raw"}
        return cls(**preset | fields)

    @classmethod
    def meta_research(cls, *, divisor: int, **fields: Any) -> Self:
        """The paper's layer, with relative position and time bias. `divisor` is its N."""
        preset: dict[str, Any] = {"alpha": 1.0, "silu_all": True, "affine_norms": False}
        preset |= {"uvqk_bias": False, "output_bias": True}
        preset |= {"relative_positions": divisor, "time_buckets": 129}
        return cls(divisor=divisor, **preset | fields)

    @classmethod
    def nvidia(cls, **fields: Any) -> Self:
        """The layer of NVIDIA's ranking model."""
        preset: dict[str, Any] = {"silu_all": True, "eps": 1e-5, "target_group": 1}
        return cls(**preset | fields)
