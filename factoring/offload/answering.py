"""Making a bundle whose top node answers, from one whose cloud does."""

from dataclasses import replace

import numpy as np

from thinwire.bundle.bundle import Bundle, Node
from thinwire.factoring.measure import measure_bytes, spread
from thinwire.factoring.table import FeatureTable
from thinwire.operators.blocks import Evidence, Partials
from thinwire.operators.errors import UserError
from thinwire.operators.frames.tables import learn_tables
from thinwire.operators.models.interfaces import Outcome
from thinwire.operators.models.networks import Singles
from thinwire.operators.offload.answers import Answering, AnswerLayout
from thinwire.operators.offload.policy import Exits

_MOST_ROWS = 60_000
_STRETCH = 250


def placed(bundle: Bundle, table: FeatureTable) -> Bundle:
    """Return the bundle with its head where the pipeline's `offload` puts it."""
    pipeline, cloud = bundle.pipeline, bundle.cloud
    if pipeline.offload.is_learnt:
        raise UserError(
            f'{pipeline.origin}: offload: "learnt" needs a network with exits, which `thinwire '
            'train --exits` makes. Here, choose "never" or "always".'
        )
    if pipeline.offload.node is None:
        return bundle
    table = in_stretches(table, _MOST_ROWS)
    outcome = _outcome(bundle, table)
    each = tuple(
        (len(output.classes), 1) if output.classes else (0, own.prediction.itemsize // 4)
        for output, own in zip(cloud.output.each, outcome.each, strict=True)
    )
    # Only a gateway revises, and only a head that looks back depends on other ticks' evidence.
    revisable = cloud.look_back > 1 and bool(bundle.inputs[0].inputs)
    layout = AnswerLayout(
        each[0][0],
        sum(words for _, words in each),
        (Evidence.PRESENT + 1) * cloud.look_back * len(bundle.devices) * revisable,
        np.empty(0, np.int64),
        each if len(each) > 1 else None,
    )
    made = with_answers(bundle, table, layout, layout.pack(outcome))
    cloud.report.update(measure_bytes(made, table))
    return made


def with_answers(
    bundle: Bundle,
    table: FeatureTable,
    layout: AnswerLayout,
    codes: Partials,
    exits: Exits | None = None,
) -> Bundle:
    """Let the top node answer, with coding tables learnt from its `codes` for a table's rows."""
    (top,) = bundle.inputs
    answering = Answering(layout, learn_tables(codes, layout.alphabets, table.starts), exits)
    bundle.cloud.report["offload"] = {"mode": bundle.pipeline.offload.mode, "node": top.name}
    parts = {**bundle.parts, top.name: replace(top.part, answering=answering)}
    return Bundle(bundle.pipeline, parts, bundle.cloud)


def exit_inputs(top: Node, table: FeatureTable) -> Singles:
    """Return what a node's exits take for a table's rows."""
    return top.network_inputs(top.given(table.values))


def in_stretches(table: FeatureTable, most: int) -> FeatureTable:
    """Return at most so many rows, in stretches from all over a table."""
    if len(table) <= most:
        return table
    firsts = spread(len(table) // _STRETCH, most // _STRETCH) * _STRETCH
    return table.take((firsts[:, None] + np.arange(_STRETCH)).ravel())


def _outcome(bundle: Bundle, table: FeatureTable) -> Outcome:
    stacked = bundle.with_history(bundle.partials(table.values), table.site_index, table.ticks)
    return bundle.predict(stacked, table.ticks)
