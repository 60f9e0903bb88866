"""From a site's verdicts, in the order of time, to episodes."""

from collections.abc import Iterable
from typing import NamedTuple, TypeAlias

from thinwire.operators.alerts.rules import CLEAR, RAISE, UNKNOWN, Rules, Subject, Verdict

FIRING, NOT_KNOWN, OK = "firing", "unknown", "ok"

Latch: TypeAlias = tuple[int | None, int, int | None, int]
"""When an alert was raised, for how long ticks have called for the opposite, when it became
unknown, and for how long ticks have been unknown short of that."""
Latches: TypeAlias = tuple[int | None, dict[Subject, Latch]]
"""The time that they have reached, and each latch that is not idle."""
Stretch: TypeAlias = tuple[int, int, int, Verdict]
"""A start and a stop in nanoseconds, and the revision and verdict of every tick between."""
IDLE: Latch = (None, 0, None, 0)


class Episode(NamedTuple):
    """A time for which an alert was firing, or unknown. It can be both at once."""

    rule: str
    source: str
    state: str
    start_ns: int
    end_ns: int | None
    """The first tick that is not part of it. None while it lasts."""


def follow(
    rules: Rules, before: Latches, stretches: Iterable[Stretch]
) -> tuple[Latches, list[Episode]]:
    """Return the latches after some stretches, and the episodes that ended in them."""
    at_ns, latches = before[0], before[1].copy()
    ended: list[Episode] = []
    for start_ns, stop_ns, _, verdict in stretches:
        if at_ns is not None and at_ns < start_ns:
            _step(rules, latches, None, at_ns, start_ns, ended)
        _step(rules, latches, verdict, start_ns, at_ns := stop_ns, ended)
    return (at_ns, latches), ended


def lasting(rules: Rules, after: Latches, overdue_ns: int) -> list[Episode]:
    """Return the episodes that have not ended, when no prediction came for `overdue_ns` more."""
    at_ns, latches = after[0], after[1].copy()
    if overdue_ns and at_ns is not None:
        _step(rules, latches, None, at_ns, at_ns + overdue_ns, [])
    return [
        Episode(*subject, state, start_ns, None)
        for subject, (raised_ns, _, unknown_ns, _) in latches.items()
        for state, start_ns in ((FIRING, raised_ns), (NOT_KNOWN, unknown_ns))
        if start_ns is not None
    ]


def _step(
    rules: Rules,
    latches: dict[Subject, Latch],
    verdict: Verdict | None,
    start_ns: int,
    stop_ns: int,
    ended: list[Episode],
) -> None:
    def tick_after(wanted_ns: int) -> int:
        """The tick that completes so much time, counting from `start_ns`."""
        return start_ns + max(wanted_ns - 1, 0) // rules.hop_ns * rules.hop_ns

    for subject, mark in rules.marks(verdict, list(latches)).items():
        raised_ns, held_ns, unknown_ns, lacked_ns = latches.pop(subject, IDLE)
        holds = rules.holds[subject[0]]
        if mark == UNKNOWN:
            if (
                unknown_ns is None
                and (due_ns := tick_after(holds.unknown_ns - lacked_ns)) < stop_ns
            ):
                # A device or channel has no alert that could be unknown until one is raised.
                unknown_ns = None if subject[1] and raised_ns is None else due_ns
                held_ns = lacked_ns = 0
            elif unknown_ns is None:
                lacked_ns += stop_ns - start_ns
        else:
            if unknown_ns is not None:
                ended.append(Episode(*subject, NOT_KNOWN, unknown_ns, start_ns))
            unknown_ns, lacked_ns = None, 0
            turns, hold_ns = (
                (RAISE, holds.raise_ns) if raised_ns is None else (CLEAR, holds.clear_ns)
            )
            if mark != turns:
                held_ns = 0
            elif (due_ns := tick_after(hold_ns - held_ns)) >= stop_ns:
                held_ns += stop_ns - start_ns
            elif raised_ns is None:
                raised_ns, held_ns = due_ns, 0
            else:
                ended.append(Episode(*subject, FIRING, raised_ns, due_ns))
                raised_ns, held_ns = None, 0
        if (latch := (raised_ns, held_ns, unknown_ns, lacked_ns)) != IDLE:
            latches[subject] = latch
