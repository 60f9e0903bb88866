"""From sorted rows, each with some channels, to blocks that have them all."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from thinwire.operators.blocks import Floats, Ints, Readings
from thinwire.operators.errors import UserError
from thinwire.operators.features.channels import Channel
from thinwire.recordings.columns.cells import find_gone

BLOCK_CELLS = 1 << 20
BLOCK_ROWS = 1 << 16


class DisputedChannel(UserError):
    """Two devices or files give one channel different values at one time."""


@dataclass(frozen=True, slots=True)
class SiteRows:
    """Rows of one site, in time order."""

    site: str
    times_ns: Ints
    groups: Ints
    """For each row, which set of channels it holds."""
    slots: list[Floats]
    """The rows' first values, their second values, and so on."""


def slotted(keys: pl.DataFrame, group: int, values: list[pl.Series], width: int) -> pl.DataFrame:
    """Return rows in the one shape that all are sorted in: site, time, group and `width` values."""
    spare = [pl.Series(np.full(keys.height, np.nan))] * (width - len(values))
    slots = (it.alias(str(at)) for at, it in enumerate([*values, *spare]))
    groups = pl.Series("group", np.full(keys.height, group, np.int32))
    return pl.DataFrame([keys["site"], keys["time"], groups, *slots])


def stretches(keys: pl.DataFrame) -> Iterator[SiteRows]:
    """Part sorted, `slotted` rows by site."""
    times, groups, *columns = (cells.to_numpy() for cells in keys.get_columns()[1:])
    start = 0
    for size, site in keys["site"].rle().struct.unnest().iter_rows():
        rows = slice(start, start + size)
        yield SiteRows(site, times[rows], groups[rows], [column[rows] for column in columns])
        start += size


def _block_rows(channels: int) -> int:
    return min(BLOCK_CELLS // (channels + 1) + 1, BLOCK_ROWS)


def stack(stretch: SiteRows) -> Iterator[tuple[Ints, Floats]]:
    """Yield times and values, where every row holds every channel."""
    size = _block_rows(len(stretch.slots))
    for start in range(0, len(stretch.times_ns), size):
        times = stretch.times_ns[start : start + size].copy()
        values = np.empty((len(stretch.slots), len(times)))
        for row, slot in zip(values, stretch.slots, strict=True):
            row[:] = slot[start : start + size]
        yield times, values


def widen(stretch: SiteRows, places: Ints, names: Sequence[str]) -> Iterator[tuple[Ints, Floats]]:
    """Yield times and values, with the rows of one time merged.

    `places[slot, group]` is the channel that a value belongs to, or -1. A group that has two rows
    at one time makes two rows.
    """
    times, rows = _merge_rows(stretch.times_ns, stretch.groups)
    order = np.argsort(rows, kind="stable")
    rows = rows[order]
    uses = np.bincount(places[places >= 0], minlength=len(names) + 1)
    size = _block_rows(len(names))
    for start in range(0, len(times), size):
        first, stop = np.searchsorted(rows, [start, start + size])
        taken, columns = order[first:stop], rows[first:stop] - start
        values = np.full((len(names), min(size, len(times) - start)), np.nan)
        shared = []
        for place, slot in zip(places, stretch.slots, strict=True):
            channels, cells = place[stretch.groups[taken]], slot[taken]
            given = (channels >= 0) & (~np.isnan(cells) | find_gone(cells))
            values[channels[given], columns[given]] = cells[given]
            if (again := given & (uses[channels] > 1) & ~np.isnan(cells)).any():
                shared.append((channels[again], columns[again], cells[again]))
        for channels, at, cells in shared:
            kept = values[channels, at]
            if len(disputed := channels[(kept != cells) & ~np.isnan(kept)]):
                raise DisputedChannel(
                    f'devices or files give different values of "{names[disputed[0]]}" for one '
                    f'time. Name one device\'s, as in "DEVICE_{names[disputed[0]]}", or tell them '
                    'apart with recording.site, recording.device or recording.files = "{device}".'
                )
        yield times[start : start + size], values


def _merge_rows(times: Ints, groups: Ints) -> tuple[Ints, Ints]:
    """Return the times of the merged rows, and the merged row that each row goes to."""
    is_new = np.r_[True, times[1:] != times[:-1]]
    moments = np.cumsum(is_new) - 1
    pairs = moments * (int(groups.max()) + 1) + groups
    order = np.argsort(pairs, kind="stable")
    position = np.arange(len(times))
    is_first = np.r_[True, np.diff(pairs[order]) != 0]
    repeats = np.empty_like(position)
    repeats[order] = position - np.maximum.accumulate(position * is_first)
    depths = np.maximum.reduceat(repeats, np.flatnonzero(is_new)) + 1
    return np.repeat(times[is_new], depths), (np.cumsum(depths) - depths)[moments] + repeats


def refusing_overwrites(
    blocks: Iterable[Readings], channels: Sequence[Channel], label: str
) -> Iterator[Readings]:
    """Pass blocks on, and then refuse them if the next row, of the same time, replaced many."""
    lost, rows = np.zeros(len(channels), int), 0
    for block in blocks:
        again = np.flatnonzero(block.times_ns[1:] == block.times_ns[:-1])
        lost += (np.abs(block.values[:, again] - block.values[:, again + 1]) > 0).sum(axis=1)
        rows += len(block.times_ns)
        yield block
    for channel, count in zip(channels, lost, strict=True):
        if count > max(10, rows // 20) and channel.combine == "latest" and not channel.categories:
            raise UserError(
                f'{label}: {count:,} readings of "{channel.name}" would be overwritten by others '
                "of the same time. If a column tells their series apart, name it in "
                "recording.device or recording.site. If they are one series, give the channel "
                'combine = "mean" or "max", or use recording.rate in place of the times.'
            )
