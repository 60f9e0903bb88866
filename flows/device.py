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
from thinwire.edge.desk import open_desk
from thinwire.edge.generations import Generations
from thinwire.edge.local_sink import SinkLike, open_sink
from thinwire.edge.monitor import monitor
from thinwire.edge.mqtt import MqttBroker
from thinwire.edge.outbox import DEFAULT_LIMIT_BYTES, Outbox
from thinwire.edge.recorder import DEFAULT_RECORD_BYTES, Recorder
from thinwire.edge.signals import Hook
from thinwire.edge.store import Store
from thinwire.edge.tally import Tally
from thinwire.flows.arrivals import ArrivalSource
from thinwire.flows.inputs import LOCAL_PREFIX, open_input, state_name
from thinwire.flows.running import STATE_FOLDER, read_clocks, run_flow
from thinwire.flows.sinks import CallSink
from thinwire.flows.station import Station, connect

log = logging.getLogger(__name__)


def device_flow(
    station: Station, source: Source[Any] | None, stopped: Callable[[], bool]
) -> Dataflow:
    """The steps of a device or gateway. Its outbox is its recovery, so Bytewax's is not used."""
    flow = Dataflow("device")
    arriving = ArrivalSource(
        source, station.positions, station.has_room, lambda: stopped() or station.is_done()
    )
    arrivals = op.input("readings", flow, arriving)
    frames = op.map("frames", arrivals, station.make_frames)
    op.output("uplink", frames, CallSink(station.send))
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
    outbox_mb: float = DEFAULT_LIMIT_BYTES / 1e6,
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
    bundle, stop, tally = load_bundle(bundle), stop or threading.Event(), Tally()
    pipeline, broker = bundle.pipeline, MqttBroker.from_url(mqtt)
    local = MqttBroker.from_url(local_mqtt, LOCAL_PREFIX) if local_mqtt else broker
    with ExitStack() as stack:
        opened = open_input(bundle, sites, nodes, source, mapping, speed)
        readings, make_parser = stack.enter_context(opened)
        folder = Path(state or STATE_FOLDER / pipeline.name / state_name(sites, nodes))
        store = stack.enter_context(closing(Store(folder / "outbox.db")))
        stack.enter_context(monitor("edge", tally, metrics))
        outbox = Outbox(store, int(outbox_mb * 1e6), tally)
        recorder = None
        if record is not None:
            recorder = Recorder(Path(record), state_name(sites, nodes), int(record_mb * 1e6), tally)
            stack.callback(recorder.close)
        sink = stack.enter_context(open_sink(answers, LOCAL_PREFIX))
        desk = open_desk(pipeline, nodes, sink, signals, store, tally, takes_rollouts=bool(trust))
        now = read_clocks()
        hosted = Generations(bundle, sites, nodes, store, tally, make_parser, now, recorder, desk)
        station = connect(hosted, store, outbox, (broker, local), trust, tally, stack)

        log.info("state is in %s, with %d frames in the outbox", folder, outbox.frames)
        run_flow(device_flow(station, readings, stop.is_set))
        station.save()
    return tally.summary()
