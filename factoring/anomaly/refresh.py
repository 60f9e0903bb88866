"""Learning anew what is normal, for `refresh`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from thinwire.bundle.bundle import Bundle
from thinwire.factoring.anomaly.detector import train_detector
from thinwire.factoring.anomaly.task import HealthyTask, hold_healthy_out
from thinwire.factoring.table import FeatureTable
from thinwire.factoring.train import finished
from thinwire.factoring.training.holdout import Holdout
from thinwire.factoring.training.refresh_checks import Check
from thinwire.factoring.training.refresh_rows import stacked
from thinwire.factoring.training.scores import predictions, score


def refresh_detector(
    current: Bundle, tables: Sequence[FeatureTable], max_forgetting: float, seed: int
) -> tuple[Bundle, list[Check], dict[str, Any]]:
    """Return the new bundle, its checks and its counts of rows. `tables` are the new and the old.

    The two are compared on held-out rows, each as it is and with a simulated fault.
    """
    table = stacked([replace(it, target=np.full(len(it), np.nan)) for it in tables])
    is_new = np.arange(len(table)) < len(tables[0])
    cuts = [
        hold_healthy_out(table, np.flatnonzero(own), "blocks", True, seed)
        for own in (is_new, ~is_new)[: len(tables)]
    ]
    names = ("training", "validation", "test", "overlapping")
    joined = {name: np.concatenate([getattr(cut, name) for cut in cuts]) for name in names}
    task = HealthyTask.of(table, Holdout(**joined, way="blocks"))
    chosen = train_detector(task, **current.cloud.report["detector"])
    wanted, said = task.answers(task.test), [predictions(it, task.test) for it in (current, chosen)]
    new, checks = task.test.site_index < len(tables[0].sites), []
    for name, rows, allowed in (("new", new, 0.0), ("old", ~new, max_forgetting))[: len(tables)]:
        before, after = (score(task, own[rows], wanted[rows]) for own in said)
        passed = before - after <= allowed
        checks.append(
            Check(name, "simulated faults", int(rows.sum()), before, after, allowed, passed)
        )
    counts: dict[str, Any] = {"rows": {"healthy": len(task.everything)}, "left_out": task.left_out}
    counts["alarms"] = float(predictions(current, tables[0]).mean())
    return finished(task, chosen, "anomaly", refit=True), checks, counts
