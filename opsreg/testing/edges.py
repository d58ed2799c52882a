"""Probes of the edges of a kernel's requirements, where it may claim more than it can do.

The requirements are asked, not read, so an op's own are probed as well as the stock ones.
"""

import bisect
import itertools
import math
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from opsreg import targets
from opsreg._torch.graphs import tensors_in
from opsreg.declare import pin
from opsreg.lowering import validation
from opsreg.lowering.autograd import KernelCall
from opsreg.lowering.wrapping.tape import TapedCall
from opsreg.registry.call import Arguments, tensors_among
from opsreg.registry.entry import REFERENCE
from opsreg.testing import compiler_checks, simulation
from opsreg.testing.accuracy import NotRun, identical, require
from opsreg.testing.trial import Change, Trial

_MOST_ELEMENTS = 2**22
_LARGEST_STEP = 256
_UNBOUNDED = 2**14 + 3
"""Where no requirement bounds the first tensor's last axis, it is tried past any usual tile."""
_FLOAT64_ERROR = 2**-36
"""With no wider type to compare in, this tells another order of sums from a float32 step."""
_FLOAT32_ERROR = 2**-16
"""For a reference that itself computes float64 in float32."""


def edge_sizes(trial: Trial) -> None:
    """The least and the greatest sizes that the requirements let through give right results."""
    if not (probes := list(_probes(trial))):
        raise NotRun("the requirements leave no other size to try")
    _assert_accurate_at(trial, probes)


def few_rows(trial: Trial) -> None:
    """A batch of one row, or of none, gives right results."""
    sample, resizing = trial.arguments(), _Resizing(_rows_of(trial), False)
    drawn: dict[int, Change] = {n: partial(resizing.drawn, new=n) for n in (0, 1)}
    fitting = {n: x for n, x in drawn.items() if _is_runnable(trial, x(sample))}
    if not fitting:
        raise NotRun("the op or the route takes no smaller first axis")
    _assert_accurate_at(trial, [(f"a first axis of {n}", x) for n, x in fitting.items()])


def many_rows(trial: Trial) -> None:
    """Past 2^31 contiguous elements the grid can launch, and its last programs stay in bounds.

    The tensors have no memory, so this also finds a launcher that waits for their values.
    """
    sample, old = trial.arguments(), _rows_of(trial)
    tensors, resizing = tensors_among(sample), _Resizing(old, False)
    largest = max(x.numel() for x in tensors.values() if old in x.shape)
    for rows in (old * (5 * 2**29 // largest), old * 2**16, old * 2**12):
        shapes = {name: resizing.shape(x, rows) for name, x in tensors.items()}
        if max(map(math.prod, shapes.values())) <= 2**40:
            given = sample | {n: tensors[n].new_empty(x, device="meta") for n, x in shapes.items()}
            if _fits(trial, given):
                break
    else:
        raise NotRun("the op or the route takes no long first axis")
    given = trial.leaves(given)
    wanted = tuple(name for name, x in tensors_among(given).items() if x.requires_grad)
    kind = TapedCall if trial.kernels[0].is_wrapped else KernelCall
    call = kind(trial.entry, trial.kernels[0], wanted, traced=False)
    try:
        with simulation.interpreted() as launches:
            if ends := [x for x in tensors_in(call(given)) if x.requires_grad]:
                leaves = [given[name] for name in wanted]
                torch.autograd.grad(ends, leaves, [*map(torch.empty_like, ends)], allow_unused=True)
    except NotRun:
        raise
    except Exception as error:
        is_traced = trial.accepts(sample, "compile") and not trial.obstacle(sample)
        if "meta tensor" in str(error).lower() and is_traced and not trial.reads_values(sample):
            raise AssertionError(f"it waits for the device, to read a value: {error}") from error
        if not isinstance(error.__cause__ or error, AssertionError):
            raise NotRun(f"it cannot run on tensors without memory: {error}") from error
        raise AssertionError(f"with a first axis of {rows:,}, {error}") from error
    if not launches:
        raise NotRun("it launches no Triton kernel")


def _rows_of(trial: Trial) -> int:
    """The size of the first axis of the first tensor that has one, which is taken for a batch."""
    sizes = (len(x) for x in tensors_among(trial.arguments()).values() if x.ndim)
    if (rows := next(sizes, 0)) < 2:
        raise NotRun("the sample's first axis is too short to tell from others")
    return rows


def _fits(trial: Trial, arguments: Arguments) -> bool:
    try:
        validation.fake_outputs(trial.entry, arguments)
    except ValueError:
        return False
    return trial.accepts(arguments)


def _is_runnable(trial: Trial, arguments: Arguments) -> bool:
    if not (is_valid(trial, arguments) and trial.accepts(arguments)):
        return False
    try:
        trial.expected(arguments)
    except (RuntimeError, IndexError, ZeroDivisionError):
        return False
    return True


def _assert_accurate_at(trial: Trial, probes: list[tuple[str, Change]]) -> None:
    for where, change in probes:
        try:
            trial.assert_accurate(change=change)
        except NotRun:
            raise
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
    is_narrowed = not all(map(identical, exact.values(), wide.exact(wide.arguments()).values()))
    share = _FLOAT32_ERROR if is_narrowed else _FLOAT64_ERROR
    for name, x in exact.items():
        scale = x.double().nan_to_num(0, 0, 0).abs().max().item() if x.numel() else 0
        require(
            torch.allclose(got[name].double(), x.double(), 0, share * scale, True),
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
            valid = [n for n in edges if is_valid(trial, resizing.drawn(sample, n))]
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


def is_valid(trial: Trial, arguments: Arguments) -> bool:
    try:
        validation.fake_outputs(trial.entry, arguments)
        validation.check_values(trial.entry, arguments)
    except ValueError:
        return False
    tensors = tensors_among(arguments)
    if trial.entry.asks_of_values or all(x.is_floating_point() for x in tensors.values()):
        return True
    try:  # An index may be out of range, which on a GPU would end every later case too.
        with pin(REFERENCE), torch.no_grad():
            trial.reference(
                **{**arguments, **{k: x.to("cpu", copy=True) for k, x in tensors.items()}}
            )
    except (IndexError, RuntimeError) as error:
        return not re.search("out of (bounds|range)", str(error))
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
