import pytest

import opsreg
from opsreg import testing

COVERED_ELSEWHERE = {
    ("opsreg::hstu_attention_layer", "triton", "traces"),  # A stack of them is traced elsewhere.
    ("opsreg::moe_experts", "triton", "edge_sizes"),  # Its kernels' edges are `grouped_mm`'s.
}


def pytest_generate_tests(metafunc):
    full = metafunc.config.getoption("--full")
    ops = [getattr(opsreg.ops, name) for name in opsreg.ops.__all__]
    cases = [
        pytest.param(case, marks=[pytest.mark.full] if case.labels[:3] in COVERED_ELSEWHERE else [])
        for op in ops
        for case in testing.cases(op, full=full)
    ]
    metafunc.parametrize("case", cases, ids=str)


def test_op_conforms(case):
    try:
        case.run()
    except testing.NotRun as reason:
        is_portable = case.labels[1] != "hopper"
        if is_portable and (
            "interpreter cannot" in str(reason) or "lacks libdevice" in str(reason)
        ):
            raise AssertionError("our own kernels must run without a GPU") from reason
        pytest.skip(str(reason))
