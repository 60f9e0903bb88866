"""The head's answers for joined ticks, and their form as a table."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise, starmap

import numpy as np
import polars as pl

from thinwire.bundle.bundle import Bundle
from thinwire.flows.cloud_steps.catalogue import Catalogue, Checked, ModelVersion
from thinwire.flows.cloud_steps.join import Ready
from thinwire.operators.blocks import Bools, Evidence, Ints, Partials
from thinwire.operators.frames.extension import LACKING
from thinwire.operators.frames.format import MISFIT
from thinwire.operators.join.join import Joined, silent_run, stack, ticks_of
from thinwire.operators.join.lacking import name_lacking, stack_lacking
from thinwire.operators.join.revisions import account, revision
from thinwire.operators.models.distance import DistanceHead
from thinwire.operators.models.interfaces import MADE_AT, Outcome, Place
from thinwire.operators.models.intervals import MISSING_CODE
from thinwire.transport.kafka.records import DeadLetter

ROWS_A_TABLE = 16_384
ROWS_A_TEXT = 500
"""Making a table has a high fixed cost, while JSON is quickest when it fits the cache."""


@dataclass(frozen=True, slots=True)
class Predictions:
    """One bundle's predictions for stretches of ticks, each with one site and one evidence."""

    bundle: Bundle
    sites: Sequence[str]
    evidence: list[bytes]
    revisions: Ints
    lengths: Ints
    times_ns: Ints
    outcome: Outcome
    lacking: Bools | None = None
    """(the bundle's channels, rows). None if no row lacked any."""
    unseen: Bools | None = None
    """Likewise, the channels that a detector left out. After a gap they lack nothing, but their
    windows are still too empty to give a feature."""

    def __len__(self) -> int:
        return len(self.times_ns)

    def missing_channels(self) -> tuple[list[list[str]], Ints]:
        """Return the distinct lists of channels that rows lacked, and which each row has."""
        if self.lacking is None:
            return [[]], np.zeros(len(self), np.int64)
        return name_lacking(self.bundle.channels, self.lacking)


def predict(
    catalogue: Catalogue, block_rows: int, batch: list[Ready | DeadLetter]
) -> Iterator[Predictions | DeadLetter]:
    """Run the head once for many sites, in blocks of about `block_rows`."""
    by_version: dict[ModelVersion, Ready] = {}
    for item in batch:
        if isinstance(item, DeadLetter):
            yield item
        elif (ready := by_version.setdefault(item.version, item)) is not item:
            ready.joined.extend(item.joined)
            ready.sets.extend(item.sets)
    for (generation, bundle_id), joined, sets in by_version.values():
        bundle = catalogue.bundle(bundle_id)
        joined.sort(key=lambda it: it.site)
        for lot in _lots([it.stop - it.start for it in joined], block_rows):
            yield _predict(bundle, generation, joined[lot])
        sets.sort(key=lambda it: it[0][0])
        for lot in _lots([it[0][4][1] - it[0][4][0] for it in sets], ROWS_A_TABLE):
            yield from _predict_sets(bundle, generation, sets[lot], block_rows)


def _lots(lengths: list[int], rows: int) -> Iterator[slice]:
    """Cut stretches into lots of about equal size, each as near to `rows` as can be."""
    ends = list(accumulate(lengths))
    count = round(ends[-1] / rows) or 1 if ends else 0
    cuts = {bisect_left(ends, ends[-1] * (lot + 1) / count) + 1 for lot in range(count)}
    return starmap(slice, pairwise([0, *sorted(cuts)]))


def _predict(bundle: Bundle, generation: int, joined: list[Joined]) -> Predictions:
    ticks, stacked = stack(joined)
    evidence = [it.evidence for it in joined]
    ranks = [
        revision(generation, known, it.shortfall, it.era)
        for it, known in zip(joined, evidence, strict=True)
    ]
    sites, lengths = [it.site for it in joined], np.array([it.stop - it.start for it in joined])
    outcome = bundle.conclude(stacked, ticks)
    times_ns, lacking = _times(bundle, ticks), stack_lacking(joined, bundle.channel_counts)
    unseen = _unseen(bundle, stacked)
    return Predictions(
        bundle, sites, evidence, np.array(ranks), lengths, times_ns, outcome, lacking, unseen
    )


def _predict_sets(
    bundle: Bundle, generation: int, sets: list[list[Checked]], block_rows: int
) -> Iterator[Predictions | DeadLetter]:
    """Decode each input's frames together, straight into what the head takes."""
    decoded, known = [], []
    lacks: list[tuple[int, int, Bools]] = []
    firsts = accumulate(bundle.channel_counts, initial=0)
    for node, frames in zip(bundle.inputs, zip(*sets, strict=True), strict=True):
        sites, _, _, payloads, headers, _ = zip(*frames, strict=True)
        partials, sound = node.frames.decode(payloads, headers, compiled=True)
        decoded.append(partials)
        known.append([header[5] or node.frames.all_present for header in headers])
        channel = next(firsts)
        for at in [at for at, header in enumerate(headers) if header[3] & LACKING]:
            own, _ = node.frames.gaps(payloads[at], headers[at])
            if own is not None and sound[at]:
                lacks.append((channel, at, own))
        for place in () if all(sound) else np.flatnonzero(np.logical_not(sound)):
            known[-1][place] = bytes([Evidence.SILENT]) * len(node.devices)
            yield DeadLetter(sites[place], node.name, "malformed", MISFIT, payloads[place])
    evidence = list(map(b"".join, zip(*known, strict=True)))
    ranks = np.array([revision(generation, it) for it in evidence])
    starts, stops = np.array([header[:2] for header in headers]).T
    ticks, lengths, first = ticks_of(starts, stops), stops - starts, 0
    lacking = _lay_out(lacks, len(bundle.channels), lengths) if lacks else None
    for lot in _lots(lengths.tolist(), block_rows):
        rows = slice(first, first := first + int(lengths[lot].sum()))
        stacked = np.concatenate([it[:, rows] for it in decoded])
        outcome, times_ns = bundle.conclude(stacked, ticks[rows]), _times(bundle, ticks[rows])
        absent = None if lacking is None else lacking[:, rows], _unseen(bundle, stacked)
        yield Predictions(
            bundle, sites[lot], evidence[lot], ranks[lot], lengths[lot], times_ns, outcome, *absent
        )


def _unseen(bundle: Bundle, stacked: Partials) -> Bools | None:
    """Mark the channels of which a detector got no feature. Its codes are one to a feature."""
    if bundle.answering or not isinstance(bundle.cloud.head, DistanceHead):
        return None
    if (known := stacked != MISSING_CODE).all():
        return None
    places = {channel: place for place, channel in enumerate(bundle.channels)}
    features = (it for device in bundle.devices for it in bundle.parts[device].features)
    seen = np.zeros((len(places), stacked.shape[1]), bool)
    for feature, own in zip(features, known, strict=True):
        seen[places[str(feature.channel)]] |= own
    return ~seen


def _lay_out(lacks: list[tuple[int, int, Bools]], channels: int, lengths: Ints) -> Bools:
    """Put what frames lacked in one array, each given with its first channel and its set."""
    starts = [0, *lengths.cumsum().tolist()]
    lacking = np.zeros((channels, starts[-1]), bool)
    for channel, place, own in lacks:
        lacking[channel : channel + len(own), starts[place] : starts[place + 1]] = own
    return lacking


def _times(bundle: Bundle, ticks: Ints) -> Ints:
    return bundle.pipeline.time_ns(ticks) + bundle.pipeline.features.horizon_ns


def empty_table(bundle: Bundle) -> pl.DataFrame:
    """Return the columns of `bundle`'s predictions, with no rows."""
    silence = np.concatenate([node.frames.silence for node in bundle.inputs] * bundle.look_back)
    nothing = Joined("", 0, 1, [silent_run(silence, len(bundle.devices))])
    return to_table(_predict(bundle, 0, [nothing])).clear()


def to_table(predictions: Predictions) -> pl.DataFrame:
    """Return the rows that users see. `time` is in nanoseconds."""
    bundle, outcome = predictions.bundle, predictions.outcome
    stretch = np.repeat(np.arange(len(predictions.lengths)), predictions.lengths)
    kinds = {evidence: index for index, evidence in enumerate(dict.fromkeys(predictions.evidence))}
    accounts = pl.DataFrame(
        [account(bundle.devices, evidence) for evidence in kinds],
        {"missing": pl.List(pl.String), "assumed": pl.List(pl.String)},
        orient="row",
    )
    columns = {
        "site": pl.Series(predictions.sites).gather(stretch),
        "time": predictions.times_ns,
    }
    for output, own in zip(bundle.cloud.output.each, outcome.each, strict=True):
        classes, answers = output.classes, own.prediction
        columns[output.column()] = (
            answers if classes is None else pl.Series(classes).gather(answers)
        )
        if own.figures is not None:
            # A node's own answer travels without its figures.
            for name, figures in zip(output.figure_names, own.figures, strict=True):
                columns[name] = pl.Series(figures, nan_to_null=outcome.places is not None)
        for name, (lists, which) in output.name_lists(own).items():
            columns[name] = pl.Series(lists, dtype=pl.List(pl.String)).gather(which)
    kind = np.array([kinds[evidence] for evidence in predictions.evidence])
    revisions = pl.Series("revision", predictions.revisions[stretch])
    named = pl.Series("bundle", [bundle.id]).new_from_index(0, len(stretch))
    places = np.full(len(stretch), Place.CLOUD) if outcome.places is None else outcome.places
    made_at = pl.Series("made_at", MADE_AT).gather(places)
    lists, which = predictions.missing_channels()
    lacked = pl.Series("missing_channels", lists, pl.List(pl.String)).gather(which)
    last = [*accounts[kind[stretch]], revisions, named, made_at, lacked]
    return pl.DataFrame(columns).hstack(last)
