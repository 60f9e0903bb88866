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
        own = None if silent is None else self._bundle.node(silent).own_silence
        if silent is None or own is None:
            return np.concatenate([self.by_node[node.name] for node in self._bundle.inputs])
        own = own.repeat(self._count, axis=1)
        return np.concatenate([self._with(node, silent, own) for node in self._bundle.inputs])

    def lacking(self, device: str, channel: str) -> Partials:
        """Return what reaches the cloud when one channel of a device is dead."""
        own = np.concatenate(list(self._encoded(self._bundle.node(device), channel)), axis=1)
        return np.concatenate([self._with(node, device, own) for node in self._bundle.inputs])

    def _send(self, node: Node) -> Partials:
        own = [np.concatenate(list(self._encoded(node)), axis=1)] if node.part.encoder else []
        self._own[node.name] = own
        sent = self.by_node[node.name] = node.merge(
            np.concatenate([*own, *map(self._send, node.inputs)])
        )
        return sent

    def _encoded(self, node: Node, dead: str | None = None) -> Iterator[Partials]:
        assert node.part.encoder
        columns = [self._table.values[feature.name] for feature in node.part.features]
        step = max(_CHUNK_VALUES // len(columns), 1)
        for start in range(0, max(self._count, 1), step):
            some = slice(start, start + step)
            rows = some if self._rows is None else self._rows[some]
            values = np.stack([column[rows] for column in columns])
            values[[feature.channel == dead for feature in node.part.features]] = np.nan
            yield node.part.encoder.encode(values)

    def _with(self, node: Node, device: str, partials: Partials) -> Partials:
        """Return what a node sends when one device's own partials are replaced."""
        if device not in node.devices:
            return self.by_node[node.name]
        own = [partials] if node.name == device else self._own[node.name]
        below = [self._with(it, device, partials) for it in node.inputs]
        return node.merge(np.concatenate(own + below))
