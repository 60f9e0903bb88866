"""The readings that wait for their ticks to close, and when each tick does.

A tick closes when every channel has moved past it, or `lateness_ns` after its end. Ticks with
no reading close by the clock only if there are values to hold and stamps agree with the wall
clock: readings that are piped in from the past may simply not have been written yet.
"""

from operator import attrgetter
from typing import Any, NamedTuple

from thinwire.operators.features.ticks import to_ticks
from thinwire.operators.live.clocks import Now, Stamps
from thinwire.operators.live.patience import MAX_WAITING_ROWS, MIN_TOLERANCE_NS, Patience

_CLOSE_EVERY_NS = 100_000_000
BY_TIME = attrgetter("time_ns")


class Row(NamedTuple):
    """One reading: values by the index of their channel. None is a sensor that has gone."""

    time_ns: int
    values: dict[int, float | None]


class OpenTicks:
    """One device's reorder buffer. It believes every stamp that it is given."""

    def __init__(self, patience: Patience, stamps: Stamps) -> None:
        self._patience = patience
        self._stamps = stamps
        self._rows: list[Row] = []
        self.channel_times: dict[int, int] = {}
        """The latest stamp of each channel."""
        self.since = 0
        """The first tick since the last step of the clock."""
        self.until: int | None = None
        """Ticks from that one up to this have closed. None if none has."""
        self._closed_ns = 0
        self._catching_up_ns = 0
        """Until then, a source that was restarted with the device may still bring old readings."""

    @property
    def first(self) -> int:
        """The first tick that is open."""
        return self.since if self.until is None else self.until

    @property
    def end(self) -> int:
        """The tick after all that have closed or have a reading."""
        step_ns = self._patience.step_ns
        return max([self.first, *(to_ticks(row.time_ns, step_ns) + 1 for row in self._rows)])

    def has_closed(self, tick: int) -> bool:
        return self.until is not None and tick < self.until

    def add(self, row: Row, tick: int) -> bool:
        """Keep a reading of an open tick, and return whether there was room."""
        if len(self._rows) >= MAX_WAITING_ROWS:
            return False
        self._rows.append(row)
        self.channel_times.update(dict.fromkeys(row.values, row.time_ns))
        self.since = min(self.since, tick)
        return True

    def carry_over(self, row: Row) -> None:
        """A reading that missed its own tick is still the value to hold from the next one."""
        times = self.channel_times
        newer = {
            channel: value
            for channel, value in row.values.items()
            if channel in self._patience.held and row.time_ns > times.get(channel, row.time_ns - 1)
        }
        if newer:
            step_ns = self._patience.step_ns
            self._rows.append(Row(self.first * step_ns - step_ns // 2, newer))
            times.update(dict.fromkeys(newer, row.time_ns))

    def let_catch_up(self, now: Now) -> None:
        """Close no tick by the clock for a while."""
        self._catching_up_ns = now.monotonic_ns + MIN_TOLERANCE_NS

    def is_catching_up(self, now: Now) -> bool:
        return now.monotonic_ns < self._catching_up_ns

    def note_arrival(self, time_ns: int, now: Now) -> None:
        """A source catches up for as long as its readings are old."""
        if self.is_catching_up(now):
            if now.wall_ns - time_ns <= self._patience.lateness_ns:
                self._catching_up_ns = 0
            else:
                self.let_catch_up(now)

    def take_due(self, now: Now) -> int | None:
        """Return the tick up to which the caller is to `close` now, if any."""
        until, first, size = self._closable(now), self.first, self._patience.frame_steps
        # Fewer, larger lots spread the cost of numpy's calls, but a full frame never waits.
        rested = now.monotonic_ns - self._closed_ns >= _CLOSE_EVERY_NS
        if until > first and (rested or until // size > first // size):
            self._closed_ns = now.monotonic_ns
            return until
        return None

    def close(self, until: int) -> list[Row]:
        """Close the ticks before `until`, and return their readings in time order."""
        step_ns = self._patience.step_ns
        self._rows.sort(key=BY_TIME)
        closed = [row for row in self._rows if to_ticks(row.time_ns, step_ns) < until]
        self._rows, self.until = self._rows[len(closed) :], until
        return closed

    def reopen(self) -> None:
        """Forget what has closed, because the clock has stepped."""
        self.until = None
        self.channel_times.clear()

    def state(self) -> dict[str, Any]:
        return {
            "rows": [row[:] for row in self._rows],
            "channel_times": self.channel_times.copy(),
            "closed": (self.since, self.until),
        }

    def restore(self, state: dict[str, Any]) -> None:
        self._rows = [Row(*row) for row in state["rows"]]
        self.channel_times = state["channel_times"]
        self.since, self.until = state["closed"]

    def _closable(self, now: Now) -> int:
        patience, stamps, step_ns = self._patience, self._stamps, self._patience.step_ns
        after_newest = to_ticks(stamps.newest_ns, step_ns) + 1
        overdue_ns = stamps.expected_ns(now) - patience.lateness_ns
        by_clock = min(to_ticks(overdue_ns, step_ns), after_newest)
        if self.is_catching_up(now):
            by_clock = to_ticks(stamps.newest_ns - patience.lateness_ns, step_ns)
        elif patience.held and stamps.kept_wall_time():
            # A reading up to half a step into the next tick would still fill an empty one.
            by_clock = max(by_clock, to_ticks(overdue_ns - step_ns // 2, step_ns))
        elif stamps.kept_wall_time():
            # The readings have stopped. Close the empty ticks that the last ones wait for.
            stopped = to_ticks(overdue_ns - patience.tolerance_ns, step_ns)
            by_clock = max(by_clock, min(stopped, after_newest + patience.look_ahead_ticks))
        if not self.channel_times:
            return by_clock
        return max(by_clock, to_ticks(min(self.channel_times.values()), step_ns))
