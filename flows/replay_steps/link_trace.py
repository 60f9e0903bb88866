"""A replay's offload policy over a link that a trace describes. Its figures are estimates."""

from collections import Counter
from typing import Any

import numpy as np

from thinwire.bundle.bundle import Bundle
from thinwire.bundle.recording_spec import RecordingSpec
from thinwire.edge.offload.answerer import Answered
from thinwire.operators.blocks import Floats, Ints
from thinwire.operators.errors import UserError
from thinwire.operators.features.channels import Channel
from thinwire.operators.models.interfaces import Place
from thinwire.operators.offload.costs import STEADY, Trace
from thinwire.operators.offload.policy import Signals
from thinwire.recordings.recording import RecordingsLike, open_recording

MOST_SPELLS = 24
_COLUMNS = {"kbit_s": None, "round_trip_ms": None, "load": 0.0, "battery": 1.0}
"""A trace's columns, and what stands for those that may be left out."""


def read_trace(source: RecordingsLike) -> Trace:
    """Read a table of `seconds` and `_COLUMNS`. A rate of zero is an outage."""
    with open_recording(source, RecordingSpec(time=("seconds",), time_format="s")) as table:
        found = {name: column for name in _COLUMNS if (column := table.find(name))}
        for name, default in _COLUMNS.items():
            if name not in found and default is None:
                raise UserError(
                    f'{table.label}: there is no column "{name}". A trace has seconds, kbit_s and '
                    "round_trip_ms, and may have load and battery."
                )
        blocks = list(table.blocks([Channel(column) for column in found.values()]))
        if not blocks or table.statistics().set_aside:
            raise UserError(f"{table.label}: expected rows of numbers, each with its seconds.")
    seconds = np.concatenate([block.times_ns for block in blocks]) / 1e9
    given = dict(zip(found, np.concatenate([it.values for it in blocks], axis=1), strict=True))
    up = given["kbit_s"] > 0
    given["round_trip_ms"][~up] = 0
    for name, values in given.items():
        most = 1 if name == "battery" else 1e12
        for row in np.flatnonzero(~((values >= 0) & (values <= most)))[:1]:
            raise UserError(
                f"{table.label}: at {seconds[row]:g} seconds, expected a {name} "
                f"{'from 0 to 1' if most == 1 else 'of zero or more'}, got {values[row]:g}."
            )
    kbit_s, round_trip_ms, load, battery = ((_COLUMNS | given)[name] for name in _COLUMNS)
    rows = Signals(up, kbit_s, np.asarray(round_trip_ms) / 1000, 0.0, load, battery)
    return Trace(seconds - seconds[0], rows)


class TracedAnswers:
    """The `AnswerHandler` of a replay. At each site, the trace begins with the first tick."""

    def __init__(self, bundle: Bundle, link: RecordingsLike | Trace | None) -> None:
        self._pipeline = bundle.pipeline
        self._exits = bundle.answering and bundle.answering.exits
        if link is not None and not self._exits:
            raise UserError('--link applies only to a bundle with offload = "learnt".')
        self._is_default = link is None
        self._trace = (
            STEADY if link is None else link if isinstance(link, Trace) else read_trace(link)
        )
        self._rows_a_spell = -(-len(self._trace.seconds) // MOST_SPELLS)
        self._firsts: dict[str, int] = {}
        self.offloaded = 0
        self._spells: dict[int, Counter[str]] = {}

    def signals(self, site: str, ticks: Ints) -> Signals:
        pipeline = self._pipeline
        timing = pipeline.receipts_ns / 1e9, pipeline.offload.costs.timeout_s
        return self._trace.sensed(self._seconds(site, ticks), *timing)

    def take(self, answered: Answered) -> None:
        if not self._exits:
            return
        seconds = self._seconds(answered.joined[0].site, answered.ticks)
        world, offloaded = self._trace.at(seconds), answered.offloaded
        self.offloaded += int(offloaded.sum())
        deeper = np.asarray(answered.outcome.places == Place.DEEP)
        sizes = self._exits.policy.offload_bytes, self._pipeline.hop_ns / 1e9
        spent = self._pipeline.offload.costs.spend(deeper, offloaded, world, *sizes)
        figures = {
            "shallow": ~deeper,
            "deep": deeper & ~offloaded,
            "offloaded": offloaded,
            "fallback": offloaded & ~spent.answered,
            "latency_ms": 1000 * spent.latency_s,
            "watts": spent.watts,
            "up": world.up,
            "kbit_s": world.kbit_s,
            "round_trip_ms": 1000 * world.round_trip_s,
        }
        spells = self._trace.row_at(seconds) // self._rows_a_spell
        for spell in np.unique(spells).tolist():
            own, sums = spells == spell, self._spells.setdefault(spell, Counter())
            sums.update({name: values[own].sum().item() for name, values in figures.items()})
            sums["ticks"] += int(own.sum())

    def summary(self) -> dict[str, Any]:
        """Return, under `offload`, means for the whole replay and for each spell of the trace."""
        if not self._spells:
            return {}
        total: Counter[str] = Counter()
        spells = []
        for spell, sums in sorted(self._spells.items()):
            total.update(sums)
            spells.append(
                {"from_s": self._trace.seconds[spell * self._rows_a_spell]} | _means(sums)
            )
        return {"offload": _means(total) | {"default_link": self._is_default, "spells": spells}}

    def _seconds(self, site: str, ticks: Ints) -> Floats:
        first = self._firsts.setdefault(site, int(ticks[0]))
        return np.asarray((ticks - first) * self._pipeline.hop_ns / 1e9)


def _means(sums: Counter[str]) -> dict[str, Any]:
    return {name: total / sums["ticks"] for name, total in sums.items()} | {"ticks": sums["ticks"]}
