"""Readings whose stamps jumped, held back until later ones show what they are.

They are bad stamps, to be set aside, if the readings from before the jump go on. They are a step
of the clock, to be followed, if they go on themselves.
"""

from collections.abc import Callable
from typing import Any

from thinwire.operators.live.clocks import Now, Stamps, races
from thinwire.operators.live.open_ticks import Row
from thinwire.operators.live.patience import MAX_WAITING_ROWS, Patience

_MIN_SETTLING_NS = 2 * 10**9
_ROWS_COMPARED = 64


class Suspects:
    """One device's suspects, which agree with each other. Those that it gives up go to `drop`."""

    def __init__(
        self, patience: Patience, stamps: Stamps, drop: Callable[[list[Row]], None]
    ) -> None:
        self._stamps = stamps
        self._drop = drop
        self._tolerance_ns = patience.tolerance_ns
        self._settling_ns = max(_MIN_SETTLING_NS, 3 * patience.step_ns // 2)
        self.rows: list[Row] = []
        self._rivals: list[Row] = []
        """Suspects that disagree with those. Either lot may be the odd one."""
        self._came = self._rivals_came = Now(0, 0)
        """When the first of each lot came."""
        self._against = 0
        """How many readings have fitted since."""

    def add(self, row: Row, now: Now) -> None:
        """Hold back a reading, with the lot that it agrees with or as a new one."""
        time_ns, rows, slack = row.time_ns, self.rows, self._tolerance_ns
        if self._is_a_rival(time_ns):
            self._swap()
        elif rows and not rows[0].time_ns - slack <= time_ns <= rows[-1].time_ns + slack:
            self._drop(self._rivals)
            self._rivals = []
            self._swap()
        if len(self.rows) >= MAX_WAITING_ROWS:
            self.drop()
        if not self.rows:
            self._came, self._against = now, 0
        self.rows.append(row)

    def take(self) -> list[Row]:
        """Return the suspects, which were right, and give up their rivals."""
        rows, self.rows = self.rows, []
        self.drop()
        return rows

    def drop(self) -> None:
        """Give them all up."""
        self._drop(self._rivals + self.rows)
        self._rivals, self.rows = [], []

    def note_fitting(self, row: Row, now: Now) -> None:
        """Give them up for a reading that fits, unless that may itself be the odd one."""
        if self.rows:
            self._against += 1
            if not self._are_a_backlog(row, now):
                self.drop()

    def lead_to(self, row: Row, now: Now) -> bool:
        """Whether they came from the same clock as `row`, and were right all along."""
        if not self.rows:
            return False
        since_ns = row.time_ns - self.rows[-1].time_ns
        return 0 <= since_ns <= now.monotonic_ns - self._came.monotonic_ns + self._tolerance_ns

    def are_confirmed_by(self, time_ns: int, now: Now) -> bool:
        """Stamps that the wall clock bears out are given up only for ones that keep coming."""
        if not self.rows or self._is_a_rival(time_ns):
            return False
        stamps, first_ns = self._stamps, self.rows[0].time_ns
        if stamps.heard and first_ns < stamps.newest_ns < time_ns:
            return False
        if self._may_be_strays():
            return time_ns > first_ns and self._others_have_stopped(now)
        return time_ns - first_ns > (self._tolerance_ns if stamps.keep_wall_time(now) else 0)

    def have_outlasted(self, now: Now) -> bool:
        """Whether they keep the wall clock's time, and the readings of another have stopped."""
        return bool(self.rows) and self._may_be_strays() and self._others_have_stopped(now)

    def win_at_the_end(self, now: Now) -> bool:
        """Whether the larger lot is to be followed, when no more readings will come to decide."""
        if len(self._rivals) > len(self.rows):
            self._swap()
        if not self.rows:
            return False
        first_ns = self.rows[0].time_ns
        after_a_gap = self._stamps.newest_ns < first_ns <= now.wall_ns
        return after_a_gap or self._stamps.heard is None or self.rows[-1].time_ns > first_ns

    def state(self) -> dict[str, Any]:
        return {
            "suspects": [row[:] for row in self.rows],
            "rivals": [row[:] for row in self._rivals],
        }

    def restore(self, state: dict[str, Any], now: Now) -> None:
        self.rows, self._came = [Row(*row) for row in state["suspects"]], now
        self._rivals = [Row(*row) for row in state.get("rivals", ())]

    def _is_a_rival(self, time_ns: int) -> bool:
        return bool(self._rivals) and abs(time_ns - self._rivals[-1].time_ns) <= self._tolerance_ns

    def _swap(self) -> None:
        self.rows, self._rivals = self._rivals, self.rows
        self._came, self._rivals_came = self._rivals_came, self._came

    def _may_be_strays(self) -> bool:
        """Whether they could be lines with no time, among readings of another time."""
        stamps = self._stamps
        return not stamps.kept_wall_time() and stamps.is_wall_time(self.rows[0].time_ns, self._came)

    def _others_have_stopped(self, now: Now) -> bool:
        """Whether the readings that they would replace have stopped coming."""
        quiet_ns = now.monotonic_ns - (self._stamps.heard or self._stamps.began).monotonic_ns
        return quiet_ns > (self._settling_ns if len(self.rows) > 1 else self._tolerance_ns)

    def _are_a_backlog(self, fitting: Row, now: Now) -> bool:
        """Whether they are readings from the past, among which `fitting` is the odd one."""
        rows, stamps = self.rows, self._stamps
        if not stamps.kept_wall_time() or rows[-1].time_ns > fitting.time_ns:
            return False
        if now.monotonic_ns - stamps.began.monotonic_ns < _MIN_SETTLING_NS:
            return True
        first = Now(rows[0].time_ns, self._came.monotonic_ns)
        return len(rows) > self._against and (
            races(first, rows[-1].time_ns, now)
            or fitting.values.keys() <= {it for old in rows[-_ROWS_COMPARED:] for it in old.values}
        )
