"""Read the machine code that `nvdisasm -c` prints."""

import re
from typing import NamedTuple

_LABEL = re.compile(r"(\.L_x_\d+):")
_INSTRUCTION = re.compile(r"\s*/\*([0-9a-f]{4,})\*/\s+(@\S+\s+)?(\S+)\s*(.*?)\s*;")
_TENSOR_CORES = ("HMMA", "HGMMA", "UTCHMMA")
_WRITE_NO_REGISTER = ("ST", "LDGSTS", "BAR", "BRA", "RED", "WARPGROUP", "DEPBAR", "EXIT", "NOP")
_PREDICATE_COMES_FIRST = ("SHFL", "LOP3", "ULOP3", "R2UR")
_COPIES = ("MOV", "UMOV", "R2UR", "IMAD.MOV.U32")


class Instruction(NamedTuple):
    address: str
    is_predicated: bool
    opcode: str
    operands: list[str]
    jumps_to: int | None = None


def parse(text):
    code, labels = [], {}
    for line in text.splitlines():
        if label := _LABEL.match(line):
            labels[label[1]] = len(code)
        elif found := _INSTRUCTION.match(line):
            operands = [part.strip().removesuffix(".reuse") for part in found[4].split(",")]
            code.append(Instruction(found[1], bool(found[2]), found[3], operands))
    return [
        x._replace(jumps_to=labels[x.operands[-1].strip("`()")])
        if x.opcode.startswith("BRA")
        else x
        for x in code
    ]


def innermost_loops(code):
    """The bodies of the innermost loops that use tensor cores."""
    # Past the last exit lie the retries of barrier waits, which also jump backwards.
    end = max(index for index, x in enumerate(code) if x.opcode == "EXIT")
    loops = [
        range(x.jumps_to, index + 1)
        for index, x in enumerate(code[:end])
        if x.jumps_to is not None
        and any(y.opcode.startswith(_TENSOR_CORES) for y in code[x.jumps_to : index])
    ]
    return [
        code[loop.start : loop.stop]
        for loop in loops
        if not any(other != loop and other[0] in loop and other[-1] in loop for other in loops)
    ]


def count_spills(code):
    return sum(x.opcode.startswith(("STL", "LDL")) for x in code)


def is_serialised(code):
    """Where ptxas gives up on overlapping HGMMAs, each one signals its own end."""
    matmuls = [x for x in code if x.opcode.startswith("HGMMA")]
    return len(matmuls) > 1 and all("gsb0" in x.operands for x in matmuls)


def wgmma_hazards(code):
    """The two signs of ptxas miscompiling Hopper's asynchronous matmul (see docs/testing.md).

    One is a write to a register that an unfinished HGMMA uses. The other is an HGMMA whose
    shared-memory descriptor is not set on every path to it.
    """
    before = {0: (frozenset(), frozenset())}  # registers (perhaps in flight, surely set)
    pending = [0]
    while pending:
        index = pending.pop()
        in_flight, defined = _after(code[index], *before[index])
        for successor in _successors(code, index):
            known = before.get(successor, (in_flight, defined))
            merged = known[0] | in_flight, known[1] & defined
            if before.get(successor) != merged:
                before[successor] = merged
                pending.append(successor)

    hazards = []
    for index, (in_flight, defined) in sorted(before.items()):
        x = code[index]
        if x.opcode.startswith("HGMMA"):
            hazards += [f"{x.address}: {r} is not set" for r in sorted(_descriptor(x) - defined)]
        else:
            hazards += [f"{x.address}: {r} is in flight" for r in sorted(_written(x) & in_flight)]
    return hazards


def _successors(code, index):
    x = code[index]
    may_go_on = x.is_predicated or not (x.opcode == "EXIT" or x.opcode.startswith("BRA"))
    if x.jumps_to is not None:
        yield x.jumps_to
        may_go_on = may_go_on or len(x.operands) > 1
    if may_go_on and index + 1 < len(code):
        yield index + 1


def _after(x, in_flight, defined):
    if x.opcode.startswith("HGMMA"):
        columns = int(x.opcode.split(".")[1].split("x")[1])
        in_flight |= _registers(x.operands[0], columns // 2) | _registers(x.operands[1], 4)
    elif x.opcode.startswith("WARPGROUP.DEPBAR") and x.operands[1] == "0x0":
        in_flight = frozenset()
    elif _copies_what_is_not_set(x, defined):
        defined -= _written(x)
    elif not x.is_predicated:
        defined |= _written(x)
    return in_flight, defined


def _copies_what_is_not_set(x, defined):
    if x.opcode in _COPIES:
        return not _registers(x.operands[-1], 1) <= defined
    sources = [operand for operand in x.operands[1:] if re.fullmatch(r"UR\d+", operand)]
    return x.opcode.startswith("U") and not set(sources) - _written_after_predicate(x) <= defined


def _written_after_predicate(x):
    return _written(x) if re.fullmatch(r"U?P\w", x.operands[0]) else frozenset()


def _written(x):
    if x.opcode.startswith(_WRITE_NO_REGISTER):
        return frozenset()
    skips = re.fullmatch(r"U?P\w", x.operands[0]) and x.opcode.startswith(_PREDICATE_COMES_FIRST)
    count = 1
    if re.search(r"\.128|^LDSM.*\.4", x.opcode):
        count = 4
    elif re.search(r"\.64|WIDE|^LDSM.*\.2|^CS2R$", x.opcode):
        count = 2
    return _registers(x.operands[1 if skips else 0], count)


def _descriptor(x):
    """The descriptor's four registers, less the two that describe A if A is in registers."""
    first = int(re.search(r"gdesc\[UR(\d+)", " ".join(x.operands))[1])
    has_a = x.operands[1].startswith("gdesc")
    return _registers(f"UR{first}", 4) if has_a else _registers(f"UR{first + 2}", 2)


def _registers(operand, count):
    found = re.fullmatch(r"(U?R)(\d+)", operand)
    return frozenset(f"{found[1]}{int(found[2]) + n}" for n in range(count if found else 0))
