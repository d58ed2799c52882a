"""Looks in the Gluon kernels' machine code for the two faults that `hopper.products` describes.

Under either, what a product reads depends on the path by which it was reached.
"""

import re
from collections import defaultdict

import pytest
import torch

import opsreg
from opsreg.testing import registers, simulation
from opsreg.testing.trial import Trial


def written(name, operands):
    if found := re.match(r"UR(\d+)", operands):
        return {f"UR{int(found[1]) + n}" for n in range(2 if re.search("64|WIDE", name) else 1)}
    return {f"R{n}" for n in registers._written(name, operands)}


def read_by_product(operands):
    left, tiles = re.match(r"R\d+, (?:R(\d+), )?gdesc\[UR(\d+)", operands).groups()
    descriptors = [f"UR{int(tiles) + n}" for n in range(2 if left else 0, 4)]
    return descriptors + [f"R{int(left) + n}" for n in range(4 if left else 0)]


def operands_of_two_origins(sass):
    code = {int(at, 16): rest for at, *rest in registers._INSTRUCTION.findall(sass)}
    writes, before = {at: written(*x[1:]) for at, x in code.items()}, defaultdict(list)
    for at, (condition, name, operands) in code.items():
        if name.startswith("BRA"):
            before[int(operands.split()[-1], 16)].append(at)
        if name not in ("BRA", "EXIT") or condition or "," in operands:
            before[at + 16].append(at)

    def origins(start, register):
        """The kernel's entry counts as one."""
        paths, seen = [*before[start]], set()
        while paths:
            if (at := paths.pop()) not in seen:
                seen.add(at)
                paths += [] if register in writes[at] else before[at]
        return {at for at in seen if register in writes[at] or at == 0}

    read = {at: read_by_product(x[2]) for at, x in code.items() if "GMMA" in x[1]}
    assert read
    return {x for at in read for x in read[at] if len(origins(at, x)) > 1}


PRODUCT = "HGMMA.64x64x16.F32.BF16 R24, R8, gdesc[UR4], R24, gsb0"
LOAD, DESCRIBE = "LDSM.16.M88.4 R8, [R2]", "UIADD3.64 UR6, UR8, 0x2, URZ"


@pytest.mark.parametrize(
    ("lines", "found"),
    [
        ([LOAD, DESCRIBE, PRODUCT, "@P0 BRA 0x10"], set()),
        ([LOAD, DESCRIBE, PRODUCT, "F2FP.BF16.F32.PACK_AB R9, R2, R3", "@P0 BRA 0x10"], {"R9"}),
        ([LOAD, "@P0 BRA 0x30", DESCRIBE, PRODUCT], {"UR6", "UR7"}),
    ],
)
def test_both_faults_are_found(lines, found):
    sass = "\n".join(f"/*{16 * n:04x}*/  {line} ;" for n, line in enumerate(lines))
    assert operands_of_two_origins(sass) == found


@pytest.mark.parametrize(
    ("name", "sample", "kernels"),
    [
        ("hstu_attention", -1, 2),
        ("hstu_attention_layer", -1, 4),
        ("paged_attention", 1, 1),
        ("paged_attention", 6, 1),
        ("paged_mla", 1, 1),
        ("grouped_mm", 1, 2),
        ("grouped_mm_fp8", 1, 1),
        ("triangle_multiplication", 2, 2),
    ],
)
def test_no_kernel_has_either(name, sample, kernels):
    op = getattr(opsreg.ops, name)
    trial = Trial(op, "hopper", sample, torch.bfloat16, "cpu", on_triton=True)
    given = trial.arguments()
    given |= {"scale": None} if "scale" in given else {}
    with opsreg.pin("hopper"), simulation.built_for("sm90") as binaries:
        trial.evaluate(trial.call, given)
    in_gluon = {x.hash: x for x in binaries if "warp_specialize" in x.asm["ttgir"]}.values()
    assert len({x.name for x in in_gluon}) == kernels
    for binary in in_gluon:
        found = operands_of_two_origins(registers.disassembly(binary))
        if binary.name == "prefill_kernel":  # Each step makes the next one's left factor.
            found = {x for x in found if x.startswith("UR")}
        assert not found, binary.name
