"""The rows that a library's model learns from, and its way back into a bundle."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from thinwire.bundle.bundle import Bundle
from thinwire.factoring.split import split_table
from thinwire.factoring.table import FeatureTable
from thinwire.factoring.training_task import Task
from thinwire.operators.blocks import Bools, Floats, Ints

MAX_VALUES = 40_000_000
MAX_ROWS = 400_000
REPEATED_BELOW_ROWS = 50_000
CHANNEL_ONE_IN = 8
"""So few of the rows that lack a device lack a channel too. A lone device's all do."""


@dataclass(frozen=True, slots=True)
class Examples:
    """(rows, features) values, and the answer and weight of each row."""

    values: NDArray[np.float32]
    answers: NDArray[Any]
    weights: Floats | None


def examples(task: Task, table: FeatureTable, *, silence: bool = True) -> Examples:
    """Return a table's rows, evenly thinned if they are very many.

    With `silence`, a device, a channel or both are blanked in every other row. A small table
    gives each row both ways, so that none of it is lost.
    """
    answers = task.answers(table)
    rows = _thinned(task, answers, min(MAX_ROWS, max(MAX_VALUES // len(table.values), 1000)))
    devices, channels = _outages(table) if silence else ([], [])
    if (devices or channels) and len(rows) < REPEATED_BELOW_ROWS:
        rows = rows.repeat(2)
    values, random = task.matrix(table.take(rows)), np.random.default_rng(task.seed)
    for outages, one_in in ((devices, 1), (channels, CHANNEL_ONE_IN if devices else 1)):
        drawn = random.integers(max(len(outages), 1) * one_in, size=len(rows) // 2)
        for index, lost in enumerate(outages):
            values[np.ix_(2 * np.flatnonzero(drawn == index) + 1, lost)] = np.nan
    return Examples(values, answers[rows], task.weights(answers[rows]))


def _outages(table: FeatureTable) -> tuple[list[Bools], list[Bools]]:
    """Return the features that go with each device, and with each channel, if others are left."""
    owners = np.array([table.owners[name] or "" for name in table.values])
    sources = np.array([table.features[name].channel or "" for name in table.values])
    devices = [owners == device for device in np.unique(owners[owners != ""])]
    channels = [
        sources == channel
        for channel in np.unique(sources[sources != ""])
        if (sources[owners == owners[sources == channel][0]] != channel).any()
    ]
    return devices if len(devices) > 1 else [], channels


def split_trained(task: Task, model: object) -> Bundle:
    """Split a model that was fitted to `examples`. Coding tables come from the training rows."""
    table = task.training
    names = list(table.values)
    return split_table(
        table, model, classes=task.classes, feature_names=names, categories=table.categories
    )


def _thinned(task: Task, answers: NDArray[Any], most: int) -> Ints:
    every = -(-len(answers) // most)
    if task.classes is None:
        return np.arange(0, len(answers), every)
    by_class = [np.flatnonzero(answers == label)[::every] for label in range(len(task.classes))]
    return np.sort(np.concatenate(by_class))
