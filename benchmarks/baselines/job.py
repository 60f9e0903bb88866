"""A baseline's cloud as a process, with the Kafka clients and the options of `thinwire cloud`."""

import argparse
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from thinwire.bundle.bundle import Bundle, load_bundle
from thinwire.edge.tally import Tally
from thinwire.edge.topics import Topics
from thinwire.flows.kafka_client import KafkaCluster
from thinwire.flows.kafka_reader import extent_of
from thinwire.flows.kafka_source import FrameSource
from thinwire.flows.kafka_writer import KafkaWriter
from thinwire.flows.running import stopping_on_signals
from thinwire.operators.revisions import revision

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
    topic, tally = Topics(bundle.pipeline.name).kafka_frames, Tally()
    with (
        stopping_on_signals() as stop,
        closing(FrameSource(cluster, topic, extent_of(cluster, topic), tally, stop)) as source,
        closing(KafkaWriter(cluster, tally, threading.Event())) as writer,
    ):
        yield Ends(bundle, source, writer, given.state), given
