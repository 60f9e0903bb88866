import json
import signal
import subprocess
import sys
from contextlib import contextmanager

import pytest

from tests.waiting import wait_until
from thinwire.infra.servers.server import port_is_free
from thinwire.transport.kafka.cluster import KafkaCluster
from thinwire.transport.mqtt.connection import MqttBroker, MqttConnection

UP = [sys.executable, "-m", "thinwire.cli", "up", "--json"]
pytestmark = pytest.mark.usefixtures("mosquitto", "kafka")


@contextmanager
def up(*arguments):
    with subprocess.Popen([*UP, *arguments], stdout=subprocess.PIPE) as process:
        try:
            yield process, json.loads(process.stdout.readline())
        finally:
            process.kill()


def are_gone(addresses):
    return all(port_is_free("127.0.0.1", int(it.rpartition(":")[2])) for it in addresses.values())


def test_ctrl_c_ends_both_servers_and_leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    with up() as (process, addresses):
        assert list(addresses) == ["mqtt", "kafka"]
        with MqttConnection(MqttBroker.from_url(addresses["mqtt"])) as connection:
            assert connection.wait_connected(20)
        process.send_signal(signal.SIGINT)
        assert (process.wait(), process.stdout.read()) == (0, b"")
    assert are_gone(addresses)
    assert not list(tmp_path.iterdir())


def test_a_folder_keeps_topics_and_ports_and_the_servers_die_with_their_parent(tmp_path):
    with up("--dir", tmp_path) as (process, addresses):
        cluster = KafkaCluster.from_address(addresses["kafka"])
        cluster.ensure_topic("kept", partitions=2)
        second = subprocess.run([*UP, "--dir", tmp_path], capture_output=True, text=True)
        assert second.returncode == 2
        assert "already running" in second.stderr
        process.terminate()
        assert process.wait() == 0
    assert are_gone(addresses)

    with up("--dir", tmp_path) as (process, again):
        assert again == addresses
        assert cluster.ensure_topic("kept", partitions=5) == 2
        process.kill()
        wait_until(lambda: are_gone(addresses))
