"""How far live predictions, which assume quiet devices unchanged, are from the final ones."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from thinwire.operators.blocks import Floats, Ints
from thinwire.operators.models.output import Output, by_target


def differences(output: Output, live: NDArray[Any], final: NDArray[Any]) -> Floats:
    """Return for each tick 1 if the labels differ, or for numbers the squared difference."""
    if output.classes is None:
        return np.asarray(np.square(live - final), np.float64)
    return np.asarray(live != final, np.float64)


def error_of(output: Output, mean_difference: float) -> float:
    """Turn a mean of `differences` into the units of the pipeline's `tolerance`."""
    return mean_difference if output.classes else mean_difference**0.5


class LiveError:
    """Compares predictions a block at a time."""

    def __init__(self, output: Output) -> None:
        self._output = output
        self.ticks = 0
        self.total = 0.0
        """The sum of `differences`."""
        self._final: Ints = np.zeros(len(output.classes or ()), np.int64)
        self._recalled = self._final.copy()

    def add(self, live: NDArray[Any], final: NDArray[Any]) -> None:
        self.ticks += len(final)
        self.total += float(differences(self._output, live, final).sum())
        if classes := len(self._final):
            live, final = live.astype(np.intp), final.astype(np.intp)
            self._final += np.bincount(final, minlength=classes)
            self._recalled += np.bincount(final[live == final], minlength=classes)

    @property
    def error(self) -> float | None:
        """The share of labels that differed, or the RMS difference. None before any tick."""
        return error_of(self._output, self.total / self.ticks) if self.ticks else None

    @property
    def recall(self) -> dict[str, float]:
        """For each class that was ever final, the share of its ticks that had it live."""
        counts = zip(self._output.classes or (), self._recalled, self._final, strict=True)
        return {str(label): float(right / rows) for label, right, rows in counts if rows}

    def summary(self) -> dict[str, Any]:
        return {"live_error": self.error, "live_recall": self.recall}


class LiveErrors:
    """A `LiveError` for each target."""

    def __init__(self, output: Output) -> None:
        self._output = output
        self.targets = [it.name for it in output.each]
        self.each = [LiveError(it) for it in output.each]

    def add(self, live: NDArray[Any], final: NDArray[Any]) -> None:
        for error, *own in zip(self.each, np.atleast_2d(live), np.atleast_2d(final), strict=True):
            error.add(*own)

    def summary(self) -> dict[str, Any]:
        return by_target(self._output, [it.summary() for it in self.each])
