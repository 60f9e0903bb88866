"""The one place where a device judges time: which stamps it believes, and what follows.

Stamps are compared with the monotonic clock. One that fits goes to the open ticks, and one that
jumps to the suspects.

The true time never sets a reading aside. Ticks that run ahead of it are sent in doubt. When stamps
step back and agree with it, what was sent under the wrong clock is withdrawn, and its ticks may be
sent anew. After any other step back, ticks that were sent are not sent again.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from thinwire.operators.features.ticks import to_ticks
from thinwire.operators.live.clocks import Now, Stamps, TrueTime, races
from thinwire.operators.live.eras import Eras, Span
from thinwire.operators.live.open_ticks import BY_TIME, OpenTicks, Row
from thinwire.operators.live.patience import MAX_GAP_TICKS, Patience
from thinwire.operators.live.suspects import Suspects

MAX_WITHDRAWN_PAST_NS = 3600 * 10**9
"""A clock that was a little ahead for months does not take months of predictions with it."""


class Release(NamedTuple):
    """Rows in time order, and the tick below which no more will come."""

    rows: list[Row]
    until: int
    then_jumps: bool = False
    """The clock stepped after these rows."""
    eras: Sequence[Span] = ()
    """The ticks that are not simply to be sent in era 0."""


class LiveOrder:
    """Takes one device's readings as they come, and releases them in order by closed ticks."""

    def __init__(self, patience: Patience) -> None:
        self._patience = patience
        self._step_ns = patience.step_ns
        self.tolerance_ns = patience.tolerance_ns
        self._margin_ns = patience.lateness_ns + patience.step_ns
        self.true_time = TrueTime(self.tolerance_ns)
        self.stamps = Stamps(self.tolerance_ns)
        self.eras = Eras()
        self._open = OpenTicks(patience, self.stamps)
        self._suspects = Suspects(patience, self.stamps, self._drop)
        self._leap: tuple[Row, Now] | None = None
        """A reading that fits, but that would make those just behind it late."""
        self._gap = (0, 0)
        """The longest stretch of ticks since the clock last stepped of which nothing was sent."""
        self._released: list[Release] = []
        self.set_aside: Counter[str] = Counter()
        self.ahead = 0
        """How many readings have been sent in doubt. The caller may clear it."""

    @property
    def next_tick(self) -> int | None:
        """The first tick that is open and has had no reading. None before any reading."""
        if self.stamps.heard is None:
            return None
        return max(to_ticks(self.stamps.newest_ns, self._step_ns) + 1, self._open.until or 0)

    def add(self, row: Row, now: Now) -> None:
        """Take a reading that arrived at `now`."""
        time_ns, suspects = row.time_ns, self._suspects
        self.true_time.note_wall(now)
        self._open.note_arrival(time_ns, now)
        if self._leap and time_ns >= self._leap[0].time_ns - self._margin_ns:
            self._take_leap()
        if self._fits(time_ns, now):
            suspects.note_fitting(row, now)
            self._add_fitting(row, now)
        elif self._takes_over(row, now):
            if not suspects.lead_to(row, now):
                suspects.drop()
            self._follow([*suspects.take(), row], now)
        elif suspects.are_confirmed_by(time_ns, now):
            self._follow(suspects.take(), now)
            self.add(row, now)
        else:
            suspects.add(row, now)

    def release(self, now: Now) -> list[Release]:
        """Return what has closed since the last call."""
        stamps = self.stamps
        self.true_time.note_wall(now)
        if self._leap and not self._leaps(self._leap[0].time_ns, now):
            self._take_leap()
        if self._suspects.have_outlasted(now):
            self._follow(self._suspects.take(), now)
        holds = self._patience.held and not self._open.is_catching_up(now)
        if holds and stamps.kept_wall_time() and not stamps.keep_wall_time(now):
            self._follow([Row(now.wall_ns, {})], now)
        if stamps.heard and (until := self._open.take_due(now)) is not None:
            self._close(until, now)
        released, self._released = self._released, []
        return released

    def finish(self, now: Now) -> list[Release]:
        """Close everything, because the readings have ended."""
        self._take_leap()
        if self._suspects.win_at_the_end(now):
            self._follow(self._suspects.take(), now)
        self._suspects.drop()
        if self.stamps.heard:
            self._close(self._open.end, now)
        released, self._released = self._released, []
        return released

    def state(self) -> dict[str, Any]:
        stamps = self.stamps
        return {
            **self._open.state(),
            **self._suspects.state(),
            **self.eras.state(),
            "leap": self._leap and self._leap[0][:],
            "newest_ns": stamps.heard and stamps.newest_ns,
            "on_wall_clock": stamps.kept_wall_time(),
            "was_told": self.true_time.was_told,
            "true_ns": stamps.heard and self.true_time.at(stamps.heard),
        }

    def restore(self, state: dict[str, Any], now: Now) -> None:
        """Go on from `state`. The time since then is a real gap, if the wall clock is credible."""
        self._open.restore(state)
        self._suspects.restore(state, now)
        self.eras.restore(state)
        self._leap = (Row(*state["leap"]), now) if state.get("leap") else None
        self.true_time.was_told |= state.get("was_told", False)
        self.true_time.note_wall(now)
        if (newest_ns := state["newest_ns"]) is None:
            return
        self.stamps.note(newest_ns, now)
        self.true_time.recall(state.get("true_ns") or newest_ns, now)
        if state["on_wall_clock"]:
            self._open.let_catch_up(now)
            off_ns = now.wall_ns - max(newest_ns, (self._open.until or 0) * self._step_ns)
            # The source may have kept readings from before the wall clock fell back.
            quiet_ns = 0 if off_ns < -self.tolerance_ns else now.wall_ns - newest_ns
            self.stamps.heard = Now(newest_ns, now.monotonic_ns - quiet_ns)
            if off_ns > self._patience.longest_off_ns:
                self._follow([Row(now.wall_ns, {})], now)

    def _fits(self, time_ns: int, now: Now) -> bool:
        stamps, slack = self.stamps, self.tolerance_ns
        if stamps.heard is None:
            return time_ns <= now.wall_ns + slack
        is_back = time_ns < stamps.newest_ns and self.eras.doubted_since is not None
        if is_back and self.true_time.agrees(time_ns, now):
            return time_ns >= stamps.expected_ns(now) - slack
        return stamps.newest_ns - slack <= time_ns <= stamps.expected_ns(now) + slack

    def _takes_over(self, row: Row, now: Now) -> bool:
        """Whether a reading that jumps to the wall clock's time is followed at once.

        It is if the wall clock has stepped, or if it is from another sensor than the wrong one.
        """
        stamps = self.stamps
        if not stamps.is_wall_time(row.time_ns, now) or stamps.keep_wall_time(now):
            return False
        if stamps.kept_wall_time():
            return True
        is_another = not row.values.keys() <= self._open.channel_times.keys()
        return is_another and not races(stamps.began, stamps.newest_ns, now)

    def _add_fitting(self, row: Row, now: Now) -> None:
        if self._leap and row.values.keys() & self._leap[0].values.keys():
            self._drop([self._leap[0]])
            self._leap = None
        if self.stamps.heard and self._leaps(row.time_ns, now):
            self._take_leap()
            self._leap = row, now
        else:
            self._accept(row, now)

    def _leaps(self, time_ns: int, now: Now) -> bool:
        return time_ns > self.stamps.expected_ns(now) + self._margin_ns

    def _take_leap(self) -> None:
        if leap := self._leap:
            self._leap = None
            self._accept(*leap)

    def _drop(self, rows: list[Row]) -> None:
        for row in rows:
            self.set_aside["clock"] += 1
            if row.time_ns < self.stamps.newest_ns:
                self._open.carry_over(row)

    def _accept(self, row: Row, now: Now) -> None:
        """Believe a reading's stamp, and keep the reading if its tick can still be sent."""
        time_ns, stamps, eras = row.time_ns, self.stamps, self.eras
        tick = to_ticks(time_ns, self._step_ns)
        if stamps.heard is None:
            self._open.since = tick
        elif time_ns - stamps.newest_ns > self.tolerance_ns and not self._patience.held:
            self._gap = max(self._gap, (self.next_tick or tick, tick), key=lambda it: it[1] - it[0])
        is_newest = stamps.note(time_ns, now)
        if is_newest and eras.doubted_since is not None and self.true_time.clears(time_ns, now):
            eras.trust(tick)
        if (is_repeated := eras.has_sent(tick)) and self.true_time.agrees(time_ns, now):
            self._withdraw(tick, now)
            is_repeated = eras.has_sent(tick)
        if not row.values:
            return
        if self._open.has_closed(tick):
            self.set_aside["late"] += 1
            self._open.carry_over(row)
        elif is_repeated:
            self.set_aside["repeated"] += 1
        elif not self._open.add(row, tick):
            self.set_aside["too fast"] += 1

    def _follow(self, rows: list[Row], now: Now) -> None:
        """Go on from the time of `rows`, on the other side of a jump."""
        stamps, step_ns = self.stamps, self._step_ns
        self._take_leap()
        rows.sort(key=BY_TIME)
        first_ns = rows[0].time_ns
        # A gap in readings from the past is real, and holds run into it as in a recording.
        from_the_past = not stamps.kept_wall_time() and first_ns < now.wall_ns - self.tolerance_ns
        gap = from_the_past and 0 < first_ns - stamps.newest_ns <= MAX_GAP_TICKS * step_ns
        if stamps.heard and not gap:
            self._close(self._open.end, now, then_jumps=True)
            doubted = self.eras.doubted_since if first_ns < stamps.newest_ns else None
            self.eras.jump(self._open.since, self._open.first, but=self._gap)
            self._gap = (0, 0)
            if self.true_time.agrees(rows[-1].time_ns, now):
                self._withdraw(to_ticks(first_ns, step_ns), now, doubted)
            stamps.heard = None
            self._open.reopen()
        for row in rows:
            self._accept(row, now)

    def _withdraw(self, tick: int, now: Now, doubted: int | None = None) -> None:
        """Stamps are true at `tick`. Withdraw what was sent in doubt, or of ticks yet to come."""
        step_ns = self._step_ns
        to_come = to_ticks(self.true_time.at(now) + self.tolerance_ns // 2, step_ns)
        if doubted is not None:
            self.eras.withdraw(min(tick, max(doubted, tick - MAX_WITHDRAWN_PAST_NS // step_ns)))
        elif self.eras.has_sent_from(to_come):
            self.eras.withdraw(tick)

    def _close(self, until: int, now: Now, *, then_jumps: bool = False) -> None:
        true_ns = self.true_time.at(now)
        if self.stamps.expected_ns(now) - true_ns > 3 * self.tolerance_ns // 4:
            past = to_ticks(true_ns - self.tolerance_ns, self._step_ns)
            self.eras.doubt(max(self._open.first, past))
        closed = self._open.close(until)
        self.ahead += 0 if self.eras.doubted_since is None else len(closed)
        self._released.append(Release(closed, until, then_jumps, self.eras.spans()))
