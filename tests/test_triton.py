"""The package with Triton absent, and with its interpreter switched on."""

import numpy as np
import pytest
import triton

CODE = """
import torch, opsreg
from opsreg.nn import HSTUConfig, HSTUStack

stack = HSTUStack(HSTUConfig.nvidia(width=16, heads=1, qk_width=8, v_width=8, divisor=5), layers=1)
lengths, x = torch.tensor([2, 3]), torch.randn(5, 16)
for _ in range(3):  # Later calls would be replays.
    out = stack(x, opsreg.ops.jagged_offsets(lengths), max_len=5)
with opsreg.pin("reference"):
    torch.testing.assert_close(out, stack(x, opsreg.ops.jagged_offsets(lengths), max_len=5))
print(opsreg.ops.jagged_offsets.explain(lengths))
"""


def test_without_triton_the_references_run(python):
    done = python('import sys; sys.modules["triton"] = None' + CODE)
    assert "not triton: Triton is not installed (pip install triton)" in done.stdout


@pytest.mark.skipif(
    triton.__version__.startswith("3.6") and np.lib.NumpyVersion(np.__version__) >= "2.4.0",
    reason="this Triton's interpreter cannot loop with this NumPy",
)
def test_triton_interpret_runs_the_kernels_on_the_cpu(python):
    assert "on interpreter: triton" in python(CODE, TRITON_INTERPRET="1").stdout
