"""A live device under clocks that are wrong. Time is passed in, so nothing here sleeps."""

from contextlib import closing

import numpy as np
import pytest

from tests import sensors
from tests.stepping import Nodes
from thinwire.operators.blocks import IN_DOUBT, Evidence
from thinwire.operators.live.clocks import Now
from thinwire.runtime.counters import Counters
from thinwire.runtime.store import Store

HOUR, DAY = 3600, 86_400
START = 1_800_000_000
CHANNELS = sensors.channels("a")


class Live:
    """Device a at a step of one second. The wall clock is `offset` from the true time.

    If it `is_told`, receipts bring the true time, off by `far_offset`.
    """

    def __init__(self, path, *, is_told=False, **keys):
        self.is_told, self.far_offset, self.final, self.withdrawn = is_told, 0, {}, set()
        pipeline = sensors.bundle().pipeline.source | {"step": "1s", "max_delay": "5s"} | keys
        rows = sensors.simulate(step_ns=10**9, ticks=300)
        self.bundle = sensors.split(pipeline, sensors.model("linear"), rows)
        self._path, self.time, self.offset, self.sent = path, START, 0, []
        self.counters, self.store = Counters(), None
        self.restart()

    def close(self):
        self.store.close()

    def restart(self):
        if self.store:
            self.close()
        self.store, self._booted = Store(self._path), self.time - 1
        self.store.db.execute("PRAGMA synchronous = OFF")
        self.nodes = Nodes(self.bundle, ["s"], ["a"], self.store, self.now, self.counters)

    @property
    def now(self):
        return Now(round((self.time + self.offset) * 1e9), round((self.time - self._booted) * 1e9))

    def read(self, count=1, *, stamp_off=0, period=1, value=1.0, channels=CHANNELS):
        for _ in range(count):
            time_ns = self.now.wall_ns + round(stamp_off * 1e9)
            self.nodes.hear("s", time_ns, dict.fromkeys(channels, value), self.now)
            self.wait(period, period)

    def wait(self, seconds, step=1):
        for _ in range(round(seconds / step) if step else 1):
            self.time += step
            for node_set in self.nodes.generations.node_sets if self.is_told else ():
                node_set.devices.tell_time(round((self.time + self.far_offset) * 1e9), self.now)
            frames = [it for some in self.nodes.step(self.now) for it in some.payloads if it[0]]
            for whole in self.bundle.node("a").frames.unpack(frames):
                for run in whole.pieces():
                    self._note(run)
        self.nodes.save()

    def _note(self, run):
        ticks = range(run.start - START, run.stop - START)
        if run.evidence[0] == Evidence.SILENT:
            self.withdrawn.update(ticks)
            values = [None] * len(ticks)
        else:
            values = run.partials[0].tolist()
            self.sent += zip(range(run.start, run.stop), values, strict=True)
        for tick, value in zip(ticks, values, strict=True):
            if (run.era, value is not None) > self.final.get(tick, (-1,))[:2]:
                self.final[tick] = (run.era, value is not None, value)

    def finals(self):
        """The era and partial that count at each tick that has not been withdrawn."""
        self.wait(30)
        return {tick: (era, it) for tick, (era, stands, it) in sorted(self.final.items()) if stands}

    def ticks(self):
        self.wait(30)
        return [tick - START for tick, _ in self.sent]


@pytest.fixture
def live(tmp_path):
    made = []
    yield lambda **keys: made.append(Live(tmp_path / "state.db", **keys)) or made[-1]
    with closing(made[0]):
        pass


@pytest.mark.parametrize(("off", "before"), [(DAY, 0), (DAY, 10), (-DAY, 10), (60, 10)])
def test_one_reading_with_a_wild_stamp_is_set_aside_and_names_the_device(live, off, before):
    it = live()
    it.read(before)
    it.read(stamp_off=off, period=0)
    it.read(20 - before)
    assert it.ticks() == list(range(20))
    assert it.counters.aside == {("clock", "s/a"): 1}


@pytest.mark.parametrize("hold", ["0s", "until_change"])
def test_a_device_that_boots_in_1970_walks_through_no_years(live, hold):
    it = live(hold=hold)
    it.offset = 100 - START
    it.read(10)
    it.offset = 0
    it.read(10)
    ticks = it.ticks()
    assert ticks[:20] == [*range(100 - START, 110 - START), *range(10, 20)]
    assert len(ticks) <= 50


@pytest.mark.parametrize("own_clock", [False, True])
def test_a_step_back_from_the_true_time_repeats_no_tick(live, own_clock):
    it = live(is_told=not own_clock)
    it.read(700, period=1)
    it.offset = 0 if own_clock else -600
    it.read(650, stamp_off=-600 * own_clock)
    assert it.ticks() == list(range(750))
    assert it.counters.by_cause() == {"repeated": 600}


@pytest.mark.parametrize("hold", ["0s", "until_change"])
def test_a_step_ahead_that_is_put_right_leaves_no_hole_later(live, hold):
    it = live(hold=hold, is_told=True)
    it.read(10)
    it.offset = 8 * HOUR
    it.read(10)
    it.offset = 0
    it.read(10)
    assert it.ticks()[:30] == [*range(10), *range(8 * HOUR + 10, 8 * HOUR + 20), *range(20, 30)]
    it.wait(START + 8 * HOUR - it.time, 10)
    it.sent.clear()
    it.read(30)
    assert set(it.ticks()) >= set(range(8 * HOUR, 8 * HOUR + 30))


def test_a_quiet_sensor_holds_by_the_clock_through_a_reboot_until_it_has_gone(live):
    it = live(hold="until_change", max_delay="1min")
    it.read(value=3.0)
    it.wait(14 * HOUR, 60)
    it.time += 45
    it.restart()
    it.wait(600, 60)
    assert it.ticks() == list(range(len(it.sent)))
    assert len(it.sent) > 14 * HOUR + 500
    assert len({value for _, value in it.sent}) == 1
    it.read(value=None)
    it.wait(120)
    assert it.sent[-1][1] == it.bundle.node("a").silence.item()


def test_a_device_that_was_off_for_hours_does_not_vouch_for_them(live):
    it = live(hold="until_change")
    it.read(5)
    it.time += 20 * HOUR
    it.restart()
    it.wait(30)
    ticks = it.ticks()
    assert not [tick for tick in ticks if 10 < tick < 20 * HOUR]
    assert ticks[-1] > 20 * HOUR + 30


def test_readings_that_a_source_kept_while_the_device_was_down_are_not_late(live):
    it = live(hold="until_change")
    it.read(5)
    it.time += 60
    it.restart()
    it.wait(2)
    for behind in range(62, 0, -1):
        it.read(stamp_off=-behind, period=0, value=float(behind))
    assert it.ticks()[:67] == list(range(67))
    assert not it.counters.aside


def test_a_visit_to_1970_does_not_let_ticks_repeat(live):
    it = live(is_told=True)
    it.read(200)
    it.offset = -START
    it.read(20)
    it.offset = -100
    it.read(100)
    assert [tick for tick in it.ticks() if tick >= 0] == list(range(220))


def test_readings_piped_in_from_the_past_lose_nothing_to_gaps_or_pauses(live):
    it = live()
    stamps = [0, 1, 2, 500, 501, DAY, 3 * DAY, 3 * DAY + 1]
    for stamp in stamps:
        it.read(stamp_off=START - 30 * DAY + stamp - it.time, period=0)
        it.wait(30)
    assert it.ticks() == [stamp - 30 * DAY for stamp in stamps]
    assert not it.counters.aside


def test_a_channel_that_lags_by_less_than_the_lateness_is_waited_for(live):
    it = live(lateness="3s")
    it.read(period=1)
    for _ in range(20):
        it.read(period=0, channels=CHANNELS[1:])
        it.read(stamp_off=-1, channels=CHANNELS[:1])
    assert it.ticks() == list(range(21))
    whole = it.sent[0][1]
    assert [value for _, value in it.sent[:20]] == [whole] * 20


def test_a_report_that_misses_its_tick_is_still_held_from_the_next(live):
    it = live(hold="until_change")
    it.read(value=1.0)
    it.wait(8)
    it.read(value=2.0, stamp_off=-5)
    it.ticks()
    assert it.sent[-1][1] != it.sent[0][1]
    assert it.counters.by_cause() == {"late": 1}


def test_a_restart_goes_on_with_the_frame_that_was_begun(live):
    it = live()
    for value in range(12):
        it.read(value=float(value))
        it.restart()
    assert it.ticks() == list(range(12))
    assert len(np.unique([value for _, value in it.sent])) == 12


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize("fast_clock", ["the sensor's", "the device's"])
@pytest.mark.parametrize("keys", [{}, {"send": "on_change", "heartbeat": "20s"}])
def test_readings_under_a_fast_clock_are_superseded(live, fast_clock, restarts, keys):
    it, own = live(is_told=True, **keys), fast_clock == "the device's"
    it.read(10, value=2.0)
    for ahead, count, value in ((60, 30, 9.0), (0, 40, 2.0)):
        it.offset = ahead * own
        for _ in range(count // 10):
            it.read(10, stamp_off=ahead * (not own), value=value)
            if restarts:
                it.restart()
    finals = it.finals()
    assert it.withdrawn == set(range(70, 100))
    assert list(finals) == [*range(10), *range(40, 80)]
    assert {value for _, value in finals.values()} == {finals[0][1]}
    assert [tick for tick, (era, _) in finals.items() if era] == list(range(70, 80))
    assert it.counters.by_cause() == {"withdrawn": 30}
    assert it.counters.counts["readings_ahead"] == 30


def test_ticks_sent_in_doubt_are_withdrawn_though_their_time_has_passed(live):
    it = live()
    it.read(100, stamp_off=20)
    assert {era for era, _, _ in it.final.values()} == {IN_DOUBT}
    it.read(30)
    assert list(it.finals()) == list(range(100, 130))
    assert it.withdrawn == set(range(20, 120))


def test_a_clock_that_was_long_ahead_takes_only_the_last_hour_with_it(live):
    it = live(step="1min", max_delay="1min")
    it.read(100, stamp_off=600, period=60)
    it.read(5, period=60)
    assert len(it.withdrawn) == 60 + 10
    assert it.counters.counts["readings_ahead"] == 100


def test_a_clock_may_be_put_right_while_the_device_is_stopped(live):
    it = live(is_told=True)
    it.offset = 100
    it.read(50, value=9.0)
    it.is_told, it.offset = False, 0
    it.restart()
    it.read(110)
    assert list(it.finals()) == list(range(50, 160))
    assert len({value for _, value in it.finals().values()}) == 1


@pytest.mark.parametrize("restarts", [False, True])
def test_a_wall_clock_that_falls_back_withdraws_nothing_until_the_time_is_told(live, restarts):
    it = live()
    it.offset = 100
    it.read(200)
    it.offset = 0
    if restarts:
        it.restart()
    it.read(20)
    assert (it.withdrawn, it.counters.by_cause()) == (set(), {"repeated": 20})
    it.is_told = True
    it.wait(1)
    it.read(20)
    assert it.withdrawn == set(range(221, 300))


def test_right_stamps_lose_nothing_when_the_wall_clock_catches_up_with_them(live):
    it = live()
    it.read(10)
    it.offset = -START
    it.restart()
    it.read(4, stamp_off=START)
    it.offset = 0
    it.read(10)
    assert it.ticks() == list(range(24))


def test_a_far_end_with_a_slow_clock_costs_no_reading(live):
    it = live(is_told=True)
    for it.far_offset in (0, -HOUR, 0):
        it.read(20)
    eras = [era for era, _ in it.finals().values()]
    assert (len(eras), eras[0], eras[30], eras[-1]) == (60, 0, IN_DOUBT, 0)
    assert not it.withdrawn


def test_a_second_correction_outranks_the_first(live):
    it = live()
    for value, ahead in enumerate([100, 0, 70, 0]):
        it.read(15 if value < 3 else 100, stamp_off=ahead, value=float(value))
    finals = it.finals()
    assert {finals[tick] for tick in range(100, 110)} == {(3, finals[50][1])}


PAST = -30 * DAY
ODD_LINES = {
    "no time": lambda it, tick: 0,
    "1970": lambda it, tick: -it.time,
    "next year": lambda it, tick: 365 * DAY,
    "a little ahead": lambda it, tick: START + PAST + tick + 8 - it.time,
}


@pytest.mark.parametrize("odd", ODD_LINES)
@pytest.mark.parametrize("period", [0, 1])
def test_odd_lines_among_readings_from_the_past_harm_no_others(live, odd, period):
    it, random = live(), np.random.default_rng(period)
    ticks = [*range(60), *range(500, 560)]
    for tick in ticks:
        # A line that is only a little off is known by those before it, so none is first.
        if odd != "a little ahead" if tick in (0, 500, 501) else random.random() < 0.2:
            it.read(stamp_off=ODD_LINES[odd](it, tick), period=0, value=9.0)
        it.read(stamp_off=START + PAST + tick - it.time, period=period)
    finals = it.finals()
    assert {finals.get(tick + PAST) for tick in ticks} == {finals[ticks[-1] + PAST]}


def test_a_line_a_little_ahead_makes_no_live_reading_late(live):
    it = live()
    it.read(10)
    it.read(stamp_off=8, period=0, value=9.0)
    it.read(20)
    assert it.ticks() == list(range(30))
    assert it.counters.by_cause() == {"clock": 1}


def test_a_sensor_with_a_wrong_clock_does_not_keep_out_one_with_the_right_time(live):
    it = live()
    for _ in range(30):
        for _ in range(3):
            it.read(stamp_off=-DAY, period=0, channels=CHANNELS[:1])
        it.read(channels=CHANNELS[1:])
    assert [tick for tick in it.ticks() if tick >= 0] == list(range(30))
