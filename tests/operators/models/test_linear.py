import numpy as np
import pytest

from thinwire.operators.models.linear import Adder


@pytest.mark.parametrize("outputs", [1, 19])
def test_rows_are_added_in_order_whatever_the_block(outputs):
    random = np.random.default_rng(outputs)
    weights, lookup = random.normal(size=(40, outputs)), random.normal(size=(outputs, 5))
    stacked = (random.normal(size=(40, 1700)) * 10.0 ** random.integers(-4, 5, (40, 1))).astype(
        "f4"
    )
    stacked[7] = random.integers(5, size=1700)
    expected = np.zeros((outputs, 1700))
    for row, values in enumerate(stacked):
        expected += lookup[:, values.astype(int)] if row == 7 else np.outer(weights[row], values)

    adder = Adder(weights, (7,), (lookup,))
    for ticks in (0, 1, 2, 25, 1639, 1700):
        np.testing.assert_array_equal(adder.scores(stacked[:, :ticks]), expected[:, :ticks])


def test_a_code_from_a_faulty_node_cannot_reach_outside_its_lookup():
    adder = Adder(np.zeros((1, 1)), (0,), (np.array([[1.0, 2.0]]),))
    scores = adder.scores(np.array([[np.nan, -3, 99, np.inf]], np.float32))
    assert scores.tolist() == [[1, 1, 2, 2]]
