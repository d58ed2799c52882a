"""A segmented polynomial as one einsum for each path."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from opsreg.polynomials import Path, Polynomial

_ELEMENTS = "E"


def contracted(polynomial: Polynomial, inputs: Sequence[Tensor]) -> list[Tensor]:
    """Each input is a row for each element, or one vector for all. So is each output."""
    segments = {
        n: inputs[n].split([*map(math.prod, polynomial.inputs[n])], -1) for n in polynomial.read
    }
    sums: dict[tuple[int, int], Tensor] = {}
    for path in polynomial.paths:
        factors = []
        for factor in sorted(path.inputs, key=lambda x: math.prod(polynomial.shape(x))):
            x = segments[factor.operand][factor.segment]
            x = x.reshape((*x.shape[:-1], *polynomial.shape(factor)))
            factors.append((x, _ELEMENTS * (x.ndim > len(factor.subscripts)) + factor.subscripts))
        value, place = _path(polynomial, path, factors, inputs[0]), path.output[:2]
        sums[place] = sums[place] + value if place in sums else value

    outputs = []
    for operand, shapes in enumerate(polynomial.outputs, len(inputs)):
        batch = max(
            (x.shape[:-1] for key, x in sums.items() if key[0] == operand), key=len, default=()
        )
        zero = inputs[0].new_zeros(())
        parts = [
            sums.get((operand, n), zero).expand(*batch, math.prod(x)) for n, x in enumerate(shapes)
        ]
        outputs.append(torch.cat(parts, -1) if parts else zero.expand(0))
    return outputs


def _path(
    polynomial: Polynomial, path: Path, factors: list[tuple[Tensor, str]], like: Tensor
) -> Tensor:
    """The factors are taken one by one, since choosing an order would fix the batch's size."""
    extents, wanted = polynomial.extents(path), _ELEMENTS + path.output.subscripts
    if path.subscripts or not factors:
        value = torch.tensor(path.coefficients, dtype=like.dtype, device=like.device)
        value, letters = value.reshape([extents[x] for x in path.subscripts]), path.subscripts
    else:
        (first, letters), *factors = factors
        value = path.coefficients[0] * first
    for n, (x, own) in enumerate(factors):
        needed = wanted + "".join(later for _, later in factors[n + 1 :])
        kept = "".join(letter for letter in sorted({*letters, *own}) if letter in needed)
        value, letters = torch.einsum(f"{letters},{own}->{kept}", value, x), kept
    kept = "".join(letter for letter in wanted if letter in letters)
    value = torch.einsum(f"{letters}->{kept}", value) if kept != letters else value
    batch, shape = value.shape[: kept.count(_ELEMENTS)], polynomial.shape(path.output)
    if len(shape) > value.ndim - len(batch):  # A letter of the output alone is broadcast.
        value = value[(..., *(slice(None) if x in kept else None for x in wanted[1:]))]
    return value.expand((*batch, *shape)).reshape(*batch, math.prod(shape))
