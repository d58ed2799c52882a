import pytest

import opsreg
from opsreg import testing

COVERED_ELSEWHERE = {
    ("opsreg::hstu_attention_layer", "triton", "traces"),  # A stack of them is traced elsewhere.
    ("opsreg::moe_experts", "triton", "edge_sizes"),  # Its kernels' edges are `grouped_mm`'s.
    ("opsreg::hstu_attention_layer", "triton", "builds"),  # A layer is built in `test_defaults`.
}
COVERED_ELSEWHERE |= {  # These launch the kernels of `triangle_attention` and of the unsplit op.
    (f"opsreg::{op}", "triton", check)
    for op in ("triangle_attention_aux", "pair_bias_attention", "triangle_multiplication_split")
    for check in ("builds", "edge_sizes")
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
        if "interpreter cannot" in str(reason) or "lacks libdevice" in str(reason):
            raise AssertionError("our own kernels must run without a GPU") from reason
        pytest.skip(str(reason))
