"""A model with a dynamic table trains as its twin with an `nn.Embedding` does."""

import copy
import random
from functools import partial

import pytest
import torch
from torch import nn
from torch.optim import swa_utils
from torch.utils.checkpoint import checkpoint

import opsreg
from opsreg.nn import DynamicEmbedding

IDS, LR = 300, 0.1


class Model(nn.Module):
    def __init__(self, table):
        super().__init__()
        self.table, self.head = table, nn.Linear(4, 1)

    def rows(self, ids):
        return self.table(ids << 40 if isinstance(self.table, DynamicEmbedding) else ids)

    def forward(self, ids, weight=1.0):
        return (self.head(self.rows(ids) * self.rows(ids // 2).cos() * weight) - 1).square().mean()


def dynamic(device, capacity=IDS, **options):
    options = {"optimizer": "sgd", "lr": LR, "init_bound": 0.5} | options
    return Model(DynamicEmbedding(4, capacity, **options)).to(device)


def twins(device, **options):
    ours = dynamic(device, **options)
    theirs = Model(nn.Embedding.from_pretrained(all_rows(ours), freeze=False)).to(device)
    theirs.head.load_state_dict(ours.head.state_dict())
    return ours, theirs


@torch.no_grad()
def all_rows(model):
    return model.rows(torch.arange(IDS, device=model.head.weight.device))


def assert_alike(ours, theirs):
    states = [(all_rows(x), x.head.state_dict()) for x in (ours, theirs)]
    torch.testing.assert_close(*states, atol=2e-5, rtol=1e-4)


CLIPS = {
    "none": lambda parameters: None,
    "norm": partial(nn.utils.clip_grad_norm_, max_norm=0.05),
    "norm, fused": partial(nn.utils.clip_grad_norm_, max_norm=0.05, foreach=True),
    "sum": partial(nn.utils.clip_grad_norm_, max_norm=0.3, norm_type=1, foreach=False),
    "largest": partial(nn.utils.clip_grad_norm_, max_norm=0.01, norm_type="inf"),
    "value": partial(nn.utils.clip_grad_value_, clip_value=0.002),
}


class Loop:
    """Twins that are given one seed make the same choices."""

    def __init__(self, model, seed, device):
        self.draw, self.device = random.Random(seed), device
        self.is_fused, self.compiles = seed % 2 == 1, seed % 4 == 2
        self.scaler = torch.amp.GradScaler(device, enabled=seed % 3 > 0)
        self.norms = []
        self.begin(model)

    def begin(self, model):
        self.model = model
        self.optimizer = torch.optim.SGD(model.parameters(), lr=LR, fused=self.is_fused or None)
        self.compiled = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=True)

    def ids(self):
        ids = self.draw.choices(range(self.draw.choice([5, IDS])), k=self.draw.randint(2, 60))
        return torch.tensor(ids, device=self.device)

    def backward(self, factor=1.0):
        call = self.compiled if self.compiles and self.draw.random() < 0.7 else self.model
        weight = torch.ones((), device=self.device, requires_grad=True)
        if (is_reentrant := self.draw.choice([None, True, False])) is not None:
            call = partial(
                checkpoint, self.model if is_reentrant else call, use_reentrant=is_reentrant
            )
        self.scaler.scale(call(self.ids(), weight) * factor).backward()

    def zero(self):
        self.draw.choice([self.model, self.optimizer]).zero_grad(self.draw.random() < 0.5)

    def step(self):
        draw, model = self.draw, self.model
        model.table.requires_grad_(self.compiles or draw.random() < 0.8)
        if draw.random() < 0.3:
            self.backward(100.0)
        self.zero()
        for _ in range(draw.choice([1, 1, 3])):
            self.backward()
        if overflows := self.scaler.is_enabled() and draw.random() < 0.25:
            if draw.random() < 0.5:
                self.backward(torch.inf)
            else:
                model.head.bias.grad.fill_(torch.inf)
        if draw.random() < 0.3:
            with draw.choice([torch.no_grad, torch.inference_mode])():
                model(self.ids())
        if (clip := draw.choice(["none", "none", *CLIPS])) != "none":
            self.scaler.unscale_(self.optimizer)
            norm = CLIPS[clip](model.parameters())
            self.norms += [] if norm is None or overflows else [norm]
        self.scaler.step(self.optimizer)
        if draw.random() < 0.5 and isinstance(model.table, DynamicEmbedding):
            model.table.step()
        self.scaler.update()
        if draw.random() < 0.2 and isinstance(model.table, DynamicEmbedding) and not self.compiles:
            states = copy.deepcopy((model.state_dict(), self.optimizer.state_dict()))
            self.begin(dynamic(self.device, lr=9.0, initial_capacity=1))
            self.model.load_state_dict(states[0])
            self.optimizer.load_state_dict(states[1])


@pytest.mark.parametrize("seed", range(12))
def test_random_loops_train_both_alike(seed, device):
    torch.compiler.reset()
    ours, theirs = (Loop(x, seed, device) for x in twins(device, initial_capacity=seed % 2 or None))
    before = all_rows(ours.model)
    for _ in range(25):
        ours.step()
        theirs.step()
        assert_alike(ours.model, theirs.model)
    torch.testing.assert_close(ours.norms, theirs.norms, atol=1e-5, rtol=1e-4)
    assert ours.scaler.get_scale() == theirs.scaler.get_scale()
    assert (all_rows(ours.model) - before).abs().max() > 1e-3


def by_closure(model, optimizer, ids):
    def closure():
        optimizer.zero_grad()
        model(ids).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)

    optimizer.step(closure=closure)


def by_hand(model, optimizer, ids):
    optimizer.zero_grad()
    model(ids).backward()
    norm = torch.cat([x.grad.detach().flatten() for x in model.parameters()]).norm()
    for x in model.parameters():
        assert x.grad.isfinite().all()
        x.grad = x.grad / norm
        x.grad.data.mul_(0.5)
        x.grad /= 3
    optimizer.step()


def beside_autograd_grad(model, optimizer, ids):
    optimizer.zero_grad()
    torch.autograd.grad(100 * model(ids), list(model.parameters()))
    model(ids).backward()
    (100 * model(ids)).backward(inputs=[model.head.bias])
    optimizer.step()


def after_many_backwards(model, optimizer, ids):
    optimizer.zero_grad()
    for one in ids.repeat(2):
        (model(one) / 100).backward()
    optimizer.step()


def by_a_compiled_optimizer(model, optimizer, ids):
    optimizer.zero_grad()
    model(ids).backward()
    torch.compile(optimizer.step, backend="eager")()


@pytest.mark.parametrize(
    "step",
    [by_closure, by_hand, beside_autograd_grad, after_many_backwards, by_a_compiled_optimizer],
)
def test_other_ways_to_step_train_both_alike(step, device):
    pair = twins(device)
    for model in pair:
        optimizer = torch.optim.SGD(model.parameters(), lr=LR)
        for first in (0, 20):
            step(model, optimizer, torch.arange(first, first + 40, device=device))
    assert_alike(*pair)


@pytest.mark.parametrize("use_buffers", [False, True])
@pytest.mark.parametrize("rule", [{}, {"multi_avg_fn": swa_utils.get_ema_multi_avg_fn(0.7)}])
def test_an_averaged_model_is_its_twins(device, rule, use_buffers):
    averages = []
    for model in twins(device, initial_capacity=1):
        optimizer = torch.optim.SGD(model.parameters(), lr=LR)
        averages.append(swa_utils.AveragedModel(model, use_buffers=use_buffers, **rule))
        for first in range(0, 250, 50):
            by_closure(model, optimizer, torch.arange(first, first + 90, device=device))
            averages[-1] = copy.deepcopy(averages[-1])
            averages[-1].update_parameters(model)
    assert_alike(*(average.module for average in averages))


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_checkpoint_changes_nothing_in_a_full_table(device, use_reentrant):
    plain = dynamic(device, 128, eviction="frequency", lr=50.0)
    model, ids = copy.deepcopy(plain), torch.arange(100, device=device)
    for one in (plain, model):
        call = partial(checkpoint, one, use_reentrant=use_reentrant) if one is model else one
        call(ids, weight := torch.ones((), device=device, requires_grad=True)).backward()
        one.table.step()
        loss = call(ids, weight) + one(ids + 500)
        assert one is plain or one.table.counts() == (128, 128, 0, 0)
        loss.backward()
        one.table.step()
    assert model.table.counts().evicted
    assert model.table.store.lookups == plain.table.store.lookups
    torch.testing.assert_close(model.head.weight.grad, plain.head.weight.grad)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_validation_in_training_mode_changes_nothing(device, mode):
    model, ids = dynamic(device, 128), torch.arange(IDS, device=device)
    model(ids[:100]).backward()
    model.table.step()
    before = copy.deepcopy(model.state_dict())
    with mode():
        seen = model.rows(ids)
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
    assert torch.equal(seen, model.rows(ids))


def test_scaled_gradients_that_no_scaler_can_reach_are_refused():
    model, scaler = dynamic("cpu"), torch.amp.GradScaler("cpu")
    before = all_rows(model)
    scaler.scale(model(torch.arange(9))).backward()
    scaler.step(torch.optim.SGD(model.head.parameters()))
    with pytest.raises(opsreg.ArgumentError, match="GradScaler has not unscaled"):
        model.table.step()
    assert torch.equal(all_rows(model), before)

    model.zero_grad()
    scaler.scale(model(torch.arange(9))).backward()
    model.table.step()
    with pytest.raises(opsreg.ArgumentError, match=r"call it after scaler.step"):
        scaler.step(torch.optim.SGD(model.parameters()))
