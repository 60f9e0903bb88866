"""Drafting a pipeline file from a recording."""

import json
import re
import textwrap
import tomllib
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from thinwire.bundle import recording_spec
from thinwire.bundle.keys import UNITS_NS, Keys, format_duration
from thinwire.bundle.pipeline import MIN_STEP_NS, SECOND_NS, load_pipeline
from thinwire.operators.errors import UserError
from thinwire.operators.features.channels import Channel
from thinwire.recordings.drafting.column_profile import ColumnProfile, observe
from thinwire.recordings.drafting.guess_devices import as_name, guess_devices, shared_start
from thinwire.recordings.drafting.guess_layout import Guess, guess_layout
from thinwire.recordings.recording import Recording, RecordingsLike

_ON_A_GRID = "Readings come at no fixed rate, but always on a grid of this size."
_ON_CHANGE = "A device stays quiet while its codes stay the same. Final predictions are exact."


@dataclass(frozen=True, slots=True)
class Draft:
    """A pipeline file, and what was guessed to write it."""

    text: str
    guesses: tuple[str, ...]
    first_rows: tuple[tuple[str, ...], ...]
    """The columns' names, and then the first rows as they were understood."""


def draft_pipeline(
    recordings: RecordingsLike,
    *,
    target: str | Sequence[str] | None = None,
    name: str | None = None,
    settings: Mapping[str, Any] | None = None,
) -> Draft:
    """Draft a commented pipeline file.

    `settings` are keys to take as given, such as {"rate": "25Hz", "step": "40ms"}. A key of
    `[recording]` may be written with or without "recording." in front.
    """
    given = {key.removeprefix("recording."): value for key, value in (settings or {}).items()}
    given |= {key: value for key, value in (("target", target), ("name", name)) if value}
    top = {key: Guess(value) for key, value in given.items() if key not in recording_spec.KEYS}
    step_ns = Keys(given, "--set").duration_ns("step") or None
    layout = {key: value for key, value in given.items() if key in recording_spec.KEYS}
    recording, keys = guess_layout(recordings, layout, step_ns)
    targets = list(map(recording.require, Keys(given, "--set").texts("target")))
    if targets:
        keys["target"] = Guess(targets if len(targets) > 1 else targets[0])

    profiles, left_out, markers = _choose_channels(recording, targets)
    timed = {channel: profile for channel, profile in profiles.items() if len(profile.gaps_ns)}
    if step_ns is None:
        step_ns, reason = _guess_step(list(timed.values()))
        top["step"] = Guess(format_duration(step_ns), reason)
    top = {
        "name": Guess(_guess_name(recording), "It names the MQTT and Kafka topics."),
        "step": top["step"],
        "max_delay": _guess_max_delay(step_ns),
    } | top
    # With one tick a frame, transport is most of the cost.
    if 2 * step_ns > SECOND_NS and not given.keys() & {"send", "max_delay"}:
        top["send"] = Guess("on_change", _ON_CHANGE)
    # Channels that always report together leave each other no gaps to fill.
    whole = top["step"].reason == _ON_A_GRID and {it.readings for it in timed.values()} == {
        recording.rows
    }
    holds = {} if "hold" in top or whole else _guess_holds(timed, step_ns)
    if len(holds) == len(profiles) and len(set(holds.values())) == 1:
        top["hold"], holds = next(iter(holds.values())), {}

    devices = guess_devices(list(profiles), recording.devices)
    columns = sorted((column.casefold(), column) for column in recording.columns)
    tables = {"": top, "recording": {key: keys[key] for key in recording_spec.KEYS if key in keys}}
    for device, channels in devices.items():
        tables[f"devices.{device}"] = {"channels": Guess(_as_globs(channels, columns))}
    tables |= {f"channels.{_toml(channel)}": {"hold": hold} for channel, hold in holds.items()}
    notes = [
        f"Devices, going by the channels' names: {', '.join(devices)}.",
        *(f"Left out, {why}: {', '.join(names)}." for why, names in left_out.items()),
        *markers,
        *_notes(recording, keys),
    ]
    shown = [*list(profiles)[:8], *targets]
    return Draft(*_write(tables, notes), tuple(_first_rows(recording, shown)))


def _choose_channels(
    recording: Recording, targets: list[str]
) -> tuple[dict[str, ColumnProfile], dict[str, list[str]], list[str]]:
    """Return the columns that are worth a channel, the others by reason, and notes on markers."""
    channels, reasons = [], {}
    for column in recording.columns:
        if column not in targets and not recording.is_readable(column):
            reasons[column] = "being neither numbers nor categories"
        else:
            channels.append(Channel(column, recording.categories(column)))
    profiles = observe(recording, channels)
    markers = [
        f'"{column}" has {marker:.15g}, far from its other values. If that means no reading, set '
        f"recording.missing = [{marker:.15g}]."
        for column, profile in profiles.items()
        if (marker := profile.likely_marker) is not None
    ]
    goals = {target: profiles.pop(target) for target in dict.fromkeys(targets)}
    for target, goal in goals.items():
        if not goal.readings:
            raise UserError(f'{recording.label}: the target, "{target}", is empty in every row.')
    for column, profile in profiles.items():
        if not profile.readings:
            reasons[column] = "being empty"
        elif profile.low == profile.high:
            reasons[column] = "never changing"
        elif profile.is_counter:
            reasons[column] = "only counting rows or time"
        elif any(map(profile.restates, goals.values())):
            reasons[column] = "restating the target"
        elif profile.is_text and profile.high > max(profile.readings / 2, 50):
            reasons[column] = "being free text"
    left_out: dict[str, list[str]] = {}
    for column, reason in reasons.items():
        left_out.setdefault(reason, []).append(column)
    kept = {column: profile for column, profile in profiles.items() if column not in reasons}
    if not kept:
        why = "; ".join(f"{', '.join(names)} for {reason}" for reason, names in left_out.items())
        raise UserError(
            f"{recording.label}: expected a column of readings besides the time and the target."
            + f" Left out: {why}." * bool(why)
        )
    return kept, left_out, markers


def _first_rows(recording: Recording, columns: list[str]) -> Iterator[tuple[str, ...]]:
    channels = [Channel(column, recording.categories(column)) for column in columns]
    block = next(recording.blocks(channels))
    yield "site", "time (UTC)", *map(_printable, columns)
    for time_ns, row in zip(block.times_ns[:5].astype("M8[ns]"), block.values.T, strict=False):
        cells = (
            ""
            if np.isnan(value)
            else it.categories[int(value)]
            if it.categories
            else f"{value:.10g}"
            for it, value in zip(channels, row, strict=True)
        )
        time = str(time_ns).rstrip("0").removesuffix(".")
        yield tuple(map(_printable, (block.site, time, *cells)))


def _guess_name(recording: Recording) -> str:
    paths = [layout.table.path for layout in recording.layouts]
    return as_name(shared_start([path.name.split(".")[0] for path in paths if path]), "sensors")


def _guess_step(profiles: Sequence[ColumnProfile]) -> tuple[int, str]:
    if not profiles:
        raise UserError("no channel has readings at two times, so the step is unknown. Set step.")
    regular = [profile for profile in profiles if profile.is_regular]
    if not regular:
        period_ns = float(np.median([profile.period_ns for profile in profiles]))
        grid_ns = int(np.gcd.reduce(np.concatenate([profile.gaps_ns for profile in profiles])))
        if grid_ns >= max(period_ns / 20, MIN_STEP_NS):
            return grid_ns, _ON_A_GRID
        return _round_down(period_ns, 1), "Readings come at no fixed rate; this is a usual gap."
    fastest = min(regular, key=lambda profile: profile.period_ns)
    period_ns = fastest.period_ns
    if period_ns >= MIN_STEP_NS and np.mean(np.abs(fastest.gaps_ns - period_ns) <= 1) > 0.9:
        return round(period_ns), "The time from one reading to the next."
    # A step a little short loses no reading, since a tick that it leaves empty is filled.
    short_ns = _round_down(1.01 * period_ns, 1)
    step_ns = short_ns if short_ns > 0.9 * period_ns else _round_down(1.01 * period_ns, 2)
    return step_ns, f"Readings come about every {period_ns / SECOND_NS:.3g} s, with jitter."


def _round_down(duration_ns: float, digits: int) -> int:
    duration_ns = max(duration_ns, MIN_STEP_NS)
    unit_ns = next(size for size in UNITS_NS.values() if size <= duration_ns)
    grain_ns = int(unit_ns * 10.0 ** (len(str(int(duration_ns // unit_ns))) - digits))
    return int(duration_ns // grain_ns * grain_ns)


def _guess_max_delay(step_ns: int) -> Guess:
    if 2 * step_ns > SECOND_NS:
        reason = "Each tick is sent at once. A multiple of the step sends fewer bytes, later."
        return Guess(format_duration(step_ns), reason)
    ticks = min(SECOND_NS // step_ns, 1000)
    reason = f"A frame holds {ticks} ticks. Longer sends fewer bytes, later."
    return Guess(format_duration(ticks * step_ns), reason)


def _guess_holds(profiles: Mapping[str, ColumnProfile], step_ns: int) -> dict[str, Guess]:
    holds = {}
    for channel, profile in profiles.items():
        longest_ns = float(np.quantile(profile.gaps_ns, 0.9))
        if longest_ns <= 1.5 * step_ns or (
            profile.is_regular and profile.period_ns <= 1.5 * step_ns
        ):
            continue
        if not profile.is_regular and profile.repeats < 0.05 * profile.readings:
            holds[channel] = Guess("until_change", "It seems to report only when it changes.")
        else:
            gap_ns = profile.period_ns if profile.is_regular else longest_ns
            hold = format_duration(round(3 * gap_ns / step_ns) * step_ns)
            holds[channel] = Guess(hold, "Readings are rarer than ticks, so each is kept a while.")
    return holds


def _as_globs(channels: list[str], columns: list[tuple[str, str]]) -> list[str]:
    """Return one glob if it means just these channels. `columns` are folded and sorted."""
    prefix = re.sub(r"[^-_./ ]*$", "", shared_start(channels))
    after = bisect_left(columns, (prefix.casefold(), "")) + len(channels)
    wider = after < len(columns) and columns[after][0].startswith(prefix.casefold())
    plain = prefix and len(channels) > 1 and not re.search(r"[*?\[]", prefix)
    return [f"{prefix}*"] if plain and not wider else channels


def _notes(recording: Recording, keys: Mapping[str, Guess]) -> Iterator[str]:
    if recording.is_zoneless:
        yield "The times have no zone and count as UTC. If they are local, set recording.time_zone."
    if "value" in keys:
        others = {name for layout in recording.layouts for name in layout.others}
        if unread := sorted(others - {keys["value"].value, *recording.columns}):
            yield f"Not read, even if they give a unit or a quality: {', '.join(unread)}."
    if "target" not in keys:
        yield "To train or score, set recording.target and take that column out of the devices."
    yield from (remark for layout in recording.layouts for remark in layout.table.remarks)


def _write(
    tables: Mapping[str, Mapping[str, Guess]], notes: Sequence[str]
) -> tuple[str, tuple[str, ...]]:
    lines = _comment("A draft by thinwire init. Check what it guessed:")
    lines += [line for note in notes for line in _comment(f"- {note}")]
    guesses = []
    for table, keys in tables.items():
        lines += ["", f"[{table}]"] if table else [""]
        for key, (value, reason) in keys.items():
            line = f"{'.'.join(map(_key, key.split('.')))} = {_toml(value)}"
            lines += [*_comment(reason), line]
            if reason:
                guesses.append(f"{table}.{line}: {reason}".removeprefix("."))
    text = "\n".join([*lines, ""])
    try:
        load_pipeline(tomllib.loads(text), "--set")
    except tomllib.TOMLDecodeError as error:
        raise UserError(f"--set: a key clashes with the draft's own: {error}.") from error
    return text, tuple(map(_printable, [*guesses, *notes]))


def _printable(text: str) -> str:
    return "".join(letter if letter.isprintable() else " " for letter in text)


def _comment(text: str) -> list[str]:
    return textwrap.wrap(_printable(text), 98, initial_indent="# ", subsequent_indent="#   ")


def _key(name: str) -> str:
    return name if re.fullmatch(r"[A-Za-z0-9_-]+", name) else _toml(name)


def _toml(value: Any) -> str:
    if isinstance(value, Mapping):
        return f"{{ {', '.join(f'{_key(key)} = {_toml(item)}' for key, item in value.items())} }}"
    if isinstance(value, list | tuple):
        items = list(map(_toml, value))
        if sum(map(len, items)) + 2 * len(items) < 85:
            return f"[{', '.join(items)}]"
        return "[\n" + "".join(f"    {item},\n" for item in items) + "]"
    # JSON spells these as TOML does, except that it leaves DEL unescaped.
    return json.dumps(value, ensure_ascii=False, default=str).replace("\x7f", "\\u007f")
