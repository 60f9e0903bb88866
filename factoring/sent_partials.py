"""What every node of a bundle sends for a table, with each device encoded only once."""

from collections.abc import Mapping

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
        self.own: dict[str, Partials] = {}
        """By device, the partials of its own features."""
        self.by_node: dict[str, Partials] = {}
        for node in bundle.inputs:
            self._send(node)

    def stacked(self, silent: str | None = None) -> Partials:
        """Return what reaches the cloud, if need be with one device silent."""
        own = None if silent is None else self._bundle.node(silent).own_silence
        if silent is None or own is None:
            return self.given({})
        return self.given({silent: own.repeat(self._count, axis=1)})

    def lacking(self, device: str, channel: str) -> Partials:
        """Return what reaches the cloud when one channel of a device is dead."""
        return self.given({device: self._encoded(self._bundle.node(device), channel)})

    def given(self, own: Mapping[str, Partials], rows: Ints | slice = slice(None)) -> Partials:
        """Return what reaches the cloud for some rows, when some devices' partials are `own`."""

        def sent(node: Node) -> Partials:
            if own.keys().isdisjoint(node.devices):
                return self.by_node[node.name][:, rows]
            stack = [sent(below) for below in node.inputs]
            if node.part.encoder:
                name = node.name
                stack.insert(0, own[name] if name in own else self.own[name][:, rows])
            return node.merge(np.concatenate(stack))

        return np.concatenate([sent(node) for node in self._bundle.inputs])

    def _send(self, node: Node) -> Partials:
        own = [self.own.setdefault(node.name, self._encoded(node))] if node.part.encoder else []
        sent = self.by_node[node.name] = node.merge(
            np.concatenate([*own, *map(self._send, node.inputs)])
        )
        return sent

    def _encoded(self, node: Node, dead: str | None = None) -> Partials:
        assert node.part.encoder
        columns = [self._table.values[feature.name] for feature in node.part.features]
        step, chunks = max(_CHUNK_VALUES // len(columns), 1), []
        for start in range(0, max(self._count, 1), step):
            some = slice(start, start + step)
            rows = some if self._rows is None else self._rows[some]
            values = np.stack([column[rows] for column in columns])
            values[[feature.channel == dead for feature in node.part.features]] = np.nan
            chunks.append(node.part.encoder.encode(values))
        return np.concatenate(chunks, axis=1)
