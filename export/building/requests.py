"""Makes up a valid request of given sizes, from a manifest's rules and an example."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from opsreg.export.manifest import Input, Manifest, conditions
from opsreg.export.manifest.rules import Part, Rule
from opsreg.export.runtime.checks import on_host
from opsreg.export.runtime.padding import shape_at


def obeys(rules: Sequence[Rule], request: Mapping[str, Tensor], sizes: Mapping[str, int]) -> bool:
    values = on_host({name: request[name] for rule in rules for name in rule.inputs})
    return not any(rule.breach(values, sizes) for rule in rules)


def made(
    manifest: Manifest, example: Mapping[str, Tensor], sizes: Mapping[str, int]
) -> dict[str, Tensor] | None:
    """None if it finds none. An input that no rule names repeats the example's elements."""
    items = {item.name: item for item in manifest.tensors}
    is_linear = not any(None in item.shape for item in items.values())
    is_keyed = any(item.keys for item in items.values())  # No rule ties one key to another.
    if is_keyed or not is_linear or conditions.breach(manifest.conditions, sizes):
        return None
    shapes = {name: shape_at(item.shape, sizes) for name, item in items.items()}
    ruled = {name for rule in manifest.rules for name in rule.inputs}
    for share in (1, 1 / 2, 1 / 4, 1 / 16, 1 / 256, 0):
        request = {
            name: _integers(manifest, items[name], example[name], shapes[name], sizes, share)
            for name in ruled
        }
        if obeys(manifest.rules, request, sizes):
            break
    else:
        return None

    # Such integers may yet index an axis that has shrunk, and on a GPU that ends the process.
    axes = (zip(shapes[name], x.shape, strict=True) for name, x in example.items())
    shrunk = min((new for pairs in axes for new, old in pairs if new < old), default=None)
    for name in items.keys() - ruled:
        request[name] = x = _repeated(example[name], shapes[name])
        if shrunk is not None and x.dtype in (torch.int32, torch.int64) and x.numel():
            if shrunk == 0:
                return None
            x.clamp_(-shrunk, shrunk - 1)
    return {name: request[name] for name in items}


def _repeated(x: Tensor, shape: Sequence[int]) -> Tensor:
    if x.numel() == 0:
        return x.new_zeros(shape)
    for axis, size in sorted(enumerate(shape), key=lambda one: one[1] > x.shape[one[0]]):
        times = [math.ceil(size / n) if a == axis else 1 for a, n in enumerate(x.shape)]
        x = x.repeat(times).narrow(axis, 0, size) if x.numel() else x.new_zeros(shape)
    return x.clone(memory_format=torch.contiguous_format)


def _integers(
    manifest: Manifest,
    item: Input,
    example: Tensor,
    shape: list[int],
    sizes: Mapping[str, int],
    share: float,
) -> Tensor:
    """`share` shortens whatever lengths may be shortened."""

    def limits(part: Part, relations: tuple[str, ...]) -> list[int]:
        own = (r for r in manifest.rules if len(r.terms) == 1 and r.terms[0][0] == part)
        return [r.limit.at(sizes) // r.terms[0][1] for r in own if r.relation in relations]

    name, role, count = item.name, item.role or "", math.prod(shape)
    if role.startswith("offsets"):
        end = min(limits(Part(name, start=-1), ("<=", "==")), default=count - 1)
        x = _spread(0, int(share * max(end, 0)), count)
    elif totals := limits(Part(name, "sum"), ("==",)):
        x = _spread(0, totals[0], count + 1).diff()
    elif totals := limits(Part(name, "sum"), ("<=",)):
        x = _spread(0, int(share * max(min(totals), 0)), count + 1).diff()
    elif role.startswith("ids") and (highs := limits(Part(name), ("<=",))):
        x = _ids(max(limits(Part(name), (">=",)), default=0), min(highs), shape)
    else:
        x = (_repeated(example.cpu(), shape) * share).long()
    return x.reshape(shape).to(example.device, example.dtype).contiguous()


def _spread(low: int, high: int, count: int) -> Tensor:
    return torch.linspace(low, high, count, dtype=torch.float64).round().long()


def _ids(low: int, high: int, shape: list[int]) -> Tensor:
    """Distinct where they can be, since two writes to one row race."""
    count = math.prod(shape)
    if low == -1 and count > high + 1:  # Then -1 is no row. Each first column gets one first.
        x = torch.arange(count)
        return x.where(x <= high, -1).reshape(shape[::-1]).permute(*range(len(shape))[::-1])
    order = torch.randperm(count, generator=torch.Generator().manual_seed(0))
    return _spread(min(max(low, 0), high), high, count)[order]
