"""The released commit's code, taken from the repository's history, and the files that it wrote."""

import base64
import io
import json
import os
import subprocess
import tarfile
from contextlib import closing
from pathlib import Path

from kafka import KafkaConsumer, KafkaProducer, TopicPartition

COMMIT = "6f30b89"
TOP = Path(__file__).parents[2]
PINNED = Path(__file__).with_name("version-1.tar.xz")
PARTITIONS = 2

FLEETS = ("windows", "on-change", "look-back", "rolled-out")
"""The pipelines whose jobs were stopped mid-stream. In each, `a` is the gateway of `b`."""
READ_TO = {"a": 112, "b": 163, "c": 137}
"""How many ticks each of their devices had read by then."""


def unpack(archive, folder):
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder, filter="tar")
    return folder


def released_environment(folder):
    """Put the released code in `folder`, and return the variables with which Python runs it."""
    code = subprocess.check_output(["git", "-C", TOP, "archive", COMMIT], stderr=subprocess.PIPE)
    # A regular package, so that it hides the installed one.
    (unpack(code, folder / "thinwire") / "__init__.py").touch()
    return os.environ | {"PYTHONPATH": str(folder)}


def read_topic(address, topic):
    """Return all of a Kafka topic's records as plain values."""
    with closing(KafkaConsumer(bootstrap_servers=address, auto_offset_reset="earliest")) as reader:
        parts = [TopicPartition(topic, number) for number in reader.partitions_for_topic(topic)]
        reader.assign(parts)
        ends, found = reader.end_offsets(parts), []
        while any(reader.position(part) < ends[part] for part in parts):
            found += [record for some in reader.poll(100).values() for record in some]
    return [
        [it.partition, it.timestamp, it.key.decode(), base64.b64encode(it.value).decode()]
        for it in found
    ]


def restore_topic(address, topic, path):
    """Write the records that `read_topic` gave, and that are now in a JSON file."""
    with closing(KafkaProducer(bootstrap_servers=address)) as writer:
        for partition, timestamp, key, value in json.loads(path.read_text()):
            content = base64.b64decode(value)
            writer.send(topic, content, key.encode(), None, partition, timestamp).get(30)
