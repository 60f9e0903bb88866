"""Local times with no zone, through the hour that a change of clocks repeats or skips."""

from collections.abc import Iterable
from datetime import timezone

import numpy as np
import polars as pl

from thinwire.bundle.recording_spec import find_zone
from thinwire.operators.blocks import Ints
from thinwire.recordings.tables.table import ROW

_DAY_NS = 86_400 * 10**9


def to_utc(local_ns: pl.Series, zone: str, later: pl.Series | None = None) -> pl.Series:
    """Return UTC nanoseconds: null if skipped, or if repeated and `later` does not say."""
    if isinstance(fixed := find_zone(zone), timezone):
        return local_ns - int(fixed.utcoffset(None).total_seconds()) * 10**9
    choice = pl.lit("null")
    if later is not None:
        choices = {True: "latest", False: "earliest"}
        choice = pl.lit(later.replace_strict(choices, default="null", return_dtype=pl.String))
    local = pl.lit(local_ns).cast(pl.Datetime("ns"))
    zoned = local.dt.replace_time_zone(zone, ambiguous=choice, non_existent="null")
    return pl.select(zoned.dt.epoch("ns")).to_series()


def settle_repeats(chunks: Iterable[pl.DataFrame], zone: str) -> dict[int, bool]:
    """Say, by row number, whether a repeated time is the later one, where the rows' order shows.

    The chunks hold `ROW`, a local `time`, and the columns that tell one series from another.
    """
    repeated, rises, falls = [], 0, 0
    for chunk in chunks:
        steps = chunk["time"].diff()
        rises, falls = rises + int((steps > 0).sum()), falls + int((steps < 0).sum())
        repeated.append(chunk.filter(to_utc(chunk["time"], zone).is_null()))
    if not repeated:
        return {}
    rows = pl.concat(repeated).with_columns((pl.col("time") // _DAY_NS).alias("day"))
    later: dict[int, bool] = {}
    for series in rows.partition_by(rows.drop(ROW, "time").columns):
        # A file may run from the newest row to the oldest.
        series = series.reverse() if falls > rises else series
        if (turn := _find_turn(series["time"].to_numpy())) is not None:
            later |= {row: index > turn for index, row in enumerate(series[ROW])}
    return later


def _find_turn(times: Ints) -> int | None:
    steps = np.diff(times)
    # An hourly series shows the turn only as the same time twice.
    turns = np.flatnonzero(steps <= 0 if len(times) == 2 else steps < 0)
    return int(turns[0]) if len(turns) == 1 else None
