"""Pads a request to larger sizes, and cuts the results back."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from opsreg import _torch
from opsreg.export.manifest import Input, Manifest, Shape
from opsreg.export.manifest.rules import Part
from opsreg.export.manifest.sizes import Size


def shape_at(shape: Shape, sizes: Mapping[str, int]) -> list[int]:
    return [size.at(sizes) for size in shape if size is not None]


def corner(x: Tensor, shape: Sequence[int]) -> Tensor:
    for axis, (size, whole) in enumerate(zip(shape, x.shape, strict=True)):
        if size != whole:
            x = x.narrow(axis, 0, size)
    return x


def filler(manifest: Manifest, item: Input) -> int | None:
    """What stands for nothing: 0, -1 where that is an id, and None for offsets' last value."""
    if (item.role or "").startswith("offsets"):
        return None
    own = (rule for rule in manifest.rules if rule.terms == ((Part(item.name), 1),))
    return -any(rule.relation == ">=" and rule.limit == Size(-1, {}) for rule in own)


def pad(rooms: Iterable[tuple[Tensor, Tensor, int | None]]) -> None:
    """Each is a padded tensor, what goes in its corner, and the `filler` of the rest."""
    by_dtype: dict[torch.dtype, list[tuple[Tensor, Tensor]]] = {}
    for room, x, fill in rooms:
        if room.shape != x.shape:
            if fill is None and x.numel():
                room.copy_(x[-1])
            else:
                room.fill_(fill or 0)
            room = corner(room, x.shape)
        by_dtype.setdefault(x.dtype, []).append((room, x))
    for pairs in by_dtype.values():
        if len(pairs) == 1:
            Tensor.copy_(*pairs[0])
        else:
            targets, sources = zip(*pairs, strict=True)
            _torch.copy_each(targets, sources)


def cut(manifest: Manifest, results: Sequence[Any], sizes: Mapping[str, int]) -> list[Any]:
    """Copies, since the next request overwrites a graph's results."""
    return [
        corner(x, shape_at(output.shape, sizes)).clone() if output.dtype else x
        for output, x in zip(manifest.outputs, results, strict=True)
    ]
