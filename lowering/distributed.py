"""Runs an op on `DTensor`s. Each rank takes its part of a declared axis, or else the whole."""

from collections.abc import Callable
from functools import partial
from typing import Any

from opsreg import _torch
from opsreg._torch import dynamic, pytree, subclasses
from opsreg.errors import ArgumentError
from opsreg.lowering import validation
from opsreg.registry import lists
from opsreg.registry.call import Arguments, tensors_among
from opsreg.registry.entry import Axis, Entry


def run(entry: Entry, arguments: Arguments, body: Callable[[Entry, Arguments], Any]) -> Any:
    """Plain tensors among them are taken to be the same on every rank."""
    arguments = {**arguments, **validation.plain_numbers(entry, arguments)}
    validation.check_types(entry, arguments)
    given = {key: x for key, x in arguments.items() if subclasses.is_distributed(x)}
    mesh = _mesh_of(entry, given)
    is_sharded = [any(_is_shard(x.placements[n]) for x in given.values()) for n in range(mesh.ndim)]
    if entry.shards_as_reference and any(is_sharded):
        return entry.call(entry.reference, arguments)
    with _torch.unrecorded(), dynamic.dropping_symbols():
        wholes = validation.fake_outputs(entry, validation.stand_ins(arguments))
    axes: list[Axis | None] = []
    for n in range(mesh.ndim):
        free = [axis for axis in entry.axes if axis not in axes] if is_sharded[n] else []
        fitting = [axis for axis in free if _fits(entry, axis, arguments, wholes, mesh, n)]
        axes.append(max(fitting, key=lambda a: _in_place(a, given, n), default=None))
    _require_own_masks(entry, arguments, mesh, axes)

    own = {
        **arguments,
        **{k: _part(entry, k, arguments, mesh, axes) for k in tensors_among(arguments)},
    }
    for n, axis in enumerate(axes):
        own = localized(entry, axis, own, mesh.get_local_rank(n), mesh.size(n)) if axis else own
    results = []
    for number, pair in enumerate(
        zip(validation.outputs_of(entry, body(entry, own)), wholes, strict=True)
    ):
        dims = [axis.outputs[number] if axis else None for axis in axes]
        results.append(pytree.tree_map(partial(_joined, mesh, dims), *pair))
    return validation.as_result(entry, tuple(results))


def _part(entry: Entry, key: str, arguments: Arguments, mesh: Any, axes: list[Axis | None]) -> Any:
    """This rank's. Where ranks share a tensor and divide the work, their gradients add up."""
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    x, dims = arguments[key], [dims_of(axis, arguments).get(key) if axis else None for axis in axes]
    placements = [Replicate() if dim is None else Shard(dim) for dim in dims]
    if not subclasses.is_distributed(x):
        if {*dims} == {None} and not (any(axes) and x.requires_grad):
            return x
        x = DTensor.from_local(x, mesh, [Replicate()] * mesh.ndim)
    if not entry.writes(key):
        x = x.redistribute(mesh, placements)
    elif list(x.placements) != placements:
        raise ArgumentError(
            f"{entry.name}: {key} is written in place, so must be replicated or sharded on an "
            f"axis of the op's, but its placements are {x.placements}; pass its to_local()"
        )
    pairs = zip(axes, placements, strict=True)
    grads = [Partial() if axis and one.is_replicate() else one for axis, one in pairs]
    return subclasses.waited(x.to_local(grad_placements=grads))


def _joined(mesh: Any, dims: list[Any], x: Any, whole: Any) -> Any:
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    if x is None:
        return None
    others = {None: Replicate(), "sum": Partial()}
    placements = [others[dim] if dim in others else Shard(dim % x.ndim) for dim in dims]
    if not any(one.is_shard() for one in placements):
        return DTensor.from_local(x, mesh, placements)
    with _torch.unrecorded():
        strides = whole.new_empty(whole.shape).stride()
    return DTensor.from_local(x.contiguous(), mesh, placements, shape=whole.shape, stride=strides)


def dims_of(axis: Axis, arguments: Arguments) -> dict[str, int]:
    """Where each tensor has the axis. One that is broadcast along it does not."""
    named = {k: x for k, x in tensors_among(arguments).items() if lists.owner(k) in axis.dims}
    given = ((key, axis.dims[lists.owner(key)], x.ndim) for key, x in named.items())
    dims = {key: dim % ndim for key, dim, ndim in given if -ndim <= dim < ndim}
    return {
        key: dim for key, dim in dims.items() if not _torch.is_known(named[key].shape[dim] == 1)
    }


def sizes_of(axis: Axis, arguments: Arguments) -> list[Any]:
    sizes = [arguments[key].shape[dim] for key, dim in dims_of(axis, arguments).items()]
    return [*sizes, *([arguments[axis.count]] if axis.count else [])]


def localized(entry: Entry, axis: Axis, arguments: Arguments, rank: int, ranks: int) -> Any:
    """A rank's arguments, from those whose tensors are already its parts."""
    own = {**arguments, **({axis.count: arguments[axis.count] // ranks} if axis.count else {})}
    if axis.local is None:
        return own
    changes = axis.local(rank, ranks, **lists.nested(own))
    return own | lists.flattened(changes, entry.lists)


def _mesh_of(entry: Entry, given: dict[str, Any]) -> Any:
    first = next(iter(given))
    for key, x in given.items():
        if x.device_mesh != given[first].device_mesh:
            raise ArgumentError(f"{entry.name}: {key} and {first} must be on one device mesh")
    return given[first].device_mesh


def _is_shard(placement: Any) -> bool:
    return not (placement.is_replicate() or placement.is_partial())


def _fits(entry: Entry, axis: Axis, arguments: Arguments, wholes: Any, mesh: Any, n: int) -> bool:
    """Whether every rank gets a part, and the parts of all tensors correspond."""
    dims, sizes, ranks = dims_of(axis, arguments), sizes_of(axis, arguments), mesh.size(n)
    for key in entry.written(arguments):
        x = arguments[key]
        if not (
            key in dims and subclasses.is_distributed(x) and x.placements[n].is_shard(dims[key])
        ):
            return False
    if not sizes or all(size % ranks == 0 and size > 0 for size in sizes):
        return bool(sizes)
    for dim, whole in zip(axis.outputs, wholes, strict=True):
        sizes += [x.shape[dim] for x in pytree.tree_leaves(whole) if x is not None and dim != "sum"]
    is_regular = not (axis.local or axis.count) and all(size == sizes[0] for size in sizes)
    return is_regular and -(-sizes[0] // ranks) * (ranks - 1) < sizes[0]


def _in_place(axis: Axis, given: dict[str, Any], n: int) -> int:
    """How many bytes would not have to move."""
    placed = (
        given[k] for k, dim in dims_of(axis, given).items() if given[k].placements[n].is_shard(dim)
    )
    return sum(_torch.example_size(x.numel()) * x.itemsize for x in placed)


def _require_own_masks(entry: Entry, arguments: Arguments, mesh: Any, axes: list[Any]) -> None:
    is_repeated = any(axis is None and mesh.size(n) > 1 for n, axis in enumerate(axes))
    if entry.dropout and arguments[entry.dropout] and is_repeated:
        raise ArgumentError(
            f"{entry.name}: {entry.dropout} must be 0 unless the DTensors are sharded on an axis "
            "of the op's, since each rank would drop other elements of one result"
        )
