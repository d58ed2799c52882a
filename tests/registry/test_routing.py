import pytest
import torch
from expecttest import assert_expected_inline
from torch import Tensor
from torch._subclasses import FakeTensorMode
from torch.export import Dim

import opsreg
from opsreg import _torch
from opsreg._torch import backends
from opsreg.testing import simulation


@pytest.fixture
def op(name):
    """Its result says which route ran: 0 is the reference."""

    @opsreg.op(name)
    def which(x: Tensor) -> Tensor:
        return x * 0

    return which


def add(op, number, **options):
    op.kernel(f"k{number}", **options)(lambda x: x * 0 + number)


def ran(call, x):
    return int(call(x).flatten()[0].detach())


def test_the_highest_priority_wins_and_then_the_latest(op):
    add(op, 1, priority=5, requires=[opsreg.at_most("x", 0, 3)])
    add(op, 2)
    add(op, 3)
    add(op, 4, priority=-1)
    assert op.routes == ["k1", "k3", "k2", "k4", "reference"]
    assert [ran(op, torch.ones(size)) for size in (3, 4)] == [1, 3]


def test_a_kernel_without_a_backward_is_passed_over_for_gradients(op):
    add(op, 1)
    x = torch.ones(2, requires_grad=True)
    assert ran(op, x) == 0
    assert op.explain(x).objections[0].remedy == "call it under torch.no_grad()"
    with torch.no_grad():
        assert ran(op, x) == 1


@pytest.mark.parametrize(
    ("requirement", "good", "bad"),
    [
        (opsreg.at_most("x", -1, 4), torch.ones(9, 4), torch.ones(1, 5)),
        (opsreg.multiple_of("x", 0, 4), torch.ones(8), torch.ones(6)),
        (opsreg.dtypes(torch.float16), torch.ones(2).half(), torch.ones(2)),
        (opsreg.contiguous("x"), torch.ones(1, 3).T, torch.ones(2, 3).T),
    ],
)
def test_dispatch_and_explain_follow_a_requirement(op, requirement, good, bad):
    add(op, 1, requires=[requirement])
    assert [ran(op, x) for x in (good, bad, good)] == [1, 0, 1]
    assert [op.explain(x).route for x in (good, bad)] == ["k1", "reference"]


def test_atomics_are_avoided_in_deterministic_mode(op):
    add(op, 1, requires=[opsreg.atomic_gradients("x")], backward="autograd")
    x = torch.ones(2, requires_grad=True)
    assert ran(op, x) == 1
    torch.use_deterministic_algorithms(True)
    try:
        assert [ran(op, x), ran(op, x.detach())] == [0, 1]
    finally:
        torch.use_deterministic_algorithms(False)


def test_torch_func_takes_the_reference(op):
    add(op, 1, backward=lambda grad: grad)
    assert ran(torch.vmap(op), torch.ones(2, 3)) == 0
    assert ran(torch.func.grad(lambda x: op(x).sum()), torch.ones(2)) == 0


def test_a_broken_requirement_is_an_error_and_not_a_no(op):
    add(op, 1, requires=[opsreg.Requirement(lambda call: 1 / 0, "never read")])
    with pytest.raises(ZeroDivisionError):
        op(torch.ones(2))
    add(op, 2, requires=[opsreg.Requirement(lambda call: None, "never read")])
    with pytest.raises(opsreg.DeclarationError, match="returned None"):
        op(torch.ones(2))


def test_explain_needs_no_data_and_no_gpu():
    def explain(width, target, **options):
        q = torch.empty(100, 4, width, **options)
        offsets = torch.empty(3, dtype=torch.int64, device=q.device)
        return opsreg.ops.hstu_attention.explain(q, q, q, offsets, max_len=50, target=target)

    assert explain(256, "sm90", device="meta").route == "triton"
    with FakeTensorMode():
        assert explain(50, "sm80", dtype=torch.bfloat16).route == "triton"
    assert_expected_inline(
        str(explain(257, "sm75", dtype=torch.float64)),
        """\
opsreg::hstu_attention on sm75: reference (no kernel is eligible)
  not hopper: it runs only on sm90
  not triton: the target is sm75 (use an NVIDIA GPU, sm80 or newer)
  not triton: q is float64 (cast to float32 or float16 or bfloat16)
  not triton: q.shape[2] is 257, and must be at most 256 (make q.shape[2] at most 256)
  not triton: v.shape[2] is 257, and must be at most 256 (make v.shape[2] at most 256)
  not blocks: it runs only on CPU tensors in eager mode
  not tiles: it runs only on CPU tensors""",
    )
    with pytest.raises(opsreg.ArgumentError, match="target is 'h100', but must be one of cpu"):
        explain(8, "h100")


@pytest.mark.parametrize(
    ("dim", "verdicts"),
    [
        (Dim("n", max=8), []),
        (Dim("n", max=9), ["unproven"]),
        (Dim("n"), ["unproven"]),
        (Dim("n", min=9, max=20), ["no"]),
    ],
)
def test_export_takes_a_kernel_only_if_the_whole_range_fits(op, dim, verdicts):
    add(op, 1, requires=[opsreg.at_most("x", 0, 8)])

    class Model(torch.nn.Module):
        def forward(self, x):
            assert [o.verdict for o in op.explain(x).objections] == verdicts
            return op(x)

    x = torch.ones(max(dim.min, 5))
    program = torch.export.export(Model(), (x,), dynamic_shapes=({0: dim},)).run_decompositions()
    assert ran(program.module(), x) == (0 if verdicts else 1)
    assert ran(program.module(), torch.ones(min(dim.max, 50))) == (0 if verdicts else 1)


def test_compiled_code_guards_on_a_requirement_and_not_on_the_size(op, traced, graphs):
    add(op, 1, requires=[opsreg.at_most("x", 0, 8)])
    compiled = traced(op, dynamic=True)
    assert [ran(compiled, torch.ones(size)) for size in (3, 8, 9, 50, 4)] == [1, 1, 0, 0, 1]
    assert len(graphs) == 2


def test_a_pin_overrides_an_advisory_requirement(op):
    add(op, 1, requires=[opsreg.Requirement(lambda call: False, "it is slower", advisory=True)])
    assert ran(op, torch.ones(2)) == 0
    assert op.explain(torch.ones(2)).objections[0].reason == "it is slower"
    with opsreg.pin("k1", op):
        assert ran(op, torch.ones(2)) == 1


@pytest.mark.parametrize(
    ("dropout", "training", "launches"), [(0.0, True, 0), (0.1, True, 1), (0.0, False, 1)]
)
def test_the_output_stage_compiles_to_whichever_is_faster(dropout, training, launches):
    graphs = []
    x, weight = torch.ones(3, 8, requires_grad=training), torch.ones(8, 8)
    backend = backends.collecting(graphs)
    torch.compiler.reset()
    with simulation.simulated("sm90"):
        torch.compile(
            lambda x: opsreg.ops.hstu_output(x, x, x, weight, dropout=dropout), backend=backend
        )(x)
    assert len(list(_torch.triton_launches(graphs[0]))) == launches
