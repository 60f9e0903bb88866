"""The cloud's join through crashes, with Bytewax's part played by the test."""

import pickle
import tempfile
from contextlib import closing
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests import sensors
from thinwire.flows.cloud_steps import join
from thinwire.flows.cloud_steps.catalogue import Catalogue
from thinwire.flows.cloud_steps.check import FrameChecker
from thinwire.flows.cloud_steps.predict import predict, to_table
from thinwire.flows.cloud_steps.shard import Shard
from thinwire.operators.blocks import Evidence, Run
from thinwire.operators.frames.header import peek, seal
from thinwire.runtime.counters import Counters
from thinwire.transport.kafka.records import CaughtUp, DeadLetter, Delivery

ROWS = sensors.rows()[:60]
BUNDLE = cache(sensors.bundle)
CAUGHT_UP = CaughtUp(0, 1, 1.0)


@cache
def frame(device, start, stop):
    node = BUNDLE().node(device)
    values = {name: ROWS[name].to_numpy()[start:stop] for name in sensors.channels(device)}
    (payload,) = node.frames.pack(
        [Run(start, stop, node.partials(values), bytes([Evidence.PRESENT]))]
    )
    return Delivery("s", [(device, payload)])


class Cloud:
    """Output counts only once its epoch is committed, and a crash goes back to that."""

    def __init__(self, folder):
        self._catalogue, self._folder = Catalogue(BUNDLE()), folder
        self._sort = FrameChecker(self._catalogue, 1, Counters())
        self._committed = self.shard = None
        self._again, self._unflushed, self.written = [], [], []
        self.crash()

    def close(self):
        self.shard.close()

    def take(self, item):
        self._again.append(item)
        ready, _ = self.shard.on_batch([batch for _, batch in self._sort([item])])
        for it in predict(self._catalogue, 99, list(ready)):
            self._unflushed += [it] if isinstance(it, DeadLetter) else to_table(it).to_dicts()

    def commit(self):
        if self._again:
            self._committed = pickle.dumps(self.shard.snapshot())
            self.written += self._unflushed
            self._again, self._unflushed = [], []

    def crash(self, *, after_snapshot=False):
        if after_snapshot and self._again:
            self.shard.snapshot()
        if self.shard:
            self.close()
        resumed = self._committed and pickle.loads(self._committed)
        self.shard = Shard(self._catalogue, 0.5, self._folder, resumed, Counters())
        again, self._again, self._unflushed = self._again, [], []
        for item in again:
            self.take(item)

    def finals(self):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(join, "GATHER_S", 0)
            for _ in range(3):
                self.take(CAUGHT_UP)
        self.commit()
        rows = sorted(
            (it for it in self.written if isinstance(it, dict)), key=lambda it: it["revision"]
        )
        return {row["time"] // sensors.STEP_NS: row for row in rows}


DEVICE = st.sampled_from(sensors.DEVICES)
ALIGNED = st.tuples(st.permutations(sensors.DEVICES), st.integers(0, 5), st.integers(1, 3)).map(
    lambda it: [(device, 10 * it[1], 10 * it[1] + 10) for device in it[0][: it[2]]]
)
ODD = st.tuples(DEVICE, st.integers(0, 45), st.integers(1, 15)).map(
    lambda it: [(it[0], it[1], it[1] + it[2])]
)
EVENTS = st.sampled_from(["commit", "crash", "crash after snapshot", "pulse"])


@settings(max_examples=40)
@given(st.lists(ALIGNED | ALIGNED | ODD | EVENTS, max_size=25))
def test_every_tick_ends_with_all_that_was_heard_and_is_completed_once(steps):
    heard = {}
    with tempfile.TemporaryDirectory() as folder, closing(Cloud(Path(folder))) as cloud:
        for step in steps:
            if step == "commit":
                cloud.commit()
            elif step == "pulse":
                cloud.take(CAUGHT_UP)
            elif isinstance(step, str):
                cloud.crash(after_snapshot="snapshot" in step)
            for device, start, stop in () if isinstance(step, str) else step:
                cloud.take(frame(device, start, stop))
                for tick in range(start, stop):
                    heard.setdefault(tick, set()).add(device)
        finals = cloud.finals()
    lacking = {tick: sorted(set(sensors.DEVICES) - devices) for tick, devices in heard.items()}
    assert {tick: row["missing"] for tick, row in finals.items()} == lacking
    complete = [row["time"] // sensors.STEP_NS for row in cloud.written if not row["missing"]]
    assert sorted(complete) == sorted(tick for tick in lacking if not lacking[tick])
    expected = sensors.expected(ROWS)[complete]
    assert np.array_equal([finals[tick]["prediction"] for tick in complete], expected)


def test_an_idle_site_leaves_memory_and_a_duplicate_still_reopens_nothing(tmp_path):
    with closing(Cloud(tmp_path)) as cloud:
        for device in sensors.DEVICES:
            cloud.take(frame(device, 0, 10))
        for _ in range(250):
            state = cloud.shard.snapshot()
        assert list(state["editions"].values()) == [{"fronts": {}, "frames": []}]
        cloud.take(frame("a", 0, 10))
        cloud.finals()
        assert len(cloud.written) == 10


def test_a_sealed_frame_with_a_senseless_body_is_a_dead_letter_and_its_device_is_missing(tmp_path):
    seed, sound = BUNDLE().node("c").frames.seed, frame("c", 0, 10).frames[0][1]
    senseless = seal(seed, *peek(sound)[:2], 0, 0, b"", b"\xff" * 500)
    with closing(Cloud(tmp_path)) as cloud:
        for item in (frame("a", 0, 10), frame("b", 0, 10), Delivery("s", [("c", senseless)])):
            cloud.take(item)
        assert [row["missing"] for row in cloud.finals().values()] == [["c"]] * 10
        assert cloud.written[0][:3] == ("s", "c", "malformed")
