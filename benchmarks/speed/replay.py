"""A whole `thinwire replay` process: against a plain script, and on ten times the rows."""

import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import polars as pl

from benchmarks import workload
from benchmarks.verdict import Figure, conclude

THINWIRE = Path(sys.executable).with_name("thinwire")
SCRIPT = """
import sys
import polars as pl
import xgboost

model, recording, output = sys.argv[1:]
booster = xgboost.Booster({"nthread": 1}, model_file=model)
rows = pl.read_parquet(recording, columns=["subject", "timestamp", *booster.feature_names])
chances = booster.inplace_predict(rows[booster.feature_names].to_numpy())
classes = [f"p_{label}" for label in range(chances.shape[1])]
table = rows.select(site="subject", time="timestamp", prediction=chances.argmax(axis=1))
table.hstack(pl.DataFrame(chances, classes)).write_parquet(output)
"""
MEASURE = """
import os, subprocess, sys, time

began = time.perf_counter()
_, status, usage = os.wait4(subprocess.Popen(sys.argv[1:], stdout=subprocess.DEVNULL).pid, 0)
print(time.perf_counter() - began, usage.ru_utime + usage.ru_stime, usage.ru_maxrss)
sys.exit(os.waitstatus_to_exitcode(status))
"""
"""A process inherits its parent's peak memory, so a small one starts each command."""


class Cost(NamedTuple):
    wall_s: float
    cpu_s: float
    peak_mb: float


def run(command: list[str | Path]) -> Cost:
    printed = subprocess.check_output([sys.executable, "-c", MEASURE, *command], text=True)
    wall_s, cpu_s, peak = map(float, printed.split())
    return Cost(wall_s, cpu_s, peak / (2**20 if sys.platform == "darwin" else 2**10))


def least(*commands: list[str | Path], rounds: int) -> list[Cost]:
    """Return each command's least costs. They take turns, after a run that warms the caches."""
    costs = [[run(command) for command in commands] for _ in range(rounds + 1)][1:]
    return [Cost(*map(min, zip(*own, strict=True))) for own in zip(*costs, strict=True)]


def write_ten_times(recording: Path, longer: Path) -> None:
    """Make each site's recording ten times as long, by repeating it on later days."""
    rows = pl.read_parquet(recording)
    days = rows.select((pl.col("timestamp").max() - pl.col("timestamp").min()).dt.total_days())
    later = [pl.col("timestamp") + pl.duration(days=(days.item() + 1) * n) for n in range(10)]
    sites = rows.partition_by("subject")
    pl.concat(site.with_columns(times) for site in sites for times in later).write_parquet(longer)


def main(folder: Path, rounds: int) -> None:
    recording, model = workload.data_file("dsads.parquet"), workload.reference_model_file()
    bundle, longer, output = (folder / name for name in ("a.tw", "long.parquet", "out.parquet"))
    workload.reference_bundle().save(bundle)
    write_ten_times(recording, longer)
    ours, script, usage = least(
        [THINWIRE, "replay", bundle, recording, "-o", output],
        [sys.executable, "-c", SCRIPT, model, recording, folder / "script.parquet"],
        [THINWIRE, "--help"],
        rounds=rounds,
    )
    labels = [pl.read_parquet(path)["prediction"] for path in (output, folder / "script.parquet")]
    tenfold = run([THINWIRE, "replay", bundle, longer, "-o", output])
    predicted = pl.scan_parquet(output).select(pl.len()).collect().item()
    conclude(
        [
            Figure("labels that differ", int((labels[0] != labels[1]).sum()), at_most=0),
            Figure("the script, 228,000 rows", script.wall_s, "s"),
            Figure("replay", ours.wall_s, "s"),
            Figure("replay, wall time", ours.wall_s / script.wall_s, "x script", at_most=1.25),
            Figure("replay, CPU time", ours.cpu_s / script.cpu_s, "x script"),
            Figure("replay, peak memory", ours.peak_mb, "MB"),
            Figure("ten times the rows, predictions", predicted / len(labels[0]), "x", at_least=10),
            Figure("ten times the rows, time", tenfold.wall_s / ours.wall_s, "x", at_most=12),
            Figure("ten times the rows, memory", tenfold.peak_mb / ours.peak_mb, "x", at_most=1.5),
            Figure("--help", usage.wall_s, "s", at_most=0.5),
        ]
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="thinwire-") as scratch:
        main(Path(scratch), rounds=int(sys.argv[1]) if sys.argv[1:] else 5)
