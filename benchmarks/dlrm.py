"""Times Meta's `DlrmHSTU` on its own Triton kernels, and then after `compat.meta.install()`.

It needs `generative_recommenders`, TorchRec and FBGEMM. The model is DLRMv3's, with smaller
tables. If FBGEMM is its build for CPUs, both contenders get our three jagged ops for it.
"""

import argparse
import sys
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest.mock import patch

import fbgemm_gpu
import torch
import torchrec
from generative_recommenders.common import HammerKernel
from generative_recommenders.dlrm_v3.configs import get_hstu_configs
from generative_recommenders.modules.dlrm_hstu import DlrmHSTU
from generative_recommenders.ops.triton import triton_hstu_attention as attention
from generative_recommenders.ops.triton import triton_hstu_preprocess_and_attention as stage

import opsreg
from benchmarks import batches
from benchmarks.measure import alone_ms, relative_error
from opsreg.ops.jagged import fbgemm

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
CONFIG, ROWS, LARGEST_ERROR = get_hstu_configs("streaming-100b"), 100_000, 0.03
TABLES = {"item": ["item_id", "item_candidate_id"], "user": ["user_id"]}
TABLES["category"] = ["item_category_id", "item_candidate_category_id"]
WORKS = {"train": (64, 4096, CONFIG.max_num_candidates), "serve": (16, 8192, 2048)}
"""The users, the longest history, and each user's candidates."""
_BROKEN = {"BLOCK_M": 32, "BLOCK_N": 128, "UNROLL": 4, "SEQUENCE_PARALLEL": False}
"""The configuration of Meta's backward that makes an illegal access on Hopper."""


def build(*, training: bool) -> Any:
    torch.manual_seed(0)
    tables = {
        name: torchrec.EmbeddingConfig(ROWS, CONFIG.hstu_embedding_table_dim, name, feature_names=x)
        for name, x in TABLES.items()
    }
    model = DlrmHSTU(CONFIG, tables, is_inference=not training)
    for table in model._embedding_collection.to_empty(device=DEVICE).parameters():
        torch.nn.init.normal_(table)
    model.set_hammer_kernel(HammerKernel.TRITON)
    return model.to(DEVICE, torch.float32 if training else torch.bfloat16).train(training)


class Served(torch.nn.Module):
    """As in Meta's server, since TorchRec gives float32 whatever its tables hold."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, history: Any, candidates: Any) -> Any:
        found, *rest = self.model.preprocess(history, candidates)
        cast = {name: x._replace(embedding=x.embedding.bfloat16()) for name, x in found.items()}
        with torch.autocast(DEVICE, torch.bfloat16):
            return self.model.main_forward(cast, *rest)


def batch(users: int, longest: int, candidates: int) -> tuple[Any, Any]:
    def keyed(keys: list[str], lengths: torch.Tensor, start: int) -> Any:
        each = [torch.ones_like(lengths) if key == "user_id" else lengths for key in keys]
        values = [
            start + 30 * torch.arange(int(own.sum()))
            if key
            in (CONFIG.uih_action_time_feature_name, CONFIG.candidates_querytime_feature_name)
            else torch.randint(ROWS if key.endswith("id") else 32, (int(own.sum()),))
            for key, own in zip(keys, each, strict=True)
        ]
        flat = torch.cat(values).to(DEVICE), torch.cat(each).to(DEVICE)
        return torchrec.KeyedJaggedTensor(keys, flat[0], lengths=flat[1])

    lengths = batches.histories(users, longest, device="cpu")[0].diff()
    history = keyed(CONFIG.hstu_uih_feature_names, lengths, 0)
    counts = torch.full_like(lengths, candidates)
    return history, keyed(CONFIG.hstu_candidate_feature_names, counts, 30 * int(lengths.sum()))


def step_of(model: Any, given: tuple[Any, Any]) -> Callable[[], Any]:
    if not model.training:
        return torch.no_grad()(partial(Served(model), *given))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.0, fused=True)

    def step() -> None:
        optimizer.zero_grad()
        sum(model(*given)[2].values()).backward()
        optimizer.step()

    return step


def error_of(model: Any) -> float:
    """Of the users' vectors on a small batch without dropout, beside Meta's PyTorch code."""
    given, training, results = batch(8, 300, 16), model.training, []
    for kernel in (HammerKernel.PYTORCH, HammerKernel.TRITON):
        model.eval().set_hammer_kernel(kernel)
        with torch.no_grad():
            results.append(Served(model)(*given)[0].float())
    model.train(training)
    return relative_error(results[1:], results[:1])


def lend_fbgemm() -> Any:
    """Gives the library, which must be kept."""
    library = torch.library.Library("fbgemm", "IMPL")
    if fbgemm_gpu.__variant__ == "cpu":
        for name in ("asynchronous_complete_cumsum", "jagged_to_padded_dense", "dense_to_jagged"):
            for key in ("CUDA", "AutogradCUDA"):
                library.impl(name, getattr(fbgemm, name), key)
    return library


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.dlrm", description=__doc__)
    parser.add_argument("work", choices=WORKS)
    work, _library = parser.parse_args().work, lend_fbgemm()
    model, given = build(training=work == "train"), batch(*WORKS[work])
    step, backward = step_of(model, given), attention._hstu_attn_bwd
    timed = partial(alone_ms, step, seconds=1.5, warm_ups=2)
    backward.configs = [c for c in backward.configs if not _BROKEN.items() <= c.kwargs.items()]
    # With TMA its stack misreads q, k and v on Hopper.
    with patch.object(stage, "_should_enable_tma", lambda: False):
        print(f"Meta Triton: off by {error_of(model):.4f}, {(theirs := timed()):.2f} ms")
    opsreg.compat.meta.install()
    if not (error := error_of(model)) < LARGEST_ERROR:
        sys.exit(f"opsreg is off by {error:.3g}, so it is not timed")
    ours = timed()
    print(f"opsreg: off by {error:.4f}, {ours:.2f} ms ({theirs / ours:.2f}×)")


if __name__ == "__main__":
    main()
