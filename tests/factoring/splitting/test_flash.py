import re
from dataclasses import replace

import numpy as np
import pytest

from tests import sensors
from thinwire.bundle.bundle import parse_bundle
from thinwire.bundle.pipeline import load_pipeline
from thinwire.factoring.splitting.flash import stored_bytes
from thinwire.factoring.train import train
from thinwire.factoring.tune import tune
from thinwire.flows.replay import replay
from thinwire.operators.errors import UserError
from thinwire.operators.frames.curves.learning import learn_curves
from thinwire.operators.frames.curves.model import Curves
from thinwire.operators.frames.header import seal
from thinwire.operators.frames.tables import Tables
from thinwire.recordings.simulator import simulated_pipeline

PIPELINE = simulated_pipeline(target="load")


def largest(bundle):
    return max(map(stored_bytes, bundle.parts.values()))


@pytest.mark.parametrize(
    ("size", "expected"), [("8kB", 8192), ("1.5 KiB", 1536), ("2m", 2 << 20), (900, 900)]
)
def test_a_size_may_be_spelt_in_the_usual_ways(size, expected):
    assert load_pipeline(PIPELINE | {"flash": size}).flash_bytes == expected


@pytest.mark.parametrize("size", ["", "0", "-4k", "8 kilobits", True])
def test_anything_else_is_no_size(size):
    with pytest.raises(UserError, match='flash: expected a size such as "8kB"'):
        load_pipeline(PIPELINE | {"flash": size})


@pytest.mark.parametrize("parents", [None, sensors.CHAIN])
def test_curves_fit_stay_exact_and_send_about_as_little_as_tables(parents):
    rows, usual = sensors.rows(seed=5), sensors.bundle(parents=parents)
    small = parse_bundle(sensors.bundle(parents=parents, flash="4kB").to_bytes(), "small")
    assert largest(small) <= 4096 < largest(usual)
    assert isinstance(small.inputs[0].part.tables, Curves)
    ours, theirs = replay(small, rows), replay(usual, rows)
    np.testing.assert_allclose(ours.predictions["prediction"], sensors.expected(rows), atol=1e-5)
    assert ours.summary["body_bytes"] < 1.1 * theirs.summary["body_bytes"]


def test_any_body_decodes_to_codes_of_the_alphabet_or_is_refused():
    node, rng = sensors.bundle(flash="4kB").inputs[0], np.random.default_rng(0)
    bodies = [b"\xff" * 40, *(rng.bytes(rng.integers(60)) for _ in range(150))]
    frames = [seal(node.frames.seed, 0, 9, 0, 0, b"", body) for body in bodies]
    plain, compiled = (node.frames.unpack(frames, compiled=it) for it in (False, True))
    assert list(map(type, plain)) == list(map(type, compiled))
    runs = [pair for pair in zip(plain, compiled, strict=True) if isinstance(pair[0], tuple)]
    assert 0 < len(runs) < len(frames)
    for one, other in runs:
        np.testing.assert_array_equal(one.partials, other.partials)
        assert (one.partials < node.alphabets[:, None]).all()


def test_tables_that_fit_are_kept():
    assert isinstance(sensors.bundle(flash="4MB").inputs[0].part.tables, Tables)


def test_train_says_how_much_it_needs_and_tune_finds_a_model_that_fits():
    with pytest.raises(UserError, match="thinwire tune") as refusal:
        train(PIPELINE, sensors.rows(), model="tree", flash=100)
    needed = int(re.search(r"needs ([\d,]+) bytes", str(refusal.value))[1].replace(",", ""))
    tuned = tune(PIPELINE, sensors.rows(), model="tree", max_bytes=1000, flash=needed - 50)
    assert largest(tuned) <= needed - 50 == tuned.pipeline.flash_bytes


@pytest.mark.parametrize("ticks", [0, 1, 300])
def test_curves_are_learnt_from_any_codes_and_refused_if_altered(ticks):
    codes, alphabets = np.zeros((3, ticks), np.uint8), np.array([1, 2, 40])
    codes[2] = 39
    edges = [None, None, np.append(np.arange(37.0), 1e300)]
    curves = learn_curves(codes, alphabets, np.zeros(ticks, bool), edges)
    for change in (
        {"marks": curves.marks[:-1]},
        {"marks": -curves.marks},
        {"curves": curves.curves[:, ::-1]},
        {"numbers": curves.numbers + 40_000},
        {"alphabets": alphabets - 1},
    ):
        with pytest.raises(ValueError, match="coding curves"):
            replace(curves, **change)
