"""What a join assumes of devices that send on change, and when it takes that back.

An input may be a gateway. Its *previews* are runs in which some devices are already assumed.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from thinwire.operators.blocks import Evidence, Run
from thinwire.operators.join.timeline import Lease, Segment, Timeline

_ASSUMED = int(Evidence.ASSUMED)
_CARRIED_ON = bytes.maketrans(
    bytes([Evidence.PRESENT, Evidence.ABSENT]), bytes([Evidence.ASSUMED, Evidence.SILENT])
)


def may_be_assumed(run: Run) -> bool:
    """Whether a run's last tick may stand for those after it."""
    return run.holds and _ASSUMED in run.evidence.translate(_CARRIED_ON)


def as_assumed(run: Run, start: int, stop: int) -> Run:
    """Return a run's last tick as it stands for later ones."""
    last, evidence = run.between(run.stop - 1, run.stop), run.evidence.translate(_CARRIED_ON)
    return last._replace(start=start, stop=stop, evidence=evidence, era=0)


@dataclass(frozen=True, slots=True)
class Timing:
    """How long a join waits, and what it may assume."""

    wait_s: float
    hop_s: float = 0.0
    lease_ticks: int = 0
    """How many ticks a device that sends on change may stay quiet for."""


@dataclass(frozen=True, slots=True)
class Leases:
    """The rules of leases, applied to the timelines of one join."""

    timing: Timing
    silences: Sequence[Run]
    cover: Callable[[str, int, int], list[Segment]]
    """Returns the segments that make up some ticks of a site."""
    schedule: Callable[[Segment, float], None]
    """Has a segment emitted once its wait is over."""

    def renew(
        self, name: str, site: Timeline, slot: int, run: Run, now: float, since: float
    ) -> float:
        """Start an input's lease at the end of its run, and return when that first needs a look."""
        old = site.leases.get(slot)
        last = run.between(run.stop - 1, run.stop) if may_be_assumed(run) else None
        if old and (run.stop < old.start or (run.stop == old.start and run.holds)):
            # A gateway may say more of the same tick, as its inputs are heard.
            if last and old.last and run.stop == old.start:
                old.last = max(last, old.last, key=lambda it: sum(it.evidence))
            return math.inf
        lease = site.leases[slot] = Lease(run.stop, last, since, run.stop, run.stop)
        if old:
            if _ASSUMED in run.evidence:
                self._fill(name, slot, old, run.start, now)
            else:
                # A frame is missing in between, so nothing says that those ticks were unchanged.
                self._withdraw(name, slot, old.start, min(run.start, old.assumed_to), now)
            lease.assumed_to = max(lease.start, old.assumed_to)
        return self._wake_time(lease)

    def advance(self, name: str, site: Timeline, now: float) -> None:
        """Open the ticks that have come by each lease's clock, and end those that have lapsed."""
        timing = self.timing
        for slot, lease in list(site.leases.items()):
            passed = min(int((now - lease.since) / timing.hop_s), timing.lease_ticks)
            if lease.last and lease.start + passed > lease.opened_to:
                for segment in self.cover(name, lease.opened_to, lease.start + passed):
                    if segment.runs is not None and not any(segment.runs):
                        self.schedule(segment, now)
                lease.opened_to = lease.start + passed
            if now >= self._lapse_time(lease):
                self._withdraw(name, slot, lease.start, lease.assumed_to, now)
                del site.leases[slot]

    def assume(self, site: Timeline, start: int, stop: int) -> None:
        """Fill in some ticks of the inputs that are quiet with the last that they sent."""
        for slot, lease in site.leases.items():
            first, end = max(start, lease.start), min(stop, lease.start + self.timing.lease_ticks)
            if lease.last is None or first >= end:
                continue
            assumed = as_assumed(lease.last, first, end)
            lease.assumed_to = max(lease.assumed_to, end)
            for segment in site.cover(first, end):
                runs = segment.runs
                if runs and ((old := runs[slot]) is None or _ASSUMED in old.evidence):
                    runs[slot] = assumed

    def wake_time(self, site: Timeline) -> float:
        """When a site's leases next need a look."""
        return min(map(self._wake_time, site.leases.values()), default=math.inf)

    def _fill(self, name: str, slot: int, lease: Lease, stop: int, now: float) -> None:
        """Assume the ticks before a preview that are not yet, as their lease is ending."""
        stop = min(stop, lease.start + self.timing.lease_ticks)
        if lease.last is None or stop <= lease.start:
            return
        for segment in self.cover(name, lease.start, stop):
            if segment.runs and segment.runs[slot] is None:
                segment.runs[slot] = as_assumed(lease.last, lease.start, stop)
                self.schedule(segment, now)

    def _withdraw(self, name: str, slot: int, start: int, stop: int, now: float) -> None:
        for segment in self.cover(name, start, stop) if start < stop else ():
            if segment.runs and (old := segment.runs[slot]) and _ASSUMED in old.evidence:
                segment.runs[slot] = self.silences[slot]
                self.schedule(segment, now)

    def _lapse_time(self, lease: Lease) -> float:
        timing = self.timing
        return lease.since + (timing.lease_ticks + 1) * timing.hop_s + timing.wait_s

    def _wake_time(self, lease: Lease) -> float:
        opened = lease.opened_to - lease.start
        if lease.last and opened < self.timing.lease_ticks:
            return lease.since + (opened + 1) * self.timing.hop_s
        return self._lapse_time(lease)
