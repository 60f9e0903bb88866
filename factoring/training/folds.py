"""Cross-validation, for recordings whose test rows are only a few runs or stretches.

Two runs of twenty can score ten points off the rest. So each fifth of the recording is scored in
turn, by the chosen model fitted to the others.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from thinwire.bundle.bundle import Bundle
from thinwire.factoring.table import FeatureTable
from thinwire.factoring.training.cautions import Evidence
from thinwire.factoring.training.holdout import span_hops, stretch_numbers
from thinwire.factoring.training_task import Task, Trained
from thinwire.operators.errors import UserError

FOLDS = 5
ENOUGH_GROUPS = 15
"""Test rows from this many sites or stretches are left to speak for themselves."""
MAX_VALUES = 1_000_000


class Fold(NamedTuple):
    """A model, and rows that it has not seen."""

    bundle: Bundle
    rows: FeatureTable


def cross_validated(task: Task, chosen: Bundle) -> list[Fold]:
    """Return folds that cover the rows of `task.whole` in order, or none where they do not help."""
    if not (isinstance(chosen, Trained) and chosen.starts_anew and _needs_folds(task)):
        return []
    table = task.whole().training
    answers, sites = task.answers(table), np.unique(table.site_index, return_inverse=True)[1]
    groups = sites if task.holdout == "site" else stretch_numbers(sites, answers)
    # A group goes to the fold in which it begins.
    parts = groups.searchsorted(groups) * FOLDS // len(table)
    folds, span = [], span_hops(table)
    for part in np.unique(parts):
        held = np.flatnonzero(parts == part)
        learnt = parts != part
        for edge in held[0], held[-1]:
            learnt &= (sites != sites[edge]) | (np.abs(table.ticks - table.ticks[edge]) >= span)
        if not learnt.any() or len(task.classes or ()) > len(np.unique(answers[learnt])):
            return []
        try:
            bundle = chosen.again(replace(task, training=table.take(learnt)))
        except UserError:
            return []
        folds.append(Fold(bundle, table.take(held)))
    return folds


def _needs_folds(task: Task) -> bool:
    test = task.test
    if task.has_own_test or len(task.training) * len(test.values) > MAX_VALUES:
        return False
    if task.holdout == "site":
        return len(np.unique(test.site_index)) < ENOUGH_GROUPS
    stretches = stretch_numbers(test.site_index, task.answers(test))[-1] + 1
    if task.classes is None or stretches >= ENOUGH_GROUPS:
        return False
    evidence = Evidence(task)
    return evidence.is_enough and not evidence.shares_stretches
