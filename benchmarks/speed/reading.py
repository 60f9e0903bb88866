"""Reading CSV against the released version, and the memory that ten times the rows take."""

import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path

import polars as pl

from benchmarks.verdict import Figure, conclude
from tests.released.release import released_environment
from thinwire.recordings.simulator import simulate

TICKS = 100_000
"""For each of two sites, in the smaller files."""

# Linux hands ru_maxrss down from the parent, so the peak comes from /proc.
READ = """
import re, sys, time
from collections import deque
from thinwire.recordings import recording as reader

def cpu_seconds():
    began = time.process_time()
    with reader.open_recording(sys.argv[1], reader.RecordingSpec(site="site")) as recording:
        channels = [reader.Channel(it, recording.categories(it)) for it in recording.columns]
        deque(recording.blocks(channels), 0)
    return time.process_time() - began

least = min(cpu_seconds() for _ in range(2))
print(least, int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) / 1024)
"""


def plain(rows: pl.DataFrame, path: Path) -> None:
    rows.write_csv(path, float_precision=4)


def shuffled(rows: pl.DataFrame, path: Path) -> None:
    plain(rows.sample(fraction=1, shuffle=True, seed=0), path)


def german(rows: pl.DataFrame, path: Path) -> None:
    dated = rows.with_columns(pl.col("time").dt.strftime("%d.%m.%Y %H:%M:%S%.3f"))
    dated.write_csv(path, float_precision=4, separator=";", decimal_comma=True)


SHAPES: dict[str, Callable[[pl.DataFrame, Path], None]] = {
    "in order": plain,
    "decimal commas": german,
    "shuffled": shuffled,
}


def read(path: Path, environment: Mapping[str, str] | None = None) -> tuple[float, float]:
    """Return the CPU seconds and the peak megabytes of a process that reads a file."""
    command = [sys.executable, "-P", "-c", READ, str(path)]
    seconds, megabytes = subprocess.check_output(command, env=environment).split()
    return float(seconds), float(megabytes)


def main() -> None:
    figures = []
    few, many = (simulate(sites=2, ticks=ticks) for ticks in (TICKS, 10 * TICKS))
    with tempfile.TemporaryDirectory() as folder:
        released, path = released_environment(Path(folder)), Path(folder) / "rows.csv"
        for shape, write in SHAPES.items():
            peaks = []
            for rows in (few, many):
                write(rows, path)
                (ours, peak), (theirs, _) = read(path), read(path, released)
                name = f"{shape}, {rows.height:,} rows"
                figures.append(Figure(f"{name}: CPU", ours / theirs, "x released", at_most=1))
                figures.append(Figure(f"{name}: peak memory", peak, "MB"))
                peaks.append(peak)
            growth = peaks[1] / peaks[0]
            figures.append(
                Figure(f"{shape}: memory at ten times the rows", growth, "x", None, 1.25)
            )
    conclude(figures)


if __name__ == "__main__":
    main()
