"""Airtime and downlinks for the occupancy data, with the exported C on a simulated LoRaWAN network.

Frames are ten minutes long, and the network loses a tenth of the messages each way. XGBoost is
fitted to the first 70% of the rows, and all rows are sent. The C runs on this machine, and the
bridge and the cloud are thinwire's own. Airtime is computed, at SF7, and counts every hello and
resend. The figures for a day are those of the worst node in its worst 24 hours.

The baseline is Cayenne LPP with only the channels that the model uses. It resends nothing, so on
this network it would lose a tenth of its readings. The data is credited in examples/README.md.
"""

import tempfile
import tomllib
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import polars as pl
import xgboost

from benchmarks.firmware import boards
from benchmarks.firmware.radio_site import RadioDevice, final_predictions
from benchmarks.verdict import Figure, conclude
from benchmarks.workload import data_file
from thinwire import Bundle, export, features, split
from thinwire.operators.frames.header import peek
from thinwire.transport.lorawan.airtime import FAIR_USE_S, rate_of
from thinwire.transport.lorawan.budget import DAY_S
from thinwire.transport.lorawan.messages import FRAME_PORTS, Hello, Message, restore

LOSS = 0.1
FRAME_MS = 600_000
OUTBOX_BYTES = 65_536
RATE = rate_of("SF7")


def prepare() -> tuple[pl.DataFrame, Bundle, pl.DataFrame]:
    """Return the readings as a board has them, the bundle, and XGBoost's own predictions."""
    rows = pl.read_parquet(data_file("room_occupancy.parquet"))
    rows = rows.with_columns(pl.col("^s._.*$").cast(pl.Float32).cast(pl.Float64))
    pipeline = tomllib.loads((Path(__file__).parents[2] / "examples/occupancy.toml").read_text())
    pipeline = {key: it for key, it in pipeline.items() if key not in ("send", "tolerance")}
    pipeline |= {"max_delay": "10min"}
    earlier, target = rows[: rows.height * 7 // 10], pipeline["recording"]["target"]
    known, every = features(pipeline, earlier).drop_nulls(target), features(pipeline, rows)
    model = xgboost.XGBClassifier(n_estimators=50, max_depth=6, n_jobs=1)
    model.fit(known.select("^s._.*$").to_pandas(), known[target].to_numpy())
    chances = model.predict_proba(every.select("^s._.*$").to_pandas())
    expected = every.select(pl.col("time").dt.epoch("ns"), chances=chances)
    return rows, split(pipeline, model, earlier, flash="4kB"), expected


def figures() -> Iterator[Figure]:
    rows, bundle, expected = prepare()
    times_ms = rows["timestamp"].dt.epoch("ms").to_numpy()
    with tempfile.TemporaryDirectory() as scratch:
        folder, firmware = Path(scratch), {}
        for node in bundle.slots:
            export(bundle, node, folder / node, lorawan=True)
            firmware[node] = boards.build(folder / node, "host")

        def run(node: str, most_bytes: int) -> RadioDevice:
            with boards.Board(firmware[node], folder) as board:
                board.begin_in_memory(OUTBOX_BYTES)
                device = RadioDevice(bundle, node, board, LOSS, seed=bundle.slots[node])
                device.server.most_bytes = most_bytes
                values = rows.select(it.name for it in bundle.parts[node].channels).to_numpy()
                for time_ms, own in zip(times_ms.tolist(), values, strict=True):
                    device.read(time_ms, own)
                assert device.drain()
            return device

        for most_bytes in (RATE.most_bytes, 11):
            devices = {node: run(node, most_bytes) for node in bundle.slots}
            made = final_predictions(bundle, {node: it.frames for node, it in devices.items()})
            yield from _judge(f"{most_bytes} bytes", bundle, devices, times_ms)
            yield Figure(
                f"{most_bytes} bytes: predictions not XGBoost's",
                _wrong(made, expected),
                "",
                None,
                0,
            )


def _judge(
    case: str, bundle: Bundle, devices: dict[str, RadioDevice], times_ms: np.ndarray
) -> Iterator[Figure]:
    def worst_day(way: str, cost: Callable[[Message], float]) -> float:
        days = []
        for device in devices.values():
            times = np.array([time for time, _ in device.log[way]])
            spent = np.cumsum([0, *(cost(message) for _, message in device.log[way])])
            days.append((spent[times.searchsorted(times + DAY_S)] - spent[:-1]).max())
        return float(max(days))

    def airtime(message: Message) -> float:
        return RATE.seconds(len(message.payload))

    ours = sum(airtime(it) for device in devices.values() for _, it in device.log["up"])
    sizes = [_lpp_bytes(bundle.node(node).channels) for node in devices]
    batches = np.unique(times_ms // FRAME_MS, return_counts=True)[1].tolist()
    each = len(times_ms) * sum(map(RATE.seconds, sizes))
    batched = sum(_batch_seconds(size, readings) for size in sizes for readings in batches)
    headers = [size for node, it in devices.items() for size in _headers(bundle, node, it)]
    yield Figure(f"{case}: airtime in a day", worst_day("up", airtime), "s", None, FAIR_USE_S)
    yield Figure(f"{case}: downlinks in a day", worst_day("down", lambda _: 1), "", None, 10)
    yield Figure(f"{case}: header, median", float(np.median(headers)), "bytes", None, 4)
    yield Figure(f"{case}: header, mean with skipped ticks", float(np.mean(headers)), "bytes")
    yield Figure(f"{case}: less airtime than LPP, a message a reading", each / ours, "times", 10)
    yield Figure(f"{case}: less airtime than LPP, batched in 242", batched / ours, "times")


def _lpp_bytes(channels: tuple[str, ...]) -> int:
    """A value has a byte for its channel, one for its type, and then two, or one for presence."""
    return sum(3 if name.endswith("pir") else 4 for name in channels)


def _batch_seconds(size: int, readings: int) -> float:
    full, rest = divmod(readings, most := RATE.most_bytes // size)
    return full * RATE.seconds(most * size) + (RATE.seconds(rest * size) if rest else 0)


def _headers(bundle: Bundle, node: str, device: RadioDevice) -> Iterator[int]:
    hop_s, seed = bundle.pipeline.hop_ns / 1e9, bundle.node(node).frames.seed
    for time_s, uplink in device.log["up"]:
        if uplink.port in FRAME_PORTS:
            frame, _ = restore(uplink, Hello(seed, int(time_s / hop_s)))
            yield len(uplink.payload) - (len(frame) - peek(frame).header_bytes)


def _wrong(made: pl.DataFrame, expected: pl.DataFrame) -> int:
    """Count the ticks that only one side has, that lack a device, or that differ."""
    made = made.filter(pl.col("missing").list.len() == 0)
    both = made.join(expected, on="time")
    differences = np.abs(both.select("^p_.*$").to_numpy() - both["chances"].to_numpy()).max(axis=1)
    return made.height + expected.height - 2 * both.height + int((differences > 1e-6).sum())


if __name__ == "__main__":
    conclude(figures())
