"""The device flow: readings become frames, which wait in an outbox until they are confirmed."""

import logging
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from os import PathLike
from pathlib import Path
from typing import Any

import bytewax.operators as op
from bytewax.dataflow import Dataflow
from bytewax.inputs import Source

from thinwire.bundle.bundle import BundleLike, load_bundle
from thinwire.edge.offload.local_sink import SinkLike, open_sink
from thinwire.edge.offload.pending_answers import open_pending_answers
from thinwire.edge.offload.signals import Hook
from thinwire.edge.readings.recorder import DEFAULT_RECORD_BYTES, Recorder
from thinwire.edge.rollout.generations import Generations
from thinwire.edge.uplink.outbox import Outbox
from thinwire.flows.device_steps.arrivals import ArrivalSource
from thinwire.flows.device_steps.inputs import LOCAL_PREFIX, open_input, state_name
from thinwire.flows.device_steps.job import EdgeJob, connect
from thinwire.runtime.counters import Counters
from thinwire.runtime.lifecycle import STATE_FOLDER, read_clocks, run_flow
from thinwire.runtime.monitor import monitor
from thinwire.runtime.retention import DEFAULT_OUTBOX_BYTES
from thinwire.runtime.sinks import CallSink
from thinwire.runtime.store import Store
from thinwire.transport.mqtt.connection import MqttBroker

log = logging.getLogger(__name__)


def device_flow(job: EdgeJob, source: Source[Any] | None, stopped: Callable[[], bool]) -> Dataflow:
    """The steps of a device or gateway. Its outbox is its recovery, so Bytewax's is not used."""
    flow = Dataflow("device")
    arriving = ArrivalSource(
        source, job.positions, job.has_room, lambda: stopped() or job.is_done()
    )
    arrivals = op.input("readings", flow, arriving)
    frames = op.map("frames", arrivals, job.make_frames)
    op.output("uplink", frames, CallSink(job.send))
    return flow


def run_edge(
    bundle: BundleLike,
    *,
    sites: Sequence[str],
    nodes: Sequence[str],
    source: str | PathLike[str] | Source[Any] | None,
    mqtt: str,
    local_mqtt: str | None = None,
    mapping: str | PathLike[str] | None = None,
    speed: float = 1.0,
    state: str | PathLike[str] | None = None,
    outbox_mb: float = DEFAULT_OUTBOX_BYTES / 1e6,
    record: str | PathLike[str] | None = None,
    record_mb: float = DEFAULT_RECORD_BYTES / 1e6,
    trust: Sequence[str | PathLike[str]] = (),
    answers: SinkLike = None,
    signals: Hook = None,
    metrics: str | None = None,
    stop: threading.Event | None = None,
) -> dict[str, Any]:
    """Run `nodes` at each of `sites`, and return what was counted.

    It ends when `stop` is set, or when the source has ended and every frame is confirmed. A
    gateway's children reach it through `local_mqtt`, or else through `mqtt`. It takes only the
    rollouts that one of the public keys in `trust` has signed. With a `record` folder, it keeps
    its latest readings there. A node that answers hands each answer to `answers`, and `signals`
    tells its policy what the system cannot.
    """
    bundle, stop, counters = load_bundle(bundle), stop or threading.Event(), Counters()
    pipeline, broker = bundle.pipeline, MqttBroker.from_url(mqtt)
    local = MqttBroker.from_url(local_mqtt, LOCAL_PREFIX) if local_mqtt else broker
    with ExitStack() as stack:
        opened = open_input(bundle, sites, nodes, source, mapping, speed)
        readings, make_parser = stack.enter_context(opened)
        folder = Path(state or STATE_FOLDER / pipeline.name / state_name(sites, nodes))
        store = stack.enter_context(closing(Store(folder / "outbox.db")))
        stack.enter_context(monitor("edge", counters, metrics))
        outbox = Outbox(store, int(outbox_mb * 1e6), counters)
        recorder = None
        if record is not None:
            recorder = Recorder(
                Path(record), state_name(sites, nodes), int(record_mb * 1e6), counters
            )
            stack.callback(recorder.close)
        sink = stack.enter_context(open_sink(answers, LOCAL_PREFIX))
        answer_handler = open_pending_answers(
            pipeline, nodes, sink, signals, store, counters, takes_rollouts=bool(trust)
        )
        now = read_clocks()
        generations = Generations(
            bundle, sites, nodes, store, counters, make_parser, now, recorder, answer_handler
        )
        job = connect(generations, store, outbox, (broker, local), trust, counters, stack)

        log.info("state is in %s, with %d frames in the outbox", folder, outbox.frames)
        run_flow(device_flow(job, readings, stop.is_set))
        job.save()
    return counters.summary()
