import numpy as np
import pytest

from thinwire.operators.models.intervals import MISSING_CODE, IntervalEncoder

SHAPES = {
    "even": lambda random, count: random.normal(size=count),
    "heavy tails": lambda random, count: random.standard_cauchy(count) ** 5,
    "one step apart": lambda random, count: 1 + np.arange(count) * 2.0**-52,
    "tiny": lambda random, count: np.arange(count) * 5e-324,
    "extreme": lambda random, count: np.resize([-np.inf, -1.7e308, 0, 1e300, 1.7e308], count),
}


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("count", [0, 1, 70, 700])
def test_a_value_gets_the_code_of_its_interval_in_blocks_of_any_size(shape, count):
    random = np.random.default_rng(count)
    edges = np.unique(SHAPES[shape](random, count)).astype(float)
    codes = random.permutation(len(edges) + 1) + 1
    beside = [np.nextafter(edges, to) for to in (-np.inf, np.inf)]
    special = [np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0]
    values = np.concatenate([special, edges, *beside, SHAPES[shape](random, 18_000)])
    expected = np.where(np.isnan(values), MISSING_CODE, codes[(values > edges[:, None]).sum(0)])

    encoder = IntervalEncoder((edges,), (codes,))
    np.testing.assert_array_equal(encoder.encode(values[None])[0], expected)
    np.testing.assert_array_equal(encoder.encode(values[None, :2000])[0], expected[:2000])
    alone = np.hstack([encoder.encode(np.array([[value]])) for value in values[:2200]])
    np.testing.assert_array_equal(alone, encoder.encode(values[None, :2200]), strict=True)


def test_a_lone_tick_of_several_features_gets_the_codes_that_it_does_in_a_block():
    random = np.random.default_rng(0)
    edges = tuple(np.unique(SHAPES[shape](random, 9)).astype(float) for shape in SHAPES)
    encoder = IntervalEncoder(edges, tuple(random.permutation(len(it) + 1) + 1 for it in edges))
    values = random.choice([np.nan, np.inf, -np.inf, *np.concatenate(edges)], (len(edges), 500))
    alone = np.hstack([encoder.encode(tick[:, None]) for tick in values.T])
    np.testing.assert_array_equal(alone, encoder.encode(values), strict=True)


def test_codes_come_in_the_smallest_type_that_holds_them():
    for count, kind in ((254, np.uint8), (255, np.uint16), (70_000, np.uint32)):
        encoder = IntervalEncoder((np.arange(count, dtype=float),), (np.arange(1, count + 2),))
        codes = encoder.encode(np.array([[np.inf]]))
        assert (codes.dtype, codes.item(), encoder.alphabets.item()) == (kind, count + 1, count + 2)
