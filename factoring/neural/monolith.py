"""One network over the features of all devices: a teacher, or a baseline."""

from typing import Any

import numpy as np

from thinwire.bundle.bundle import Bundle
from thinwire.factoring.measure import spread
from thinwire.factoring.neural.compression import member
from thinwire.factoring.neural.inputs import augmented, learn_inputs
from thinwire.factoring.neural.jax_layers import JaxLayers
from thinwire.factoring.neural.layers import Network, Tensor, Weights
from thinwire.factoring.neural.loop import Draw, Goal
from thinwire.factoring.neural.onnx_layers import PROBES, export
from thinwire.factoring.neural.settings import Settings
from thinwire.factoring.splitting.assemble import Piece, assemble
from thinwire.factoring.table import FeatureTable
from thinwire.operators.blocks import Ints
from thinwire.operators.models.networks import MonolithHead, Singles

MEASURED_ROWS = 1000
"""Floats need no coding tables, so a few rows are enough to assemble their bundle."""


class Monolith:
    """The `Model` in which devices send all their features, scaled, and the cloud does the rest."""

    def __init__(
        self, table: FeatureTable, network: Network, windows: bool, settings: Settings, goal: Goal
    ) -> None:
        self.network, self.windows, self.settings, self.goal = network, windows, settings, goal
        self.inputs = learn_inputs(table, windows)
        self._length = max(own.scaling.sources.shape[1] for own in self.inputs.values())

    def sampler(self, table: FeatureTable) -> Draw:
        """Prepare to draw batches."""
        stack = self._rows(table)[:, None]

        def draw(rows: Ints, random: np.random.Generator, augment: bool) -> Singles:
            values = stack.take(rows, axis=0)
            return augmented(values, self.settings, random) if augment else values

        return draw

    def forward(self, layers: JaxLayers, batch: Any) -> tuple[list[Tensor], Tensor]:
        """Return the network's scores. Nothing is added to the loss."""
        x = (batch if self.windows else batch[:, :, 0]).swapaxes(0, 1)
        return [self.network(layers.scope("cloud"), x, self.goal.width)[0]], 0.0

    def bundle(self, weights: Weights, table: FeatureTable, name: str) -> Bundle:
        """Export the network, which is then `bundle.cloud.head.graph`."""
        rows = self._rows(table.take(spread(len(table), PROBES))).swapaxes(1, 2)
        rows = rows if self.windows else rows[..., 0]
        graph, parameters = export(self.network, member(weights, "cloud"), rows, self.goal.width)
        order, first = [], 0
        for own in self.inputs.values():
            places = np.arange(first, first := first + own.scaling.sources.size)
            order.append(self._lengthened(places.reshape(own.scaling.sources.shape)).ravel())
        head = MonolithHead(graph, np.concatenate(order), self.goal.centre, self.goal.spread)
        pieces = {owner: Piece(own.features, own.scaling) for owner, own in self.inputs.items()}
        some, description = table.take(slice(MEASURED_ROWS)), f"{name}, {parameters:,} parameters"
        bundle = assemble(some, pieces, head, self.goal.output, description)
        bundle.cloud.report["network"] = {"parameters": parameters, "graph_bytes": len(graph.onnx)}
        return bundle

    def _rows(self, table: FeatureTable) -> Singles:
        blocks = [self._lengthened(own.rows(table)[0]) for own in self.inputs.values()]
        return np.concatenate(blocks, axis=2)

    def _lengthened(self, values: Any) -> Any:
        """Repeat along the window what has none."""
        return values if values.shape[1] == self._length else values.repeat(self._length, axis=1)
