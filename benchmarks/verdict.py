"""Timing, and the table of figures against targets with which every benchmark ends."""

import sys
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NoReturn


def cpu_seconds(
    *contenders: Callable[[], object], rounds: int = 7, round_s: float = 0.05
) -> list[float]:
    """Return each contender's least CPU time for one call, after a call to warm it up.

    Contenders take turns, so that a busy moment on the machine does not fall on one alone.
    A quick one is repeated for about `round_s` in each round.
    """

    def once(contender: Callable[[], object], calls: int) -> float:
        began = time.process_time()
        for _ in range(calls):
            contender()
        return (time.process_time() - began) / calls

    for contender in contenders:
        contender()
    calls = [max(int(round_s / max(once(contender, 1), 1e-6)), 1) for contender in contenders]
    times = [list(map(once, contenders, calls)) for _ in range(rounds)]
    return [min(column) for column in zip(*times, strict=True)]


@dataclass(frozen=True)
class Figure:
    """One measured value. Without a bound it is shown for comparison only."""

    name: str
    value: float
    unit: str = ""
    at_least: float | None = None
    at_most: float | None = None

    @property
    def met(self) -> bool:
        """Whether the value is within its bounds."""
        high_enough = self.at_least is None or self.value >= self.at_least
        return high_enough and (self.at_most is None or self.value <= self.at_most)

    @property
    def target(self) -> str:
        """The bounds in words."""
        bounds = {"at least": self.at_least, "at most": self.at_most}
        return ", ".join(f"{word} {at:g}" for word, at in bounds.items() if at is not None)


def conclude(figures: Iterable[Figure]) -> NoReturn:
    """Print the figures, and exit with status 1 if one misses its target."""
    figures = list(figures)
    name_width = max(len(figure.name) for figure in figures)
    unit_width = max(len(figure.unit) for figure in figures)
    for figure in figures:
        line = f"{figure.name:<{name_width}}  {figure.value:>12,.2f} {figure.unit:<{unit_width}}"
        if figure.target:
            line += f"  {'met' if figure.met else 'MISSED':<6}  ({figure.target})"
        print(line.rstrip())
    sys.exit(0 if all(figure.met for figure in figures) else 1)
