"""Which of the models given to `split` is whose."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, TypeAlias

from thinwire.bundle.bundle import Bundle
from thinwire.bundle.pipeline import Pipeline
from thinwire.factoring.importers.estimator import OnnxModel, importer_for
from thinwire.factoring.table import FeatureTable, feature_table
from thinwire.factoring.targets.each import flag, for_each, naming, united
from thinwire.factoring.tolerance.calibration import calibrated
from thinwire.operators.errors import UserError
from thinwire.operators.features.channels import Channel
from thinwire.recordings.recording import RecordingsLike

Options: TypeAlias = dict[str, Any]
"""What `split_table` is called with: the `model`, and so on."""


def models_by_target(
    pipeline: Pipeline, given: object, opened: Callable[[object], Options]
) -> dict[str, Options]:
    """Open the model of each target, or the only one if that has to serve all."""
    targets = pipeline.recording.targets
    if isinstance(given, Mapping) and given:
        models = for_each(targets, "MODEL", given)
        if lacking := [target for target, model in models.items() if model is None]:
            raise UserError(f'there is no model for the target "{lacking[0]}". Give each one.')
        return {target: opened(model) for target, model in models.items()}
    if isinstance(given, list | tuple):
        each = list(map(opened, given))
    else:
        one = opened(given)
        if not (members := _members(one["model"])):
            return {"": one}
        each = [one | {"model": member} for member in members]
    require_count(pipeline, len(each), f"there are models for {len(each)} targets")
    return dict(zip(targets or [""], each, strict=True))


def with_options(
    models: dict[str, Options],
    own: Options,
    *,
    expect: object,
    categories: Mapping[str, Any] | None,
) -> dict[str, Options]:
    """Add the options that may be given by target, and the `categories` that each model has."""
    by_target = {key: for_each(tuple(models), flag(key), given) for key, given in own.items()}
    unused, chosen = set(categories or ()), {}
    for target, options in models.items():
        options = options | {key: it[target] for key, it in by_target.items()}
        names = _feature_names(options) if categories else ()
        known = {name: it for name, it in (categories or {}).items() if _joined(name) in names}
        unused -= known.keys()
        chosen[target] = options | {"expect": expect, "categories": known}
    if unused:
        raise UserError(f'--categories: no model has "{min(unused)}".')
    return chosen


def require_count(pipeline: Pipeline, count: int, what: str) -> None:
    """Refuse models that predict more or fewer targets than the pipeline names."""
    targets = pipeline.recording.targets
    if count == max(len(targets), 1):
        return
    advice = 'List them in the same order under [recording], as in target = ["a", "b"].'
    if count < len(targets):
        advice = f"Give a model for each, as in {targets[0]}=FILE {targets[1]}=FILE."
    named = f"{len(targets)}: {', '.join(targets)}" if targets else "none"
    raise UserError(f"{what}, and {pipeline.origin} names {named}. {advice}")


def split_each(
    split: Callable[..., Bundle],
    table: FeatureTable,
    data: RecordingsLike,
    options: Mapping[str, Mapping[str, Any]],
) -> Bundle:
    """Call `split` with each target's table and `options`, and unite the bundles."""
    members: dict[str, Bundle] = {}
    while waiting := [target for target in options if target not in members]:
        target, own = waiting[0], table.aimed_at(waiting[0])
        with naming(target):
            member = calibrated(split(own, **options[target]), own)
        channels = {name: part.channels for name, part in member.parts.items()}
        if _categories(channels) != _categories(table.channels):
            # The model knows categories that the data lacks, and all must number them alike.
            table = feature_table(table.pipeline, data, like=replace(table, channels=channels))
            members = {}
        members[target] = member
    return united({target: members[target] for target in options}, table)


def _members(model: object) -> list[Any] | None:
    if not type(model).__module__.startswith("sklearn."):
        return None
    members: list[Any] | None = importer_for(model).members(model)
    return members


def _feature_names(options: Options) -> list[str]:
    model = options["model"]
    model = model.SerializeToString() if hasattr(model, "SerializeToString") else model
    model = OnnxModel(model) if isinstance(model, bytes) else model
    names = options["feature_names"] or importer_for(model).feature_names(model)[0] or ()
    return list(map(_joined, names))


def _joined(name: str) -> str:
    """LightGBM writes spaces as underscores."""
    return name.replace(" ", "_")


def _categories(channels: Mapping[str, tuple[Channel, ...]]) -> dict[str, Any]:
    return {it.name: it.categories for own in channels.values() for it in own}
