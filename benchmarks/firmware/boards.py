"""Building an export into `board.c`, and driving that from Python. Nothing here is hardware."""

import shutil
import struct
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from enum import IntEnum
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from thinwire.infra.servers.server import NotInstalled
from thinwire.transport.far_end import FarEnd
from thinwire.transport.lorawan.messages import Message

HERE = Path(__file__).parent
WARNINGS = ["-Wall", "-Wextra", "-Werror", "-Wshadow", "-pedantic"]
COUNTS = "frames_sent frames_confirmed ticks_lost ticks_repeated readings_set_aside bad_receipts"
_SMALL = "-Os -ffunction-sections -fdata-sections -nostartfiles -Wl,--gc-sections"
_ARM = f"arm-none-eabi-gcc -mthumb --specs=nano.specs {_SMALL}"
_RISCV = f"riscv64-unknown-elf-gcc --specs=picolibc.specs {_SMALL}"
_NRF51 = "-global nrf51-soc.flash-size=4194304 -global nrf51-soc.sram-size=262144"
_SEMIHOSTED = "-display none -serial none -monitor none -semihosting"


class Target(NamedTuple):
    compiler: str
    emulator: str = ""
    packages: str = "gcc libc6-dev"
    libc: str = "libm.so"
    """A file of the C library, which is a package apart from the compiler's."""
    flash_start: int = 0
    ram_start: int = 0x2000_0000


_ARM_NEEDS = "gcc-arm-none-eabi libnewlib-arm-none-eabi qemu-system-arm", "libc_nano.a"
TARGETS = {
    "host": Target("gcc -std=c99 -fsanitize=address,undefined -fno-sanitize-recover=all"),
    "m0": Target(
        f"{_ARM} -std=c99 -mcpu=cortex-m0", f"qemu-system-arm -M microbit {_NRF51}", *_ARM_NEEDS
    ),
    # In its own dialect, GCC fuses a multiplication and an addition unless the source forbids it.
    "m4": Target(
        f"{_ARM} -std=gnu99 -mcpu=cortex-m4 -mfloat-abi=hard -mfpu=fpv4-sp-d16",
        "qemu-system-arm -M mps2-an386",
        *_ARM_NEEDS,
    ),
    "rv32": Target(
        f"{_RISCV} -std=c99 -march=rv32imac -mabi=ilp32",
        "qemu-system-riscv32 -M virt -bios none",
        "gcc-riscv64-unknown-elf picolibc-riscv64-unknown-elf qemu-system-misc",
        "picolibc.specs",
        0x8000_0000,
        0x8040_0000,
    ),
}


class Status(IntEnum):
    OK, BAD_ARGUMENT, NO_TIME, LATE, LOST, STORAGE, TOO_SMALL, BAD_RECEIPT = range(0, -8, -1)


class Stopped(Exception):
    """The firmware has crashed, or its power was cut."""


class Firmware(NamedTuple):
    target: Target
    library: Path
    program: Path
    objects: list[Path]
    """The library's own."""

    def tool(self, name: str, *arguments: object) -> str:
        """Run one of the compiler's binary tools."""
        return run([self.target.compiler.split()[0].removesuffix("gcc") + name, *arguments])

    def flash_bytes(self) -> int:
        """Return the size of the library alone, with all that it takes from libc and libgcc."""
        symbols = self.tool("nm", "--defined-only", "-g", "-j", *self.objects).split()
        alone = self.program.with_name("alone")
        roots = [f"-Wl,-u,{name}" for name in symbols if name.startswith("tw_")]
        run([*_linker(self.target), "-Wl,-e,tw_begin", *roots, *self.objects, "-lm", "-o", alone])
        text, data, *_ = self.tool("size", alone).splitlines()[1].split()
        return int(text) + int(data)


def require(packages: str, *needs: str | Path) -> None:
    """Each need is the name of a program, or the path of a file."""
    for need in needs:
        if not (need.exists() if isinstance(need, Path) else shutil.which(need)):
            raise NotInstalled(f"This needs {need}: apt install {packages}")


def run(command: Sequence[object], folder: Path | None = None) -> str:
    done = subprocess.run([*map(str, command)], cwd=folder, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{command[0]} failed:\n{done.stdout[-4000:]}{done.stderr[:8000]}")
    return done.stdout


def build(library: Path, target_name: str) -> Firmware:
    """Compile an exported folder, in a folder beside it."""
    target = TARGETS[target_name]
    compiler = target.compiler.split()[0]
    require(target.packages, compiler, *target.emulator.split()[:1])
    require(target.packages, Path(run([compiler, f"-print-file-name={target.libc}"]).strip()))
    folder = library.with_name(f"{library.name}-{target_name}")
    folder.mkdir(exist_ok=True)
    sources = sorted(library.glob("src/*.c"))
    flags = [*WARNINGS, f"-I{library / 'src'}", *sources, HERE / "board.c"]
    run([*target.compiler.split(), "-c", *flags], folder)
    objects = [folder / f"{it.stem}.o" for it in sources]
    run([*_linker(target), *objects, "board.o", "-lm", "-o", "firmware"], folder)
    return Firmware(target, library, folder / "firmware", objects)


def _linker(target: Target) -> list[str]:
    places = [f"-Wl,--defsym={it}={getattr(target, it)}" for it in ("flash_start", "ram_start")]
    return target.compiler.split() + (
        [*places, f"-T{HERE / 'board.ld'}"] if target.emulator else []
    )


class Board:
    """Running firmware. Its methods are the library's calls, made at `now_ms`."""

    def __init__(self, firmware: Firmware, folder: Path, options: Sequence[str] = ()) -> None:
        """Its flash is the file `flash` in `folder`. `options` go to the emulator."""
        self.firmware, self.folder, self.now_ms = firmware, folder, 0
        self._command = [str(firmware.program)]
        if emulator := firmware.target.emulator:
            self._command[:0] = [*emulator.split(), *_SEMIHOSTED.split(), *options, "-kernel"]
        self._power_on()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(BrokenPipeError), self._process:
            self._process.kill()

    def reset(self) -> None:
        """Lose all but the flash."""
        self.__exit__()
        self._power_on()

    def halt(self) -> None:
        """End in good order, so that the emulator finishes its log."""
        self._process.communicate()

    def _power_on(self) -> None:
        pipe = subprocess.PIPE
        self._process: Any = subprocess.Popen(
            self._command, stdin=pipe, stdout=pipe, cwd=self.folder
        )

    def order(self, letter: str, number: int = 0, payload: bytes = b"") -> tuple[int, bytes]:
        head = struct.pack("<IIiI", ord(letter), self.now_ms % 2**32, number, len(payload))
        try:
            self._process.stdin.write(head + payload)
            self._process.stdin.flush()
            result, size = struct.unpack("<iI", self._process.stdout.read(8))
        except (BrokenPipeError, struct.error) as error:
            raise Stopped from error
        return result, self._process.stdout.read(size)

    def begin_in_memory(self, size: int = 65_536) -> int:
        return self.order("M", size)[0]

    def begin_in_flash(self, page_bytes: int = 1024, pages: int = 16, write_bytes: int = 8) -> int:
        if not (flash := self.folder / "flash").exists():
            flash.write_bytes(b"\xff" * page_bytes * pages)
        return self.order("B", 0, struct.pack("<3I", page_bytes, pages, write_bytes))[0]

    def set_time(self, unix_ms: int) -> int:
        return self.order("T", 0, struct.pack("<q", unix_ms))[0]

    def read(self, values: Any) -> int:
        return self.order("R", 0, np.asarray(values, "<f4").tobytes())[0]

    def read_one(self, channel: int, value: float) -> int:
        return self.order("O", channel, struct.pack("<f", value))[0]

    def unavailable(self, channel: int) -> int:
        return self.order("U", channel)[0]

    def frame(self, most_bytes: int = 4096) -> bytes | Status:
        size, message = self.order("F", most_bytes)
        return message[:size] if size > 0 else Status(size)

    def frames(self, most_bytes: int = 4096) -> list[bytes]:
        """Return the messages that are due."""
        messages = []
        while isinstance(message := self.frame(most_bytes), bytes):
            messages.append(message)
        return messages

    def receipt(self, message: bytes) -> int:
        return self.order("C", 0, message)[0]

    def uplink(self, most_bytes: int) -> Message | Status:
        size, message = self.order("F", most_bytes)
        return Message(message[0], message[1 : size + 1]) if size > 0 else Status(size)

    def downlink(self, message: Message) -> int:
        return self.order("C", *message)[0]

    def connected(self) -> int:
        return self.order("N")[0]

    def flush(self) -> int:
        return self.order("L")[0]

    def is_drained(self) -> bool:
        return bool(self.order("D")[0])

    def counts(self) -> dict[str, int]:
        return dict(zip(COUNTS.split(), struct.unpack("<6I", self.order("K")[1]), strict=True))

    def cut_power_after(self, written_bytes: int) -> None:
        self.order("P", written_bytes)

    def fail_read(self, number: int) -> None:
        """Make one later read of the flash fail."""
        self.order("E", number)

    def state_bytes(self) -> int:
        return self.order("K")[0]

    def stack_bytes(self) -> int:
        """Return the most that any call has used, on an emulator."""
        return self.order("S")[0]


class Bridge:
    """The bridge's own far end, joined to a board with no broker between them."""

    unsent, connects = 0, 1

    def __init__(self, receipts_s: float = 5, *, takes_runs: bool = True) -> None:
        self.far_end = FarEnd(receipts_s, takes_runs=takes_runs)
        self.messages: list[bytes] = []
        self.frames: list[bytes] = []
        self.receipts: list[bytes] = []

    def most_bytes(self, topic: str) -> int:
        return 1024

    def publish(self, topic: str, payload: bytes, qos: int) -> bool:
        self.receipts.append(payload)
        return True

    def answer(self, messages: list[bytes], unix_s: float) -> list[bytes]:
        """Take messages, and return the receipts that are due."""
        self.messages += messages
        for message in messages:
            if arrival := self.far_end.take("link", message):
                self.frames.append(arrival.frame)
                self.far_end.settle(arrival, unix_s)
        sent = len(self.receipts)
        self.far_end.publish(self, unix_s, unix_s)  # type: ignore[arg-type]
        return self.receipts[sent:]

    def serve(self, board: Board, unix_s: float, most_bytes: int = 4096) -> None:
        """Pass messages both ways until neither end has more to say."""
        while receipts := self.answer(board.frames(most_bytes), unix_s):
            for receipt in receipts:
                board.receipt(receipt)


def play(
    board: Board, readings: Any, bridge: Bridge, most_bytes: int = 4096, polls_every: int = 1
) -> None:
    """Give a board that has begun a block of `Readings`, and deliver all its frames."""
    times_ms = (readings.times_ns // 10**6).tolist()
    board.now_ms = times_ms[0]
    board.set_time(times_ms[0])
    for row, board.now_ms in enumerate(times_ms):
        board.read(readings.values[:, row])
        for channel in [] if readings.gone is None else np.flatnonzero(readings.gone[:, row]):
            board.unavailable(channel)
        if row % polls_every == 0:
            bridge.serve(board, board.now_ms / 1000, most_bytes)
    board.flush()
    bridge.serve(board, board.now_ms / 1000, most_bytes)
