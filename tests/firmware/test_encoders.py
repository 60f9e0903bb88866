"""Each family's frames in C are Python's, on the host and on emulated microcontrollers."""

import warnings
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from sklearn.svm import SVR
from sklearn.tree import DecisionTreeClassifier

from tests import sensors
from tests.conformance import datasets
from tests.conformance.families import FAMILIES
from tests.factoring.anomaly import machine
from tests.factoring.neural import tiny
from tests.factoring.neural.tiny import quick_compilation  # noqa: F401
from tests.firmware.twins import TARGETS, assert_footprint, assert_twins, rough, steady, with_part
from thinwire import split, train
from thinwire.operators.frames.curves.learning import learn_curves
from thinwire.operators.frames.header import MIXED_RADIX, REPEAT
from thinwire.operators.models.grid import GridEncoder
from thinwire.operators.models.intervals import IntervalEncoder
from thinwire.operators.models.shared import SharedEncoder
from thinwire.recordings.simulator import simulated_pipeline

EXTREMES = [0.0, -0.0, np.inf, -np.inf, np.nan, 3.4e38, -3.4e38, 1e-45, -1e-45, 1e-36, 1e31]


def family(name, task):
    """The device with a text channel."""
    data = datasets.simulated()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        bundle = FAMILIES[name][0](data, task).bundle(data.table(task))
    return bundle, "b", data.table(task).values


def of_sensors(**keys):
    return sensors.bundle(**keys), "a", sensors.slow(sensors.rows(), 3)


def with_curves():
    """Its last column has so many codes that their low bits are sent apart."""
    bundle, node, rows = of_sensors()
    part = bundle.parts[node]
    values = rows.select(it.name for it in part.features).to_numpy().T
    edges = (*part.encoder.edges[:-1], np.linspace(values[-1].min(), values[-1].max(), 1500))
    encoder = IntervalEncoder(edges, (*part.encoder.codes[:-1], np.arange(1501) + 1))
    curves = learn_curves(encoder.encode(values), encoder.alphabets, np.arange(len(rows)) == 0)
    return with_part(bundle, node, encoder=encoder, tables=curves), node, rows


@cache
def perceptron(**settings):
    settings = tiny.TINY | {"widths": (12, 7), "epochs": 3, "int8": True} | settings
    return train(tiny.pipeline(), tiny.rows(), model="mlp", **settings), "a", tiny.rows()


def sending_floats():
    bundle, node, rows = perceptron(bits=8)
    encoder = bundle.parts[node].encoder
    encoder = replace(encoder, sending=replace(encoder.sending, edges=None))
    return with_part(bundle, node, encoder=encoder, tables=None), node, rows


def only_scaling():
    bundle, node, rows = perceptron(bits=8)
    return (
        with_part(bundle, node, encoder=bundle.parts[node].encoder.scaling, tables=None),
        node,
        rows,
    )


def two_families():
    """Trees and a linear model on one set of frames, in which the floats travel as their bits."""
    rows = sensors.rows().with_columns(high=sensors.rows()["load"] > 13)
    inputs = rows.select(sensors.channels()).to_pandas()
    models = {"high": DecisionTreeClassifier(max_depth=4).fit(inputs, rows["high"])}
    pipeline = simulated_pipeline(target=["high", "load"])
    bundle = split(pipeline, models | {"load": sensors.model("linear")}, rows)
    assert isinstance(bundle.parts["a"].encoder, SharedEncoder)
    return bundle, "a", rows


def whole_model():
    """It runs in the cloud, on features of which all but one lie on a grid."""
    rows = sensors.rows().with_columns(sensors.rows()["a_current"].sqrt())
    model = SVR().fit(rows.select(sensors.channels()).to_pandas()[::10], rows["load"][::10])
    bundle = split(simulated_pipeline(target="load", tolerance=0.3, **ON_CHANGE), model, rows)
    assert isinstance(bundle.parts["a"].encoder, GridEncoder)
    assert bundle.parts["a"].trigger.knots
    return bundle, "a", rows


ON_CHANGE = {"send": "on_change", "max_delay": "120ms", "heartbeat": "1s"}
EVERYWHERE = {
    "xgboost": lambda: family("xgboost_categories", "multiclass"),
    "curves": with_curves,
    "linear sums": lambda: family("ridge", "regression"),
    "int8 perceptron": lambda: perceptron(bits=8),
    "two families": two_families,
    "whole model": whole_model,
    "trees within a tolerance": lambda: of_sensors(tolerance=0.4, **ON_CHANGE),
    "sums within a tolerance": lambda: of_sensors(kind="linear", tolerance=0.3, **ON_CHANGE),
    "on change below a gateway": lambda: (
        sensors.bundle(parents={"b": "a"}, **ON_CHANGE),
        "b",
        sensors.slow(sensors.rows(), 40),
    ),
}
# These differ from those above only in their data, or in a few lines.
ON_THE_HOST = {
    "lightgbm": lambda: family("lightgbm_zero_as_missing", "regression"),
    "scikit-learn": lambda: family("histogram_boosting", "binary"),
    "anomaly detector": lambda: (machine.detector(), "a", machine.healthy()),
    "linear terms": lambda: family("linear", "multiclass"),
    "perceptron that sends floats": sending_floats,
    "a network's inputs": only_scaling,
}


@cache
def case(name):
    """A bundle and its node, and recorded values with runs of equal rows among them."""
    bundle, node, columns = (EVERYWHERE | ON_THE_HOST)[name]()
    part = bundle.parts[node]
    known = {feature.channel for feature in part.features}
    values = np.stack(
        [
            np.array(columns[it.name])[:700] if it.name in known else np.zeros(700)
            for it in part.channels
        ]
    ).astype(float)
    values[:, 20:85] = values[:, 20:21]
    return bundle, node, values


def around_thresholds(part):
    """For each channel, the float32 values on and beside each threshold, and extreme ones."""
    trials = dict.fromkeys((it.name for it in part.channels), np.arange(-1, 9, 0.5))
    if isinstance(part.encoder, IntervalEncoder):
        for feature, edges in zip(part.features, part.encoder.edges, strict=True):
            near = edges.clip(-3e38, 3e38).astype(np.float32)
            sides = [np.nextafter(near, np.float32(it)) for it in (-np.inf, np.inf)]
            trials[feature.channel] = np.concatenate([near, *sides])
    random, longest = np.random.default_rng(0), max(map(len, trials.values())) + len(EXTREMES)
    return np.stack(
        [random.permutation(np.resize([*it, *EXTREMES], longest)) for it in trials.values()]
    )


@pytest.mark.parametrize(
    ("name", "target"),
    [(name, it) for name in EVERYWHERE for it in TARGETS]
    + [(name, "host") for name in ON_THE_HOST],
)
def test_frames_are_pythons_byte_for_byte(name, target, tmp_path):
    bundle, node, values = case(name)
    part = bundle.parts[node]
    recorded, trials = rough(part, values), steady(part, around_thresholds(part))
    later_ns = recorded.times_ns[-1] + 10**9 - trials.times_ns[0]
    readings = type(recorded)(
        "site",
        np.append(recorded.times_ns, trials.times_ns + later_ns),
        recorded.channels,
        np.hstack([recorded.values, trials.values]),
        np.hstack([recorded.gone, np.zeros(trials.values.shape, bool)]),
    )
    flags = np.bitwise_or.reduce(
        [it[0] for it in assert_twins(bundle, node, readings, tmp_path, target)]
    )
    assert flags | MIXED_RADIX | REPEAT >= 0x7D, "some frames skip, lack channels, or are absent"


@pytest.mark.parametrize(
    "name", ["xgboost", "curves", "int8 perceptron", "sums within a tolerance"]
)
def test_the_memory_that_export_prints_is_enough_and_not_far_off(name, tmp_path):
    bundle, node, values = case(name)
    assert_footprint(bundle, node, rough(bundle.parts[node], values), tmp_path)
