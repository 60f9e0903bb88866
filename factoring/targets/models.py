"""Which of the models given to `split` is whose."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from thinwire.bundle.bundle import Bundle
from thinwire.bundle.pipeline import Pipeline
from thinwire.factoring.table import FeatureTable, feature_table
from thinwire.factoring.targets.each import for_each, naming, united
from thinwire.factoring.tolerance.calibration import calibrated
from thinwire.operators.errors import UserError
from thinwire.operators.features.channels import Channel
from thinwire.recordings.recording import RecordingsLike


def models_by_target(pipeline: Pipeline, given: object) -> dict[str, object] | None:
    """Return a model for each target, or None if `given` is one model that has to serve all."""
    targets = pipeline.recording.targets
    if isinstance(given, Mapping):
        models = for_each(targets, "models", given)
        if lacking := [target for target, model in models.items() if model is None]:
            raise UserError(f'there is no model for the target "{lacking[0]}". Give each one.')
        return models or None
    if not isinstance(given, list | tuple):
        return None
    require_count(pipeline, len(given), f"there are {len(given)} models")
    return dict(zip(targets or [""], given, strict=True))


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


def _categories(channels: Mapping[str, tuple[Channel, ...]]) -> dict[str, Any]:
    return {it.name: it.categories for own in channels.values() for it in own}
