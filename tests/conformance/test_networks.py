"""The networks. They are trained here rather than split, so the oracle is their own graphs."""

import subprocess
import sys
from functools import cache, partial
from types import SimpleNamespace

import numpy as np
import onnxruntime
import polars as pl
import pytest
from scipy.special import softmax

from tests import sensors
from tests.conformance import datasets, test_families
from tests.conformance.families import Trained
from tests.conformance.running import over_links, raw_features
from tests.factoring.neural.tiny import quick_compilation  # noqa: F401
from tests.fleet import Feed
from tests.flows.test_jobs import ROWS, site  # noqa: F401
from tests.waiting import wait_until
from thinwire.bundle.bundle import load_bundle
from thinwire.factoring.sent_partials import Sent
from thinwire.factoring.table import feature_table
from thinwire.factoring.train import train
from thinwire.factoring.training.scores import predictions
from thinwire.flows.replay import replay
from thinwire.recordings.simulator import simulated_pipeline

TINY = {"epochs": 4, "batch": 32, "learning_rate": 0.02}
NARROW = TINY | {"widths": (8,), "cloud_widths": (8,)}
OVER_ROWS = {
    "mlp": ("mlp", "multiclass", NARROW),
    "compressed": ("mlp", "regression", NARROW | {"int8": True, "prune": 0.25, "bits": 8}),
    "ppr": ("ppr", "binary", TINY),
}
OVER_WINDOWS = {
    "conv": ("conv", NARROW | {"widths": (6, 6), "int8": True, "prune": 0.3}),
    "lstm": ("lstm", NARROW),
    "cloud-lstm": ("lstm", NARROW | {"placement": "cloud"}),
}

globals().update({name: test for name, test in vars(test_families).items() if name[:5] == "test_"})


def through(graph, columns):
    session = onnxruntime.InferenceSession(graph.onnx.tobytes())
    return session.run(None, {"x": np.stack(columns, axis=1).astype(np.float32)})[0].T


def received(senders):
    """Each sender is its outputs, its `Sending`, and where it is silent."""
    values = []
    for outputs, sending, silent in senders:
        if sending.edges is not None:
            steps = len(sending.edges)
            codes = np.round((np.tanh(outputs.astype(float)) + 1) / 2 * steps)
            outputs = codes.astype(np.float32) * np.float32(2 / steps) - 1
        values += list(np.where(silent, 0, outputs))
    return values + [silent for *_, silent in senders]


def sent(node, features):
    senders = [sent(below, features) for below in node.inputs]
    if encoder := node.part.encoder:
        raw, scaling, columns = [features[f.name] for f in node.part.features], encoder.scaling, []
        for i, (source,) in enumerate(scaling.sources):
            own = raw[source] if scaling.categories[i] < 0 else raw[source] == scaling.categories[i]
            own = np.clip(own, scaling.lows[i], scaling.highs[i])
            own = np.where(np.isnan(raw[source]), scaling.centres[i], own)
            columns.append((own - scaling.centres[i]) / scaling.spreads[i])
        senders.insert(0, (through(encoder.graph, columns), encoder.sending, np.isnan(raw).all(0)))
    if not (merger := node.part.merger):
        return senders[0]
    silent = np.all([own for *_, own in senders], axis=0)
    return through(merger.graph, received(senders)), merger.sending, silent


def scores(bundle, rows):
    features, head = raw_features(bundle, rows), bundle.cloud.head
    outputs = through(head.graph, received([sent(node, features) for node in bundle.inputs]))
    return outputs.astype(float) * head.spread + head.centre


def labels(bundle, rows):
    classes, own = bundle.cloud.output.classes, scores(bundle, rows)
    return own[0] if classes is None else np.array(classes)[own.argmax(axis=0)]


def saved(made, folder):
    made.save(folder / "model.tw")
    return load_bundle(folder / "model.tw")


@cache
def trained_network(name):
    """Through two gateways, one behind the other."""
    data = datasets.simulated()
    if name in OVER_ROWS:
        model, task, settings = OVER_ROWS[name]
    else:
        (model, settings), task = OVER_WINDOWS[name], "regression"
        settings = settings | {"look_back": 4}
    return train(data.pipeline(task, gateways=True), data.train, model=model, **settings)


@pytest.fixture(scope="module", params=OVER_ROWS)
def case(request, tmp_path_factory):
    task, data = OVER_ROWS[request.param][1], datasets.simulated()
    made = trained_network(request.param)
    chances = None if task == "regression" else lambda rows: softmax(scores(made, rows), axis=0).T
    trained = Trained(None, partial(labels, made), chances, tolerance=1e-4)
    bundle = saved(made, tmp_path_factory.mktemp("bundle"))
    return SimpleNamespace(data=data, trained=trained, made=made, bundle=bundle)


@pytest.mark.parametrize("name", OVER_WINDOWS)
def test_a_network_with_a_past_gives_the_same_live_as_offline_across_a_gap(name, tmp_path):
    made, data = trained_network(name), datasets.simulated()
    bundle, rows = saved(made, tmp_path), data.test[:150].drop(data.test.index[60:80])
    table = feature_table(made.pipeline, rows, like=feature_table(made.pipeline, data.train))

    offline = predictions(made, table)
    assert len(np.unique(offline)) > 10
    np.testing.assert_array_equal(replay(bundle, rows).predictions["prediction"], offline)
    arrived = np.concatenate([over_links(node, table.values) for node in bundle.inputs])
    np.testing.assert_array_equal(arrived, made.partials(table.values))


@pytest.mark.parametrize("name", OVER_ROWS | OVER_WINDOWS)
def test_real_brokers_give_the_predictions_of_one_process(name, mosquitto, kafka, tmp_path):
    bundle, rows = saved(trained_network(name), tmp_path), datasets.simulated().test
    rows = rows[:150].drop(rows.index[60:80])
    direct = replay(bundle, rows).predictions
    assert direct.height >= len(rows)
    assert replay(bundle, rows, mqtt=mosquitto.url, kafka=kafka.address).predictions.equals(direct)


@pytest.mark.parametrize("name", ["mlp", "ppr"])
def test_silencing_a_device_in_what_was_sent_equals_encoding_again(name, monkeypatch):
    monkeypatch.setattr("thinwire.factoring.sent_partials._CHUNK_VALUES", 500)
    made, table = trained_network(name), datasets.simulated().table()
    rows = np.arange(0, len(table), 3)
    once = Sent(made, table, rows)
    for device in (None, *made.devices):
        again = made.partials(table.take(rows).values, [device])
        np.testing.assert_array_equal(once.stacked(device), again)


def test_a_late_device_revises_every_tick_that_looked_back_on_it(site):  # noqa: F811
    pipeline = simulated_pipeline(target="load", name=site.name, receipts="100ms", wait="400ms")
    settings = OVER_WINDOWS["cloud-lstm"][1] | {"look_back": 4, "bits": 8}
    site.bundle = train(pipeline, sensors.rows(), model="lstm", **settings)
    site.bridge()
    site.cloud()
    site.send("a", "b")
    site.send("c", rows=pl.concat([ROWS[:50], ROWS[75:]]))
    wait_until(lambda: len(site.predictions.finals()) == ROWS.height)
    wait_until(lambda: len(site.predictions.complete()) == ROWS.height - 25 - 3)
    before = site.predictions.table()
    # A state of its own, since c has closed these ticks.
    site.edge("late", Feed(*sensors.messages(ROWS[50:75], "c"), None), nodes=["c"])
    site.assert_ends_as_replay()
    changed = site.predictions.table()["prediction"] != before["prediction"]
    assert changed.arg_true().to_list() == list(range(50, 75 + 3))


def test_a_deployed_network_imports_nothing_that_trained_it(tmp_path):
    trained_network("conv").save(tmp_path / "model.tw")
    datasets.simulated().test[:30].to_parquet(tmp_path / "rows.parquet")
    script = """
import sys
import thinwire.flows.cloud, thinwire.flows.device
from thinwire.flows.replay import replay
assert replay("model.tw", "rows.parquet").predictions.height
print(*sorted({"jax", "jaxlib", "onnx", "onnxruntime", "optax"} & set(sys.modules)))
"""
    loaded = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert loaded.split() == ["onnxruntime"]
