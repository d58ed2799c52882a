import pytest

import opsreg
from opsreg import testing

ONLY_IN_FULL = {
    # Their kernels are those of other ops.
    ("triton", "builds"): "hstu_attention_layer hstu_delta_attention moe_experts moe_experts_fp8 "
    "paged_mla pair_bias_attention triangle_attention_aux triangle_multiplication_split",
    ("triton", "traces"): "hstu_attention_layer triangle_multiplication_split",
    # The interpreter is slow at their edges.
    ("triton", "edge_sizes"): "grouped_mm jagged_bmm moe_experts topk_items "
    "triangle_multiplication triangle_multiplication_split",
    # Other tests trace these too.
    ("reference", "opcheck"): "hstu_attention hstu_attention_layer hstu_delta_attention "
    "hstu_paged_attention moe_experts paged_attention paged_mla segmented_polynomial",
    ("reference", "traces"): "hstu_attention_layer paged_attention",
    ("tiles", "traces"): "hstu_delta_attention",
}


def marks(case):
    op, route, check = case.labels[:3]
    is_slow = op.removeprefix("opsreg::") in ONLY_IN_FULL.get((route, check), "").split()
    return [pytest.mark.full] * is_slow


def pytest_generate_tests(metafunc):
    full = metafunc.config.getoption("--full")
    ops = [getattr(opsreg.ops, name) for name in opsreg.ops.__all__]
    cases = [
        pytest.param(case, marks=marks(case)) for op in ops for case in testing.cases(op, full=full)
    ]
    metafunc.parametrize("case", cases, ids=str)


def test_op_conforms(case, request, monkeypatch):
    if not request.config.getoption("--full"):
        monkeypatch.setattr(testing.compiler_checks, "BUILD_TARGETS", ("sm80", "sm90"))
    try:
        case.run()
    except testing.NotRun as reason:
        is_portable = case.labels[1] != "hopper"
        if is_portable and (
            "interpreter cannot" in str(reason) or "lacks libdevice" in str(reason)
        ):
            raise AssertionError("our own kernels must run without a GPU") from reason
        pytest.skip(str(reason))
