"""Live readings on their way to a device's ticks: judged by the clock, and put in order.

Stamps are judged against the monotonic clock. A stamp that jumps is held back until later
readings show whether it was a bad stamp, which is set aside, or a step of the clock, which is
followed. Ticks that were already sent are never sent again.

A tick closes when every channel has moved past it, or `lateness_ns` after its end. Ticks with
no reading close by the clock only if there are values to hold and stamps agree with the wall
clock: readings that are piped in from the past may simply not have been written yet.
"""

from collections import Counter
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, NamedTuple

from thinwire.operators.features.ticks import to_ticks

MIN_TOLERANCE_NS = 10 * 10**9
MAX_WAITING_ROWS = 200_000
MAX_GAP_TICKS = 100_000
"""A longer gap is taken for a step of the clock, so that no hold runs through it."""
MAX_VOUCHED_NS = 600 * 10**9
"""A device that was off for longer does not say that its sensors stayed as they were."""
_RELEASE_EVERY_NS = 100_000_000
_RANGES_KEPT = 32
_ERA_NS = 20 * 365 * 86_400 * 10**9
"""A step back by more is a clock that has lost the date, not one that has been put right."""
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


@dataclass(frozen=True, slots=True)
class Patience:
    """How a device judges time."""

    step_ns: int
    lateness_ns: int
    max_ahead_ns: int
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
        self._tolerance_ns = max(MIN_TOLERANCE_NS, 3 * patience.step_ns, 2 * patience.lateness_ns)
        self._rows: list[Row] = []
        self._suspects: list[Row] = []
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
        self._sent: list[tuple[int, int]] = []
        """Ticks that were closed before a step of the clock."""
        self.set_aside: Counter[str] = Counter()

    @property
    def next_tick(self) -> int | None:
        """The first tick that is open and has had no reading. None before any reading."""
        if self._heard is None:
            return None
        return max(to_ticks(self._newest_ns, self._patience.step_ns) + 1, self._until or 0)

    def add(self, row: Row, now: Now) -> None:
        """Take a reading that arrived at `now`."""
        suspects = self._suspects
        if now.monotonic_ns < self._catching_up_ns:
            fresh = now.wall_ns - row.time_ns <= self._patience.lateness_ns
            self._catching_up_ns = 0 if fresh else now.monotonic_ns + MIN_TOLERANCE_NS
        if self._fits(row.time_ns, now):
            self._drop_suspects()
            self._accept(row, now)
        elif self._agrees(row.time_ns, now) and not self._on_wall_clock(now):
            self._drop_suspects()
            self._follow([row], now)
        elif suspects and self._confirms(row.time_ns - suspects[0].time_ns, now):
            self._suspects = []
            self._follow(suspects, now)
            self.add(row, now)
        else:
            disagrees = suspects and row.time_ns < suspects[0].time_ns - self._tolerance_ns
            if disagrees or len(suspects) >= MAX_WAITING_ROWS:
                self._drop_suspects()
            self._suspects.append(row)

    def release(self, now: Now) -> list[Release]:
        """Return what has closed since the last call."""
        if self._patience.held and self.keeps_wall_time() and not self._on_wall_clock(now):
            self._follow([Row(now.wall_ns, {})], now)
        if self._heard is not None:
            until, before = self._closed(now), self._since if self._until is None else self._until
            # Fewer, larger releases spread the cost of numpy's calls, but a full frame never waits.
            size = self._patience.frame_steps
            rested = now.monotonic_ns - self._released_ns >= _RELEASE_EVERY_NS
            if until > before and (rested or until // size > before // size):
                self._released_ns = now.monotonic_ns
                self._close(until)
        released, self._released = self._released, []
        return released

    def finish(self, now: Now) -> list[Release]:
        """Close everything, because the readings have ended."""
        suspects = self._suspects
        if suspects:
            first_ns = suspects[0].time_ns
            after_a_gap = self._newest_ns < first_ns <= now.wall_ns
            if after_a_gap or self._heard is None or suspects[-1].time_ns > first_ns:
                self._suspects = []
                self._follow(suspects, now)
        self._drop_suspects()
        self._close_all(then_jumps=False)
        released, self._released = self._released, []
        return released

    def state(self) -> dict[str, Any]:
        return {
            "rows": [row[:] for row in self._rows],
            "suspects": [row[:] for row in self._suspects],
            "newest_ns": None if self._heard is None else self._newest_ns,
            "on_wall_clock": self.keeps_wall_time(),
            "channel_times": self._channel_times.copy(),
            "closed": (self._since, self._until),
            "sent": self._sent.copy(),
        }

    def restore(self, state: dict[str, Any], now: Now) -> None:
        """Go on from `state`. The time since then is a real gap, if the wall clock is credible."""
        self._rows = [Row(*row) for row in state["rows"]]
        self._suspects = [Row(*row) for row in state["suspects"]]
        self._channel_times, self._sent = state["channel_times"], state["sent"]
        self._since, self._until = state["closed"]
        if state["newest_ns"] is None:
            return
        self._newest_ns, self._heard = state["newest_ns"], now
        if state["on_wall_clock"]:
            self._catching_up_ns = now.monotonic_ns + MIN_TOLERANCE_NS
            quiet_ns = now.wall_ns - self._newest_ns
            self._heard = Now(self._newest_ns, now.monotonic_ns - quiet_ns)
            stopped_ns = max(self._newest_ns, (self._until or 0) * self._patience.step_ns)
            off_ns = now.wall_ns - stopped_ns
            longest_ns = MAX_GAP_TICKS * self._patience.step_ns
            if self._patience.holds_for_ever:
                longest_ns = max(MAX_VOUCHED_NS, self._tolerance_ns)
            if not -self._tolerance_ns <= off_ns <= longest_ns:
                self._follow([Row(now.wall_ns, {})], now)

    def _agrees(self, time_ns: int, now: Now) -> bool:
        return abs(time_ns - now.wall_ns) <= self._tolerance_ns

    def _expected_ns(self, now: Now) -> int:
        """What a sensor with a steady clock would stamp now."""
        return self._newest_ns + now.monotonic_ns - (self._heard or now).monotonic_ns

    def keeps_wall_time(self) -> bool:
        """Whether the newest stamp agreed with the wall clock when it came."""
        return self._heard is not None and self._agrees(self._newest_ns, self._heard)

    def _on_wall_clock(self, now: Now) -> bool:
        return self.keeps_wall_time() and self._agrees(self._expected_ns(now), now)

    def _fits(self, time_ns: int, now: Now) -> bool:
        slack = self._tolerance_ns
        if self._heard is None:
            return time_ns <= now.wall_ns + slack
        return self._newest_ns - slack <= time_ns <= self._expected_ns(now) + slack

    def _confirms(self, after_suspect_ns: int, now: Now) -> bool:
        """Stamps that the wall clock bears out are given up only for ones that keep coming."""
        return after_suspect_ns > (self._tolerance_ns if self._on_wall_clock(now) else 0)

    def _drop_suspects(self) -> None:
        for row in self._suspects:
            self.set_aside["clock"] += 1
            if row.time_ns < self._newest_ns:
                self._carry_over(row)
        self._suspects = []

    def _accept(self, row: Row, now: Now) -> None:
        time_ns = row.time_ns
        tick = to_ticks(time_ns, self._patience.step_ns)
        if self._heard is None:
            self._since = tick
        if self._heard is None or time_ns > self._newest_ns:
            self._newest_ns, self._heard = time_ns, now
        if not row.values:
            return
        if self._until is not None and tick < self._until:
            self.set_aside["late"] += 1
            self._carry_over(row)
        elif any(start <= tick < stop for start, stop in self._sent):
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
        rows.sort(key=_TIME)
        first_ns = rows[0].time_ns
        # A gap in readings from the past is real, and holds run into it as in a recording.
        from_the_past = not self.keeps_wall_time() and first_ns < now.wall_ns - self._tolerance_ns
        gap = from_the_past and 0 < first_ns - self._newest_ns <= MAX_GAP_TICKS * step_ns
        if self._heard is not None and not gap:
            self._close_all(then_jumps=True)
            # The cloud sets aside frames from too far ahead, so their ticks are still to send.
            limit = to_ticks(first_ns + self._patience.max_ahead_ns, step_ns)
            sent = [*self._sent, (self._since, self._until or 0)][-_RANGES_KEPT:]
            absurd = to_ticks(first_ns + _ERA_NS, step_ns)
            self._sent = [(start, stop) for start, stop in sent if not limit < start < absurd]
            self._heard = self._until = None
            self._channel_times.clear()
        for row in rows:
            self._accept(row, now)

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
            stopped = to_ticks(overdue_ns - self._tolerance_ns, step_ns)
            by_clock = max(by_clock, min(stopped, after_newest + self._patience.look_ahead_ticks))
        if now.monotonic_ns < self._catching_up_ns:
            by_clock = to_ticks(self._newest_ns - self._patience.lateness_ns, step_ns)
        if not self._channel_times:
            return by_clock
        return max(by_clock, to_ticks(min(self._channel_times.values()), step_ns))

    def _close(self, until: int, *, then_jumps: bool = False) -> None:
        step_ns = self._patience.step_ns
        self._rows.sort(key=_TIME)
        closed = [row for row in self._rows if to_ticks(row.time_ns, step_ns) < until]
        self._rows = self._rows[len(closed) :]
        self._until = until
        self._released.append(Release(closed, until, then_jumps))

    def _close_all(self, *, then_jumps: bool) -> None:
        if self._heard is not None:
            ends = [to_ticks(row.time_ns, self._patience.step_ns) + 1 for row in self._rows]
            closed = self._since if self._until is None else self._until
            self._close(max([closed, *ends]), then_jumps=then_jumps)
