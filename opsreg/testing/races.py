"""Finds races that Triton builds on sm90, and that results show only now and then."""

import re
from collections import Counter
from typing import Any

from opsreg.testing import registers
from opsreg.testing.accuracy import require

_VALUE = r"%[\w.$-]+"
_PRODUCT_OF_REGISTERS = re.compile(r"ttng\.warp_group_dot .*: tensor<")
_REMEDY = "add that product to its accumulator with tl.fma(product, 1.0, acc)"


def require_none(binary: Any) -> None:
    race = found_in(binary)
    require(not race, f"{binary.name} {race}")


def found_in(binary: Any) -> str | None:
    ttgir = binary.asm.get("ttgir", "")
    if has_race(ttgir):
        return (
            "prefetches into a buffer that an unfinished tl.dot is reading. That happens where a "
            f"loop loads an operand that has other readers too; {_REMEDY}"
        )
    if has_unused_barrier(ttgir):
        return (
            "initialises a barrier that it never uses. Triton gives that memory to another buffer, "
            "which the barrier then corrupts; leave it out"
        )
    may_overwrite = _PRODUCT_OF_REGISTERS.search(ttgir)
    if may_overwrite and registers.overwrites_an_operand(registers.disassembly(binary)):
        return (
            "overwrites the left operand of an unfinished tl.dot. That happens where a loop "
            f"computes it ahead of its other products; {_REMEDY}"
        )
    return None


def has_race(ttgir: str) -> bool:
    """Whether a ring of buffers has more copies ahead than slots while a product still reads it."""
    ring_of: dict[str, int] = {}
    slots: dict[int, int] = {}
    copies: Counter[int] = Counter()
    unfinished: list[set[int]] = []
    for number, line in enumerate(ttgir.splitlines()):
        if not (found := re.match(rf"\s*({_VALUE})\S* = (\w+\.\w+)(.*)", line)):
            continue
        result, operation, rest = found.groups()
        rings = [ring_of[value] for value in re.findall(_VALUE, rest) if value in ring_of]
        ring_of.pop(result, None)
        if operation == "ttg.local_alloc" and (size := re.match(r" : \(\) -> \S+?<(\d+)x", rest)):
            ring_of[result], slots[number] = number, int(size[1])
        elif operation.startswith("ttg.memdesc_") and rings:
            ring_of[result] = rings[0]
        elif operation == "ttng.warp_group_dot":
            unfinished.append(set(rings))
        elif operation == "ttng.warp_group_dot_wait":
            left = int(re.findall(r"pendings = (\d+)", rest)[0])
            unfinished = unfinished[max(len(unfinished) - left, 0) :]
        elif operation == "ttg.async_copy_global_to_local" and rings:
            ring = rings[0]
            copies[ring] += 1
            if copies[ring] > slots[ring] and any(ring in read for read in unfinished):
                return True
    return False


def has_unused_barrier(ttgir: str) -> bool:
    """Workers name their values anew, and are not read. To be passed to them is a use."""
    array_of: dict[str, str] = {}
    initialised, used = set[str](), set[str]()
    for line in ttgir.partition("partition0(")[0].splitlines():
        values = re.findall(_VALUE, line)
        if "= ttg.local_alloc" in line:
            array_of[values[0]] = values[0]
        elif "= ttg.memdesc_" in line and values[1] in array_of:
            array_of[values[0]] = array_of[values[1]]
        else:
            arrays = {array_of[value] for value in values if value in array_of}
            (initialised if "ttng.init_barrier" in line else used).update(arrays)
    return bool(initialised - used)
