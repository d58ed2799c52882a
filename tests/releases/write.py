"""Writes a file of each stored format, with whichever opsreg is on the path.

python write.py data FOLDER       # what is kept beside this file, for each release
python write.py compiled FOLDER   # what only one torch version and kind of processor loads
"""

import importlib
import json
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import nn
from torch.export import Dim

import opsreg
from opsreg import distributed
from opsreg.coverage import locks
from opsreg.kernels import tables
from opsreg.nn import (
    DynamicEmbedding,
    DynamicEmbeddingCollection,
    HSTUConfig,
    HSTURanker,
    HSTUUserCache,
)

TUNED = {"sm90": {"hstu_norm.forward": {"bytes=2 width=512 gated=True": {"warps": 2}}}}


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        config = HSTUConfig.nvidia(width=4, heads=1, qk_width=2, v_width=2, divisor=9)
        items = DynamicEmbedding(4, 1024, initial_capacity=1, lr=0.1, init_bound=0.5)
        self.ranker = HSTURanker(config, layers=1, items=items, actions=3, max_len=40)
        self.bags = DynamicEmbeddingCollection(
            1, {"a": 128, "b": 256}, pooling="sum", optimizer="adam", eviction="frequency"
        )

    def forward(self, items, actions, lengths, candidates, counts):
        pooled = self.bags(torch.cat([items, candidates]), torch.cat([lengths, counts]))
        return self.ranker(items, actions, lengths, candidates, counts) + pooled.sum()


def request(step):
    items = (torch.arange(15) * 7 % 11 + 3 * step - 4) << 40
    return items, items % 3, torch.tensor([9, 6]), items[:3] + 1, torch.tensor([1, 2])


def made():
    model = Model()
    return model, torch.optim.Adam(model.parameters(), lr=0.01)


def train(model, optimizer, steps):
    """The loop of the manual."""
    for step in steps:
        optimizer.zero_grad()
        model.train()(*request(step)).square().sum().backward()
        optimizer.step()
        model.ranker.items.step()
        model.bags.step()


def seen(model):
    held = model.ranker.items.items(), model.bags.items("a"), model.bags.items("b")
    results = {f"{n}.{m}": x for n, pair in enumerate(held) for m, x in enumerate(pair)}
    return results | {"logits": model.eval()(*request(1)).detach()}


def report(model):
    return opsreg.coverage.report(model.eval().ranker, request(0), target="sm90")


def write_data(folder, model, optimizer):
    save_file(model.state_dict(), folder / "model.safetensors")
    state = optimizer.state_dict()
    moments = {f"{n}.{k}": x for n, own in state["state"].items() for k, x in own.items()}
    save_file(
        moments, folder / "optimizer.safetensors", {"groups": json.dumps(state["param_groups"])}
    )
    distributed.save(folder / "checkpoint", model, optimizer, extra={"step": 3})
    tables.write(folder / "tuning.json", TUNED)
    locks.write(folder / "routes.lock", locks.of(found := report(model)))
    fields = found.as_json()
    (folder / "report.json").write_text(json.dumps(fields).replace(f"{Path.cwd()}/", ""))
    save_file(seen(model), folder / "saved.safetensors")
    train(model, optimizer, range(3, 5))
    save_file(seen(model), folder / "resumed.safetensors")


def write_compiled(folder, model, _):
    events, users = {0: Dim("events")}, {0: Dim("users", min=1)}
    shapes = events, events, users, {0: Dim("candidates")}, users
    portable = importlib.import_module("opsreg.export.portable")  # Where the release has it.
    portable.save(model.ranker, request(0), folder / "program.pt2", shapes)
    scorer, args, shapes = HSTUUserCache(model.ranker, pages=4).example()
    opsreg.export.package(scorer, args, folder / "scorer.pt2", dynamic_shapes=shapes, verify=False)
    save_file(scorer.state_dict(), folder / "weights.safetensors")
    save_file({"logits": model.eval().ranker(*request(1)).detach()}, folder / "logits.safetensors")


if __name__ == "__main__":
    torch.manual_seed(0)
    train(*(pair := made()), range(3))
    (folder := Path(sys.argv[2])).mkdir(exist_ok=True)
    {"data": write_data, "compiled": write_compiled}[sys.argv[1]](folder, *pair)
