"""Wire bytes for four sets of slow sensors that send on change, within a tolerance.

XGBoost is fitted, and the tolerance calibrated, on the first 70% of the rows. Every figure is for
the rest. The heartbeat is 60 ticks. The tolerance is 0.5% of labels, or 5% of the deviation of the
prediction on the first 70%. Wire bytes are replay's estimate, which `benchmarks.size.slow_wire`
checks against interface counters.

There are two baselines. One is the default of version 0.1.0: a frame a tick, on its transport. The
other sends float32 when a channel leaves a deadband, and at the heartbeat, on today's transport.
Its deadband is the best of several shapes, tuned on the measured rows themselves to our live error.
It sends only the present tick, so its predictions never become exact.

The data is credited in examples/README.md.
"""

import tomllib
from collections.abc import Iterator
from pathlib import Path
from statistics import geometric_mean
from typing import Any, NamedTuple

import numba
import numpy as np
import polars as pl
import xgboost

from benchmarks.verdict import Figure, conclude
from benchmarks.workload import data_file
from thinwire import Bundle, features, replay, split
from thinwire.factoring.table import feature_table
from thinwire.operators.frames.header import seal
from thinwire.operators.frames.wire_estimate import steady_traffic
from thinwire.operators.models.live_error import LiveError

CASES = {
    "occupancy": ("room_occupancy", 50),
    "intel": ("intel_lab", 75),
    "smartstar": ("smartstar", 6),
    "beijing": ("beijing_air", 4),
}
HEARTBEAT_TICKS = 60
LABEL_SHARE = 0.005
DEVIATION_SHARE = 0.05
_SOME_TIME_NS = 1_400_000_000 * 10**9
_WIDTHS = np.append(0, 2 ** np.arange(-12, 4, 1 / 8))


class Case(NamedTuple):
    """A data set with its model, split to send always and on change."""

    earlier: pl.DataFrame
    later: pl.DataFrame
    expected: pl.DataFrame
    """XGBoost's own `prediction` at each `time` of the later rows."""
    always: Bundle
    on_change: Bundle


def prepare(name: str) -> Case:
    rows = pl.read_parquet(data_file(f"{CASES[name][0]}.parquet"))
    earlier, later = rows[: (cut := rows.height * 7 // 10)], rows[cut:]
    pipeline = tomllib.loads((Path(__file__).parents[2] / f"examples/{name}.toml").read_text())
    pipeline = {key: it for key, it in pipeline.items() if key not in ("send", "tolerance")}
    target = pipeline["recording"]["target"]
    known, unseen = features(pipeline, earlier).drop_nulls(target), features(pipeline, later)
    texts = {
        column.name: pl.Enum(column.drop_nulls().unique().sort())
        for column in known.drop("site").select(pl.col(pl.String))
    }
    before, after = (
        it.drop("site", "time", target).cast(texts).to_pandas()  # type: ignore[arg-type]
        for it in (known, unseen)
    )
    settings: dict[str, Any] = {"max_depth": 6, "enable_categorical": True, "n_jobs": 1}
    model: Any = xgboost.XGBRegressor(n_estimators=100, learning_rate=0.1, **settings)
    if name == "occupancy":
        model = xgboost.XGBClassifier(n_estimators=50, **settings)
    model.fit(before, known[target].to_numpy())
    tolerance = LABEL_SHARE
    if name != "occupancy":
        tolerance = DEVIATION_SHARE * float(model.predict(before).std())
    keys = {"send": "on_change", "tolerance": tolerance}
    always, on_change = (split(it, model, earlier) for it in (pipeline, pipeline | keys))
    assert on_change.pipeline.heartbeat_ticks == HEARTBEAT_TICKS
    expected = unseen.select("time", prediction=model.predict(after))
    return Case(earlier, later, expected, always, on_change)


def released_wire_bytes(bundle: Bundle, summary: dict[str, Any]) -> int:
    """Return version 0.1.0's estimate for one-tick frames more than 5 s apart.

    Each frame and its receipt took a TCP segment and an acknowledgement of 52 bytes each, 5 bytes
    of MQTT and a whole topic. A receipt had 11 bytes, and 2 more in its topic.
    """
    total = 0
    for link in summary["links"]:
        topic = len(f"{bundle.pipeline.name}/default/{link['node']}")
        each = _header_bytes(bundle) + 2 * (2 * 52 + 5 + topic) + 11 + 2
        total += link["body_bytes"] + link["frames"] * each
    return total


def _header_bytes(bundle: Bundle) -> int:
    """Of a plain one-tick frame, within the years of these recordings."""
    return len(seal(0, _SOME_TIME_NS // bundle.pipeline.hop_ns, 1, 0, 0, b"", b""))


@numba.njit
def _last_sent(values: Any, widths: Any, starts: Any) -> Any:
    """Return for each row of (rows, channels) the last that a device with deadbands has sent."""
    sources, last = np.empty(len(values), np.int64), 0
    for row in range(len(values)):
        speaks = starts[row] or row - last >= HEARTBEAT_TICKS
        for channel in range(values.shape[1]):
            now, sent = values[row, channel], values[last, channel]
            speaks |= abs(now - sent) > widths[channel] or np.isnan(now) != np.isnan(sent)
        sources[row] = last = row if speaks else last
    return sources


def deadband(case: Case, most_error: float) -> float:
    """Return the fewest wire bytes a prediction that deadbands need for a live error."""
    bundle, pipeline = case.always, case.always.pipeline
    earlier = feature_table(pipeline, case.earlier)
    table = feature_table(pipeline, case.later, like=earlier)
    final = bundle.predict(bundle.partials(table.values), table.ticks).prediction
    header = _header_bytes(bundle)

    def play(widths: dict[str, float]) -> tuple[float, float]:
        held, wire, hop_s = dict(table.values), 0, pipeline.hop_ns / 1e9
        for device in bundle.devices:
            names = [feature.name for feature in bundle.parts[device].features]
            values = np.stack([table.values[name] for name in names], axis=1)
            sources = _last_sent(values, np.array([widths[it] for it in names]), table.starts)
            held |= {name: table.values[name][sources] for name in names}
            messages = len(np.unique(sources))
            wire += steady_traffic(
                messages,
                messages * (header + 4 * len(names)),
                len(table) * hop_s,
                hop_s=hop_s,
                keepalive_s=case.on_change.pipeline.keepalive_s,
                tick=int(table.ticks[-1]),
            ).wire_bytes(tls=False)
        error = LiveError(bundle.cloud.output)
        error.add(bundle.predict(bundle.partials(held), table.ticks).prediction, final)
        return wire / len(table), error.error or 0.0

    def shapes() -> Iterator[dict[str, float]]:
        """Deadbands in step with each channel's deviation, its range, or its usual change."""
        for size in (np.nanstd, lambda it: np.nanmax(it) - np.nanmin(it), _usual_change):
            sizes = {name: float(size(values)) for name, values in earlier.values.items()}
            for width in _WIDTHS:
                yield {name: width * own for name, own in sizes.items()}

    return min(wire for wire, error in map(play, shapes()) if error <= most_error)


def _usual_change(values: Any) -> float:
    return float(np.nanstd(np.diff(values)))


def figures() -> Iterator[Figure]:
    over_deadband = []
    for name, (_, target) in CASES.items():
        case = prepare(name)
        always, ours = (replay(it, case.later) for it in (case.always, case.on_change))
        summary, tolerance = ours.summary, case.on_change.pipeline.tolerance
        count, error = summary["predictions"], summary["live_error"]
        wire, released = summary["wire_bytes"], released_wire_bytes(case.always, always.summary)
        both = case.expected.join(ours.predictions, on="time", how="full")
        wrong = both["prediction"].ne_missing(both["prediction_right"]).sum()
        banded = deadband(case, error)
        over_deadband.append(banded * count / wire)
        month = sum(link["megabytes_a_month"] for link in summary["links"])
        unit = "wire bytes a prediction"
        yield Figure(f"{name}: version 0.1.0, a frame a tick", released / count, unit)
        yield Figure(f"{name}: a frame a tick", always.summary["wire_bytes"] / count, unit)
        yield Figure(f"{name}: float32 with a deadband", banded, unit)
        yield Figure(f"{name}: on change, with a tolerance", wire / count, unit)
        yield Figure(f"{name}: with TLS", month, "MB a month")
        yield Figure(f"{name}: fewer than version 0.1.0", released / wire, "times", target)
        yield Figure(f"{name}: fewer than the deadband", over_deadband[-1], "times")
        yield Figure(f"{name}: tolerance", 1000 * tolerance, "thousandths")
        yield Figure(f"{name}: live error", error / tolerance, "tolerances", at_most=1.5)
        for label, recall in summary["live_recall"].items():
            yield Figure(f"{name}: live recall of class {label}", 100 * recall, "%")
        yield Figure(f"{name}: final predictions unlike XGBoost's", wrong, "rows", at_most=0)
    yield Figure(
        "fewer than the deadband, geometric mean", geometric_mean(over_deadband), "times", 2
    )


if __name__ == "__main__":
    conclude(figures())
