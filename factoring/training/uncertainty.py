"""How far a score could be off.

Neighbouring rows err together, so rows are no measure of the evidence. The margin comes from how
much the errors of whole sites, or of long blocks of rows, differ from each other.
"""

import numpy as np
from scipy.special import stdtrit

from thinwire.factoring.training.holdout import span_hops, stretch_numbers
from thinwire.factoring.training_task import Task
from thinwire.operators.blocks import Floats, Ints

CONFIDENCE = 0.95
MAX_BLOCKS = 20


def score_interval(task: Task, errors: Floats) -> list[float] | None:
    """Return bounds of the test score, from each test row's squared error or 1 for a wrong class.

    Rows that all belong together give None.
    """
    units = np.unique(_units(task), return_inverse=True)[1]
    if (count := int(units.max()) + 1) < 2:
        return None
    mean = float(errors.mean())
    variance = np.square(np.bincount(units, errors - mean) / len(errors)).sum()
    variance *= count / (count - 1)
    t = float(stdtrit(count - 1, (1 + CONFIDENCE) / 2))
    if task.classes is None:
        factor = np.exp(t * variance**0.5 / (2 * mean)) if mean else 1.0
        return [float(mean**0.5 / factor), float(mean**0.5 * factor)]
    # Wilson's interval, for as many independent rows as would vary this much.
    stretches = stretch_numbers(task.test.site_index, task.answers(task.test))[-1] + 1
    rows = min(mean * (1 - mean) / variance, len(errors)) if variance else stretches
    pull = t * t / rows
    centre = (1 - mean + pull / 2) / (1 + pull)
    margin = (pull * mean * (1 - mean) + pull * pull / 4) ** 0.5 / (1 + pull)
    return [float(max(centre - margin, 0)), float(min(centre + margin, 1))]


def _units(task: Task) -> Ints:
    """Number the groups of test rows that can be taken as independent."""
    table = task.test
    known = {task.training.sites[site] for site in np.unique(task.training.site_index)}
    sites = {table.sites[site] for site in np.unique(table.site_index)}
    if len(sites) > 1 and (task.holdout == "site" or not sites & known):
        return table.site_index
    count = min(max(len(table) // span_hops(table), 1), MAX_BLOCKS)
    blocks = np.arange(len(table)) * count // len(table)
    # A stretch of one target stays together, in the block where it begins.
    stretches = stretch_numbers(table.site_index, task.answers(table))
    return blocks[stretches.searchsorted(stretches)]
