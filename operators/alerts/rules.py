"""What a rule asks of one prediction, and for how long."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from math import inf
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from thinwire.operators.models.output import Label, plain_label

CLEAR, NEITHER, RAISE, UNKNOWN = range(4)
"""The marks that a rule gives a tick. `NEITHER` lies between its limit and what clears it."""
QUIET_SITE, QUIET_DEVICE, QUIET_CHANNEL = QUIET = ("quiet_site", "quiet_device", "quiet_channel")

Verdict: TypeAlias = tuple[bytes, tuple[str, ...], tuple[str, ...]]
"""All that alerts need of a prediction: each rule's mark, and its missing devices and channels."""
Subject: TypeAlias = tuple[str, str]
"""A rule's name, and the device or channel that it is about, or else ""."""


class Holds(NamedTuple):
    """For how long ticks must agree before an alert is raised, cleared or unknown."""

    raise_ns: int
    clear_ns: int
    unknown_ns: int


@dataclass(frozen=True)
class Limits:
    """Raises outside `below` and `above`, and clears between `clear_above` and `clear_below`."""

    above: float = inf
    below: float = -inf
    clear_below: float = inf
    clear_above: float = -inf

    def marks(self, values: NDArray[Any], classes: Sequence[Label] | None) -> NDArray[np.uint8]:
        if classes is not None:
            numbers = map(plain_label, classes)
            values = np.array([np.nan if isinstance(it, str) else it for it in numbers])[values]
        marks = np.full(len(values), NEITHER, np.uint8)
        with np.errstate(over="ignore"):
            marks[(values <= self.clear_below) & (values >= self.clear_above)] = CLEAR
            marks[(values > self.above) | (values < self.below)] = RAISE
        marks[np.isnan(values)] = UNKNOWN
        return marks


@dataclass(frozen=True)
class Among:
    """Raises on some classes, or if `negated` on all others. Any other class clears."""

    labels: tuple[Label, ...]
    negated: bool = False

    def marks(self, values: NDArray[Any], classes: Sequence[Label] | None) -> NDArray[np.uint8]:
        labels = set(map(plain_label, self.labels))
        named = [plain_label(it) in labels for it in classes or ()]
        # A later model may not know the class, and must not clear the alert for that reason.
        if not any(named):
            return np.full(len(values), UNKNOWN, np.uint8)
        marks = [CLEAR if it == self.negated else RAISE for it in named]
        chosen: NDArray[np.uint8] = np.array(marks, np.uint8)[values]
        return chosen


@dataclass(frozen=True)
class Rule:
    """A test of one column of the predictions."""

    name: str
    column: str
    test: Limits | Among
    needs: tuple[str, ...] | None = None
    """The devices and channels without which it cannot judge a tick. None is all."""

    def lacks(self, missing: Sequence[str], lacking: Sequence[str]) -> bool:
        """Whether it needs one of these devices or channels."""
        return any(self.needs is None or it in self.needs for it in (*missing, *lacking))


@dataclass(frozen=True)
class Rules:
    """The rules of one file."""

    own: tuple[Rule, ...]
    holds: Mapping[str, Holds]
    """By name, for each of `own` and each of `QUIET` that is on."""
    hop_ns: int
    owners: Mapping[str, str] = field(default_factory=dict)
    """The device of each channel."""
    severities: Mapping[str, str] = field(default_factory=dict)
    retired: frozenset[str] = frozenset()
    """Sites that get no alerts."""

    @property
    def meaning(self) -> str:
        """Text that differs between rules that could judge the same ticks differently."""
        return repr((self.own, sorted(self.holds.items()), self.hop_ns))

    @property
    def standing(self) -> list[Subject]:
        """The subjects that every site has. Devices and channels come up only when they lack."""
        return [(name, "") for name in self.holds if name not in (QUIET_DEVICE, QUIET_CHANNEL)]

    def marks(self, verdict: Verdict | None, pending: Sequence[Subject]) -> dict[Subject, int]:
        """Mark a prediction, or with None its absence, for `pending` and whatever it concerns."""
        if verdict is None:
            marks = dict.fromkeys([*pending, *self.standing], UNKNOWN)
            return marks | ({(QUIET_SITE, ""): RAISE} if QUIET_SITE in self.holds else {})
        own, missing, lacking = verdict
        marks = {
            it: UNKNOWN if it[0] == QUIET_CHANNEL and self.owners.get(it[1]) in missing else CLEAR
            for it in pending
        }
        for rule, mark in zip(self.own, own, strict=True):
            marks[rule.name, ""] = mark
        for name, sources in ((QUIET_DEVICE, missing), (QUIET_CHANNEL, lacking)):
            for source in sources if name in self.holds else ():
                marks[name, source] = RAISE
        return marks
