"""Equivariant tensor products beside cuEquivariance, whose modules have the same signatures."""

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import opsreg
from benchmarks.measure import OURS, Run, Workload, relative_error
from benchmarks.pair import PEER
from opsreg.compat import cuequivariance
from opsreg.nn.equivariant.irreps import library

DEVICE, ELEMENTS, HARMONICS = "cuda", 89, "0e+1o+2e+3o"
_CHECKED = 2000


def _leaf(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.randn(shape, device=DEVICE, dtype=dtype, requires_grad=True)


def _irreps(text: str, channels: int = 1) -> Any:
    return channels * library().Irreps("O3", text)


def _workload(
    build: Callable[[Any], nn.Module],
    call: Callable[[nn.Module, int | None], Tensor],
    inputs: list[Tensor],
    moved: int,
) -> Workload:
    """`call` takes the first so many elements. `moved` is the bytes of its result."""
    ours = build(cuequivariance).to(DEVICE)

    def peer() -> Run | None:
        try:
            importlib.import_module("cuequivariance_ops_torch")
        except ImportError:
            return None
        theirs = build(importlib.import_module("cuequivariance_torch")).to(DEVICE)
        theirs.load_state_dict(ours.state_dict(), strict=False)
        return partial(call, theirs, None)

    @torch.no_grad()
    def error(run: Any) -> float:
        with opsreg.pin("reference"):
            expected = call(ours, _CHECKED)
        return relative_error([call(run.args[0], _CHECKED)], [expected.float()])

    def leaves(run: Any) -> list[Tensor]:
        return [*inputs, *run.args[0].parameters()]

    moved += sum(x.nbytes for x in (*inputs, *ours.parameters()))
    passes = {"forward": moved, "both": 3.0 * moved, "force": 8.0 * moved}
    contenders = {OURS: lambda: partial(call, ours, None), PEER: peer}
    return Workload(contenders, error, (*passes,), leaves, bytes_moved=passes, moving=len(inputs))


def convolution(
    features: str,
    dtype: torch.dtype = torch.float32,
    channels: int = 128,
    atoms: int = 3000,
    edges: int = 150_000,
) -> Workload:
    irreps = _irreps(features, channels), _irreps(HARMONICS), _irreps(HARMONICS, channels)
    descriptor = library().descriptors.channelwise_tensor_product(*irreps)
    polynomial = descriptor.flatten_coefficient_modes().squeeze_modes().polynomial
    w, x, y = (
        _leaf(rows, operand.size, dtype=dtype)
        for rows, operand in zip((edges, atoms, edges), polynomial.inputs, strict=True)
    )
    senders, receivers = torch.randint(atoms, (2, edges), device=DEVICE)
    senders = senders.sort().values

    def call(module: nn.Module, n: int | None) -> Tensor:
        own = [w, x, y] if n is None else [w[:n], x, y[:n]]
        return module(own, {1: senders[:n]}, {0: x}, {0: receivers[:n]})[0]

    def build(package: Any) -> nn.Module:
        return package.SegmentedPolynomial(polynomial, method="uniform_1d", math_dtype=dtype)

    return _workload(build, call, [w, x, y], atoms * polynomial.outputs[0].size * x.itemsize)


def contraction(features: str = "0e+1o", channels: int = 128, atoms: int = 10_000) -> Workload:
    irreps = _irreps(HARMONICS, channels), _irreps(features, channels)
    x = _leaf(atoms, irreps[0].dim)
    elements = torch.randint(ELEMENTS, (atoms,), device=DEVICE, dtype=torch.int32)

    def build(package: Any) -> nn.Module:
        options = {"layout": library().ir_mul, "original_mace": True, "dtype": torch.float32}
        return package.SymmetricContraction(*irreps, 3, ELEMENTS, **options)

    def call(module: nn.Module, n: int | None) -> Tensor:
        return module(x if n is None else x[:n], elements[:n])

    return _workload(build, call, [x], 4 * atoms * irreps[1].dim)


def linear(channels: int = 128, atoms: int = 10_000, classes: int = ELEMENTS) -> Workload:
    irreps = _irreps(HARMONICS, channels)
    x = _leaf(atoms, irreps.dim)
    elements = torch.randint(classes, (atoms,), device=DEVICE).sort().values

    def build(package: Any) -> nn.Module:
        options = {
            "weight_classes": classes,
            "method": "indexed_linear" if classes > 1 else "naive",
        }
        return package.Linear(irreps, irreps, layout=library().ir_mul, **options)

    def call(module: nn.Module, n: int | None) -> Tensor:
        return module(
            x if n is None else x[:n], weight_indices=elements[:n] if classes > 1 else None
        )

    return _workload(build, call, [x], x.nbytes)


def connected(features: str = "48x0e+10x1o+10x1e+48x0o", edges: int = 50_000) -> Workload:
    irreps = _irreps(features), _irreps("0e+1o+2e"), _irreps(features)

    def build(package: Any) -> nn.Module:
        options = {"layout": library().ir_mul, "shared_weights": False}
        return package.FullyConnectedTensorProduct(*irreps, **options)

    sizes = irreps[0].dim, irreps[1].dim, build(cuequivariance).weight_numel
    inputs = [_leaf(edges, size) for size in sizes]

    def call(module: nn.Module, n: int | None) -> Tensor:
        return module(*(x if n is None else x[:n] for x in inputs))

    return _workload(build, call, inputs, inputs[0].nbytes)


WORKLOADS: dict[str, Callable[[], Workload]] = {
    "Q1": partial(convolution, "0e+1o"),
    "Q2": partial(convolution, "0e+1o+2e"),
    "Q3": contraction,
    "Q4": linear,
    "Q5": connected,
    "Q6": partial(convolution, "0e+1o", torch.float64),
    "Q1-narrow": partial(convolution, "0e+1o", channels=32, atoms=9001, edges=300_007),
    "Q1-odd": partial(convolution, "0e+1o", channels=96, atoms=517, edges=41_003),
    "Q4-shared": partial(linear, 96, 7001, 1),
    "Q5-odd": partial(connected, "32x0e+6x1o+6x1e+32x0o", 70_001),
}
