"""Flash, RAM and processor time of exported C, on emulators. Nothing here ran on hardware.

The nodes are the reference torso with `--flash 8kB`, the same without its coding model, the torso
of an int8 perceptron, and the occupancy data's first sensor, sending on change.

Flash is the library as GCC links it with `-Os`, with all that it takes from libc and libgcc. RAM is
its state and the deepest stack that any call reached. Neither counts the outbox or the caller's
message. QEMU logs each instruction that the library executes. Cycles are worked out from those, by
the Cortex-M0's timings with memory that never waits. The body bytes are those of the C's own frames
for all test rows, from the host's build, and each frame is checked against Python's.

The data is credited in examples/README.md.
"""

import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl

from benchmarks import workload
from benchmarks.firmware import boards
from benchmarks.firmware.boards import Board, Bridge
from benchmarks.firmware.cycles import count_work
from benchmarks.size import slow
from benchmarks.verdict import Figure, conclude
from thinwire import Bundle, export, train
from thinwire.edge.nodes.device import Device, Ticks
from thinwire.operators.blocks import Readings
from thinwire.operators.frames.header import peek
from thinwire.operators.live.clocks import Now

CLOCK_HZ = 16e6
FLASH = "8kB"
_SAMPLED_FRAMES = 38
"""Two of each activity."""


def readings_of(bundle: Bundle, node: str, rows: pl.DataFrame) -> Readings:
    names = tuple(channel.name for channel in bundle.parts[node].channels)
    values = rows.select(names).cast(pl.Float32).to_numpy().T.astype(np.float64)
    return Readings("site", rows["timestamp"].dt.epoch("ns").to_numpy(), names, values)


def sampled(readings: Readings, frames: int) -> Readings:
    """Return whole frames from all over a recording, joined without gaps."""
    ticks = workload.FRAME_TICKS
    firsts = (np.arange(frames) + 0.5) * len(readings.times_ns) / frames // ticks * ticks
    rows = (firsts.astype(int)[:, None] + np.arange(ticks)).ravel()
    return replace(
        readings, times_ns=readings.times_ns[: len(rows)], values=readings.values[:, rows]
    )


def measure(
    name: str, library: Path, readings: Readings, step_ns: int, *, judged: bool = False
) -> Iterator[Figure]:
    ticks, memory = len(readings.times_ns), {}
    share = 100 * 1e9 / step_ns / ticks / CLOCK_HZ

    def drive(board: Board) -> None:
        board.begin_in_memory()
        boards.play(board, readings, Bridge())
        memory.update(state=board.state_bytes(), stack=board.stack_bytes())

    for core in ("m0", "rv32"):
        firmware, label = boards.build(library, core), f"{name}, {core.upper()}"
        work = count_work(firmware, library.parent, drive)
        flash, ram, cpu = (16_000, 1000, 1) if judged and core == "m0" else (None,) * 3
        yield Figure(f"{label}: flash", firmware.flash_bytes(), "bytes", at_most=flash)
        yield Figure(f"{label}: state", memory["state"], "bytes")
        yield Figure(f"{label}: state and stack", sum(memory.values()), "bytes", at_most=ram)
        yield Figure(f"{label}: a tick", work.instructions.total() / ticks, "instructions")
        if core == "m0":
            yield Figure(f"{label}: a tick", work.cycles.total() / ticks, "cycles")
            yield Figure(f"{label}: time", work.cycles.total() * share, "% of 16 MHz", at_most=cpu)


def site_bytes(bundle: Bundle, rows: pl.DataFrame, folder: Path) -> Iterator[Figure]:
    body = unlike = 0
    for node in bundle.devices:
        export(bundle, node, folder / node)
        firmware = boards.build(folder / node, "host")
        for own in rows.partition_by("subject"):
            readings, bridge = readings_of(bundle, node, own), Bridge()
            with Board(firmware, folder) as board:
                board.begin_in_memory()
                boards.play(board, readings, bridge, polls_every=workload.FRAME_TICKS)
            device = Device("site", bundle.node(node), bundle.pipeline)
            features = device.features([device.read(readings, 0), Ticks(then="ends")])
            framed = device.encode(features, Now(0, 0))
            expected = bundle.node(node).frames.pack_framed(framed, compiled=True)
            body += sum(len(it) - peek(it).header_bytes for it in bridge.frames)
            unlike += len(set(expected) ^ set(bridge.frames))
    yield Figure("reference site: body", body / rows.height, "bytes a prediction", at_most=16)
    yield Figure("reference site: frames unlike Python's", unlike, "frames", at_most=0)


def figures(folder: Path) -> Iterator[Figure]:
    bundle, (training, test) = workload.reference_bundle(FLASH), workload.reference_rows()
    step_ns, wearer = bundle.pipeline.step_ns, test.filter(subject=1)
    torso = sampled(readings_of(bundle, "torso", wearer), _SAMPLED_FRAMES)
    yield from site_bytes(bundle, test, folder)
    yield from measure("torso", folder / "torso", torso, step_ns, judged=True)

    export(bundle, "torso", folder / "plain", tables=False)
    yield from measure("torso, no tables", folder / "plain", torso, step_ns)

    network = train(workload.reference_pipeline(), training, model="mlp", int8=True, flash=FLASH)
    export(network, "torso", folder / "mlp")
    few = sampled(readings_of(network, "torso", wearer), 4)
    yield from measure("torso, int8 MLP", folder / "mlp", few, step_ns)

    case = slow.prepare("occupancy")
    export(case.on_change, "s1", folder / "s1", tables=False)
    sensor = readings_of(case.on_change, "s1", case.later.head(1000))
    yield from measure(
        "occupancy s1, no tables", folder / "s1", sensor, case.on_change.pipeline.step_ns
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        conclude(figures(Path(scratch)))
