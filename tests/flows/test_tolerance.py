"""Send on change within a tolerance. The oracle is the same model sent at every tick."""

from contextlib import ExitStack, closing
from dataclasses import replace

import numpy as np
import polars as pl
import pytest

from tests import sensors
from tests.answering import STAR, TINY, pipeline
from tests.factoring.neural.tiny import quick_compilation  # noqa: F401
from tests.stepping import Nodes
from thinwire.bundle.bundle import parse_bundle
from thinwire.bundle.pipeline import load_pipeline
from thinwire.edge.nodes.device_set import Recorded
from thinwire.factoring.split import split
from thinwire.factoring.table import feature_table
from thinwire.factoring.train import train
from thinwire.flows.replay import replay
from thinwire.operators.blocks import Evidence, Readings
from thinwire.operators.join.join import Join, silent_run, stack
from thinwire.operators.join.leases import Timing
from thinwire.operators.live.clocks import Now
from thinwire.runtime.join_store import DiskJoinStore
from thinwire.runtime.store import Store
from thinwire.transport.notices import is_notice

ROWS = sensors.rows()
KEYS = {"max_delay": "40ms", "send": "on_change"}
TOLERANCE = 0.4 * float(sensors.expected(ROWS).std())
HOP_S, HEARTBEAT_TICKS = 40, 20
HOP_NS = HOP_S * 10**9
SLOW = ROWS[:600].with_columns(time=pl.from_epoch(1_800_000_000 + HOP_S * pl.int_range(600)))


@pytest.mark.parametrize(
    ("kind", "parents"), [("trees", None), ("linear", sensors.STAR), ("trees", sensors.CHAIN)]
)
def test_final_predictions_are_exact_and_live_ones_within_the_tolerance(kind, parents):
    bundle = sensors.bundle(kind=kind, parents=parents, tolerance=TOLERANCE, **KEYS)
    done = replay(parse_bundle(bundle.to_bytes(), "saved"), ROWS)
    summary, expected = done.summary, sensors.expected(ROWS, kind)
    np.testing.assert_allclose(done.predictions["prediction"], expected, rtol=1e-5, atol=1e-5)
    assert 0 < summary["live_error"] <= TOLERANCE
    assert summary["frames"] < len(ROWS) * len(bundle.inputs) / 2
    assert len(bundle.inputs) == (1 if parents else 3)
    wire = summary["wire_bytes"] / len(ROWS)
    assert bundle.cloud.report["bytes"]["wire"] == pytest.approx(wire, rel=0.1)


def test_a_network_keeps_every_class_through_a_gateway_that_has_layers():
    bundle = train(pipeline(STAR, tolerance=0.02, **KEYS), ROWS, model="mlp", **TINY)
    done, table = replay(bundle, ROWS), feature_table(bundle.pipeline, ROWS)
    offline = bundle.predict(bundle.partials(table.values), table.ticks).prediction
    assert done.predictions["prediction"].to_list() == bundle.cloud.output.labels(offline).tolist()
    assert done.summary["live_error"] <= 0.02
    assert set(done.summary["live_recall"]) == set(done.predictions["prediction"])
    assert min(done.summary["live_recall"].values()) >= 0.9


def test_a_bundle_whose_gateways_pass_frames_on_is_saved_as_one():
    tables = pipeline(STAR, "load", **KEYS)
    relaying = split(replace(load_pipeline(tables), relays=True), sensors.model("trees"), ROWS)
    bundle = parse_bundle(relaying.to_bytes(), "saved")
    assert [node.name for node in bundle.inputs] == list("abc")
    found = replay(bundle, ROWS).predictions["prediction"]
    np.testing.assert_allclose(found, sensors.expected(ROWS), rtol=1e-5)


def live(bundle, rows, dies=None):
    """Play rows tick by tick, with a process for each node.

    Return for each tick all that the cloud's join emits: (ticks late, evidence, prediction).
    """
    site, channels = rows["site"][0], sensors.channels()
    times, values = rows["time"].dt.epoch("ns").to_numpy(), rows[channels].to_numpy().T
    first, emitted = int(times[0]) // HOP_NS, [[] for _ in range(len(rows) + 100)]
    with ExitStack() as stack_of_stores:
        stores = {it: stack_of_stores.enter_context(closing(Store())) for it in [*"cba", None]}
        silences = [silent_run(node.silence, len(node.devices)) for node in bundle.inputs]
        timing = Timing(bundle.pipeline.wait_ns / 1e9, HOP_S, HEARTBEAT_TICKS)
        join = Join(silences, timing, DiskJoinStore(stores[None], "cloud"))
        nodes = {it: Nodes(bundle, [site], [it], stores[it], Now(0, 1)) for it in "cba"}
        for moment in range(5 * (len(rows) + 2 * HEARTBEAT_TICKS)):
            row, passed_ns = moment // 5, 1 + moment * HOP_NS // 5
            now, sent = Now(int(times[0]) + passed_ns, passed_ns), []
            for name, process in nodes.items():
                items = []
                if dies and name == dies[0] and row >= dies[1]:
                    continue
                if moment % 5 == 0 and row < len(rows):
                    some = slice(row, row + 1)
                    readings = Readings(site, times[some], tuple(channels), values[:, some].copy())
                    items.append(Recorded(readings, first + row + 1, last=row == len(rows) - 1))
                sent += process.step(now, items, received=[it for it in sent if it.to == name])
                process.save()
            for frames in (it for it in sent if it.to is None):
                slot, payloads = bundle.slots[frames.node], frames.payloads
                own = [it for it in payloads if not is_notice(it)]
                for run in bundle.inputs[slot].frames.unpack(own, compiled=False):
                    join.add(site, slot, run, passed_ns / 1e9)
            join.advance(passed_ns / 1e9)
            for joined in join.take():
                ticks, stacked = stack([joined])
                answers = bundle.predict(stacked, ticks).prediction
                for tick, answer in zip(ticks - first, answers, strict=True):
                    emitted[tick].append((moment / 5 - tick, joined.evidence, answer))
    assert not join.faults
    return emitted[: len(rows)]


def quiet(parents, tolerance=TOLERANCE):
    devices = {it: {"channels": [f"{it}_*"]} for it in "abc"}
    for device, parent in (parents or {}).items():
        devices[device] |= {"parent": parent} if parent else {}
    keys = {"step": "40s", "send": "on_change", "heartbeat": "800s", "tolerance": tolerance}
    return split(pipeline(devices, "load") | keys, sensors.model("trees"), SLOW)


@pytest.mark.parametrize("parents", [None, sensors.STAR, sensors.CHAIN])
def test_every_tick_is_predicted_within_its_step_as_replay_says_and_ends_exact(parents):
    bundle, rows = quiet(parents), SLOW[:130]
    emitted, expected = live(bundle, rows), sensors.expected(rows)
    late, evidence, firsts = zip(*(it[0] for it in emitted), strict=True)
    assert max(late) < 1
    assert not any(Evidence.SILENT in known for known in evidence)
    assert {it[-1][1] for it in emitted} == {bytes([Evidence.PRESENT]) * 3}
    np.testing.assert_allclose([it[-1][2] for it in emitted], expected, rtol=1e-5)
    error = np.sqrt(np.mean((np.array(firsts) - expected) ** 2))
    assert error == pytest.approx(replay(bundle, rows).summary["live_error"], rel=0.01)


def test_a_child_that_dies_ends_as_missing_and_its_gateway_goes_on():
    emitted = live(quiet(sensors.STAR), SLOW[:130], dies=("c", 50))
    lacking_c = bytes([Evidence.PRESENT, Evidence.PRESENT, Evidence.SILENT])
    assert {max(it, key=lambda one: sum(one[1]))[1] for it in emitted[50:]} == {lacking_c}
    assert max(it[0][0] for it in emitted) < 1


@pytest.mark.parametrize("value", [1e6, None])
@pytest.mark.parametrize("parents", [None, sensors.STAR])
def test_a_wild_value_or_a_dead_channel_is_sent_at_once_whatever_the_tolerance(parents, value):
    bundle = quiet(parents, 1e9)
    channel = bundle.parts["b"].features[0].name
    odd = pl.when(pl.int_range(pl.len()).is_between(33, 36)).then(value).otherwise(channel)
    emitted = live(bundle, SLOW[:50].with_columns(odd.alias(channel)))
    late = [next(at for at, known, _ in it if known[1] == Evidence.PRESENT) for it in emitted]
    # An empty tick closes a step later, since the next reading decides whether it was jitter.
    assert late[33] < (1 if value else 2)
    assert late[37] < 1
    assert late[25] > 2
