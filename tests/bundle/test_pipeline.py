import pytest

from thinwire.bundle.keys import format_duration, parse_duration
from thinwire.bundle.pipeline import load_pipeline
from thinwire.operators.errors import UserError

GOOD = {"name": "p", "step": "40ms", "devices": {"a": {"channels": ["x"]}}}


def devices(**parents):
    return {"devices": {name: {"channels": [name], "parent": it} for name, it in parents.items()}}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"max_dealy": "1s"}, 'max_dealy: unknown key. Did you mean "max_delay"'),
        ({"step": 40}, 'step: expected a duration such as "40ms"'),
        ({"step": "0s"}, "step: expected at least"),
        ({"wait": "99999999d"}, "wait: expected a duration of at most ten years"),
        ({"name": "a/#"}, "name: expected up to 64 letters"),
        ({"devices": {}}, "devices: missing"),
        ({"devices": {"a/b": {"channels": ["x"]}}}, "devices.a/b: expected up to 64 letters"),
        ({"devices": {"a": {"channel": ["x"]}}}, 'devices.a.channel: .* Did you mean "channels"'),
        ({"devices": {"a": {}}}, "devices.a.channels: missing"),
        ({"devices": {"a": {"channels": [1]}}}, "devices.a.channels: expected a list of texts"),
        (devices(torso=None, arm="tors"), 'devices.arm.parent: .* Did you mean "torso"'),
        (devices(a="b", b="a"), "a -> b -> a does not reach the cloud"),
        ({"send": "change"}, "send: expected one of always, on_change"),
        ({"heartbeat": "1min"}, 'heartbeat: applies only with send = "on_change"'),
        ({"send": "on_change", "heartbeat": "1h"}, 'heartbeat: expected from "40ms"'),
    ],
)
def test_a_mistake_is_named_with_its_key_and_fix(change, message):
    with pytest.raises(UserError, match=message):
        load_pipeline(GOOD | change)


def test_a_file_that_is_not_toml_is_named_with_its_line(tmp_path):
    (path := tmp_path / "p.toml").write_text('name = "p"\nstep = 40ms\n')
    with pytest.raises(UserError, match=r"p\.toml: .*line 2"):
        load_pipeline(path)


def test_a_gateway_needs_no_channels_and_stacks_its_own_before_its_children():
    tables = devices(c="g", d=None, b="g")["devices"] | {"g": {}}
    assert load_pipeline(GOOD | {"devices": tables}).stacking_order() == ["d", "g", "c", "b"]


@pytest.mark.parametrize("text", ["40ms", "1600ms", "30s", "90min", "1h", "7d", "0s"])
def test_durations_are_spelt_as_they_are_read(text):
    assert format_duration(parse_duration(text)) == text
