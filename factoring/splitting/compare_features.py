"""Compares the table that a model was trained on with the features that devices will compute."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from thinwire.bundle.bundle import Bundle
from thinwire.bundle.recording_spec import RecordingSpec
from thinwire.factoring.splitting.verify import scores_of
from thinwire.factoring.table import UNSEEN, FeatureTable
from thinwire.operators.blocks import Bools, Floats, Ints
from thinwire.operators.errors import UserError
from thinwire.operators.features.channels import Channel
from thinwire.operators.features.ticks import to_ticks
from thinwire.operators.models.intervals import IntervalEncoder
from thinwire.recordings.recording import Recording, RecordingsLike, open_recording
from thinwire.recordings.tables.sources import open_tables

_ROUNDING = 1e-6

_log = logging.getLogger(__name__)


def compare_features(
    expect: RecordingsLike, table: FeatureTable, bundle: Bundle, names: Sequence[str]
) -> dict[str, float]:
    """Refuse the first of `names` that differs by more than rounding, or say what was compared."""
    with _open(expect, table) as recording:
        rows, values, skipped = _matching_rows(recording, table, names)
    ours = {name: table.values[name][rows] for name in names}
    theirs = dict(zip(names, values, strict=True))

    rounding = 0
    for name in names:
        unequal = (ours[name] != theirs[name]) & ~(np.isnan(ours[name]) & np.isnan(theirs[name]))
        differs = unequal & ~_within_rounding(table, name, ours[name], theirs[name])
        if differs.any():
            raise _difference(recording.label, table, name, rows, theirs[name], differs)
        rounding += int(unequal.sum())
    flips = _flips(bundle, ours, theirs)
    changed, largest = _changes(bundle, ours, theirs, np.flatnonzero(np.any([*flips.values()], 0)))
    if changed:
        _log.warning(
            f"{recording.label}: the bundle predicts {changed:,} of {len(rows):,} rows differently "
            f"from the model on this table, by up to {largest:.3g}. The model has thresholds "
            f'between values of "{max(flips, key=lambda name: flips[name].sum())}"'
            f"{' and others' * (len(flips) > 1)} that differ only by rounding, such as pandas' "
            "running sums leave, and no device can repeat that. To make every prediction the "
            "same, train on the table that `thinwire features` writes."
        )
    return {
        "rows": len(rows),
        "rows_skipped": skipped,
        "features": len(names),
        "rounding": rounding,
        "flipped_codes": sum(int(flipped.sum()) for flipped in flips.values()),
        "changed_predictions": changed,
        "largest_change": largest,
    }


def _open(expect: RecordingsLike, table: FeatureTable) -> Recording:
    """Open a table whose time and site are named as in the recording, or as `features` does."""
    recorded, step_ns = table.pipeline.recording, table.pipeline.step_ns
    first = open_tables(expect, RecordingSpec())[0]
    site = next((name for name in (recorded.site, "site") if name and first.names.find(name)), None)
    if site is None and len(table.sites) > 1:
        raise UserError(f'{first.label}: expected a column "{recorded.site or "site"}". Add it.')
    time = recorded.time if all(map(first.names.find, recorded.time)) else ()
    spec = RecordingSpec(
        time=time or ("time",) * bool(first.names.find("time")),
        site=site,
        time_zone=recorded.time_zone,
        text=tuple(name for name in table.categories if first.names.find(name)),
    )
    if recorded.time_format:
        # The times may be spelt as in the recording, or as the user's own tool wrote them back.
        with suppress(UserError):
            return open_recording(expect, replace(spec, time_format=recorded.time_format), step_ns)
    return open_recording(expect, spec, step_ns)


def _matching_rows(
    recording: Recording, table: FeatureTable, names: Sequence[str]
) -> tuple[Ints, Floats, int]:
    """Return the rows that both have, the recording's values there, and its other rows' count."""
    sites = {site: index for index, site in enumerate(table.sites)}
    rows, values, skipped = [], [], 0
    for block in recording.blocks([Channel(name, table.categories.get(name)) for name in names]):
        site = sites.get(block.site, -1 if len(sites) > 1 else 0)
        first, stop = table.site_index.searchsorted([site, site + 1])
        steps = to_ticks(block.times_ns, table.pipeline.step_ns)
        own = table.pipeline.features.step_of(table.ticks[first:stop])
        found = np.isin(steps, own)
        rows.append(first + own.searchsorted(steps[found]))
        values.append(block.values[:, found])
        skipped += int((~found).sum())
    if not sum(map(len, rows)):
        raise UserError(
            f"{recording.label}: no row has a site and time that the data has; its first is "
            f"{_place(table, 0)}. Check the table's time zone and the spelling of its sites."
        )
    return np.concatenate(rows), np.concatenate(values, axis=1), skipped


def _within_rounding(table: FeatureTable, name: str, ours: Floats, theirs: Floats) -> Bools:
    if name in table.categories:
        return np.zeros(len(ours), bool)
    feature, scale = table.features[name], 0.0
    if feature.kind != "value":
        # A running sum carries errors the size of the channel's values, however small the result.
        for channel in table.channels.get(table.owners[name] or "", ()):
            if channel.name == feature.channel:
                scale = max(abs(channel.low or 0), abs(channel.high or 0)) / feature.spread
    return np.isclose(ours, theirs, rtol=_ROUNDING, atol=_ROUNDING * scale / 10)


def _difference(
    label: str, table: FeatureTable, name: str, rows: Ints, theirs: Floats, differs: Bools
) -> UserError:
    def show(value: float) -> str:
        if np.isnan(value):
            return "no value"
        texts = table.categories.get(name)
        return f'"{[*texts, UNSEEN][int(value)]}"' if texts else repr(float(value))

    first = int(differs.argmax())
    ours = table.values[name][rows[first]]
    advice = "Check its length and lag, and the time zone."
    if np.isnan(ours) or np.isnan(theirs[first]):
        advice = "Check its min_count, and whether gaps were filled or dropped before training."
    return UserError(
        f'{label}: "{name}" is not what {table.pipeline.origin} computes, in {differs.sum():,} of '
        f"{len(rows):,} rows. The first is {_place(table, int(rows[first]))}, where the table has "
        f"{show(theirs[first])} and thinwire has {show(ours)}. {advice}"
    )


def _place(table: FeatureTable, row: int) -> str:
    time = np.datetime64(table.pipeline.time_ns(int(table.ticks[row])), "ns")
    spelt = str(time).replace("T", " ").rstrip("0").removesuffix(".")
    return f'site "{table.sites[table.site_index[row]]}" at {spelt} UTC'


def _flips(
    bundle: Bundle, ours: Mapping[str, Floats], theirs: Mapping[str, Floats]
) -> dict[str, Bools]:
    """Return, for each feature that is sent as a code, the rows where rounding changes it."""
    flips: dict[str, Bools] = {}
    for part in (*bundle.parts.values(), bundle.cloud.calendar):
        if part.encoder and part.encoder.alphabets is not None:
            names = [feature.name for feature in part.features]
            one, other = (
                part.encoder.encode(np.stack([values[name] for name in names]))
                for values in (ours, theirs)
            )
            flipped = one != other
            if not isinstance(part.encoder, IntervalEncoder):  # A feature has several columns.
                moved = [np.abs(ours[name] - theirs[name]) > 0 for name in names]
                flipped = flipped.any(axis=0) & moved
            flips |= dict(zip(names, flipped, strict=True))
    return {name: flipped for name, flipped in flips.items() if flipped.any()}


def _changes(
    bundle: Bundle, ours: Mapping[str, Floats], theirs: Mapping[str, Floats], rows: Ints
) -> tuple[int, float]:
    """Return how many of `rows` are predicted differently, and the most that any figure moves."""
    if not len(rows):
        return 0, 0.0
    outputs = bundle.cloud.output
    both = (
        outputs.outcome(scores_of(bundle, {n: row[rows] for n, row in values.items()})).each
        for values in (ours, theirs)
    )
    changed, largest = np.zeros(len(rows), bool), 0.0
    for output, one, other in zip(outputs.each, *both, strict=True):
        moved = np.abs(one.prediction.astype(np.float64) - other.prediction)
        if output.classes is not None:
            moved = np.minimum(moved, 1)
        changed |= moved > 0
        if one.figures is not None and other.figures is not None:
            moved = np.abs(one.figures - other.figures).max(axis=0)
        changed, largest = changed | (moved > 0), max(largest, float(moved.max()))
    return int(changed.sum()), largest
