"""Splits a trained model over the devices of a pipeline."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from thinwire.bundle.bundle import Bundle
from thinwire.bundle.pipeline import PipelineLike
from thinwire.factoring.importers.binding import BoundModel, bind, with_meaning
from thinwire.factoring.importers.estimator import Whole
from thinwire.factoring.importers.forest import Forest
from thinwire.factoring.importers.model_files import load_model
from thinwire.factoring.measure import spread
from thinwire.factoring.splitting.assemble import assemble
from thinwire.factoring.splitting.crafted_rows import craft
from thinwire.factoring.splitting.flash import with_flash, within_flash
from thinwire.factoring.splitting.linear import LinearTerms
from thinwire.factoring.splitting.trees import CodedForest
from thinwire.factoring.splitting.verify import Allowance, compare
from thinwire.factoring.splitting.whole import MOST_ROWS, WholeModel
from thinwire.factoring.table import FeatureTable, feature_table
from thinwire.factoring.targets.each import for_each
from thinwire.factoring.targets.models import (
    models_by_target,
    require_count,
    split_each,
    with_options,
)
from thinwire.factoring.tolerance.calibration import calibrated
from thinwire.factoring.tolerance.savings import advised
from thinwire.operators.errors import UserError
from thinwire.operators.models.output import Label, Output
from thinwire.operators.models.shared import SharedOutput
from thinwire.recordings.recording import RecordingsLike

_CHECKED_TREE_ROWS = 100_000_000
"""Rows times trees, for the data and again for crafted rows: a few seconds in any library."""
_CHECKED_VALUES = 20_000_000


def split(
    pipeline: PipelineLike,
    model: object,
    data: RecordingsLike,
    *,
    allow_pickle: bool = False,
    expect: RecordingsLike | None = None,
    classes: Sequence[Label] | Mapping[str, Sequence[Label]] | None = None,
    feature_names: Sequence[str] | Mapping[str, Sequence[str]] | None = None,
    categories: Mapping[str, Sequence[Label]] | None = None,
    predict: str | Mapping[str, str] | None = None,
    threshold: float | Mapping[str, float] | None = None,
    flash: str | int | None = None,
) -> Bundle:
    """Split a model, given in memory or as a path, into a bundle that predicts as it does.

    `data` should be the training recordings: coding tables, means and any `tolerance` are learnt
    from it, and the result is checked on it. `expect` is the table that the model was trained on,
    with its time and site, to be compared with the features that the devices will compute. `flash`
    stands for the key of that name. See `split_table` for the other options.

    For several targets, `model` is one with an output for each, or a model for each: by target, or
    in a list. `classes`, `feature_names`, `predict` and `threshold` may be given by target too.
    """
    pipeline = with_flash(pipeline, flash)
    opened = models_by_target(pipeline, model, partial(_opened, allow_pickle=allow_pickle))
    shared: dict[str, Any] = {"expect": expect, "categories": categories}
    own: dict[str, Any] = {"classes": classes, "feature_names": feature_names}
    own |= {"predict": predict, "threshold": threshold}
    table = feature_table(pipeline, data)
    if len(opened) > 1:
        return split_each(split_table, table, data, with_options(opened, own, **shared))
    (options,) = opened.values()
    bundle = split_table(table, **options | shared | own)
    return advised(calibrated(within_flash(bundle), table), table)


def _opened(model: object, allow_pickle: bool) -> dict[str, Any]:
    """Return a model that may be a path as `split_table` takes it."""
    if not isinstance(model, str | PathLike):
        return {"model": model}
    with _blaming(str(model)):
        return {"model": load_model(Path(model), allow_pickle), "origin": str(model)}


def split_table(
    table: FeatureTable,
    model: object,
    *,
    expect: RecordingsLike | None = None,
    classes: Sequence[Label] | None = None,
    feature_names: Sequence[str] | None = None,
    categories: Mapping[str, Sequence[Label]] | None = None,
    predict: str | None = None,
    threshold: float | None = None,
    origin: str | None = None,
) -> Bundle:
    """Split a model in memory, given the features of its training data.

    For what a model does not hold itself, in its own order: `classes` names its classes,
    `feature_names` its features, and `categories` the categories of a feature that it numbers.
    `predict` says whether an ONNX model gives "classes", a "number" or "outliers", and `threshold`
    is the score above which a detector finds an outlier. `origin` is its file, for messages.
    """
    if not len(table):
        raise UserError("the data has no row of features. Give a recording longer than a window.")
    with _blaming(origin):
        bound = bind(with_meaning(model, table, predict, classes), table, feature_names, categories)
        output = _with_threshold(_labelled(table, bound.estimator.output, classes), threshold)
        bundle = split_bound(bound.widen(table), bound, output)
    if expect is not None:
        from thinwire.factoring.splitting.compare_features import compare_features

        bundle.cloud.report["expected"] = compare_features(expect, table, bundle, bound.names)
    return bundle


def split_bound(table: FeatureTable, model: BoundModel, output: Output) -> Bundle:
    """Split a model over a table that it has widened, and check the result."""
    owned = model.by_owner(table)
    core, description = model.estimator.core, model.estimator.description
    most_rows = _CHECKED_VALUES // len(model.names)
    if isinstance(core, Forest):
        most_rows = min(most_rows, _CHECKED_TREE_ROWS // len(core.roots))
    elif isinstance(core, Whole):
        most_rows = min(most_rows, MOST_ROWS)
    rows = spread(len(table), most_rows)
    data = np.stack([table.values[name][rows] for name in model.names])

    checked: dict[str, Any] = {"rows": len(rows)}
    allowance: Allowance | None = None
    thresholds = reached = 0
    if isinstance(core, Forest):
        coded = CodedForest(model, core)
        bundle = assemble(table, *coded.factor(owned), output, description)
        crafted, thresholds, reached = craft(coded, data, most_rows)
    elif isinstance(core, Whole):
        whole = WholeModel(model, core, data)
        bundle = assemble(table, *whole.factor(owned), output, description)
        crafted, allowance = whole.crafted_rows(), whole.allowed
    else:
        terms = LinearTerms(model, core)
        pieces, head, mergers = terms.factor(table.pipeline, owned)
        bundle = assemble(table, pieces, head, output, description, mergers)
        crafted, allowance = terms.crafted_rows(), terms.allowed
    differences = [compare(bundle, model, raw, allowance) for raw in (data, crafted)]
    of_scores, of_chances = np.max(differences, axis=0).tolist()
    bundle.cloud.report["checked"] = checked | {
        "crafted_rows": crafted.shape[1],
        "thresholds": thresholds,
        "thresholds_checked": reached,
        "largest_difference": of_scores,
        "largest_probability_difference": of_chances,
    }
    if output.detects:
        bundle.cloud.report["threshold"] = output.boundary
    if isinstance(core, Whole):
        bundle.cloud.report["whole"] = {"borderline_rows": whole.borderline}
    return bundle


def _labelled(table: FeatureTable, output: Output, classes: Any) -> Output:
    """Give a model's output the names of its targets, and of their classes."""
    targets, count = table.pipeline.recording.targets, len(output.each)
    require_count(table.pipeline, count, f"the model predicts {count} target{'s' * (count > 1)}")
    if not isinstance(output, SharedOutput):
        return _named(output, *for_each(targets or ("",), "--classes", classes).values())
    named = zip(for_each(targets, "--classes", classes).items(), output.members, strict=True)
    members = (replace(_named(own, labels), name=target) for (target, labels), own in named)
    return replace(output, members=tuple(members))


def _named(output: Output, classes: Sequence[Label] | None) -> Output:
    if classes is None:
        return output
    if output.classes is None:
        raise UserError("--classes: the model predicts numbers, not classes. Leave the option out.")
    names = tuple(name.item() if isinstance(name, np.generic) else name for name in classes)
    if not len(output.classes) == len(names) == len(set(names)):
        raise UserError(
            f"--classes: expected {len(output.classes)} different names, in the order of the "
            f"model's classes, got {len(set(names))} in a list of {len(names)}."
        )
    return replace(output, classes=names)


def _with_threshold(output: Output, threshold: float | None) -> Output:
    if threshold is None:
        return output
    if not (output.detects and np.isfinite(threshold)):
        raise UserError(
            "--threshold: expected a finite score, for an outlier detector. If an ONNX model is "
            "one, add --predict outliers."
        )
    return replace(output, boundary=float(threshold))


@contextmanager
def _blaming(origin: str | None) -> Iterator[None]:
    """Put the model's file in front of what is said about it."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{origin}: {error}" if origin else str(error)) from error.__cause__
