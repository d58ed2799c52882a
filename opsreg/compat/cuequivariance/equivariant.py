"""The peer's equivariant modules. `method` is kept as an attribute, and routing decides."""

import re
import sys
from typing import Any

from torch import nn as torch_nn

from opsreg import nn
from opsreg.errors import OpsregError
from opsreg.ops.expect import one_of

_METHODS = "naive", "uniform_1d", "fused_tp", "indexed_linear"
_PEER = "cuequivariance_torch"


def install() -> None:
    """Has `import cuequivariance_torch` give this package. Call it before importing MACE."""
    ours = sys.modules[__package__]
    if sys.modules.get(_PEER) is not ours:
        if early := [name for name in ("mace", _PEER) if sys.modules.get(name)]:
            raise OpsregError(f"{early[0]} is already imported; call install() before that")
        sys.modules[_PEER] = ours


class _WithMethod(torch_nn.Module):
    """Takes `method` and `use_fallback` too. The coefficients in a checkpoint are passed over."""

    DEFAULT = "uniform_1d"

    def __init__(
        self,
        *args: Any,
        use_fallback: bool | None = None,
        method: str | None = None,
        **options: Any,
    ) -> None:
        chosen = method or ("naive" if use_fallback else self.DEFAULT)
        one_of("method", chosen, _METHODS)
        super().__init__(*args, **options)
        self.method = chosen

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:  # type: ignore[override]
        constant = re.compile(re.escape(prefix) + r"(f\.)?m\.graphs\.\d+\.graph\.c\d+")
        for key in [*filter(constant.fullmatch, state)]:
            del state[key]
        super()._load_from_state_dict(state, prefix, *rest)


class SegmentedPolynomial(_WithMethod, nn.SegmentedPolynomial):
    def __init__(
        self,
        polynomial: Any,
        method: str = "",
        math_dtype: Any = None,
        output_dtype_map: Any = None,
        name: str = "segmented_polynomial",
        options: Any = None,
    ) -> None:
        dtypes = {"math_dtype": math_dtype, "output_dtype_map": output_dtype_map}
        super().__init__(polynomial, method=method, **dtypes)

    @property
    def m(self) -> "SegmentedPolynomial":
        """The peer's implementation, which MACE asks for."""
        return self


class Linear(_WithMethod, nn.EquivariantLinear):
    DEFAULT = "naive"


class FullyConnectedTensorProduct(_WithMethod, nn.FullyConnectedTensorProduct):
    DEFAULT = "fused_tp"


class ChannelWiseTensorProduct(_WithMethod, nn.ChannelWiseTensorProduct):
    pass


class SymmetricContraction(_WithMethod, nn.SymmetricContraction):
    pass


class SphericalHarmonics(_WithMethod, nn.SphericalHarmonics):
    def __init__(
        self,
        ls: Any,
        normalize: bool = True,
        device: Any = None,
        math_dtype: Any = None,
        use_fallback: bool | None = None,
        method: str | None = None,
    ) -> None:
        options = {"math_dtype": math_dtype, "use_fallback": use_fallback, "method": method}
        super().__init__(ls, normalize, **options)


class Rotation(_WithMethod, nn.Rotation):
    def __init__(self, irreps: Any, *, device: Any = None, **options: Any) -> None:
        super().__init__(irreps, **options)


class TransposeIrrepsLayout(nn.TransposeIrrepsLayout):
    def __init__(
        self, irreps: Any, *, source: Any, target: Any, device: Any = None, use_fallback: Any = None
    ) -> None:
        super().__init__(irreps, source=source, target=target)
