"""Final channel values in, features at the end of each hop out."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import gcd, lcm
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from thinwire.operators.blocks import Bools, Floats, Ints, Rows
from thinwire.operators.features.channels import Channel
from thinwire.operators.features.holds import Stretch
from thinwire.operators.features.spec import Feature
from thinwire.operators.features.statistics import Windows
from thinwire.operators.features.ticks import spans, squeeze

CHUNK_VALUES = 2**15
MAX_ROWS_VALUES = 2**20

_SHAPE = attrgetter("kind", "length_ticks", "min_count", "band_hz", "percent", "per_window")


@dataclass(frozen=True, slots=True)
class _Group:
    """Features that one array operation computes."""

    like: Feature
    outputs: Ints
    sources: tuple[int, ...]
    """The channels read, as rows of the history."""
    rows: Ints
    """For each feature, its index in `sources`."""
    offsets: Ints
    """For each feature, its lag, or its position in a window."""


class _Columns(NamedTuple):
    """The values kept from before and those that have just come, side by side without a copy."""

    old: Floats
    new: Floats

    def between(self, start: int, stop: int) -> Floats:
        kept = self.old.shape[1]
        new = self.new[:, max(start - kept, 0) : max(stop - kept, 0)]
        return new if start >= kept else np.concatenate([self.old[:, start:stop], new], axis=1)

    def scattered(self, runs: Ints, size: int) -> Floats:
        """Put runs of columns among missing ones. `runs` holds their starts, places and lengths."""
        starts, places, lengths = runs
        if len(starts) > max(size // 128, 4):
            result = np.full((len(self.new), size), np.nan)
            into = np.arange(lengths.sum()) - (lengths.cumsum() - lengths).repeat(lengths)
            source = self.between(starts[0], starts[-1] + lengths[-1])
            taken = (starts - starts[0]).repeat(lengths) + into
            result[:, places.repeat(lengths) + into] = source[:, taken]
            return result
        result, done = np.empty((len(self.new), size)), 0
        for start, place, length in runs.T.tolist():
            result[:, done:place] = np.nan
            result[:, place : (done := place + length)] = self.between(start, start + length)
        result[:, done:] = np.nan
        return result


class Windower:
    """Keeps the ticks that windows look back on, and computes features from them."""

    def __init__(
        self,
        step_ns: int,
        hop_ticks: int,
        channels: Sequence[Channel],
        features: Sequence[Feature],
        offset_ticks: int = 0,
    ) -> None:
        self._step_s = step_ns / 1e9
        self._hop, self._offset = hop_ticks, offset_ticks
        self._width = len(features)
        reach = max((feature.reach_ticks for feature in features), default=1)
        # Gaps are cut down to the reach, so it is rounded up to keep every pane in its place.
        grain = lcm(*{gcd(feature.length_ticks, hop_ticks) for feature in features})
        self._reach = -(-reach // grain) * grain
        self._centres = np.array([[feature.centre] for feature in features])
        self._spreads = np.array([[feature.spread] for feature in features])
        self._scaled = any((f.centre, f.spread) != (0.0, 1.0) for f in features)

        row_of = {channel.name: row for row, channel in enumerate(channels)}
        self._raw = hop_ticks == self._reach == 1 and all(f.kind == "value" for f in features)
        rows = [row_of[str(feature.channel)] for feature in features]
        kept = rows if self._raw else sorted(set(rows))
        self._kept = slice(None) if kept == list(range(len(channels))) else np.array(kept, np.int64)
        self._depth = len(kept)
        source_of = {row: source for source, row in enumerate(kept)}
        self._by_channel = np.argsort(rows, kind="stable")
        self._channel_starts = _run_starts(np.array(rows, np.int64)[self._by_channel])
        self._groups = [] if self._raw else _group(features, [source_of[row] for row in rows])

        # A chunk's panes stay in the processor's cache, unless windows are so long that it would
        # be mostly history.
        cached_ticks = CHUNK_VALUES * min(grain, 8) // max(self._depth, 1)
        self._chunk_ticks = max(cached_ticks, 4 * self._reach, 16 * hop_ticks)
        laid_out = [f.length_ticks for f in features if f.per_window or f.kind == "band"]
        widest = max(self._width, self._depth * max(laid_out, default=1), 1)
        self._chunk_rows = max(MAX_ROWS_VALUES // widest, 1)
        self.restart()

    def restart(self) -> None:
        """Forget every tick so far."""
        self._ticks = np.empty(0, np.int64)
        self._values = np.empty((self._depth, 0))
        self._open: list[int] = []
        """The hop that has had a row but has not ended, and whether it has had a value."""

    def state(self) -> dict[str, Any]:
        """Return a copy of all that `restore` needs."""
        return {"ticks": self._ticks.copy(), "values": self._values.copy(), "open": [*self._open]}

    def restore(self, state: dict[str, Any]) -> None:
        """Go back to a `state`."""
        self._ticks, self._values = state["ticks"].copy(), state["values"].copy()
        self._open = [*state["open"]]

    def push(self, stretch: Stretch) -> Iterator[Rows]:
        """Yield a row for each hop that has ended and had a tick."""
        read = _any_value(stretch.values)
        if self._raw:
            if len(read):
                features = stretch.values[self._kept]
                lacking = self._incomplete(features) & read if _has_nan(features) else None
                yield Rows(stretch.ticks, self._normalised(features), read, lacking)
            return
        hops, read = self._ended_hops(stretch, read)
        ticks = np.concatenate([self._ticks, stretch.ticks])
        values = _Columns(self._values, stretch.values[self._kept])
        recent = int(ticks.searchsorted(stretch.stop - self._reach + 1))
        self._ticks, self._values = ticks[recent:].copy(), values.between(recent, len(ticks)).copy()
        has_empty_cells = any(map(_has_nan, values))

        for span in spans(squeeze(hops * self._hop, self._reach), self._chunk_ticks):
            for first in range(span.start, span.stop, self._chunk_rows):
                chunk = slice(first, min(first + self._chunk_rows, span.stop))
                ends = hops[chunk] * self._hop + self._offset
                features = self._compute(*self._dense(ticks, values, ends))
                present = read[chunk] if read[chunk].all() else read[chunk] | _any_value(features)
                lacking = self._lacking(ticks, values, has_empty_cells, ends, features)
                lacking = None if lacking is None else lacking & present
                yield Rows(hops[chunk], self._normalised(features), present, lacking)

    def _lacking(
        self, ticks: Ints, values: _Columns, has_empty_cells: bool, ends: Ints, features: Floats
    ) -> Bools | None:
        """Mark a channel that had no value in the hop, or whose empty cells cost a feature.

        A feature that is missing only because its window is not yet full marks nothing.
        """
        stops = ticks.searchsorted(ends, "right")
        recents = ticks.searchsorted(ends - min(self._hop, self._reach), "right")
        if not has_empty_cells:
            unread = recents == stops
            return np.broadcast_to(unread, (self._depth, len(ends))) if unread.any() else None
        firsts = ticks.searchsorted(ends - self._reach, "right")
        empty = np.isnan(values.between(base := firsts[0], stops[-1]))
        before = np.zeros((self._depth, empty.shape[1] + 1), np.int32)
        empty.cumsum(axis=1, out=before[:, 1:])
        at_end = before[:, stops - base]
        lacking: Bools = at_end - before[:, recents - base] == stops - recents
        lacking |= self._incomplete(features) & (at_end > before[:, firsts - base])
        return lacking if lacking.any() else None

    def _incomplete(self, features: Floats) -> Bools:
        """For each channel and tick, whether a feature of it is missing."""
        missing = np.isnan(features)[self._by_channel]
        if len(self._channel_starts) == len(missing):
            return missing
        return np.logical_or.reduceat(missing, self._channel_starts)

    def _ended_hops(self, stretch: Stretch, read: Bools) -> tuple[Ints, Bools]:
        if self._hop == 1:
            return stretch.ticks, read
        hops, read = _by_hop((stretch.ticks + (self._hop - 1 - self._offset)) // self._hop, read)
        if self._open:
            hops, read = _by_hop(
                np.append(self._open[0], hops), np.append(bool(self._open[1]), read)
            )
        self._open = []
        if len(hops) and hops[-1] * self._hop + self._offset >= stretch.stop:
            self._open = [int(hops[-1]), int(read[-1])]
            return hops[:-1], read[:-1]
        return hops, read

    def _dense(self, ticks: Ints, values: _Columns, ends: Ints) -> tuple[Floats, Ints]:
        """Lay out each tick that a window covers, and no other. Return where the windows end."""
        first = ends[0] - self._reach + 1
        start, stop = ticks.searchsorted([first, ends[-1] + 1])
        if stop - start == ends[-1] + 1 - first:
            return np.ascontiguousarray(values.between(start, stop)), ends - first
        places = squeeze(ends, self._reach) + self._reach - 1
        # Between two gaps that were cut down, places differ from ticks by one constant.
        shifts = places - ends
        firsts = _run_starts(shifts)
        lows, highs = ends[firsts] - self._reach + 1, ends[np.append(firsts[1:], len(ends)) - 1] + 1
        # Cut the ticks into runs that have no gap, and lie wholly inside windows or outside.
        gaps = start + 1 + np.flatnonzero(np.diff(ticks[start:stop]) != 1)
        cuts = np.unique(
            np.concatenate([gaps, ticks.searchsorted(lows), ticks.searchsorted(highs)])
        )
        begins = ticks[cuts[:-1]]
        which = highs.searchsorted(begins, "right")
        runs = np.array([cuts[:-1], begins + shifts[firsts][which], np.diff(cuts)])
        return values.scattered(runs[:, begins >= lows[which]], places[-1] + 1), places

    def _compute(self, series: Floats, ends: Ints) -> Floats:
        features = np.empty((self._width, len(ends)))
        shared: dict[tuple[Any, ...], Windows] = {}
        with np.errstate(all="ignore"):
            for group in self._groups:
                like = group.like
                if like.kind in ("value", "diff"):
                    rows = np.array(group.sources)[group.rows]
                    places = (rows * series.shape[1] - group.offsets)[:, None] + ends
                    result = series.take(places)
                    if like.kind == "diff":
                        result -= series.take(places - like.length_ticks)
                else:
                    key = (group.sources, like.length_ticks, like.lag_ticks, like.per_window)
                    if key not in shared:
                        shared[key] = self._windows(series, ends, group)
                    result = _statistic(shared[key], group)
                features[group.outputs] = result
        # Arithmetic can make a NaN of either sign, depending on the order of its operands.
        np.copyto(features, np.nan, where=np.isnan(features))
        return features

    def _windows(self, series: Floats, ends: Ints, group: _Group) -> Windows:
        like = group.like
        sources = series if len(group.sources) == len(series) else series[list(group.sources)]
        starts, pane_ticks = ends - like.reach_ticks + 1, gcd(like.length_ticks, self._hop)
        windows = Windows(sources, starts, like.length_ticks, pane_ticks, self._step_s)
        return windows.standardised() if like.per_window else windows

    def _normalised(self, features: Floats) -> Floats:
        return (features - self._centres) / self._spreads if self._scaled else features


def _run_starts(values: Ints) -> Ints:
    is_new = np.ones(len(values), bool)
    np.not_equal(values[1:], values[:-1], out=is_new[1:])
    return np.flatnonzero(is_new)


def _by_hop(hops: Ints, read: Bools) -> tuple[Ints, Bools]:
    starts = _run_starts(hops)
    return hops[starts], np.logical_or.reduceat(read, starts)


def _has_nan(values: Floats) -> bool:
    return bool(np.isnan(values.min(initial=0.0)))


def _any_value(values: Floats) -> Bools:
    if len(values) and not np.isnan(values[0]).any():
        return np.ones(values.shape[1], bool)
    return np.asarray(~np.isnan(values).all(axis=0))


def _statistic(windows: Windows, group: _Group) -> Floats:
    like = group.like
    if like.kind == "sample":
        result = windows.samples(group.rows, group.offsets)
        if like.min_count <= 1:
            return result
    elif like.band_hz:
        result = windows.band(*like.band_hz)[group.rows]
    elif like.percent is not None:
        result = windows.percentile(like.percent)[group.rows]
    else:
        result = getattr(windows, like.kind)[group.rows]
    result[(windows.count < like.min_count)[group.rows]] = np.nan
    return result


def _group(features: Sequence[Feature], sources: Sequence[int]) -> list[_Group]:
    members: dict[tuple[Any, ...], list[tuple[int, int, int]]] = defaultdict(list)
    for output, (feature, source) in enumerate(zip(features, sources, strict=True)):
        if feature.kind in ("value", "diff"):
            members[_SHAPE(feature)].append((output, source, feature.lag_ticks))
        else:
            members[*_SHAPE(feature), feature.lag_ticks].append((output, source, feature.position))
    groups = []
    for found in members.values():
        outputs, read, offsets = np.array(found).T
        distinct, rows = np.unique(read, return_inverse=True)
        groups.append(_Group(features[outputs[0]], outputs, (*distinct.tolist(),), rows, offsets))
    return groups
