"""From a head's raw scores to predictions, and from predictions to a score."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from thinwire.operators.blocks import Floats, Ints
from thinwire.operators.models.calibration import Fold
from thinwire.operators.models.interfaces import Outcome

Label: TypeAlias = str | int | float | bool
Scores: TypeAlias = NDArray[np.floating[Any]]
Link: TypeAlias = Literal[
    "identity", "exp", "sigmoid", "softplus", "square", "softmax", "shared_sigmoid", "margin"
]


@dataclass(frozen=True)
class Output:
    """What a model's raw scores mean.

    A regressor predicts its one score through `link`. A classifier's link gives probabilities:
    `identity` where the scores are that already, `shared_sigmoid` for sigmoids scaled to add up
    to one, and `margin` where the model has none. One score for two classes is the second's.

    A detector's first raw score, through `link`, is its `score`, which is higher for stranger
    readings. It predicts true, an outlier, where that is above `boundary`.
    """

    classes: tuple[Label, ...] | None = None
    """The model's own labels. None for a regressor."""
    link: Link = "identity"
    scale: float = 1.0
    """Multiplies the scores before the link."""
    boundary: float = 0.0
    """A single score above this gives the second of two classes."""
    by_probability: bool = False
    """Choose the class by probability, which rounding can tie where the scores differ."""
    detects: bool = False
    votes: bool = False
    """The scores are the probabilities, and then a vote for each class, which alone decides."""
    folds: tuple[Fold, ...] | None = None
    """Calibrations of what `link` gives, each for its share of the scores. They are averaged."""
    cutoff: float | None = None
    """Of two classes, `cutoff_class` is chosen where its probability is at least this."""
    cutoff_class: int = 1
    name: str = ""
    """The target's, if it is one of several."""
    devices: tuple[str, ...] | None = None
    """If a detector's other raw scores are `Outcome.contributors`, the names that they index."""

    @classmethod
    def detector(cls, threshold: float, link: Link = "identity", scale: float = 1.0) -> "Output":
        """Return the output of an outlier detector. `threshold` is in the units of its `score`."""
        return cls((False, True), link, scale, threshold, detects=True)

    @property
    def each(self) -> tuple["Output", ...]:
        """The output of each target."""
        return (self,)

    def parted(self, scores: Scores) -> list[Scores]:
        """Return each target's raw scores."""
        return [scores]

    def column(self, kind: str = "prediction") -> str:
        """Return the name of one of the target's columns."""
        return f"{self.name}_{kind}" if self.name else kind

    @property
    def has_probabilities(self) -> bool:
        """Whether outcomes carry probabilities."""
        gives_them = self.link != "margin" or self.folds is not None
        return self.classes is not None and gives_them and not self.detects

    @property
    def figure_names(self) -> list[str]:
        """The columns that follow `prediction`, one for each row of `Outcome.figures`."""
        if self.detects:
            return [self.column("score")]
        return [self.column(f"p_{it}") for it in self.classes or () if self.has_probabilities]

    def outcome(self, scores: Scores) -> Outcome:
        """Turn (outputs, ticks) scores into predictions. A tick's result depends on it alone."""
        scores = np.ascontiguousarray(scores)
        if self.votes:
            chances, votes = np.split(scores, 2)
            outcome = Outcome(_first_largest(votes), chances)
        else:
            outcome = self._calibrated(scores, self.folds) if self.folds else self._linked(scores)
        if self.cutoff is None or outcome.probabilities is None:
            return outcome
        reached = outcome.probabilities[self.cutoff_class] >= self.cutoff
        return Outcome((reached == self.cutoff_class).astype(np.intp), outcome.probabilities)

    def name_lists(self, outcome: Outcome) -> dict[str, tuple[list[list[str]], Ints]]:
        """Return the columns after the figures: their distinct lists, and which each tick has."""
        if self.devices is None:
            return {}
        lists: list[list[str]] = [[]]
        which = np.zeros(len(outcome.prediction), np.int64)
        if (indices := outcome.contributors) is not None:
            keys = np.ravel_multi_index(tuple(indices + 1), [len(self.devices) + 1] * len(indices))
            _, firsts, which = np.unique(keys, return_index=True, return_inverse=True)
            lists = [[self.devices[it] for it in own if it >= 0] for own in indices.T[firsts]]
        return {self.column("contributors"): (lists, which)}

    def labels(self, prediction: NDArray[Any]) -> NDArray[Any]:
        """Return an outcome's predictions as the model's own labels or numbers."""
        return prediction if self.classes is None else np.array(self.classes)[prediction]

    def _calibrated(self, scores: Scores, folds: tuple[Fold, ...]) -> Outcome:
        total = np.zeros((len(self.classes or ()), scores.shape[1]))
        for fold, own in zip(folds, np.split(scores, len(folds)), strict=True):
            chances = None if self.link == "margin" else self._linked(own).probabilities
            given = (own if chances is None else chances).astype(np.float64)
            with np.errstate(over="ignore"):
                total += _shares(fold.apply(given, are_probabilities=chances is not None))
        total /= len(folds)
        return Outcome(_first_largest(total), total)

    def _linked(self, scores: Scores) -> Outcome:
        with np.errstate(over="ignore", invalid="ignore"):
            linked = _through(self.link, scores if self.scale == 1 else scores * self.scale)
        if self.classes is None:
            return Outcome(linked[0], None)
        if self.detects:
            named = None if self.devices is None else scores[1:].astype(np.int64)
            outliers = (linked[0] > self.boundary).astype(np.intp)
            return Outcome(outliers, None, score=linked[0], contributors=named)
        binary = len(scores) < len(self.classes)
        if binary:
            linked = np.concatenate([1 - linked, linked])
        if binary and not self.by_probability:
            chosen = (scores[0] > self.boundary).astype(np.intp)
        else:
            chosen = _first_largest(linked if self.by_probability else scores)
        return Outcome(chosen, linked if self.has_probabilities else None)


def by_target(output: Output, facts: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Return facts about each target as reports hold them: several go under `targets`."""
    if len(facts) == 1:
        return facts[0]
    return {"targets": {it.name: own for it, own in zip(output.each, facts, strict=True)}}


def add_facts(report: dict[str, Any], facts: dict[str, Any]) -> None:
    """Add to a report, keeping what else it says of each target."""
    for name, own in facts.get("targets", {}).items():
        report.setdefault("targets", {}).setdefault(name, {}).update(own)
    report.update({key: it for key, it in facts.items() if key != "targets"})


def _through(link: Link, scores: Scores) -> Scores:
    if link == "exp":
        return np.exp(scores)
    if link == "sigmoid":
        return np.asarray(1 / (1 + np.exp(-scores)))
    if link == "softplus":
        return np.asarray(np.logaddexp(0, scores))
    if link == "square":
        return scores * np.abs(scores)
    if link == "softmax":
        shifted = scores - scores.max(axis=0)
        return _shares(np.exp(shifted, out=shifted))
    if link == "shared_sigmoid":
        return _shares(_through("sigmoid", scores))
    return scores


def _shares(weights: Scores) -> Scores:
    # numpy adds up a lone column in another order, so the last bit would depend on batching.
    weights /= weights.cumsum(axis=0)[-1] if weights.shape[1] == 1 else weights.sum(axis=0)
    return weights


def _first_largest(values: Scores) -> NDArray[np.intp]:
    """`argmax(axis=0)`, which would transpose a large block, in passes along whole rows."""
    count, ticks = values.shape
    if ticks < 256:
        return np.asarray(values.argmax(axis=0))
    rank = np.arange(count - 1, -1, -1, dtype=np.min_scalar_type(count))[:, None]
    best = ((values == values.max(axis=0)) * rank).max(axis=0)
    chosen: NDArray[np.intp] = count - 1 - best.astype(np.intp)
    return chosen


class Scorer:
    """Accuracy or RMSE against a target, gathered a block at a time."""

    def __init__(self, output: Output) -> None:
        self._classes = output.classes
        self._index = {plain_label(label): i for i, label in enumerate(output.classes or ())}
        self._index |= {label: i for i, label in enumerate(output.classes or ())}
        self._rows = 0
        self._total = 0.0
        self._reason: str | None = None

    def add(
        self, prediction: NDArray[Any], target: Floats, categories: Sequence[str] | None = None
    ) -> None:
        """Count an outcome's predictions. NaN is no target; text is an index into `categories`."""
        known = ~np.isnan(target)
        prediction, target = prediction[known], target[known]
        if self._reason or not len(target):
            return
        self._rows += len(target)
        if self._classes is not None:
            self._total += int((prediction == self.class_indices(target, categories)).sum())
        elif categories is None:
            self._total += float(np.square(prediction - target).sum())
        else:
            self._reason = "the target is text, but the model predicts numbers."

    def result(self) -> dict[str, Any]:
        """Return `metric` ("accuracy" or "rmse"), `value`, `rows` and `reason`.

        Where there is no score, `value` is None and `reason` says why.
        """
        reason = self._reason or (None if self._rows else "no predicted row has a target.")
        mean = self._total / max(self._rows, 1)
        metric, value = ("rmse", mean**0.5) if self._classes is None else ("accuracy", mean)
        if reason:
            return {"metric": metric, "value": None, "rows": 0, "reason": reason}
        return {"metric": metric, "value": value, "rows": self._rows, "reason": None}

    def class_indices(self, target: Floats, categories: Sequence[str] | None) -> NDArray[np.intp]:
        """Return each target's place among the classes, or -1."""
        values, inverse = np.unique(target, return_inverse=True)
        labels: list[Label] = values.tolist()
        if categories is not None:
            names = [*categories, "(unseen)"]
            labels = [names[min(int(value), len(categories))] for value in values]
        indices = [
            self._index.get(label, self._index.get(plain_label(label), -1)) for label in labels
        ]
        if -1 in indices:
            stranger = labels[indices.index(-1)]
            shown = f'"{stranger}"' if isinstance(stranger, str) else f"{stranger:.15g}"
            classes = [str(label) for label in self._classes or ()]
            listed = ", ".join(classes if len(classes) <= 5 else [*classes[:3], "...", classes[-1]])
            self._reason = (
                f"the target has the value {shown}, which is not one of the model's classes "
                f"({listed}). If the model numbers its classes, name them with split --classes."
            )
        return np.array(indices)[inverse]


def plain_label(label: Label) -> Label:
    """Make 1, 1.0, "1", True and "true" the same label, since files spell them all."""
    if not isinstance(label, str):
        return label
    with suppress(ValueError):
        return float(label)
    return {"true": 1.0, "false": 0.0}.get(label.casefold(), label)
