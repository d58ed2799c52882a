"""Compares a Gluon kernel with TMA, a capped one and clusters when eager, compiled and packaged.

python -m benchmarks.carried
"""

import tempfile

import torch
from torch import Tensor

import opsreg
from benchmarks.products import product
from opsreg.tuning.timing import times_ms


class Product(torch.nn.Module):
    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        return product(a, b, 0.3)


def compare(route: str, folder: str) -> None:
    a, b = (torch.randn(rows, 2048, device="cuda", dtype=torch.bfloat16) for rows in (8000, 2048))
    model, shapes = Product(), ({0: torch.export.Dim("rows")}, None)
    torch.compiler.reset()
    with opsreg.pin(route, product):
        path = opsreg.export.package(model, (a, b), f"{folder}/{route}.pt2", dynamic_shapes=shapes)
        ways = {"eager": model, "compiled": torch.compile(model, fullgraph=True)}
        for way, run in (ways | {"packaged": opsreg.export.load(path)}).items():
            same = torch.equal(run(a, b), model(a, b))
            wall, gpu = times_ms(lambda run=run: run(a, b))
            print(f"{route:10} {way:9} {wall:8.4f} {gpu:8.4f} {same!s:>10}", flush=True)


if __name__ == "__main__":
    print(f"{torch.cuda.get_device_name()}\n{'':20} {'wall ms':>8} {'GPU ms':>8} {'same bits':>10}")
    with tempfile.TemporaryDirectory() as scratch:
        for name in ("gluon", "capped", "clustered"):
            compare(name, scratch)
