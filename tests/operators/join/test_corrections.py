"""Runs that supersede others, and runs that contradict them."""

import random
from contextlib import closing

import numpy as np
import pytest

from thinwire.operators.blocks import IN_DOUBT, Evidence, Run
from thinwire.operators.join.history import History, lagged
from thinwire.operators.join.join import Join, silent_run, stack
from thinwire.operators.join.leases import Timing
from thinwire.operators.join.revisions import revision
from thinwire.runtime.join_store import DiskJoinStore
from thinwire.runtime.store import Store

_, SILENT, ABSENT, PRESENT = Evidence
SILENCE = np.zeros((1, 1), np.uint8)


def run(start, stop, value, era=0, evidence=PRESENT, dtype=np.uint8):
    return Run(start, stop, np.full((1, stop - start), value, dtype), bytes([evidence]), era=era)


def withdrawal(start, stop, era=2):
    return run(start, stop, 0, era, SILENT)


class Node:
    """A join that can be restarted, and the highest revision that it has emitted of each tick."""

    def __init__(self, devices=(1, 1), look_back=1, **timing):
        self.store, self.now, self.final, self.sent = Store(), 0, {}, []
        self._stores = [DiskJoinStore(self.store, scope) for scope in ("join", "history")]
        self._silences = [silent_run(SILENCE.repeat(count, 0), count) for count in devices]
        self._timing, width = Timing(5, **timing), sum(devices)
        self.join = Join(self._silences, self._timing, self._stores[0])
        self._history = History(SILENCE.repeat(width, 0), width, look_back, self._stores[1])
        self._looks_back = look_back > 1

    def close(self):
        self.store.close()

    def add(self, slot, *runs):
        for it in runs:
            self.join.add("s", slot, it, self.now)
            self._collect()

    def wait(self, seconds=9):
        for _ in range(seconds):
            self.now += 1
            self.join.advance(self.now)
            self._collect()

    def save(self):
        with self.store.transaction():
            for store, part in zip(self._stores, (self.join, self._history), strict=True):
                store.apply(part.changes())
                part.forget()

    def restart(self):
        self.save()
        self.join = Join(self._silences, self._timing, self._stores[0])

    def codes(self):
        return {tick: codes for tick, (_, codes, _) in sorted(self.final.items())}

    def _collect(self):
        joined = self.join.take()
        for it in self._history.windows(joined, self.join.closed) if self._looks_back else joined:
            ticks, stacked = stack([it])
            self.sent.append(Run(it.start, it.stop, stacked, it.evidence, era=it.era))
            rank = revision(0, it.evidence, it.shortfall, it.era)
            for tick, codes in zip(ticks.tolist(), stacked.T.tolist(), strict=True):
                if rank > self.final.get(tick, (-1,))[0]:
                    self.final[tick] = (rank, codes, list(it.evidence))


@pytest.fixture
def node():
    made = []
    yield lambda **settings: made.append(Node(**settings)) or made[-1]
    for it in made:
        it.close()


def story(rng, ticks, doubt):
    """Return a device's frames, and the code that should count at each tick that has one."""
    frames, truth = [], {}

    def send(start, stop, era, evidence=PRESENT):
        while start < stop:
            end, value = min(start + rng.randint(1, 40), stop), rng.randint(1, 255)
            value *= evidence == PRESENT
            frames.append(run(start, end, value, era, evidence))
            if rng.random() < 0.3:
                frames.append(run(rng.randrange(start, end), end, value, era, evidence))
            truth.update(dict.fromkeys(range(start, end), value))
            start = end

    start, stop = sorted(rng.sample(range(ticks), 2))
    send(0, start, 0)
    send(start, stop, doubt)
    send(stop, ticks, 0)
    for era in range(2, rng.randint(2, 4)):
        send(start, stop, era, SILENT)
        send(*sorted(rng.randint(start, stop) for _ in range(2)), era)
    return frames, truth


@pytest.mark.parametrize("look_back", [1, 3, 70])
@pytest.mark.parametrize("doubt", [IN_DOUBT, 0])
def test_any_order_of_eras_duplicates_and_restarts_gives_the_same_finals(look_back, doubt):
    """Devices 0 and 1 are behind a gateway. Ticks that were never in doubt need its memory."""
    for seed in range(3 if look_back > 9 else 8):
        rng, ticks, outcomes = random.Random(seed), 260, []
        stories = [story(rng, ticks, doubt) for _ in range(3)]
        for _ in range(2):
            with closing(Node()) as gateway, closing(Node((2, 1), look_back)) as cloud:
                links = [(gateway, 0), (gateway, 1), (cloud, 1)]
                flying = [
                    (*link, frame)
                    for link, (frames, _) in zip(links, stories, strict=True)
                    for frame in frames
                ]
                while flying:
                    to, slot, frame = flying[place := rng.randrange(len(flying))]
                    to.add(slot, frame)
                    if rng.random() < 0.8:
                        del flying[place]
                    if rng.random() < 0.3:
                        to.restart() if doubt else to.save()
                    if rng.random() < 0.2:
                        to.wait(3)
                    if not flying:
                        gateway.wait()
                    flying += [(cloud, 0, it) for it in gateway.sent]
                    gateway.sent.clear()
                    assert not to.join.faults
                cloud.wait()
                outcomes.append(cloud.final)
        truth = np.array([[it[tick] for tick in range(ticks)] for _, it in stories], np.uint8)
        every = np.arange(ticks)
        windows = lagged(truth, SILENCE.repeat(3, 0), every * 0, every, look_back)
        assert list(cloud.codes().values()) == windows.T.tolist(), seed
        assert outcomes[0] == outcomes[1], seed


def test_a_correction_outranks_any_ordinary_revision_and_doubt_changes_none():
    whole, none = bytes([PRESENT] * 2), bytes([SILENT] * 2)
    assert revision(3, whole) == revision(3, whole, era=IN_DOUBT) == 1_000_000_003
    assert revision(9999, whole) < revision(0, none, era=2) < revision(0, whole, era=2)


def test_a_withdrawn_tick_names_its_device_as_missing(node):
    it = node()
    it.add(0, run(0, 2, 7, IN_DOUBT))
    it.add(1, run(0, 2, 8))
    it.restart()
    it.add(0, withdrawal(0, 2), run(1, 2, 9, 2))
    it.wait()
    assert [it.final[tick][1:] for tick in (0, 1)] == [
        ([0, 8], [SILENT, PRESENT]),
        ([9, 8], [PRESENT, PRESENT]),
    ]


@pytest.mark.parametrize("look_back", [1, 3])
def test_a_correction_of_forgotten_ticks_is_counted_and_names_what_it_lacks(node, look_back):
    it = node(look_back=look_back)
    it.add(0, run(0, 400, 7))
    it.add(1, run(0, 400, 8))
    it.restart()
    it.add(0, run(200, 202, 9, 2))
    it.wait()
    assert it.join.faults == {("unrepaired", "s", 0): 1}
    assert it.final[201][1][-2:] == [9, 0]
    lacking = [tick for tick, (_, _, evidence) in it.final.items() if SILENT in evidence]
    assert lacking == list(range(200, 201 + look_back))


def test_a_device_that_sends_on_change_is_corrected_too(node):
    it = node(hop_s=1, lease_ticks=20)
    it.add(0, run(10, 15, 7, IN_DOUBT)._replace(holds=True))
    it.add(1, run(0, 1, 8)._replace(holds=True))
    it.wait(19)
    it.add(0, run(14, 15, 7, IN_DOUBT), withdrawal(10, 15), run(12, 15, 9, 2), run(15, 18, 9))
    it.add(1, run(1, 20, 8))
    it.wait(60)
    assert [it.codes()[tick][0] for tick in range(10, 20)] == [0] * 2 + [9] * 6 + [0] * 2


@pytest.mark.parametrize("closed", [False, True])
@pytest.mark.parametrize(
    ("second", "conflicts"),
    [
        (run(0, 10, 7), False),
        (run(4, 12, 7), False),
        (run(4, 6, 7, IN_DOUBT), False),
        (run(0, 10, 9, 2), False),
        (run(0, 10, 0, evidence=SILENT), False),
        (run(9, 12, 9), True),
        (run(0, 10, 0, evidence=ABSENT), True),
    ],
)
def test_only_other_partials_for_the_same_ticks_and_era_conflict(node, second, conflicts, closed):
    it = node()
    it.add(0, run(0, 10, 7))
    it.add(1, run(0, 10 if closed else 1, 8))
    it.save()
    it.add(0, second)
    assert it.join.faults == ({("conflict", "s", 0): 1} if conflicts else {})


def test_sums_that_differ_only_in_rounding_or_are_not_numbers_do_not_conflict(node):
    it = node()
    for values in ([1, np.nan], [1 + 2e-7, np.nan], [1.01, np.nan]):
        assert not it.join.faults
        it.add(0, run(0, 2, values, dtype=np.float32))
    assert it.join.faults.total() == 1


def test_closed_ticks_are_remembered_within_a_bound(node):
    it = node(devices=(1,))
    it.add(0, *(run(tick, tick + 1, 7) for tick in range(5000)))
    remembered = it.join.lately_closed.overlapping("s", 0, 5000)
    assert 500 < len(remembered) < 2000
    assert remembered[-1][1] == 5000


def test_the_channels_that_a_run_lacks_are_stored_with_it(node):
    it, lacking = node(), np.array([[True, False, False], [False, False, True]])
    it.add(0, run(0, 3, 7)._replace(lacking=lacking))
    it.restart()
    ((slot, recalled),) = it.join.open_runs("s", 1, 3)
    assert (slot, recalled.lacking.tolist()) == (0, lacking[:, 1:].tolist())
