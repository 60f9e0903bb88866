"""`split`, `train` and `tune` for several targets: each as if by itself, and then their union."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any
from urllib.parse import quote

from thinwire.bundle.bundle import Bundle
from thinwire.bundle.pipeline import Pipeline
from thinwire.factoring.splitting.flash import within_flash
from thinwire.factoring.table import FeatureTable, feature_table
from thinwire.factoring.targets.union import unite
from thinwire.factoring.tolerance.calibration import calibrated
from thinwire.factoring.tolerance.savings import advised
from thinwire.factoring.training_task import no_target_column, weights_by_target
from thinwire.operators.errors import UserError, suggest
from thinwire.recordings.recording import RecordingsLike

_OWN = ("predict", "teacher_classes", "max_loss", "max_wire", "max_bytes")
"""The options that may be given by target."""
_MOST_ROUNDS = 4
_AIM = 0.97


class Each:
    """Makes a model for each target, from features that are computed once."""

    def __init__(self, pipeline: Pipeline, framed_by: Pipeline, recordings: RecordingsLike) -> None:
        """`framed_by` is `pipeline` with any windows that the kind of model adds to it."""
        # Each target holds out other rows, but all share the devices' normalisation.
        self._pipeline, self._table = pipeline, feature_table(framed_by, recordings)
        for target in pipeline.recording.targets:
            if target not in self._table.targets:
                raise no_target_column(pipeline.aimed_at(target), recordings)

    def train(self, make: Callable[..., Bundle], **options: Any) -> Bundle:
        """Call `make`, which is `train` or `tune`, for each target and unite the bundles."""
        targets, members = self._pipeline.recording.targets, {}
        own = {key: for_each(targets, flag(key), options[key]) for key in _OWN if key in options}
        if (weights := options["class_weights"]) is not None:
            own["class_weights"] = weights_by_target(self._table, own["predict"], weights)
        if options.get("teacher") is not None:
            own["teacher"] = teachers(targets, options["teacher"])
            kept = options.get("save_teacher")
            own["save_teacher"] = {
                target: teacher_path(kept, target) if kept and teacher is not None else None
                for target, teacher in own["teacher"].items()
            }
        for target in targets:
            chosen = options | {key: it[target] for key, it in own.items()}
            with naming(target):
                rows = self._table.aimed_at(target)
                members[target] = make(self._pipeline.aimed_at(target), rows, **chosen)
        return united(members, self._table)

    def tune(self, tune: Callable[..., Bundle], **options: Any) -> Bundle:
        """As `train`. A limit of bytes is for the union, so each target's shrinks until it fits."""
        key, size = ("max_wire", "wire") if options["max_wire"] else ("max_bytes", "payload")
        most, bundle = options[key], self.train(tune, **options)
        for rounds in range(1, _MOST_ROUNDS + 1):
            sent, targets = (bundle.cloud.report[it] for it in ("bytes", "targets"))
            if most is None or sent[size] <= most:
                for own in targets.values():
                    own["tuning"][key] = most
                return bundle
            if rounds == _MOST_ROUNDS:
                break
            # Bodies give way first. Where they are too small for that, devices have to go.
            excess = sent[size] - _AIM * most
            part = "body" if 2 * excess < sent["body"] else size
            limits = {
                target: it["alone"][size] - it["alone"][part] * excess / sent[part]
                for target, it in targets.items()
            }
            try:
                bundle = self.train(tune, **options | {key: limits})
            except UserError:
                break
        raise UserError(
            f"{flag(key)}: no models of all {len(targets)} targets fit in {most:g} "
            f"{size} bytes a prediction. The last found take {sent[size] + 0.005:.2f}. Allow more "
            "bytes, or raise max_delay so that more ticks share a header."
        )


def united(members: Mapping[str, Bundle], table: FeatureTable) -> Bundle:
    """Return the finished union of bundles that were made from `table`."""
    return advised(calibrated(within_flash(unite(members, table)), table), table)


def for_each(targets: tuple[str, ...], option: str, given: Any) -> dict[str, Any]:
    """Return an option by target, given one value for all, a mapping, or "a=VALUE,b=VALUE"."""
    if isinstance(given, str | Path) and "=" in str(given) and not Path(given).exists():
        given = dict(it.partition("=")[::2] for it in str(given).split(","))
    if not isinstance(given, Mapping):
        return dict.fromkeys(targets, given)
    for name in given:
        if name not in targets:
            hint = suggest(str(name), targets) or f" The targets are {', '.join(targets)}."
            raise UserError(f'{option}: the pipeline has no target "{name}".{hint}')
    return {target: given.get(target) for target in targets}


def teachers(targets: tuple[str, ...], given: object) -> dict[str, Any]:
    """Return each target's teacher, if it has one. A model does not say whose teacher it is."""
    each = for_each(targets, "--teacher", given)
    if each[targets[0]] is given and given is not None and str(given) != "auto":
        raise UserError(
            f"--teacher: say which target each teacher is for, as in {targets[0]}=FILE,"
            f"{targets[1]}=FILE."
        )
    return each


def teacher_path(path: str | PathLike[str], target: str) -> Path:
    """Return where one target's teacher is kept, given where a lone target's would be."""
    path = Path(path)
    return path.with_name(f"{path.stem}.{quote(target, safe='')}{path.suffix}")


def flag(key: str) -> str:
    """Return a keyword as the command line spells it."""
    return f"--{key.replace('_', '-')}"


@contextmanager
def naming(target: str) -> Iterator[None]:
    """Say which target a refusal is about."""
    try:
        yield
    except UserError as error:
        raise UserError(f'target "{target}": {error}') from error.__cause__
