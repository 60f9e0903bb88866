"""What every kind of model is trained on: three tables, and what is to be predicted."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import chain
from numbers import Real
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from thinwire.bundle.bundle import Bundle
from thinwire.bundle.pipeline import Pipeline, PipelineLike, load_pipeline
from thinwire.factoring.measure import frame_rows, spread
from thinwire.factoring.table import FeatureTable, feature_table, is_whole
from thinwire.factoring.training.holdout import hold_out
from thinwire.operators.blocks import Bools, Floats, Ints
from thinwire.operators.errors import UserError, suggest
from thinwire.operators.models.output import Label, plain_label
from thinwire.recordings.recording import RecordingsLike, open_recording

GOALS = ("classes", "number")
MAX_CLASSES = 256
MAX_GUESSED_CLASSES = 20

ClassWeights: TypeAlias = str | Mapping[Any, float] | None
"""Either "balanced", or the weights of some classes. The others weigh 1."""


@dataclass(frozen=True)
class Task:
    """Rows that have both a target and a reading, in three parts."""

    training: FeatureTable
    validation: FeatureTable
    test: FeatureTable
    classes: tuple[Label, ...] | None
    """The labels in the training rows. None when a number is predicted."""
    holdout: str
    left_out: dict[str, int]
    """Rows in no part, by cause."""
    seed: int = 0
    framed: FeatureTable | None = None
    """Frames of the whole recording, to measure bytes on. The parts would count too many headers,
    since their frames are cut short wherever rows are held out or have no target."""
    overlapping: FeatureTable | None = None
    """The rows between the parts."""
    has_own_test: bool = False
    """Whether the test rows are a recording of their own, which nothing may learn from."""
    class_weights: ClassWeights = None

    def weights(self, answers: NDArray[Any]) -> Floats | None:
        """Return how much each row counts, 1 on average, or None if all count the same."""
        if self.class_weights is None or self.classes is None:
            return None
        if isinstance(self.class_weights, str):
            by_class = 1 / np.bincount(answers[answers >= 0], minlength=len(self.classes)).clip(1)
        else:
            given = {plain_label(label): it for label, it in self.class_weights.items()}
            by_class = np.array([given.get(plain_label(label), 1.0) for label in self.classes])
        weights = np.append(by_class, by_class.min())[answers]
        return np.asarray(weights / weights.mean())

    def whole(self) -> "Task":
        """Return the task with every row of the recording among its training rows."""
        parts = [self.training, self.validation, self.overlapping]
        table = _merged([it for it in [*parts, *[self.test] * (not self.has_own_test)] if it])
        if self.classes is not None and not (known := self.answers(table) >= 0).all():
            table = table.take(known)
        return replace(self, training=table)

    def sampled(self, most: int) -> "Task":
        """Return the task with about `most` training rows, unless that would save little."""
        if len(self.training) <= 2 * most:
            return self

        def sample(table: FeatureTable, most: int) -> FeatureTable:
            rows = spread(len(table), most)
            if self.classes is not None:
                rows = np.union1d(rows, np.unique(self.answers(table), return_index=True)[1])
            return table.take(rows)

        training, validation = sample(self.training, most), sample(self.validation, most // 4)
        return replace(self, training=training, validation=validation)

    def answers(self, table: FeatureTable) -> NDArray[Any]:
        """Return each row's number, or its index in `classes`, or -1 if it is not one of them."""
        assert table.target is not None
        if self.classes is None:
            return table.target
        labels, index = _labels(table)
        known = {label: place for place, label in enumerate(self.classes)}
        return np.array([known.get(label, -1) for label in labels], np.int64)[index]

    def amended(self, report: dict[str, Any], tested: Bundle) -> dict[str, Any]:
        """Return the scores as this kind of task tells them, given the bundle that they are of."""
        return report

    def matrix(self, table: FeatureTable) -> NDArray[np.float32]:
        """Return the (rows, features) of a table, with infinities made finite."""
        matrix = np.empty((len(table), len(table.values)), np.float32, order="F")
        edge = 1e30
        for column, values in zip(matrix.T, table.values.values(), strict=True):
            np.clip(values, -edge, edge, out=column, casting="same_kind")
        return matrix


class Trained(Bundle):
    """A bundle that can fit its model to other rows, with all that it chose on validation rows."""

    def __init__(
        self, bundle: Bundle, again: Callable[[Task], Bundle], starts_anew: bool = True
    ) -> None:
        """Unless it `starts_anew`, what `again` gives has also learnt from this bundle's rows."""
        super().__init__(bundle.pipeline, bundle.parts, bundle.cloud)
        self.again, self.starts_anew = again, starts_anew


def prepare_task(
    pipeline: PipelineLike,
    recordings: RecordingsLike,
    *,
    test: RecordingsLike | None = None,
    holdout: str = "auto",
    predict: str | None = None,
    class_weights: ClassWeights = None,
    seed: int = 0,
) -> Task:
    """Compute the features, hold rows out, and learn any normalisation from the rest."""
    pipeline = load_pipeline(pipeline)
    if pipeline.recording.target is None:
        raise UserError(
            f"{pipeline.origin}: recording.target: missing. Name the column to predict, "
            'as in target = "activity", or learn without one with --model anomaly.'
        )
    table = feature_table(pipeline, recordings, learn=False)
    if not any(table.owners.values()):
        raise UserError(f"{pipeline.origin}: no device computes a feature. List some in [window].")
    left_out = dict.fromkeys(("no_target", "no_reading"), 0)
    rows = _usable_rows(table, recordings, left_out)
    labelled = replace(table, values={}).take(rows)
    has_classes = _has_classes(labelled, predict)
    classes = _labels(labelled)[1] if has_classes else None
    parts = hold_out(table, rows, classes, by=holdout, with_test=test is None, seed=seed)

    table = table.normalised(parts.training)
    training, validation, tested, overlapping, framed = _share_out(
        table, parts.training, parts.validation, parts.test, parts.overlapping, frame_rows(table)
    )
    if test is not None:
        tested = feature_table(pipeline, test, like=training)
        tested = tested.take(_usable_rows(tested, test, left_out))
    names = tuple(_labels(training)[0]) if has_classes else None
    if names is not None and len(names) < 2:
        raise UserError(
            f'the target "{pipeline.recording.target}" is "{names[0]}" in every training row, so '
            "there is nothing to learn. Record the other cases too."
        )
    left_out["overlapping"] = len(overlapping)
    task = Task(
        *(training, validation, tested, names, parts.way, left_out, seed, framed, overlapping),
        has_own_test=test is not None,
        class_weights=_checked_weights(class_weights, names),
    )
    if names and (task.answers(task.validation) < 0).all():
        raise UserError(
            "no class of the validation rows is among the training rows. Use --holdout time, or "
            "record each class for longer and at more sites."
        )
    return task


def weights_by_target(
    table: FeatureTable, predict: Mapping[str, str | None], weights: ClassWeights
) -> dict[str, ClassWeights]:
    """Give each of several targets the weights of the classes that it has, and a number none."""
    classes: dict[str, list[Label]] = {}
    for target, goal in predict.items():
        own = replace(table.aimed_at(target), values={})
        assert own.target is not None
        own = own.take(np.isfinite(own.target))
        classes[target] = _labels(own)[0] if _has_classes(own, goal) else []
    if not (every := tuple(dict.fromkeys(chain(*classes.values())))):
        raise UserError("--class-weights: every target is a number. Leave the option out.")
    checked = _checked_weights(weights, every)

    def share(labels: list[Label]) -> ClassWeights:
        if not isinstance(checked, Mapping):
            return checked if labels else None
        known = set(map(plain_label, labels))
        return {label: it for label, it in checked.items() if plain_label(label) in known} or None

    return {target: share(labels) for target, labels in classes.items()}


def _checked_weights(weights: ClassWeights, classes: tuple[Label, ...] | None) -> ClassWeights:
    if weights is None or (weights == "balanced" and classes):
        return weights
    if classes is None:
        raise UserError("--class-weights: the target is a number. Leave the option out.")
    if not isinstance(weights, Mapping):
        raise UserError(
            f'--class-weights: expected "balanced", or weights such as {classes[-1]}=10; '
            f"got {weights!r}."
        )
    known = {plain_label(label): str(label) for label in classes}
    for label, weight in weights.items():
        if plain_label(label) not in known:
            names = [*known.values()]
            hint = suggest(str(label), names) or f" There are {', '.join(names[:20])}."
            raise UserError(f'--class-weights: there is no class "{label}".{hint}')
        if not isinstance(weight, Real) or not 1e-6 <= float(weight) <= 1e6:
            raise UserError(
                f'--class-weights: expected a number from 1e-6 to 1e6 for "{label}", '
                f"got {weight!r}."
            )
    return {str(label): float(weight) for label, weight in weights.items()}


def _merged(tables: list[FeatureTable]) -> FeatureTable:
    """Put parts of one table together again, in site and time order."""
    sites = np.concatenate([table.site_index for table in tables])
    ticks = np.concatenate([table.ticks for table in tables])
    first, order = tables[0], np.lexsort((ticks, sites))

    def joined(columns: Iterable[Any]) -> Any:
        return np.concatenate(list(columns))[order]

    return replace(
        first,
        site_index=sites[order],
        ticks=ticks[order],
        values={name: joined(it.values[name] for it in tables) for name in first.values},
        present={name: joined(it.present[name] for it in tables) for name in first.present},
        target=joined(it.target for it in tables),
    )


def _share_out(table: FeatureTable, *parts: Ints) -> list[FeatureTable]:
    """Take rows, emptying the table device by device so that it is never held twice."""
    names, bare = list(table.values), replace(table, values={})
    taken: list[dict[str, Floats]] = [{} for _ in parts]
    for name in sorted(names, key=lambda name: table.owners[name] or ""):
        column = table.values.pop(name)
        for values, rows in zip(taken, parts, strict=True):
            values[name] = column[rows]
    return [
        replace(bare.take(rows), values={name: values[name] for name in names})
        for values, rows in zip(taken, parts, strict=True)
    ]


def _usable_rows(table: FeatureTable, source: RecordingsLike, left_out: dict[str, int]) -> Ints:
    if table.target is None:
        raise no_target_column(table.pipeline, source)
    has_target = np.isfinite(table.target)
    has_reading: Bools = np.logical_or.reduce(list(table.present.values()))
    left_out["no_target"] += int((~has_target).sum())
    left_out["no_reading"] += int((has_target & ~has_reading).sum())
    rows = np.flatnonzero(has_target & has_reading)
    if not len(rows):
        target = table.pipeline.recording.target
        raise UserError(
            f'no tick has both a reading and a value of "{target}". If the target is recorded '
            f'less often than the channels, give it a hold under [channels."{target}"].'
        )
    return rows


def no_target_column(pipeline: Pipeline, source: RecordingsLike) -> UserError:
    target = str(pipeline.recording.target)
    with open_recording(source, pipeline.recording, pipeline.step_ns) as recording:
        hint = suggest(target, recording.columns)
    return UserError(
        f'{pipeline.origin}: recording.target: the recording has no column "{target}".{hint}'
    )


def _has_classes(table: FeatureTable, predict: str | None) -> bool:
    assert table.target is not None
    target, is_text = table.pipeline.recording.target, table.target_categories is not None
    count = len(np.unique(table.target))
    if predict is None:
        has_classes = is_text or (count <= MAX_GUESSED_CLASSES and is_whole(table.target))
    elif predict in GOALS:
        has_classes = predict == "classes"
    else:
        raise UserError(f'predict: expected {" or ".join(GOALS)}, got "{predict}".')
    if is_text and not has_classes:
        raise UserError(f'the target "{target}" holds text, so it cannot be predicted as a number.')
    if has_classes and count > MAX_CLASSES:
        raise UserError(
            f'the target "{target}" has {count:,} different values; expected at most {MAX_CLASSES} '
            "classes. Check that it is the right column."
        )
    return has_classes


def _labels(table: FeatureTable) -> tuple[list[Label], Ints]:
    """Return the distinct targets as a user spells them, and each row's index among them."""
    assert table.target is not None
    values, index = np.unique(table.target, return_inverse=True)
    if table.target_categories is not None:
        names = [*table.target_categories, ""]
        return [names[int(value)] for value in values], index
    return (values.astype(np.int64) if is_whole(values) else values).tolist(), index
