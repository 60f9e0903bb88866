"""Live readings on their way to a device's ticks: judged by the clock, and put in order.

This is the one place where a device judges time. Stamps are compared with the monotonic clock. A
stamp that jumps is held back until later readings show whether it was a bad stamp, which is set
aside, or a step of the clock, which is followed.

The *true time* is the far end's, once a receipt has told it. Until then it is the wall clock's,
leaving out any step back, since a clock that steps back may as well have gone wrong as been put
right. It never sets a reading aside. Ticks that run ahead of it are sent in doubt. When stamps step
back and agree with it, what was sent under the wrong clock is withdrawn, and its ticks may be sent
anew. After any other step back, ticks that were sent are not sent again.

A tick closes when every channel has moved past it, or `lateness_ns` after its end. Ticks with
no reading close by the clock only if there are values to hold and stamps agree with the wall
clock: readings that are piped in from the past may simply not have been written yet.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, NamedTuple

from thinwire.operators.features.eras import Eras, Span
from thinwire.operators.features.ticks import to_ticks

MIN_TOLERANCE_NS = 10 * 10**9
MAX_WAITING_ROWS = 200_000
MAX_GAP_TICKS = 100_000
"""A longer gap is taken for a step of the clock, so that no hold runs through it."""
MAX_VOUCHED_NS = 600 * 10**9
"""A device that was off for longer does not say that its sensors stayed as they were."""
_RELEASE_EVERY_NS = 100_000_000
MAX_WITHDRAWN_PAST_NS = 3600 * 10**9
"""A clock that was a little ahead for months does not take months of predictions with it."""
_MIN_SETTLING_NS = 2 * 10**9
_ROWS_COMPARED = 64
_TIME = attrgetter("time_ns")


class Now(NamedTuple):
    """One moment on both clocks."""

    wall_ns: int
    monotonic_ns: int


class Row(NamedTuple):
    """One reading: values by the index of their channel. None is a sensor that has gone."""

    time_ns: int
    values: dict[int, float | None]


class Release(NamedTuple):
    """Rows in time order, and the tick below which no more will come."""

    rows: list[Row]
    until: int
    then_jumps: bool = False
    """The clock stepped after these rows."""
    eras: Sequence[Span] = ()
    """The ticks that are not simply to be sent in era 0."""


@dataclass(frozen=True, slots=True)
class Patience:
    """How a device judges time."""

    step_ns: int
    lateness_ns: int
    frame_steps: int = 1
    held: frozenset[int] = frozenset()
    """The channels that keep their values."""
    look_ahead_ticks: int = 1
    """How many later ticks a tick's value can depend on."""
    holds_for_ever: bool = False


class LiveOrder:
    """The clock guard and reorder buffer of one device."""

    def __init__(self, patience: Patience) -> None:
        self._patience = patience
        self.tolerance_ns = max(MIN_TOLERANCE_NS, 3 * patience.step_ns, 2 * patience.lateness_ns)
        self._rows: list[Row] = []
        self._margin_ns = patience.lateness_ns + patience.step_ns
        self._settling_ns = max(_MIN_SETTLING_NS, 3 * patience.step_ns // 2)
        self._suspects: list[Row] = []
        self._suspected = self._rivalled = Now(0, 0)
        """When the first of them came, and the first of the rivals."""
        self._against = 0
        """How many readings have fitted since."""
        self._rivals: list[Row] = []
        """Suspects that disagree with those. Either lot may be the odd one."""
        self._leap: tuple[Row, Now] | None = None
        """A reading that fits, but that would make those just behind it late."""
        self._began = Now(0, 0)
        """The first stamp since the last step of the clock, and when it came."""
        self._released: list[Release] = []
        self._released_ns = 0
        self._newest_ns = 0
        """The newest stamp accepted."""
        self._heard: Now | None = None
        """When it came. None until there is one."""
        self._channel_times: dict[int, int] = {}
        self._catching_up_ns = 0
        """Until then, a source that was restarted with the device may still bring old readings."""
        self._since = 0
        self._until: int | None = None
        self._gap = (0, 0)
        """The longest stretch of ticks since then of which nothing was sent."""
        self.eras = Eras()
        self._told_ns: int | None = None
        """The far end's time less the monotonic clock's."""
        self._was_told = False
        self._floor_ns = -(2**63)
        """The same for the wall clock, at the highest that it has been."""
        self.set_aside: Counter[str] = Counter()
        self.ahead = 0
        """How many readings have been sent in doubt. The caller may clear it."""

    @property
    def next_tick(self) -> int | None:
        """The first tick that is open and has had no reading. None before any reading."""
        if self._heard is None:
            return None
        return max(to_ticks(self._newest_ns, self._patience.step_ns) + 1, self._until or 0)

    def tell(self, offset_ns: int) -> None:
        """Learn how far the far end's time is ahead of the monotonic clock."""
        self._told_ns, self._was_told = offset_ns, True

    def add(self, row: Row, now: Now) -> None:
        """Take a reading that arrived at `now`."""
        time_ns = row.time_ns
        self._note_wall(now)
        if now.monotonic_ns < self._catching_up_ns:
            fresh = now.wall_ns - time_ns <= self._patience.lateness_ns
            self._catching_up_ns = 0 if fresh else now.monotonic_ns + MIN_TOLERANCE_NS
        if self._leap and time_ns >= self._leap[0].time_ns - self._margin_ns:
            self._take_leap()
        if self._fits(time_ns, now):
            if self._suspects and not self._suspects_are_a_backlog(row, now):
                self._drop_suspects()
            if self._leap and row.values.keys() & self._leap[0].values.keys():
                self._drop([self._leap[0]])
                self._leap = None
            if self._heard and time_ns > self._expected_ns(now) + self._margin_ns:
                self._take_leap()
                self._leap = row, now
            else:
                self._accept(row, now)
        elif self._takes_over(row, now):
            if not self._suspects_lead_to(row, now):
                self._drop_suspects()
            self._suspects.append(row)
            self._follow_suspects(now)
        else:
            self._suspect(row, now)

    def release(self, now: Now) -> list[Release]:
        """Return what has closed since the last call."""
        self._note_wall(now)
        if self._leap and self._leap[0].time_ns <= self._expected_ns(now) + self._margin_ns:
            self._take_leap()
        if self._suspects and self._may_be_strays() and self._has_stopped(now):
            self._follow_suspects(now)
        holds = self._patience.held and now.monotonic_ns >= self._catching_up_ns
        if holds and self.keeps_wall_time() and not self._on_wall_clock(now):
            self._follow([Row(now.wall_ns, {})], now)
        if self._heard is not None:
            until, before = self._closed(now), self._since if self._until is None else self._until
            # Fewer, larger releases spread the cost of numpy's calls, but a full frame never waits.
            size = self._patience.frame_steps
            rested = now.monotonic_ns - self._released_ns >= _RELEASE_EVERY_NS
            if until > before and (rested or until // size > before // size):
                self._released_ns = now.monotonic_ns
                self._close(until, now)
        released, self._released = self._released, []
        return released

    def finish(self, now: Now) -> list[Release]:
        """Close everything, because the readings have ended."""
        self._take_leap()
        if len(self._rivals) > len(self._suspects):
            self._swap_suspects()
        if suspects := self._suspects:
            first_ns = suspects[0].time_ns
            after_a_gap = self._newest_ns < first_ns <= now.wall_ns
            if after_a_gap or self._heard is None or suspects[-1].time_ns > first_ns:
                self._follow_suspects(now)
        self._drop_suspects()
        self._close_all(now, then_jumps=False)
        released, self._released = self._released, []
        return released

    def state(self) -> dict[str, Any]:
        return {
            "rows": [row[:] for row in self._rows],
            "suspects": [row[:] for row in self._suspects],
            "rivals": [row[:] for row in self._rivals],
            "leap": self._leap and self._leap[0][:],
            "newest_ns": None if self._heard is None else self._newest_ns,
            "on_wall_clock": self.keeps_wall_time(),
            "channel_times": self._channel_times.copy(),
            "closed": (self._since, self._until),
            **self.eras.state(),
            "was_told": self._was_told,
            "true_ns": self._heard and self._true_ns(self._heard),
        }

    def restore(self, state: dict[str, Any], now: Now) -> None:
        """Go on from `state`. The time since then is a real gap, if the wall clock is credible."""
        self._rows = [Row(*row) for row in state["rows"]]
        self._suspects, self._suspected = [Row(*row) for row in state["suspects"]], now
        self._rivals = [Row(*row) for row in state.get("rivals", ())]
        self._leap = (Row(*state["leap"]), now) if state.get("leap") else None
        self._channel_times = state["channel_times"]
        self.eras.restore(state)
        self._since, self._until = state["closed"]
        self._was_told |= state.get("was_told", False)
        self._note_wall(now)
        if state["newest_ns"] is None:
            return
        self._newest_ns, self._heard = state["newest_ns"], now
        self._began = Now(self._newest_ns, now.monotonic_ns)
        # A machine with no battery for its clock often starts in the past.
        if (true_ns := state.get("true_ns") or self._newest_ns) > now.wall_ns + self.tolerance_ns:
            self._floor_ns = true_ns - now.monotonic_ns
        if state["on_wall_clock"]:
            self._catching_up_ns = now.monotonic_ns + MIN_TOLERANCE_NS
            quiet_ns = now.wall_ns - self._newest_ns
            self._heard = Now(self._newest_ns, now.monotonic_ns - quiet_ns)
            stopped_ns = max(self._newest_ns, (self._until or 0) * self._patience.step_ns)
            off_ns = now.wall_ns - stopped_ns
            longest_ns = MAX_GAP_TICKS * self._patience.step_ns
            if self._patience.holds_for_ever:
                longest_ns = max(MAX_VOUCHED_NS, self.tolerance_ns)
            if off_ns < -self.tolerance_ns:
                # The source may have kept readings from before the wall clock fell back.
                self._heard = Now(self._newest_ns, now.monotonic_ns)
            elif off_ns > longest_ns:
                self._follow([Row(now.wall_ns, {})], now)

    def _note_wall(self, now: Now) -> None:
        self._floor_ns = max(self._floor_ns, now.wall_ns - now.monotonic_ns)

    def _agrees(self, time_ns: int, now: Now) -> bool:
        return abs(time_ns - now.wall_ns) <= self.tolerance_ns

    def _true_ns(self, now: Now) -> int:
        if self._told_ns is not None:
            return now.monotonic_ns + self._told_ns
        return max(now.wall_ns, now.monotonic_ns + self._floor_ns)

    def _is_true(self, time_ns: int, now: Now) -> bool:
        return abs(time_ns - self._true_ns(now)) <= self.tolerance_ns

    def _is_cleared(self, now: Now) -> bool:
        """Whether doubt can end. After a restart, the wall clock does not overrule the far end."""
        is_ahead = self._newest_ns - self._true_ns(now) > self.tolerance_ns // 2
        return not is_ahead and self._was_told == (self._told_ns is not None)

    def _expected_ns(self, now: Now) -> int:
        """What a sensor with a steady clock would stamp now."""
        return self._newest_ns + now.monotonic_ns - (self._heard or now).monotonic_ns

    def keeps_wall_time(self) -> bool:
        """Whether the newest stamp agreed with the wall clock when it came."""
        return self._heard is not None and self._agrees(self._newest_ns, self._heard)

    def _on_wall_clock(self, now: Now) -> bool:
        return self.keeps_wall_time() and self._agrees(self._expected_ns(now), now)

    def _fits(self, time_ns: int, now: Now) -> bool:
        slack = self.tolerance_ns
        if self._heard is None:
            return time_ns <= now.wall_ns + slack
        is_back = time_ns < self._newest_ns and self.eras.doubted_since is not None
        if is_back and self._is_true(time_ns, now):
            return time_ns >= self._expected_ns(now) - slack
        return self._newest_ns - slack <= time_ns <= self._expected_ns(now) + slack

    def _takes_over(self, row: Row, now: Now) -> bool:
        """Whether a reading that jumps to the wall clock's time is followed at once.

        It is if the wall clock has stepped, or if it is from another sensor than the wrong one.
        """
        if not self._agrees(row.time_ns, now) or self._on_wall_clock(now):
            return False
        if self.keeps_wall_time():
            return True
        is_another = not row.values.keys() <= self._channel_times.keys()
        return is_another and not _races(self._began, self._newest_ns, now)

    def _suspects_lead_to(self, row: Row, now: Now) -> bool:
        """Whether the suspects came from the same clock as `row`, and were right all along."""
        if not self._suspects:
            return False
        since_ns = row.time_ns - self._suspects[-1].time_ns
        return 0 <= since_ns <= now.monotonic_ns - self._suspected.monotonic_ns + self.tolerance_ns

    def _suspect(self, row: Row, now: Now) -> None:
        time_ns, slack = row.time_ns, self.tolerance_ns
        suspects, rivals = self._suspects, self._rivals
        if rivals and abs(time_ns - rivals[-1].time_ns) <= slack:
            self._swap_suspects()
        elif suspects and self._confirms(time_ns, now):
            self._follow_suspects(now)
            self.add(row, now)
            return
        elif (
            suspects and not suspects[0].time_ns - slack <= time_ns <= suspects[-1].time_ns + slack
        ):
            self._drop(rivals)
            self._rivals = []
            self._swap_suspects()
        if len(self._suspects) >= MAX_WAITING_ROWS:
            self._drop_suspects()
        if not self._suspects:
            self._suspected, self._against = now, 0
        self._suspects.append(row)

    def _swap_suspects(self) -> None:
        self._suspects, self._rivals = self._rivals, self._suspects
        self._suspected, self._rivalled = self._rivalled, self._suspected

    def _confirms(self, time_ns: int, now: Now) -> bool:
        """Stamps that the wall clock bears out are given up only for ones that keep coming."""
        first_ns = self._suspects[0].time_ns
        after_suspect_ns = time_ns - first_ns
        if self._heard and first_ns < self._newest_ns < time_ns:
            return False
        if self._may_be_strays():
            return after_suspect_ns > 0 and self._has_stopped(now)
        return after_suspect_ns > (self.tolerance_ns if self._on_wall_clock(now) else 0)

    def _may_be_strays(self) -> bool:
        """Whether the suspects could be lines with no time, among readings of another time."""
        return not self.keeps_wall_time() and self._agrees(
            self._suspects[0].time_ns, self._suspected
        )

    def _has_stopped(self, now: Now) -> bool:
        """Whether the readings that the suspects would replace have stopped coming."""
        quiet_ns = now.monotonic_ns - (self._heard or self._began).monotonic_ns
        return quiet_ns > (self._settling_ns if len(self._suspects) > 1 else self.tolerance_ns)

    def _suspects_are_a_backlog(self, row: Row, now: Now) -> bool:
        """Whether a reading that fits may itself be the odd one, among readings from the past."""
        suspects, self._against = self._suspects, self._against + 1
        if not self.keeps_wall_time() or suspects[-1].time_ns > row.time_ns:
            return False
        if now.monotonic_ns - self._began.monotonic_ns < _MIN_SETTLING_NS:
            return True
        first = Now(suspects[0].time_ns, self._suspected.monotonic_ns)
        return len(suspects) > self._against and (
            _races(first, suspects[-1].time_ns, now)
            or row.values.keys() <= {it for old in suspects[-_ROWS_COMPARED:] for it in old.values}
        )

    def _follow_suspects(self, now: Now) -> None:
        suspects, self._suspects = self._suspects, []
        self._drop_suspects()
        self._follow(suspects, now)

    def _drop_suspects(self) -> None:
        self._drop(self._rivals + self._suspects)
        self._rivals, self._suspects = [], []

    def _drop(self, rows: list[Row]) -> None:
        for row in rows:
            self.set_aside["clock"] += 1
            if row.time_ns < self._newest_ns:
                self._carry_over(row)

    def _take_leap(self) -> None:
        if leap := self._leap:
            self._leap = None
            self._accept(*leap)

    def _accept(self, row: Row, now: Now) -> None:
        time_ns = row.time_ns
        tick = to_ticks(time_ns, self._patience.step_ns)
        if self._heard is None:
            self._since, self._began = tick, Now(time_ns, now.monotonic_ns)
        elif time_ns - self._newest_ns > self.tolerance_ns and not self._patience.held:
            self._gap = max(self._gap, (self.next_tick or tick, tick), key=lambda it: it[1] - it[0])
        if self._heard is None or time_ns > self._newest_ns:
            self._newest_ns, self._heard = time_ns, now
            if self.eras.doubted_since is not None and self._is_cleared(now):
                self.eras.trust(tick)
        if (is_repeated := self.eras.has_sent(tick)) and self._is_true(time_ns, now):
            self._withdraw(tick, now)
            is_repeated = self.eras.has_sent(tick)
        if not row.values:
            return
        if self._until is not None and tick < self._until:
            self.set_aside["late"] += 1
            self._carry_over(row)
        elif is_repeated:
            self.set_aside["repeated"] += 1
        elif len(self._rows) >= MAX_WAITING_ROWS:
            self.set_aside["too fast"] += 1
        else:
            self._rows.append(row)
            self._channel_times.update(dict.fromkeys(row.values, time_ns))
            self._since = min(self._since, tick)

    def _carry_over(self, row: Row) -> None:
        """A reading that missed its own tick is still the value to hold from the next one."""
        times = self._channel_times
        newer = {
            channel: value
            for channel, value in row.values.items()
            if channel in self._patience.held and row.time_ns > times.get(channel, row.time_ns - 1)
        }
        if newer:
            step_ns = self._patience.step_ns
            tick = self._since if self._until is None else self._until
            self._rows.append(Row(tick * step_ns - step_ns // 2, newer))
            times.update(dict.fromkeys(newer, row.time_ns))

    def _follow(self, rows: list[Row], now: Now) -> None:
        """Go on from the time of `rows`, on the other side of a jump."""
        step_ns = self._patience.step_ns
        self._take_leap()
        rows.sort(key=_TIME)
        first_ns = rows[0].time_ns
        # A gap in readings from the past is real, and holds run into it as in a recording.
        from_the_past = not self.keeps_wall_time() and first_ns < now.wall_ns - self.tolerance_ns
        gap = from_the_past and 0 < first_ns - self._newest_ns <= MAX_GAP_TICKS * step_ns
        if self._heard is not None and not gap:
            self._close_all(now, then_jumps=True)
            doubted = self.eras.doubted_since if first_ns < self._newest_ns else None
            self.eras.jump(self._since, self._until or 0, but=self._gap)
            self._gap = (0, 0)
            if self._is_true(rows[-1].time_ns, now):
                self._withdraw(to_ticks(first_ns, step_ns), now, doubted)
            self._heard = self._until = None
            self._channel_times.clear()
        for row in rows:
            self._accept(row, now)

    def _withdraw(self, tick: int, now: Now, doubted: int | None = None) -> None:
        """Stamps are true at `tick`. Withdraw what was sent in doubt, or of ticks yet to come."""
        step_ns = self._patience.step_ns
        to_come = to_ticks(self._true_ns(now) + self.tolerance_ns // 2, step_ns)
        if doubted is not None:
            self.eras.withdraw(min(tick, max(doubted, tick - MAX_WITHDRAWN_PAST_NS // step_ns)))
        elif self.eras.has_sent_from(to_come):
            self.eras.withdraw(tick)

    def _closed(self, now: Now) -> int:
        step_ns = self._patience.step_ns
        after_newest = to_ticks(self._newest_ns, step_ns) + 1
        overdue_ns = self._expected_ns(now) - self._patience.lateness_ns
        by_clock = min(to_ticks(overdue_ns, step_ns), after_newest)
        if self._patience.held and self.keeps_wall_time():
            # A reading up to half a step into the next tick would still fill an empty one.
            by_clock = max(by_clock, to_ticks(overdue_ns - step_ns // 2, step_ns))
        elif self.keeps_wall_time():
            # The readings have stopped. Close the empty ticks that the last ones wait for.
            stopped = to_ticks(overdue_ns - self.tolerance_ns, step_ns)
            by_clock = max(by_clock, min(stopped, after_newest + self._patience.look_ahead_ticks))
        if now.monotonic_ns < self._catching_up_ns:
            by_clock = to_ticks(self._newest_ns - self._patience.lateness_ns, step_ns)
        if not self._channel_times:
            return by_clock
        return max(by_clock, to_ticks(min(self._channel_times.values()), step_ns))

    def _close(self, until: int, now: Now, *, then_jumps: bool = False) -> None:
        step_ns = self._patience.step_ns
        self._rows.sort(key=_TIME)
        closed = [row for row in self._rows if to_ticks(row.time_ns, step_ns) < until]
        self._rows = self._rows[len(closed) :]
        if self._expected_ns(now) - self._true_ns(now) > 3 * self.tolerance_ns // 4:
            past = to_ticks(self._true_ns(now) - self.tolerance_ns, step_ns)
            self.eras.doubt(max(self._since if self._until is None else self._until, past))
        self.ahead += 0 if self.eras.doubted_since is None else len(closed)
        self._until = until
        self._released.append(Release(closed, until, then_jumps, self.eras.spans()))

    def _close_all(self, now: Now, *, then_jumps: bool) -> None:
        if self._heard is not None:
            ends = [to_ticks(row.time_ns, self._patience.step_ns) + 1 for row in self._rows]
            closed = self._since if self._until is None else self._until
            self._close(max([closed, *ends]), now, then_jumps=then_jumps)


def _races(began: Now, newest_ns: int, now: Now) -> bool:
    """Whether stamps have run far faster than time since `began`, as a backlog's do."""
    return newest_ns - began.wall_ns > 2 * (now.monotonic_ns - began.monotonic_ns)
