import re

import pytest
import torch
import triton
import triton.language as tl

from opsreg.testing import races, registers, simulation

PRODUCT = "HGMMA.64x64x16.F32.BF16 R24, R8, gdesc[UR4].tnspB, R24, gsb0"
OTHER = "HGMMA.64x64x16.F32.BF16 R88, gdesc[UR8], R88, gsb0"
WAIT, WAIT_BUT_ONE = (f"WARPGROUP.DEPBAR.LE gsb0, 0x{n}" for n in (0, 1))
WRITE, AGAIN = "F2FP.BF16.F32.PACK_AB R11, R2, R3", "@P0 BRA 0x0"


@pytest.mark.parametrize(
    ("lines", "overwrites"),
    [
        ([WRITE, OTHER, WAIT, PRODUCT, AGAIN], True),
        ([OTHER, WAIT, WRITE, PRODUCT, AGAIN], False),
        ([PRODUCT, WAIT_BUT_ONE, WRITE], True),
        ([PRODUCT, OTHER, WAIT_BUT_ONE, WRITE], False),
        ([PRODUCT, "@P0 BRA 0x30", WAIT, WRITE], True),
        ([PRODUCT, "BRA 0x30", WRITE, WAIT], False),
        ([PRODUCT, "IMAD.WIDE R7, R2, R3, R4"], True),
        ([PRODUCT, "SHFL.BFLY PT, R9, R2, 0x1, 0x1f"], True),
        ([PRODUCT, "ISETP.GE.AND P0, PT, R8, R2, PT", "STS [R8], R9", "MOV R12, R8"], False),
    ],
)
def test_a_write_counts_until_the_product_is_waited_for(lines, overwrites):
    sass = "\n".join(f"/*{16 * n:04x}*/  {line} ;" for n, line in enumerate(lines))
    assert registers.overwrites_an_operand(sass) == overwrites


@triton.jit
def weighing_kernel(a, out):
    tile = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)
    x = tl.load(a + tile)
    tl.store(out + tile, tl.dot(tl.dot(x, x).to(tl.float16), x))


def test_a_write_that_is_planted_in_a_real_build_is_found(monkeypatch):
    with simulation.built_for("sm90") as binaries:
        weighing_kernel[(1,)](torch.zeros(4096, dtype=torch.float16), torch.zeros(4096))
    races.require_none(binaries[0])
    sass = registers.disassembly(binaries[0])
    operand = re.findall(r"HGMMA\S+ R\d+, (R\d+),", sass)[-1]
    planted = sass.replace(WAIT, f"MOV {operand}, RZ")
    monkeypatch.setattr(registers, "disassembly", lambda binary: planted)
    with pytest.raises(AssertionError, match="weighing_kernel overwrites the left operand"):
        races.require_none(binaries[0])
