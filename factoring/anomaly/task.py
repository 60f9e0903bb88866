"""The rows that a detector learns from and is judged on.

It learns from healthy rows alone. Its validation and test rows come twice, the second time with a
simulated fault, and their target says which. So it is scored, tuned and refreshed as a classifier
is, though the recording has no labels. Real labels only give figures for the report.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from thinwire.bundle.bundle import Bundle
from thinwire.bundle.pipeline import Pipeline
from thinwire.factoring.anomaly.simulated_faults import SIZES, with_steps
from thinwire.factoring.measure import frame_sample
from thinwire.factoring.table import FeatureTable, feature_table
from thinwire.factoring.training.holdout import Holdout, hold_out, span_hops
from thinwire.factoring.training.scores import predictions
from thinwire.factoring.training_task import Task
from thinwire.operators.blocks import Bools, Floats, Ints
from thinwire.operators.errors import UserError
from thinwire.operators.features.spec import Feature
from thinwire.operators.models.output import plain_label
from thinwire.recordings.recording import RecordingsLike

SMOOTHING_TICKS = 10
LEAST_ROWS = 100

_LEAST_FILL = 0.9
"""A window with less of its usual values is missing. Its mean would be out of step with others."""
_SHARED_KEYS = ("metric", "test", "validation", "silent", "holdout", "refitted", "left_out")


@dataclass(frozen=True)
class HealthyTask(Task):
    """A task whose only faults are simulated."""

    everything: FeatureTable = field(kw_only=True)
    """All rows that may be learnt from, with their real labels."""
    held_out: FeatureTable = field(kw_only=True)
    """The test rows as they were recorded, with their real labels."""

    @classmethod
    def of(
        cls, table: FeatureTable, parts: Holdout, own_test: FeatureTable | None = None
    ) -> "HealthyTask":
        training = _as_healthy(table.take(parts.training))
        held_out = table.take(parts.test) if own_test is None else own_test
        faulty = _labelled_faulty(held_out)
        healthy = held_out if faulty is None or faulty.all() else held_out.take(~faulty)
        heard = _heard(table)
        return cls(
            training,
            _both_ways(table.take(parts.validation), training),
            _both_ways(healthy, training),
            (False, True),
            parts.way,
            {"no_reading": len(table) - len(heard), "overlapping": len(parts.overlapping)},
            framed=frame_sample(table),
            has_own_test=own_test is not None,
            everything=table.take(heard),
            held_out=held_out,
        )

    def whole(self) -> "HealthyTask":
        return replace(self, training=_as_healthy(self.everything))

    def answers(self, table: FeatureTable) -> NDArray[Any]:
        assert table.target is not None
        return table.target.astype(np.int64)

    def amended(self, report: dict[str, Any], tested: Bundle) -> dict[str, Any]:
        """Put a detector's figures in the place of a classifier's."""
        alarms, faulty = predictions(tested, self.held_out) > 0, _labelled_faulty(self.held_out)
        healthy = alarms if faulty is None else alarms[~faulty]
        stepped, sizes = with_steps(self.test.take(slice(0, None, 2)), self.training)
        found = predictions(tested, stepped)
        parts = {"training": len(self.training), "validation": len(self.validation) // 2}
        false_alarms = float(healthy.mean()) if len(healthy) else None
        return {key: report[key] for key in _SHARED_KEYS} | {
            "rows": parts | {"test": len(self.held_out)},
            "false_alarms": false_alarms,
            "steps_found": {
                str(size): float(found[sizes == size].mean()) for size in SIZES if size in sizes
            },
            "labelled": _against_labels(alarms, self.held_out),
            "cautions": self._cautions(tested.cloud.report["detector"]["false_alarms"], healthy),
        }

    def _cautions(self, asked: float, healthy_alarms: Bools) -> dict[str, str]:
        cautions = {}
        if (faulty := _labelled_faulty(self.everything)) is not None and faulty.any():
            cautions["faults_learnt"] = (
                f"{int(faulty.sum()):,} of the rows are labelled as faults, and were learnt as "
                "normal running. Train on healthy rows alone, and give the others with --test."
            )
        if (windows := len(self.everything) // span_hops(self.everything)) * asked < 1:
            cautions["few_rows"] = (
                f"There are only {windows:,} separate windows, too few to set the threshold "
                f"for {100 * asked:g}% false alarms. Expect more, or record for longer."
            )
        elif healthy_alarms.sum() > 5 * asked * len(healthy_alarms) + span_hops(self.everything):
            cautions["unlike"] = (
                "The test rows raise far more alarms than were asked for. If the machine was "
                "healthy then, record until it has been through all its ways of running."
            )
        return cautions


def prepare_healthy(
    pipeline: Pipeline,
    recordings: RecordingsLike,
    *,
    test: RecordingsLike | None = None,
    holdout: str = "auto",
    predict: str | None = None,
    class_weights: object = None,
    seed: int = 0,
) -> HealthyTask:
    """Compute the features, smoothed unless the pipeline has a window, and hold rows out."""
    for option, given in (("--predict", predict), ("--class-weights", class_weights)):
        if given is not None:
            raise UserError(f"{option}: an anomaly detector learns from no target. Leave it out.")
    table = feature_table(pipeline, recordings)
    if not pipeline.features.windows:
        table = feature_table(table.pipeline, recordings, like=_smoothed(table))
    own_test = None
    if test is not None:
        own_test = feature_table(table.pipeline, test, like=table)
        if not len(own_test := own_test.take(_heard(own_test))):
            raise UserError("--test: the recording has no reading of the pipeline's channels.")
    parts = hold_healthy_out(table, np.arange(len(table)), holdout, test is None, seed)
    return HealthyTask.of(table, parts, own_test)


def hold_healthy_out(
    table: FeatureTable, rows: Ints, by: str, with_test: bool, seed: int
) -> Holdout:
    """Cut those of `rows` that have a value, whatever their labels."""
    if len(rows := np.intersect1d(rows, _heard(table))) < LEAST_ROWS:
        raise UserError(
            f"the recording has {len(rows):,} rows with a value of any feature; expected at least "
            f"{LEAST_ROWS} to learn what is normal. Record for longer, and check that the "
            "pipeline's step is the time between readings."
        )
    return hold_out(replace(table, target=None), rows, None, by=by, with_test=with_test, seed=seed)


def _smoothed(table: FeatureTable) -> FeatureTable:
    """Return a table with no rows, whose channels have each become a mean and a deviation."""
    features, owners = {}, {}
    for name, feature in table.features.items():
        made: Sequence[Feature] = [feature]
        if feature == Feature(name, name) and name not in table.categories:
            usual = _usual_count(table, name)
            window = replace(feature, length_ticks=SMOOTHING_TICKS)
            window = replace(window, min_count=max(int(_LEAST_FILL * usual), 1))
            kinds = ["mean", "std"] if window.min_count > 2 else ["mean"]
            made = [replace(window, name=f"{name}_{kind}", kind=kind) for kind in kinds]
        for own in made:
            if own is feature or own.name not in table.features:
                features[own.name], owners[own.name] = own, table.owners[name]
    return replace(table.take(slice(0)), features=features, owners=owners)


def _usual_count(table: FeatureTable, name: str) -> float:
    """Return how many values a channel has in most windows that end with one."""
    known = np.isfinite(table.values[name])
    gaps = np.where(np.diff(table.site_index[known]), SMOOTHING_TICKS, np.diff(table.ticks[known]))
    ticks = np.append(0, gaps.cumsum())
    return float(
        np.median(np.arange(len(ticks)) - ticks.searchsorted(ticks - SMOOTHING_TICKS + 1)) + 1
    )


def _heard(table: FeatureTable) -> Ints:
    heard = np.zeros(len(table), bool)
    for name, values in table.values.items():
        heard |= np.isfinite(values) & bool(table.owners[name])
    return np.flatnonzero(heard)


def _as_healthy(table: FeatureTable) -> FeatureTable:
    return replace(table, target=np.zeros(len(table)), target_categories=None)


def _both_ways(table: FeatureTable, healthy: FeatureTable) -> FeatureTable:
    """Return each row as it is, and then with a simulated fault."""
    stepped = with_steps(table, healthy)[0]
    both = _as_healthy(table.take(np.arange(len(table)).repeat(2)))
    for name, values in both.values.items():
        values[1::2] = stepped.values[name]
    return replace(both, target=np.resize([0.0, 1.0], len(both)))


def _labels(table: FeatureTable) -> Floats | None:
    """Return 1 for a fault, 0 for none and NaN for no label; or None without any label."""
    if table.target is None or np.isnan(labels := table.target).all():
        return None
    known = ~np.isnan(labels)
    values, index = np.unique(labels[known], return_inverse=True)
    texts = table.target_categories and [*table.target_categories, "(unseen)"]
    spelt = [texts[int(it)] for it in values] if texts else values.tolist()
    if odd := [it for it in spelt if plain_label(it) not in (0, 1)]:
        raise UserError(
            f"{table.pipeline.origin}: recording.target: an anomaly detector is scored on labels "
            f'that are 0 or false for healthy rows and 1 or true for faults; got "{odd[0]}". '
            "Relabel the rows, or remove the key."
        )
    labels = labels.copy()
    labels[known] = np.array([plain_label(it) for it in spelt])[index]
    return labels


def _labelled_faulty(table: FeatureTable) -> Bools | None:
    return None if (labels := _labels(table)) is None else labels == 1


def _against_labels(alarms: Bools, table: FeatureTable) -> dict[str, Any] | None:
    if (labels := _labels(table)) is None or not (faults := int((labels == 1).sum())):
        return None
    right, said = int(alarms[labels == 1].sum()), int(alarms[labels >= 0].sum())
    figures = {"recall": right / faults, "precision": right / said if said else None}
    return {"rows": faults, **figures, "f1": 2 * right / (said + faults)}
