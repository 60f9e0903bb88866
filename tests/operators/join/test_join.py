from contextlib import closing

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from thinwire.operators.blocks import Evidence, Run
from thinwire.operators.join.history import History, lagged
from thinwire.operators.join.join import Join, silent_run, stack
from thinwire.operators.join.leases import Timing
from thinwire.runtime.join_store import DiskJoinStore
from thinwire.runtime.store import Store

ASSUMED, SILENT, ABSENT, PRESENT = Evidence
SILENCE = np.zeros((1, 1), np.uint8)


class VersionJoin:
    """A join of one-column inputs, and the best that it has emitted for each tick."""

    def __init__(self, inputs=2, devices=1, **timing):
        self.store = Store()
        self.join_store = DiskJoinStore(self.store, "test")
        self._settings = (
            [silent_run(SILENCE, devices)] * inputs,
            Timing(5, **timing),
            self.join_store,
        )
        self.join = Join(*self._settings)
        self.emitted, self.final, self.now = [], {}, 0

    def close(self):
        self.store.close()

    def add(self, slot, start, stop, value=None, *, holds=False, evidence=(PRESENT,), site="s"):
        codes = (np.arange(start, stop) % 200 + 1) if value is None else [value] * (stop - start)
        run = Run(start, stop, np.array([codes], np.uint8), bytes(evidence), holds)
        self.join.add(site, slot, run, self.now)
        return self._collect()

    def wait(self, seconds):
        emitted = []
        for _ in range(seconds):
            self.now += 1
            self.join.advance(self.now)
            emitted += self._collect()
        return emitted

    def restart(self):
        with self.store.transaction():
            self.join_store.apply(self.join.changes())
        self.join = Join(*self._settings)

    def storage(self):
        return self.store.db.execute("SELECT count(*) FROM shelf").fetchone()[0]

    def _collect(self):
        rows = []
        for joined in self.join.take():
            for tick, codes in zip(*[it.T.tolist() for it in stack([joined])], strict=True):
                rows.append((tick, codes, list(joined.evidence)))
                if sum(joined.evidence) >= sum(self.final.get(tick, ([], []))[1]):
                    self.final[tick] = (codes, list(joined.evidence))
        self.emitted += rows
        return rows


@pytest.fixture
def joining():
    made = []
    yield lambda **settings: made.append(VersionJoin(**settings)) or made[-1]
    for it in made:
        it.close()


FRAMES = st.tuples(st.integers(0, 2), st.integers(-10, 30), st.integers(1, 12))


@given(st.lists(FRAMES | st.sampled_from(["restart", "wait"]), max_size=40))
def test_order_duplicates_and_restarts_do_not_change_where_a_tick_ends_up(steps):
    with closing(VersionJoin(inputs=3)) as it:
        heard = {}
        for step in steps:
            if step == "restart":
                it.restart()
            elif step == "wait":
                it.wait(3)
            else:
                slot, start, length = step
                it.add(slot, start, start + length)
                for tick in range(start, start + length):
                    heard.setdefault(tick, set()).add(slot)
        it.wait(5)
        assert it.final == {
            tick: (
                [tick % 200 + 1 if slot in slots else 0 for slot in range(3)],
                [PRESENT if slot in slots else SILENT for slot in range(3)],
            )
            for tick, slots in heard.items()
        }
        assert len({(tick, *evidence) for tick, _, evidence in it.emitted}) == len(it.emitted)


def test_a_complete_tick_is_emitted_at_once_and_an_incomplete_one_after_the_wait(joining):
    it = joining()
    assert it.add(0, 0, 2) == []
    assert it.add(1, 0, 1) == [(0, [1, 1], [PRESENT, PRESENT])]
    assert it.wait(4) == []
    assert it.wait(1) == [(1, [2, 0], [PRESENT, SILENT])]


def test_a_device_that_says_it_has_nothing_is_not_waited_for(joining):
    it = joining()
    it.add(0, 0, 1)
    assert it.add(1, 0, 1, 0, evidence=[ABSENT]) == [(0, [1, 0], [PRESENT, ABSENT])]


def test_a_partial_that_covers_more_replaces_one_that_covers_less_in_either_order(joining):
    frames = [(7, [PRESENT, SILENT]), (9, [PRESENT, PRESENT])]
    for order in (frames, frames[::-1]):
        it = joining(inputs=1, devices=2)
        for value, evidence in order:
            it.add(0, 0, 1, value, evidence=evidence)
            it.wait(9)
        assert it.emitted[-1] == (0, [9], [PRESENT, PRESENT])


def test_ticks_a_day_ahead_change_no_others_and_are_not_walked_to(joining):
    it = joining()
    it.add(0, 10**12, 10**12 + 1)
    it.add(0, 0, 1)
    it.wait(9)
    it.add(1, 0, 1)
    assert it.final[0] == ([1, 1], [PRESENT, PRESENT])
    assert len(it.final) == 2


def test_a_day_of_incomplete_ticks_waits_in_the_store_and_leaves_one_entry(joining):
    it = joining()
    for slot in (0, 1):
        for start in range(0, 2000, 10):
            it.add(slot, start, start + 10)
            it.wait(1)
            it.restart()
        assert it.storage() == (200, 1)[slot]
    assert all(evidence == [PRESENT] * 2 for _, evidence in it.final.values())
    assert it.add(0, 0, 2000) + it.wait(9) == []


class TestSendOnChange:
    @pytest.fixture
    def it(self, joining):
        it = joining(hop_s=10, lease_ticks=6)
        for slot in (0, 1):
            it.add(slot, 0, 1, 7 + slot, holds=True)
        return it

    def test_held_codes_are_assumed_on_time(self, it):
        assert it.wait(14) == []
        it.restart()
        assert it.wait(1) == [(1, [7, 8], [ASSUMED, ASSUMED])]

    def test_a_change_is_joined_with_what_the_others_hold(self, it):
        it.wait(10)
        it.add(0, 1, 2, 9, holds=True)
        assert it.wait(15) == [(1, [9, 8], [PRESENT, ASSUMED]), (2, [9, 8], [ASSUMED, ASSUMED])]

    def test_a_heartbeat_confirms_and_a_missed_one_withdraws(self, it):
        it.wait(60)
        it.add(0, 1, 7, 7)
        it.restart()
        it.wait(600)
        assert [it.final[tick] for tick in range(1, 7)] == [([7, 0], [PRESENT, SILENT])] * 6
        assert max(it.final) == 6

    def test_nothing_is_taken_as_unchanged_across_a_lost_frame(self, it):
        it.wait(40)
        it.add(0, 3, 5, 9, holds=True)
        it.wait(5)
        assert [it.final[tick][1][0] for tick in range(1, 5)] == [SILENT, SILENT, PRESENT, PRESENT]

    def test_nothing_is_assumed_of_devices_that_said_they_had_ended(self, it):
        for slot in (0, 1):
            it.add(slot, 0, 1, 7 + slot)
        assert it.wait(600) == []


@given(
    st.lists(FRAMES | st.just("restart"), max_size=30), st.sampled_from([2, 5, 70]), st.booleans()
)
def test_a_head_that_looks_back_ends_with_the_windows_computed_offline(steps, look_back, far):
    with closing(VersionJoin(inputs=3)) as it:
        join_store, final = DiskJoinStore(it.store, "history"), {}
        history = History(SILENCE.repeat(3, axis=0), 3, look_back, join_store)
        take = it.join.take

        def follow():
            joined = take()
            for window in history.windows(joined):
                for tick, codes in zip(*[part.T.tolist() for part in stack([window])], strict=True):
                    weight = sum(window.evidence) - window.shortfall
                    assert tick not in final or weight > final[tick][0]
                    final[tick] = (weight, codes)
            return joined

        it.join.take = follow
        for step in steps:
            if step == "restart":
                with it.store.transaction():
                    join_store.apply(history.changes())
                history.forget()
            else:
                slot, start, length = step
                for slot in range(3) if far and slot else [slot]:  # noqa: B020
                    it.add(slot, start * (1 + 9 * far), (start + length) * (1 + 9 * far))
                it.wait(5)
        ticks = np.array(sorted(it.final), np.int64)
        codes = np.array([it.final[tick][0] for tick in ticks], np.uint8).reshape(-1, 3).T
        offline = lagged(codes, SILENCE.repeat(3, axis=0), ticks * 0, ticks, look_back)
        assert [final[tick][1] for tick in ticks] == offline.T.tolist()


def test_history_keeps_only_the_ends_of_an_unbroken_stretch(joining):
    it = joining(inputs=1)
    history = History(SILENCE, 1, 4, it.join_store)
    for start in range(0, 6400, 25):
        run = Run(start, start + 25, np.ones((1, 25), np.uint8), bytes([PRESENT]))
        history.windows([it.join.alone("s", 0, run)])
        with it.store.transaction():
            it.join_store.apply(history.changes())
        history.forget()
    assert it.storage() == 2
