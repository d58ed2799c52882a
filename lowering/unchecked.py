"""What becomes of bad values where the host does not read them first."""

import functools
from typing import Any

import torch
from torch import Tensor

from opsreg import _torch
from opsreg.kernels.jagged.spoil import poison, spoil
from opsreg.lowering import packing, validation
from opsreg.registry.call import Arguments, tensors_among
from opsreg.registry.entry import ENTRIES, Entry

_NO_LIMIT = 2**62


def _limited(entry: Entry, arguments: Arguments) -> list[tuple[Tensor, Any]]:
    return [
        (arguments[name], functools.reduce(torch.sym_min, [n for n, _ in limits] or [_NO_LIMIT]))
        for name, limits in entry.offsets_in(arguments).items()
    ]


def spoiled(entry: Entry, arguments: Arguments, results: Any) -> Any:
    """NaN in all of them, or the least integer, if any offsets fall or overrun."""
    if not (limited := _limited(entry, arguments)) or results is None:
        return results
    faults = (
        ((torch.cat([x.new_zeros(1), x]).diff() < 0) | (x.long() > most)).any()
        for x, most in limited
    )
    is_bad = functools.reduce(torch.logical_or, faults)
    return _torch.pytree.tree_map_only(Tensor, lambda x: x.where(~is_bad, poison(x.dtype)), results)


def spoiled_on_gpu(entry: Entry, arguments: Arguments, outputs: tuple[Tensor, ...]) -> Any:
    """The same, with no pass over outputs that are right."""
    if not (entry.is_flat and all(x.is_floating_point() and x.is_contiguous() for x in outputs)):
        return spoiled(entry, arguments, outputs)
    spoil(outputs, _limited(entry, arguments))
    return outputs


def checked_when_run(entry: Entry, arguments: Arguments) -> Arguments:
    """Traced arguments that are not ready until their values have passed the op's checks."""
    tensors = tensors_among(arguments)
    given, sizes, rest = packing.pack(arguments)
    zero = torch.ops.opsreg_private.check([x.detach() for x in given], sizes, entry.name, rest)
    read = [name for name in tensors if not entry.writes(name)]
    name = min(read, key=lambda name: tensors[name].is_floating_point())
    return {**arguments, name: tensors[name] + zero.to(tensors[name].dtype)}


def _check(tensors: list[Tensor], sizes: list[int], op: str, rest: str) -> Tensor:
    validation.check_values(ENTRIES[op], packing.unpack(tensors, sizes, rest))
    return _zero(tensors)


def _zero(tensors: list[Tensor], *_: Any) -> Tensor:
    return tensors[0].new_zeros((), dtype=torch.int32)


_library = torch.library.Library("opsreg_private", "FRAGMENT")
_library.define(
    "check(Tensor[] tensors, SymInt[] sizes, str op, str rest) -> Tensor",
    tags=(torch.Tag.cudagraph_unsafe,),
)
_library.impl("check", _check, "CompositeExplicitAutograd")
torch.library.register_fake("opsreg_private::check", _zero)
