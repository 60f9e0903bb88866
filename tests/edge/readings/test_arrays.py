"""Messages that hold several readings: named items, blocks of samples and SenML packs."""

import json
import math

import pytest

from tests.docs.pages import TOP, examples_of
from thinwire.bundle.recording_spec import RecordingSpec
from thinwire.edge.readings.mapping import load_mapping
from thinwire.edge.readings.parser import Parser
from thinwire.edge.readings.sources import Message
from thinwire.operators.features.channels import Channel
from thinwire.operators.live.clocks import Now
from thinwire.recordings.rules.json_fields import ItemKeys

S, MS, T = 10**9, 10**6, 1_750_000_000
CHANNELS = [*map(Channel, ("temp", "rh", "hall_temp", "loft_temp")), Channel("mode", ("Idle",))]


@pytest.fixture
def build(tmp_path):
    def build(text="", **spec):
        (tmp_path / "site.toml").write_text(text)
        return Parser(
            CHANNELS, RecordingSpec(**spec), load_mapping(tmp_path / "site.toml", CHANNELS)
        )

    return build


def heard(parser, message):
    return [tuple(reading) for reading in parser.parse(json.dumps(message))]


@pytest.mark.parametrize(
    "mapping", ["", 'sensors.plc.channels = { temp = "metrics.0.value", rh = "metrics.1.value" }']
)
def test_items_are_found_by_name_wherever_they_stand(build, mapping):
    parser = build(mapping)
    metrics = [{"name": "rh", "value": 49}, {"name": "temp", "timestamp": T - 2, "value": 21}]
    assert heard(parser, {"timestamp": T, "site": "a", "metrics": metrics, "seq": 1}) == [
        ("a", T * S, {"rh": 49}),
        ("a", (T - 2) * S, {"temp": 21}),
    ]
    assert not parser.set_aside


@pytest.mark.parametrize("field", ["air.temp", "payload.0.values.temp"])
def test_a_batch_gives_each_item_its_own_time(build, field):
    batch = [{"name": "air", "time": (T + at) * S, "values": {"temp": at}} for at in range(3)]
    parser = build(f'sensors.phone.channels.temp = "{field}"')
    assert heard(parser, {"payload": batch}) == [
        (None, (T + at) * S, {"temp": at}) for at in range(3)
    ]


def test_items_that_share_a_field_name_never_take_turns_in_a_channel(build):
    def rooms(key):
        return {"all": [{"name": it, "values": {key: len(it)}} for it in ("in", "out")]}

    parser = build('sensors.a.channels = { temp = "all.0.values.t", rh = "all.1.values.t" }')
    assert heard(parser, rooms("t")) == []
    assert list(parser.unplaced) == ["in.t", "out.t"]
    parser = build('sensors.a.channels.temp = "all.0.values.temp"')
    assert heard(parser, rooms("temp")) == [(None, None, {"temp": 2})]
    assert parser.set_aside == {"two senders": 1}


def test_the_items_of_several_arrays_stay_apart(build):
    message = {room: [{"name": "temp", "value": len(room)}] for room in ("hall", "cellar")}
    parser = build('sensors.a.channels.temp = "cellar.temp"')
    assert [it[2] for it in heard(parser, message)] == [{"hall_temp": 4}, {"temp": 6}]


@pytest.mark.parametrize("mapping", ['time = "d.sent"', 'sensors.a.time = "d.sent"'])
def test_items_have_the_time_that_a_mapping_file_names(build, mapping):
    parser = build(f'{mapping}\nsensors.a.channels.temp = "t"')
    message = {"d": {"sent": T, "all": [{"name": "t", "value": 1}]}}
    assert heard(parser, message) == [(None, T * S, {"temp": 1})]


def test_a_bad_quality_marks_the_value_missing(build):
    values = [{"id": "Line.T", "v": 7, "q": good, "t": T * 1000} for good in (True, False)]
    parser = build('sensors.plc.channels.temp = { field = "Line.T", scale = 2 }')
    assert [it[2] for it in heard(parser, {"values": values})] == [{"temp": 14}, {"temp": None}]
    parser = build(
        'items = { name = "addr", value = "val", time = "at", quality = "st", good = 0 }'
    )
    points = [{"addr": "rh", "val": 5, "at": T, "st": status} for status in (0, 2**31)]
    assert heard(parser, {"points": points}) == [(None, T * S, {"rh": it}) for it in (5, None)]


@pytest.mark.parametrize(("stamped", "first_ms"), [("first", 0), ("last", -4)])
def test_a_block_of_samples_is_spread_at_its_rate(build, stamped, first_ms):
    parser = build(f'[sensors.a]\nrate = "500Hz"\nstamped = "{stamped}"\nchannels.temp = "x.1"')
    assert heard(parser, {"ts": T, "site": "a", "rh": 9, "x": [[0, 1], [0, 2], [0, 3]]}) == [
        ("a", T * S, {"rh": 9}),
        *(("a", T * S + (first_ms + 2 * at) * MS, {"temp": at + 1}) for at in range(3)),
    ]


def test_a_block_with_no_time_ends_on_arrival(build):
    parser = build('sensors.a = { topic = "a", rate = "1s", channel = "temp" }')
    readings = parser.parse(Message("a", b"[1.5, 2.5]", arrived=Now(T * S, 0)))
    assert readings == [(None, (T - 1) * S, {"temp": 1.5}), (None, T * S, {"temp": 2.5})]


def test_senml_values_in_a_second_unit_stay_out_of_the_channel(build):
    pack = [
        {"bn": "dev1", "bt": T, "bu": "%RH", "v": 20},
        {"u": "Cel", "v": 24.3},
        {"t": 60, "v": 21},
    ]
    parser = build('sensors.a.channels.rh = "dev1"')
    assert [it[2] for it in heard(parser, pack)] == [{"rh": 20}, {"rh": 21}]
    assert parser.set_aside == {"not a number": 1}
    parser = build("""
        sensors.a = { where = { u = "%RH" }, channels.rh = "dev1" }
        sensors.b = { where = { u = "Cel" }, channels.temp = "dev1" }
    """)
    assert [it[2] for it in heard(parser, pack)] == [{"rh": 20}, {"temp": 24.3}, {"rh": 21}]


@pytest.mark.parametrize("clock", ["16:06:40", "17:06:40"])
def test_tasmotas_time_is_right_in_summer_whether_or_not_it_keeps_summer_time(build, clock):
    payload = json.dumps({"Time": f"2025-06-15T{clock}", "temp": 1}).encode()
    message = Message("tele/plug/SENSOR", payload, arrived=Now((T + 3) * S, 0))
    assert build('time_zone = "Europe/Berlin"').parse(message)[0].time_ns == T * S


@pytest.mark.parametrize("word", ["nan", "NaN", "-nan", "inf", "-Infinity"])
def test_a_bare_nan_spoils_no_other_field(build, word):
    ((_, _, values),) = build().parse(f'{{"temp":{word},"rh":48,"note":"info: nan"}}')
    assert not math.isfinite(values["temp"])
    assert values["rh"] == 48


def test_a_device_column_names_the_channels_live_too(build):
    parser = build(device=("room",), decimal=(("*", ","),))
    assert heard(parser, {"room": "hall", "temp": 1})[0][2] == {"hall_temp": 1}
    assert parser.parse("climate,room=loft temp=1.234")[0].values == {"loft_temp": 1.234}


def test_an_unseen_category_is_passed_on_and_counted(build):
    parser = build()
    assert [parser.parse({"mode": it})[0].values["mode"] for it in ("IDLE", "Boost")] == [0, 1]
    assert parser.set_aside == {"unseen category": 1}


def test_telegrafs_lines_are_read_by_their_field_names(build):
    line = f"modbus,host=gw,name=plc,slave_id=1,type=holding_register temp=21.4,rh=48i {T * S}"
    assert build().parse(line) == [(None, T * S, {"temp": 21.4, "rh": 48})]
    line = rf'opcua,host=gw,id=ns\=2;s\=Hall rh=48.5,Quality="StatusGood (0x0)" {T * S}'
    assert build().parse(line) == [(None, T * S, {"rh": 48.5})]


def test_the_manuals_examples_are_read_as_it_says(tmp_path):
    page = TOP / "docs" / "live-readings.md"
    (message,), (_, items, block) = (examples_of(page, it) for it in ("json", "toml"))
    (path := tmp_path / "site.toml").write_text(items.text + block.text)
    channels = [Channel("line_temp"), Channel("pump_x")]
    mapping = load_mapping(path, channels)
    assert mapping.items == ItemKeys()
    parser = Parser(channels, RecordingSpec(), mapping)
    assert parser.parse(message.text) == [(None, 1750150799500 * MS, {"line_temp": 21.4})]
    samples = parser.parse(Message("pump/vibration", b'{"ts": 1750150800, "x": [0.1, 0.3, 0.2]}'))
    assert [it.time_ns - 1750150800 * S for it in samples] == [-4 * MS, -2 * MS, 0]
