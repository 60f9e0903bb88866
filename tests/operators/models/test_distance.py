import numpy as np
import pytest

from thinwire.operators.models.distance import LEAST_SHARE, DistanceHead

OWNERS = np.array([0, 0, 1, 2, 2, 2, 3, 4, 4, 4])
LEVELS = np.append(0, np.linspace(-9, 9, 40))


@pytest.fixture(params=range(3))
def case(request):
    random = np.random.default_rng(request.param)
    mixing = random.normal(size=(len(OWNERS), 12))
    head = DistanceHead((LEVELS,) * len(OWNERS), mixing @ mixing.T, OWNERS, threshold=2.0)
    codes = random.integers(1, len(LEVELS), (len(OWNERS), 200)).astype(np.uint8)
    lacking = np.where(random.random(codes.shape) < np.linspace(0, 1, 200), 0, codes)
    return head, codes, lacking


def squared(head, codes, kept):
    kept = kept & (codes > 0)
    values = LEVELS[codes[kept]]
    return values @ np.linalg.solve(head.covariance[np.ix_(kept, kept)], values)


def test_the_score_is_the_distance_of_the_known_columns_and_names_who_adds_most(case):
    head, _, lacking = case
    for codes, (score, *named) in zip(lacking.T, head.scores(lacking).T, strict=True):
        whole = squared(head, codes, True)
        assert score == pytest.approx(whole**0.5 / 2, abs=0.02)
        added = np.array([whole - squared(head, codes, device != OWNERS) for device in range(5)])
        for device, wanted in zip(named, np.sort(added)[::-1], strict=False):
            slack = 0.02 * added.max() + 0.01
            if device < 0:
                assert wanted <= LEAST_SHARE * added.max() + slack
            else:
                assert added[int(device)] == pytest.approx(wanted, abs=slack)


def test_losing_columns_never_raises_the_score(case):
    head, codes, lacking = case
    assert (head.scores(lacking)[0] <= head.scores(codes)[0] + 1e-4).all()
    assert head.scores(0 * codes[:, :1]).ravel().tolist() == [0, -1, -1, -1]


def test_a_ticks_result_is_the_same_to_the_last_bit_in_any_batch(case):
    head, codes, lacking = case
    both = np.hstack([codes, lacking])
    alone = np.hstack([head.scores(it[:, None]) for it in both.T])
    assert np.array_equal(alone, head.scores(both))
