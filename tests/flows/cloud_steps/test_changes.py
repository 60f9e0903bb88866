"""Bundles, clocks and sites that change under the cloud's steps, with Kafka and time in memory."""

import pickle
import threading
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import cache

import numpy as np
import polars as pl
import pytest

from tests import sensors
from tests.memory_kafka import MemoryLog
from thinwire.bundle.bundle import Bundle
from thinwire.bundle.pipeline import load_pipeline
from thinwire.factoring.split import split
from thinwire.factoring.train import train
from thinwire.flows.cloud_steps import waiting
from thinwire.flows.cloud_steps.bundle_log import BundleLog, LogEntry
from thinwire.flows.cloud_steps.check import FrameChecker
from thinwire.flows.cloud_steps.predict import predict, to_table
from thinwire.flows.cloud_steps.shard import Shard
from thinwire.flows.cloud_steps.source import Lane
from thinwire.flows.status import Fleet
from thinwire.operators.blocks import Evidence, Run
from thinwire.operators.errors import UserError
from thinwire.operators.frames.header import with_generation
from thinwire.operators.live.clocks import Now
from thinwire.runtime.counters import Counters
from thinwire.runtime.store import Store
from thinwire.transport.kafka.reader import Reader
from thinwire.transport.kafka.records import DeadLetter, pack_record, read_record

ROWS = sensors.rows()[:10]
HOUR_NS = 3600 * 10**9
START_NS = 1000 * HOUR_NS


@cache
def bundle(number=0):
    """The same model with other coding tables, and so with other frames."""
    pipeline = sensors.bundle(wait="500ms").pipeline if not number else bundle().pipeline
    return split(pipeline, sensors.model("trees"), sensors.rows()[50 * number :])


def altered(original, **keys):
    pipeline = load_pipeline({**original.pipeline.source, **keys})
    return Bundle(pipeline, original.parts, original.cloud)


class Cloud:
    """The deployed steps. Each round is an epoch, and its output counts once it is committed."""

    def __init__(self, folder):
        self.frames, self.bundles = MemoryLog("frames", 2), MemoryLog("bundles")
        self.wall_ns, self.monotonic_ns = START_NS, 0
        self.rows, self.dead, self.notes = [], [], []
        self._folder, self._committed, self._stack = folder, (None, None), ExitStack()

    def clocks(self):
        return Now(self.wall_ns, self.monotonic_ns)

    def bundle_log(self, base, store):
        topic, monotonic = self.bundles.connect(), lambda: self.monotonic_ns / 1e9
        return BundleLog(base, topic, store, Counters(), threading.Event(), monotonic)

    def start(self, base):
        self.close()
        self.counters = counters = Counters()
        store = self._stack.enter_context(closing(Store(self._folder / "process.db")))
        self.catalogue = self.bundle_log(base, store)
        self.catalogue.register()
        lane, shard = pickle.loads(pickle.dumps(self._committed))
        self._lane = Lane(0, 1)
        self._reader = Reader(self.frames.connect(), self._lane.resume(lane), counters)
        self._check = FrameChecker(self.catalogue, 1, counters, self.clocks)
        told = {"tell": self.notes.append, "clocks": self.clocks}
        self._shard = Shard(self.catalogue, 0.5, self._folder, shard, counters, **told)
        self._stack.callback(self._shard.close)
        return self

    def close(self):
        self._stack.close()

    def roll_out(self, new, generation):
        with closing(Store()) as store:
            self.bundle_log(new, store).record(LogEntry(generation, new.id, None), new)

    def send(self, made_by, devices="abc", *, site="s", at_ns=START_NS, generation=0, late_ns=0):
        start, frames = at_ns // sensors.STEP_NS - ROWS.height, []
        for node in map(made_by.node, devices):
            values = {name: ROWS[name].to_numpy() for name in sensors.channels(node.name)}
            run = Run(start, start + ROWS.height, node.partials(values), bytes([Evidence.PRESENT]))
            frames.append((node.name, with_generation(generation, node.frames.pack([run])[0])))
        self.frames.add(site.encode(), pack_record(frames), 1, (self.wall_ns - late_ns) // 10**6)

    def run(self, seconds=2, *, commit=True):
        for _ in range(round(seconds / 0.4)):
            self.wall_ns += 4 * 10**8
            self.monotonic_ns += 4 * 10**8
            self._reader.fetch()
            batches = self._check(self._lane.read(self._reader, self.monotonic_ns / 1e9))
            if not batches:
                continue
            ready, _ = self._shard.on_batch([batch for _, batch in batches])
            made = list(predict(self.catalogue, 99, list(ready)))
            saved = self._lane.snapshot(self._reader.positions), self._shard.snapshot()
            if commit:
                self._committed = saved
                self.dead += [it for it in made if isinstance(it, DeadLetter)]
                tables = [to_table(it) for it in made if not isinstance(it, DeadLetter)]
                self.rows += [row for table in tables for row in table.to_dicts()]

    def assert_complete(self, times=1):
        complete = [row["prediction"] for row in self.rows if not row["missing"]]
        assert np.array_equal(complete, np.tile(sensors.expected(ROWS), times))
        assert not self.dead
        assert not self.counters.levels["frames_waiting"]
        assert not self.counters.problems


@pytest.fixture
def cloud(tmp_path):
    with closing(Cloud(tmp_path)) as cloud:
        yield cloud.start(bundle())


@pytest.mark.parametrize("generation", [0, 1])
@pytest.mark.parametrize("comes_by", ["restart", "rollout"])
def test_frames_wait_visibly_and_through_crashes_for_their_bundle(
    cloud, comes_by, generation, caplog
):
    cloud.send(bundle(1), generation=generation)
    cloud.run(1, commit=False)
    cloud.start(bundle()).run(3)
    assert cloud.counters.levels["frames_waiting"] == cloud.notes[-1].frames_waiting == 3
    assert "wait for their bundle" in caplog.text
    cloud.start(bundle()).run()
    assert cloud.counters.problems
    assert not cloud.rows
    if comes_by == "restart":
        cloud.start(bundle(1)).run(1, commit=False)
        cloud.start(bundle(1))
    else:
        cloud.roll_out(bundle(1), 1)
    cloud.run(9)
    cloud.assert_complete()
    assert {row["bundle"] for row in cloud.rows} == {bundle(1).id}
    assert cloud.notes[-1].frames_waiting == 0


def test_junk_does_not_wait_and_what_waits_is_bounded_in_size_and_age(cloud, monkeypatch):
    monkeypatch.setattr(waiting, "MOST_BYTES", 1000)
    cloud.frames.add(b"s", pack_record([("a", b"junk, not a frame"), ("z", b"@")]))
    cloud.run()
    assert [it.node for it in cloud.dead] == ["a", "z"]
    for second in range(4):
        cloud.send(bundle(1), at_ns=START_NS - second * 10**9)
    cloud.run()
    assert 0 < cloud.counters.levels["frames_waiting"] == 14 - len(cloud.dead) < 12
    cloud.monotonic_ns += (waiting.KEEP_S + 1) * 10**9
    cloud.run()
    assert len(cloud.dead) == 14
    assert cloud.counters.levels["frames_waiting"] == 0


def test_open_ticks_and_backlogs_outlive_many_bundles_and_the_loss_of_their_topic(cloud):
    cloud.send(bundle(), "ab")
    cloud.run()
    for number in range(1, 6):
        cloud.start(bundle(number)).run(1)
    cloud.close()
    cloud.bundles.recreate()
    cloud.start(bundle(5)).send(bundle(), "c")
    cloud.run()
    cloud.assert_complete()
    cloud.bundles.recreate()
    cloud.run(6)
    with closing(Store()) as store:
        restored = cloud.bundle_log(bundle(5), store)
        assert [it.bundle_id for it in restored.entries] == [bundle(it).id for it in range(6)]
        assert restored.bundle(bundle(2).id).id == bundle(2).id


@pytest.mark.parametrize("changed", ["", "ab"])
@pytest.mark.parametrize("first", ["cloud", "devices"])
def test_a_node_that_a_new_bundle_leaves_unchanged_serves_both(cloud, first, changed):
    old = bundle()
    parts = {name: bundle(name in changed).parts[name] for name in "abc"}
    output = replace(old.cloud.output, boundary=1.0)
    new = Bundle(old.pipeline, parts, replace(old.cloud, output=output))
    assert new.id != old.id
    cloud.send(old, "ab") if first == "cloud" else cloud.send(new, "ac")
    cloud.run()
    cloud.start(new).send(new, "c" if first == "cloud" else "b")
    cloud.run(3)
    cloud.assert_complete()


@pytest.mark.parametrize("slow", ["bridge", "cloud"])
def test_one_slow_clock_delays_nothing(cloud, slow):
    cloud.wall_ns -= 5 * HOUR_NS * (slow == "cloud")
    cloud.send(bundle(), late_ns=5 * HOUR_NS * (1 if slow == "bridge" else -1))
    cloud.run(0.4)
    cloud.assert_complete()


def test_frames_from_the_future_wait_until_the_clock_is_put_right(cloud):
    cloud.wall_ns -= 5 * HOUR_NS
    cloud.send(bundle())
    cloud.run()
    assert cloud.counters.levels["frames_waiting"] == 3
    cloud.wall_ns += 5 * HOUR_NS
    cloud.run()
    cloud.assert_complete()


def test_a_frame_that_lacks_its_bundle_and_is_early_waits_for_both(cloud):
    cloud.send(bundle(1), at_ns=START_NS + 5 * HOUR_NS)
    cloud.run()
    cloud.start(bundle(1)).run()
    assert (cloud.counters.levels["frames_waiting"], cloud.rows) == (3, [])
    cloud.wall_ns += 5 * HOUR_NS
    cloud.run()
    cloud.assert_complete()


def test_another_target_under_the_same_name_is_refused(cloud):
    recording = bundle().pipeline.source["recording"] | {"target": "wear"}
    other = altered(bundle(1), recording=recording)
    for start in (cloud.start, lambda it: cloud.roll_out(it, 1)):
        with pytest.raises(UserError, match=r'already predicts "load", and .* predicts "wear"'):
            start(other)
    assert len(cloud.start(bundle(1)).catalogue.entries) == 2


def test_a_rollout_may_add_a_target_but_not_swap_one(cloud):
    def predicting(targets):
        rows = sensors.rows().with_columns(wear=pl.col("load") * 2, heat=pl.col("load") + 1)
        source = bundle().pipeline.source
        keys = source | {"recording": source["recording"] | {"target": targets}}
        return train(keys, rows, model="linear")

    cloud.roll_out(predicting(["load", "wear"]), 1)
    with pytest.raises(UserError, match='already predicts "load", "wear", and'):
        cloud.roll_out(predicting(["load", "heat"]), 2)
    cloud.roll_out(bundle(), 2)


def test_a_site_that_goes_quiet_is_shown_also_after_a_restart_until_it_is_back(cloud, caplog):
    def run(seconds):
        for _ in range(seconds // 2):
            cloud.send(bundle(), site="busy", at_ns=cloud.wall_ns)
            cloud.run(2)
        return cloud.counters.levels["sites"], cloud.counters.levels["sites_quiet"]

    cloud.send(bundle(), site="dying")
    assert run(4) == (2, 0)
    cloud.frames.is_reachable = False
    cloud.run(60)
    cloud.frames.is_reachable = True
    assert run(2) == (2, 0)
    cloud.start(bundle())
    assert run(18) == (2, 1)
    assert "dying: gone quiet" in caplog.text
    cloud.start(bundle())
    assert run(4) == (2, 1)

    fleet = Fleet(cloud.catalogue)
    for note in cloud.notes:
        fleet.add_note(note)
    assert {row["site"] for row in fleet.rows(cloud.wall_ns) if row["site_quiet_s"]} == {"dying"}
    cloud.send(bundle(), site="dying", at_ns=cloud.wall_ns)
    assert run(4) == (2, 0)


def test_a_site_is_quiet_by_the_pace_of_its_own_bundle(cloud):
    slow = altered(bundle(1), max_delay="10s")
    cloud.roll_out(slow, 1)
    cloud.run(2)
    cloud.send(slow, site="slow", generation=1)
    cloud.send(bundle(), site="fast")
    cloud.run(4)
    cloud.start(bundle()).run(24)
    assert {note.site for note in cloud.notes if note.quiet_since_ns} == {"fast"}
    fleet = Fleet(cloud.catalogue)
    fleet.add([read_record(it) for it in cloud.frames.partitions[1]], cloud.wall_ns)
    assert {row["site"] for row in fleet.rows(cloud.wall_ns) if row["site_quiet_s"]} == {"fast"}
    cloud.run(24)
    assert cloud.counters.levels["sites_quiet"] == 2


def test_the_metrics_to_alert_on_are_there_before_anything_goes_wrong(cloud):
    cloud.run(1)
    summary = cloud.counters.summary()
    assert [summary[it] for it in ("kafka_resets", "frames_waiting", "sites_quiet")] == [0, 0, 0]


def test_a_released_partition_s_offset_carries_on_in_its_lane():
    log = MemoryLog(partitions=4)
    for partition in (1, 1, 3):
        log.add(b"s", pack_record([("a", b"%d" % len(log.partitions[partition]))]), partition)
    lane = Lane(1, 2)
    positions = lane.resume({"version": 1, "topic_id": str(log.topic_id), "offset": 1})
    (reader := Reader(log.connect(), positions, Counters())).fetch()
    assert [it.frames for it in lane.read(reader, 0)] == [[("a", b"1")], [("a", b"0")]]
