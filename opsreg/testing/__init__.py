"""The conformance suite, generated from declarations.

    @pytest.mark.parametrize("case", opsreg.testing.cases(my_op), ids=str)
    def test_my_op(case):
        case.run()

With a GPU the kernels run on it. Without one they run in Triton's interpreter, and are built for
sm80, sm90 and sm100.
"""

from opsreg.registry.samples import Maker
from opsreg.testing.accuracy import NotRun, assert_accurate
from opsreg.testing.simulation import interpreted
from opsreg.testing.suite import Case, cases, check

__all__ = ["Case", "Maker", "NotRun", "assert_accurate", "cases", "check", "interpreted"]
