"""How many downlinks each device may have, counted so that a restart adds none."""

from math import inf

from thinwire.runtime.counters import Counters
from thinwire.runtime.store import DamagedState, DiskError, Store

DAY_S = 86_400
DOWNLINKS_A_DAY = 10
_PREFIX = "downlinks/"


def routine_downlinks(a_day: int) -> int:
    """Return how many of a day's downlinks go at even intervals. The rest are for recovery."""
    return a_day - min(a_day // 4, 2)


class Budget:
    """Allows each device `a_day` downlinks in any 24 hours. Times are seconds since 1970."""

    def __init__(self, store: Store, counters: Counters, a_day: int = DOWNLINKS_A_DAY) -> None:
        self._store, self._counters = store, counters
        self._interval_s = DAY_S / routine_downlinks(a_day)
        self._most_early = a_day - routine_downlinks(a_day)
        self._times_s: dict[str, list[float]] = {it: store.get(it) for it in store.names(_PREFIX)}
        """Of each device's latest downlink, and then of those that went early."""

    def spend(self, eui: str, now_s: float, *, is_urgent: bool) -> bool:
        """Return whether a downlink may go now, and if so count it."""
        name = _PREFIX + eui
        # A clock that has been set back must not hold receipts up until it gets there again.
        self._times_s[name] = [min(it, now_s) for it in self._times_s.get(name, [-inf])]
        latest_s, *early_s = self._times_s[name]
        early_s = [it for it in early_s if now_s - it < DAY_S]
        if now_s - latest_s < self._interval_s:
            if not is_urgent or len(early_s) >= self._most_early:
                return False
            early_s.append(now_s)
        self._times_s[name] = [now_s, *early_s]
        try:
            self._store.put(name, self._times_s[name])
        except (DiskError, DamagedState) as error:
            self._counters.problem("state", str(error))
        else:
            self._counters.problem("state", None)
        return True
