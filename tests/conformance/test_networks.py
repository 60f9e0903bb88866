"""The networks. They are trained here rather than split, so the oracle is their own graphs."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import onnxruntime
import pytest
from scipy.special import softmax

from tests.conformance import datasets, test_families
from tests.conformance.families import Trained
from tests.conformance.running import over_links, raw_features
from tests.factoring.neural.tiny import quick_compilation  # noqa: F401
from thinwire.bundle.bundle import load_bundle
from thinwire.factoring.table import feature_table
from thinwire.factoring.train import train
from thinwire.factoring.training_scores import predictions
from thinwire.flows.replay import replay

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


@pytest.fixture(scope="module", params=OVER_ROWS)
def case(request, tmp_path_factory):
    (model, task, settings), data = OVER_ROWS[request.param], datasets.simulated()
    made = train(data.pipeline(task, gateways=True), data.train, model=model, **settings)
    chances = None if task == "regression" else lambda rows: softmax(scores(made, rows), axis=0).T
    trained = Trained(None, partial(labels, made), chances, tolerance=1e-4)
    bundle = saved(made, tmp_path_factory.mktemp("bundle"))
    return SimpleNamespace(data=data, trained=trained, made=made, bundle=bundle)


@pytest.mark.parametrize("name", OVER_WINDOWS)
def test_a_network_with_a_past_gives_the_same_live_as_offline_across_a_gap(name, tmp_path):
    (model, settings), data = OVER_WINDOWS[name], datasets.simulated()
    pipeline = data.pipeline("regression", gateways=True)
    made = train(pipeline, data.train, model=model, look_back=4, **settings)
    bundle, rows = saved(made, tmp_path), data.test[:150].drop(data.test.index[60:80])
    table = feature_table(made.pipeline, rows, like=feature_table(made.pipeline, data.train))

    offline = predictions(made, table)
    assert len(np.unique(offline)) > 10
    np.testing.assert_array_equal(replay(bundle, rows).predictions["prediction"], offline)
    arrived = np.concatenate([over_links(node, table.values) for node in bundle.inputs])
    np.testing.assert_array_equal(arrived, made.partials(table.values))
