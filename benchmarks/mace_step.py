"""Checks a MACE model with random weights against e3nn's, and times its whole step on a GPU.

python -m benchmarks.mace_step {opsreg,cuequivariance,e3nn} [--atoms N] [--dtype float64]

It needs mace-torch, whose e3nn loads only under TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD=1.
"""

import argparse
from functools import partial
from typing import Any

import numpy
import torch
from torch import Tensor, nn

from opsreg.compat import cuequivariance
from opsreg.tuning.timing import peak_mib, times_ms

ELEMENTS, PRESENT, CUTOFF, DENSITY = 89, 4, 5.0, 0.09


def on_e3nn(channels: int) -> nn.Module:
    """The sizes of MACE-MP's medium model."""
    from e3nn import o3
    from mace import modules

    return modules.ScaleShiftMACE(
        r_max=CUTOFF,
        num_bessel=8,
        num_polynomial_cutoff=5,
        max_ell=3,
        interaction_cls_first=modules.RealAgnosticInteractionBlock,
        interaction_cls=modules.RealAgnosticResidualInteractionBlock,
        num_interactions=2,
        num_elements=ELEMENTS,
        hidden_irreps=o3.Irreps(f"{channels}x0e+{channels}x1o"),
        MLP_irreps=o3.Irreps("16x0e"),
        gate=nn.functional.silu,
        atomic_energies=numpy.zeros(ELEMENTS),
        avg_num_neighbors=40.0,
        atomic_numbers=[*range(1, ELEMENTS + 1)],
        correlation=3,
        atomic_inter_scale=1.0,
        atomic_inter_shift=0.0,
    )


def box(atoms: int) -> dict[str, Tensor]:
    positions = torch.rand(atoms, 3) * (atoms / DENSITY) ** (1 / 3)
    edges = (torch.cdist(positions, positions) < CUTOFF).fill_diagonal_(False).nonzero()
    return {
        "positions": positions,
        "edge_index": edges.T.contiguous(),
        "shifts": torch.zeros(len(edges), 3),
        "unit_shifts": torch.zeros(len(edges), 3),
        "cell": torch.zeros(3, 3),
        "node_attrs": torch.eye(ELEMENTS)[torch.randint(PRESENT, (atoms,))],
        "batch": torch.zeros(atoms, dtype=torch.long),
        "ptr": torch.tensor([0, atoms]),
        "head": torch.zeros(1, dtype=torch.long),
    }


def step(model: nn.Module, batch: dict[str, Tensor], training: bool) -> list[Any]:
    """The energy and the forces, and in training the gradient that passes through every layer."""
    model.zero_grad()
    out = model({name: x.detach() for name, x in batch.items()}, training=training)
    if not training:
        return [out["energy"], out["forces"]]
    (out["energy"].square().sum() / len(out["forces"]) + out["forces"].square().sum()).backward()
    gradient: Any = model.get_parameter("node_embedding.linear.weight").grad
    return [out["energy"].detach(), out["forces"].detach(), gradient.flatten()]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.mace_step", description=__doc__)
    parser.add_argument("library", choices=["opsreg", "cuequivariance", "e3nn"])
    parser.add_argument("--atoms", type=int, default=2000)
    parser.add_argument("--channels", type=int, default=128)
    parser.add_argument("--dtype", choices=["float32", "float64"], default="float32")
    options, device = parser.parse_args(), "cuda" if torch.cuda.is_available() else "cpu"
    if options.library == "opsreg":
        cuequivariance.install()
    from mace.cli.convert_e3nn_cueq import run as convert

    torch.set_default_dtype(getattr(torch, options.dtype))
    torch.manual_seed(0)
    model = base = on_e3nn(options.channels).to(device)
    batch = {name: x.to(device) for name, x in box(options.atoms).items()}
    if options.library != "e3nn":
        model = convert(base, device=device)
        pairs = zip(step(model, batch, True), step(base, batch, True), strict=True)
        errors = (f"{float((got - due).norm() / due.norm()):.1e}" for got, due in pairs)
        print("energy, forces and gradient differ from e3nn's by", *errors)
    for name, training in {"forces": False, "training": True}.items() if device == "cuda" else ():
        wall, gpu = times_ms(work := partial(step, model, batch, training))
        print(
            f"{name}: {wall:.2f} ms of wall time, {gpu:.2f} of GPU time, {peak_mib(work):,.0f} MiB"
        )


if __name__ == "__main__":
    main()
