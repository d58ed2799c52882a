import opsreg
from opsreg import testing


def pytest_generate_tests(metafunc):
    full = metafunc.config.getoption("--full")
    ops = [getattr(opsreg.ops, name) for name in opsreg.ops.__all__]
    metafunc.parametrize("case", [c for op in ops for c in testing.cases(op, full=full)], ids=str)


def test_op_conforms(case):
    case.run()
