"""Runs an op on `DTensor`s, by giving each rank the whole of every tensor."""

from collections.abc import Callable
from typing import Any

from opsreg import _torch
from opsreg._torch import subclasses
from opsreg.errors import ArgumentError
from opsreg.registry.call import Arguments
from opsreg.registry.entry import Entry


def replicated(entry: Entry, arguments: Arguments, run: Callable[[Entry, Arguments], Any]) -> Any:
    """Plain tensors among them are taken to be the same on every rank, as the results are."""
    from torch.distributed.tensor import DTensor, Replicate

    given = {name: x for name, x in arguments.items() if subclasses.is_distributed(x)}
    first = next(iter(given))
    mesh = given[first].device_mesh
    for name, x in given.items():
        if x.device_mesh != mesh:
            raise ArgumentError(f"{entry.name}: {name} and {first} must be on one device mesh")
        if name in entry.mutates and not all(one.is_replicate() for one in x.placements):
            raise ArgumentError(
                f"{entry.name}: {name} is written in place, so must be replicated, "
                f"but its placements are {x.placements}; pass its to_local()"
            )
    if entry.dropout and arguments[entry.dropout] and mesh.size() > 1:
        raise ArgumentError(
            f"{entry.name}: {entry.dropout} must be 0 for DTensors, "
            "since each rank would drop other elements of one result"
        )
    whole = {
        name: x.to_local() if name in entry.mutates else subclasses.waited(x.full_tensor())
        for name, x in given.items()
    }
    results = run(entry, {**arguments, **whole})

    def distributed(x: Any) -> Any:
        return x if x is None else DTensor.from_local(x, mesh, [Replicate()] * mesh.ndim)

    return _torch.pytree.tree_map(distributed, results)
