"""One device at one site: readings to ticks, to features, to partials, to frame borders."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any, Literal, NamedTuple

import numpy as np

from thinwire.bundle.bundle import Node
from thinwire.bundle.pipeline import SECOND_NS, Pipeline
from thinwire.edge.offload.answerer import Answerer
from thinwire.operators.blocks import Evidence, Readings, Rows, Run
from thinwire.operators.features.channels import UNTIL_CHANGE, recode
from thinwire.operators.features.extractor import Extractor
from thinwire.operators.features.spec import needed_channels
from thinwire.operators.frames.framer import FramedRun, borders
from thinwire.operators.live.clocks import Now
from thinwire.operators.live.eras import Span, tile
from thinwire.operators.live.open_ticks import Row
from thinwire.operators.live.order import LiveOrder, Release
from thinwire.operators.live.patience import Patience

_CHANNEL_GRACE_NS = 10 * SECOND_NS


class Reached(NamedTuple):
    """How far a site's readings have come."""

    step: int
    """The first that has had none."""
    live: bool


class Ticks(NamedTuple):
    """Readings in time order, and the step below which no more will come."""

    readings: Readings | None = None
    until: int | None = None
    then: Literal["goes on", "jumps", "ends", "retires"] = "goes on"
    """A device retires when that of a later bundle has the rest."""
    eras: Sequence[Span] | None = None
    """As `Release.eras`, in steps. None leaves them as they were."""


class Features(NamedTuple):
    """Rows that are final, and the tick below which no more will come."""

    rows: list[Rows]
    settled: int
    is_last: bool = False
    """Nothing follows on from these, so no frame waits to be filled."""
    eras: Sequence[Span] = ()
    """In hops."""
    then_jumps: bool = False


class Device:
    """Takes either blocks of a recording, whose times are trusted, or live readings.

    Whatever one stage returns must pass through the later ones before `state` is taken.
    """

    def __init__(
        self, site: str, node: Node, pipeline: Pipeline, answerer: Answerer | None = None
    ) -> None:
        """With an `answerer`, the device is alone at its site, and frames its answers."""
        part, most_ticks = node.part, node.frames.max_ticks
        assert part.encoder is not None
        frame_ticks = min(pipeline.frame_ticks, most_ticks)
        self._part = part
        self.site, self.name = site, node.name
        self._encoder = part.encoder
        self._frames = node.frames
        own = None if answerer else node.own_silence
        self._silence = node.frames.silence if own is None else own
        self._answerer = answerer
        self._pipeline = pipeline
        self._names = tuple(channel.name for channel in part.channels)
        hop_ticks = pipeline.features.hop_ticks
        self._hops = hop_ticks, (offset_ticks := pipeline.features.offset_ticks)
        self._extractor = Extractor(
            pipeline.step_ns, hop_ticks, part.channels, part.features, offset_ticks
        )
        self._framer = node.framer(pipeline, part.trigger)
        held = frozenset(i for i, channel in enumerate(part.channels) if channel.hold_ticks)
        self._order = LiveOrder(
            Patience(
                pipeline.step_ns,
                pipeline.lateness_ns,
                1 if answerer else frame_ticks * hop_ticks,
                held,
                1 + max(it.median_ticks + it.interpolate_ticks for it in part.channels),
                any(it.hold_ticks >= UNTIL_CHANGE for it in part.channels),
            )
        )
        self._unheard = {self._names.index(name) for name in needed_channels(part.features)}
        self._first_heard_ns: int | None = None
        self._news_since_ns: int | None = None
        self._counted: Counter[str] = Counter()
        self._lasting = [i for i, it in enumerate(part.channels) if it.hold_ticks >= UNTIL_CHANGE]
        self._last: dict[int, float | None] = {}
        """The latest value of each channel that holds until it changes."""
        self.begins: int | None = None
        """Ticks before this lack readings from before the device began, and are not sent."""
        self.began: int | None = None
        """What that had come to when the device reached it. A clock may have stepped back."""
        self._seeded = 0
        """The step at which it began."""
        self.ends: int | None = None
        """Ticks from this one on are left to the device of a later bundle."""
        self._eras: Sequence[Span] = ()
        self._era = 0
        """That of the ticks which the framer holds."""
        self.tell_time = self._order.true_time.tell

    def read(self, readings: Readings, until: int) -> Ticks:
        """Take a site's recorded rows. `until` is the step below which no more will come."""
        own = self._own(readings)
        if self._unheard:
            self._first_heard_ns = self._first_heard_ns or 1
            self._unheard = {it for it in self._unheard if self._names[it] not in readings.channels}
        for index in self._lasting:
            said = ~np.isnan(own.values[index]) | (own.gone is not None and own.gone[index])
            for row in np.flatnonzero(said)[-1:]:
                value = float(own.values[index, row])
                self._last[index] = value if _is_value(value) else None
        return Ticks(own, until)

    def hear(self, row: Row, now: Now) -> None:
        """Take a live reading."""
        if self._unheard:
            self._first_heard_ns = self._first_heard_ns or now.monotonic_ns
            self._unheard -= {i for i, value in row.values.items() if _is_value(value)}
        for index in self._lasting:
            if (value := row.values.get(index, math.nan)) is None or _is_value(value):
                self._last[index] = value
        self._order.add(row, now)

    def succeed(self, old: "Device | None", reached: Reached, now: Now) -> int:
        """Begin beside the device of an earlier bundle, and return the first tick to be sent."""
        part, step_ns = self._part, self._pipeline.step_ns
        read_to, live = reached
        if old and live:
            self._order.eras.inherit(old._order.eras)
            read_to = max(read_to, old._order.next_tick or read_to)
        held: dict[int, float | None] = {}
        for index, value in old._last.items() if old else ():
            assert old is not None
            channel = old._part.channels[index]
            if channel.name in self._names and value is not None:
                mine = self._names.index(channel.name)
                held[mine] = float(recode(np.array(value), channel, part.channels[mine]))
        seed = Row((read_to - 1) * step_ns, held)
        if live:
            self.hear(seed, now)
        else:
            self._last = held
            for _ in self._extractor.push(self._block([seed]), read_to):
                pass
        self._seeded, self.begins = read_to, self._first_full(read_to)
        return self.begins

    @property
    def is_live(self) -> bool:
        return self._order.stamps.kept_wall_time()

    @property
    def next_step(self) -> int | None:
        """The first step that has had no live reading. None before any."""
        return self._order.next_tick

    def is_past(self, step: int) -> bool:
        """Whether the readings of `step` have surely been closed."""
        return step <= self._pipeline.features.step_of(self._extractor.settled - 1)

    def has_passed(self, tick: int) -> bool:
        """Whether every tick before `tick` has been framed."""
        return self._extractor.settled >= tick

    def close_due(self, now: Now) -> list[Ticks]:
        """Close the live ticks whose time has passed."""
        closed = self._ticks(self._order.release(now))
        is_due = self._is_overdue(now) or self._order.eras.has_withdrawn
        return closed or ([Ticks()] if is_due else [])

    def close_all(self, now: Now) -> list[Ticks]:
        """Close all that is left, because the readings have ended."""
        return [*self._ticks(self._order.finish(now)), Ticks(then="ends")]

    def features(self, closed: list[Ticks]) -> list[Features]:
        """Compute the rows that closed ticks have made final."""
        extractor, features = self._extractor, []
        for readings, until, then, eras in closed:
            if eras is not None:
                self._eras = [it.in_hops(*self._hops) for it in eras]
            jumps = then == "jumps"
            if until is not None:
                rows = list(extractor.push(readings, until))
                features.append(Features(rows, extractor.settled, False, self._eras, jumps))
            if then == "retires":
                features.append(Features([], extractor.settled, is_last=True))
            elif then != "goes on":
                rest = list(extractor.jump() if jumps else extractor.flush())
                features.append(Features(rest, extractor.settled, True, self._eras, jumps))
        return features

    def encode(self, features: list[Features], now: Now) -> list[FramedRun]:
        """Turn rows into partials, and return those that are due to be sent."""
        framed_runs: list[FramedRun] = []
        for chunks, settled, is_last, eras, then_jumps in features:
            if then_jumps:  # The end may have been set by the clock on either side of the jump.
                self.ends = None
            for rows in chunks:
                framed_runs += self._encode_in(eras, self._own_share(rows))
            framed_runs += self._stamped(self._framer.settle(settled))
            framed_runs += self._stamped(self._framer.flush()) if is_last else []
        is_heard = self._order.next_tick is not None
        if is_heard and (framed_runs or self._news_since_ns is None):
            self._news_since_ns = now.monotonic_ns if self._framer.has_news else None
        if self._is_overdue(now):
            self._news_since_ns = None
            framed_runs += self._stamped(self._framer.release())
        return framed_runs + self._withdrawals() if self._order.eras.has_withdrawn else framed_runs

    def never_arrived(self, now: Now | None) -> list[str]:
        """The channels that the model needs and that are overdue, or for None not yet seen."""
        grace_ns = max(_CHANNEL_GRACE_NS, 5 * self._pipeline.step_ns)
        since_ns = self._first_heard_ns
        if since_ns is None or (now and now.monotonic_ns - since_ns < grace_ns):
            return []
        return [self._names[index] for index in sorted(self._unheard)]

    def take_counts(self) -> tuple[Counter[str], Counter[str]]:
        """Return what was put right and what was set aside, by cause, since the last call."""
        totals = Counter(asdict(self._extractor.statistics()))
        mended, self._counted = totals - self._counted, totals
        mended += Counter(ahead=self._order.ahead)
        self._order.ahead = 0
        aside, self._order.set_aside = self._order.set_aside, Counter()
        return mended, aside + Counter(late=mended.pop("late", 0))

    def state(self) -> dict[str, Any]:
        return {
            "intake": self._order.state(),
            "extractor": self._extractor.state(),
            "framer": self._framer.state(),
            "succession": (self._last.copy(), self.begins),
            "eras": (self._era, [it[:] for it in self._eras]),
            "seeded": self._seeded,
            "unheard": sorted(self._unheard),
            "live": self._news_since_ns is not None,
        }

    def restore(self, state: dict[str, Any], now: Now) -> None:
        self._order.restore(state["intake"], now)
        self._extractor.restore(state["extractor"])
        self._framer.restore(state["framer"])
        self._last, self.begins = state["succession"]
        self._era, eras = state.get("eras", (0, ()))
        self._eras = [Span(*it) for it in eras]
        self._seeded = state.get("seeded", 0)
        self._unheard = set(state["unheard"])
        self._news_since_ns = now.monotonic_ns if state["live"] else None
        self.take_counts()

    def _first_full(self, step: int) -> int:
        """Return the first tick that depends on no reading before `step`."""
        filters = max(
            it.median_ticks + it.interpolate_ticks + it.hold_ticks * (it.hold_ticks < UNTIL_CHANGE)
            for it in self._part.channels
        )
        reach = filters + max(feature.reach_ticks for feature in self._part.features)
        hop_ticks, offset_ticks = self._hops
        return -((offset_ticks - step - reach) // hop_ticks)

    def _is_overdue(self, now: Now) -> bool:
        """Whether a frame has waited so long for its last ticks that it is sent as it is."""
        since_ns, pipeline = self._news_since_ns, self._pipeline
        longest_ns = pipeline.max_delay_ns + pipeline.lateness_ns
        return since_ns is not None and now.monotonic_ns - since_ns > longest_ns

    def _own(self, readings: Readings) -> Readings:
        """Pick the device's channels. One that the model does not need may be lacking."""
        names, given = self._names, readings.channels
        first = given.index(names[0]) if names[0] in given else 0
        rows = slice(first, first + len(names))
        if given[rows] == names:
            gone = None if readings.gone is None else readings.gone[rows]
            return Readings(self.site, readings.times_ns, names, readings.values[rows], gone)
        values = np.full((len(names), len(readings.times_ns)), np.nan)
        gone = None if readings.gone is None else np.zeros(values.shape, bool)
        for row, name in enumerate(names):
            if name in given:
                values[row] = readings.values[given.index(name)]
                if gone is not None and readings.gone is not None:
                    gone[row] = readings.gone[given.index(name)]
        return Readings(self.site, readings.times_ns, names, values, gone)

    def _ticks(self, releases: list[Release]) -> list[Ticks]:
        return [
            Ticks(self._block(rows) if rows else None, until, "jumps" if jumps else "goes on", eras)
            for rows, until, jumps, eras in releases
        ]

    def _block(self, rows: list[Row]) -> Readings:
        indices = range(len(self._names))
        cells = [[row.values.get(index, np.nan) for row in rows] for index in indices]
        gone = None
        if any(None in line for line in cells):
            gone = np.array([[cell is None for cell in line] for line in cells])
        times_ns = np.array([row.time_ns for row in rows], np.int64)
        return Readings(self.site, times_ns, self._names, np.array(cells, np.float64), gone)

    def _withdrawals(self) -> list[FramedRun]:
        """Say that the device was silent at the ticks that it had sent under a wrong clock."""
        framed_runs, silence = [], self._silence
        for span in self._order.eras.take_withdrawn():
            start, stop, era, _ = span.in_hops(*self._hops)
            if start < stop:
                self._order.set_aside["withdrawn"] += stop - start
                partials = np.broadcast_to(silence, (len(silence), stop - start))
                run = Run(start, stop, partials, bytes([Evidence.SILENT]), era=era)
                bounds = np.array([start, *borders(start, stop - 1, self._frames.max_ticks), stop])
                framed_runs.append(FramedRun(run, bounds - start))
        return framed_runs

    def _stamped(self, framed_runs: list[FramedRun]) -> list[FramedRun]:
        if not self._era:
            return framed_runs
        return [FramedRun(run._replace(era=self._era), bounds) for run, bounds in framed_runs]

    def _encode_in(self, eras: Sequence[Span], rows: Rows) -> list[FramedRun]:
        """Encode the ticks that are still to be sent. No frame has two eras."""
        ticks, framed_runs = rows.ticks, []
        if not (eras or self._era) or not len(ticks):
            return self._encode(rows)
        for start, stop, era, is_open in tile(eras, int(ticks[0]), int(ticks[-1]) + 1):
            if is_open:
                if era != self._era:
                    framed_runs += self._stamped(self._framer.flush())
                    self._era = era
                some = rows.take((start <= ticks) & (ticks < stop))
                framed_runs += self._stamped(self._encode(some))
        return framed_runs

    def _own_share(self, rows: Rows) -> Rows:
        """Leave out the ticks that the device of an earlier or later bundle sends."""
        if self.begins is not None and len(rows.ticks):
            step = self._pipeline.features.step_of(int(rows.ticks[0]) + 1)
            if (self._seeded - step) * self._pipeline.step_ns > self._order.tolerance_ns:
                self._seeded, self.begins = step, self._first_full(step)
            rows = rows.take(rows.ticks >= self.begins)
            if len(rows.ticks):
                self.began, self.begins = self.begins, None
        return rows if self.ends is None else rows.take(rows.ticks < self.ends)

    def _encode(self, rows: Rows) -> list[FramedRun]:
        if not len(rows.ticks):
            return []
        if self._answerer:
            codes, asked = self._answerer.answer_rows(self.site, rows)
            framed_runs = self._framer.push(
                codes.ticks, codes.values, codes.present, codes.lacking, urgent=asked
            )
            return framed_runs + (self._framer.release() if asked.any() else [])
        ticks, values = rows.ticks, rows.values
        partials = self._encoder.encode(values)
        return self._framer.push(ticks, partials, rows.present, rows.lacking, features=values)


def _is_value(value: float | None) -> bool:
    return value is not None and not math.isnan(value)
