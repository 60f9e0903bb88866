"""Guessing the `[recording]` keys that say whose readings a row holds."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import polars as pl

from thinwire.bundle.keys import Keys
from thinwire.bundle.recording_spec import RecordingSpec, parse_recording
from thinwire.operators.errors import UserError
from thinwire.operators.features.channels import Channel
from thinwire.recordings.columns.cells import as_numbers, is_scalar
from thinwire.recordings.columns.times import find_time_columns
from thinwire.recordings.drafting.guess_devices import shared_start
from thinwire.recordings.ordering.survey import OverlappingFiles
from thinwire.recordings.ordering.to_blocks import DisputedChannel
from thinwire.recordings.recording import Recording
from thinwire.recordings.tables.sources import RecordingsLike, open_tables
from thinwire.recordings.tables.table import ROW, Table

_SAMPLE_CELLS = 1 << 20
_ID = "(?:[ _]?(?:id|name|no|number))?"
_SITE = f"(?:site|subject|participant|user|patient|wearer|home|house|household|machine){_ID}"
_DEVICE = f"(?:device|station|node|mote|sensor){_ID}"
_CHANNELS = (f"entity{_ID}|_?field", "channel|variable|metric|parameter|tag|topic|measurement|name")
_VALUE = "_?value|state|reading"


class Guess(NamedTuple):
    """A key's value, and why. There is no reason for what the user gave."""

    value: Any
    reason: str = ""


def guess_layout(
    sources: RecordingsLike, given: Mapping[str, Any], step_ns: int | None
) -> tuple[Recording, dict[str, Guess]]:
    """Open a recording, and return it with the `[recording]` keys that do so."""
    keys = {key: Guess(value) for key, value in given.items()}
    tables = open_tables(sources, _spec(keys))
    keys = _guess_columns(tables, _spec(keys)) | keys

    def reopen() -> Recording:
        return Recording(tables, _spec(keys), step_ns)

    try:
        recording = reopen()
    except OverlappingFiles:
        if (pattern := _file_pattern(tables)) is None or "device" in keys:
            raise
        reason = "The files have the same columns and times. If they are sites, write {site}."
        keys["files"] = Guess(pattern, reason)
        recording = reopen()
    if _is_disputed(recording, _spec(keys)):
        reason = "Each has its own target, so each is a site. For devices, name one's target."
        if "device" in keys and keys["device"].reason and "site" not in keys:
            keys["site"] = Guess(keys.pop("device").value, reason)
        elif "files" in keys and keys["files"].reason and "site" not in keys:
            keys["files"] = Guess(keys["files"].value.replace("{device}", "{site}"), reason)
        recording = reopen()
    if apart := _telling_apart(recording, _spec(keys)):
        if "channel" not in keys or not keys.get("device", Guess((), "none")).reason:
            raise UserError(
                f'{recording.label}: rows share their times and differ in "{apart[0]}". Say what '
                f'it names: set recording.site or recording.device to "{apart[0]}", or, in a '
                "long table, recording.channel and recording.value."
            )
        apart = [*_spec(keys).device, *apart]
        keys["device"] = Guess(
            apart if apart[1:] else apart[0], "It tells series of one name apart."
        )
        recording = reopen()
    for key, value in recording.worked_out().items():
        keys.setdefault(
            key, Guess(value, "As the rows show. Devices will read theirs the same way.")
        )
    return recording, keys


def _spec(keys: Mapping[str, Guess]) -> RecordingSpec:
    values = {key: guess.value for key, guess in keys.items()}
    return parse_recording(Keys(values, "--set", "recording."))


def _guess_columns(tables: Sequence[Table], spec: RecordingSpec) -> dict[str, Guess]:
    guesses = {}
    if not spec.time and not spec.rate and len(times := set(map(find_time_columns, tables))) == 1:
        columns = times.pop()
        guesses["time"] = Guess(columns[0] if len(columns) == 1 else columns, "These hold times.")
    stated = (*spec.targets, spec.site, spec.channel, spec.value, *spec.device, *spec.time)
    taken = {tables[0].names.find(name) for name in stated if name}
    free = [
        name
        for name, dtype in tables[0].schema.items()
        if name not in taken and all(table.names.find(name) for table in tables)
        if not dtype.is_float()
    ]

    def named(*patterns: str, among: Sequence[str] = free) -> str | None:
        fitting = (name for each in patterns for name in among if re.fullmatch(each, name, re.I))
        return next(fitting, None)

    value = named(_VALUE, among=[name for name in tables[0].schema if name not in taken])
    channel = named(*_CHANNELS) or (named(_DEVICE) if len(tables[0].schema) <= 4 else None)
    if value and channel and not spec.channel and _holds_names(tables[0], channel):
        guesses["channel"] = Guess(channel, "A long table: each row names its channel here,")
        guesses["value"] = Guess(value, "and has its reading here.")
        free.remove(channel)
    if (site := named(_SITE)) and "{site}" not in (spec.files or ""):
        guesses["site"] = Guess(site, "Its name suggests one installation for each value.")
    if (device := named(_DEVICE)) and "{device}" not in (spec.files or ""):
        several = len(tables) > 1 or _varies(tables[0], device)
        if several and _holds_names(tables[0], device):
            guesses["device"] = Guess(device, "Channels are named <device>_<column>.")
    return guesses


def _varies(table: Table, column: str) -> bool:
    names: set[object] = set()
    for chunk in table.chunks([column]):
        names.update(chunk[column].drop_nulls().unique())
        if len(names) > 1:
            return True
    return False


def _holds_names(table: Table, column: str) -> bool:
    """Tell a column called "sensor" that names sensors from one that holds readings."""
    cells = table.sample([column])[column].drop_nulls().cast(pl.String)
    numbers = cells.cast(pl.Float64, strict=False).drop_nulls()
    if 2 * len(numbers) < len(cells):
        return True
    numbered = re.search(r"(id|no|number)$", column, re.I) or column.lower() in ("station", "node")
    return bool(numbered) and not (numbers % 1).any()


def _file_pattern(tables: Sequence[Table]) -> str | None:
    """Return a pattern in which {device} is the part of the files' names that differs."""
    paths = [table.path.absolute() for table in tables if table.path]
    if len(set(paths)) < len(tables):
        return None
    stems = [re.sub(r"(\.[a-z]+)?(\.gz)?$", "", path.name, count=1, flags=re.I) for path in paths]
    if len(set(stems)) == 1:
        return "{device}/*"
    start = re.sub(r"[^-_. ]*$", "", shared_start(stems))
    if all(stem[len(start) :][:1].isdigit() for stem in stems):
        start = re.sub(r"[^-_. ]*.$", "", start)
    end = re.sub(r"^[^-_. ]*", "", shared_start([stem[len(start) :][::-1] for stem in stems])[::-1])
    # A date in the name will differ in the next export.
    return re.sub(r"\d", "?", f"{start}{{device}}{end}")


def _is_disputed(recording: Recording, spec: RecordingSpec) -> bool:
    targets = list(filter(None, map(recording.find, spec.targets)))
    if not targets or not recording.devices:
        return False
    try:
        channels = [Channel(target, recording.categories(target)) for target in targets]
        for _ in recording.blocks(channels, repeats=True):
            pass
    except DisputedChannel:
        return True
    return False


def _telling_apart(recording: Recording, spec: RecordingSpec) -> list[str]:
    """Return the columns that tell series apart, if many rows share their time and names."""
    layout = recording.layouts[0]
    labels = [it for it in layout.others if is_scalar(layout.schema[it]) and it != spec.value]
    parts: list[pl.DataFrame] = []
    for keys, cells in layout.chunks(labels, ()):
        # An even sample of the moments finds series that follow each other in a long file too.
        sampled = keys["time"].hash() % (recording.rows * len(labels) // _SAMPLE_CELLS + 1) == 0
        named = cells.select(pl.selectors.by_name(labels), keys.hash_rows().alias(ROW))
        parts.append(named.filter(sampled))
    rows, apart = pl.concat(parts, how="vertical_relaxed").unique(), [ROW]
    moments = rows[ROW].n_unique()
    if 10 * moments > 9 * rows.height:
        return []
    most = rows[ROW].value_counts()["count"].to_numpy().max()
    few = [name for name in labels if rows[name].n_unique() <= 2 * most < rows.height]
    # Words are likelier names than numbers are, which may be readings or count the series.
    for name in sorted(
        few, key=lambda name: as_numbers(rows[name].cast(pl.String)).dtype.is_float()
    ):
        if rows[[*apart, name]].n_unique() > rows[apart].n_unique():
            apart.append(name)
    is_whole = 10 * rows[apart].n_unique() > 9 * rows.height
    return apart[1:] if is_whole and (spec.channel or len(apart) == 2) else []
