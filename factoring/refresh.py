"""Making a bundle's model again for new recordings, and keeping it only if it is no worse.

Besides the keys that `train` gives it, a refreshed bundle's report has `refresh`:

    of           the id of the bundle that it follows
    metric       "accuracy" or "rmse"
    checks       each a `Check`
    rows         how many were labelled by `targets` and by the `teacher`, or taken as `healthy`
    left_out     rows by cause
    alarms       for a detector, the share of the new rows on which the current one alarms
    teacher      its `id`, its `file` and whether it was `retrained`; or None
    sites        those that the checks speak for, or None for all
"""

from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from thinwire.bundle import archive
from thinwire.bundle.archive import check_replaceable
from thinwire.bundle.bundle import Bundle, BundleLike, load_bundle
from thinwire.factoring.anomaly.refresh import refresh_detector
from thinwire.factoring.measure import frame_sample
from thinwire.factoring.neural.kinds import train_teacher
from thinwire.factoring.neural.teacher import read_teacher
from thinwire.factoring.splitting.flash import within_flash
from thinwire.factoring.table import FeatureTable
from thinwire.factoring.targets.each import naming, teacher_path, teachers, united
from thinwire.factoring.targets.union import alone
from thinwire.factoring.tolerance.calibration import calibrated
from thinwire.factoring.tolerance.savings import advised
from thinwire.factoring.train import trainer
from thinwire.factoring.training.holdout import Holdout, hold_out
from thinwire.factoring.training.refresh_checks import (
    LEAST_ROWS,
    answers_of,
    compare,
    refuse_forgetting,
)
from thinwire.factoring.training.refresh_rows import stacked, tables_like
from thinwire.factoring.training.scores import score, training_report
from thinwire.factoring.training_task import Task
from thinwire.operators.blocks import Bools
from thinwire.operators.errors import UserError
from thinwire.recordings.columns.layout import DEFAULT_SITE
from thinwire.recordings.recording import RecordingsLike

MAX_FORGETTING = 0.02


@dataclass(frozen=True)
class Refresh:
    """What a refresh gave."""

    bundle: Bundle | None
    """None if the new model was worse."""
    teacher: Bundle | None
    summary: dict[str, Any]


def refresh(
    bundle: BundleLike,
    recordings: RecordingsLike,
    *,
    teacher: object = None,
    data: RecordingsLike | None = None,
    output: str | PathLike[str] | None = None,
    max_forgetting: float = MAX_FORGETTING,
    allow_pickle: bool = False,
    seed: int = 0,
) -> Refresh:
    """Train a bundle's model again, with its own settings, on `recordings` and the old `data`.

    The `teacher`, by default the one saved beside the bundle, labels rows that have no target.
    If the new model passes its checks, it is written to `output` with the teacher beside it.
    """
    current = load_bundle(bundle)
    saved = f"{bundle}.teacher" if isinstance(bundle, str | PathLike) else None
    path = None if output is None else _checked(Path(output), bundle, teacher, saved)
    if len(current.cloud.output.each) > 1:
        options = {"max_forgetting": max_forgetting, "allow_pickle": allow_pickle, "seed": seed}
        return _refresh_each(current, bundle, recordings, data, teacher, path, options)
    if "detector" in current.cloud.report:
        if teacher is not None:
            raise UserError("--teacher: an anomaly detector learns from no labels. Leave it out.")
        return _refresh_detector(current, recordings, data, path, max_forgetting, seed)
    kind, settings = _recipe(current)
    teacher = _saved_teacher(current, bundle) if teacher is None else _opened(teacher)
    known = teacher if isinstance(teacher, Bundle) else None
    tables = tables_like(current, [known] if known else [], _new_and_old(recordings, data))
    tables = [table.without_offloading() for table in tables]
    classes = current.cloud.output.classes
    if teacher is not None:
        known = read_teacher(teacher, tables[0], allow_pickle=allow_pickle, task_classes=classes)
    rows = _Rows(current, tables, known, seed)
    refuse_forgetting(current, rows.task(), rows.measured[rows.parts.training], data is not None)

    network = current.cloud.report.get("network", {})
    taught = known if network.get("teacher") else None
    retrained = taught and rows.better_teacher(taught, kind, settings)
    if taught:
        known = settings["teacher"] = retrained or taught
    rows.table = replace(rows.table, pipeline=current.pipeline)
    task = rows.task()
    refreshed = within_flash(trainer(kind, current.pipeline)(task, **settings))
    recorded = frame_sample(rows.table)
    refreshed = advised(calibrated(refreshed, recorded, task.training, task.validation), recorded)
    test = rows.parts.test
    unseen = replace(task, test=task.test.take(rows.is_new[test]))
    refreshed.cloud.report["training"] = {"model": kind} | training_report(unseen, refreshed)
    models = (current, refreshed)
    checks = compare(task, models, rows.measured[test], rows.is_new[test], max_forgetting)

    beside = path and known and path.with_name(f"{path.name}.teacher")
    kept = known and {"id": known.id, "file": beside and beside.name}
    summary = {
        "of": current.id,
        "metric": "accuracy" if classes else "rmse",
        "checks": [check.plain() for check in checks],
        "rows": rows.counts(),
        "left_out": task.left_out,
        "teacher": kept and kept | {"retrained": retrained is not None},
        "sites": _sites(tables),
    }
    if not all(check.passed for check in checks):
        return Refresh(None, known, summary)
    refreshed.cloud.report["refresh"] = summary
    if taught:
        refreshed.cloud.report["network"]["teacher"] |= kept
    if known and beside:
        known.save(beside)
    if path:
        refreshed.save(path)
    return Refresh(refreshed, known, summary)


def _refresh_detector(
    current: Bundle,
    recordings: RecordingsLike,
    data: RecordingsLike | None,
    path: Path | None,
    max_forgetting: float,
    seed: int,
) -> Refresh:
    tables = tables_like(current, [], _new_and_old(recordings, data))
    refreshed, checks, counts = refresh_detector(current, tables, max_forgetting, seed)
    summary: dict[str, Any] = {
        "of": current.id,
        "metric": "accuracy",
        "checks": [it.plain() for it in checks],
    }
    summary |= counts | {"teacher": None, "sites": _sites(tables)}
    if not all(check.passed for check in checks):
        return Refresh(None, None, summary)
    refreshed.cloud.report["refresh"] = summary
    if path:
        refreshed.save(path)
    return Refresh(refreshed, None, summary)


def _sites(tables: list[FeatureTable]) -> list[str] | None:
    """Return the sites that the checks speak for, or None for all."""
    named = len(tables) == 1 and tables[0].sites != (DEFAULT_SITE,)
    return list(tables[0].sites) if named else None


def _refresh_each(
    current: Bundle,
    source: BundleLike,
    recordings: RecordingsLike,
    data: RecordingsLike | None,
    given: object,
    path: Path | None,
    options: dict[str, Any],
) -> Refresh:
    """Refresh each of several targets, with its own teacher. All of them must pass."""
    targets, done = current.pipeline.recording.targets, {}
    for target, teacher in teachers(targets, given).items():
        with naming(target):
            own = alone(current, target)
            teacher = _saved_teacher(own, source) if teacher is None else teacher
            done[target] = refresh(own, recordings, teacher=teacher, data=data, **options)
    summary = {"of": current.id, "sites": done[targets[0]].summary["sites"]}
    summary["targets"] = {target: it.summary for target, it in done.items()}
    members = {target: it.bundle for target, it in done.items() if it.bundle}
    if len(members) < len(targets):
        return Refresh(None, None, summary)
    for target, it in done.items():
        it.summary["of"] = current.id
        if path and it.teacher:
            it.teacher.save(kept := teacher_path(f"{path}.teacher", target))
            it.summary["teacher"]["file"] = kept.name
    tables = tables_like(own, list(members.values()), _new_and_old(recordings, data))
    table = stacked([replace(it, target=np.full(len(it), np.nan)) for it in tables])
    refreshed = united(members, replace(table, pipeline=current.pipeline, target=None))
    if path:
        refreshed.save(path)
    return Refresh(refreshed, None, summary)


def _new_and_old(recordings: RecordingsLike, data: RecordingsLike | None) -> list[RecordingsLike]:
    return [recordings] if data is None else [recordings, data]


class _Rows:
    """The new rows and then the old, each labelled by its target or else by the teacher."""

    def __init__(
        self, bundle: Bundle, tables: list[FeatureTable], teacher: Bundle | None, seed: int
    ) -> None:
        self._classes, self._seed = bundle.cloud.output.classes, seed
        self._class_weights = bundle.cloud.report["training"].get("class_weights")
        blank = [np.full(len(it), np.nan) if it.target is None else it.target for it in tables]
        self.table = table = stacked(
            [replace(it, target=own) for it, own in zip(tables, blank, strict=True)]
        )
        self._targets = np.concatenate(blank)
        self._codes = np.arange(len(self._classes or ()), dtype=np.float64)
        if table.target_categories is None and self._classes:
            self._codes = np.array(self._classes, np.float64)
        self.is_new: Bools = np.arange(len(table)) < len(tables[0])
        self.measured: Bools = np.isfinite(self._targets)

        heard = np.logical_or.reduce(list(table.present.values()))
        foreign = self.measured & ~np.isin(self._targets, self._codes) & bool(self._classes)
        unlabelled = ~self.measured & (teacher is None)
        self._left_out = {
            "no_reading": int((~heard).sum()),
            "unknown_class": int((heard & foreign).sum()),
            "no_target": int((heard & unlabelled).sum()),
        }
        self._usable = heard & ~foreign & ~unlabelled
        self._refuse_unusable(bundle)
        if teacher is not None:
            self._label(teacher)
        self._hold_out(tables)

    def task(self) -> Task:
        table, parts = replace(self.table, target=self._targets), self.parts
        cut = map(table.take, (parts.training, parts.validation, parts.test))
        left_out = self._left_out | {"overlapping": len(parts.overlapping)}
        task = Task(next(cut), next(cut), next(cut), self._classes, parts.way, left_out, self._seed)
        return replace(task, class_weights=self._class_weights)

    def counts(self) -> dict[str, int]:
        measured = int((self._usable & self.measured).sum())
        return {"targets": measured, "teacher": int(self._usable.sum()) - measured}

    def better_teacher(self, teacher: Bundle, kind: str, settings: dict[str, Any]) -> Bundle | None:
        """Train a teacher on the targets and, if it beats the old one, label the rest with it.

        A teacher that never learnt would pull the student away from the targets, and undo their
        gain at the next refresh that has none.
        """
        parts, task = self.parts, self.task()
        measured, checked = self.measured[parts.training], self.measured[parts.validation]
        if (self.measured & self.is_new)[parts.validation].sum() < LEAST_ROWS:
            return None
        if self._classes:
            answers = task.answers(task.training)
            measured = measured | ~np.isin(answers, answers[measured])
        task = replace(
            task, training=task.training.take(measured), validation=task.validation.take(checked)
        )
        windows = kind == "conv" or (kind == "lstm" and settings["placement"] != "cloud")
        new = train_teacher(task, windows, epochs=settings["epochs"])
        wanted = task.answers(task.validation)
        before, after = (
            score(task, answers_of(each, task.validation, self._classes), wanted)
            for each in (teacher, new)
        )
        if (after <= before) if self._classes else (after >= before):
            return None
        self._label(new)
        return new

    def _label(self, teacher: Bundle) -> None:
        if not self.measured.all():
            answers = answers_of(teacher, self.table.take(~self.measured), self._classes)
            self._targets[~self.measured] = self._codes[answers] if self._classes else answers

    def _hold_out(self, tables: list[FeatureTable]) -> None:
        """Cut each recording into blocks, so that the model learns from the latest rows too.

        The current model was fitted to all the old rows. Those that the two are compared on are
        therefore training rows as well.
        """
        cuts = []
        for own in (self.is_new, ~self.is_new)[: len(tables)]:
            rows = np.flatnonzero(own & self._usable)
            # Rows with a target are a class apart, so that some are held out however few.
            kinds = np.unique(self._targets[rows] * bool(self._classes), return_inverse=True)[1]
            kinds = np.unique(2 * kinds + self.measured[rows], return_inverse=True)[1]
            cuts.append(hold_out(self.table, rows, kinds, by="blocks", seed=self._seed))
        if len(cuts[0].test) < LEAST_ROWS:
            raise UserError(
                f"the new recording leaves {len(cuts[0].test)} rows to compare the models on; "
                f"expected at least {LEAST_ROWS}. Record for longer."
            )
        cuts[1:] = [replace(it, training=np.union1d(it.training, it.test)) for it in cuts[1:]]
        names = ("training", "validation", "test", "overlapping")
        joined = {name: np.concatenate([getattr(cut, name) for cut in cuts]) for name in names}
        self.parts = Holdout(**joined, way=cuts[0].way)

    def _refuse_unusable(self, bundle: Bundle) -> None:
        if (self._usable & self.is_new).any():
            return
        target = bundle.pipeline.recording.target
        if self._left_out["unknown_class"]:
            raise UserError(
                f'no value of "{target}" in the new recording is one of the bundle\'s classes. '
                "A refresh keeps those. Check the spelling, or use `thinwire train` for new ones."
            )
        if self._left_out["no_target"]:
            raise UserError(
                f'the new recording has no values of "{target}", and the bundle has no teacher to '
                "label it. Add targets, or give a model with --teacher FILE. `thinwire train "
                "--model mlp --teacher auto` saves a teacher."
            )
        raise UserError("the new recording has no reading of the channels that the model takes.")


def _recipe(bundle: Bundle) -> tuple[str, dict[str, Any]]:
    """Return the kind of model and its settings, as `train` takes them."""
    report, origin = bundle.cloud.report, bundle.pipeline.origin
    if "training" not in report:
        raise UserError(
            f"{origin}: `train` did not make this bundle, so how its model was trained is not "
            "known. Train your model again and `thinwire split` it, or use `thinwire train`."
        )
    kind = report["training"]["model"]
    if "network" not in report:
        if "tuning" in report:
            raise UserError(
                f"{origin}: training this tuned {kind} model again would undo its savings. Run "
                "`thinwire tune` on the old and the new recordings together."
            )
        return kind, {}
    # `train` refuses settings that have no effect on the kind, even at their defaults.
    idle = ["placement"] * (kind != "lstm") + ["widths", "cloud_widths"] * (kind == "ppr")
    idle += ["temperature", "distil_weight"] * (not report["network"]["teacher"])
    return kind, {
        name: at for name, at in report["network"]["settings"].items() if name not in idle
    }


def _checked(output: Path, *inputs: object) -> Path:
    check_replaceable(output)
    if not output.parent.is_dir():
        raise UserError(f"{output}: there is no folder {output.parent}. Create it first.")
    if any(
        isinstance(it, str | PathLike) and Path(it).resolve() == output.resolve() for it in inputs
    ):
        raise UserError(
            f"--output: {output} is needed to roll back. Give the new bundle its own name."
        )
    return output


def _saved_teacher(bundle: Bundle, source: BundleLike) -> Bundle | None:
    report = bundle.cloud.report
    saved = report.get("refresh", {}).get("teacher") or report.get("network", {}).get("teacher")
    if saved is None:
        return None
    if isinstance(source, Bundle) or not saved["file"]:
        raise UserError("the bundle was distilled from a teacher. Give that with --teacher FILE.")
    path = Path(source).with_name(Path(saved["file"]).name)
    if not path.is_file():
        raise UserError(f"{path}: the bundle's teacher is not here. Give it with --teacher FILE.")
    teacher = load_bundle(path)
    if teacher.id != saved["id"]:
        raise UserError(
            f"{path}: expected the teacher {saved['id']}, got {teacher.id}. To use it all the "
            "same, name it with --teacher."
        )
    return teacher


def _opened(teacher: object) -> object:
    """Open a teacher that is a bundle, which says what features it needs."""
    if isinstance(teacher, str | PathLike) and Path(teacher).is_file():
        with Path(teacher).open("rb") as file:
            if file.read(len(archive.MAGIC)) == archive.MAGIC:
                return load_bundle(teacher)
    return teacher
