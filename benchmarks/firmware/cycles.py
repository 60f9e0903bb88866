"""Counting what firmware executes, from the emulator's log of every instruction."""

import os
import re
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from benchmarks.firmware.boards import Board, Firmware

_LINE = re.compile(r"^ *([0-9a-f]+):\t([0-9a-f ]+?) *\t(\S+)\t?(.*)")
_FUNCTION = re.compile(r"^[0-9a-f]+ <(.+)>:")
_CONDITIONAL = re.compile(r"b(eq|ne|cs|cc|mi|pl|vs|vc|hi|ls|ge|lt|gt|le)")


class Instruction(NamedTuple):
    function: str
    size: int
    name: str
    operands: str


class Work(NamedTuple):
    instructions: Counter[str]
    cycles: Counter[str]
    """By function. Cycles are a Cortex-M0's, and mean nothing for another core."""


def count_work(firmware: Firmware, folder: Path, drive: Callable[[Board], None]) -> Work:
    """Return what the library executes while `drive` uses a board. The harness does not count."""
    os.mkfifo(log := folder / "trace")
    with ThreadPoolExecutor(1) as pool:
        with Board(
            firmware, folder, ["-singlestep", "-d", "exec,nochain", "-D", str(log)]
        ) as board:
            reading = pool.submit(_steps, log)
            drive(board)
            board.halt()
        steps = reading.result()
    log.unlink()
    own = firmware.tool("nm", "--defined-only", "-j", firmware.program.with_name("board.o")).split()
    listing, work = _listing(firmware), Work(Counter(), Counter())
    for (here, there), times in steps.items():
        if (instruction := listing.get(here)) and instruction.function not in own:
            work.instructions[instruction.function] += times
            cycles = _m0_cycles(instruction, jumps=there != here + instruction.size)
            work.cycles[instruction.function] += times * cycles
    return work


def _steps(log: Path) -> Counter[tuple[int, int]]:
    """Count how often each address was followed by each other."""
    with log.open("rb") as lines:
        steps = Counter(pairwise(line.split(b"/", 2)[1] for line in lines if b"/" in line))
    return Counter({(int(one, 16), int(other, 16)): it for (one, other), it in steps.items()})


def _listing(firmware: Firmware) -> dict[int, Instruction]:
    listing, function = {}, ""
    for line in firmware.tool("objdump", "-d", firmware.program).splitlines():
        if found := _FUNCTION.match(line):
            function = found[1]
        elif found := _LINE.match(line):
            size, name = len(found[2].replace(" ", "")) // 2, found[3].partition(".")[0]
            listing[int(found[1], 16)] = Instruction(function, size, name, found[4])
    return listing


def _m0_cycles(instruction: Instruction, jumps: bool) -> int:
    """With memory that never waits, and the multiplier that takes one cycle."""
    _, _, name, operands = instruction
    if name.startswith(("push", "pop", "ldm", "stm")):
        return 2 + operands.partition("{")[2].count(",") + 3 * ("pc" in operands)
    if name.startswith(("ldr", "str")):
        return 2
    if name == "bl":
        return 4
    always = name in ("b", "bx", "blx") or operands.startswith("pc")
    return 3 if always or (jumps and _CONDITIONAL.fullmatch(name)) else 1
