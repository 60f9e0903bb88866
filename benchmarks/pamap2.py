"""The PAMAP2 shape: three inertial units of 17 channels, and a heart-rate monitor.

The recording (Reiss and Stricker 2012; UCI 231; CC BY 4.0) has one activity, so the five classes
are made up: they are its five fifths. The models are of a realistic size, and mean nothing.
"""

from typing import Any

import polars as pl

from benchmarks.workload import data_file

UNITS = ("hand", "chest", "ankle")


def rows(step_ns: int) -> pl.DataFrame:
    """Return the recording, with its rows a step apart."""
    table = pl.read_parquet(data_file("pamap2_subject109.parquet"))
    index = pl.int_range(pl.len())
    return table.select(
        (index * step_ns).cast(pl.Datetime("ns", "UTC")).alias("time"),
        (index * 5 // pl.len()).alias("fifth"),
        pl.col("heart_rate").fill_nan(None).forward_fill(),
        *(pl.col(f"^{unit}_.*$") for unit in UNITS),
    )


def pipeline(step_ns: int, max_delay: str = "1s") -> dict[str, Any]:
    return {
        "name": "pamap2",
        "step": f"{step_ns}ns",
        "max_delay": max_delay,
        "recording": {"time": "time", "target": "fifth"},
        "devices": {it: {"channels": [f"{it}_*"]} for it in (*UNITS, "heart")},
    }
