"""Ticks and features in C are Python's, to the last bit."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from benchmarks.firmware import boards
from tests.firmware.twins import (
    TARGETS,
    assert_footprint,
    assert_twins,
    built,
    c_frames,
    python_frames,
    rough,
    said,
    with_part,
)
from thinwire import export
from thinwire.bundle.bundle import Bundle, Part
from thinwire.bundle.pipeline import load_pipeline
from thinwire.operators.features.channels import UNTIL_CHANGE, Channel
from thinwire.operators.features.extractor import Extractor
from thinwire.operators.features.spec import Feature
from thinwire.operators.features.statistics import STATISTICS
from thinwire.operators.frames.tables import learn_tables
from thinwire.operators.models.grid import GridEncoder
from thinwire.operators.models.intervals import IntervalEncoder

PLAIN = [Channel("x"), Channel("unused"), Channel("y")]
RULED = [
    Channel("plain"),
    Channel("mean", combine="mean"),
    Channel("max", combine="max", hold_ticks=3),
    Channel("lasting", hold_ticks=UNTIL_CHANGE),
    Channel("median", median_ticks=5),
    Channel("line", interpolate_ticks=4),
    Channel("all", combine="mean", median_ticks=3, interpolate_ticks=2, hold_ticks=9),
]
EXACT = [kind for kind in STATISTICS if kind != "band"]


def statistics(channel, length, kinds=EXACT, **settings):
    percent = {"percentile": 37.5}
    return [
        Feature("f", channel, kind, length, percent=percent.get(kind), **settings) for kind in kinds
    ]


CASES = {
    "filters and holds": ({}, RULED, [Feature("f", it.name) for it in RULED]),
    "plain channels": ({}, PLAIN, [Feature("f", "x"), Feature("f", "y")]),
    "plain channels in another order": ({}, PLAIN, [Feature("f", "y"), Feature("f", "x")]),
    "lags of held floats": (
        {"step": "15625us"},
        [Channel("x", hold_ticks=2), Channel("y", hold_ticks=40, combine="max")],
        [Feature("f", "y", lag_ticks=3), Feature("f", "x"), Feature("f", "x", lag_ticks=11)],
    ),
    "sliding windows": (
        {},
        PLAIN,
        [
            *statistics("y", 13, min_count=4),
            Feature("f", "x", "diff", 2, lag_ticks=1, centre=0.3, spread=1.7),
            Feature("f", "x", "sample", 4, position=1),
        ],
    ),
    "hopping windows": (
        {"window": {"length": 30, "hop": 6, "offset": 2}, "step": "2s", "max_delay": "1min"},
        PLAIN,
        [
            *statistics("x", 30),
            *statistics("y", 9, ["mean", "std", "slope", "kurtosis"], lag_ticks=2),
            *statistics("y", 12, ["max", "rms", "sample", "median", "var"], per_window=True),
        ],
    ),
}


@cache
def case(name):
    """A bundle with a threshold on and just below every value that Python's features take."""
    keys, channels, features = CASES[name]
    devices = {"a": {"channels": ["*"]}}
    pipeline = load_pipeline({"name": "test", "step": "40ms", "devices": devices} | keys)
    part = Part(tuple(channels), tuple(replace(it, name=f"f{n}") for n, it in enumerate(features)))
    hop, random = pipeline.features.hop_ticks, np.random.default_rng(1)
    values = random.normal(size=(len(channels), 400 * min(hop, 3)))
    values[0] = values[0] * 1e-3 + 1013
    values[:, 20:60], values[:, 60:90] = 0.1, values[:, 60:90].round()
    values[:, -40], values[-1, -90] = np.inf, -np.inf
    readings = rough(part, values, pipeline.step_ns / 1e6)
    if "lasting" in readings.channels:
        gaps = np.minimum(np.diff(readings.times_ns, prepend=0), 3 * 10**9)
        readings = replace(readings, times_ns=readings.times_ns[0] + gaps.cumsum())

    offset = pipeline.features.offset_ticks
    extractor = Extractor(pipeline.step_ns, hop, channels, part.features, offset)
    rows = [*extractor.push(readings, 0), *extractor.flush()]
    seen = [it[np.isfinite(it)] for it in np.hstack([it.values for it in rows])]
    edges = tuple(np.union1d(it, np.nextafter(it, -np.inf)) for it in seen)
    encoder = IntervalEncoder(edges, tuple(np.arange(len(it) + 1) + 1 for it in edges))
    tables = learn_tables(np.zeros((len(edges), 2), int), encoder.alphabets, np.ones(2, bool))
    return Bundle(pipeline, {"a": replace(part, encoder=encoder, tables=tables)}, None), readings


@pytest.mark.parametrize(
    ("name", "target"),
    [(name, it) for name in CASES for it in (["host"] if "plain" in name else TARGETS)],
)
def test_features_gaps_and_lacking_channels_are_pythons(name, target, tmp_path):
    bundle, readings = case(name)
    made = c_frames(built(bundle, "a", tmp_path, target, tables=False), readings, tmp_path)
    expected = said(bundle, "a", python_frames(bundle, "a", readings))
    assert len(expected) > 150
    assert any(any(lacked) for _, _, lacked in expected.values())
    assert said(bundle, "a", made) == expected


@pytest.mark.parametrize("name", ["filters and holds", "hopping windows"])
def test_the_memory_that_export_prints_is_enough_and_not_far_off(name, tmp_path):
    bundle, readings = case(name)
    assert_footprint(bundle, "a", readings, tmp_path, tables=False)


def test_a_grid_loses_no_bit_of_features_that_are_not_float32(tmp_path):
    bundle, readings = case("filters and holds")
    pattern = np.arange(len(RULED))
    grids = np.full((3, len(RULED)), [[-300.0], [1.25], [100.0]])
    encoder = GridEncoder(*grids, 500 * (pattern % 3 > 0), pattern >= 0, pattern % 2 == 0)
    tables = learn_tables(np.zeros((encoder.width, 2), int), encoder.alphabets, np.ones(2, bool))
    assert_twins(
        with_part(bundle, "a", encoder=encoder, tables=tables), "a", readings, tmp_path, "host"
    )


def test_each_statistic_and_each_channel_rule_compiles_alone_with_no_warning(tmp_path):
    bundle, _ = case("lags of held floats")
    trials = [([Channel("x")], statistics("x", 4, [kind])) for kind in [*EXACT, "sample", "diff"]]
    trials += [([Channel("x")], statistics("x", 4, ["min"], per_window=True))]
    trials += [([it], [Feature("f", it.name)]) for it in RULED]
    for channels, features in trials:
        changed = with_part(bundle, "a", channels=tuple(channels), features=tuple(features * 3))
        export(changed, "a", tmp_path, tables=False)
        part = "statistics" if (tmp_path / "src/tw_statistics.c").exists() else "ticks"
        sources = [f"src/tw_{it}.c" for it in (part, "features")]
        boards.run(["gcc", "-std=c99", "-S", *boards.WARNINGS, *sources], tmp_path)
