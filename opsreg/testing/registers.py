"""Finds a write to the registers of an operand that one of sm90's products is still reading.

Triton lets a product run on into its loop's next turn, up to that turn's first wait. An operand
that does not depend on the wait may be computed ahead of it, into the same registers.
"""

import re
import subprocess
import tempfile
from typing import Any

from opsreg._triton import triton

_INSTRUCTION = re.compile(r"/\*([0-9a-f]+)\*/\s+(@\S+ )?([\w.]+) ?(.*?) ?;")
_PRODUCT_OF_REGISTERS = re.compile(r"R\d+, R(\d+),")
_DESTINATION = re.compile(r"(?:U?P\w+, )?R(\d+)\b")
_WRITE_NO_REGISTER = ("BAR", "BRX", "NANOSLEEP", "R2P", "R2UR", "RET", "WARPSYNC")
_STEP = 16

Code = dict[int, tuple[bool, str, str]]
"""By address: whether the instruction has a condition, its name and its operands."""


def disassembly(binary: Any) -> str:
    """Triton's own stops after 4,096 instructions."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-sass", file.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def overwrites_an_operand(sass: str) -> bool:
    code = {
        int(address, 16): (bool(condition), name, operands)
        for address, condition, name, operands in _INSTRUCTION.findall(sass)
    }
    return any(
        _is_written_while_read(code, address, range(int(found[1]), int(found[1]) + 4))
        for address, (_, name, operands) in code.items()
        if "GMMA" in name and (found := _PRODUCT_OF_REGISTERS.match(operands))
    )


def _is_written_while_read(code: Code, start: int, registers: range) -> bool:
    """Follows each path up to a wait for the product's group, counting the groups that close."""
    paths, seen = [(start, 0)], set()
    while paths:
        address, closed = path = paths.pop()
        if path in seen or address not in code:
            continue
        seen.add(path)
        is_conditional, name, operands = code[address]
        if name.startswith("WARPGROUP.DEPBAR") and closed > int(operands.split()[-1], 16):
            continue
        if set(_written(name, operands)) & set(registers):
            return True
        closed = min(closed + ("GMMA" in name and operands.endswith("gsb0")), 8)
        if name.startswith("BRA"):
            paths.append((int(operands.split()[-1], 16), closed))
        if name not in ("BRA", "EXIT") or is_conditional or "," in operands:
            paths.append((address + _STEP, closed))
    return False


def _written(name: str, operands: str) -> range:
    base, *suffixes = name.split(".")
    found = _DESTINATION.match(operands)
    if not found or base in _WRITE_NO_REGISTER or base.endswith("SETP"):
        return range(0)
    if base.endswith("GMMA"):
        count = int(suffixes[0].split("x")[1]) // 2
    elif base == "LDSM":
        count = int(suffixes[-1]) if suffixes[-1] in ("2", "4") else 1
    elif base.startswith("LD"):
        count = 4 if "128" in suffixes else 2 if "64" in suffixes else 1
    else:
        count = 2 if "WIDE" in suffixes or name == "CS2R" else 1
    return range(int(found[1]), int(found[1]) + count)
