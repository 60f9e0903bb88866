"""The ONNX graph of a network is the network that was trained."""

import jax
import numpy as np
import onnx
import pytest

from tests.factoring.neural.tiny import quick_compilation  # noqa: F401
from thinwire.factoring.neural import architectures, compression
from thinwire.factoring.neural.jax_layers import JaxLayers
from thinwire.factoring.neural.onnx_layers import export


def residual(layers, x, outputs):
    x = layers.max_pool(layers.conv("stem", x, 8, 3, 2, "relu6"), 3, 2)
    left, right = layers.take(x, range(4)), layers.take(x, range(4, 8))
    right = layers.add(right, layers.conv("filter", right, None, 3), "relu")
    x = layers.take(layers.join([left, right]), [0, 4, 1, 5, 2, 6, 3, 7])
    return layers.dense("out", layers.mean(x), outputs)


NETWORKS = {
    "perceptron": (architectures.perceptron((48, 20)), (9,)),
    "separable": (architectures.separable((12, 16, 20)), (9, 13)),
    "recurrent": (architectures.recurrent((10, 6)), (9, 5)),
    "splines": (architectures.ridge_splines(2, 3), (9,)),
    "residual": (residual, (9, 13)),
}


def exported(name, prune=0.0, int8=False):
    """Return a graph, its parameters, some inputs with ticks last, and what JAX gives for them."""
    (network, shape), random = NETWORKS[name], np.random.default_rng(0)
    x = random.standard_normal((4096, *shape), np.float32)
    given = np.moveaxis(x[:300], 1, -1)[None]

    @jax.jit
    def run(weights):
        layers = JaxLayers(weights).scope("net")
        return network(layers, given, 3)[0], layers.seen

    layers = JaxLayers({}, random).scope("net")
    jax.eval_shape(lambda given: network(layers, given, 3), given)
    weights = layers.weights
    for layer in weights.values():
        for part in sorted(layer.keys() & {"b", "gain"}):
            layer[part] += random.normal(0, 0.2, layer[part].shape).astype(np.float32)
    weights = compression.pruned(weights, prune)
    expected, seen = jax.device_get(run(weights))
    weights = compression.folded(weights, seen)
    if int8:
        weights = compression.with_grids(weights, seen)
        expected = run(weights)[0]
    graph, parameters = export(network, compression.member(weights, "net"), x, 3)
    return graph, parameters, np.moveaxis(x, 0, -1), np.asarray(expected).T


def assert_batching_changes_no_bit(graph, x):
    whole = graph.run(x)
    for size, stop in [(1, 60), (2, 20), (25, 500), (333, 999)]:
        pieces = [graph.run(x[..., start : start + size]) for start in range(0, stop, size)]
        np.testing.assert_array_equal(np.concatenate(pieces, axis=1), whole[:, :stop])


@pytest.mark.parametrize("name", NETWORKS)
def test_a_pruned_graph_gives_what_jax_gave_in_any_batch(name):
    graph, _, x, expected = exported(name, prune=0.4)
    onnx.checker.check_model(graph.onnx.tobytes(), full_check=True)
    np.testing.assert_allclose(graph.run(x)[:, :300], expected, atol=1e-4)
    assert_batching_changes_no_bit(graph, x)


@pytest.mark.parametrize("name", ["perceptron", "separable"])
def test_int8_gives_what_was_trained_with_integers_that_no_cpu_saturates(name):
    graph, _, x, expected = exported(name, prune=0.25, int8=True)
    errors = np.abs(graph.run(x)[:, :300] - expected)
    assert errors.max() < 0.05 * expected.std() + 0.02
    assert np.median(errors) < 0.005
    assert_batching_changes_no_bit(graph, x)

    written = onnx.load_from_string(graph.onnx.tobytes()).graph
    assert graph.exact
    assert not {node.op_type for node in written.node} & {"Gemm", "MatMul", "Conv"}
    arrays = map(onnx.numpy_helper.to_array, written.initializer)
    assert max(np.abs(array).max() for array in arrays if array.dtype == np.int8) == 63


def test_pruning_shrinks_the_graph_itself():
    (full, count, *_), (half, left, *_) = (exported("perceptron", share) for share in (0, 0.5))
    assert count == 10 * 48 + 49 * 20 + 21 * 3
    assert left == 10 * 24 + 25 * 10 + 11 * 3
    assert len(full.onnx) - len(half.onnx) >= 4 * (count - left)
