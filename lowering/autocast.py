"""Each op's autocast rule, applied before routing so that all routes see the same dtypes."""

import torch

from opsreg.registry import lists
from opsreg.registry.call import Arguments, is_float8, tensors_among
from opsreg.registry.entry import Entry


def cast(entry: Entry, arguments: Arguments) -> Arguments:
    """Like torch's own rules, this leaves float64, float8 and other devices' tensors alone."""
    eligible = {
        name: x
        for name, x in tensors_among(arguments).items()
        if lists.owner(name) in entry.tensors
        and x.is_floating_point()
        and x.dtype != torch.float64
        and not is_float8(x.dtype)
        and lists.owner(name) not in entry.keep_dtype + entry.mutates
        and torch.amp.is_autocast_available(x.device.type)
        and torch.is_autocast_enabled(x.device.type)
    }
    present = {x.dtype for x in eligible.values()}
    if not eligible or (entry.autocast == "promote" and len(present) == 1):
        return arguments
    dtype = torch.float32
    if entry.autocast == "lower":
        dtype = torch.get_autocast_dtype(next(iter(eligible.values())).device.type)
    return {**arguments, **{name: x.to(dtype) for name, x in eligible.items()}}
