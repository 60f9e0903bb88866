"""What every node of a bundle sends for a table, with each device encoded only once."""

from collections.abc import Iterator

import numpy as np

from thinwire.bundle.bundle import Bundle, Node
from thinwire.factoring.table import FeatureTable
from thinwire.operators.blocks import Ints, Partials

_CHUNK_VALUES = 1 << 22


class Sent:
    """The partials of some rows of a table, by default all. They equal `Node.partials`."""

    def __init__(self, bundle: Bundle, table: FeatureTable, rows: Ints | None = None) -> None:
        self._bundle, self._table, self._rows = bundle, table, rows
        self._count = len(table if rows is None else rows)
        self._own: dict[str, list[Partials]] = {}
        self.by_node: dict[str, Partials] = {}
        for node in bundle.inputs:
            self._send(node)

    def stacked(self, silent: str | None = None) -> Partials:
        """Return what reaches the cloud, if need be with one device silent."""
        return np.concatenate([self._without(node, silent) for node in self._bundle.inputs])

    def _send(self, node: Node) -> Partials:
        own = [np.concatenate(list(self._encoded(node)), axis=1)] if node.part.encoder else []
        self._own[node.name] = own
        sent = self.by_node[node.name] = node.merge(
            np.concatenate([*own, *map(self._send, node.inputs)])
        )
        return sent

    def _encoded(self, node: Node) -> Iterator[Partials]:
        assert node.part.encoder
        columns = [self._table.values[feature.name] for feature in node.part.features]
        step = max(_CHUNK_VALUES // len(columns), 1)
        for start in range(0, max(self._count, 1), step):
            some = slice(start, start + step)
            rows = some if self._rows is None else self._rows[some]
            yield node.part.encoder.encode(np.stack([column[rows] for column in columns]))

    def _without(self, node: Node, silent: str | None) -> Partials:
        if silent not in node.devices:
            return self.by_node[node.name]
        own = self._own[node.name]
        if node.name == silent and node.own_silence is not None:
            own = [node.own_silence.repeat(self._count, axis=1)]
        return node.merge(np.concatenate(own + [self._without(it, silent) for it in node.inputs]))
