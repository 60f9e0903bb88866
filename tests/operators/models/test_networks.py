import sys
from dataclasses import replace

import numpy as np
import pytest

from thinwire.factoring.neural.architectures import perceptron
from thinwire.factoring.neural.onnx_layers import export
from thinwire.factoring.neural.wiring import Sender, receiving
from thinwire.operators.errors import UserError
from thinwire.operators.models.networks import NetworkEncoder, Scaling


@pytest.fixture
def graph():
    weights = {"out": {"w": np.ones((1, 3, 2), np.float32), "b": np.zeros(2, np.float32)}}
    return export(perceptron(()), weights, np.ones((5, 3), np.float32), 2)[0]


@pytest.mark.parametrize("bits", [1, 2, 5, 8, 32])
def test_outputs_arrive_on_the_nearest_level_and_silence_as_a_flag(bits):
    sender, random = Sender("a", 3, bits), np.random.default_rng(bits)
    outputs, silent = random.normal(0, 2, (3, 500)).astype(np.float32), random.random(500) < 0.2
    partials = sender.sending.apply(outputs, silent)
    inputs = receiving([sender, sender]).apply(np.concatenate([partials, partials]))
    if bits < 32:
        levels = np.linspace(-1, 1, 2**bits)
        outputs = levels[np.abs(np.tanh(outputs.astype(float))[..., None] - levels).argmin(axis=2)]
        assert (partials < sender.sending.alphabets[:, None]).all()
    np.testing.assert_allclose(inputs[3:6], outputs * ~silent, atol=1e-6)
    np.testing.assert_array_equal(inputs[6:], [silent, silent])


def test_a_missing_value_is_the_training_mean_and_a_wild_one_is_clipped():
    sources = np.array([[0], [1], [1]], np.int32)
    limits = np.array([80.0, 0, 0]), np.array([120.0, 1, 1])
    centres, spreads = np.array([100, 0.75, 0.25]), np.array([10.0, 1, 1])
    scaling = Scaling(sources, centres, spreads, *limits, np.array([-1, 0, 1]))
    features = np.array([[100, np.nan, np.inf, 0], [1, np.nan, 2, 0]])
    expected = [[0, 0, 2, -2], [-0.75, 0, -0.75, 0.25], [0.75, 0, -0.25, -0.25]]
    np.testing.assert_array_equal(scaling.encode(features), expected)


def test_a_graph_that_fails_its_test_vectors_is_refused(graph):
    rows, nearly = np.ones((3, 1), np.float32), np.nextafter(graph.expected, np.float32(9))
    np.testing.assert_array_equal(replace(graph, expected=nearly).run(rows), [[3], [3]])
    for changes in ({"expected": graph.expected + 0.1}, {"expected": nearly, "exact": True}):
        with pytest.raises(UserError, match="fails its test vectors"):
            replace(graph, **changes).run(rows)


def test_a_graph_that_cannot_run_says_why(graph, monkeypatch):
    with pytest.raises(UserError, match="cannot load the network"):
        replace(graph, onnx=graph.onnx[:40]).run(np.ones((3, 1), np.float32))
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(UserError, match="pip install onnxruntime"):
        graph.run(np.ones((3, 1), np.float32))


@pytest.mark.parametrize("bits", [1, 8, 32])
@pytest.mark.parametrize("category", [-1, 1])
def test_a_lone_tick_is_encoded_as_it_is_in_a_block(graph, bits, category):
    random = np.random.default_rng(bits)
    centres, spreads = random.normal(size=3), random.uniform(1, 5, 3)
    limits = np.full(3, -2.0), np.full(3, 3.0)
    sources, categories = np.array([[2], [0], [1]], np.int32), np.array([-1, -1, category])
    scaling = Scaling(sources, centres, spreads, *limits, categories)
    encoder = NetworkEncoder(scaling, graph, Sender("a", 2, bits).sending)
    features = random.normal(0, 2, (3, 400))
    odd = random.random(features.shape) < 0.5
    features[odd] = random.choice([np.nan, np.nan, np.inf, -np.inf, 1, -2, 3], odd.sum())
    scaled = np.array([scaling.apply_one(tick) for tick in features.T.tolist()], np.float32)
    np.testing.assert_array_equal(scaled.reshape(400, 3).T, scaling.encode(features))
    alone = np.hstack([encoder.encode(tick[:, None]) for tick in features.T])
    np.testing.assert_array_equal(alone, encoder.encode(features), strict=True)
