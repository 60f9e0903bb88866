"""What a job has done and what it has set aside, for its log, its metrics and its summary."""

import logging
import time
from collections import Counter
from typing import Any

LOG_EVERY_S = 60.0
MAX_SOURCES = 1000

log = logging.getLogger(__name__)


class Counters:
    """Counts that only rise, levels that vary, and the problems that make a job unhealthy."""

    def __init__(self, *, quiet: bool = False) -> None:
        self._quiet = quiet
        self.counts: Counter[str] = Counter()
        self.levels: dict[str, float] = {}
        self.labelled: dict[str, dict[tuple[tuple[str, str], ...], float]] = {}
        """Levels by name, and then by the names and values of their labels."""
        self.aside: Counter[tuple[str, str]] = Counter()
        """By cause and by where it came from."""
        self.lost: Counter[str] = Counter()
        """By cause, the part of `aside` that was sound and is gone for good."""
        self.has_unsaved = False
        """Whether something would be lost if the process ended now."""
        self.problems: dict[str, str] = {}
        self.alive_at = time.monotonic()
        self._quiet_until: dict[str, float] = {}

    def set_aside(self, cause: str, source: str, detail: str, count: int = 1) -> None:
        """Count something that was dropped, and log each cause at a limited rate."""
        known = (cause, source) in self.aside or len(self.aside) < MAX_SOURCES
        self.aside[cause, source if known else "other"] += count
        if self._may_log(cause):
            total = self.by_cause()[cause]
            log.warning("%s: set aside (%s, %d so far): %s", source, cause, total, detail)

    def lose(self, cause: str, source: str, detail: str, count: int = 1) -> None:
        """Set aside something sound that the job had taken in, which bad input is not.

        From then on the job is unhealthy, and it does not exit 0.
        """
        self.set_aside(cause, source, detail, count)
        self.lost[cause] += count
        self.problem(f"lost {cause}", f"{source}: lost {self.lost[cause]:,} ({cause}): {detail}")

    def problem(self, subject: str, description: str | None) -> None:
        """Say what is wrong with `subject`, or with None that nothing is."""
        if description is None:
            self.problems.pop(subject, None)
        else:
            self.problems[subject] = description

    def note_step(self) -> None:
        """Note that the job is not stuck."""
        self.alive_at = time.monotonic()

    def warn(self, subject: str, description: str) -> None:
        """Log at a limited rate for each subject."""
        if self._may_log(subject):
            log.warning("%s", description)

    def by_cause(self) -> dict[str, int]:
        causes: Counter[str] = Counter()
        for (cause, _), count in list(self.aside.items()):
            causes[cause] += count
        return dict(causes)

    def summary(self) -> dict[str, Any]:
        """Return the counts as plain values."""
        sources: dict[str, dict[str, int]] = {}
        for (cause, source), count in self.aside.items():
            sources.setdefault(source, {})[cause] = count
        aside = {"set_aside": self.by_cause(), "set_aside_by": sources, "lost": dict(self.lost)}
        return {**self.counts, **self.levels, **aside}

    def _may_log(self, subject: str) -> bool:
        now = time.monotonic()
        if self._quiet or now < self._quiet_until.get(subject, now):
            return False
        self._quiet_until[subject] = now + LOG_EVERY_S
        return True
