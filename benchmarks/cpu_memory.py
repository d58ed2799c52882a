"""The peak memory of CPU attention on many short histories beside one of 4,000 tokens.

python -m benchmarks.cpu_memory training|compiled|packaged
"""

import argparse
import resource
import tempfile
import timeit
from functools import partial

import torch
from torch import Tensor
from torch.export import Dim

import opsreg
from opsreg.ops import hstu_attention, jagged_offsets

LONGEST = 4000


class Attention(torch.nn.Module):
    def forward(self, x: Tensor, offsets: Tensor) -> Tensor:
        return hstu_attention(x, x, x, offsets, max_len=LONGEST)


def training() -> str:
    offsets = jagged_offsets(torch.cat([torch.randint(1, 100, (200,)), torch.tensor([LONGEST])]))
    q, k, v = (torch.randn(int(offsets[-1]), 4, 128, requires_grad=True) for _ in range(3))
    seconds = timeit.timeit(
        lambda: hstu_attention(q, k, v, offsets, max_len=LONGEST).sum().backward(), number=1
    )
    return f"Both passes took {seconds:.1f} s"


@torch.no_grad()
def inference(*, packaged: bool) -> str:
    offsets = jagged_offsets(torch.tensor([LONGEST] + [20] * 500))
    model, args = Attention(), (torch.randn(int(offsets[-1]), 2, 8), offsets)
    run = torch.compile(model, fullgraph=True)
    with tempfile.TemporaryDirectory() as folder:
        if packaged:
            shapes = {0: Dim("tokens")}, {0: Dim("users") + 1}
            path = opsreg.export.package(model, args, f"{folder}/a.pt2", dynamic_shapes=shapes)
            run = opsreg.export.load(path)
        ours, eager = (min(timeit.repeat(partial(f, *args), number=1)) for f in (run, model))
    return f"It took {1e3 * ours:.0f} ms, and eager code {1e3 * eager:.0f} ms"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", choices=["training", "compiled", "packaged"])
    work = parser.parse_args().work
    torch.manual_seed(0)
    times = training() if work == "training" else inference(packaged=work == "packaged")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    print(f"{times}. The process peaked at {peak:.2f} GB.")
