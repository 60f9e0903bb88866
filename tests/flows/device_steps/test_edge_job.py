"""`edge` on a real broker, when its files, its disk or its clock change under it."""

import json
import subprocess
import time
from contextlib import ExitStack, closing
from pathlib import Path

import pytest
from bytewax.testing import TestingSource

from tests import sensors
from tests.fleet import FakedClock, Feed, Process, Running
from tests.waiting import wait_until
from thinwire.flows.device import run_edge
from thinwire.flows.device_steps import state_folder
from thinwire.operators.frames.format import frame_id
from thinwire.runtime.salvage import open_mended
from thinwire.runtime.store import DamagedState, Store
from thinwire.transport.mqtt.connection import MqttBroker, MqttConnection
from thinwire.transport.notices import is_notice
from thinwire.transport.receipts import range_of, write_ranges
from thinwire.transport.topics import RECEIPTS, Topics, sender_of

ROWS = sensors.rows(sites=3, ticks=200)
SITES = ROWS["site"].unique().sort().to_list()
ONE = ROWS.filter(site=SITES[0])
FIRST = ONE["time"].dt.epoch("ns")[0] // sensors.STEP_NS


class FarEnd:
    """Stands in for the bridge: it notes the ticks that come, and confirms them if told to."""

    def __init__(self, stack, bundle, url):
        self.bundle, self.url, self.confirms, self.unix_s = bundle, url, True, 0
        self.ticks, self.heard = {}, 0
        filters = [Topics(bundle.pipeline.name).uplinks()]
        self._link = stack.enter_context(
            MqttConnection(MqttBroker.from_url(url), subscriptions=filters, on_message=self._take)
        )
        assert self._link.wait_connected(10)

    def _take(self, topic, payload, retained):
        self.heard += 1
        if self.confirms:
            if not is_notice(payload):
                site, node = sender_of(topic)
                (run,) = self.bundle.node(node).frames.unpack([payload])
                ticks = range(run.start - FIRST, run.stop - FIRST)
                self.ticks.setdefault((site, node), set()).update(ticks)
            receipt = write_ranges(self.unix_s, 0, [range_of(frame_id(payload))])
            self._link.publish(topic + RECEIPTS, receipt)

    def edge(self, source, sites=SITES[:1], nodes="a", **settings):
        settings |= {"sites": sites, "nodes": list(nodes), "source": source, "mqtt": self.url}
        return Running(run_edge, self.bundle, speed=float("inf"), **settings)

    def finish(self, *arguments, **settings):
        with self.edge(*arguments, **settings) as edge:
            return edge.future.result(60)

    def leave_backlog(self, rows, sites=SITES[:1], nodes="a", **settings):
        """Stop a process that has read `rows`, and has had no receipt."""
        self.confirms = False
        feed = Feed(*(it for node in nodes for it in sensors.messages(rows, node)))
        with self.edge(feed, sites, nodes, **settings) as edge:
            wait_until(lambda: feed.next_awake())
            summary = edge.stop()
        self.confirms = True
        return summary


@pytest.fixture
def far(pipeline_name, mosquitto, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with ExitStack() as stack:
        yield FarEnd(stack, sensors.bundle(pipeline_name, kind="linear"), mosquitto.url)


@pytest.mark.parametrize(
    ("before", "after", "read"),
    [
        (range(90), range(90), 0),
        (range(90), range(200), 110),
        (range(90), range(90, 180), 90),
        (range(90, 200), range(90), 90),
        ([*range(50, 90)], [*range(50, 90), *range(50)], 90),
    ],
    ids=["same", "appended", "later rows", "earlier rows", "earlier rows appended"],
)
def test_a_recording_that_has_changed_is_sent(far, before, after, read):
    for rows in (before, after):
        ONE[list(rows)].write_csv("today.csv")
        summary = far.finish("today.csv")
    assert far.ticks == {(SITES[0], "a"): {*before, *after}}
    assert (summary.get("readings", 0), summary["set_aside"]) == (read, {})


@pytest.mark.parametrize("released", [False, True], ids=["today's", "with no note of its lists"])
@pytest.mark.parametrize(
    ("before", "after"),
    [
        ([("0", "a")], ("01", "a")),
        ([("01", "ab")], ("1", "bc")),
        ([("0", "a"), ("1", "a"), ("2", "b")], ("012", "ab")),
    ],
    ids=["a site added", "sites and nodes dropped", "processes joined"],
)
def test_all_that_was_read_is_sent_whatever_the_lists_have_become(far, before, after, released):
    expected = {}
    for numbers, nodes in before:
        sites = [SITES[int(it)] for it in numbers]
        rows = ROWS.filter(ROWS["site"].is_in(sites)).group_by("site").head(90)
        assert far.leave_backlog(rows, sites, nodes)["outbox_frames"]
        expected |= {(site, node): set(range(90)) for site in sites for node in nodes}
    for path in Path().rglob("outbox.db") if released else ():
        with closing(Store(path)) as store:
            for name in ("served", "runs", "shares/0"):
                store.put(name, None)
    summary = far.finish(Feed(None), [SITES[int(it)] for it in after[0]], after[1])
    assert far.ticks == expected
    assert not summary["set_aside"]


def test_a_process_with_nothing_in_common_sends_the_backlog_and_leaves_the_rest(far):
    far.leave_backlog(ONE[:90])
    far.finish(Feed(None), SITES[1:2])
    assert far.ticks == {(SITES[0], "a"): set(range(75))}
    far.finish(Feed(None))
    assert far.ticks == {(SITES[0], "a"): set(range(90))}


def test_a_damaged_outbox_is_kept_aside_and_the_device_runs(far):
    far.leave_backlog(ROWS, SITES, "abc", state="s")
    content = bytearray((path := Path("s/outbox.db")).read_bytes())
    topic = Topics(far.bundle.pipeline.name).link(SITES[1], "b").encode()
    pages = (at for at in range(4096, len(content), 4096) if content[at] == 13)
    at = next(it for it in pages if topic in content[it : it + 4096])
    path.write_bytes(content[:at] + bytes(4096) + content[at + 4096 :])
    summary = far.finish(Feed(None), SITES, "abc", state="s")
    lacking = 9 * 200 - sum(map(len, far.ticks.values()))
    assert 0 < lacking == 25 * summary["lost"]["damaged"] < 9 * 100
    assert Path("s/outbox.db.damaged").exists()


def test_damage_that_shows_while_a_device_runs_is_mended_too(far, monkeypatch):
    opened, put = [], Store.put

    def failing(store, name, value):
        if len(opened) == 1 and name == "positions" and value:
            raise DamagedState("a page is bad")
        put(store, name, value)

    monkeypatch.setattr(Store, "put", failing)
    monkeypatch.setattr(
        state_folder,
        "open_mended",
        lambda *it, **how: opened.append(how) or open_mended(*it, **how),
    )
    summary = far.finish(TestingSource(sensors.messages(ONE, "a"), 50))
    assert opened == [{"is_damaged": False}, {"is_damaged": True}]
    assert far.ticks == {(SITES[0], "a"): set(range(200))}
    assert not summary["lost"]


def test_no_time_in_a_receipt_keeps_a_frame_out_of_the_outbox(far):
    far.unix_s = FIRST * sensors.STEP_NS // 10**9 - 86_400
    with far.edge(feed := Feed(*sensors.messages(ONE[:60], "a"))) as edge:
        wait_until(lambda: len(far.ticks.get((SITES[0], "a"), ())) == 50)
        far.confirms = False
        feed.put(*sensors.messages(ONE[60:], "a"))
        wait_until(lambda: feed.next_awake())
        assert edge.stop()["outbox_frames"] >= 5
    far.confirms = True
    far.finish(Feed(None))
    assert far.ticks == {(SITES[0], "a"): set(range(200))}


def piped(far, **popen):
    far.bundle.save("model.bundle")
    options = "--site", SITES[0], "--node", "a", "--source", "-", "--mqtt", far.url, "--json"
    return Process(Path("log"), "edge", "model.bundle", *options, stdin=subprocess.PIPE, **popen)


def write(edge, rows):
    lines = (json.dumps(it).encode() + b"\n" for it in sensors.messages(rows, "a"))
    edge.process.stdin.write(b"".join(lines))
    edge.process.stdin.flush()


def test_a_stop_on_a_disk_that_takes_no_more_counts_its_loss_and_fails(far):
    resource = pytest.importorskip("resource")
    far.confirms = False
    with piped(far, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as edge:
        write(edge, ONE[:60])
        wait_until(lambda: far.heard, 60)
        resource.prlimit(edge.process.pid, resource.RLIMIT_FSIZE, (0, 0))
        write(edge, ONE[60:])
        next(line for line in edge.process.stdout if b"frames wait in memory" in line)
        assert edge.stop() == 1
        said = edge.process.stdout.read().decode()
    assert "error: this job lost data: 140 (unsaved)" in said
    assert "Traceback" not in said


def test_a_device_starts_on_a_disk_that_takes_nothing_and_sends_its_backlog(far):
    resource = pytest.importorskip("resource")
    far.leave_backlog(ONE[:90])
    limit = {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))}
    with piped(far, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, **limit) as edge:
        wait_until(lambda: far.ticks.get((SITES[0], "a"), set()) >= set(range(75)), 60)
        edge.stop()
        assert b"Traceback" not in edge.process.stdout.read()


def test_a_device_goes_on_when_its_wall_clock_steps_back(far):
    clock = FakedClock(Path("clock"))
    with piped(far, env=clock.environment) as edge:
        write(edge, ONE[:60])
        wait_until(lambda: far.ticks, 60)
        clock.step(-3600)
        time.sleep(clock.NOTICED_WITHIN_S)
        write(edge, ONE[60:])
        edge.process.stdin.close()
        assert edge.process.wait(30) == 0
    assert far.ticks == {(SITES[0], "a"): set(range(200))}
