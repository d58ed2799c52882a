"""A Pairformer block: its report, `torch.compile`, and one package for every N.

python examples/pairformer.py
"""

import tempfile

import torch
from torch import Tensor, nn

import opsreg

ON_GPU = torch.cuda.is_available()
DEVICE, DTYPE = ("cuda", torch.bfloat16) if ON_GPU else ("cpu", torch.float32)
SIZES = (1, 37, 500, 1024) if ON_GPU else (1, 37, 64)
WIDTH, PAIR_WIDTH = 384, 128


def inputs(tokens: int) -> tuple[Tensor, Tensor, Tensor]:
    """A random single and pair, and a mask under which the last tenth is padding."""
    single = torch.randn(1, tokens, WIDTH, device=DEVICE, dtype=DTYPE)
    pair = torch.randn(1, tokens, tokens, PAIR_WIDTH, device=DEVICE, dtype=DTYPE)
    return single, pair, torch.arange(tokens, device=DEVICE)[None] < tokens - tokens // 10


def build() -> tuple[nn.Module, tuple[Tensor, ...], object]:
    """Also for `opsreg report examples/pairformer.py:build`."""
    block = opsreg.nn.PairformerBlock(WIDTH, PAIR_WIDTH).to(DEVICE, DTYPE).eval()
    n = torch.export.Dim("tokens", max=4096)
    return block, inputs(24), ({1: n}, {1: n, 2: n}, {1: n})


def distance(got: tuple[Tensor, ...], expected: tuple[Tensor, ...]) -> float:
    pairs = ((a.float(), b.float()) for a, b in zip(got, expected, strict=True))
    return torch.stack([(a - b).norm() / b.norm() for a, b in pairs]).max().item()


def main() -> None:
    block, args, shapes = build()
    found = opsreg.coverage.report(block, args, dynamic_shapes=shapes, target="sm90")
    for call in found.calls:
        print(f"{call.module or 'the block':14} {call.decisions['export']}")
    print(f"{len(found.graph_breaks)} graph breaks and {len(found.blockers)} export blockers")

    print("Compiling, which takes a minute or two ...", flush=True)
    single, pair = torch.compile(block, fullgraph=True)(*args)
    (single.sum() + pair.sum()).backward()
    gap = distance((single, pair), block(*args))
    print(f"Forward and backward have no graph break: {gap:.1e} from eager")

    print("Packaging, which takes as long ...", flush=True)
    with torch.no_grad(), tempfile.TemporaryDirectory() as folder:
        path = opsreg.export.package(block, args, f"{folder}/block.pt2", dynamic_shapes=shapes)
        served = opsreg.export.load(path)
        for tokens in SIZES:
            args = inputs(tokens)
            print(f"N = {tokens}: {distance(served(*args), block(*args)):.1e} from eager")


if __name__ == "__main__":
    main()
