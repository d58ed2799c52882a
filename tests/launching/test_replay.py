"""A replay does what its launcher would, at any size, and goes to the binary that Triton would."""

import random
import weakref
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
import triton
import triton.language as tl
from torch import Tensor

import opsreg
from opsreg import _torch, targets
from opsreg.launching import binaries, replay
from opsreg.launching.groups import leaves, mapped
from opsreg.launching.launches import Launch
from opsreg.launching.replay import Replay
from opsreg.testing import simulation


def counted(function):
    """A replay, and a list that grows whenever the function itself runs."""
    runs = []
    ours = Replay(lambda given: runs.append(0) or function(**given))
    return (lambda **given: ours.run(given)), runs


def test_new_sizes_and_numbers_follow_the_recorded_path():
    def function(x, by, extra):
        out = x.new_zeros(x.shape[0] + extra, x.shape[1] // 2)
        out[: x.shape[0]] = x[:, ::2] * (by / 2)
        return out, x.sum(1).sort().values

    run, runs = counted(function)
    for rows in range(40):
        given = {"x": torch.randn(rows, 4), "by": 0.1 * rows, "extra": rows % 5}
        torch.testing.assert_close(run(**given), function(**given), rtol=0, atol=0)
    assert len(runs) == 2


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_replay_allocates_what_new_empty_would(device, mode):
    def function(x, n):
        shapes = (), (n,), (x.shape[0], n, 3), torch.Size([2, n, x.shape[0]])
        return [*map(x.new_empty, shapes), x.new_empty(n, 2, dtype=torch.int8), x.new_empty(2, n)]

    def facts(tensors):
        return [(x.shape, x.stride(), x.dtype, x.device, x.is_inference()) for x in tensors]

    run, runs = counted(function)
    with mode():
        for rows, n in [(2, 3), (2, 3), (0, 5), (7, 0), (1, 1)]:
            x = torch.ones(rows, dtype=torch.float16, device=device)
            assert facts(run(x=x, n=n)) == facts(function(x, n))
        assert len(runs) == 2
        with pytest.raises(RuntimeError, match=r"negative|>= 0"):
            run(x=x, n=-1)


def test_a_new_branch_repeats_no_write_and_no_draw():
    def function(x, count):
        count.add_(1)
        noise, dropped = torch.rand(x.shape[0]), x.repeat(2)
        width, parts = dropped.shape[0], (x + 1).split(3)
        del dropped
        return (noise + len(parts)) * (2 if width > 10 else 3)

    run, runs = counted(function)
    count = torch.zeros(())
    for n, rows in enumerate([4, 5, 6, 4, 9, 8, 6, 5, 9], start=1):
        torch.manual_seed(n)
        got = run(x=torch.ones(rows), count=count), torch.rand(1)
        torch.manual_seed(n)
        torch.testing.assert_close(
            got, (function(torch.ones(rows), torch.zeros(())), torch.rand(1))
        )
        assert count == n
    assert len(runs) == 4


def test_tensors_that_were_the_same_when_recorded_may_differ_later():
    def function(a, b):
        dense = a.contiguous()
        return a - 2 * b, dense.stride(0), a.stride(0)

    run, runs = counted(function)
    x, y = torch.randn(2, 3, 3)
    for a, b in [(x, x), (x, x), (x.T, y)]:
        torch.testing.assert_close(run(a=a, b=b), function(a, b))
    assert len(runs) == 2


def test_a_replay_drops_a_tensor_where_its_launcher_does():
    alive = []

    def note(x):
        if torch.overrides.has_torch_function((x,)):
            return torch.overrides.handle_torch_function(note, (x,), x)
        alive.append([ref() is not None for ref in seen])
        seen.append(weakref.ref(x))

    def function(x):
        note(first := x + 1)
        del first
        note(x + 2)

    run, _ = counted(function)
    for _ in range(4):
        seen = []
        run(x=torch.ones(2))
    assert alive == [[], [False]] * 4


@pytest.mark.parametrize(
    "function",
    [
        lambda x: SimpleNamespace(y=x + 1).__dict__.copy() | {"o": SimpleNamespace()},
        lambda x: {"y": torch.from_numpy(x.numpy() + 1)},
        lambda x: {"y": sum(torch.ones(()) * n for n in range(len(x))) * 0 + x + 1},
    ],
)
def test_what_cannot_be_replayed_is_run(function):
    run, _ = counted(function)
    for x in (torch.randn(n) for n in range(2, 60)):
        assert torch.equal(run(x=x)["y"], x + 1)


@pytest.mark.parametrize("has_fake", [True, False])
def test_sizes_are_checked_on_every_call_but_worked_out_once(name, has_fake):
    checks = []

    @opsreg.op(name)
    def add(a: Tensor, b: Tensor) -> Tensor:
        checks.append(0)
        return torch.stack([a, b]).sum(0)

    def fake(a, b):
        checks.append(0)
        if a.shape != b.shape:
            raise opsreg.ArgumentError("the shapes differ")
        return torch.empty_like(a)

    if has_fake:
        add.fake(fake)
    add.kernel("small", requires=[opsreg.at_most("a", 0, 50)])(lambda a, b: a + b[: len(a)] + 100)
    for rows in range(2, 6):
        add(torch.ones(rows), torch.ones(rows))
    checks.clear()
    assert [add(torch.ones(n), torch.ones(n))[0] for n in range(6, 51)] == [102] * 45
    assert not checks
    assert add(torch.ones(51), torch.ones(51))[0] == 2
    with pytest.raises(opsreg.ArgumentError):
        add(torch.ones(7), torch.ones(8))
    with pytest.raises(opsreg.ArgumentError, match="sparse"):
        add(torch.ones(7), torch.ones(7).to_sparse())


def test_a_launcher_that_promises_nothing_runs_every_time(name):
    @opsreg.op(name)
    def shift(x: Tensor) -> Tensor:
        return x + 0

    amounts = iter(range(9))
    shift.kernel("counting")(lambda x: x + next(amounts))
    assert [shift(torch.zeros(())).item() for _ in range(5)] == [0, 1, 2, 3, 4]


@triton.jit(do_not_specialize=["count"])
def nothing_kernel(x, count, size, group, BLOCK: tl.constexpr):
    pass


@pytest.fixture
def made():
    """Launches are listed, each with the specialisation of the binary that it went to."""
    launches = []

    def make(launch):
        one = launch.bound()
        kernel = one.kernel
        binder = kernel.device_caches["sm90"][-1]
        binary = str(binder(*one.args)[1]), one.kwargs

        def run(x, y, z, *rest, is_direct=True):
            pairs = zip(kernel.params, rest[6:], strict=True)
            args = leaves(tuple(x for p, x in pairs if not p.is_constexpr))
            launches.append((kernel.__name__, binary, (x, y, z), args, is_direct))

        addresses = mapped(lambda x: x.data_ptr() if torch.is_tensor(x) else x, one.args)
        run(*one.grid, *[None] * 6, *addresses, is_direct=False)
        metadata = SimpleNamespace(global_scratch_size=0)
        return SimpleNamespace(run=run, function=0, packed_metadata=0, metadata=metadata)

    with (
        simulation._driver(targets.named("sm90")),
        targets.assume(targets.named("sm90")),
        opsreg.checked(False),
        patch.object(Launch, "make", make),
        patch.object(_torch, "raw_stream", id),
    ):
        replay.forget()
        yield launches
    replay.forget()


def test_views_and_odd_sizes_get_the_binary_that_triton_would_choose(made):
    def function(x, count, size, other):
        group = x[1:], other, tl.constexpr(3)
        opsreg.launch(nothing_kernel, (count % 7 + 1,), x, count, size, group, BLOCK=8)

    run, runs = counted(function)
    buffer, draw = torch.zeros(64), random.Random(0).choice
    numbers = [0, 1, 16, 17, 32, -1, -16, 2**31 - 16, 2**31, 2**31 + 1, -(2**31) - 16]
    for n in range(3000):
        given = {name: draw(numbers) if n > 2 else 32 for name in ("count", "size", "other")}
        given["x"] = buffer[draw([0, 3, 4]) :]
        run(**given)
        function(**given)
        assert made[-2][:4] == made[-1][:4]
    assert len(runs) == 2
    assert sum(launch[4] for launch in made) > 1500


def test_a_profilers_hook_sees_every_launch():
    hooks = triton.knobs.runtime.launch_enter_hook
    assert binaries.is_unwatched()
    hooks.add(print)
    try:
        assert not binaries.is_unwatched()
    finally:
        hooks.remove(print)


def attention(draw):
    batch, rows = draw([1, 2, 40]), draw(range(1, 9000)) * draw([1, 8])
    q, k, v = torch.empty(rows, 3, 2, 32, dtype=torch.bfloat16).requires_grad_().unbind(1)
    offsets, longest = torch.zeros(batch + 1, dtype=torch.int64), draw([10, 9000])
    out = opsreg.ops.hstu_attention(q, k, v, offsets, max_len=longest, alpha=draw([0.5, 0.25]))
    torch.autograd.grad(out, (q, k, v), torch.empty_like(out))


def decoding(draw):
    batch, columns = draw(range(1, 300)), draw(range(1, 400))
    q = torch.empty(batch * draw([1, 1, 50]), 4, 64, dtype=torch.bfloat16)
    cache, table = q.new_empty(9, 16, 2, 64), torch.zeros(batch, columns, dtype=torch.int32)
    offsets = table.new_zeros(batch + 1)
    opsreg.ops.paged_attention(q, cache, cache, offsets, offsets[1:], table)


def experts(draw):
    tokens = draw([0, 1, 2, 7, 64, 128, 129, 3000])
    x, indices = torch.empty(tokens, 64, dtype=torch.bfloat16), torch.zeros(tokens, 4).long()
    matrices = x.new_empty(20, 256, 64), x.new_empty(20, 64, 128)
    opsreg.ops.moe_experts(x, indices, x.new_empty(tokens, 4), *matrices)


@pytest.mark.parametrize("call", [attention, decoding, experts])
def test_our_launchers_replay_their_own_launches_at_every_size(made, call):
    def launches():
        made.clear()
        draw = random.Random(0).choice
        for _ in range(150):
            call(draw)
        return [x[:4] for x in made], sum(x[4] for x in made) / len(made)

    with patch.object(Tensor, "data_ptr", lambda x: x.storage_offset() * x.itemsize):
        with replay.suspended():
            expected, _ = launches()
        got, share_direct = launches()
    assert got == expected
    assert share_direct > 0.6


def test_a_group_that_is_not_to_be_specialized_keeps_one_binary():
    source = "@triton.jit(do_not_specialize=['group'])\ndef kernel(group):\n    pass\n"
    plain, ours = (opsreg.kernel_from_source(source + end, "kernel") for end in ("", "\n"))
    counts = []
    for kernel in (plain, opsreg.grouped(ours)):
        with simulation.built_for("sm90") as built:
            for size in (1, 16, 17):
                kernel[(1,)]((torch.zeros(4), (size, None)))
        counts.append(len({binary.hash for binary in built}))
    assert counts == [3, 1]
