import json
import math
import random
import subprocess
import sys
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

from thinwire.bundle.recording_spec import RecordingSpec
from thinwire.edge.readings.parser import MAX_UNPLACED, Parser, Reading
from thinwire.edge.readings.sources import MAX_MESSAGE_BYTES, Message
from thinwire.operators.errors import BadData
from thinwire.operators.features.channels import UNTIL_CHANGE, Channel
from thinwire.operators.live.clocks import Now

S = 10**9
T = 1_700_000_000
CHANNELS = [
    *map(Channel, ("temp", "occupancy", "battery", "ENERGY.Power", "hall_lux")),
    Channel("wind", categories=("N", "NNW", "None", "3")),
    Channel("door", hold_ticks=UNTIL_CHANGE),
]
BERLIN = (("*", "Europe/Berlin"),)


def parser(**spec):
    return Parser(CHANNELS, RecordingSpec(**spec), None)


def one(item, **spec):
    (reading,) = parser(**spec).parse(item)
    return reading


def cause_of(item, **spec):
    with pytest.raises(BadData) as refusal:
        parser(**spec).parse(item)
    return refusal.value.cause


@pytest.mark.parametrize(
    ("topic", "payload", "values"),
    [
        (None, '{"occupancy":true,"battery":"100.00"}', {"occupancy": 1, "battery": 100}),
        (None, '\ufeff{"Temp":1}\r', {"temp": 1}),
        (None, '{"Temp":1,"temp":2,"TEMP":3}', {"temp": 2}),
        (
            "tele/p/SENSOR",
            '{"Time":"2024-01-01T12:00:00","ENERGY":{"Power":7}}',
            {"ENERGY.Power": 7},
        ),
        ("home/temp", "21.5", {"temp": 21.5}),
        ("home/temp", "21.5\0", {"temp": 21.5}),
        ("home/temp", "21,5 °C", {"temp": 21.5}),
        ("home/temp", "2e1C", {"temp": 20}),
        ("home/temp", '{"value":3}', {"temp": 3}),
        ("node/binary_sensor/door/state", "ON", {"door": 1}),
        ("home/door", "closed", {"door": 0}),
        ("zigbee2mqtt/hall", '{"lux":40}', {"hall_lux": 40}),
        (None, "hall lux=4i,occupancy=t", {"hall_lux": 4, "occupancy": 1}),
        (None, "temp,room=a value=-1e1", {"temp": -10}),
        (None, r'a\ b,c\,d=e\=f note="x, \"y\"=z temp=9",wind="NNW"', {"wind": 1}),
    ],
)
def test_payloads_with_no_time_are_read_as_numbers_and_stamped_on_arrival(topic, payload, values):
    assert one(Message(topic, payload.encode())) == Reading(None, None, values)


def test_text_bytes_and_dicts_give_the_same_reading():
    fields = {"time": T + 0.02, "site": 7, "temp": 1.5, "ENERGY": {"Power": 2}}
    expected = Reading("7", T * S + 20_000_000, {"temp": 1.5, "ENERGY.Power": 2})
    for item in (fields, [fields], json.dumps(fields), json.dumps([fields]).encode()):
        assert one(item) == expected


@pytest.mark.parametrize("channel", ["temp", "wind"])
def test_missing_words_are_never_zero(channel):
    def value(payload):
        return one(Message(f"a/{channel}", payload), missing=("-200", "err")).values[channel]

    for empty in (b"", b"null", b"nan", b"NaN", b'"N/A"'):
        assert math.isnan(value(empty))
    for gone in (b"unavailable", b'"Unknown"', b"-200", b"-200.0", b'"-200.00"', b"ERR"):
        assert value(gone) is None


def test_the_nan_that_python_writes_is_empty():
    reading = one(json.dumps({"ts": T + 0.02, "temp": math.nan, "battery": 2.5}))
    assert math.isnan(reading.values["temp"])
    assert (reading.time_ns, reading.values["battery"]) == (T * S + 20_000_000, 2.5)


def test_categories_are_coded_as_in_training():
    codes = [one({"wind": raw}).values["wind"] for raw in ("N", " NNW", "None", 3.0, "SSE", 0)]
    assert codes == [0, 1, 2, 3, 4, 4]


@pytest.mark.parametrize("junk", ["warm", "1,234", "1_0", "0x10", "1.2.3", "12:30", "2024-01-01"])
def test_junk_in_one_field_is_counted_and_the_rest_is_kept(junk):
    reader = parser()
    assert reader.parse({"temp": junk, "battery": 5}) == [Reading(None, None, {"battery": 5})]
    assert reader.set_aside == {"not a number": 1}
    assert junk in reader.examples["not a number"]


def test_a_change_of_unit_is_not_read_as_a_change_of_value():
    reader = parser()
    assert reader.parse({"temp": "900 W"})[0].values == {"temp": 900}
    assert reader.parse({"temp": "1.2 kW"}) == []
    assert reader.set_aside == {"not a number": 1}


@pytest.mark.parametrize("stamp", [T, T * 1000, T * 10**6, T * S])
def test_one_instant_in_any_unit_and_format_is_the_same(stamp):
    lines = [f'{{"time":{stamp},"temp":1}}', f'{{"ts":"{stamp}","temp":1}}', f"m temp=1 {stamp}"]
    assert {one(line).time_ns for line in lines} == {T * S}


def test_fractions_of_a_second_keep_every_digit():
    rng = random.Random(1)
    for nanoseconds in [19_999_999, 20_000_000, *(rng.randrange(S) for _ in range(300))]:
        seconds = f"{T}.{nanoseconds:09}"
        for line in (
            f'{{"timestamp": {seconds}, "temp": 1.0}}',
            f'{{"temp":1,"time":{seconds}}}',
            f'[{{"temp":1,"time":{seconds}}}]',
            f'[{{"n":"temp","v":1,"bt":{T},"t":0.{nanoseconds:09}}}]',
            f'{{"time":"2023-11-14T22:13:20.{nanoseconds:09}Z","temp":1}}',
        ):
            assert one(line).time_ns == T * S + nanoseconds, line


@pytest.mark.parametrize(
    ("fields", "spec"),
    [
        ({"time": "2023-11-14T23:13:20+01:00"}, {"time_zone": (("*", "Asia/Tokyo"),)}),
        ({"Timestamp": "2023-11-14 22:13:20"}, {}),
        ({"time": "2023/11/14 22:13:20 UTC"}, {}),
        ({"time": "2023-11-14 23:13:20"}, {"time_zone": BERLIN}),
        ({"at": "14/11/23 22:13:20"}, {"time": ("at",), "time_format": "%d/%m/%y %H:%M:%S"}),
        ({"at": "2023-11-14T22:13:20Z"}, {"time": ("at",), "time_format": "%d/%m/%y"}),
        ({"ts": T}, {"time": ("millis",), "time_format": "ms"}),
        ({"d": "2023/11/14", "c": "22:13:20"}, {"time": ("d", "c")}),
        (dict(zip("ymdHMS", (2023, 11, 14, 22, 13, 20), strict=True)), {"time": tuple("ymdHMS")}),
    ],
)
def test_times_are_read_by_the_rules_of_the_recording(fields, spec):
    assert one({**fields, "temp": 1}, **spec).time_ns == T * S


@pytest.mark.parametrize("minutes", [1, 30, 60])
def test_local_time_is_followed_through_the_hour_that_repeats(minutes):
    reader, start = parser(time_zone=BERLIN), datetime(2023, 10, 28, 22, tzinfo=UTC)
    for step in range(300 // minutes):
        moment = start + timedelta(minutes=step * minutes)
        local = moment.astimezone(ZoneInfo("Europe/Berlin")).strftime("%F %T")
        for channel in ("temp", "battery"):
            assert reader.parse({"time": local, channel: 1})[0].time_ns == moment.timestamp() * S


def test_a_repeated_hour_is_settled_by_the_clock_or_else_said_to_be_ambiguous():
    payload = b'{"time":"2023-10-29 02:30:00","temp":1}'
    assert cause_of(payload, time_zone=BERLIN) == "ambiguous time"
    for hour in (0, 1):
        true_ns = int(datetime(2023, 10, 29, hour, 30, tzinfo=UTC).timestamp()) * S
        message = Message("a", payload, arrived=Now(true_ns + 2 * S, 0))
        assert one(message, time_zone=BERLIN).time_ns == true_ns


def test_senml_is_resolved_as_its_rfc_says():
    pack = [
        {"bn": "urn:dev:1:", "bt": T, "bv": 20, "n": "temp", "v": 1.5},
        {"n": "door", "vb": True},
        {"n": "wind", "vs": "NNW"},
        {"n": "temp", "t": -5, "v": 0.5},
        {"bv": 0, "bs": 10, "n": "battery", "t": 1, "s": 2},
    ]
    assert parser().parse(json.dumps(pack)) == [
        Reading(None, (T - 5) * S, {"temp": 20.5}),
        Reading(None, T * S, {"temp": 21.5, "door": 1, "wind": 1}),
        Reading(None, (T + 1) * S, {"battery": 12}),
    ]
    relative = Message("a", b'[{"bn":"temp","t":5,"v":1}]', arrived=Now(T * S, 0))
    assert one(relative) == Reading(None, (T + 5) * S, {"temp": 1})


def test_sites_come_from_fields_and_tags():
    assert one('{"subject":3,"temp":1}', site="subject").site == "3"
    assert one('{"site":"a","temp":1}', site="subject").site == "a"
    lines = f"# two homes\nm,site=a temp=1 {T}\r\nm,site=b temp=2 {T}\n"
    assert [(r.site, r.values["temp"]) for r in parser().parse(lines)] == [("a", 1), ("b", 2)]


def test_rows_of_a_long_recording_are_read():
    row = {"entity_id": "temp", "state": "21.5", "time": T}
    assert one(row, channel="entity_id", value="state") == Reading(None, T * S, {"temp": 21.5})


def test_two_senders_never_take_turns_in_one_channel():
    reader = parser()
    assert reader.parse(Message("kitchen", b'{"temp":20}'))
    assert reader.parse(Message("cellar", b'{"temp":8,"door":1}'))[0].values == {"door": 1}
    assert reader.set_aside == {"two senders": 1}
    assert "cellar" in reader.examples["two senders"]


def test_a_retained_message_only_gives_a_state_that_lasts():
    reader = parser()
    retained = Message("a", b'{"time":1000,"temp":20,"door":true}', retained=True)
    assert reader.parse(retained) == [Reading(None, None, {"door": 1})]
    assert reader.set_aside == {"retained": 1}


@pytest.mark.parametrize(
    ("payload", "cause"),
    [
        (b'{"temp":', "malformed"),
        (b"temp,battery", "malformed"),
        (b"m temp=", "malformed"),
        (b'[{"n":"temp","v":1,"x_":2}]', "malformed"),
        (b'[{"n":"temp","v":1,"t":"soon"}]', "malformed"),
        (b"\xff\xfe", "not text"),
        (b'{"time":"03/04/2024","temp":1}', "time"),
        (b'{"time":1e300,"temp":1}', "time"),
        (b'{"time":null,"temp":1}', "time"),
        (b'{"site":"","temp":1}', "site"),
        pytest.param(b'{"a":' * 20 + b"1" + b"}" * 20, "too deep", id="deep"),
        pytest.param(b"[" * 100_000, "too deep", id="very deep"),
        pytest.param(json.dumps({"a": [0] * 20_000}).encode(), "too large", id="wide"),
        pytest.param(b" " * (MAX_MESSAGE_BYTES + 1), "too large", id="long"),
    ],
)
def test_unusable_messages_are_refused_with_their_cause(payload, cause):
    assert cause_of(payload) == cause


def test_names_that_were_not_placed_are_remembered_up_to_a_limit():
    reader = parser()
    for index in range(2000):
        assert reader.parse({f"x{index}": 1, "time": T}) == []
    assert reader.set_aside == {"no known channel": 2000}
    assert list(reader.unplaced) == [f"x{index}" for index in range(MAX_UNPLACED)]


def test_damaged_payloads_give_floats_or_bad_data_and_nothing_else():
    seeds = [
        b'{"time":"2023-10-29T02:30:00.5","site":"a","temp":1.5,"wind":"N","ENERGY":{"Power":[1]}}',
        b'{"ts":1700000000.25,"temp":"1,5 C","door":NaN}',
        b'[{"bn":"a:","bt":1.7e9,"bver":5,"bv":1,"n":"temp","v":1},{"n":"door","t":-1,"vb":true}]',
        b'm,site=a temp=1i,wind="N",door=t 1700000000\nm temp=2',
    ]
    pieces = [b"", b"null", b"[]", b"{}", b"e999999", b"9" * 30, b"9" * 5000, b"\\ud800", b"NaN"]
    pieces += [bytes([byte]) for byte in b'"\\,=:-. \n\0\xff019e']
    rng, reader, read = random.Random(2), parser(time_zone=BERLIN), 0
    for _ in range(20_000):
        payload = bytearray(rng.choice(seeds))
        for _ in range(rng.randint(1, 2)):
            start = rng.randrange(len(payload))
            payload[start : start + rng.randrange(4)] = rng.choice(pieces)
        with suppress(BadData):
            for reading in reader.parse(bytes(payload)):
                read += 1
                assert reading.time_ns is None or abs(reading.time_ns) < 2**63
                assert all(v is None or type(v) is float for v in reading.values.values())
    assert read > 1000


def test_reading_live_messages_imports_nothing_heavy():
    code = "import sys, thinwire.edge.readings.preview; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"polars", "numba", "scipy", "rich", "kafka"} & set(loaded)
