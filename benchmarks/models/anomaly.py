"""`train --model anomaly` with its defaults: on SKAB's real faults, and on injected ones elsewhere.

The data is the Skoltech Anomaly Benchmark (Katser and Kozitsin 2020; GPL-3.0), a hydraulic rig
(Helwig, Pignanelli and Schütze 2015; CC BY 4.0), the Intel Berkeley Lab (Bodik and others 2004) and
Room Occupancy Estimation (Singh and others 2018; CC BY 4.0). Give `skab` or `injected` for a half.
"""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray
from sklearn.decomposition import PCA
from sklearn.ensemble import IsolationForest
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from benchmarks.verdict import Figure, conclude
from benchmarks.workload import data_file
from thinwire.factoring.train import train
from thinwire.flows.replay import replay

Array = NDArray[Any]

SKAB_TRAINING_ROWS = 400
SKAB_DEVICES = {
    "vibration": ["Accelerometer*"],
    "motor": ["Current", "Voltage", "Temperature"],
    "loop": ["Pressure", "Thermocouple", "Volume Flow RateRMS"],
}
GUIDES_RULE = {"alerts": {"pump_fault": {"is": True, "for": "30s", "clear_for": "1min"}}}
FALSE_ALARMS = 0.01
TRAINING_SHARE = 0.6
FAULTS_OF_A_KIND = 60
FAULT_ROWS = 120
FAULTS: dict[str, Callable[[Array, float, float], Array]] = {
    "step": lambda values, mean, deviation: values + 3 * deviation,
    "drift": lambda values, mean, deviation: values + np.linspace(0, 6 * deviation, len(values)),
    "stuck value": lambda values, mean, deviation: np.full_like(values, values[0]),
    "broken correlation": lambda values, mean, deviation: 2 * mean - values,
}


def baselines(healthy: Array) -> dict[str, Callable[[Array], Array]]:
    """Fit the usual detectors to raw floats, to alarm on as many of them as ours is asked to."""
    forest = IsolationForest(contamination=FALSE_ALARMS, random_state=0).fit(healthy)
    components = make_pipeline(StandardScaler(), PCA(0.85, whiten=True)).fit(healthy)

    def t_squared(rows: Array) -> Array:
        return np.asarray(np.square(components.transform(rows)).sum(axis=1))

    limit = np.quantile(t_squared(healthy), 1 - FALSE_ALARMS)
    return {
        "isolation forest": lambda rows: forest.predict(rows) < 0,
        "PCA with T²": lambda rows: t_squared(rows) > limit,
    }


def skab() -> Iterator[Figure]:
    """Fit each run's first rows without labels, and score the rest, pooled."""
    pipeline = {
        "name": "pump",
        "step": "1s",
        "recording": {"time": "datetime"},
        "devices": {name: {"channels": own} for name, own in SKAB_DEVICES.items()},
    }
    alarms, truth, body, floats = defaultdict(list), [], 0.0, 0
    onsets = raised = 0
    for run in pl.read_parquet(data_file("skab_valves.parquet")).partition_by("run"):
        rows, faulty = run.drop("run", "anomaly"), run["anomaly"].to_numpy() > 0
        bundle = train(pipeline, rows[:SKAB_TRAINING_ROWS], model="anomaly")
        done = replay(bundle, rows, alerts=GUIDES_RULE)
        assert done.predictions is not None
        assert done.alerts is not None
        times = rows["datetime"].dt.replace_time_zone("UTC").dt.cast_time_unit("ns")
        flagged = times.is_in(done.predictions.filter("prediction")["time"].implode()).to_numpy()
        starts = done.alerts.filter(rule="pump_fault", state="firing")["start"]
        onsets += len(starts)
        raised += starts.is_between(*times.filter(faulty).gather([0, -1])).any()
        values = rows.drop("datetime").to_numpy()
        alarms["thinwire"].append(flagged[SKAB_TRAINING_ROWS:])
        for name, detect in baselines(values[:SKAB_TRAINING_ROWS]).items():
            alarms[name].append(detect(values[SKAB_TRAINING_ROWS:]))
        truth.append(faulty[SKAB_TRAINING_ROWS:])
        body, floats = body + done.summary["body_bytes"], floats + 4 * values.size
    faulty = np.concatenate(truth)
    for name, each in alarms.items():
        said, is_ours = np.concatenate(each), name == "thinwire"
        f1 = 200 * (said & faulty).sum() / (said.sum() + faulty.sum())
        yield Figure(f"SKAB, {name}: F1", f1, "%", at_least=83 if is_ours else None)
        false = 100 * said[~faulty].mean()
        yield Figure(f"SKAB, {name}: false alarms", false, "%", at_most=8 if is_ours else None)
    after = np.concatenate([np.maximum.accumulate(it) & ~it for it in truth])
    for when, rows_then in (("before", ~faulty & ~after), ("after", after)):
        false = 100 * np.concatenate(alarms["thinwire"])[rows_then].mean()
        yield Figure(f"SKAB, thinwire: false alarms {when} the fault", false, "%")
    yield Figure("SKAB, the guide's rule: faults that raise an alert", raised, at_least=18)
    yield Figure("SKAB, the guide's rule: onsets", onsets, at_most=30)
    yield Figure("SKAB: body, of the channels as float32", 100 * body / floats, "%", at_most=25)


def injected(name: str, rows: pl.DataFrame) -> Iterator[Figure]:
    """Learn the earlier rows, and spoil one channel in each of some stretches of the later ones.

    A fault is found if most rows of its second half alarm. Rows count as a second apart.
    """
    channels, values = rows.columns, rows.to_numpy().astype(np.float64)
    healthy, later = np.split(values, [int(TRAINING_SHARE * len(values))])
    devices = defaultdict(list)
    for channel in channels:
        devices[channel.split("_")[0]].append(channel)
    pipeline = {
        "name": "machine",
        "step": "1s",
        "max_delay": "1min",
        "devices": {device: {"channels": own} for device, own in devices.items()},
    }

    def recording(values: Array) -> pl.DataFrame:
        times = pl.from_epoch(pl.int_range(len(values)) + 1_704_067_200)
        return pl.DataFrame(values, channels, orient="row").with_columns(time=times)

    bundle = train(pipeline, recording(healthy), model="anomaly")

    def ours(values: Array) -> Array:
        predictions = replay(bundle, recording(values)).predictions
        assert predictions is not None
        return predictions["prediction"].to_numpy()

    random, spoilt = np.random.default_rng(1), []
    for spoil in FAULTS.values():
        for _ in range(FAULTS_OF_A_KIND):
            first, channel = (
                random.integers(len(later) - FAULT_ROWS),
                random.integers(len(channels)),
            )
            stretch, usual = later[first : first + FAULT_ROWS].copy(), healthy[:, channel]
            deviation = random.choice([-1, 1]) * usual.std()
            stretch[:, channel] = spoil(stretch[:, channel], usual.mean(), deviation)
            spoilt.append(stretch)
    for detector, detect in ({"thinwire": ours} | baselines(healthy)).items():
        yield Figure(f"{name}, {detector}: false alarms", 100 * detect(later).mean(), "%")
        alarms = detect(np.concatenate(spoilt)).reshape(len(FAULTS), -1, FAULT_ROWS)
        found = alarms[:, :, FAULT_ROWS // 2 :].mean(axis=2) > 0.5
        for kind, own in zip(FAULTS, found, strict=True):
            yield Figure(f"{name}, {detector}: {kind} found", 100 * own.mean(), "%")


def figures(halves: list[str]) -> Iterator[Figure]:
    if "skab" in halves:
        yield from skab()
    if "injected" in halves:
        rig = pl.read_parquet(data_file("hydraulic.parquet")).filter(cooler=100, pump=0)
        yield from injected(
            "hydraulic", rig.drop("timestamp", "cooler", "valve", "pump", "accumulator")
        )
        yield from injected(
            "Intel", pl.read_parquet(data_file("intel_lab.parquet")).drop("timestamp")
        )
        room = pl.read_parquet(data_file("room_occupancy.parquet"))
        yield from injected("occupancy", room.drop("timestamp", "room_occupancy_count"))


if __name__ == "__main__":
    conclude(figures(sys.argv[1:] or ["skab", "injected"]))
