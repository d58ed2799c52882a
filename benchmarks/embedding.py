"""E1: a dynamic table beside a static one in plain PyTorch, which is given row numbers."""

import argparse
import itertools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opsreg.export import DeltaWriter
from opsreg.nn import DynamicEmbedding
from opsreg.tuning.timing import peak_mib, times_ms

LR, EPS, BATCHES = 0.01, 1e-8, 8

Work = Callable[[Tensor], Any]


def zipf(keys: int, count: int, exponent: float = 1.05) -> Tensor:
    """Row numbers. The popular ones lie all over the table."""
    cumulative = torch.arange(1, keys + 1, device="cuda").double().pow(-exponent).cumsum(0)
    draws = torch.rand(count, device="cuda", dtype=torch.float64) * cumulative[-1]
    ranks = torch.searchsorted(cumulative, draws).clamp(max=keys - 1)
    return torch.randperm(keys, device="cuda")[ranks]


def scattered(rows: Tensor) -> Tensor:
    return rows * 0x5851F42D4C957F2D + 0x14057B7EF767814F


class Static:
    def __init__(self, weight: Tensor, grad: Tensor) -> None:
        self.weight, self.grad, self.squares = weight, grad, weight.new_zeros(len(weight))

    def step_by_sparse_gradient(self, rows: Tensor) -> None:
        weight = self.weight.detach().requires_grad_()
        (grad,) = torch.autograd.grad(F.embedding(rows, weight, sparse=True), weight, self.grad)
        grad = grad.coalesce()
        self._apply(grad.indices()[0], grad.values())

    def step_by_index_add(self, rows: Tensor) -> None:
        self.weight.index_select(0, rows)
        unique, inverse = rows.unique(return_inverse=True)
        sums = self.grad.new_zeros(len(unique), self.grad.shape[1])
        self._apply(unique, sums.index_add_(0, inverse, self.grad))

    def _apply(self, rows: Tensor, grad: Tensor) -> None:
        self.squares[rows] = squares = self.squares[rows] + grad.square().mean(1)
        self.weight.index_add_(0, rows, grad * (-LR / (squares.sqrt() + EPS))[:, None])


def check(name: str, got: Tensor, expected: Tensor) -> None:
    if not (error := float((got - expected).abs().max() / expected.abs().max())) <= 1e-4:
        sys.exit(f"{name} is off by {error:.3g}")


def measured(name: str, work: Work, batches: Iterator[Tensor]) -> None:
    def run() -> None:
        work(next(batches))

    wall, gpu = times_ms(run)
    print(f"{name:44} {wall:8.3f} {gpu:8.3f} {peak_mib(run):6.0f}", flush=True)


def run(keys: int, count: int, dim: int) -> None:
    table = DynamicEmbedding(dim, keys * 8 // 5, lr=LR, eps=EPS, device="cuda")
    every, grad = torch.arange(keys, device="cuda"), torch.randn(count, dim, device="cuda")

    def insert(ids: Tensor) -> Tensor:
        first_rows = table(ids).detach()
        table.step()
        return first_rows

    static = Static(torch.cat([insert(scattered(part)) for part in every.split(2**20)]), grad)
    rows = [zipf(keys, count) for _ in range(BATCHES)]
    by_row, by_id = itertools.cycle(rows), itertools.cycle([scattered(x) for x in rows])

    def step(ids: Tensor) -> None:
        table(ids).backward(grad)
        table.step()

    steps = static.step_by_sparse_gradient, static.step_by_index_add
    for batch, static_step in zip(rows, steps, strict=False):
        static_step(batch)
        step(scattered(batch))
        check("a step", table.eval()(scattered(batch)), static.weight[batch])
        table.train()
    spare = sum(x.nbytes for x in table.buffers()) / table.counts().capacity - 4 * (dim + 1)
    print(f"{table.counts()}; {len(rows[0].unique()):,} distinct ids in a batch")
    print(f"{spare:.2f} bytes for each row beside its values and its optimizer's state")

    print(f"{'':44} {'wall ms':>8} {'GPU ms':>8} {'MiB':>6}")
    measured("static lookup, F.embedding", lambda x: F.embedding(x, static.weight), by_row)
    measured("static lookup, compiled", torch.compile(lambda x: static.weight[x]), by_row)
    measured("dynamic lookup", table.eval(), by_id)
    measured("static step, sparse gradient", steps[0], by_row)
    measured("static step, unique and index_add", steps[1], by_row)
    table.train()
    measured("dynamic step", step, by_id)
    with torch.autograd.set_multithreading_enabled(True):
        measured("dynamic step, waking autograd's thread", step, by_id)
    writer = DeltaWriter(table)
    measured("dynamic step, noting changes for a delta", step, by_id)
    del writer
    # Each batch's ids are new, so the table fills, and from then on evicts for every one.
    strangers = (ids + n for n, ids in enumerate(by_id, start=1))
    for ids in itertools.islice(strangers, 2 * keys // len(rows[0].unique())):
        insert(ids)
    measured("dynamic step, evicting for every id", step, strangers)


def sizes_given(module: str, doc: str, keys: int) -> tuple[int, int, int]:
    """The command line's keys, ids in a batch and width. It also names the GPU."""
    parser = argparse.ArgumentParser(f"python -m benchmarks.{module}", description=doc)
    for name, default in ("keys", keys), ("ids", 2**20), ("dim", 128):
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    if min(vars(options).values()) < 1:
        parser.error("each size must be at least 1")
    if not torch.cuda.is_available():
        parser.error("it needs an NVIDIA GPU")
    print(torch.cuda.get_device_name())
    return options.keys, options.ids, options.dim


def main() -> None:
    sizes = sizes_given("embedding", __doc__, 10**7)
    torch.manual_seed(0)
    # Waking autograd's thread would count against only the ways that use it.
    with torch.autograd.set_multithreading_enabled(False):
        run(*sizes)


if __name__ == "__main__":
    main()
