"""The reference workload: five body-worn units, 19 activities and an XGBoost model.

The data is "Daily and Sports Activities" (Altun, Barshan and Tuncel 2010; UCI 256; CC BY 4.0).
"""

import os
import sys
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import polars as pl

if TYPE_CHECKING:
    import xgboost

    from thinwire.bundle.bundle import Bundle

DEVICES = ("torso", "right_arm", "left_arm", "right_leg", "left_leg")
FRAME_TICKS = 25
LAST_TRAINING_SEGMENT = 11


def data_file(name: str) -> Path:
    """Return a recording in the folder that THINWIRE_DATA names."""
    folder = os.environ.get("THINWIRE_DATA")
    if not folder or not (Path(folder) / name).exists():
        raise SystemExit(f"Set THINWIRE_DATA to a folder that holds {name}.")
    return Path(folder) / name


def cache_file(name: str) -> Path:
    """Return where to keep something that is slow to make."""
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "thinwire" / "bench"
    folder.mkdir(parents=True, exist_ok=True)
    return folder / name


@cache
def reference_rows() -> tuple[pl.DataFrame, pl.DataFrame]:
    """Return the training and test rows, cut by time since neighbouring rows are nearly equal."""
    rows = pl.read_parquet(data_file("dsads.parquet"))
    early = pl.col("segment") <= LAST_TRAINING_SEGMENT
    return rows.filter(early), rows.filter(~early)


def reference_channels() -> list[str]:
    """Return the 45 channels, device by device."""
    columns = pl.read_parquet_schema(data_file("dsads.parquet"))
    return [name for device in DEVICES for name in columns if name.startswith(f"{device}_")]


def reference_pipeline() -> dict[str, Any]:
    """Return the tables of the pipeline file."""
    return {
        "name": "activity",
        "step": "40ms",
        "max_delay": "1s",
        "recording": {"time": "timestamp", "site": "subject", "target": "activity"},
        "devices": {device: {"channels": [f"{device}_*"]} for device in DEVICES},
    }


def reference_model_file() -> Path:
    """Return the saved reference model, training it on first use. Class k is `activity_id` k+1."""
    import xgboost

    path = cache_file(f"reference-xgboost-{xgboost.__version__}.ubj")
    if not path.exists():
        rows, channels = reference_rows()[0].gather_every(3), reference_channels()
        labels = rows["activity_id"].to_numpy() - 1
        matrix = xgboost.DMatrix(rows.select(channels).to_numpy(), labels, feature_names=channels)
        settings = {"objective": "multi:softprob", "num_class": 19, "max_depth": 6, "eta": 0.4}
        unfinished = path.with_name(f"{os.getpid()}-{path.name}")
        xgboost.train(settings, matrix, num_boost_round=25).save_model(unfinished)
        unfinished.replace(path)
    return path


def reference_model() -> "xgboost.Booster":
    """Return the reference model, with its features named."""
    import xgboost

    return xgboost.Booster(model_file=reference_model_file())


@cache
def reference_bundle(flash: str | None = None) -> "Bundle":
    """Return the reference model split over the five devices, with tables from training rows."""
    from thinwire.factoring.split import split

    return split(reference_pipeline(), reference_model(), reference_rows()[0], flash=flash)


def seed() -> int:
    """Return the number after `--seed` among a benchmark's arguments, or else 0."""
    return int(sys.argv[sys.argv.index("--seed") + 1]) if "--seed" in sys.argv else 0


def on_test_rows(bundle: "Bundle") -> dict[str, float]:
    """Return a trained bundle's bytes on the test rows, and its accuracies in per cent.

    They are `accuracy`, the worst with a device `silent`, and what training `reported`.
    """
    from thinwire.factoring.measure import measure_bytes
    from thinwire.factoring.table import feature_table
    from thinwire.factoring.training.scores import predictions

    table = feature_table(bundle.pipeline, reference_rows()[1])
    truth = table.to_frame()["activity"].to_numpy()
    whole, *silent = (
        100 * (bundle.cloud.output.labels(predictions(bundle, table, lost)) == truth).mean()
        for lost in ([], *([device] for device in bundle.devices))
    )
    reported = 100 * bundle.cloud.report["training"]["test"]
    scores = {"accuracy": whole, "silent": min(silent), "reported": reported}
    return scores | dict(measure_bytes(bundle, table)["bytes"])
