"""Making a bundle whose top node answers, from one whose cloud does."""

from dataclasses import replace
from typing import Any

import numpy as np

from thinwire.bundle.bundle import Bundle, Node
from thinwire.edge.offload.answerer import network_inputs
from thinwire.factoring.measure import measure_bytes, spread
from thinwire.factoring.table import FeatureTable
from thinwire.operators.blocks import Evidence, Partials, Run
from thinwire.operators.errors import UserError
from thinwire.operators.frames.format import mixed_radix_bytes, peek
from thinwire.operators.frames.tables import learn_tables
from thinwire.operators.models.interfaces import Outcome
from thinwire.operators.models.networks import Singles
from thinwire.operators.offload.answers import Answering, AnswerLayout
from thinwire.operators.offload.policy import Exits, Signals

_MOST_ROWS = 60_000
_MOST_MEASURED = 5000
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
    outcome, classes = _outcome(bundle, table), len(cloud.output.classes or ())
    # Only a gateway revises, and only a head that looks back depends on other ticks' evidence.
    revisable = cloud.look_back > 1 and bool(bundle.inputs[0].inputs)
    layout = AnswerLayout(
        classes,
        1 if classes else outcome.prediction.itemsize // 4,
        (Evidence.PRESENT + 1) * cloud.look_back * len(bundle.devices) * revisable,
        np.empty(0, np.int64),
    )
    made = with_answers(bundle, table, layout, layout.pack(outcome))
    cloud.report.update(answer_bytes(made, table))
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


def answer_bytes(bundle: Bundle, table: FeatureTable) -> dict[str, Any]:
    """As `measure_bytes`, for a top node that may send answers. A policy has a steady link."""
    measured = measure_bytes(bundle, table)
    if (answering := bundle.answering) is None:
        return measured
    (top,), layout, table = bundle.inputs, answering.layout, in_stretches(table, _MOST_MEASURED)
    ends = np.roll(table.starts, -1) | ((table.ticks + 1) % measured["frame_ticks"] == 0)
    if answering.exits:
        outcome, offloaded = answering.exits.decide(exit_inputs(top, table), Signals())
        codes = layout.pack(outcome)
        layout.offload(codes, offloaded, top.partials(table.values)[:, offloaded])
        ends |= offloaded
    else:
        codes = layout.pack(_outcome(bundle, table))
    start, present = int(table.ticks[0]), bytes([Evidence.PRESENT]) * len(top.devices)
    run = Run(start, start + len(table), codes, present)
    frames = top.frames.pack_block(run, np.append(0, np.flatnonzero(ends) + 1))
    payload = sum(map(len, frames)) / len(table)
    body = payload - sum(peek(frame).header_bytes for frame in frames) / len(table)
    sent = {"body": body, "payload": payload, "mixed_radix": mixed_radix_bytes(layout.alphabets)}
    measured["bytes"] |= sent
    explain = "the answer" + ", or else the offloaded partial" * bool(answering.exits)
    column = {"explain": explain, "alphabet": layout.classes or None, "bits": round(8 * body, 3)}
    measured["nodes"][top.name] |= {"bytes": measured["bytes"], "columns": [column]}
    return measured


def exit_inputs(top: Node, table: FeatureTable) -> Singles:
    """Return what a node's exits take for a table's rows."""
    if top.inputs:
        return network_inputs(top, top.stacked(table.values))
    return network_inputs(top, np.stack([table.values[it.name] for it in top.part.features]))


def in_stretches(table: FeatureTable, most: int) -> FeatureTable:
    """Return at most so many rows, in stretches from all over a table."""
    if len(table) <= most:
        return table
    firsts = spread(len(table) // _STRETCH, most // _STRETCH) * _STRETCH
    return table.take((firsts[:, None] + np.arange(_STRETCH)).ravel())


def _outcome(bundle: Bundle, table: FeatureTable) -> Outcome:
    stacked = bundle.with_history(bundle.partials(table.values), table.site_index, table.ticks)
    return bundle.predict(stacked, table.ticks)
