"""The extractor that devices run, against pandas `rolling`, and on replay's hot path."""

import tempfile
from collections import deque
from itertools import count
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl

from benchmarks.verdict import Figure, conclude, cpu_seconds
from benchmarks.workload import data_file, reference_channels, reference_pipeline
from thinwire.bundle.recording_spec import RecordingSpec
from thinwire.factoring.features import features
from thinwire.operators.blocks import Readings
from thinwire.operators.features.channels import Channel
from thinwire.operators.features.extractor import Extractor
from thinwire.operators.features.spec import Feature
from thinwire.recordings.recording import open_recording

STEP_NS = 40_000_000
STATISTICS = ("mean", "std", "min", "max")


def against_pandas(rows: pl.DataFrame, length: int, hop: int, statistics: tuple[str, ...]) -> float:
    """Return pandas' time over ours for the same table, each from a data frame of its own kind."""
    pipeline = reference_pipeline() | {
        "window": {"length": length, "hop": hop, "features": list(statistics)}
    }
    frame, channels = rows.to_pandas(), reference_channels()

    def rolling() -> pd.DataFrame:
        tables = []
        for _, site in frame.groupby("subject"):
            window = site[channels].rolling(length, min_periods=1, step=hop)
            columns = [getattr(window, name)().add_suffix(f"_{name}") for name in statistics]
            labels = site[["subject", "timestamp", "activity"]].iloc[::hop]
            tables.append(pd.concat([labels, *columns], axis=1))
        return pd.concat(tables)

    ours, theirs = cpu_seconds(lambda: features(pipeline, rows), rolling, rounds=3)
    return theirs / ours


def csv_against_polars(rows: pl.DataFrame, spec: RecordingSpec) -> float:
    """Return our time to read a CSV file into sorted blocks, over polars' time to parse it."""

    def read() -> None:
        with open_recording(path, spec, STEP_NS) as recording:
            channels = [Channel(name, recording.categories(name)) for name in recording.columns]
            deque(recording.blocks(channels), 0)

    with tempfile.TemporaryDirectory() as folder:
        rows.write_csv(path := Path(folder) / "rows.csv")
        ours, theirs = cpu_seconds(read, lambda: pl.read_csv(path, try_parse_dates=True), rounds=3)
    return ours / theirs


def bulk_seconds(values: np.ndarray, wanted: list[Feature], hop: int = 1) -> float:
    """Return the time for five devices to take (45, rows) values in blocks."""
    block = 16_384
    times_ns = np.arange(values.shape[1]) * STEP_NS
    channels = [Channel(str(index)) for index in range(9)]

    def run() -> None:
        for device in np.split(values, 5):
            extractor = Extractor(STEP_NS, hop, channels, wanted)
            for first in range(0, len(times_ns), block):
                rows = slice(first, first + block)
                readings = Readings("", times_ns[rows], (), device[:, rows])
                deque(extractor.push(readings, min(first + block, len(times_ns)) - 1), 0)
            deque(extractor.flush(), 0)

    return cpu_seconds(run, rounds=3)[0]


def live_ms(hop: int, kinds: tuple[str, ...]) -> float:
    """Return the time for one push of 25 rows of 17 channels."""
    channels = [Channel(str(index)) for index in range(17)]
    length = 1 if hop == 1 else 2 * hop
    wanted = [Feature(c.name + kind, c.name, kind, length) for c in channels for kind in kinds]
    extractor, firsts = Extractor(STEP_NS, hop, channels, wanted), count(0, 25)
    values = np.random.default_rng(0).normal(size=(17, 25))

    def push() -> None:
        first = next(firsts)
        readings = Readings("", np.arange(first, first + 25) * STEP_NS, (), values)
        deque(extractor.push(readings, first + 24), 0)

    return 1000 * cpu_seconds(push)[0]


def main() -> None:
    rows = pl.read_parquet(data_file("dsads.parquet"))
    values = np.ascontiguousarray(rows.select(reference_channels()).to_numpy().T, np.float64)
    raw = [Feature(str(index), str(index)) for index in range(9)]
    samples = [Feature("", f.channel, "sample", 50, position=p) for f in raw for p in range(50)]
    half_overlap = {
        "2 s at 50% overlap, mean std min max": against_pandas(rows, 50, 25, STATISTICS),
        "20 s at 50% overlap, mean std min max": against_pandas(rows, 500, 250, STATISTICS),
        "2 s at 50% overlap, mean": against_pandas(rows, 50, 25, ("mean",)),
        "2 s at 50% overlap, median": against_pandas(rows, 50, 25, ("median",)),
    }
    every_tick = against_pandas(rows.filter(subject=1), 1000, 1, STATISTICS)
    wide = csv_against_polars(rows, RecordingSpec(site="subject"))
    readings = rows.filter(subject=1).unpivot(reference_channels()[:9], index="timestamp")
    long = csv_against_polars(readings, RecordingSpec(channel="variable", value="value"))
    conclude(
        [
            *(Figure(name, ratio, "x pandas", at_least=1) for name, ratio in half_overlap.items()),
            Figure("40 s at every tick, mean std min max", every_tick, "x pandas"),
            Figure("time to read a wide CSV", wide, "x polars"),
            Figure("time to read a long CSV", long, "x polars"),
            Figure("228,000 x 45 raw channels", 1000 * bulk_seconds(values, raw), "ms", at_most=60),
            Figure("the same as raw 2 s windows", 1000 * bulk_seconds(values, samples, 25), "ms"),
            Figure("live push of 25 x 17, raw", live_ms(1, ("value",)), "ms", at_most=1),
            Figure("live push of 25 x 17, windows", live_ms(25, STATISTICS), "ms", at_most=1),
        ]
    )


if __name__ == "__main__":
    main()
