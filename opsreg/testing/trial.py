"""One route of one op on one sample, and the means to run it and hold it to the accuracy rule."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from opsreg import _triton, targets
from opsreg.declare import Op, pin
from opsreg.lowering.validation import as_tuple
from opsreg.registry.call import Arguments, Mode, describe, tensors_among
from opsreg.registry.entry import REFERENCE, Entry
from opsreg.registry.routing import is_eligible
from opsreg.registry.samples import Maker, draw
from opsreg.testing import simulation
from opsreg.testing.accuracy import assert_accurate, require

Results = dict[str, Tensor]
Change = Callable[[Arguments], Arguments]

_DRAWS = (1, 8, 32)


@dataclass(frozen=True)
class Trial:
    op: Op[..., Any]
    route: str
    sample: int
    dtype: torch.dtype
    device: str
    on_triton: bool
    """Whether the route needs a GPU, and so on the CPU runs in the interpreter."""
    inference: bool = False

    @property
    def entry(self) -> Entry:
        return self.op._entry

    @property
    def simulated(self) -> bool:
        return self.on_triton and self.device == "cpu"

    @property
    def differentiable(self) -> bool:
        kernels = (k for k in self.entry.kernels if k.name == self.route)
        return not (self.inference or self.entry.mutates) and all(k.backward for k in kernels)

    def arguments(self, seed: int = 0) -> dict[str, Any]:
        return draw(self.entry, Maker(self.dtype, self.device, seed))[self.sample]

    def accepts(
        self, arguments: Arguments, mode: Mode = "eager", target: targets.Target | None = None
    ) -> bool:
        """Whether the route is eligible for `arguments`, with the gradients that `run` asks for."""
        if target is None and self.simulated:
            target = targets.INTERPRETER if mode == "eager" else targets.named("sm90")
        target = target or targets.of(torch.device(self.device))
        return is_eligible(self.entry, describe(self.leaves(arguments), target, mode), self.route)

    @contextmanager
    def routed(self) -> Iterator[list[simulation.Launch]]:
        """Pins the route and lists its launches."""
        launches: AbstractContextManager[list[simulation.Launch]] = nullcontext([])
        if self.on_triton and _triton.INSTALLED:
            launches = simulation.interpreted() if self.simulated else simulation.recorded()
        with pin(self.route, self.op), launches as listed:
            yield listed

    def leaves(self, arguments: Arguments) -> dict[str, Any]:
        """Arguments for one run, with the same layouts, that it may differentiate or write to."""
        fresh = dict(arguments)
        for name, x in tensors_among(arguments).items():
            if name in self.entry.mutates:
                fresh[name] = x.new_empty_strided(x.shape, x.stride()).copy_(x)
            else:
                fresh[name] = x.detach().requires_grad_(
                    self.differentiable and x.is_floating_point()
                )
        return fresh

    def evaluate(
        self, function: Callable[..., Any], arguments: Arguments, *, summed: bool = False
    ) -> Results:
        """Outputs, written tensors and gradients. `summed` differentiates the outputs' sum."""
        given = self.leaves(arguments)
        outputs = as_tuple(function(**given))
        results = {f"output {n}": x.detach() for n, x in enumerate(outputs)}
        results |= {name: given[name] for name in self.entry.mutates if given[name] is not None}
        inputs = {name: x for name, x in tensors_among(given).items() if x.requires_grad}
        pairs = [
            (x, x.new_ones(()).expand_as(x) if summed else upstream(x, n))
            for n, x in enumerate(outputs)
            if x.requires_grad
        ]
        if pairs:
            ends, upstreams = zip(*pairs, strict=True)
            grads = torch.autograd.grad(ends, [*inputs.values()], upstreams, materialize_grads=True)
            results |= {f"the gradient of {n}": g for n, g in zip(inputs, grads, strict=True)}
        return results

    def run(self, arguments: Arguments, *, summed: bool = False) -> Results:
        """Evaluates the route, with NaN in every buffer that it allocates."""
        with self.routed() as launches, simulation.poisoned_memory():
            results = self.evaluate(self.op, arguments, summed=summed)
        produced = (x for name, x in results.items() if not name.startswith("the gradient"))
        has_input = not self.entry.mutates or all(
            x.numel() for x in tensors_among(arguments).values()
        )
        if self.on_triton and has_input and any(x.numel() for x in produced):
            require(launches, f"the kernel {self.route!r} launched nothing")
        return results

    def expected(self, arguments: Arguments, *, summed: bool = False) -> Results:
        with pin(REFERENCE):
            return self.evaluate(self.entry.reference, arguments, summed=summed)

    def assert_accurate(
        self,
        run: Callable[[Arguments], Results] | None = None,
        change: Change = dict,
        *,
        summed: bool = False,
    ) -> None:
        """Holds `run`, by default the eager route, to the accuracy rule on the changed sample."""
        run = run or (lambda arguments: self.run(arguments, summed=summed))

        def results(arguments: Arguments) -> tuple[Results, Results, Results]:
            arguments = change(arguments)
            rounded = self.expected(arguments, summed=summed)
            exact = self.expected(widened(arguments), summed=summed)
            return run(arguments), rounded, exact

        self.compare(results, assert_accurate)

    def compare(
        self,
        results: Callable[[Arguments], tuple[Results, Results, Results]],
        rule: Callable[[Tensor, Tensor, Tensor, str], None],
    ) -> None:
        """Applies `rule` to each result of the route, of the reference, and of an exact one.

        On a tensor of a few elements the reference's error can be near zero by luck. So after a
        miss the rule is applied to several draws of the sample at once, the first among them.
        Through two norms, a mere other order of float32 sums misses on 8 up to 5% of the time.
        """
        draws: list[tuple[Results, Results, Results]] = []
        for count in _DRAWS:
            while len(draws) < count:
                draws.append(results(self.arguments(seed=len(draws))))
                got, rounded, _ = draws[-1]
                require(got.keys() == rounded.keys(), f"got {list(got)}, not {list(rounded)}")
                for name, x in got.items():
                    require(x.shape == rounded[name].shape, f"{name} has shape {list(x.shape)}")
            try:
                for name in got:
                    ours, plain, exact = (
                        torch.cat([one[n][name].flatten() for one in draws]) for n in range(3)
                    )
                    rule(ours, plain, exact, name)
                return
            except AssertionError:
                if count == _DRAWS[-1]:
                    raise


def upstream(output: Tensor, index: int) -> Tensor:
    """A fixed random gradient for an output, with values that every dtype holds exactly."""
    values = torch.randn(output.shape, generator=torch.Generator().manual_seed(1000 + index))
    return ((values * 32).round().clamp(-127, 127) / 32).to(output)


def widened(arguments: Arguments) -> dict[str, Any]:
    return {
        name: x.double() if isinstance(x, Tensor) and x.is_floating_point() else x
        for name, x in arguments.items()
    }
