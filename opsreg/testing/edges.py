"""Probes of the edges of a kernel's requirements, where it may claim more than it can do.

The requirements are asked, not read, so an op's own are probed as well as the stock ones.
"""

import bisect
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from opsreg import targets
from opsreg.lowering import validation
from opsreg.registry.call import Arguments, tensors_among
from opsreg.testing import compiler_checks
from opsreg.testing.accuracy import require
from opsreg.testing.trial import Change, Trial

_MOST_ELEMENTS = 2**22
_LARGEST_STEP = 256
_UNBOUNDED = 2**14 + 3
"""Where no requirement bounds the first tensor's last axis, it is tried past any usual tile."""
_FLOAT64_ERROR = 2**-36
"""With no wider type to compare in, this tells another order of sums from a float32 step."""


def edge_sizes(trial: Trial) -> None:
    """The least and the greatest sizes that the requirements let through give right results."""
    for where, change in _probes(trial):
        try:
            trial.assert_accurate(change=change)
        except Exception as error:
            raise AssertionError(f"the requirements accept {where}, but there {error}") from error


def edge_builds(trial: Trial) -> None:
    """Those sizes build within shared memory, and so does the oldest card that is accepted."""
    cards = (
        name
        for name in targets.GPUS
        if trial.accepts(trial.arguments(), target=targets.named(name))
    )
    for card in itertools.islice(cards, 1):
        unchanged: Change = dict
        for where, change in [("the sample", unchanged), *_probes(trial)]:
            try:
                compiler_checks.build(trial, change(trial.arguments()), card)
            except Exception as error:
                raise AssertionError(
                    f"the requirements accept {where} on {card}, but {error}"
                ) from error


def float64(trial: Trial) -> None:
    """A kernel that accepts float64 computes in it."""
    wide = replace(trial, dtype=torch.float64)
    got, exact = wide.run(wide.arguments()), wide.expected(wide.arguments())
    for name, x in exact.items():
        scale = x.double().nan_to_num(0, 0, 0).abs().max().item() if x.numel() else 0
        require(
            torch.allclose(got[name].double(), x.double(), 0, _FLOAT64_ERROR * scale, True),
            f"the requirements accept float64, but there {name} is less exact; add opsreg.dtypes",
        )


def _probes(trial: Trial) -> Iterator[tuple[str, Change]]:
    """For each size in the sample. Axes of one size, or else its multiples too, change together."""
    sample = trial.arguments()
    tensors = tensors_among(sample)
    fixed = {len(x) for name in trial.entry.jagged if (x := sample[name]) is not None}
    axes = {
        size: f"{name}.shape[{dim}]"
        for name, x in reversed(tensors.items())
        for dim, size in enumerate(x.shape)
        if size > 1 and size not in fixed
    }
    first = next(iter(tensors.values()))
    for size, axis in axes.items():
        is_last = first.shape[-1:] == (size,) and not (trial.entry.jagged and first.ndim == 1)
        for multiples in (False, True):
            resizing = _Resizing(size, multiples)
            edges = [
                n for n in _edges(partial(_accepts, trial, sample, resizing), is_last) if n != size
            ]
            valid = [n for n in edges if _is_valid(trial, resizing.drawn(sample, n))]
            yield from ((f"{axis} = {n}", partial(resizing.drawn, new=n)) for n in valid)
            if valid or not edges:
                break


def _accepts(trial: Trial, sample: Arguments, resizing: "_Resizing", new: int) -> bool | None:
    """Whether the route accepts that size, or None if it is too large to try."""
    tensors = tensors_among(sample)
    shapes = {name: resizing.shape(x, new) for name, x in tensors.items()}
    if sum(map(math.prod, shapes.values())) > _MOST_ELEMENTS:
        return None
    empty = {name: x.new_empty(shapes[name], device="meta") for name, x in tensors.items()}
    return trial.accepts({**sample, **empty})


def _edges(accepts: Callable[[int], bool | None], is_last: bool) -> list[int]:
    """Of the accepted sizes, taken to be evenly spaced: the least, the third and the greatest."""
    found = list(itertools.islice(filter(accepts, range(1, 2 * _LARGEST_STEP + 1)), 2))
    if len(found) < 2:
        return found
    sizes = range(found[0], _MOST_ELEMENTS + 2 * _LARGEST_STEP, found[1] - found[0])
    end = bisect.bisect(sizes, False, key=lambda size: not accepts(size))
    is_bounded = accepts(sizes[end]) is False
    if found == [1, 2] and not (is_bounded or is_last):
        return []
    greatest = sizes[end - 1] if is_bounded else sizes[min(_UNBOUNDED // sizes.step - 1, end - 1)]
    least = [found[0], *([sizes[2]] if sizes.step > 1 else [])]
    return list(dict.fromkeys(filter(accepts, [*least, *[greatest] * (is_bounded or is_last)])))


def _is_valid(trial: Trial, arguments: Arguments) -> bool:
    try:
        validation.fake_outputs(trial.entry, arguments)
        validation.check_values(trial.entry, arguments)
    except ValueError:
        return False
    return True


class _Resizing(NamedTuple):
    old: int
    multiples: bool

    def shape(self, x: Tensor, new: int) -> list[int]:
        tied = (n == self.old or (self.multiples and n % self.old == 0) for n in x.shape)
        return [n // self.old * new if tie else n for n, tie in zip(x.shape, tied, strict=True)]

    def drawn(self, arguments: Arguments, new: int) -> Arguments:
        """New values are drawn from a tensor's own, which keeps them in the op's domain."""
        resized, generator = dict(arguments), torch.Generator().manual_seed(new)
        for name, x in tensors_among(arguments).items():
            if (shape := self.shape(x, new)) != list(x.shape):
                picks = torch.randint(x.numel(), shape, generator=generator)
                resized[name] = x.flatten()[picks.to(x.device)]
        return resized
