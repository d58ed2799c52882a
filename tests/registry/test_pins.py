from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from expecttest import assert_expected_inline
from torch import Tensor
from torch.utils.checkpoint import checkpoint

import opsreg

X = torch.ones(())


@pytest.fixture
def op(name):
    """The reference doubles and the kernel triples."""

    @opsreg.op(name)
    def scale(x: Tensor) -> Tensor:
        return x * 2

    scale.kernel("fast", requires=[opsreg.dtypes(torch.float32)], backward=lambda grad: grad * 3)(
        lambda x: x * 3
    )
    return scale


def test_the_innermost_pin_wins_and_ends_with_its_block(op):
    with opsreg.pin("reference"):
        assert op(X) == 2
        with opsreg.pin("fast", op):
            assert op(X) == 3
        with opsreg.pin("triton", "hstu_attention"):
            assert op(X) == 2
    assert op(X) == 3


def test_a_pin_belongs_to_its_thread(op):
    with opsreg.pin("reference"), ThreadPoolExecutor(1) as pool:
        assert [op(X), pool.submit(op, X).result()] == [2, 3]


def test_compiled_code_follows_a_pin_around_it(op, traced):
    compiled = traced(lambda x: op(x))
    results = [compiled(X)]
    with opsreg.pin("reference"):
        results.append(compiled(X))
    assert [*results, compiled(X)] == [3, 2, 3]


def test_compiled_and_exported_code_follow_a_pin_inside_it(op, traced):
    class Model(torch.nn.Module):
        def forward(self, x):
            with opsreg.pin("reference", op):
                y = op(x)
            return op(y)

    assert traced(Model())(X) == 6
    assert torch.export.export(Model(), (X,)).module()(X) == 6


def test_a_checkpoint_is_recomputed_by_the_pinned_route(op, device):
    x = torch.ones((), device=device, requires_grad=True)
    with opsreg.pin("reference"):
        checkpoint(lambda x: op(x).square(), x, use_reentrant=False).backward()
    assert x.grad == 8


def test_an_ineligible_pin_raises_with_every_reason():
    q, offsets = torch.ones(3, 1, 300, dtype=torch.float64), torch.tensor([0, 3])
    with opsreg.pin("triton"), pytest.raises(opsreg.RouteError) as caught:
        opsreg.ops.hstu_attention(q, q, q, offsets, max_len=3, dropout=0.5)
    assert_expected_inline(
        str(caught.value),
        """\
opsreg::hstu_attention is pinned to 'triton', which cannot run this call:
  not triton: the target is cpu (use an NVIDIA GPU, sm80 or newer)
  not triton: q is float64 (cast to float32 or float16 or bfloat16)
  not triton: q.shape[2] is 300, and must be at most 256 (make q.shape[2] at most 256)
  not triton: v.shape[2] is 300, and must be at most 256 (make v.shape[2] at most 256)
  not triton: it needs dropout to be 0.0 (pass dropout=0.0)""",
    )


def test_an_unknown_route_or_op_is_named(op):
    with pytest.raises(opsreg.ArgumentError, match="'fsat', but must be one of fast, reference"):
        opsreg.pin("fsat", op).__enter__()
    with pytest.raises(opsreg.ArgumentError, match="no op is named 'atention'"):
        opsreg.pin("reference", "atention").__enter__()
    with opsreg.pin("triton"), pytest.raises(opsreg.RouteError, match="its routes are fast, ref"):
        op(X)


def test_the_environment_pins_a_process(python):
    code = """
        import torch, opsreg
        q, offsets = torch.ones(3, 1, 8), torch.tensor([0, 3])
        print(opsreg.ops.hstu_attention.explain(q, q, q, offsets, max_len=3, target="sm90").route)
        print(opsreg.ops.jagged_offsets.explain(offsets, target="sm90").route)
    """
    done = python(code, OPSREG_ROUTE="reference, jagged_offsets=triton")
    assert done.stdout.split() == ["reference", "triton"]
