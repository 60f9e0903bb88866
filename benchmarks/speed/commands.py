"""Every command as a process, on small and large simulated inputs. Name cases to run only those.

A ratio is to the CPU time of a script in which the model's own library loads it and predicts.
"""

import pickle
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl

from benchmarks.speed.replay import THINWIRE, run
from benchmarks.verdict import Figure, conclude
from thinwire.recordings.simulator import simulate

Command = list[str | Path]

SCRIPT = """
import sys
import polars as pl

model, recording, output = sys.argv[1:]
rows = pl.read_parquet(recording)
values = rows.drop("time", "site", "load").to_numpy()
if model.endswith(".ubj"):
    import xgboost
    predicted = xgboost.Booster({"nthread": 1}, model_file=model).inplace_predict(values)
else:
    import pickle
    predicted = pickle.load(open(model, "rb")).predict(values)
rows.select("site", "time", prediction=predicted).write_parquet(output)
"""
_TRAINING_ROWS = 2000
_RATIOS = ("split", "replay")


@dataclass(frozen=True)
class Case:
    """A simulated fleet, a model of its load, and the commands to time on them."""

    commands: str
    sites: int = 2
    ticks: int = 3000
    devices: int = 3
    channels: int = 9
    frame_ticks: int = 25
    gateways: int = 0
    lost: float = 0.0
    """The share of rows that are left out, and of each device's readings that are empty."""
    trees: int = 50
    forest: bool = False


CASES = {
    "small": Case("init features train split inspect replay dry-run demo cold"),
    "trees": Case("split inspect replay", trees=5000),
    "forest": Case("split inspect replay", ticks=15_000, forest=True),
    "wide": Case("init features train split replay", ticks=1500, devices=52, channels=387),
    "ticks": Case("replay", ticks=4000, devices=52, channels=104, frame_ticks=1),
    "gaps": Case("replay", ticks=10_000, devices=6, channels=18, lost=0.05),
    "sites": Case("features replay", sites=2000, ticks=30),
    "gateways": Case("replay", devices=24, channels=48, frame_ticks=1, gateways=4),
    "long": Case("init features replay dry-run", ticks=250_000),
}


def recording_of(case: Case) -> pl.DataFrame:
    each = -(-case.channels // case.devices)
    rows = simulate(sites=case.sites, ticks=case.ticks, devices=case.devices, channels=each)
    spare = rows.columns[2:-2][each - 1 :: each][: each * case.devices - case.channels]
    rows, random = rows.drop("state", *spare), np.random.default_rng(0)
    if case.lost:
        for device in devices_in(rows):
            heard = pl.Series(random.random(rows.height) >= case.lost)
            rows = rows.with_columns(pl.when(heard).then(pl.col(f"^{device}_.*$")).name.keep())
        rows = rows.filter(random.random(rows.height) >= case.lost)
    return rows


def devices_in(rows: pl.DataFrame) -> list[str]:
    return list(dict.fromkeys(name.split("_")[0] for name in rows.columns if "_" in name))


def pipeline_of(case: Case, devices: list[str]) -> str:
    lines = ['name = "simulated"', 'step = "40ms"', f'max_delay = "{40 * case.frame_ticks}ms"']
    lines += ["[recording]", 'time = "time"', 'site = "site"', 'target = "load"']
    for index, name in enumerate(devices):
        lines += [f"[devices.{name}]", f'channels = ["{name}_*"]']
        if 0 < case.gateways <= index:
            lines.append(f'parent = "{devices[index % case.gateways]}"')
    return "\n".join(lines)


def write_model(case: Case, rows: pl.DataFrame, folder: Path) -> Path:
    """Train with the library alone. A forest sees every row, which makes it deep."""
    rows = rows if case.forest else rows.sample(_TRAINING_ROWS, seed=0)
    values, load = rows.drop("time", "site", "load"), rows["load"].to_numpy()
    if case.forest:
        from sklearn.ensemble import RandomForestRegressor

        forest = RandomForestRegressor(case.trees, max_features=1, random_state=0)
        (path := folder / "model.pkl").write_bytes(pickle.dumps(forest.fit(values, load)))
        return path
    import xgboost

    settings = {"nthread": 1, "eta": 10 / case.trees, "colsample_bytree": 0.3, "max_bin": 64}
    matrix = xgboost.DMatrix(values.to_numpy(), load, feature_names=values.columns, nthread=1)
    xgboost.train(settings, matrix, case.trees).save_model(path := folder / "model.ubj")
    return path


def prepare(case: Case, folder: Path) -> dict[str, Command]:
    """Write a case's files, and return its commands by name."""
    data, pipeline = folder / "data.parquet", folder / "thinwire.toml"
    bundle, output = folder / "model.tw", folder / "out.parquet"
    rows = recording_of(case)
    rows.write_parquet(data)
    pipeline.write_text(pipeline_of(case, devices_in(rows)))
    model = write_model(case, rows, folder)
    replay: Command = [THINWIRE, "replay", bundle, data, "-o", output]
    return {
        "library": [sys.executable, "-W", "ignore", "-c", SCRIPT, model, data, output],
        "init": [THINWIRE, "init", data, "--target", "load", "-o", folder / "draft.toml"],
        "features": [THINWIRE, "features", pipeline, data, "-o", output],
        "train": [THINWIRE, "train", pipeline, data, "-o", folder / "trained.tw"],
        "split": [
            THINWIRE,
            "split",
            pipeline,
            model,
            "--data",
            data,
            "-o",
            bundle,
            "--allow-pickle",
        ],
        "inspect": [THINWIRE, "inspect", bundle],
        "replay": replay,
        "dry-run": [THINWIRE, "edge", bundle, "--node", "a", "--source", data, "--dry-run"],
        "demo": [THINWIRE, "demo"],
        "cold": ["env", f"NUMBA_CACHE_DIR={folder / 'empty'}", *replay],
    }


def measure(name: str, folder: Path) -> Iterator[Figure]:
    """Print each command's costs as they come, and yield the ratios."""
    case = CASES[name]
    commands, timed = prepare(case, folder), ["library", *case.commands.split()]
    if "split" not in timed:
        run(commands["split"])
    costs = {}
    for command in timed:
        wall_s, cpu_s, peak_mb = costs[command] = run(commands[command])
        print(f"{name:<9} {command:<9} {cpu_s:7.2f} {wall_s:7.2f} {peak_mb:8,.0f}", flush=True)
    for command in filter(costs.__contains__, _RATIOS):
        ratio = costs[command].cpu_s / costs["library"].cpu_s
        yield Figure(f"{name}, {command}", ratio, "x library")


def main(names: list[str]) -> None:
    if unknown := set(names) - CASES.keys():
        sys.exit(f"expected cases among {', '.join(CASES)}, got {', '.join(sorted(unknown))}")
    run([THINWIRE, "demo"])  # Only `cold` is to pay for compiling.
    print(f"{'case':<9} {'command':<9} {'CPU s':>7} {'wall s':>7} {'peak MB':>8}")
    figures: list[Figure] = []
    for name in names:
        with tempfile.TemporaryDirectory(prefix="thinwire-") as scratch:
            figures += measure(name, Path(scratch))
    conclude(figures)


if __name__ == "__main__":
    main(sys.argv[1:] or list(CASES))
