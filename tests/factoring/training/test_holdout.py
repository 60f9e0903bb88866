import numpy as np
import polars as pl
import pytest

from thinwire.factoring.table import feature_table
from thinwire.factoring.training.holdout import hold_out
from thinwire.operators.errors import UserError


def table_of(rows, sites=1, in_turn=False, **keys):
    index = np.arange(rows)
    times = pl.Series(index % (rows if in_turn else rows // sites) * 1000).cast(pl.Datetime("ms"))
    frame = pl.DataFrame({"time": times, "site": index * sites // rows, "x": index * 1.0})
    pipeline = {"name": "p", "step": "1s", "recording": {"time": "time", "site": "site"}}
    return feature_table(pipeline | {"devices": {"a": {"channels": ["x"]}}} | keys, frame)


def parts_of(table, classes=None, **options):
    held = hold_out(table, np.arange(len(table)), classes, **options)
    return held.training, held.validation, held.test


def test_by_default_the_last_rows_of_each_site_are_held_out():
    table = table_of(2000, sites=20)
    ticks = [set(table.ticks[part]) for part in parts_of(table)]
    assert ticks == [set(range(70)), set(range(70, 85)), set(range(85, 100))]


def test_many_runs_one_after_another_are_held_out_whole_and_the_latest_are_tested():
    table = table_of(2000, sites=20, in_turn=True)
    assert [(part.min(), len(part)) for part in parts_of(table)][1:] == [(1400, 300), (1700, 300)]
    few = table_of(2000, sites=5, in_turn=True)
    assert all(len(set(few.site_index[part])) == 5 for part in parts_of(few))


def test_sites_that_each_have_one_label_are_held_out_whole():
    table = table_of(2000, sites=20)
    parts = parts_of(table, table.site_index % 2)
    assert sum(len(set(table.site_index[part])) for part in parts) == 20


@pytest.mark.parametrize("by", ["auto", "stretch"])
@pytest.mark.parametrize("seed", range(5))
def test_no_stretch_of_one_label_is_cut_if_each_class_has_a_few(by, seed):
    stretches = np.arange(20).repeat(np.random.default_rng(seed).integers(60, 200, 20))
    parts = parts_of(table_of(len(stretches)), stretches % 4, by=by, seed=seed)
    assert sum(len(set(stretches[part])) for part in parts) == 20
    assert set(stretches[parts[0]] % 4) == {0, 1, 2, 3}


def test_a_class_with_one_stretch_at_each_site_gives_its_last_rows():
    table = table_of(1200, sites=2)
    parts = parts_of(table, table.ticks // 100)
    assert [set(table.ticks[part] % 100) for part in parts[1:]] == [
        set(range(70, 85)),
        set(range(85, 100)),
    ]


def test_blocks_are_interleaved_and_take_70_15_and_15_percent():
    parts = parts_of(table_of(12_000), by="blocks")
    assert [len(part) for part in parts] == [8400, 1800, 1800]
    assert len(np.unique(np.concatenate(parts))) == 12_000
    for part in parts:
        assert 10 < np.count_nonzero(np.diff(part) > 1) <= len(part) / 25
        assert part.min() < 1000
        assert part.max() > 11_000


@pytest.mark.parametrize(("by", "seed"), [("auto", 0), *(("blocks", seed) for seed in range(10))])
def test_no_reading_serves_two_parts_and_every_class_reaches_each(by, seed):
    table = table_of(6000, sites=2, window={"length": 10, "hop": 2}, horizon="4s")
    classes = np.zeros(len(table), np.int64)
    classes[100:400], classes[1490:1580] = 1, 2
    parts = parts_of(table, classes, by=by, seed=seed)

    def touched(part):
        ends = zip(table.site_index[part], table.ticks[part] * 2, strict=True)
        return {(site, tick) for site, end in ends for tick in range(end - 9, end + 5)}

    used = [touched(part) for part in parts]
    assert len(set().union(*used)) == sum(map(len, used))
    assert all(set(classes[part]) == {0, 1, 2} for part in parts)
    assert sum(map(len, parts)) > 0.85 * len(table)


def test_a_class_seen_once_is_trained_on():
    for row in range(0, 200, 7):
        classes = (np.arange(200) == row).astype(np.int64)
        assert row in parts_of(table_of(200), classes)[0]


def test_whole_sites_are_held_out_and_training_keeps_every_class():
    table = table_of(2000, sites=20)
    classes = np.where(table.site_index < 3, table.site_index + 1, 0)
    sites = [set(table.site_index[part]) for part in parts_of(table, classes, by="site")]
    assert [len(own) for own in sites] == [14, 3, 3]
    assert len(set().union(*sites)) == 20
    assert {0, 1, 2} <= sites[0]


def test_too_few_sites_or_rows_are_refused():
    with pytest.raises(UserError, match="at least 3, and the recording has 2"):
        parts_of(table_of(100, sites=2), by="site")
    with pytest.raises(UserError, match="too few"):
        parts_of(table_of(100, window={"length": 60}))
