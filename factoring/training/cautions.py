"""What a score does not show: too little evidence, labels in conflict, and useless models."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import polars as pl

from thinwire.factoring.table import FeatureTable
from thinwire.factoring.training.holdout import stretch_numbers
from thinwire.factoring.training_task import Task
from thinwire.operators.blocks import Ints

LEAST_STRETCHES = 5
"""Of a class. With fewer, whatever else differed between them predicts it just as well."""
LEAST_NUMBER_STRETCHES = 20
_TOLD_CONFLICT_SHARE = 0.001


class Evidence:
    """The stretches of one target in all of a task's rows."""

    def __init__(self, task: Task) -> None:
        self._task = task
        tables = (task.training, task.validation, task.test)
        parts = np.repeat(np.arange(len(tables)), [len(table) for table in tables])
        sites = np.concatenate([table.site_index for table in tables])
        if task.has_own_test:
            sites = np.where(parts == 2, -1 - sites, sites)
        order = np.lexsort((np.concatenate([table.ticks for table in tables]), sites))
        self._answers = np.concatenate([task.answers(table) for table in tables])[order]
        self._parts, self._stretches = parts[order], stretch_numbers(sites[order], self._answers)

    @property
    def stretches(self) -> int:
        return int(self._stretches[-1]) + 1

    @property
    def by_class(self) -> Ints:
        """How many stretches each class has."""
        firsts = self._answers[np.diff(self._stretches, prepend=-1) > 0]
        return np.bincount(firsts[firsts >= 0], minlength=len(self._task.classes or ()))

    @property
    def is_enough(self) -> bool:
        """Whether a score can tell anything: for classes, whether two have enough stretches."""
        if self._task.classes is None:
            return self.stretches >= LEAST_NUMBER_STRETCHES
        enough = self.by_class >= LEAST_STRETCHES
        return bool(enough.sum() > 1 and enough[self._answers[self._answers >= 0]].mean() > 0.5)

    @property
    def shares_stretches(self) -> bool:
        """Whether most test rows continue a stretch of the training rows."""
        known, tested = (self._stretches[self._parts == part] for part in (0, 2))
        return bool(np.isin(tested, known).mean() > 0.5)

    def cautions(self) -> Iterator[tuple[str, str]]:
        target, classes = self._task.training.pipeline.recording.target, self._task.classes
        counts = zip(classes, self.by_class, strict=True) if classes else ()
        few = [f'"{label}" has {count}' for label, count in counts if count < LEAST_STRETCHES]
        if not self.is_enough:
            wanted = f"{LEAST_STRETCHES} of each class" if classes else LEAST_NUMBER_STRETCHES
            yield (
                "cannot_tell",
                f'Cannot tell how well this model will do: "{target}" comes in only '
                f"{self.stretches} unbroken stretches{f' ({_listed(few)})' if few else ''}, so a "
                f"model can learn the occasion instead of the cause. Record at least {wanted}, on "
                "separate occasions.",
            )
            return
        if few:
            yield (
                "few_stretches",
                f"The scores of a class mean little below {LEAST_STRETCHES} unbroken stretches: "
                f"{_listed(few)}.",
            )
        if self.shares_stretches:
            yield (
                "same_stretches",
                "Most test rows continue a stretch that was trained on, so the score holds for "
                "these sites and occasions. For new ones, use --holdout site or stretch.",
            )


def conflicts(task: Task) -> dict[str, Any] | None:
    """Count the training rows that no model can get right, since their twins have another class."""
    if task.classes is None:
        return None
    rows = pl.DataFrame({"twins": _hashes(task.training), "class": task.answers(task.training)})
    counts = rows.group_by("twins", "class").len().sort("len", "class", descending=True)
    outvoted = counts.with_columns(winner=pl.col("class").first().over("twins")).filter(
        pl.col("class") != pl.col("winner")
    )
    if outvoted.is_empty():
        return {"rows": 0, "classes": []}
    pairs = outvoted.group_by("winner", "class").agg(pl.col("len").sum())
    commonest = pairs.sort("len", "winner", "class").row(-1)[:2]
    return {"rows": outvoted["len"].sum(), "classes": [task.classes[i] for i in sorted(commonest)]}


def label_cautions(task: Task, conflicting: dict[str, Any] | None) -> Iterator[tuple[str, str]]:
    """Yield the kind and text of what is doubtful about the labels."""
    if conflicting and conflicting["rows"] >= _TOLD_CONFLICT_SHARE * len(task.training):
        count, (one, other) = conflicting["rows"], conflicting["classes"]
        yield (
            "conflicting_labels",
            f"Conflicting labels: {count:,} training rows ({count / len(task.training):.1%}) have "
            f'the same features as rows of another class, most often "{one}" and "{other}". No '
            "model gets those right. Check the labels and the sensors, or add features.",
        )
    spellings = defaultdict(list)
    for label in task.classes or ():
        spellings["".join(str(label).casefold().replace("_", " ").split())].append(f'"{label}"')
    if alike := [" and ".join(own) for own in spellings.values() if len(own) > 1]:
        yield "similar_labels", f"These count as different classes: {_listed(alike)}."


def score_cautions(
    report: dict[str, Any], teacher: dict[str, Any] | None
) -> Iterator[tuple[str, str]]:
    """Yield the kind and text of a score with no bounds, and of what is no better than a guess."""
    if report["interval"] is None:
        yield (
            "cannot_tell",
            "Cannot tell how well this model will do: the test rows are all of one occasion. "
            "Record for longer, or give a longer recording with --test.",
        )
    sign, baseline = 1 if report["metric"] == "accuracy" else -1, report["baseline"]
    # Weights trade accuracy away on purpose.
    if sign * report["test"] <= sign * baseline["test"] and not report["class_weights"]:
        yield "no_better", f"The model does no better than guessing {baseline['name']}."
    scores: list[Any] = [teacher["score"], teacher["guess"]] if teacher else [None]
    if scores[0] is not None and sign * scores[0] < sign * scores[1]:
        theirs, guess = (format(it, ".1%" if sign > 0 else ".4g") for it in scores)
        yield (
            "bad_teacher",
            f"The teacher is worse than guessing: its {report['metric']} on the validation rows is "
            f"{theirs}, against {guess}. Check the order of --teacher-classes and "
            "--teacher-features and the units that it expects, or leave it out.",
        )


def _hashes(table: FeatureTable) -> pl.Series:
    return pl.DataFrame({str(i): own for i, own in enumerate(table.values.values())}).hash_rows()


def _listed(items: Iterable[str], most: int = 4) -> str:
    listed = list(items)
    return ", ".join(listed[:most]) + f" and {len(listed) - most} more" * (len(listed) > most)
