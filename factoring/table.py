"""The features of a whole recording, as the devices would compute them."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import groupby
from typing import Any

import numpy as np
import polars as pl

from thinwire.bundle.keys import Keys
from thinwire.bundle.offload_spec import TOP_KEYS, OffloadSpec
from thinwire.bundle.pipeline import Pipeline, PipelineLike, load_pipeline
from thinwire.bundle.recording_spec import parse_recording
from thinwire.factoring.feature_plan import COPYING_KINDS, FeaturePlan, computes, lay_out
from thinwire.operators.blocks import Bools, Floats, Ints, Readings, Rows
from thinwire.operators.errors import UserError
from thinwire.operators.features.channels import Channel
from thinwire.operators.features.extractor import Extractor
from thinwire.operators.features.spec import Feature, calendar_values
from thinwire.operators.features.targets import Targets
from thinwire.operators.features.ticks import to_ticks
from thinwire.recordings.recording import Recording, RecordingsLike, open_recording

UNSEEN = "(unseen)"


@dataclass(frozen=True)
class FeatureTable:
    """One row for each site and tick that any device has, in site and time order."""

    pipeline: Pipeline
    sites: tuple[str, ...]
    site_index: Ints
    ticks: Ints
    """In hops."""
    values: dict[str, Floats]
    """NaN is missing. Text is its index in `categories`."""
    features: dict[str, Feature]
    owners: dict[str, str | None]
    """The device that computes each feature. None for the calendar."""
    channels: dict[str, tuple[Channel, ...]]
    categories: dict[str, tuple[str, ...]]
    float32: frozenset[str]
    """The features that are untouched values of float32 columns."""
    present: dict[str, Bools]
    target: Floats | None
    """One horizon after each tick."""
    target_categories: tuple[str, ...] | None
    unlearnt: frozenset[str] = frozenset()
    """The features that still wait for `normalised`."""
    counts: dict[str, int] = field(default_factory=dict)
    """Collisions, filled cells and so on, by name, over the whole recording."""
    targets: dict[str, tuple[Floats, tuple[str, ...] | None]] = field(default_factory=dict)
    """With several targets, the values and categories of those that the recording has."""

    def __len__(self) -> int:
        return len(self.ticks)

    @cached_property
    def starts(self) -> Bools:
        """Whether each row does not directly follow the one before it."""
        starts = np.ones(len(self), bool)
        starts[1:] = (np.diff(self.ticks) != 1) | (np.diff(self.site_index) != 0)
        return starts

    @property
    def target_column(self) -> str | None:
        """The target's name in `to_frame`. A forecast's differs from that of the channel."""
        name = self.pipeline.recording.target
        return f"{name}_ahead" if name and self.pipeline.features.horizon_ns else name

    def aimed_at(self, target: str) -> "FeatureTable":
        """Return the table that one of several targets would have by itself."""
        values, categories = self.targets.get(target, (None, None))
        own = replace(self, target=values, target_categories=categories, targets={})
        return replace(own, pipeline=self.pipeline.aimed_at(target))

    @property
    def each(self) -> list["FeatureTable"]:
        """A table for each target."""
        targets = self.pipeline.recording.targets
        return list(map(self.aimed_at, targets)) if len(targets) > 1 else [self]

    def take(self, rows: Ints | Bools | slice) -> "FeatureTable":
        """Return some of the rows."""
        if isinstance(rows, np.ndarray) and rows.dtype == bool:
            rows = np.flatnonzero(rows)
        return replace(
            self,
            site_index=self.site_index[rows],
            ticks=self.ticks[rows],
            values={name: column[rows] for name, column in self.values.items()},
            present={device: column[rows] for device, column in self.present.items()},
            target=None if self.target is None else self.target[rows],
            targets={name: (it[rows], texts) for name, (it, texts) in self.targets.items()},
        )

    def without_offloading(self) -> "FeatureTable":
        """Return the table with a pipeline that answers in the cloud, as a teacher's does."""
        source = {key: it for key, it in self.pipeline.source.items() if key not in TOP_KEYS}
        return replace(self, pipeline=replace(self.pipeline, offload=OffloadSpec(), source=source))

    def normalised(self, rows: Ints | Bools | slice = slice(None)) -> "FeatureTable":
        """Learn the means and deviations that the pipeline asks for from `rows`, and apply them."""
        features, values = dict(self.features), dict(self.values)
        # The samples of a raw window share the statistics of its newest, to keep its shape.
        learnt: dict[Feature, tuple[float, float]] = {}
        for name in sorted(self.unlearnt, key=lambda name: -features[name].position):
            kind = replace(features[name], name="", position=0)
            if kind not in learnt:
                learnt[kind] = moments(values[name][rows])
            centre, spread = learnt[kind]
            features[name] = replace(features[name], centre=centre, spread=spread)
            values[name] = (values[name] - centre) / spread
        return replace(self, features=features, values=values, unlearnt=frozenset())

    def to_frame(self) -> pl.DataFrame:
        """Return `site`, `time`, the features and the target. `time` is the features' own."""
        columns = [
            pl.Series("site", self.sites, pl.String).gather(self.site_index),
            pl.Series("time", self.pipeline.time_ns(self.ticks)).cast(pl.Datetime("ns", "UTC")),
        ]
        for name, values in self.values.items():
            typed = values.astype(np.float32) if name in self.float32 else values
            columns.append(_series(name, typed, self.categories.get(name)))
        for own in self.each:
            if own.target is not None:
                target = _series(str(own.target_column), own.target, own.target_categories)
                whole = own.target_categories is None and is_whole(own.target)
                columns.append(target.cast(pl.Int64) if whole else target)
        for column in columns[:2] + columns[2 + len(self.values) :]:
            if column.name in self.values:
                raise UserError(
                    f'{self.pipeline.origin}: a feature is called "{column.name}", which the table '
                    "of features needs for a column of its own. Rename it, or leave it out."
                )
        return pl.DataFrame(columns)


def moments(values: Floats) -> tuple[float, float]:
    """Return the mean and deviation of the finite values. Without any spread, it is one."""
    finite = values[np.isfinite(values)]
    return (float(finite.mean()), float(finite.std()) or 1.0) if len(finite) else (0.0, 1.0)


def is_whole(values: Floats) -> bool:
    """Whether all that is not missing is a whole number."""
    known = values[~np.isnan(values)]
    return bool(((known == known.round()) & (np.abs(known) < 2**53)).all())


def feature_table(
    pipeline: PipelineLike,
    recordings: RecordingsLike | FeatureTable,
    *,
    like: FeatureTable | None = None,
    learn: bool = True,
    ranges: bool = True,
) -> FeatureTable:
    """Compute every feature of a recording.

    With `like`, the channels, categories and normalisation are that table's, as test data needs.
    Without `learn`, normalisation is left to `FeatureTable.normalised`. Without `ranges`, the
    channels' least and greatest values, which only a bundle needs, are not sought. A table stands
    for the recording that it was computed from.
    """
    if isinstance(recordings, FeatureTable):
        return replace(recordings, values=dict(recordings.values))
    pipeline = load_pipeline(pipeline)
    with open_recording(recordings, pipeline.recording, pipeline.step_ns) as recording:
        if like is None:
            pipeline = _knowing(pipeline, recording.worked_out())
            layout = lay_out(pipeline, recording)
        else:
            layout = FeaturePlan(like.channels, like.features, like.owners, like.unlearnt)
        table = _Builder(pipeline, recording, layout, like, ranges and like is None).build()
    return table.normalised() if learn and like is None else table


def _knowing(pipeline: Pipeline, keys: dict[str, Any]) -> Pipeline:
    """Add `[recording]` keys, which a bundle then takes to the devices."""
    if not keys:
        return pipeline
    source = {**pipeline.source, "recording": {**pipeline.source.get("recording", {}), **keys}}
    recording = parse_recording(Keys(source["recording"], pipeline.origin, "recording."))
    return replace(pipeline, recording=recording, source=source)


class _Builder:
    def __init__(
        self,
        pipeline: Pipeline,
        recording: Recording,
        layout: FeaturePlan,
        like: FeatureTable | None,
        ranges: bool,
    ) -> None:
        self._pipeline, self._recording, self._layout = pipeline, recording, layout
        self._channels = [channel for own in layout.channels.values() for channel in own]
        self._own: dict[str | None, list[Feature]] = {d: [] for d in [*pipeline.devices, None]}
        for name, feature in layout.features.items():
            self._own[layout.owners[name]].append(feature)
        self._targets = []
        for column in filter(recording.find, pipeline.recording.targets):
            categories = recording.categories(column)
            if like is not None:
                categories = like.targets.get(column, (None, like.target_categories))[1]
            self._targets.append(pipeline.features.target_channel(column, categories))
        self._finds_ranges = ranges
        self._lows = np.full(len(self._channels), np.nan)
        self._highs = self._lows.copy()
        self._counts = {"collisions": 0, "filled": 0, "held": 0}

    def build(self) -> FeatureTable:
        blocks = self._recording.blocks([*self._channels, *self._targets])
        sites = {site: self._site(own) for site, own in groupby(blocks, lambda block: block.site)}
        site_ticks = [_union(rows.values()) for rows, _ in sites.values()]
        ticks = np.concatenate([np.empty(0, np.int64), *site_ticks])
        values = {d: np.empty((len(own), len(ticks))) for d, own in self._own.items() if d}
        present = {device: np.zeros(len(ticks), bool) for device in values}
        targets = {it.name: (np.full(len(ticks), np.nan), it.categories) for it in self._targets}
        first = 0
        for (rows, pairs), own_ticks in zip(sites.values(), site_ticks, strict=True):
            site = slice(first, first := first + len(own_ticks))
            for device in values:
                _place(
                    rows.pop(device, []), own_ticks, values[device][:, site], present[device][site]
                )
            for name, at, known in pairs if len(own_ticks) else []:
                places = own_ticks.searchsorted(at).clip(max=len(own_ticks) - 1)
                found = own_ticks[places] == at
                targets[name][0][site][places[found]] = known[found]

        columns = {
            f.name: row for d in values for f, row in zip(self._own[d], values[d], strict=True)
        }
        dates = calendar_values(self._own[None], self._pipeline.time_ns(ticks))
        columns |= {f.name: row for f, row in zip(self._own[None], dates, strict=True)}
        categories, float32 = self._types()
        target, texts = targets.pop(self._pipeline.recording.target or "", (None, None))
        return FeatureTable(
            pipeline=self._pipeline,
            sites=tuple(sites),
            site_index=np.repeat(np.arange(len(sites)), [len(own) for own in site_ticks]),
            ticks=ticks,
            values={name: columns[name] for name in self._layout.features},
            features=self._layout.features,
            owners=self._layout.owners,
            channels=self._with_ranges(),
            categories=categories,
            float32=float32,
            present=present,
            target=target,
            target_categories=texts,
            targets=targets,
            unlearnt=self._layout.learnt,
            counts=self._counts | self._recording.statistics().set_aside,
        )

    def _site(
        self, blocks: Iterator[Readings]
    ) -> tuple[dict[str, list[Rows]], list[tuple[str, Ints, Floats]]]:
        step_ns, spec = self._pipeline.step_ns, self._pipeline.features
        extractors = {
            device: Extractor(
                step_ns, spec.hop_ticks, channels, self._own[device], spec.offset_ticks
            )
            for device, channels in self._layout.channels.items()
            if channels
        }
        targets = {
            it.name: Targets(step_ns, spec.hop_ticks, spec.horizon_ns, it, spec.offset_ticks)
            for it in self._targets
        }
        rows: dict[str, list[Rows]] = {device: [] for device in extractors}
        pairs: list[tuple[str, Ints, Floats]] = []
        for block in blocks:
            if not len(block.times_ns):
                continue
            until, first = to_ticks(int(block.times_ns[-1]), step_ns), 0
            for device, extractor in extractors.items():
                own = slice(first, first := first + len(self._layout.channels[device]))
                rows[device] += extractor.push(_some_channels(block, own), until)
            for row, (name, target) in enumerate(targets.items(), first):
                pushed = target.push(_some_channels(block, slice(row, row + 1)), until)
                pairs += [(name, *pair) for pair in pushed]
            if self._finds_ranges:
                self._lows = np.fmin(self._lows, _extreme(np.fmin, block.values[:first]))
                self._highs = np.fmax(self._highs, _extreme(np.fmax, block.values[:first]))
        for device, extractor in extractors.items():
            rows[device] += extractor.flush()
            statistics = extractor.statistics()
            self._counts = {k: n + getattr(statistics, k) for k, n in self._counts.items()}
        return rows, pairs + [(name, *pair) for name, it in targets.items() for pair in it.flush()]

    def _with_ranges(self) -> dict[str, tuple[Channel, ...]]:
        ranged = {
            channel: replace(channel, low=float(low), high=float(high))
            for channel, low, high in zip(self._channels, self._lows, self._highs, strict=True)
            if channel.categories is None and low <= high
        }
        return {d: tuple(ranged.get(c, c) for c in own) for d, own in self._layout.channels.items()}

    def _types(self) -> tuple[dict[str, tuple[str, ...]], frozenset[str]]:
        texts = {c.name: c.categories for c in self._channels if c.categories is not None}
        narrow = {
            channel.name
            for channel in self._channels
            if self._recording.find(channel.name) in self._recording.float32
            and not computes(channel)
        }
        copies = {
            name: str(f.channel)
            for name, f in self._layout.features.items()
            if f.kind in (*COPYING_KINDS, "min", "max")
            and name not in self._layout.learnt
            and (f.per_window, f.centre, f.spread) == (False, 0.0, 1.0)
        }
        categories = {name: texts[channel] for name, channel in copies.items() if channel in texts}
        return categories, frozenset(name for name in copies if copies[name] in narrow)


def _some_channels(block: Readings, which: slice) -> Readings:
    gone = None if block.gone is None else block.gone[which]
    return Readings(block.site, block.times_ns, block.channels[which], block.values[which], gone)


def _extreme(choose: np.ufunc, values: Floats) -> Any:
    extremes = choose.reduce(values, axis=1)
    if np.isinf(extremes).any():
        return choose.reduce(np.where(np.isinf(values), np.nan, values), axis=1)
    return extremes


def _union(devices: Iterable[list[Rows]]) -> Ints:
    union = np.empty(0, np.int64)
    for chunks in filter(None, devices):
        ticks = np.concatenate([rows.ticks for rows in chunks])
        if not np.array_equal(ticks, union):
            union = np.union1d(union, ticks) if len(union) else ticks
    return union


def _place(chunks: Sequence[Rows], ticks: Ints, values: Floats, present: Bools) -> None:
    if chunks and sum(len(rows.ticks) for rows in chunks) == len(ticks):
        np.concatenate([rows.values for rows in chunks], axis=1, out=values)
        np.concatenate([rows.present for rows in chunks], out=present)
        return
    values[:] = np.nan
    for rows in chunks:
        places = ticks.searchsorted(rows.ticks)
        values[:, places], present[places] = rows.values, rows.present


def _series(name: str, values: Any, categories: tuple[str, ...] | None) -> pl.Series:
    series = pl.Series(name, values, nan_to_null=True)
    if categories is None:
        return series
    return pl.Series(name, [*categories, UNSEEN], pl.String).gather(series.cast(pl.UInt32))
