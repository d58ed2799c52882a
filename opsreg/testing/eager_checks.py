"""Checks of a route's results in eager mode. Each raises `AssertionError` on a fault."""

import itertools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy
import torch
from torch import Tensor

from opsreg import _torch
from opsreg._torch.graphs import tensors_in
from opsreg.declare import pin
from opsreg.launching import replay
from opsreg.lowering import autocast as autocast_rule
from opsreg.lowering.autograd import NEEDS_GRAD
from opsreg.lowering.validation import fake_outputs, symbolic_outputs
from opsreg.registry.call import Arguments, tensors_among
from opsreg.registry.entry import REFERENCE
from opsreg.registry.samples import Maker, draw
from opsreg.testing import simulation
from opsreg.testing.accuracy import NotRun, identical, require
from opsreg.testing.trial import Change, Results, Trial, has_arithmetic, upstream, widened


def accuracy(trial: Trial) -> None:
    """Values and gradients meet the accuracy rule, and every element is written.

    That holds in every configuration that an autotuner might choose.
    """
    launches: list[simulation.Launch] = []
    trial.assert_accurate(lambda arguments: trial.run(arguments, listing=launches))
    for number in range(1, max((x.configurations for x in launches), default=1)):
        with simulation.configuration(number), _noting(f"in its autotuner's configs[{number}]"):
            trial.assert_accurate()


def replays(trial: Trial) -> None:
    """Replays give the launcher's own results, also after calls of other sizes and layouts."""
    samples = draw(trial.entry, Maker(trial.dtype, trial.device))
    calls = [*samples, *(change(samples[0]) for change in _LAYOUTS.values())]
    calls = [arguments for arguments in calls if trial.accepts(arguments)]
    if trial.simulated:  # The interpreter is slow.
        calls = sorted(calls, key=lambda x: _elements(x) or math.inf)[:2]
    # On a GPU nothing may watch the launches, or they would not go straight to the binaries.
    routed = trial.routed() if trial.simulated else pin(trial.route, trial.op)
    with routed:
        with replay.suspended():
            expected = [trial.evaluate(trial.call, arguments) for arguments in calls]
        rounds = list(zip(calls, expected, strict=True)) * (2 if trial.simulated else 4)
        for arguments, due in rounds:
            for name, x in trial.evaluate(trial.call, arguments).items():
                require(_is_alike(x, due[name]), f"{name} differs when the launcher is replayed")


def _elements(arguments: Arguments) -> int:
    sizes = [x.numel() for x in tensors_among(arguments).values()]
    return sum(sizes) if all(sizes) else 0


def _is_alike(x: Tensor, due: Tensor) -> bool:
    """But for the order of sums by atomics."""
    if not (has_arithmetic(x) and x.numel()) or x.shape != due.shape:
        return identical(x, due)
    bound = 8 * torch.finfo(x.dtype).eps * float(due.nan_to_num(0, 0, 0).abs().max())
    return torch.allclose(x, due, 0, bound, equal_nan=True)


def fewer_gradients(trial: Trial) -> None:
    """So they do in inference, and where only some tensors want a gradient."""
    with torch.no_grad(), _noting("in inference"):
        replace(trial, inference=True).assert_accurate()
    given = tensors_among(trial.leaves(trial.arguments()))
    names = [name for name, x in given.items() if x.requires_grad]
    is_told = any(NEEDS_GRAD in k.forward_takes + k.backward_takes for k in trial.kernels)
    # Among these, each tensor is frozen beside each other that is not.
    for bit, value in itertools.product(range((len(names) - 1).bit_length() * is_told), (0, 1)):
        frozen = frozenset(name for n, name in enumerate(names) if (n >> bit) % 2 == value)
        with _noting(f"with no gradient for {', '.join(sorted(frozen))}"):
            replace(trial, frozen=frozen | trial.frozen).assert_accurate()


def other_floats(trial: Trial) -> None:
    """A float argument is read anew at each call, be it NumPy's."""
    arguments = trial.arguments()
    others = {
        name: numpy.float32(0.75 * x)
        for name, x in arguments.items()
        if isinstance(x, float) and name != trial.entry.dropout
    }
    plain = {name: float(x) for name, x in others.items()}
    trial.require_accepted(arguments | plain, "other values of its floats")
    trial.run(arguments)
    trial.assert_accurate(lambda given: trial.run({**given, **others}), lambda x: {**x, **plain})


def fake(trial: Trial) -> None:
    """The route's outputs have the fake's shapes, dtypes and strides."""
    whose = "the fake" if trial.entry.fake else "the reference"
    remedy = "; end both with .contiguous()" * (not trial.entry.fake)
    faking = symbolic_outputs if trial.reads_values(trial.arguments()) else fake_outputs
    for arguments in (
        trial.arguments(),
        *(change(trial.arguments()) for change in _LAYOUTS.values()),
    ):
        if not trial.accepts(arguments):
            continue
        faked = tensors_in(faking(trial.entry, trial.leaves(arguments)))
        with trial.routed():
            outputs = tensors_in(trial.call(**trial.leaves(arguments)))
        for index, (real, expected) in enumerate(zip(outputs, faked, strict=True)):
            if any(map(_torch.is_symbolic, expected.shape)):  # Its strides depend on data too.
                continue
            got, need = _layout(real), _layout(expected)
            require(got == need, f"output {index} is {got}, but {whose} gives {need}{remedy}")


def strides(trial: Trial) -> None:
    """Slices, transposes, misaligned storage and the stride-0 gradient of a sum are read right."""
    for name, change in _LAYOUTS.items():
        if trial.accepts(change(trial.arguments())):
            with _noting(f"with {name} inputs"):
                trial.assert_accurate(change=change)
    with _noting("with the gradient of a sum"):
        trial.assert_accurate(summed=True)


def overflow(trial: Trial) -> None:
    """Addresses past 2^31 elements are right. The gaps between rows are never touched."""
    arguments = trial.arguments()
    if (far := _far_apart(trial, arguments)) is arguments or not trial.accepts(far):
        raise NotRun("the route takes no matrix whose rows lie far apart")
    del far
    trial.assert_accurate(lambda arguments: trial.run(_far_apart(trial, arguments)))
    torch.cuda.empty_cache()  # Other test processes need the buffer's 11 GB.


def repeatable(trial: Trial) -> None:
    """Inputs stay as they were, and in deterministic mode results repeat bit for bit."""
    arguments = trial.arguments()
    with _deterministic():
        trial.require_accepted(arguments, "this call in deterministic mode")
        with trial.routed() as launches:
            first = trial.evaluate(trial.call, arguments)
            again = [
                trial.evaluate(trial.call, arguments) for _ in range(1 if trial.simulated else 9)
            ]
    require(
        not any(launch.uses_float_atomics for launch in launches),
        "it uses float atomics in deterministic mode; declare opsreg.atomic_gradients",
    )
    for name, x in tensors_among(trial.arguments()).items():
        require(identical(x, arguments[name]), f"it wrote to {name}, which the op does not mutate")
    for name, x in first.items():
        require(all(identical(x, other[name]) for other in again), f"{name} differs between runs")


def autocast(trial: Trial) -> None:
    """Under autocast the route gives the reference's dtypes, and gradients in the inputs' own."""
    dtype = torch.bfloat16 if trial.device == "cuda" else torch.float16
    arguments = trial.arguments()
    with torch.autocast(trial.device, dtype):
        trial.require_accepted(autocast_rule.cast(trial.entry, arguments), "what autocast gives")

    def under_autocast(**given: Any) -> Any:
        with torch.autocast(trial.device, dtype):
            return trial.call(**given)

    def run(arguments: Arguments) -> Results:
        with trial.routed():
            return trial.evaluate(under_autocast, arguments)

    def standards(arguments: Arguments) -> tuple[Results, Results]:
        with pin(REFERENCE):
            return trial.evaluate(under_autocast, arguments), trial.expected(arguments)

    # The gradient of a tensor that keeps float32 is still made from 16-bit values.
    trial.compare(run, standards, step=torch.finfo(dtype).eps)


def dropout(trial: Trial) -> None:
    """Dropout has the reference's rate and scaling, and the backward uses the forward's mask."""
    plain = trial.arguments()
    arguments = {**plain, str(trial.entry.dropout): 0.3}
    trial.require_accepted(arguments, "dropout")

    def output(seed: int, given: Arguments = arguments) -> Tensor:
        torch.manual_seed(seed)
        return tensors_in(trial.call(**given))[0]

    runs = 24
    with torch.random.fork_rng([torch.cuda.current_device()] if trial.device == "cuda" else []):
        with pin(REFERENCE):
            undropped = output(0, plain)
            variance = torch.stack([output(seed) for seed in range(runs)]).var(0).mean()
        with trial.routed():
            outputs = torch.stack([output(seed) for seed in range(runs)])
            ratio = outputs.var(0).mean() / variance
            require(
                0.75 < ratio < 1.33, f"the rate is off: the variance is {ratio:.2f} times its due"
            )
            bias = (outputs.mean(0) - undropped).square().mean() / (variance / runs)
            require(bias < 2, "the scaling is off: the mean is not the result without dropout")
            if trial.differentiable:
                _require_one_mask(trial, arguments, output)


def _require_one_mask(trial: Trial, arguments: Arguments, output: Any) -> None:
    """With the seed held, a small step along the gradient changes the loss as it predicts."""
    given = trial.leaves(arguments)
    inputs = {name: x for name, x in tensors_among(given).items() if x.requires_grad}
    y = output(0, given)
    weights = upstream(y, 0)
    grads = torch.autograd.grad(y, [*inputs.values()], weights, materialize_grads=True)
    for name, grad in zip(inputs, grads, strict=True):
        if grad.any():
            step = 0.01 * grad / grad.abs().max()
            ends = [output(0, {**arguments, name: arguments[name] + s}) for s in (step, -step)]
            measured, predicted = ((ends[0] - ends[1]) * weights).sum() / 2, (grad * step).sum()
            require(
                abs(measured - predicted) < 0.02 * predicted,
                f"the gradient of {name} is not that of the forward's dropout mask",
            )


def _layout(x: Tensor) -> str:
    strides = [
        s if size > 1 and x.numel() else "any" for size, s in zip(x.shape, x.stride(), strict=True)
    ]
    return f"{x.dtype}{list(x.shape)} with strides {strides}"


def _each_tensor(relayout: Any) -> Change:
    return lambda arguments: {
        name: relayout(x) if isinstance(x, Tensor) and x.ndim else x
        for name, x in arguments.items()
    }


def _sliced(x: Tensor) -> Tensor:
    wider = x.new_full((*x.shape[:-1], x.shape[-1] + 3), torch.nan if x.is_floating_point() else 1)
    return wider[..., 1:-2].copy_(x)


def _transposed(x: Tensor) -> Tensor:
    if x.ndim == 1:
        return x.repeat_interleave(2)[::2]
    backwards = list(range(x.ndim))[::-1]
    return x.permute(backwards).contiguous().permute(backwards)


_LAYOUTS = {"sliced": _each_tensor(_sliced), "transposed": _each_tensor(_transposed)}


def _far_apart(trial: Trial, arguments: Arguments) -> Arguments:
    """Views of one vast buffer, in which each matrix's last fifth lies past 2^31 elements."""
    matrices = {
        name: x
        for name, x in tensors_among(arguments).items()
        if x.dtype == trial.dtype and x.ndim > 1 and len(x) > 2 and not trial.entry.writes(name)
    }
    if not matrices:
        return arguments
    # Every stride is a multiple of a slot that holds one row of each, so no two rows overlap.
    slot = 16 * (sum(x[0].numel() for x in matrices.values()) // 16 + 1)
    first_far = {name: math.ceil(0.8 * (len(x) - 1)) for name, x in matrices.items()}
    steps = {name: slot * (2**31 // (slot * row) + 1) for name, row in first_far.items()}
    size = slot + max(steps[name] * (len(x) - 1) for name, x in matrices.items())
    buffer, offset, views = torch.empty(size, dtype=trial.dtype, device=trial.device), 0, {}
    for name, x in matrices.items():
        view = buffer.as_strided(x.shape, (steps[name], *x[0].contiguous().stride()), offset)
        views[name], offset = view.copy_(x), offset + x[0].numel()
    return {**arguments, **views}


@contextmanager
def _deterministic() -> Iterator[None]:
    before = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("warn")
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(before)


@contextmanager
def _noting(circumstance: str) -> Iterator[None]:
    try:
        yield
    except AssertionError as error:
        raise AssertionError(f"{circumstance}, {error}") from error


def spellings(trial: Trial) -> None:
    """Each spelling is the reference's function, so a rewrite changes no meaning."""
    arguments = widened(trial.arguments())
    expected = trial.expected(arguments)
    if not any(spelling.fits(trial.entry, arguments) for spelling in trial.entry.spellings):
        raise NotRun("no spelling takes this sample's arguments")
    for number, spelling in enumerate(trial.entry.spellings, start=1):
        if spelling.fits(trial.entry, arguments):
            got = trial.evaluate(lambda **given: spelling(given), arguments)  # noqa: B023
            for name, x in expected.items():
                # A spelling may go through float32, so it is held to that type's precision.
                bound = 2**-14 * x.nan_to_num(0, 0, 0).abs().max().item() if x.numel() else 0
                same = got[name].shape == x.shape and got[name].dtype == x.dtype
                require(
                    same and torch.allclose(got[name], x, 0, bound, equal_nan=True),
                    f"spelling {number} differs from the reference in {name}",
                )
