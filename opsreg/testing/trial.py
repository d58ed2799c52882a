"""One route of one op on one sample, and the means to run it and hold it to the accuracy rule."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from opsreg import _torch, _triton, targets
from opsreg._torch.graphs import tensors_in
from opsreg.declare import Op, pin
from opsreg.lowering.validation import symbolic_outputs
from opsreg.lowering.wrapping import obstacles
from opsreg.lowering.wrapping.obstacles import Obstacle
from opsreg.registry.call import Arguments, Mode, describe, is_float8, tensors_among
from opsreg.registry.entry import REFERENCE, Entry, Kernel
from opsreg.registry.routing import is_eligible
from opsreg.registry.samples import Maker, draw
from opsreg.testing import precisions, simulation
from opsreg.testing.accuracy import NotRun, assert_accurate, require, same_values

Results = dict[str, Tensor]
Change = Callable[[Arguments], Arguments]

_DRAWS = 32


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
    frozen: frozenset[str] = frozenset()
    """The tensors that want no gradient."""

    @property
    def entry(self) -> Entry:
        return self.op._entry

    @property
    def simulated(self) -> bool:
        return self.on_triton and self.device == "cpu"

    @property
    def must_launch(self) -> bool:
        """Another route for a GPU may be a library's kernel."""
        return self.on_triton and any(
            x in self.route.lower() for x in ("triton", "gluon", "hopper")
        )

    @property
    def kernels(self) -> list[Kernel]:
        """The route's one, or none for the reference."""
        return [kernel for kernel in self.entry.kernels if kernel.name == self.route]

    @property
    def differentiable(self) -> bool:
        return not (self.inference or self.entry.mutates) and all(k.backward for k in self.kernels)

    def call(self, **arguments: Any) -> Any:
        return self.entry.call(self.op, arguments)

    def reference(self, **arguments: Any) -> Any:
        return self.entry.call(self.entry.reference, arguments)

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

    def obstacle(self, arguments: Arguments) -> Obstacle | None:
        """What keeps a wrapped route from being traced whole."""
        target = targets.named("sm90") if self.simulated else targets.of(torch.device(self.device))
        call = describe(self.leaves(arguments), target, "compile")
        wrapped = (kernel for kernel in self.kernels if kernel.is_wrapped)
        return next((obstacles.find(self.entry, kernel, call) for kernel in wrapped), None)

    def reads_values(self, arguments: Arguments) -> bool:
        """Whether an output's size depends on them."""
        outputs = tensors_in(symbolic_outputs(self.entry, arguments))
        return any(_torch.is_symbolic(size) for x in outputs for size in x.shape)

    def require_accepted(self, arguments: Arguments, what: str) -> None:
        if not self.accepts(arguments):
            raise NotRun(f"the route does not take {what}")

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
            if self.entry.writes(name):
                fresh[name] = x.new_empty_strided(x.shape, x.stride()).copy_(x)
            else:
                fresh[name] = x.detach().requires_grad_(
                    self.differentiable and has_arithmetic(x) and name not in self.frozen
                )
        return fresh

    def evaluate(
        self, function: Callable[..., Any], arguments: Arguments, *, summed: bool = False
    ) -> Results:
        """Outputs, written tensors and gradients. `summed` differentiates the outputs' sum."""
        given = self.leaves(arguments)
        outputs = tensors_in(function(**given))
        results = {f"output {n}": x.detach() for n, x in enumerate(outputs)}
        results |= self.entry.written(given)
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

    def run(
        self, arguments: Arguments, *, summed: bool = False, listing: list[Any] | None = None
    ) -> Results:
        """Evaluates the route, with NaN in every buffer that it allocates."""
        with self.routed() as launches, simulation.poisoned_memory():
            results = self.evaluate(self.call, arguments, summed=summed)
        if listing is not None:
            listing += launches
        produced = (x for name, x in results.items() if not name.startswith("the gradient"))
        has_input = not self.entry.mutates or all(
            x.numel() for x in tensors_among(arguments).values()
        )
        if self.must_launch and has_input and any(x.numel() for x in produced):
            require(launches, f"the kernel {self.route!r} launched nothing")
        return results

    def expected(self, arguments: Arguments, *, summed: bool = False) -> Results:
        with pin(REFERENCE):
            return self.evaluate(self.reference, arguments, summed=summed)

    def exact(self, arguments: Arguments, *, summed: bool = False) -> Results:
        """In float64, also where the reference casts to float32, unless that is its meaning."""
        plain = cache(partial(self.expected, widened(arguments), summed=summed))
        try:
            with precisions.Widening() as widening:
                wide = self.expected(widened(arguments), summed=summed)
        except (RuntimeError, TypeError):
            return plain()
        if not widening.has_widened:
            return wide
        try:
            plain()
        except RuntimeError:  # It multiplies what it has cast by what it has not.
            return wide
        return {n: wide[n] if _is_near(wide[n], x, 2**-12) else x for n, x in plain().items()}

    def standards(self, arguments: Arguments, *, summed: bool = False) -> tuple[Results, Results]:
        """The reference's results in the working dtype, and exactly.

        Where it overflows float16, the first are those of float16's digits in float32's range.
        """
        rounded, exact = (f(arguments, summed=summed) for f in (self.expected, self.exact))
        halves = (name for name, x in rounded.items() if x.dtype == torch.float16)
        if broken := [name for name in halves if not _is_near(rounded[name], exact[name], 2**-5)]:
            with precisions.Float16WithoutLimits():
                free = self.expected(widened(arguments, torch.float32), summed=summed)
            rounded |= {n: free[n].half() for n in broken if _is_near(free[n], exact[n], 2**-5)}
        return rounded, exact

    def assert_accurate(
        self,
        run: Callable[[Arguments], Results] | None = None,
        change: Change = dict,
        *,
        summed: bool = False,
    ) -> None:
        """Holds `run`, by default the eager route, to the accuracy rule on the changed sample."""
        self.compare(
            run or partial(self.run, summed=summed), partial(self.standards, summed=summed), change
        )

    def compare(
        self,
        run: Callable[[Arguments], Results],
        standards: Callable[[Arguments], tuple[Results, Results]],
        change: Change = dict,
        step: float | None = None,
    ) -> None:
        """The route runs once, and is judged once. Only the reference runs on other draws."""
        drawn = cache(lambda seed: standards(change(self.arguments(seed))))
        (rounded, exact), got = drawn(0), run(change(self.arguments()))
        require(got.keys() == rounded.keys(), f"got {list(got)}, not {list(rounded)}")

        def draws(name: str) -> list[tuple[Tensor, Tensor]]:
            return [(pair[0][name], pair[1][name]) for pair in map(drawn, range(_DRAWS))]

        for name, x in got.items():
            if self.route == REFERENCE and has_arithmetic(x) and x.shape == rounded[name].shape:
                is_its_own = ~x.isfinite() & same_values(x, rounded[name])  # It may overflow.
                x = exact[name].to(x.dtype).where(is_its_own, x)
            others = partial(draws, name)
            assert_accurate(x, rounded[name], exact[name], name, others=others, step=step)


def _is_near(x: Tensor, exact: Tensor, share: float) -> bool:
    if x.shape != exact.shape or not (x.is_floating_point() and x.numel()):
        return torch.equal(x, exact)
    largest = float(exact.double().nan_to_num(0, 0, 0).abs().max())
    return torch.allclose(x.double(), exact.double(), 0, share * largest, equal_nan=True)


def has_arithmetic(x: Tensor) -> bool:
    """A float8 input is taken as it is, and gets no gradient."""
    return x.is_floating_point() and not is_float8(x.dtype)


def upstream(output: Tensor, index: int) -> Tensor:
    """A fixed random gradient for an output, with values that every dtype holds exactly."""
    values = torch.randn(output.shape, generator=torch.Generator().manual_seed(1000 + index))
    return ((values * 32).round().clamp(-127, 127) / 32).to(output)


def widened(arguments: Arguments, dtype: torch.dtype = torch.float64) -> dict[str, Any]:
    return {
        name: x.to(dtype) if isinstance(x, Tensor) and has_arithmetic(x) else x
        for name, x in arguments.items()
    }
