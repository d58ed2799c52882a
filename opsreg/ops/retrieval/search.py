"""The search of retrieval."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opsreg.declare import op
from opsreg.kernels.retrieval import ranks
from opsreg.kernels.retrieval import search as kernel
from opsreg.ops.expect import FLOATS, KERNEL_FLOATS, Shapes, at_least, fits_int32
from opsreg.ops.ranges import wide
from opsreg.registry.requirements import Requirement, dtypes, gpu, on_cpu


@op("opsreg::topk_items", autocast="lower", keep_dtype=("scales", "bias"))
def topk_items(
    queries: Tensor,
    items: Tensor,
    k: int,
    scales: Tensor | None = None,
    bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The k greatest scores of each of `queries` [B, D] in float32, and their rows of `items`.

    Row i of `items` [N, D] scores query · items[i] · `scales`[i] + `bias`[i]. Both results are
    [B, k], from the greatest down, and a tie goes to the earlier row. A bias of -∞ hides its item.
    Where fewer than k are left, the rest are -∞ and -1.
    """
    scores = F.pad(kernel.scores_of(queries, items, scales, bias), (0, k), value=-torch.inf)
    rows = scores.sort(dim=1, descending=True, stable=True).indices[:, :k]
    best = scores.gather(1, rows).contiguous()
    return best, rows.masked_fill(best == -torch.inf, -1).contiguous()


@topk_items.fake
def _(queries: Tensor, items: Tensor, k: int, **rest: Any) -> tuple[Tensor, Tensor]:
    shapes = Shapes()
    shapes.expect("queries", queries, "users width", FLOATS)
    shapes.expect("items", items, "items width", "queries")
    for name in ("scales", "bias"):
        shapes.expect(name, rest[name], "items", FLOATS)
    at_least("k", k, 1)
    at_least("the number of items", shapes["items"], 1)
    fits_int32("the number of items", shapes["items"] + 64)
    dtypes = wide(queries.dtype), torch.int64
    scores, rows = (queries.new_empty(shapes["users"], k, dtype=dtype) for dtype in dtypes)
    return scores, rows


_FIXED = Requirement(
    lambda call: call.mode == "eager" or not isinstance(call["items"].shape[0], torch.SymInt),
    "it needs a fixed number of items",
)
_SHARED: dict[str, Any] = {"backward": ranks.backward, "saves": ("chosen",)}
topk_items.kernel("blocks", requires=[on_cpu(), dtypes(*KERNEL_FLOATS), _FIXED], **_SHARED)(
    kernel.by_blocks
)
topk_items.kernel("triton", requires=[gpu(), dtypes(*KERNEL_FLOATS)], replay=True, **_SHARED)(
    kernel.forward
)


@topk_items.samples
def _(make: Any) -> Iterator[Any]:
    hidden = make(300).masked_fill(make.randint(0, 3, (300,)) == 0, -torch.inf)
    yield make(5, 50), make(300, 50), 3, make(300), hidden
    yield make(70, 8).round(), make(200, 8).round(), 2
    yield make(2, 136), make(5, 136), 70
    yield make(0, 8), make(3, 8), 1


@topk_items.workloads
def _(make: Any) -> Iterator[Any]:
    for users, count, width, k in (3, 2_000_000, 128, 100), (500, 300_000, 256, 10):
        yield make(users, width).detach(), make(count, width).detach(), k


@topk_items.flops
def _(queries: Tensor, items: Tensor, **_: Any) -> float:
    return 2 * queries.numel() * items.shape[0]
