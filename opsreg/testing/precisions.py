"""Runs a reference in other precisions than it asks for, to find what the rule compares with."""

from typing import Any

import torch

from opsreg._torch import graphs


class Widening(graphs.TorchDispatchMode):
    """Turns each cast to float32 into one to float64."""

    has_widened = False

    def __torch_dispatch__(self, f: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if f is torch.ops.aten.view.dtype:
            raise TypeError("it reads the bits of a float")
        return f(*map(self._wide, args), **{n: self._wide(x) for n, x in (kwargs or {}).items()})

    def _wide(self, x: Any) -> Any:
        self.has_widened |= x is torch.float32
        return torch.float64 if x is torch.float32 else x


class Float16WithoutLimits(graphs.TorchDispatchMode):
    """Rounds each float32 result to float16's digits, but not to its range."""

    def __torch_dispatch__(self, f: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        results = f(*args, **(kwargs or {}))
        for x in graphs.tensors_in(results) if graphs.makes_new_values(f) else ():
            if x.dtype == torch.float32:
                fraction, exponent = x.frexp()
                x.copy_(fraction.half().float().ldexp(exponent).where(x.isfinite(), x))
        return results
