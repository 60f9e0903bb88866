"""The model that a student imitates.

Whatever it came from, a teacher is held and saved as a bundle of its own: versioned, with no
pickle, and with the definitions of its features. It is not meant to be deployed, since its devices
would send all that they have.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from os import PathLike
from pathlib import Path

import numpy as np

from thinwire.bundle import archive
from thinwire.bundle.bundle import Bundle, BundleLike, Part, load_bundle
from thinwire.factoring.importers.binding import bind, with_meaning
from thinwire.factoring.importers.estimator import OnnxModel, Whole
from thinwire.factoring.importers.model_files import load_model
from thinwire.factoring.measure import spread, with_past
from thinwire.factoring.neural.monolith import MEASURED_ROWS
from thinwire.factoring.split import split_bound
from thinwire.factoring.splitting.assemble import assemble
from thinwire.factoring.splitting.whole import WholeModel
from thinwire.factoring.table import FeatureTable
from thinwire.operators.blocks import Floats
from thinwire.operators.errors import UserError, suggest
from thinwire.operators.models.output import Label, Output, plain_label

_LEAST_PROBABILITY = 1e-6
_CHUNK_VALUES = 1 << 22


def read_teacher(
    source: object,
    table: FeatureTable,
    *,
    allow_pickle: bool = False,
    features: Sequence[str] | None = None,
    classes: Sequence[Label] | None = None,
    task_classes: Sequence[Label] | None = None,
) -> Bundle:
    """Turn a user's model, in memory or in a file, into a teacher over the features of `table`.

    It may be anything that `split` reads, or a bundle. `features` and `classes` give
    the names that the model lacks, in its own order.
    """
    with _blaming(source):
        model = (
            _opened(Path(source), allow_pickle) if isinstance(source, str | PathLike) else source
        )
        some = table.take(spread(len(table), 5 * MEASURED_ROWS))
        goal = "number" if task_classes is None else "classes"
        if isinstance(model, Bundle) and len(model.cloud.output.each) > 1:
            raise _several_targets()
        teacher = model if isinstance(model, Bundle) else _as_bundle(model, some, features, goal)
        if classes is not None:
            teacher = _renamed(teacher, classes)
        soft_labels(teacher, some.take(slice(1)), task_classes)
    return teacher


def soft_labels(
    teacher: BundleLike, table: FeatureTable, classes: Sequence[Label] | None
) -> Floats:
    """Return the teacher's (rows, classes) log-probabilities, or its (rows, 1) numbers.

    `classes` are the student's, in its order, or None if it predicts a number. The table needs no
    target, and may have been normalised by other rows than the teacher's.
    """
    teacher = load_bundle(teacher)
    output = teacher.cloud.output
    places = _class_places(output, classes)
    parts = [part for part in teacher.parts.values() if part.encoder]
    step = max(_CHUNK_VALUES // len(table.values), 256)
    labels = []
    for start in range(0, len(table), step):
        rows = np.arange(start, min(start + step, len(table)))
        some, chosen = with_past(teacher, table, rows)
        values = {name: own for part in parts for name, own in _as_known(part, some).items()}
        stacked = teacher.with_history(teacher.partials(values), some.site_index, some.ticks)
        scores = teacher.scores(stacked[:, chosen], some.ticks[chosen])
        if classes is None:
            labels.append(output.outcome(scores).prediction[None])
        else:
            labels.append(_log_probabilities(output, scores, places))
    result: Floats = np.concatenate(labels, axis=1, dtype=np.float64).T
    if not np.isfinite(result).all():
        raise UserError("the teacher's answer is not a finite number for some rows.")
    return result


def _as_bundle(
    model: object, table: FeatureTable, names: Sequence[str] | None, goal: str
) -> Bundle:
    if isinstance(model := with_meaning(model, table, None, None), OnnxModel):
        model = replace(model, predict=goal)
    bound = bind(model, table, names)
    table, estimator = bound.widen(table), bound.estimator
    if len(estimator.output.each) > 1:
        raise _several_targets()
    if not isinstance(estimator.core, Whole):
        return split_bound(table, bound, estimator.output)
    table = table.take(slice(MEASURED_ROWS))
    whole = WholeModel(bound, estimator.core, np.stack([table.values[it] for it in bound.names]))
    pieces, head = whole.factor(bound.by_owner(table), as_floats=True)
    return assemble(table, pieces, head, estimator.output, estimator.description)


def _several_targets() -> UserError:
    return UserError("it predicts several targets, and a teacher is for one. Give that one's own.")


def _opened(path: Path, allow_pickle: bool) -> object:
    try:
        with path.open("rb") as file:
            start = file.read(len(archive.MAGIC))
    except OSError as error:
        raise UserError(f'{error.strerror}. Give a model\'s file, or "auto".') from error
    return load_bundle(path) if start == archive.MAGIC else load_model(path, allow_pickle)


@contextmanager
def _blaming(source: object) -> Iterator[None]:
    """Name the teacher in what is said about it, and its options rather than those of `split`."""
    try:
        yield
    except UserError as error:
        said = (
            str(error).removeprefix(f"{source}: ").replace("--feature-names", "--teacher-features")
        )
        where = f"--teacher {source}" if isinstance(source, str | PathLike) else "--teacher"
        said = said.replace("feature_names=", "teacher_features=")
        raise UserError(f"{where}: {said}") from error.__cause__


def _renamed(teacher: Bundle, classes: Sequence[Label]) -> Bundle:
    output = teacher.cloud.output
    names = tuple(np.array(classes).tolist())
    if not len(output.classes or ()) == len(names) == len(set(names)):
        raise UserError(
            f"--teacher-classes: expected {len(output.classes or ())} different names, in the "
            f"order of its classes, got {len(set(names))} in a list of {len(names)}."
        )
    cloud = replace(teacher.cloud, output=replace(output, classes=names))
    return Bundle(teacher.pipeline, teacher.parts, cloud)


def _class_places(output: Output, classes: Sequence[Label] | None) -> list[int]:
    """Return where the teacher has each of the student's classes."""
    if (output.classes is None) != (classes is None):
        theirs, ours = ("a number", "classes") if classes else ("classes", "a number")
        raise UserError(
            f"it predicts {theirs}, and the target is taken as {ours}. Check the target, or "
            "choose with --predict."
        )
    known = {plain_label(label): i for i, label in enumerate(output.classes or ())}
    for label in classes or ():
        if plain_label(label) not in known:
            listed = ", ".join(map(str, (output.classes or ())[:5])) + ", ..." * (len(known) > 5)
            raise UserError(
                f'the target has the class "{label}", and the teacher has only {listed}. If it '
                "numbers its classes, name them in order with --teacher-classes A,B,..."
            )
    return [known[plain_label(label)] for label in classes or ()]


def _log_probabilities(output: Output, scores: Floats, places: list[int]) -> Floats:
    if not output.has_probabilities:
        output = replace(output, link="softmax" if len(scores) > 1 else "sigmoid")
    chances = output.outcome(scores).probabilities
    assert chances is not None
    # A forest can say zero, which no student's softmax could imitate.
    chances = np.maximum(chances[places], _LEAST_PROBABILITY)
    logs: Floats = np.log(chances / chances.sum(axis=0))
    return logs


def _as_known(part: Part, table: FeatureTable) -> dict[str, Floats]:
    """Return a part's features from a table, with the teacher's own scales and categories."""
    texts = {channel.name: channel.categories or () for channel in part.channels}
    values = {}
    for feature in part.features:
        if (found := table.features.get(feature.name)) is None:
            hint = suggest(feature.name, table.features)
            raise UserError(
                f'the teacher needs "{feature.name}", which no device in {table.pipeline.origin} '
                f"has.{hint}"
            )
        if replace(found, centre=feature.centre, spread=feature.spread) != feature:
            raise UserError(
                f'{table.pipeline.origin} computes "{feature.name}" otherwise than when the '
                "teacher was made. Use the same windows, or train the teacher again."
            )
        own = table.values[feature.name]
        if found != feature:
            own = (own * found.spread + found.centre - feature.centre) / feature.spread
        if feature.name in table.categories:
            places = {text: i for i, text in enumerate(texts[str(feature.channel)])}
            known = [places.get(text, len(places)) for text in table.categories[feature.name]]
            own = np.array([*known, len(places), np.nan])[np.nan_to_num(own, nan=-1).astype(int)]
        values[feature.name] = own
    return values
