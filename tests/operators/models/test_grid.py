import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from thinwire.factoring.splitting.resolution import Grid, cheapest_grid, encoder_of
from thinwire.operators.models.grid import NO_ESCAPE

TENTHS = Grid(-50, 1, 10, 200)
ENCODER = encoder_of([TENTHS, TENTHS._replace(double=True), Grid(), Grid(double=True)])


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.lists(st.floats() | st.integers(-99, 999).map(lambda it: it / 10), min_size=1))
def test_every_value_arrives_as_it_was_read(values):
    values = np.array(values)
    codes = ENCODER.encode(np.tile(values, (4, 1)))
    assert (codes < ENCODER.alphabets[:, None]).all()
    values = np.where(np.abs(values) < 1e30, values, np.nan)
    singles = values.astype(np.float32)
    doubles = np.where(np.abs(values) < np.finfo(np.float32).tiny, singles, values)
    np.testing.assert_array_equal(ENCODER.decode(codes), [singles, doubles, singles, doubles])


@pytest.mark.parametrize("double", [False, True])
@pytest.mark.parametrize(
    ("step", "offset", "decimals"),
    [(1, 0, 0), (100, 0, 0), (0.1, 1000, 1), (0.25, -3, 2), (1 / 16, 20, 2), (3.3 / 1024, 0, 4)],
)
def test_a_sensors_own_step_is_found_among_gaps_and_strays(step, offset, decimals, double):
    random = np.random.default_rng(0)
    values = (offset + step * random.integers(0, 150, 3000) * 1.0).round(decimals)
    values[:20], values[20:30], values[30] = np.nan, values[20:30] + step / 3, 1e9
    grid = cheapest_grid(values, double)
    assert grid.step / grid.divisor == pytest.approx(step, rel=0.01)
    assert (encoder_of([grid]).encode(values[None, 31:])[1] == NO_ESCAPE).mean() > 0.97


def test_values_with_no_resolution_get_no_grid():
    assert cheapest_grid(np.random.default_rng(0).normal(size=1000), double=True).points == 0
    assert cheapest_grid(np.full(5, np.nan), double=False).points == 0
