"""Reading predictions back from Kafka records, without parsing most of them.

Sites replay one tape, so the text after a row's site and time comes again and again. Each such
answer is parsed once and then found by its bytes, which costs about a tenth as much.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import orjson

from thinwire.bundle.bundle import Bundle
from thinwire.operators.blocks import Bools, Floats, Ints
from thinwire.operators.join.revisions import revision
from thinwire.operators.models.output import Label

_MOST_KEPT_BYTES = 128 << 20
_MOST_KEPT = 1 << 18
_BEST_REVISION = revision(0, b"")


class PredictionRows(NamedTuple):
    """Rows of predictions."""

    sites: Ints
    ticks: Ints
    """-1 for a time that is no tick."""
    values: Floats
    """As `tape.rows_of` lays them out."""
    incomplete: Bools
    """A device was missing or assumed."""
    revisable: Bools
    """The revision says that some evidence was lacking."""


class PredictionReader:
    """Turns the records of one bundle's predictions into arrays."""

    def __init__(self, bundle: Bundle) -> None:
        self._pipeline = bundle.pipeline
        self._columns: dict[str, dict[Label, int]] = {}
        """The fields of an answer. Those that hold a label have the index of each class."""
        for output in bundle.cloud.output.each:
            self._columns[output.column()] = {it: i for i, it in enumerate(output.classes or ())}
            self._columns |= {name: {} for name in output.figure_names}
        self._ticks: dict[bytes, int] = {}
        self._known: dict[bytes, int] = {}
        self._known_bytes = 0
        self._table = np.empty((1024, 2 + len(self._columns)))
        self.unreadable = 0
        """How many records were not predictions of their key's site."""

    def read(self, records: Iterable[tuple[int, bytes, bytes]]) -> PredictionRows:
        """Read records, each given as its site's number, its key and its value."""
        if self._known_bytes > _MOST_KEPT_BYTES or len(self._known) + len(self._ticks) > _MOST_KEPT:
            self._known, self._ticks, self._known_bytes = {}, {}, 0
        sites, counts = [], []
        ticks: list[int] = []
        kinds: list[int] = []
        tick_of, kind_of = self._ticks.get, self._known.get
        for site, key, value in records:
            before, *rows = value.split(b'{"site":"%b","time":"' % key)
            if before not in (b"", b"[") or not rows:
                self.unreadable += 1
                continue
            sites.append(site)
            counts.append(len(rows))
            for row in rows:
                time, _, answer = row.partition(b"Z")
                ticks.append(tick_of(time) or self._new_time(time))
                kind = kind_of(answer)
                kinds.append(self._new_answer(answer) if kind is None else kind)
        table = self._table[kinds]
        return PredictionRows(
            np.repeat(np.array(sites, np.int64), counts),
            np.array(ticks, np.int64),
            table[:, 2:],
            table[:, 0] > 0,
            table[:, 1] > 0,
        )

    def _new_time(self, time: bytes) -> int:
        try:
            time_ns = int(np.datetime64(time.decode(), "ns").astype(np.int64))
        except ValueError:
            return -1
        first_ns = self._pipeline.time_ns(0) + self._pipeline.features.horizon_ns
        tick, rest = divmod(time_ns - first_ns, self._pipeline.hop_ns)
        return self._ticks.setdefault(time, -1 if rest else tick)

    def _new_answer(self, answer: bytes) -> int:
        kind = self._known[answer] = len(self._known)
        self._known_bytes += len(answer)
        if kind == len(self._table):
            self._table = np.concatenate([self._table, self._table])
        try:
            row = orjson.loads(b"{" + answer[2:].rstrip(b",]"))
            self._table[kind] = [
                bool(row["missing"] or row["assumed"]),
                row["revision"] < _BEST_REVISION,
                *(index[row[it]] if index else row[it] for it, index in self._columns.items()),
            ]
        except (ValueError, KeyError, TypeError):
            # It passes for complete, and equals no answer.
            self._table[kind] = [0, 0, *[-np.inf] * len(self._columns)]
        return kind
