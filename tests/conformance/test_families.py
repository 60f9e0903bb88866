"""What every model family must do. See families.py to add one."""

import json
import warnings
from types import SimpleNamespace

import numpy as np
import pytest

from tests.conformance import datasets
from tests.conformance.families import FAMILIES, same
from tests.conformance.running import outcome, over_links, predict, raw_features
from thinwire.bundle.bundle import load_bundle
from thinwire.flows.replay import replay

CASES = [(name, task, "simulated") for name, (_, tasks) in FAMILIES.items() for task in tasks]
CASES += [(name, tasks[-1], "beijing") for name, (_, tasks) in FAMILIES.items()]


@pytest.fixture(scope="module", params=CASES, ids="-".join)
def case(request, tmp_path_factory):
    name, task, source = request.param
    if source == "beijing":
        data = datasets.beijing(request.getfixturevalue("data_dir"))
    else:
        data = datasets.simulated()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        trained = FAMILIES[name][0](data, task)
        # Two levels of gateways, and one device that speaks to the cloud directly.
        made = trained.bundle(data.table(task, gateways=True))
        path = tmp_path_factory.mktemp("bundle") / "model.tw"
        made.save(path)
        yield SimpleNamespace(data=data, trained=trained, made=made, bundle=load_bundle(path))


def test_held_out_rows_get_the_models_own_predictions(case):
    rows, trained = case.data.test, case.trained
    same(predict(case.bundle, rows), trained.predict(rows), trained.tolerance)
    chances = outcome(case.bundle, rows).probabilities
    assert (chances is None) == (trained.probabilities is None)
    if chances is not None:
        same(chances.T, trained.probabilities(rows), trained.tolerance)


def test_a_replay_through_gateways_gives_the_models_own_predictions(case):
    rows = case.data.test[-300:]
    replayed = replay(case.bundle, rows).predictions
    same(replayed["prediction"].to_numpy(), case.trained.predict(rows), case.trained.tolerance)


def test_a_silent_device_is_as_if_its_channels_were_empty(case):
    for device in case.bundle.devices:
        rows = case.data.test[:100].copy()
        ours = predict(case.bundle, rows, silent={device})
        rows.loc[:, case.data.devices[device]] = np.nan
        same(ours, case.trained.predict(rows), case.trained.tolerance)


def test_partials_cross_every_link_unchanged(case):
    features = raw_features(case.bundle, case.data.test[-110:])
    arrived = np.concatenate([over_links(node, features) for node in case.bundle.inputs])
    np.testing.assert_array_equal(arrived, case.made.partials(features))


def test_batching_changes_no_bit(case):
    rows = case.data.test
    rows = rows.iloc[np.arange(2500) % len(rows)]
    features, bundle = raw_features(case.bundle, rows), case.bundle
    whole = bundle.predict(bundle.partials(features), np.arange(len(rows)))
    for part in [
        *(slice(i, i + 1) for i in range(12)),
        slice(12, 14),
        slice(14, 39),
        slice(39, 340),
    ]:
        partials = bundle.partials({name: values[part] for name, values in features.items()})
        piece = bundle.predict(partials, np.arange(part.start, part.stop))
        np.testing.assert_array_equal(piece.prediction, whole.prediction[part])
        if whole.probabilities is not None:
            np.testing.assert_array_equal(piece.probabilities, whole.probabilities[:, part])


def test_any_reading_gives_a_finite_partial(case):
    wild = np.array([np.nan, np.inf, -np.inf, 1e308, -1e308, 5e-324, -0.0, -1.0, 1e9])
    features = dict.fromkeys(case.data.channels, wild)
    for node in case.bundle.inputs:
        partials = node.partials(features)
        assert np.isfinite(partials).all()
        assert node.alphabets is None or (partials < node.alphabets[:, None]).all()


def test_the_saved_bundle_is_the_same_and_reports_on_every_node(case):
    bundle, report = case.bundle, case.bundle.cloud.report
    assert bundle.id == case.made.id
    assert report == json.loads(json.dumps(case.made.cloud.report, allow_nan=False))
    assert list(report["silent"]) == list(bundle.devices)
    assert report["score"]["value"] is not None
    for name, figures in report["nodes"].items():
        assert len(figures["columns"]) == len(bundle.node(name).silence)
        assert 0 < figures["bytes"]["body"] < figures["bytes"]["payload"]
