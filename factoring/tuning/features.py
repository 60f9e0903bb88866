"""Choosing which features to stop sending: those with the least gain for each bit."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

import numpy as np

from thinwire.bundle.bundle import Bundle
from thinwire.factoring.measure import spread
from thinwire.factoring.table import FeatureTable
from thinwire.factoring.training_task import Task
from thinwire.operators.blocks import Partials

_SHUFFLED_ROWS = 4000
_SHUFFLED_PREDICTIONS = 400_000


@dataclass(frozen=True, slots=True)
class _Item:
    """Features that are kept or dropped together."""

    features: tuple[str, ...]
    gain: float
    bits: float


@dataclass
class _Link:
    """What one device sends."""

    items: list[_Item]
    """The least gain for each bit first."""
    header_bits: float
    most_bits: float
    """A device that adds its terms up sends no more for having more features."""

    def bits(self, dropped: int = 0) -> float:
        kept = self.items[dropped:]
        return self.header_bits + min(sum(it.bits for it in kept), self.most_bits) if kept else 0.0

    def cuts(self) -> Iterator[tuple[float, int]]:
        """Yield the gain lost for each bit saved by dropping the first so many items."""
        whole, lost = self.bits(), 0.0
        for count, item in enumerate(self.items, 1):
            lost += item.gain
            if (saved := whole - self.bits(count)) > 0:
                yield lost / saved, count


def sent_features(bundle: Bundle) -> frozenset[str]:
    """Return the features of all devices that the model uses."""
    return frozenset(feature.name for part in bundle.parts.values() for feature in part.features)


def mostly_headers(bundle: Bundle, size: str) -> bool:
    """Whether the body is so small a part of "wire" or "payload" that only fewer devices help."""
    sent = bundle.cloud.report["bytes"]
    # On change, coarser codes also make fewer messages.
    return not bundle.pipeline.heartbeat_ticks and bool(sent["body"] < 0.1 * sent[size])


def narrowed(table: FeatureTable, kept: Collection[str]) -> FeatureTable:
    """Return a table with only some of the devices' features. The calendar is free, and stays."""
    names = [name for name in table.values if name in kept or table.owners[name] is None]
    return replace(
        table,
        values={name: table.values[name] for name in names},
        features={name: table.features[name] for name in names},
        owners={name: table.owners[name] for name in names},
        categories={name: table.categories[name] for name in names if name in table.categories},
    )


def worth_keeping(
    task: Task, bundle: Bundle, share: float, size: str, *, whole_devices: bool = False
) -> frozenset[str]:
    """Drop features until about `share` of the bytes are left, or only one feature is.

    Dropping a device's last feature saves its header too, so all of them may go at once.
    """
    links = _links(task, bundle, size, whole_devices)
    wanted = share * sum(link.bits() for link in links)
    while sum(link.bits() for link in links) > wanted:
        cuts = [
            (price, i, count)
            for i, link in enumerate(links)
            for price, count in link.cuts()
            if len(links) > 1 or count < len(link.items)
        ]
        if not cuts:
            break
        _, i, count = min(cuts)
        del links[i].items[:count]
        links = [link for link in links if link.items]
    return frozenset(name for link in links for item in link.items for name in item.features)


def _links(task: Task, bundle: Bundle, size: str, whole_devices: bool) -> list[_Link]:
    shuffler, links = _Shuffler(task, bundle), []
    for device in bundle.devices:
        node, facts = bundle.node(device), bundle.cloud.report["nodes"][device]
        names = tuple(feature.name for feature in node.part.features)
        body, whole = (8 * facts["bytes"][key] for key in ("body", size))
        if whole_devices:
            costs = {names: body}
        elif node.alphabets is None or node.part.answering:
            costs = {(name,): 32.0 for name in names}
        else:
            own = zip(names, facts["columns"], strict=False)
            costs = {(name,): max(column["bits"], 1e-3) for name, column in own}
        items = [_Item(group, shuffler.gain(device, group), bits) for group, bits in costs.items()]
        links.append(_Link(sorted(items, key=lambda it: it.gain / it.bits), whole - body, body))
    return links


class _Shuffler:
    """Measures a feature's gain as the error that is added when its values are shuffled.

    It uses training rows, which leaves the validation rows fit to judge the outcome.
    """

    def __init__(self, task: Task, bundle: Bundle) -> None:
        most = min(_SHUFFLED_ROWS, max(_SHUFFLED_PREDICTIONS // len(sent_features(bundle)), 500))
        # A head that looks back needs its rows in unbroken runs.
        run = 8 * bundle.cloud.look_back - 7
        firsts = run * spread(-(-len(task.training) // run), max(most // run, 1))
        rows = (firsts[:, None] + np.arange(run)).ravel()
        self._table = task.training.take(rows[rows < len(task.training)])
        self._bundle, self._answers = bundle, task.answers(self._table)
        self._order = np.random.default_rng(task.seed).permutation(len(self._table))
        self._sent = [node.partials(self._table.values) for node in bundle.inputs]
        self._error = self._error_of(self._sent)

    def gain(self, device: str, features: Collection[str]) -> float:
        values = self._table.values
        values = values | {name: values[name][self._order] for name in features}
        sent = [
            node.partials(values) if device in node.devices else unchanged
            for node, unchanged in zip(self._bundle.inputs, self._sent, strict=True)
        ]
        return max(self._error_of(sent) - self._error, 0.0)

    def _error_of(self, sent: list[Partials]) -> float:
        bundle, table = self._bundle, self._table
        stacked = bundle.with_history(np.concatenate(sent), table.site_index, table.ticks)
        outcome = bundle.predict(stacked, table.ticks)
        if bundle.cloud.output.classes is None:
            return float(np.square(outcome.prediction - self._answers).mean())
        if outcome.probabilities is None:
            return float((outcome.prediction != self._answers).mean())
        # The Brier score moves before any class flips.
        truth = np.arange(len(outcome.probabilities))[:, None] == self._answers
        return float(np.square(outcome.probabilities - truth).sum(axis=0).mean())
