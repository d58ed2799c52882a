"""AlphaFold 3's trunk of 48 blocks, beside the same weights on cuEquivariance's three functions."""

import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from benchmarks.measure import OURS, Run, Workload, relative_error
from benchmarks.pair import PEER, peers_library
from opsreg.nn import PairformerBlock

BLOCKS, CHECKED_BLOCKS, WIDTH, PAIR_WIDTH = 48, 2, 384, 128


def _multiplication(library: Any, own: Any, pair: Tensor, mask: Tensor) -> Tensor:
    weights = {name.replace(".", "_"): x for name, x in own.named_parameters()}
    return library.triangle_multiplicative_update(pair, own.direction, mask, **weights)


def _attention(library: Any, own: Any, pair: Tensor, mask: Tensor) -> Tensor:
    y = own.layer_norm(pair)
    q, k, v, gate = (own.mha[f"linear_{n}"](y).unflatten(3, (own.heads, -1)) for n in "qkvg")
    bias = own.linear(y).permute(0, 3, 1, 2)[:, None].float()
    seen = library.triangle_attention(
        *(x.transpose(2, 3) for x in (q, k, v)), bias, mask[:, :, None, None]
    )
    return own.mha["linear_o"]((gate.sigmoid() * seen.transpose(2, 3)).flatten(3))


def on(library: Any, block: Any, single: Tensor, pair: Tensor, mask: Tensor) -> tuple[Tensor, ...]:
    """`PairformerBlock`'s formula, as Boltz calls the library."""
    both, own = mask[:, :, None] & mask[:, None], block.attention
    for update in (block.tri_mul_out, block.tri_mul_in):
        pair = pair + _multiplication(library, update, pair, both.to(pair.dtype))
    pair = pair + _attention(library, block.tri_att_start, pair, both)
    pair = pair + _attention(library, block.tri_att_end, pair.transpose(1, 2), both).transpose(1, 2)
    pair = pair + block.transition_z(pair)
    weights = (x.weight for x in (own.proj_k, own.proj_v, own.proj_g, own.proj_o, own.proj_z[1]))
    single = single + library.attention_pair_bias(
        single, pair, mask, own.heads, own.norm_s.weight, own.norm_s.bias, own.proj_q.weight,
        own.proj_q.bias, *weights, w_ln_z=own.proj_z[0].weight, b_ln_z=own.proj_z[0].bias,
    )[0]  # fmt: skip
    return single + block.transition_s(single), pair


def trunk(n: int, device: str = "cuda") -> Workload:
    """One block is compiled for all. Training keeps only each block's inputs."""
    with torch.device(device):
        blocks = nn.ModuleList(PairformerBlock(WIDTH, PAIR_WIDTH, dropout=0) for _ in range(BLOCKS))
        given = torch.randn(1, n, WIDTH).bfloat16(), torch.randn(1, n, n, PAIR_WIDTH).bfloat16()
        blocks, mask = blocks.bfloat16(), torch.arange(n)[None] < n

    def run(step: Any, count: int = BLOCKS) -> tuple[Tensor, ...]:
        state = given
        for block in blocks[:count]:
            is_training = torch.is_grad_enabled()
            call = partial(checkpoint, step, use_reentrant=False) if is_training else step
            state = call(block, *state, mask)
        return state

    def peer() -> Run | None:
        library = peers_library()
        return library and partial(run, torch.compile(partial(on, library)))

    @torch.no_grad()
    def error(contender: Any) -> float:
        exact = [x.float() for x in given]
        for block in blocks[:CHECKED_BLOCKS]:
            exact = copy.deepcopy(block).float()(*exact, mask)
        return relative_error(contender(CHECKED_BLOCKS), exact)

    ours = PairformerBlock.forward
    contenders = {
        OURS: lambda: partial(run, ours),
        f"{OURS} compiled": lambda: partial(run, torch.compile(ours, fullgraph=True)),
        PEER: peer,
    }
    for x in given:
        x.requires_grad_()
    flops = 2 * BLOCKS * n * n * PAIR_WIDTH * (34 * PAIR_WIDTH + 6 * n)
    leaves, floors = [*blocks.parameters()], {"forward": flops, "both": 3 * flops}
    return Workload(contenders, error, ("forward", "both"), lambda run: leaves, floors)


WORKLOADS = {"Pairformer": partial(trunk, 384)}
