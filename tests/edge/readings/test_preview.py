import json

from thinwire.bundle.recording_spec import RecordingSpec
from thinwire.edge.readings.parser import Parser
from thinwire.edge.readings.preview import Preview
from thinwire.operators.features.channels import Channel

CHANNELS = [
    Channel("temp", low=15, high=25),
    Channel("lux", low=0, high=100),
    Channel("wind", categories=("N", "S")),
    *map(Channel, ("humidity", "co2", "spare")),
]


def test_a_line_says_what_was_understood():
    preview, parser = Preview(CHANNELS, set()), Parser(CHANNELS, RecordingSpec(), None)
    fields = {"ts": 1700000000, "site": "a", "temp": "21", "wind": "S", "lux": None}
    assert preview.line(parser.parse(fields | {"co2": "unknown"})[0]) == (
        "2023-11-14T22:13:20.000Z  site a  temp=21  wind=S  lux=empty  co2=unavailable"
    )


def test_the_summary_gives_each_channel_a_verdict_and_each_stray_name_a_hint():
    preview = Preview(CHANNELS, {"temp", "lux", "wind", "humidity", "co2"})
    parser = Parser(CHANNELS, RecordingSpec(), None)
    for temp, wind in ((72, "N"), (70, "E")):
        fields = {"temp": temp, "lux": 101, "wind": wind, "co2": None, "air": {"humidty": 4}}
        preview.add(*parser.parse(fields))
    summary = json.loads(json.dumps(preview.summary(parser), allow_nan=False))
    assert {row["channel"]: (row["ok"], row["verdict"]) for row in summary["channels"]} == {
        "temp": (False, "outside the training range in 2 of 2: another unit?"),
        "lux": (True, "ok"),
        "wind": (False, "unseen category in 1 of 2"),
        "humidity": (False, "never arrived"),
        "co2": (False, "always missing"),
        "spare": (True, "not used by the model"),
    }
    figures = ("count", "last", "min", "max", "training_min", "training_max")
    assert [summary["channels"][0][key] for key in figures] == [2, 70, 70, 72, 15, 25]
    assert summary["unplaced"] == [{"name": "air.humidty", "count": 2, "nearest": "humidity"}]
