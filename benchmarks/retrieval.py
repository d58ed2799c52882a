"""The sampled softmax and the search of a catalogue, beside compiled plain PyTorch."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks import batches, ways
from benchmarks.measure import Run, Workload, relative_error
from opsreg import ops

TEMPERATURE, CHECKED = 0.05, 512
PEERS = "compiled bmm", "compiled sum", "compiled topk"


def _compiled(function: Callable[..., Any], *args: Any) -> Run:
    torch.compiler.reset()
    return partial(torch.compile(function, fullgraph=True), *args)


def _plain_loss(dots_of: Any, queries: Tensor, items: Tensor, ids: Tensor) -> Tensor:
    logits = dots_of(queries, F.embedding(ids, items)).float() / TEMPERATURE
    negatives = logits[:, 1:].masked_fill(ids[:, 1:] == ids[:, :1], -torch.inf)
    return -torch.cat([logits[:, :1], negatives], 1).log_softmax(1)[:, 0]


def _by_product(queries: Tensor, rows: Tensor) -> Tensor:
    return torch.bmm(rows, queries[..., None])[..., 0]


def _by_sum(queries: Tensor, rows: Tensor) -> Tensor:
    return (rows * queries[:, None]).sum(2, dtype=torch.float32)


def _units(*shape: int) -> Tensor:
    return F.normalize(batches.rows(*shape).detach(), dim=1)


def loss(tokens: int, count: int, width: int, drawn: int, *, skewed: bool = False) -> Workload:
    queries, items = (_units(rows, width).requires_grad_() for rows in (tokens, count))
    chances = torch.rand(tokens, drawn + 1, device="cuda")
    ids = (count**chances - 1 if skewed else count * chances).long().clamp(0, count - 1)
    args = queries, items, ids[:, 0].contiguous(), ids[:, 1:].contiguous()
    with torch.no_grad():
        exact = _plain_loss(_by_sum, queries[:CHECKED].float(), items.float(), ids[:CHECKED])
    contenders = ways.of(partial(ops.sampled_softmax, temperature=TEMPERATURE), args)
    del contenders["compiled reference"]
    for name, dots_of in ("compiled bmm", _by_product), ("compiled sum", _by_sum):
        contenders[name] = partial(_compiled, partial(_plain_loss, dots_of), queries, items, ids)
    return Workload(
        contenders, lambda run: relative_error([run()[:CHECKED].detach()], [exact]), ("both",),
        lambda _: [queries, items], bytes_moved={"both": 2 * ids.numel() * width * 2},
    )  # fmt: skip


def search(users: int, count: int, width: int, k: int) -> Workload:
    args = _units(users, width), _units(count, width)
    exact = (args[0][:8].float() @ args[1].float().T).topk(k).values
    contenders = ways.of(lambda queries, items: ops.topk_items(queries, items, k), args)
    del contenders["compiled reference"]
    contenders["compiled topk"] = partial(_compiled, lambda x, y: (x @ y.T).topk(k), *args)
    return Workload(
        contenders, lambda run: relative_error([run()[0][:8]], [exact]), ("forward",),
        flops={"forward": 2 * users * count * width}, bytes_moved={"forward": args[1].nbytes},
    )  # fmt: skip


WORKLOADS = {
    "S1": partial(loss, 128_311, 100_000, 512, 128),
    "S1-skewed": partial(loss, 128_311, 1_000_000, 512, 128, skewed=True),
    "S1-narrow": partial(loss, 50_001, 3953, 50, 100),
    "T1": partial(search, 1024, 1_000_000, 256, 100),
    "T1-one": partial(search, 1, 5_000_003, 128, 10),
}
