"""A step of a decoder with a paged cache and experts: its report, `torch.compile`, and a package.

python examples/llm_decode.py
"""

import tempfile

import torch
from torch import Tensor, nn

import opsreg
from opsreg import ops

DEVICE, DTYPE = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
WIDTH, HEADS, KEY_HEADS, HEAD_WIDTH = 256, 8, 2, 64
EXPERTS, CHOICES, INNER = 16, 2, 128
PAGES, PAGE_SIZE, COLUMNS = 512, 16, 40


class Layer(nn.Module):
    """Writes the new tokens to the caches, attends, and runs the experts. It has no rotary step."""

    def __init__(self) -> None:
        super().__init__()
        self.first_norm, self.second_norm = nn.RMSNorm(WIDTH, 1e-6), nn.RMSNorm(WIDTH, 1e-6)
        self.qkv = nn.Linear(WIDTH, (HEADS + 2 * KEY_HEADS) * HEAD_WIDTH, bias=False)
        self.out = nn.Linear(HEADS * HEAD_WIDTH, WIDTH, bias=False)
        self.router = nn.Linear(WIDTH, EXPERTS, bias=False)
        self.gate_up = nn.Parameter(torch.randn(EXPERTS, 2 * INNER, WIDTH) * WIDTH**-0.5)
        self.down = nn.Parameter(torch.randn(EXPERTS, WIDTH, INNER) * INNER**-0.5)

    def forward(
        self, x: Tensor, keys: Tensor, values: Tensor, slots: Tensor,
        cu_seqlens_q: Tensor, seqused_k: Tensor, block_table: Tensor,
    ) -> Tensor:  # fmt: skip
        qkv = self.qkv(self.first_norm(x)).unflatten(1, (-1, HEAD_WIDTH))
        q, k, v = qkv.split([HEADS, KEY_HEADS, KEY_HEADS], dim=1)
        ops.paged_write(keys, values, k, v, slots)
        seen = ops.paged_attention(
            q, keys, values, cu_seqlens_q, seqused_k, block_table, causal=True
        )
        x = x + self.out(seen.flatten(1))
        y = self.second_norm(x)
        weights, indices = ops.topk_softmax(self.router(y), CHOICES, renormalize=True)
        return x + ops.moe_experts(y, indices, weights, self.gate_up, self.down)


def request(*sequences: tuple[int, int]) -> tuple[Tensor, ...]:
    """Random inputs for sequences of (cached, new) tokens, whose pages are shuffled."""
    cached, new = torch.tensor(sequences).T
    table = torch.randperm(PAGES)[: len(sequences) * COLUMNS].view(-1, COLUMNS)
    positions = [torch.arange(old, old + count) for old, count in sequences]
    slots = [
        pages[j // PAGE_SIZE] * PAGE_SIZE + j % PAGE_SIZE
        for pages, j in zip(table, positions, strict=True)
    ]
    floats = (
        torch.randn(int(new.sum()), WIDTH),
        *torch.randn(2, PAGES, PAGE_SIZE, KEY_HEADS, HEAD_WIDTH),
    )
    integers = torch.cat(slots), ops.jagged_offsets(new), cached + new, table
    return *(x.to(DEVICE, DTYPE, copy=True) for x in floats), *(
        x.to(DEVICE, torch.int32) for x in integers
    )


def build() -> tuple[nn.Module, tuple[Tensor, ...], object]:
    """Also for `opsreg report examples/llm_decode.py:build`."""
    tokens, batch = torch.export.Dim("tokens", max=8192), torch.export.Dim("batch", max=256)
    shapes = {0: tokens}, None, None, {0: tokens}, {0: batch + 1}, {0: batch}, {0: batch}
    layer = Layer().to(DEVICE, DTYPE).eval().requires_grad_(False)
    return layer, request((30, 1), (500, 1), (7, 3)), shapes


def distance(run: nn.Module, layer: nn.Module, args: tuple[Tensor, ...]) -> float:
    """The median over tokens, since rounding can tip a near tie to another expert."""
    got, expected = (model(*(x.clone() for x in args)).float() for model in (run, layer))
    return ((got - expected).norm(dim=1) / expected.norm(dim=1)).median().item()


def main() -> None:
    torch.manual_seed(0)
    layer, args, shapes = build()
    found = opsreg.coverage.report(layer, args, dynamic_shapes=shapes, target="sm90")
    for call in found.calls:
        print(call.decisions["export"])
    print(f"{len(found.graph_breaks)} graph breaks, {len(found.host_syncs)} reads from the device")

    print("Compiling and packaging, which takes a minute or two ...", flush=True)
    print(f"Compiled: {distance(torch.compile(layer, fullgraph=True), layer, args):.1e} from eager")
    with tempfile.TemporaryDirectory() as folder:
        path = opsreg.export.package(layer, args, f"{folder}/layer.pt2", dynamic_shapes=shapes)
        served = opsreg.export.load(path)
        for name, sequences in {
            "One decode": [(600, 1)],
            "Twelve decodes": [(50 * n, 1) for n in range(12)],
            "A prefill, a chunk and a decode": [(0, 100), (200, 64), (333, 1)],
        }.items():
            print(f"{name}: {distance(served, layer, request(*sequences)):.1e} from eager")


if __name__ == "__main__":
    main()
