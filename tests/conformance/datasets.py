"""The data on which every family is tried."""

from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np
import pandas as pd

from thinwire.factoring.table import feature_table
from thinwire.recordings.simulator import simulate

TASKS = ("regression", "binary", "multiclass")


@dataclass(frozen=True, eq=False)
class Dataset:
    """Rows with `time`, the channels, and a target named after each of `TASKS`."""

    step: str
    devices: dict[str, list[str]]
    parents: dict[str, str]
    train: pd.DataFrame
    test: pd.DataFrame

    @cached_property
    def channels(self):
        return [channel for own in self.devices.values() for channel in own]

    @cached_property
    def texts(self):
        return [name for name in self.channels if self.train[name].dtype.kind != "f"]

    @cached_property
    def numbers(self):
        return [name for name in self.channels if name not in self.texts]

    def pipeline(self, task="regression", gateways=False):
        devices = {name: {"channels": own} for name, own in self.devices.items()}
        for name, parent in self.parents.items() if gateways else ():
            devices[name]["parent"] = parent
        recording = {"time": "time", "target": task}
        return {"name": "test", "step": self.step, "recording": recording, "devices": devices}

    @cache  # noqa: B019 (datasets live as long as the test run)
    def table(self, task="regression", gateways=False):
        return feature_table(self.pipeline(task, gateways), self.train)

    def categorical(self, rows):
        """The channels, with text as the categories of the training rows."""
        known = {name: sorted(self.train[name].dropna().unique()) for name in self.texts}
        return rows[self.channels].assign(
            **{
                name: pd.Categorical(rows[name].where(rows[name].isin(texts)), texts)
                for name, texts in known.items()
            }
        )


def _dataset(step, devices, parents, rows, amount):
    thirds = np.searchsorted(np.quantile(amount, [0.4, 0.75]), amount.to_numpy())
    rows = rows.assign(regression=amount, binary=(thirds > 0).astype(int), multiclass=thirds)
    cut = len(rows) * 2 // 3
    return Dataset(step, devices, parents, rows[:cut].copy(), rows[cut:].copy())


@cache
def simulated():
    """Gaps, zeros, float32, a large offset, text, and a text that only the test rows have."""
    rows = simulate(sites=1, ticks=1200, devices=4).to_pandas()
    random = np.random.default_rng(0)
    names = [name for name in rows if "_" in name]
    devices = {}
    for name in names:
        devices.setdefault(name.partition("_")[0], []).append(name)
    first, second, third, _ = devices

    mode = random.integers(7, size=len(rows))
    rows["mode"] = np.array(["auto", "boost", "dry", "eco", "fan", "heat", "off"])[mode]
    devices[second].append("mode")
    amount = rows["load"] + np.array([3, 0, 4, 1, 0, 5, 2])[mode] + 1.0
    rows[names[0]] = rows[names[0]].astype(np.float32)
    rows[names[1]] += 101_325
    rows[names[2]] = (rows[names[2]] - rows[names[2]].median()).round()
    for name in [*names[::2], "mode"]:
        gaps = random.random(len(rows)) < 0.08
        rows.loc[gaps, name] = np.nan
        amount += gaps * random.normal() * 2
    rows.loc[1100:1120, "mode"] = "turbo"
    parents = {second: first, third: second}
    return _dataset("40ms", devices, parents, rows, amount - amount.min() + 1)


@cache
def beijing(folder):
    """Four stations of Beijing Multi-Site Air Quality (Zhang et al. 2017; UCI 501; CC BY 4.0)."""
    rows = pd.read_parquet(folder / "beijing_air.parquet")[:4500]
    rows = rows.rename(columns={"timestamp": "time"}).dropna(subset="tiantan_pm25")
    stations = ["aotizhongxin", "changping", "dongsi", "gucheng"]
    devices = {own: [name for name in rows if name.startswith(f"{own}_")] for own in stations}
    parents = {"changping": "aotizhongxin", "dongsi": "changping"}
    return _dataset("1h", devices, parents, rows, rows["tiantan_pm25"].astype(float))
