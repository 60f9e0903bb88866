"""The cloud on a disk that is full or damaged, and on topics that change while it is stopped."""

import errno
import resource
import shutil
import sqlite3
from contextlib import closing
from unittest import mock

import pytest

from tests import sensors
from tests.fleet import Process, Running, reading
from tests.waiting import wait_until
from thinwire.cli.main import main
from thinwire.flows.cloud import run_cloud
from thinwire.flows.cloud_steps import state_folder
from thinwire.flows.cloud_steps.check import shard_of
from thinwire.operators.blocks import Evidence, Run
from thinwire.runtime.store import DamagedState
from thinwire.transport.kafka.cluster import KafkaCluster
from thinwire.transport.kafka.records import SiteNote, pack_record

ROWS = sensors.rows()[:10]
JOIN = f"join-{shard_of('s', state_folder.SHARDS)}.db"


class Stopped:
    """A cloud that was stopped with ten open ticks."""

    def __init__(self, name, kafka, folder):
        self.name, self.kafka, self.state = name, kafka, folder / "state"
        self.cluster = KafkaCluster.from_address(kafka.address)
        self.bundle = sensors.bundle(name, wait="200ms")
        self.bundle.save(folder / "model.bundle")
        self.arguments = [str(folder / "model.bundle"), "--kafka", kafka.address]
        self.cluster.ensure_topic(f"{name}.frames", partitions=12)
        self.send("ab")
        self.run_until(lambda predictions: predictions.finals())

    def send(self, devices, start=0):
        frames = []
        for node in map(self.bundle.node, devices):
            values = {name: ROWS[name].to_numpy() for name in sensors.channels(node.name)}
            run = Run(start, start + 10, node.partials(values), bytes([Evidence.PRESENT]))
            frames.append((node.name, node.frames.pack([run])[0]))
        self.write("frames", pack_record(frames))

    def write(self, topic, value):
        with closing(self.cluster.producer()) as producer:
            producer.send(f"{self.name}.{topic}", value, b"s").get(30)

    def run(self, **settings):
        settings = {"kafka": self.kafka.address, "state": self.state} | settings
        return Running(run_cloud, self.bundle, **settings)

    def run_until(self, is_done):
        with reading(self.kafka, f"{self.name}.predictions") as predictions, self.run() as cloud:
            wait_until(lambda: cloud.future.done() or is_done(predictions), 60)


@pytest.fixture
def stopped(pipeline_name, kafka, tmp_path):
    return Stopped(pipeline_name, kafka, tmp_path)


def zeroed(content):
    return content[:4096] + bytes(len(content) - 4096)


def test_each_damaged_file_is_named_and_kafka_gives_everything_again(stopped, tmp_path):
    stopped.send("c")
    shutil.copytree(stopped.state, sound := tmp_path / "sound")
    for name, spoil in [
        (JOIN, zeroed),
        ("process-0.db", lambda content: b"x" * len(content)),
        ("recovery/part-0.sqlite3", zeroed),
        ("recovery/part-0.sqlite3", lambda content: b""),
    ]:
        (path := stopped.state / name).write_bytes(spoil(path.read_bytes()))
        with pytest.raises(DamagedState, match=f"{name}: .* Move the folder"), stopped.run() as it:
            it.future.result(60)
        shutil.rmtree(stopped.state)
        shutil.copytree(sound, stopped.state)
    with closing(sqlite3.connect(stopped.state / "recovery/part-0.sqlite3")) as db, db:
        db.execute("UPDATE snaps SET ser_change = zeroblob(20)")
    with pytest.raises(DamagedState, match="Move the folder"), stopped.run() as it:
        it.future.result(60)
    shutil.rmtree(stopped.state)
    stopped.run_until(lambda predictions: len(predictions.complete()) == 10)


def test_a_disk_that_takes_no_more_stops_it_with_one_line_and_loses_nothing(stopped, tmp_path):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (60_000, 60_000))

    stopped.send("c")
    arguments = ["cloud", *stopped.arguments, "--state", stopped.state]
    with Process(tmp_path / "log", *arguments, preexec_fn=limit) as cloud:
        assert cloud.process.wait(120) == 1
    *_, last = lines = cloud.log.read_text().splitlines()
    assert last.startswith(f"error: {stopped.state}")
    assert "full" in last
    assert not [it for it in lines if "Traceback" in it or "panic" in it]
    stopped.run_until(lambda predictions: len(predictions.complete()) == 10)


def test_a_full_output_file_is_named_and_gets_its_predictions_later(stopped, tmp_path):
    stopped.send("c")
    output, full = tmp_path / "out.jsonl", OSError(errno.ENOSPC, "No space left on device")
    with (
        mock.patch("os.fsync", side_effect=full),
        pytest.raises(OSError, match=r"out\.jsonl: .* Make room"),
        stopped.run(output=output) as it,
    ):
        it.future.result(60)
    output.unlink()
    with stopped.run(output=output):
        wait_until(lambda: output.exists() and output.read_text().count('"missing":[]') == 10)


def test_a_topic_that_comes_back_smaller_is_read_and_status_names_a_quiet_site(stopped, capsys):
    frames = f"{stopped.name}.frames"
    with closing(stopped.cluster.admin()) as admin:
        admin.delete_topics([frames, f"{stopped.name}.predictions", f"{stopped.name}.bundles"])
    wait_until(lambda: not stopped.cluster.describe(frames))
    stopped.cluster.ensure_topic(frames, partitions=1)
    stopped.send("c")
    stopped.run_until(lambda predictions: len(predictions.complete()) == 10)

    stopped.write("sites", SiteNote("dead", 10**18, 0).to_json())
    with pytest.raises(SystemExit, match="1"):
        main(["status", *stopped.arguments, "--once"])
    assert "the site has been quiet for" in capsys.readouterr().out.splitlines()[1]
