"""A line means the same in a recording, where a model learns from it, and live."""

import json
import math
import random
from collections import defaultdict
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import numpy as np
import polars as pl
import pytest
from sklearn.linear_model import Ridge

from tests.recordings.reading import ns, opened, saved
from thinwire.bundle.bundle import load_bundle
from thinwire.bundle.keys import Keys
from thinwire.bundle.recording_spec import parse_recording
from thinwire.edge.readings.parser import Parser
from thinwire.factoring.split import split
from thinwire.factoring.table import feature_table
from thinwire.operators.errors import BadData, UserError
from thinwire.operators.features.channels import Channel

REFUSED, EMPTY, GONE = "refused", "empty", "gone"
INSTANT = ns("2024-03-13 15:04:00")
BERLIN = {"time_zone": "Europe/Berlin"}
MODES = ("Heat pump", "IDLE", "Idle", "3", "K\u00fchl")

NUMBERS = [
    (21.5, {}, 21.5),
    (1.234, {"decimal": ","}, 1.234),
    ("1.234", {}, 1.234),
    ("1.234", {"decimal": ","}, 1234),
    ("1.234", {"decimal": {"x": ",", "*": "."}}, 1234),
    ("1,234", {"decimal": ","}, 1.234),
    ("1,234", {"decimal": "."}, 1234),
    ("1,234", {}, REFUSED),
    ("1,234.5", {}, 1234.5),
    ("1.234,5", {}, 1234.5),
    ("1.234.567", {}, 1234567),
    ("1 234,5", {}, 1234.5),
    ("1'234.5", {}, 1234.5),
    (" 12,5 ", {}, 12.5),
    ("\N{MINUS SIGN}3.5 °C", {}, -3.5),
    ("52.0%RH", {}, 52),
    ("2e3", {}, 2000),
    (True, {}, 1),
    ("Closed", {}, 0),
    *((text, {}, EMPTY) for text in (None, "", "N/A", "nan", math.nan)),
    ("Unavailable", {}, GONE),
    *((marker, {"missing": [-200]}, GONE) for marker in (-200, "-200.0", "-200,0", "-200 ppm")),
    ("NAN", {"missing": ["nan"]}, GONE),
    *((junk, {}, REFUSED) for junk in ("warm", "0x10", "1_0", "1.2.3", "12:30")),
]
CATEGORIES = [("HEAT  PUMP", 0), ("IDLE", 1), (" Idle", 2), (3.0, 3), ("Boost", 5), ("na", EMPTY)]
CATEGORIES += [("Ku\u0308hl", 4)]
TIMES = [
    *((INSTANT // 1000**power, {}, INSTANT) for power in range(4)),
    (str(INSTANT // 10**6), {}, INSTANT),
    (1710342240.04, {}, INSTANT + 40_000_000),
    (15470, {"time_format": "ms"}, 15_470_000_000),
    (45364.5, {"time_format": "excel"} | BERLIN, ns("2024-03-13 11:00")),
    (20240313150400, {"time_format": "%Y%m%d%H%M%S"}, INSTANT),
    ("2024-03-13T15:04:00Z", BERLIN, INSTANT),
    ("2024-03-13T15:04:00Z", {"time_format": "ms"}, INSTANT),
    ("2024-03-13 16:04:00,25+0100", {}, INSTANT + 250_000_000),
    ("2024-03-13 15:04:00.04", {"time_format": "%Y-%m-%d %H:%M:%S.%f"}, INSTANT + 40_000_000),
    ("2024-03-13 15.04", {}, INSTANT),
    ("13.03.2024 15:04:00", {}, INSTANT),
    ("13.03.2024 16:04", BERLIN, INSTANT),
    ("3/13/24 7:04 AM", {"time_zone": "-08:00"}, INSTANT),
    ("24/03/13 15:04", {"time_format": "%y/%m/%d %H:%M"}, INSTANT),
    ("03/04/2024", {"time_format": "%m/%d/%Y %H:%M"}, ns("2024-03-04")),
    ("03/04/2024", {}, REFUSED),
    ("Wed, 13 Mar 2024 15:04:00 GMT", BERLIN, INSTANT),
    ("2024-03-13 16:04:00 CET", {"time_zone": "Asia/Tokyo"}, INSTANT),
    ("2024-03-13 17:04:00 CEST", {"time_format": "%F %T %Z"}, INSTANT),
    ("Wed Mar 13 08:04:00 PDT 2024", {"time_format": "%a %b %d %T %Z %Y"}, INSTANT),
    ("2024-03-13 20:34 IST", {"time_zone": "Asia/Kolkata"}, INSTANT),
    ("2024-03-13 20:34 IST", {}, REFUSED),
    ("2024-03-13 17:04 UTC+2", {}, INSTANT),
    ("2024-03-13 15:04:00Z", {"time_format": "%F %TZ"} | BERLIN, INSTANT),
    ("13/03/2024 24:00", {}, ns("2024-03-14")),
    ("2024-03-13 1504", {}, INSTANT),
    ("2024-03-13 130", {}, REFUSED),
    ("2024-03-13 15-04", {}, REFUSED),
    ("2024-03-31 02:30", BERLIN, REFUSED),
]


def spec_of(keys):
    return parse_recording(Keys(keys, "test"))


def outcome(value, is_gone):
    return GONE if is_gone else EMPTY if math.isnan(value) else value


def recorded(folder, fields, keys, channel):
    """Yield the time and value of one line, as JSON Lines and, if it is all text, as CSV."""
    paths = [saved(folder, json.dumps(fields) + "\n", "log.jsonl")]
    if all(isinstance(it, str) for it in fields.values()):
        paths.append(saved(folder, pl.DataFrame([fields]).write_csv(), "log.csv"))
    for path in paths:
        try:
            (block,) = opened(path, time="time", **keys).blocks([channel])
            yield block.times_ns[0], outcome(block.values[0, 0], block.gone is not None)
        except UserError:
            yield REFUSED, REFUSED


def live(fields, keys, channel):
    try:
        ((_, time_ns, values),) = Parser([channel], spec_of(keys)).parse(json.dumps(fields))
    except (BadData, ValueError):
        return REFUSED, REFUSED
    return time_ns, outcome(values["x"], values["x"] is None)


def both(folder, keys, time="2024-03-13T15:04:00Z", value="1", categories=None):
    line = {"time": time, "x": value}, keys, Channel("x", categories)
    return [*recorded(folder, *line), live(*line)]


@pytest.mark.parametrize(("value", "keys", "expected"), NUMBERS)
def test_a_number_is_read_the_same(tmp_path, value, keys, expected):
    assert {found for _, found in both(tmp_path, keys, value=value)} == {expected}


@pytest.mark.parametrize(("value", "expected"), CATEGORIES)
def test_a_category_is_read_the_same(tmp_path, value, expected):
    assert {found for _, found in both(tmp_path, {}, value=value, categories=MODES)} == {expected}


@pytest.mark.parametrize(("time", "keys", "expected"), TIMES)
def test_a_time_is_read_the_same(tmp_path, time, keys, expected):
    assert {found for found, _ in both(tmp_path, keys, time=time)} == {expected}


@pytest.mark.parametrize(("name", "clock"), [("time_utc", "15:04"), ("Time (GMT-08:00)", "07:04")])
def test_a_zone_in_the_name_of_the_time_is_read_the_same(tmp_path, name, clock):
    line, keys = {name: f"2024-03-13 {clock}", "x": 1}, BERLIN | {"time": name}
    (block,) = opened(pl.DataFrame([line]), **keys).blocks([Channel("x")])
    assert block.times_ns[0] == live(line, keys, Channel("x"))[0] == INSTANT


def test_a_bundle_carries_what_its_recording_settled(tmp_path):
    lines = [{"uptime": 15470 + 40 * at, "x": f"{at},5", "y": at} for at in range(20)]
    path = saved(tmp_path, "".join(f"{json.dumps(line)}\n" for line in lines), "log.jsonl")
    pipeline = {
        "name": "p",
        "step": "40ms",
        "recording": {"time": "uptime", "target": "y"},
        "devices": {"a": {"channels": ["x"]}},
    }
    model = Ridge().fit(pl.DataFrame({"x": [0.0, 1.0]}), [0, 1])
    split(pipeline, model, path).save(tmp_path / "model.bundle")
    bundle = load_bundle(tmp_path / "model.bundle")
    parser = Parser(bundle.parts["a"].channels, bundle.pipeline.recording)
    assert parser.parse('{"uptime":15470,"x":"1.234"}') == [(None, 15_470_000_000, {"x": 1234})]


def stream(pick):
    """Return `[recording]` keys, and lines as one sensor writes them, with gaps and markers."""
    start, zone = datetime(2024, 10, 26, 19, tzinfo=UTC), ZoneInfo("Europe/Berlin")
    spell_time, keys = pick.choice(
        [
            (lambda t: t.isoformat(), {}),
            (lambda t: int(t.timestamp() * 1000), {}),
            (lambda t: t.timestamp() + 0.25, {}),
            (lambda t: int((t - start).total_seconds() * 1000), {}),
            (lambda t: int(f"{t:%Y%m%d%H%M%S}"), {}),
            (lambda t: f"{t:%m/%d/%Y %I:%M %p}", {}),
            (lambda t: f"{t.astimezone(zone):%d.%m.%Y %H:%M %Z}", {}),
            (lambda t: f"{t.astimezone(zone):%F %T}", BERLIN),
        ]
    )
    comma = str.maketrans(",.", ".,")
    styles = [
        lambda x: x,
        lambda x: f"{x:.3f}",
        lambda x: f"{x:,.1f}" if pick.random() < 0.7 else f"{x:,.0f}",
        lambda x: (f"{x:,.1f}" if pick.random() < 0.7 else f"{x:,.0f}").translate(comma),
        lambda x: pick.choice([round(x / 1000, 3), f"{x:.1f}".translate(comma)]),
        lambda x: f"{x:.2f} W",
        lambda x: pick.choice([True, False, "ON", "off"]),
        lambda x: pick.choice(["Heat pump", "Idle", " Idle"]),
    ]
    chosen, time_key = pick.choices(styles, k=4), pick.choice(["time", "Timestamp"])
    lines = []
    for tick in range(60):
        for site in ("a", "b"):
            odd = [None, "", "unavailable", -200, "-200", math.nan]
            values = [
                pick.choice(odd) if tick and pick.random() < 0.15 else it(pick.uniform(1, 3000))
                for it in chosen
            ]
            line = {time_key: spell_time(start + timedelta(minutes=10 * tick)), "site": site}
            line |= {"s_0": values[0], "s_1": {"x": values[1]}, "s_2": [values[2]]}
            lines.append(line | {"items": [{"name": "s_3", "value": values[3]}]})
    return keys | {"site": "site", "missing": [-200]}, list(map(json.dumps, lines))


@pytest.mark.parametrize("seed", range(24))
def test_any_stream_gives_the_same_features_as_a_recording_and_live(tmp_path, seed):
    keys, lines = stream(random.Random(seed))
    pipeline = {
        "name": "p",
        "step": "10min",
        "hold": "30min",
        "recording": keys,
        "devices": {"s": {"channels": ["s_*"]}},
        "window": {"length": "30min", "hop": "10min", "features": ["mean", "last", "count"]},
    }
    trained = feature_table(pipeline, saved(tmp_path, "\n".join([*lines, ""]), "log.jsonl"))
    channels = trained.channels["s"]
    parser, heard = Parser(channels, trained.pipeline.recording), defaultdict(dict)
    for site, time_ns, values in (reading for line in lines for reading in parser.parse(line)):
        heard[site, time_ns] |= values
    assert len(channels) == 4
    assert not parser.set_aside

    # What the parser understood is written in a form that leaves nothing to read.
    def plain(channel, value):
        if value is None or math.isnan(value):
            return "unavailable" if value is None else ""
        return channel.categories[int(value)] if channel.categories else repr(value)

    understood = pl.DataFrame(
        {"site": site, "time": time_ns} | {it.name: plain(it, values[it.name]) for it in channels}
        for (site, time_ns), values in heard.items()
    )
    simple = replace(trained.pipeline, recording=spec_of({"site": "site", "time_format": "ns"}))
    served = feature_table(simple, understood, like=trained)
    assert served.ticks.tolist() == trained.ticks.tolist()
    np.testing.assert_equal(served.values, trained.values)
