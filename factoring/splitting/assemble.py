"""The last step for every model family: from encoders, mergers and a head to a bundle."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from thinwire.bundle.bundle import Bundle, Cloud, Node, Part
from thinwire.factoring.measure import measure
from thinwire.factoring.offload.answering import placed
from thinwire.factoring.sent_partials import Sent
from thinwire.factoring.splitting import flash
from thinwire.factoring.table import FeatureTable
from thinwire.operators.blocks import Partials
from thinwire.operators.errors import UserError
from thinwire.operators.models.interfaces import Encoder, Head, Merger
from thinwire.operators.models.output import Output


@dataclass(frozen=True)
class Piece:
    """An encoder, and the names of the features that it takes."""

    features: tuple[str, ...]
    encoder: Encoder


def assemble(
    table: FeatureTable,
    pieces: Mapping[str | None, Piece],
    head: Head,
    output: Output,
    description: str,
    mergers: Mapping[str, Merger] | None = None,
    look_back: int = 1,
) -> Bundle:
    """Build a bundle, with coding tables learnt from `table` and a report measured on it.

    `pieces` is by device, with None for the calendar. A device without one sends nothing.
    """
    if not pieces.keys() - {None}:
        raise UserError("the model uses no feature of any device, so there is nothing to split.")

    def part(owner: str | None) -> Part:
        piece = pieces.get(owner)
        return Part(
            channels=table.channels.get(owner, ()) if owner else (),
            features=tuple(table.features[name] for name in piece.features) if piece else (),
            encoder=piece.encoder if piece else None,
            merger=(mergers or {}).get(owner) if owner else None,
        )

    parts = {name: part(name) for name in table.pipeline.devices}
    cloud = Cloud(head, output, part(None), look_back=look_back)
    untabled = Bundle(table.pipeline, dict(parts), cloud)
    nodes = map(untabled.node, table.pipeline.devices)
    if coded := [node for node in nodes if node.devices and node.alphabets is not None]:
        sent = Sent(untabled, table).by_node
        for node in coded:
            parts[node.name] = _learn(node, sent[node.name], table)
    report = {"model": description} | measure(Bundle(table.pipeline, parts, cloud), table)
    return placed(Bundle(table.pipeline, parts, replace(cloud, report=report)), table)


def _learn(node: Node, partials: Partials, table: FeatureTable) -> Part:
    # A frame leaves out absent devices, so ticks without any teach nothing about what is sent.
    heard = np.logical_or.reduce([table.present[device] for device in node.devices])
    starts = table.starts | ~np.roll(heard, 1)
    return flash.coded(node, partials[:, heard], starts[heard], table.pipeline.flash_bytes)
