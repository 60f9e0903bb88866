"""A baseline's cloud as a process, with the Kafka clients and the options of `thinwire cloud`."""

import argparse
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from thinwire.bundle.bundle import Bundle, load_bundle
from thinwire.flows.cloud_steps.source import FrameSource
from thinwire.operators.join.revisions import revision
from thinwire.runtime.counters import Counters
from thinwire.runtime.lifecycle import stopping_on_signals
from thinwire.transport.kafka.cluster import KafkaCluster
from thinwire.transport.kafka.reader import extent_of
from thinwire.transport.kafka.writer import KafkaWriter
from thinwire.transport.topics import Topics

COMPLETE = revision(0, b"")


class Ends(NamedTuple):
    """What a cloud works between. A baseline takes only names and sizes from the bundle."""

    bundle: Bundle
    source: FrameSource
    writer: Any
    """A `KafkaWriter`, or something that stands in for one."""
    state: Path


@contextmanager
def deployed(parser: argparse.ArgumentParser) -> Iterator[tuple[Ends, argparse.Namespace]]:
    """Read the command line, and connect to Kafka."""
    parser.add_argument("bundle")
    parser.add_argument("--kafka", required=True)
    parser.add_argument("--state", type=Path, required=True)
    given = parser.parse_args()
    bundle, cluster = load_bundle(given.bundle), KafkaCluster.from_address(given.kafka)
    topic, counters = Topics(bundle.pipeline.name).kafka_frames, Counters()
    with (
        stopping_on_signals() as stop,
        closing(FrameSource(cluster, topic, extent_of(cluster, topic), counters, stop)) as source,
        closing(KafkaWriter(cluster, counters, threading.Event())) as writer,
    ):
        yield Ends(bundle, source, writer, given.state), given
