"""A replay reduced to a few hundred slices of time for each site, as its report draws it."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from thinwire.bundle.bundle import Bundle
from thinwire.edge.nodes.node_set import Frames
from thinwire.flows.replay_steps.link_bytes import Links
from thinwire.operators.blocks import Floats, Ints
from thinwire.operators.models.output import Output, Scorer
from thinwire.recordings.ordering.spool import site_order

MOST_DRAWN = 40
"""Further sites get only their figures, so that a fleet's page stays small."""
_SLICES = 600
_SLICES_IN_ALL = 8000
_MOST_SPELLS = 2048


class Slices:
    """The count, sum, least and most of any named values, in equal slices of a span of time."""

    def __init__(self, start_ns: int, stop_ns: int, hop_ns: int, most: int) -> None:
        self.width_ns = -((start_ns - stop_ns) // (most * hop_ns)) * hop_ns
        self.count = -((start_ns - stop_ns) // self.width_ns)
        self.start_ns, self.stop_ns = start_ns, start_ns + self.count * self.width_ns
        self._figures: dict[Hashable, Floats] = {}

    def __contains__(self, name: Hashable) -> bool:
        return name in self._figures

    def add(self, name: Hashable, times_ns: Ints, values: NDArray[Any] | None = None) -> None:
        """Take values, or with None only count the times."""
        values = np.zeros(len(times_ns)) if values is None else values.astype(np.float64)
        if not (known := np.isfinite(values)).any():
            return
        at, values = (times_ns[known] - self.start_ns) // self.width_ns, values[known]
        counts, sums, lows, highs = self._figures[name] = self._of(name)
        counts += np.bincount(at, minlength=self.count)
        sums += np.bincount(at, values, self.count)
        np.minimum.at(lows, at, values)
        np.maximum.at(highs, at, values)

    def counts(self, name: Hashable) -> Floats:
        return np.asarray(self._of(name)[0])

    def shares(self, name: Hashable, of: Hashable) -> Floats:
        return self.counts(name) / np.maximum(self.counts(of), 1)

    def ranges(self, name: Hashable) -> tuple[Floats, Floats, Floats]:
        """Return the mean, least and most. They are not finite in an empty slice."""
        counts, sums, lows, highs = self._of(name)
        return sums / np.where(counts, counts, np.nan), lows, highs

    def _of(self, name: Hashable) -> Floats:
        if name in self._figures:
            return self._figures[name]
        return np.array([[0], [0], [np.inf], [-np.inf]]).repeat(self.count, axis=1)


class Sent:
    """When one site's frames for the cloud were made, in spells that widen as time goes on."""

    def __init__(self) -> None:
        self._shift = 0
        self._spells: dict[int, tuple[int, int, int, int]] = {}
        """The first tick, the stop, the frames and their payload."""

    def add(self, start: int, stop: int, frames: int, payload_bytes: int) -> None:
        old = self._spells.get(key := start >> self._shift, (start, stop, 0, 0))
        ticks = min(old[0], start), max(old[1], stop)
        self._spells[key] = *ticks, old[2] + frames, old[3] + payload_bytes
        if len(self._spells) > _MOST_SPELLS:
            spells, self._spells, self._shift = self._spells, {}, self._shift + 1
            for spell in spells.values():
                self.add(*spell)

    def between(self, borders: Floats, wire_bytes: int) -> Floats:
        """Spread bytes between borders in ticks. Each frame has an equal share of the overhead."""
        starts, stops, frames, payloads = np.array(list(self._spells.values()), float).T
        sizes = payloads + frames * (wire_bytes - payloads.sum()) / frames.sum()
        done = np.clip((borders[:, None] - starts) / np.maximum(stops - starts, 1), 0, 1)
        return np.asarray(np.diff(done @ sizes))


class SiteOutline:
    """One site's figures, and its `slices` if it is drawn."""

    def __init__(self, bundle: Bundle) -> None:
        self.links, self.sent = Links(bundle), Sent()
        self.scorers: dict[str, Scorer] = {}
        self.first_ns, self.last_ns = 2**63, -(2**63)
        self.rows = self.incomplete = 0
        self.slices: Slices | None = None


class Outline:
    """Takes frames and predictions as they are made, and then the final predictions."""

    def __init__(self, bundle: Bundle) -> None:
        self.bundle = bundle
        self.sites: dict[str, SiteOutline] = defaultdict(lambda: SiteOutline(bundle))

    def count(self, frames: Frames) -> None:
        site = self.sites[frames.site]
        for start, stop, size in site.links.count(frames) if frames.to is None else ():
            site.sent.add(start, stop, 1, size)

    def extend(self, table: pl.DataFrame) -> None:
        """Note the times that predictions cover."""
        time = pl.col("time")
        for name, first_ns, last_ns in (
            table.group_by("site").agg(a=time.min(), b=time.max()).rows()
        ):
            site = self.sites[name]
            site.first_ns, site.last_ns = min(site.first_ns, first_ns), max(site.last_ns, last_ns)

    def choose(self, onsets: Counter[str]) -> None:
        """Keep the sites that have predictions, in the order of most onsets, and draw some."""
        names = [name for name, it in self.sites.items() if it.first_ns <= it.last_ns]
        names.sort(key=lambda it: (-onsets[it], site_order(it)))
        self.sites = {name: self.sites[name] for name in names}
        hop_ns, drawn = self.bundle.pipeline.hop_ns, list(self.sites.values())[:MOST_DRAWN]
        for site in drawn:
            most = min(_SLICES, _SLICES_IN_ALL // len(drawn))
            site.slices = Slices(site.first_ns, site.last_ns + hop_ns, hop_ns, most)

    def add(self, table: pl.DataFrame, answers: Sequence[str]) -> None:
        """Take final predictions. `answers` are the columns of each target's number or class."""
        for site, rows in self._by_site(table):
            lacks = (rows["missing"].list.len() > 0) | (rows["missing_channels"].list.len() > 0)
            site.rows += rows.height
            site.incomplete += int(lacks.sum())
            if (slices := site.slices) is None:
                continue
            slices.add("rows", times_ns := rows["time"].to_numpy())
            for output, answer in zip(self.bundle.cloud.output.each, answers, strict=True):
                _add_answers(slices, output, "prediction", times_ns, rows[answer].to_numpy())
                for name in output.figure_names:
                    slices.add(("figure", name), times_ns, rows[name].to_numpy())
            for column in ("missing", "missing_channels"):
                named = rows.filter(lacks).select("time", column).explode(column).drop_nulls()
                for (name,), own in named.group_by(column):
                    slices.add((column, name), own["time"].to_numpy())

    def compare(
        self, output: Output, pairs: pl.DataFrame, categories: Sequence[str] | None
    ) -> None:
        """Take the `answer` and `target` of ticks that have both."""
        for site, rows in self._by_site(pairs.drop_nans("target")):
            times_ns, answers, truth = (rows[it].to_numpy() for it in ("time", "answer", "target"))
            scorer = site.scorers.setdefault(output.name, Scorer(output))
            scorer.add(answers, truth, categories)
            if site.slices and (output.classes or not categories):
                truth = scorer.class_indices(truth, categories) if output.classes else truth
                _add_answers(site.slices, output, "target", times_ns, truth)
                site.slices.add(("wrong", output.name), times_ns[answers != truth])

    def _by_site(self, table: pl.DataFrame) -> Iterator[tuple[SiteOutline, pl.DataFrame]]:
        for (name,), rows in table.partition_by("site", as_dict=True).items():
            yield self.sites[str(name)], rows


def _add_answers(
    slices: Slices, output: Output, kind: str, times_ns: Ints, answers: NDArray[Any]
) -> None:
    slices.add((kind, output.name), times_ns, answers)
    for index in np.unique(answers).tolist() if output.classes else ():
        slices.add((kind, output.name, index), times_ns[answers == index])
