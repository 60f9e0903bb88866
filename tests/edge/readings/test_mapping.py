import re
from pathlib import Path

import pytest

from thinwire.bundle.recording_spec import RecordingSpec
from thinwire.edge.readings.mapping import load_mapping
from thinwire.edge.readings.parser import Parser, Reading
from thinwire.edge.readings.sources import Message
from thinwire.operators.errors import BadData, UserError
from thinwire.operators.features.channels import UNTIL_CHANGE, Channel

OWN = [
    *map(Channel, ("kitchen_temp", "fridge_kw", "hall_lux")),
    Channel("door_open", hold_ticks=UNTIL_CHANGE),
    Channel("wind", categories=("N", "NNW")),
]
DOOR = """
[sensors.door]
topic = "z/door"
availability = ["z/door/availability", "z/bridge"]
channels = { door_open = "open", kitchen_temp = "temperature" }
"""
GONE = [{"door_open": None, "kitchen_temp": None}]


@pytest.fixture
def load(tmp_path):
    def load(text):
        (tmp_path / "site.toml").write_text(text)
        return load_mapping(tmp_path / "site.toml", [*OWN, "garden_rain"])

    return load


@pytest.fixture
def build(load):
    return lambda text: Parser(OWN, RecordingSpec(), load(text))


def send(parser, topic, payload, retained=False):
    return [reading.values for reading in parser.parse(Message(topic, payload.encode(), retained))]


def test_the_example_in_the_docs_reads_its_sensors(load, build):
    page = (Path(__file__).parents[3] / "docs" / "live-readings.md").read_text()
    text = re.search(r"```toml\n(.*?)```", page, re.DOTALL)[1]
    parser = build(text)
    plug = Message("tele/fridge/SENSOR", b'{"Time":"2023-11-14T23:13:20","ENERGY":{"Power":250}}')
    assert parser.parse(plug) == [Reading(None, 1_700_000_000 * 10**9, {"fridge_kw": 0.25})]
    door = send(parser, "zigbee2mqtt/kitchen", '{"temperature":20,"contact":false}')
    assert door == [{"kitchen_temp": 20, "door_open": 1}]
    assert send(parser, "hall/sensor/light/state", "40") == [{"hall_lux": 40}]
    assert send(parser, "hall/sensor/light/state", "-200") == [{"hall_lux": None}]
    assert send(parser, "tele/fridge/LWT", "Offline") == [{"fridge_kw": None}]
    assert len(load(text).filters) == 5


def test_markers_are_found_before_scaling_and_translations_are_not_scaled(build):
    parser = build("""
        [sensors.a.channels]
        kitchen_temp = { field = "f", scale = 2, offset = -1, missing = -200, values = { LOW = 5 } }
        wind = { values = { 337 = "NNW" } }
    """)
    values = [parser.parse({"f": raw})[0].values["kitchen_temp"] for raw in (3, "3", -200.0, "low")]
    assert values == [5, 5, None, 5]
    assert parser.parse({"wind": 337.0, "hall_lux": 2})[0].values == {"wind": 1, "hall_lux": 2}


def test_a_mapped_channel_is_not_also_read_unscaled_by_its_name(build):
    parser = build('[sensors.a]\ntopic = "a"\nchannel = "fridge_kw"\nscale = 0.001')
    assert send(parser, "b", '{"fridge_kw":250}') == []
    assert parser.set_aside == {"no known channel": 1}


def test_a_rule_wins_over_a_channel_that_has_the_topics_name(build):
    parser = build('[sensors.a]\ntopic = "z/hall"\nchannels.fridge_kw = "lux"')
    assert send(parser, "z/hall", '{"lux":2}') == [{"fridge_kw": 2}]


def test_sensors_in_one_stream_are_told_apart_by_fields_or_tags(build):
    parser = build("""
        sensors.a = { where = { id = 1 }, site = "north", channels.kitchen_temp = "t" }
        sensors.b = { where = { id = 2 }, site = "south", channels.kitchen_temp = "t" }
    """)
    assert parser.parse({"id": 1, "t": 4}) == [Reading("north", None, {"kitchen_temp": 4})]
    assert parser.parse("m,id=2 t=5") == [Reading("south", None, {"kitchen_temp": 5})]
    assert parser.parse({"id": 3, "t": 4}) == []


def test_a_sensors_own_time_can_be_named_or_ignored(build):
    line = {"time": 5, "seen": {"at": 7000}, "hall_lux": 1}
    assert build('time = "seen.at"\ntime_format = "ms"').parse(line)[0].time_ns == 7 * 10**9
    assert build('time = "arrival"').parse(line)[0].time_ns is None


def test_channels_of_other_nodes_are_allowed_and_not_called_unplaced(build):
    parser = build('[sensors.a]\nchannels = { garden_rain = "rain", hall_lux = "lux" }')
    assert parser.parse({"rain": 1, "lux": 2, "rssi": 3})[0].values == {"hall_lux": 2}
    assert list(parser.unplaced) == ["rssi"]


def test_filters_that_others_cover_are_not_subscribed_twice(load):
    mapping = load("""
        sensors.a = { topic = "z/#", channel = "hall_lux", availability = ["z/a/up", "up/{site}"] }
        sensors.b = { topic = "z", channel = "fridge_kw", availability = "up/b" }
    """)
    assert set(mapping.filters) == {"z/#", "up/+"}


def test_a_sensor_that_comes_back_has_its_lasting_state_again(build):
    parser = build(DOOR)
    send(parser, "z/door", '{"open":true,"temperature":20}')
    assert send(parser, "z/door/availability", '{"state":"offline"}') == GONE
    assert send(parser, "z/bridge", "offline") == GONE
    assert send(parser, "z/door/availability", "online") == []
    assert send(parser, "z/bridge", "online") == [{"door_open": 1}]
    assert send(parser, "z/bridge", "online") == []
    with pytest.raises(BadData, match="expected online or offline"):
        send(parser, "z/bridge", "sleepy")


@pytest.mark.parametrize("order", [1, -1])
def test_a_retained_offline_counts_whichever_retained_message_comes_first(build, order):
    parser, state = build(DOOR), {}
    for topic, payload in [("z/door/availability", "offline"), ("z/door", '{"open":1}')][::order]:
        for values in send(parser, topic, payload, retained=True):
            state |= values
    assert [state] == GONE
    assert send(parser, "z/door/availability", "online") == [{"door_open": 1}]


def test_availability_at_the_top_also_covers_channels_that_are_found_by_name(build):
    parser = build('availability = "hub"\nsensors.a = { topic = "a", channels.hall_lux = "lux" }')
    send(parser, "a", '{"lux":1,"door_open":1}')
    gone = {name: v for values in send(parser, "hub", "offline") for name, v in values.items()}
    assert gone == dict.fromkeys(channel.name for channel in OWN)
    assert send(parser, "hub", "online") == [{"door_open": 1}]


def test_one_sensor_serves_every_site_that_its_topic_names(build):
    parser = build("""
        [sensors.door]
        topic = "homes/{site}/door"
        availability = ["homes/{site}/up", "hub"]
        channel = "door_open"
    """)

    def doors(topic, payload, retained=False):
        readings = parser.parse(Message(topic, payload, retained))
        return {reading.site: reading.values["door_open"] for reading in readings}

    assert doors("homes/a/door", b"ON") | doors("homes/b/door", b"OFF") == {"a": 1, "b": 0}
    assert doors("homes/a/up", b"offline") == {"a": None}
    assert doors("hub", b"offline") == {"a": None, "b": None}
    assert doors("homes/c/door", b"ON", retained=True) == {"c": None}
    assert doors("hub", b"online") == {"b": 0, "c": 1}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('sensors.a.channel = "hal_lux"', 'sensors.a.channel: .* Did you mean "hall_lux"'),
        ('sensors.a.channels.Hall_lux = "x"', 'Did you mean "hall_lux"'),
        ('sensors.a.topic = "x"', "sensors.a.channels: missing"),
        ("sensors.a.channels.hall_lux.scal = 2", 'Did you mean "scale"'),
        ('sensors.a.channels.hall_lux.scale = "2"', "expected a number"),
        ("sensors.a.channels.hall_lux.scale = 0", "other than 0"),
        ("sensors.a.channels.wind.scale = 2", "holds text"),
        ('sensors.a.channels.wind.values.x = "NW"', 'Did you mean "NNW"'),
        ('sensors.a = { channel = "wind", topic = "a/#/b" }', "whole levels"),
        ('sensors.a.channel = "wind"\nsensors.b.channel = "wind"', "already comes from sensors.a"),
        ('time_zone = "Europe/Berlinn"', 'Did you mean "Europe/Berlin"'),
        ('timezone = "UTC"', 'Did you mean "time_zone"'),
        ('sensors.a.channels.wind = ""', "name of a field"),
        ('site = ""', "site name"),
    ],
)
def test_mistakes_are_refused_with_the_key_and_the_fix(load, text, message):
    with pytest.raises(UserError, match=f"site.toml: .*{message}"):
        load(text)
