"""Trains an equivariant potential on energies and forces, packages it, and runs dynamics from that.

python examples/potential.py [--steps N] [--dynamics N] [--output FILE]
"""

import argparse
from collections.abc import Callable
from pathlib import Path

import cuequivariance as cue
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.export import Dim

import opsreg
from opsreg.nn import (
    ChannelWiseTensorProduct,
    EquivariantLinear,
    SphericalHarmonics,
    SymmetricContraction,
)

CUTOFF, ELEMENTS, TIME_STEP = 2.0, 2, 0.005
Field = Callable[[Tensor, Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]
"""From positions, elements, senders and receivers, to each atom's energy and force."""


def envelope(lengths: Tensor) -> Tensor:
    """It falls smoothly to zero at the cutoff, so edges come and go with no jump in the energy."""
    return (1 - (lengths / CUTOFF).square()).clamp(min=0) ** 3


class Forces(nn.Module):
    """Subclasses give each atom's energy, and autograd the forces."""

    def energies(
        self, vectors: Tensor, elements: Tensor, senders: Tensor, receivers: Tensor
    ) -> Tensor:
        raise NotImplementedError

    def forward(
        self, positions: Tensor, elements: Tensor, senders: Tensor, receivers: Tensor
    ) -> tuple[Tensor, Tensor]:
        with torch.enable_grad():
            positions = positions.detach().requires_grad_()
            vectors = positions.index_select(0, senders) - positions.index_select(0, receivers)
            energies = self.energies(vectors, elements, senders, receivers)
            [slopes] = torch.autograd.grad(energies.sum(), positions, create_graph=self.training)
        return energies if self.training else energies.detach(), -slopes


class Formula(Forces):
    """The truth: Morse pairs, and a penalty on an atom whose neighbours are all on one side."""

    def energies(
        self, vectors: Tensor, elements: Tensor, senders: Tensor, receivers: Tensor
    ) -> Tensor:
        lengths, count = vectors.norm(dim=1), elements.shape[0]
        decay = torch.exp(2 * (1.3 + 0.05 * (elements[senders] + elements[receivers]) - lengths))
        pairs = (decay.square() - 2 * decay) * envelope(lengths)
        pulls = vectors.new_zeros(count, 3).index_add(
            0, receivers, vectors * envelope(lengths)[:, None]
        )
        return pairs.new_zeros(count).index_add(0, receivers, pairs) + 0.05 * pulls.square().sum(1)


class Potential(Forces):
    """One layer in the manner of MACE: a convolution over edges, then products of its results."""

    def __init__(self, channels: int = 16) -> None:
        super().__init__()
        harmonics, scalars = cue.Irreps("O3", "0e+1o+2e"), cue.Irreps("O3", f"{channels}x0e")
        layout = {"layout": "ir_mul"}
        self.embedding = nn.Embedding(ELEMENTS, channels)
        self.harmonics = SphericalHarmonics([0, 1, 2])
        self.convolution = ChannelWiseTensorProduct(
            scalars, harmonics, shared_weights=False, **layout
        )
        self.radial = nn.Sequential(
            nn.Linear(8, 32), nn.SiLU(), nn.Linear(32, self.convolution.weight_numel)
        )
        self.mixing = EquivariantLinear(self.convolution.irreps_out, channels * harmonics, **layout)
        self.contraction = SymmetricContraction(
            channels * harmonics, scalars, 2, ELEMENTS, **layout
        )
        self.readout = nn.Linear(channels, 1, bias=False)

    def energies(
        self, vectors: Tensor, elements: Tensor, senders: Tensor, receivers: Tensor
    ) -> Tensor:
        lengths = vectors.norm(dim=1, keepdim=True)
        basis = torch.cos(lengths * torch.arange(8, device=lengths.device) * (torch.pi / CUTOFF))
        features = self.convolution(
            self.embedding(elements),
            self.harmonics(vectors),
            self.radial(basis) * envelope(lengths),
            indices_1=senders,
            indices_out=receivers,
            size_out=elements.shape[0],
        )
        return self.readout(self.contraction(self.mixing(features) / 2, elements))[:, 0]


def edges(positions: Tensor) -> tuple[Tensor, Tensor]:
    near = (torch.cdist(positions, positions) < CUTOFF).fill_diagonal_(False)
    senders, receivers = near.nonzero().T.contiguous()
    return senders, receivers


def cluster(side: int, jitter: float, device: str) -> tuple[Tensor, Tensor]:
    """The positions and elements of a cube of atoms."""
    grid = 1.2 * torch.cartesian_prod(*[torch.arange(side, dtype=torch.float64)] * 3)
    positions = grid + jitter * torch.randn_like(grid)
    return positions.to(device), torch.randint(ELEMENTS, (len(grid),)).to(device)


def train(model: Potential, steps: int, device: str) -> None:
    optimizer, truth = torch.optim.Adam(model.parameters()), Formula().eval()
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=steps)
    for step in range(steps):
        positions, elements = cluster(3 + step % 2, 0.05 + 0.05 * (step % 3), device)
        batch = positions, elements, *edges(positions)
        (energies, forces), (true_energies, true_forces) = model(*batch), truth(*batch)
        loss = F.mse_loss(forces, true_forces) + F.mse_loss(energies.mean(), true_energies.mean())
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        if step % 100 == 0 or step == steps - 1:
            error = (forces.detach() - true_forces).norm() / true_forces.norm()
            print(f"step {step}: forces are off by {error:.1%}")
    model.eval()


def dynamics(field: Field, positions: Tensor, elements: Tensor, steps: int) -> tuple[float, range]:
    """Velocity Verlet. Gives the greatest drift of the energy per atom, and the counts of edges."""
    velocities, totals, counts = torch.zeros_like(positions), [], []
    for step in range(steps + 1):
        senders, receivers = edges(positions)
        energies, forces = field(positions, elements, senders, receivers)
        velocities = velocities + TIME_STEP / 2 * forces * (step > 0)
        totals.append(energies.mean() + velocities.square().sum(1).mean() / 2)
        counts.append(len(senders))
        velocities = velocities + TIME_STEP / 2 * forces
        positions = positions + TIME_STEP * velocities
    return float((torch.stack(totals) - totals[0]).abs().max()), range(min(counts), max(counts) + 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=600, help="of training")
    parser.add_argument("--dynamics", type=int, default=1000, help="steps of each simulation")
    parser.add_argument("--output", type=Path, default=Path("potential.pt2"))
    options, device = parser.parse_args(), "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    model = Potential().to(device, torch.float64)
    train(model, options.steps, device)

    positions, elements = cluster(3, 0.05, device)
    per_atom, per_edge = {0: Dim("atoms", min=1)}, {0: Dim("edges")}
    opsreg.export.package(
        model,
        (positions, elements, *edges(positions)),
        options.output,
        dynamic_shapes=(per_atom, per_atom, per_edge, per_edge),
    )
    for side in (3, 4):
        start = cluster(side, 0.05, device)
        for name, field in ("package", opsreg.export.load(options.output)), ("eager", model):
            drift, counts = dynamics(field, *start, options.dynamics)
            print(
                f"{name}: {side**3} atoms and {counts[0]} to {counts[-1]} edges, "
                f"energy per atom drifts by {drift:.3e}"
            )


if __name__ == "__main__":
    main()
