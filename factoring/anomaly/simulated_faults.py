"""Faults added to healthy rows, so that there is something for a detector to find or to miss."""

from dataclasses import replace

import numpy as np

from thinwire.factoring.table import FeatureTable, moments
from thinwire.operators.blocks import Floats

SIZES = (1, 2, 4, 8)
"""Of a step, in deviations of its feature."""

_STRETCHES = 200
_LEAST_STRETCH_ROWS = 20


def with_steps(table: FeatureTable, healthy: FeatureTable) -> tuple[FeatureTable, Floats]:
    """Move one feature in each row, and return the table with the size of each row's step."""
    sizes = np.resize(np.array(SIZES, np.float64), len(table))
    return _moved(table, healthy, sizes, len(table)), sizes


def with_drifts(table: FeatureTable, healthy: FeatureTable) -> FeatureTable:
    """In every other stretch of rows, let one feature drift ever further and then return."""
    count = min(max(len(table) // (2 * _LEAST_STRETCH_ROWS), 1), _STRETCHES)
    phase = np.arange(len(table)) * count / len(table) % 1
    return _moved(table, healthy, SIZES[-1] * (1 - np.abs(4 * phase - 3)).clip(0), count)


def _moved(table: FeatureTable, healthy: FeatureTable, sizes: Floats, count: int) -> FeatureTable:
    """Cut the rows into `count` stretches, and move a feature of each by `sizes` deviations."""
    names = [it for it in table.values if table.owners[it] and it not in table.categories]
    random, stretch = np.random.default_rng(0), np.arange(len(table)) * count // len(table)
    chosen = random.integers(max(len(names), 1), size=count)[stretch]
    signs, values = random.choice([-1, 1], count)[stretch], dict(table.values)
    for index, name in enumerate(names):
        rows, values[name] = np.flatnonzero(chosen == index), values[name].copy()
        values[name][rows] += signs[rows] * sizes[rows] * moments(healthy.values[name])[1]
    return replace(table, values=values)
