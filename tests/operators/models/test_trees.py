from dataclasses import replace

import numpy as np
import pytest

from thinwire.operators.models.trees import TreeHead

WIDTH = 6


def random_head(rng, sizes, codes=12, values=1, kind=np.float32, divisor=1):
    """Trees with the given numbers of nodes, in which nodes and leaves have several parents."""
    roots, children, leaves = [], [], 50
    for size in sizes:
        start = len(children)
        roots.append(start if size else ~rng.integers(leaves))
        for node in range(start, start + size):
            later = np.minimum(node + rng.integers(1, 9, 2), start + size - 1)
            onward = (later > node) & (rng.random(2) < 0.8)
            children.append(np.where(onward, later, ~rng.integers(leaves, size=2)))
    left, right = np.array(children, np.int32).reshape(-1, 2).T
    low, high = rng.integers(0, codes + 2, (2, len(left))).astype(np.uint32)
    low[rng.random(len(low)) < 0.5] = 0
    high[rng.random(len(low)) < 0.2] = 2**32 - 1
    return TreeHead(
        roots=np.array(roots, np.int32),
        column=rng.integers(WIDTH, size=len(left), dtype=np.int32),
        low=low,
        high=high,
        left=left,
        right=right,
        leaves=(
            rng.normal(size=(leaves, values)) * 10.0 ** rng.integers(-4, 4, (leaves, 1))
        ).astype(kind),
        outputs=rng.integers(3, size=len(roots), dtype=np.int32),
        base=rng.normal(size=values + 2).astype(kind),
        divisor=divisor,
    )


def slow_scores(head, stacked):
    scores = np.repeat(head.base[:, None], stacked.shape[1], axis=1)
    for root, output in zip(head.roots, head.outputs, strict=True):
        at = np.full(stacked.shape[1], root)
        while len(ticks := np.flatnonzero(at >= 0)):
            node = at[ticks]
            code = stacked[head.column[node], ticks]
            inside = (head.low[node] <= code) & (code <= head.high[node])
            at[ticks] = np.where(inside, head.left[node], head.right[node])
        scores[output : output + head.leaves.shape[1]] += head.leaves[~at].T
    return scores / head.divisor


@pytest.mark.parametrize("values", [1, 5])
@pytest.mark.parametrize(
    ("code_type", "codes", "kind"),
    [(np.uint8, 256, np.float32), (np.uint16, 3000, np.float64), (np.uint32, 10**6, np.float64)],
)
def test_scores_equal_a_plain_walk_bit_for_bit(code_type, codes, kind, values):
    rng = np.random.default_rng(codes + values)
    sizes = [0, 1, 600, *rng.integers(0, 40, 60), *range(170, 190, 2), 127, 0]
    head = random_head(rng, sizes, codes, values, kind, divisor=values)
    for ticks in (0, 1, 2, 5, 11, 25, 64, 65, 129, 300, 500, 1024, 1030, 2100):
        stacked = rng.integers(codes, size=(WIDTH, ticks)).astype(code_type)
        scores = head.scores(stacked)
        assert scores.dtype == kind
        np.testing.assert_array_equal(scores, slow_scores(head, stacked))


def test_bounds_beyond_the_type_of_the_codes_do_not_wrap():
    rng = np.random.default_rng(1)
    head = random_head(rng, [20] * 30, codes=600)
    stacked = rng.choice([0, 1, 100, 254, 255], (WIDTH, 200)).astype(np.uint8)
    np.testing.assert_array_equal(head.scores(stacked), slow_scores(head, stacked))


@pytest.mark.parametrize("sizes", [[], [0], [0] * 1500])
def test_a_model_without_splits_gives_its_constant(sizes):
    head = random_head(np.random.default_rng(2), sizes)
    stacked = np.zeros((0, 40), np.uint8)
    np.testing.assert_array_equal(head.scores(stacked), slow_scores(head, stacked))


def test_codes_may_lie_in_memory_in_any_way():
    rng = np.random.default_rng(3)
    head = random_head(rng, [15] * 10)
    stacked = rng.integers(12, size=(90, WIDTH), dtype=np.uint8).T[:, ::2]
    stacked.flags.writeable = False
    np.testing.assert_array_equal(head.scores(stacked), slow_scores(head, stacked))


@pytest.mark.parametrize(
    ("name", "at", "value"),
    [
        ("left", 3, 3),
        ("left", 3, 0),
        ("right", 3, 12),
        ("right", 19, 20),
        ("left", 0, ~50),
        ("roots", 1, 0),
        ("roots", 0, 1),
        ("roots", 1, 20),
        ("roots", 1, ~50),
        ("column", 0, -1),
        ("outputs", 0, 3),
        ("outputs", 0, -1),
    ],
)
def test_an_index_that_leads_astray_is_refused(name, at, value):
    head = random_head(np.random.default_rng(4), [10, 10])
    array = getattr(head, name).copy()
    array[at] = value
    with pytest.raises(ValueError, match="tree head"):
        replace(head, **{name: array})


def test_arrays_of_the_wrong_shape_or_type_are_refused():
    head = random_head(np.random.default_rng(5), [10, 10])
    for change in (
        {"low": head.low[:-1]},
        {"left": head.left.astype(float)},
        {"leaves": head.leaves[:, 0]},
        {"leaves": head.leaves.astype(np.float16)},
        {"divisor": 0},
    ):
        with pytest.raises(ValueError, match="tree head"):
            replace(head, **change)


def test_too_few_columns_and_floats_are_refused():
    head = random_head(np.random.default_rng(6), [60])
    with pytest.raises(ValueError, match="6 columns"):
        head.scores(np.zeros((WIDTH - 1, 3), np.uint8))
    with pytest.raises(ValueError, match="float32"):
        head.scores(np.zeros((WIDTH, 3), np.float32))
