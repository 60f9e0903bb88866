import socket
from contextlib import closing
from pathlib import Path

import pytest
from kafka import TopicPartition

from tests.waiting import wait_until
from thinwire.infra.servers import kafka_jars
from thinwire.infra.servers.mosquitto import Mosquitto
from thinwire.infra.servers.server import NotInstalled
from thinwire.operators.errors import UserError
from thinwire.transport.kafka.cluster import KafkaCluster

LOOPBACK_IN_PROC = "0100007F"
LISTENING = "0A"


def listening_addresses(pid):
    """The addresses of a process's TCP listeners, as the kernel spells them."""
    held = {str(path.resolve()).rpartition("/")[2] for path in Path(f"/proc/{pid}/fd").iterdir()}
    tables = Path(f"/proc/{pid}/net").glob("tcp*")
    rows = [line.split() for table in tables for line in table.read_text().splitlines()[1:]]
    mine = [row for row in rows if row[3] == LISTENING and f"socket:[{row[9]}]" in held]
    return [row[1].partition(":")[0] for row in mine]


def test_both_servers_listen_on_loopback_only(mosquitto, kafka):
    assert listening_addresses(mosquitto.pid) == [LOOPBACK_IN_PROC]
    assert listening_addresses(kafka.pid) == [LOOPBACK_IN_PROC] * 2


def test_what_kafka_has_acknowledged_survives_a_kill(new_kafka, tmp_path):
    sent = [b"%d" % i for i in range(5000)]
    with new_kafka(tmp_path / "a földer \\ here") as server:
        cluster = KafkaCluster.from_address(server.address)
        cluster.ensure_topic("t", partitions=1)
        with closing(cluster.producer()) as producer:
            for future in [producer.send("t", value) for value in sent]:
                future.get(30)
            server.kill()
        assert server.pid is None
        server.start()
        received, partition = [], TopicPartition("t", 0)
        with closing(cluster.consumer()) as consumer:

            def has_all():
                received.extend(record.value for record in consumer.poll(100).get(partition, ()))
                return len(received) >= len(sent)

            consumer.assign([partition])
            consumer.seek(partition, 0)
            wait_until(has_all)
        server.kill()
    assert received == sent


def test_a_port_in_use_is_not_mistaken_for_a_started_server(new_mosquitto):
    with socket.create_server(("127.0.0.1", 0)) as other:
        server = new_mosquitto(port=other.getsockname()[1])
        with pytest.raises(UserError, match="the port is in use"), server:
            pass
    assert not server.folder.exists()


def test_a_server_that_fails_to_start_shows_its_log(new_mosquitto):
    with (
        pytest.raises(UserError, match="no_such_setting"),
        new_mosquitto(settings="no_such_setting 1"),
    ):
        pass


def test_a_missing_program_gives_one_line_that_says_what_to_install(monkeypatch, tmp_path):
    monkeypatch.setattr("shutil.which", lambda *args, **kwargs: None)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    for find in (Mosquitto, kafka_jars.find_java, kafka_jars.fetch_jars):
        with pytest.raises(NotInstalled, match=r"^.* apt install [a-z -]+\Z"):
            find()
