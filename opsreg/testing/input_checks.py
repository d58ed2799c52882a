"""Checks of what a route does with bad, poisoned or empty input."""

from collections.abc import Iterator
from contextlib import suppress

import torch
from torch import Tensor

from opsreg.declare import pin
from opsreg.errors import ArgumentError
from opsreg.lowering.validation import checked
from opsreg.registry import lists
from opsreg.registry.call import Arguments, tensors_among
from opsreg.registry.entry import REFERENCE
from opsreg.testing.accuracy import NotRun, require, same_values
from opsreg.testing.edges import is_valid
from opsreg.testing.trial import Trial


def bad_arguments(trial: Trial) -> None:
    """A wrong rank, size, dtype or device is refused by name, or else gives the right result."""
    for name, x in tensors_among(trial.arguments()).items():
        for how in _distortions(x):

            def change(arguments: Arguments, name: str = name, how: str = how) -> Arguments:
                return {**arguments, name: _distortions(arguments[name])[how]}

            arguments = change(trial.arguments())
            try:
                with pin(REFERENCE), checked():
                    trial.call(**trial.leaves(arguments))
            except ArgumentError as error:
                require(
                    lists.owner(name) in str(error),
                    f"the error for {name} {how} does not name it: {error}",
                )
            except (RuntimeError, IndexError, ValueError, TypeError) as error:
                require(
                    trial.entry.fake is None,
                    f"the fake accepts {name} {how}, which the reference refuses: {error}",
                )
                _require_refusal(trial, arguments, f"{name} {how}")
            else:
                if trial.route != REFERENCE and trial.accepts(arguments):
                    try:
                        trial.assert_accurate(change=change)
                    except NotRun:
                        raise
                    except Exception as error:
                        raise AssertionError(f"with {name} {how}, {error}") from error


def _distortions(x: Tensor) -> dict[str, Tensor]:
    distorted = {
        "with one axis more": x[..., None],
        "of another dtype": x.long() if x.is_floating_point() else x.float(),
    }
    if x.ndim and x.shape[-1] > 1:
        distorted["one element shorter"] = x[..., :-1]
    return distorted


def _require_refusal(trial: Trial, arguments: Arguments, what: str) -> None:
    if trial.route == REFERENCE or not trial.accepts(arguments):
        return
    with trial.routed(), suppress(ArgumentError):
        trial.call(**trial.leaves(arguments))
        raise AssertionError(
            f"the kernel accepts {what}, which the reference refuses; declare a fake that does too"
        )


def bad_offsets(trial: Trial) -> None:
    """Offsets that fall or overrun are named when checked, and otherwise give NaN, in bounds."""
    arguments = trial.arguments()
    if not (limits := trial.entry.offsets_in(arguments)):
        raise NotRun("the sample has no offsets")
    for name, own in limits.items():
        for offsets in _broken(arguments[name]):
            given = {**arguments, name: offsets}
            with trial.routed(), checked(False):
                results = trial.evaluate(trial.call, given)
            if (offsets.diff() < 0).any() or any((offsets > most).any() for most, _ in own):
                outputs = (x for n, x in results.items() if n.startswith("output"))
                require(
                    all(x.isnan().all() for x in outputs if x.is_floating_point()),
                    f"{name} = {offsets.tolist()} gives plausible numbers",
                )
                try:
                    with trial.routed(), checked():
                        trial.call(**trial.leaves(given))
                except ArgumentError:
                    continue
                raise AssertionError(f"{name} = {offsets.tolist()} passes the checked mode")


def _broken(offsets: Tensor) -> Iterator[Tensor]:
    yield offsets.flip(0)
    yield offsets * 3 + 1
    yield offsets - 5
    yield torch.where(torch.arange(len(offsets), device=offsets.device) == 1, 2**30, offsets)


def empty(trial: Trial) -> None:
    """With all-zero integer tensors, which packaging passes, every sequence is empty."""

    def zeroed(arguments: Arguments) -> Arguments:
        integers = {n: x for n, x in tensors_among(arguments).items() if not x.is_floating_point()}
        return {**arguments, **{name: torch.zeros_like(x) for name, x in integers.items()}}

    arguments = zeroed(trial.arguments())
    # All writes may go to one place, in any order.
    if (trial.entry.mutates and not trial.entry.jagged) or not is_valid(trial, arguments):
        with checked(False):
            trial.run(arguments)
    else:
        trial.assert_accurate(change=zeroed)


def leaks(trial: Trial) -> None:
    """NaN in one sequence, or outside all, changes only what other values there would change."""
    arguments = trial.arguments()
    bounds = {
        owner: [*arguments[name].tolist(), None]
        for name in _given_offsets(trial, arguments)
        for owner in trial.entry.jagged[name]
        if (x := arguments[owner]) is not None and x.ndim and x.is_floating_point()
    }
    if not bounds:
        raise NotRun("the sample has no offsets that divide floats")
    before = trial.run(arguments)
    for sequence in range(min(map(len, bounds.values()), default=1) - 1):
        own = {owner: slice(*ends[sequence : sequence + 2]) for owner, ends in bounds.items()}
        moved, poisoned = ({n: arguments[n].clone() for n in own} for _ in range(2))
        for owner, rows in own.items():
            moved[owner][rows] = 1.5 - 2 * moved[owner][rows]
            poisoned[owner][rows] = torch.nan
        moved, poisoned = trial.run(arguments | moved), trial.run(arguments | poisoned)
        for name, x in before.items():
            owner = name.removeprefix("the gradient of ")
            if x.ndim and (name.startswith("output") or owner in own):
                # By rows: a masked element is untouched by finite values, but not by NaN.
                unrelated = _rows(same_values(x, moved[name])).all(1)
                unrelated[own.get(owner, slice(0))] = False
                spoiled = ~_rows(same_values(x, poisoned[name])).all(1)
                require(
                    not (unrelated & spoiled).any(),
                    f"NaN in sequence {sequence} reaches other rows of {name}",
                )


def _rows(x: Tensor) -> Tensor:
    return x.unsqueeze(-1).flatten(1)


def _given_offsets(trial: Trial, arguments: Arguments) -> list[str]:
    return [name for name in trial.entry.jagged if arguments[name] is not None]
