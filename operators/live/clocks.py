"""The clocks that a device compares: its own two, the far end's, and that of its stamps.

The *true time* is the far end's, once a receipt has told it. Until then it is the wall clock's,
leaving out any step back, since a clock that steps back may as well have gone wrong as been put
right.
"""

from typing import NamedTuple


class Now(NamedTuple):
    """One moment on both clocks."""

    wall_ns: int
    monotonic_ns: int


class TrueTime:
    """The best that a device knows of what the time really is."""

    def __init__(self, tolerance_ns: int) -> None:
        self._tolerance_ns = tolerance_ns
        self._told_ns: int | None = None
        """The far end's time less the monotonic clock's."""
        self._floor_ns = -(2**63)
        """The same for the wall clock, at the highest that it has been."""
        self.was_told = False
        """Whether the far end has ever told it, before a restart or since."""

    def tell(self, offset_ns: int) -> None:
        """Learn how far the far end's time is ahead of the monotonic clock."""
        self._told_ns, self.was_told = offset_ns, True

    def note_wall(self, now: Now) -> None:
        self._floor_ns = max(self._floor_ns, now.wall_ns - now.monotonic_ns)

    def recall(self, true_ns: int, now: Now) -> None:
        """Learn that it was `true_ns` before a restart."""
        # A machine with no battery for its clock often starts in the past.
        if true_ns > now.wall_ns + self._tolerance_ns:
            self._floor_ns = true_ns - now.monotonic_ns

    def at(self, now: Now) -> int:
        if self._told_ns is not None:
            return now.monotonic_ns + self._told_ns
        return max(now.wall_ns, now.monotonic_ns + self._floor_ns)

    def agrees(self, time_ns: int, now: Now) -> bool:
        return abs(time_ns - self.at(now)) <= self._tolerance_ns

    def clears(self, time_ns: int, now: Now) -> bool:
        """Whether a stamp ends doubt. After a restart, the wall clock cannot overrule a far end."""
        is_ahead = time_ns - self.at(now) > self._tolerance_ns // 2
        return not is_ahead and self.was_told == (self._told_ns is not None)


class Stamps:
    """The sensors' clock, as the stamps that have been accepted show it."""

    def __init__(self, tolerance_ns: int) -> None:
        self._tolerance_ns = tolerance_ns
        self.newest_ns = 0
        self.heard: Now | None = None
        """When the newest came. None until there is one, and again after a step of the clock."""
        self.began = Now(0, 0)
        """The first stamp since the last step of the clock, and when it came."""

    def note(self, time_ns: int, now: Now) -> bool:
        """Take an accepted stamp, and return whether it is the newest."""
        if self.heard is None:
            self.began = Now(time_ns, now.monotonic_ns)
        elif time_ns <= self.newest_ns:
            return False
        self.newest_ns, self.heard = time_ns, now
        return True

    def expected_ns(self, now: Now) -> int:
        """What a sensor with a steady clock would stamp now."""
        return self.newest_ns + now.monotonic_ns - (self.heard or now).monotonic_ns

    def is_wall_time(self, time_ns: int, now: Now) -> bool:
        return abs(time_ns - now.wall_ns) <= self._tolerance_ns

    def kept_wall_time(self) -> bool:
        """Whether the newest stamp agreed with the wall clock when it came."""
        return self.heard is not None and self.is_wall_time(self.newest_ns, self.heard)

    def keep_wall_time(self, now: Now) -> bool:
        """Whether it did, and the wall clock has not stepped since."""
        return self.kept_wall_time() and self.is_wall_time(self.expected_ns(now), now)


def races(began: Now, newest_ns: int, now: Now) -> bool:
    """Whether stamps have run far faster than time since `began`, as a backlog's do."""
    return newest_ns - began.wall_ns > 2 * (now.monotonic_ns - began.monotonic_ns)
