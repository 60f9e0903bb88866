"""A prediction names the channels that it lacked, and a skipped tick ends no frame."""

import numpy as np
import polars as pl
import pytest
import xgboost

from tests import sensors
from tests.answering import never
from tests.fleet import Feed
from tests.flows.test_answers import in_cloud
from tests.flows.test_jobs import site  # noqa: F401
from tests.waiting import wait_until
from thinwire.factoring.split import split
from thinwire.flows.replay import replay
from thinwire.flows.status import status
from thinwire.recordings.simulator import simulated_pipeline

WHOLE = sensors.rows(sites=2, ticks=150, seed=1)
TICK = pl.int_range(pl.len()).over("site")
DYING, FLICKERING, LATE = sensors.channels("a")[1], sensors.channels("b")[0], sensors.channels()[-1]
EMPTY = {DYING: TICK >= 60, FLICKERING: TICK % 7 < 2, LATE: TICK < 33}


def emptied(rows, empty=EMPTY):
    return rows.with_columns(pl.when(~when).then(name) for name, when in empty.items())


def empty_cells(rows, look_back=1):
    """For each row, the channels that are empty in it or in those that a network looks back on."""
    empty = pl.col(sensors.channels()).is_null().cast(pl.Int8)
    marks = rows.select(empty.rolling_max(look_back, min_samples=1).over("site"))
    return [{name for name, mark in row.items() if mark} for row in marks.to_dicts()]


def named(predictions):
    return list(map(set, predictions["missing_channels"].to_list()))


ROWS = emptied(WHOLE)


@pytest.mark.parametrize("kind", ["trees", "linear"])
@pytest.mark.parametrize("parents", [None, sensors.CHAIN])
@pytest.mark.parametrize("keys", [{}, {"send": "on_change", "max_delay": "40ms"}])
def test_empty_cells_are_named_and_counted_through_any_hierarchy(kind, parents, keys):
    done = replay(sensors.bundle(kind=kind, parents=parents, **keys), ROWS)
    assert named(done.predictions) == empty_cells(ROWS)
    assert done.summary["missing_share"] == 0
    shares = {name: ROWS[name].null_count() / ROWS.height for name in EMPTY}
    assert done.summary["missing_share_by_channel"] == shares
    assert done.summary["missing_channels_share"] == np.mean(list(map(bool, empty_cells(ROWS))))


@pytest.mark.parametrize("answers", [False, True])
@pytest.mark.parametrize("lone", [False, True])
@pytest.mark.parametrize(("model", "look_back"), [("trees", 1), ("looking back", 4)])
def test_they_are_named_whoever_answers_and_however_far_it_looks_back(
    model, look_back, lone, answers
):
    bundle = in_cloud(model, lone)
    predictions = replay(never(bundle) if answers else bundle, ROWS).predictions
    assert named(predictions) == [it & {*bundle.channels} for it in empty_cells(ROWS, look_back)]
    assert any(named(predictions))


def test_neither_an_unused_channel_nor_one_of_an_absent_device_is_named():
    used = [DYING, *sensors.channels("b")]
    model = xgboost.XGBRegressor(n_estimators=8, n_jobs=1).fit(
        WHOLE.select(used).to_pandas(), WHOLE["load"].to_numpy()
    )
    bundle = split(simulated_pipeline(target="load"), model, WHOLE)
    unused = [name for name in sensors.channels() if name not in used]
    rows = emptied(WHOLE, dict.fromkeys([*unused, *sensors.channels("b")], TICK > 40))
    done = replay(bundle, rows)
    assert not any(named(done.predictions))
    assert done.predictions["missing"][-1].to_list() == ["b"]
    assert done.summary["missing_share_by_channel"] == {}


def test_a_held_channel_is_named_once_its_hold_lapses():
    bundle = sensors.bundle(channels={DYING: {"hold": "200ms"}})
    predictions = replay(bundle, emptied(WHOLE, {DYING: TICK >= 60})).predictions
    assert named(predictions)[:150] == [set()] * 65 + [{DYING}] * 85


def test_a_dead_channel_costs_a_byte_a_frame():
    bundle = sensors.bundle(kind="linear")
    whole, dead = (replay(bundle, it).summary for it in (WHOLE, emptied(WHOLE, {LATE: TICK > 0})))
    assert dead["frames"] == whole["frames"]
    frames_of_its_device, first_frames = whole["frames"] // 3, 2
    assert dead["payload_bytes"] - whole["payload_bytes"] == frames_of_its_device + first_frames


@pytest.mark.parametrize(
    ("suffix", "read"),
    [("csv", pl.read_csv), ("jsonl", pl.read_ndjson), ("parquet", pl.read_parquet)],
)
def test_written_files_name_them(tmp_path, suffix, read):
    replay(sensors.bundle(), ROWS, output=(path := tmp_path / f"out.{suffix}"))
    found = read(path)["missing_channels"]
    lists = found.str.split(" ").fill_null([]) if suffix == "csv" else found
    assert list(map(set, lists.to_list())) == empty_cells(ROWS)


@pytest.mark.parametrize("parents", [None, sensors.CHAIN])
@pytest.mark.parametrize("send", ["always", "on_change"])
def test_skipped_ticks_end_no_frame_and_get_no_prediction(parents, send):
    rows = ROWS.filter((TICK % 25).is_in([3, 4, 11, 20]).not_())
    bundle = sensors.bundle(parents=parents, send=send)
    done = replay(bundle, rows)
    assert done.predictions["time"].equals(rows["time"])
    assert (done.predictions["prediction"].to_numpy() == sensors.expected(rows)).all()
    assert named(done.predictions) == empty_cells(rows)
    assert done.summary["frames"] == replay(bundle, ROWS).summary["frames"]


@pytest.mark.parametrize("send", ["always", "on_change"])
def test_live_jobs_name_what_a_replay_does(site, send):  # noqa: F811
    rows = ROWS.filter(TICK % 25 != 9)
    site.use(parents={"b": "a"}, send=send).bridge()
    cloud = site.cloud()
    for node in "abc":
        site.edge(node, rows=rows)
    site.assert_ends_as_replay(rows)
    assert named(site.predictions.table()) == empty_cells(rows)

    found = {(it["site"], it["device"]): it for it in status(site.bundle, kafka=site.kafka.address)}
    first = rows.filter(site="site1")
    for device, name in zip("abc", EMPTY, strict=True):
        share = first[name].null_count() / first.height
        assert found["site1", device]["missing_channels"] == {name: pytest.approx(share, abs=0.1)}
        assert found["site1", device]["missing_share"] == 0
    assert cloud.stop()["predictions_with_missing_channels"] >= sum(map(bool, empty_cells(rows)))


def test_a_nodes_own_answers_name_them(site):  # noqa: F811
    site.bundle, lines = never(in_cloud("trees", True), name=site.name), []
    site.edge("a", Feed(*sensors.messages(ROWS, ""), None), answers=lines.append)
    wait_until(lambda: len(lines) == ROWS.height)
    lines.sort(key=lambda line: (line["site"], line["time"]))
    expected = replay(site.bundle, ROWS).predictions["missing_channels"].to_list()
    assert [line["missing_channels"] for line in lines] == expected
