"""No record is skipped, whatever happens to a topic."""

import random
import shutil
import threading
from contextlib import closing
from itertools import count

import pytest
from kafka.admin import NewPartitions

from tests.memory_kafka import MemoryLog
from tests.waiting import wait_until
from thinwire.operators.errors import UserError
from thinwire.runtime.counters import Counters
from thinwire.transport.kafka.cluster import KafkaCluster
from thinwire.transport.kafka.reader import KafkaReader, Reader
from thinwire.transport.kafka.topic import KafkaTopic
from thinwire.transport.kafka.topic_settings import FRAME_RETENTION_MS, prepare_topic
from thinwire.transport.kafka.writer import KafkaWriter


def take(reader, most_bytes=1 << 30):
    return [it.value for number in reader.partitions for it in reader.take(number, most_bytes)]


def drain(reader, most_bytes=1 << 30):
    values = []
    while True:
        reader.fetch()
        values += take(reader, most_bytes)
        if reader.is_open and all(map(reader.is_caught_up, reader.partitions)):
            return values


@pytest.mark.parametrize("seed", range(100))
def test_every_record_that_kafka_ends_with_has_been_read(seed):
    chance, log, numbers, read = random.Random(seed), MemoryLog(partitions=2), count(), []
    reader = Reader(log.connect(), {}, Counters(quiet=True))
    for _ in range(120):
        partition = chance.randrange(len(log.partitions))
        match chance.choices(range(8), [30, 20, 20, 6, 1, 1, 5, 3])[0]:
            case 0:
                for _ in range(chance.randrange(30)):
                    log.add(b"site", b"%d" % next(numbers), partition)
            case 1:
                reader.fetch()
            case 2:
                read += take(reader, chance.randrange(1, 9000))
            case 3:
                log.lose_tail(partition, chance.randrange(60))
            case 4:
                log.recreate(chance.randrange(1, 4))
            case 5:
                log.grow(2)
            case 6:
                reader = Reader(log.connect(), reader.positions, Counters(quiet=True))
            case 7:
                log.is_reachable = not log.is_reachable
    log.is_reachable = True
    reader.fetch()
    read += drain(reader)
    assert {it.value for records in log.partitions for it in records} <= set(read)


@pytest.mark.parametrize("lost", [0, 1, 40, 700])
def test_going_back_is_reported_and_reads_little_twice(lost):
    log, counters = MemoryLog(), Counters()
    for number in range(5000):
        log.add(b"site", b"old %d" % number)
    assert len(drain(reader := Reader(log.connect(), {}, counters), 1)) == 5000
    assert len(reader.positions[0].marks) <= 100
    log.lose_tail(0, lost)
    for number in range(1000):
        log.add(b"site", b"new %d" % number)
    assert 1000 <= len(drain(reader)) <= 1000 + 2 * lost
    assert counters.counts["kafka_resets"] == bool(lost)


def write(cluster, topic, values, partition=0):
    with closing(cluster.producer()) as producer:
        for sent in [producer.send(topic, it, b"site", partition=partition) for it in values]:
            sent.get(60)


def wait_for(reader, values):
    read = []
    wait_until(lambda: read.extend(take(reader)) or set(values) <= set(read), 90)


def test_a_running_reader_finds_the_records_of_a_broker_restored_from_a_backup(new_kafka, tmp_path):
    old, new = ([b"%b %d" % (age, it) for it in range(20)] for age in (b"old", b"new"))
    data, backup, counters = tmp_path / "kafka" / "data", tmp_path / "backup", Counters()
    with new_kafka(tmp_path / "kafka") as server:
        cluster = KafkaCluster.from_address(server.address)
        prepare_topic(cluster, "t.frames", 1)
        write(cluster, "t.frames", [b"first"])
        shutil.copytree(data / "t.frames-0", backup)
        write(cluster, "t.frames", old)
        # Fetching by hand keeps the reader away until the offsets have been used again.
        with closing(Reader(KafkaTopic(cluster, "t.frames", counters), {}, counters)) as reader:
            assert drain(reader) == [b"first", *old]
            server.kill()
            shutil.rmtree(data / "t.frames-0")
            shutil.copytree(backup, data / "t.frames-0")
            server.start()
            write(cluster, "t.frames", [*new, b"last"])
            read = []
            wait_until(lambda: (reader.fetch(), read.extend(take(reader)), b"last" in read)[-1], 90)
    assert read[-21:] == [*new, b"last"]
    assert counters.counts["kafka_resets"] == 1


def test_a_topic_that_grows_or_is_deleted_is_followed_and_made_again(kafka, pipeline_name):
    cluster, topic = KafkaCluster.from_address(kafka.address), f"{pipeline_name}.frames"
    prepare_topic(cluster, topic, 2)
    with (
        closing(cluster.admin()) as admin,
        closing(KafkaWriter(cluster, Counters(), threading.Event())) as writer,
    ):
        with closing(KafkaReader(cluster, topic, {}, Counters(), kept=True)) as reader:
            writer.send(topic, b"site", b"first")
            wait_for(reader, [b"first"])
            admin.create_partitions({topic: NewPartitions(3)})
            wait_until(lambda: cluster.describe(topic).partitions == 3)
            write(cluster, topic, [b"in a new partition"], 2)
            wait_for(reader, [b"in a new partition"])
            admin.delete_topics([topic])
            wait_until(lambda: reader.positions[2].offset == 0)
            writer.send(topic, b"site", b"in a new topic")
            writer.flush()
            wait_for(reader, [b"in a new topic"])
        admin.delete_topics([topic])
        wait_until(lambda: not cluster.describe(topic))
        writer.send(topic, b"site", b"with no reader")
        writer.flush()
    assert cluster.describe(topic).partitions > 1
    assert cluster.settings_of(topic)["retention.ms"] == str(FRAME_RETENTION_MS)


@pytest.mark.parametrize(
    ("kind", "partitions", "settings", "remedy"),
    [
        ("frames", 8, {"cleanup.policy": "compact"}, "Set cleanup.policy=delete"),
        ("predictions", 8, {"cleanup.policy": "compact,delete"}, "Set cleanup.policy=delete"),
        ("bundles", 1, {}, "has retention.ms=604800000, .* Set retention.ms=-1"),
        ("bundles", 1, {"retention.ms": "-1", "retention.bytes": "99"}, "Set retention.bytes=-1"),
        ("bundles", 6, {"retention.ms": "-1"}, "expected 1 partition"),
    ],
)
def test_a_topic_that_would_lose_data_is_refused(
    kafka, pipeline_name, kind, partitions, settings, remedy
):
    cluster, topic = KafkaCluster.from_address(kafka.address), f"{pipeline_name}.{kind}"
    cluster.ensure_topic(topic, partitions=partitions, settings=settings)
    with pytest.raises(UserError, match=remedy):
        prepare_topic(cluster, topic)
