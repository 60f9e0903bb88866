"""Frames that contradict or correct others, through the cloud's steps and through `status`."""

from contextlib import closing

import numpy as np
import pytest

from tests import sensors
from tests.flows.cloud_steps.test_changes import START_NS, Cloud, bundle
from thinwire.flows.status import Fleet
from thinwire.operators.blocks import IN_DOUBT, Evidence, Run
from thinwire.transport.kafka.records import Delivery, pack_record
from thinwire.transport.notices import Notice, write_notice

FIRST = START_NS // sensors.STEP_NS - 10


def frame(device, start=0, stop=10, *, shift=0, era=0):
    """A frame with the readings of `shift` ticks later."""
    node, rows = bundle().node(device), sensors.rows()[start + shift : stop + shift]
    partials = node.partials({name: rows[name].to_numpy() for name in sensors.channels(device)})
    run = Run(FIRST + start, FIRST + stop, partials, bytes([Evidence.PRESENT]), era=era)
    return device, node.frames.pack([run])[0]


def deliver(cloud, *frames):
    cloud.frames.add(b"s", pack_record(list(frames)), 1, cloud.wall_ns // 10**6)
    cloud.run()


@pytest.fixture
def cloud(tmp_path):
    with closing(Cloud(tmp_path)) as cloud:
        yield cloud.start(bundle())


@pytest.mark.parametrize("others", ["", "b", "bc"])
@pytest.mark.parametrize(
    ("second", "conflicts"),
    [({}, 0), ({"start": 3, "stop": 8}, 0), ({"shift": 99}, 1), ({"start": 3, "shift": 99}, 1)],
)
def test_a_clone_is_counted_logged_and_shown(cloud, caplog, others, second, conflicts):
    first = list(map(frame, "a" + others))
    deliver(cloud, *first)
    deliver(cloud, frame("a", **second))
    assert cloud.counters.aside == ({("conflict", "s/a"): 1} if conflicts else {})
    assert cloud.counters.counts["duplicate_frames"] == 1 - conflicts
    assert ("two machines" in caplog.text) == conflicts
    fleet = Fleet(cloud.catalogue)
    fleet.add([Delivery("s", [*first, frame("a", **second)], START_NS)], START_NS)
    assert [row["conflicts"] for row in fleet.rows(START_NS)] == [conflicts, 0, 0]


def test_status_shows_once_the_conflicts_that_a_gateway_has_noticed(cloud):
    notices = [("a", write_notice(Notice("a", [], 3, number))) for number in (1, 1, 2)]
    fleet = Fleet(cloud.catalogue)
    fleet.add([Delivery("s", notices, START_NS)], START_NS)
    assert fleet.rows(START_NS)[0]["conflicts"] == 6


@pytest.mark.parametrize(("era", "restarts"), [(0, False), (IN_DOUBT, False), (IN_DOUBT, True)])
def test_a_correction_outranks_a_complete_prediction(cloud, era, restarts):
    deliver(cloud, frame("a", shift=99, era=era), frame("b"), frame("c"))
    if restarts:
        cloud.start(bundle())
    deliver(cloud, frame("a", era=2))
    assert [row["revision"] for row in cloud.rows] == [10**9] * 10 + [11 * 10**9] * 10
    predictions = [row["prediction"] for row in cloud.rows[10:]]
    assert np.array_equal(predictions, sensors.expected(sensors.rows()[:10]))
    assert not cloud.counters.aside
