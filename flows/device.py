"""The device flow: readings become frames, which wait in an outbox until they are confirmed."""

import threading
from collections.abc import Sequence
from contextlib import ExitStack, closing
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import bytewax.operators as op
from bytewax.dataflow import Dataflow, Stream
from bytewax.inputs import Source

from thinwire.bundle.bundle import BundleLike, load_bundle
from thinwire.edge.offload.local_sink import SinkLike, open_sink
from thinwire.edge.offload.pending_answers import PendingAnswers, open_pending_answers
from thinwire.edge.offload.signals import Hook
from thinwire.edge.readings.recorder import DEFAULT_RECORD_BYTES, Recorder
from thinwire.edge.rollout.generations import Generations
from thinwire.edge.uplink.outbox import Outbox
from thinwire.flows.device_steps.arrivals import ArrivalSource
from thinwire.flows.device_steps.batch import Batch, Step
from thinwire.flows.device_steps.commit import Commit
from thinwire.flows.device_steps.compute import close_ticks, compute_features, encode, parse
from thinwire.flows.device_steps.inputs import LOCAL_PREFIX, open_input
from thinwire.flows.device_steps.links import Links, connect, receive, send, take_last_receipts
from thinwire.flows.device_steps.merge import merge, pack
from thinwire.flows.device_steps.state_folder import Served, login_of, open_state, state_name
from thinwire.runtime.counters import Counters
from thinwire.runtime.lifecycle import read_clocks, run_flow
from thinwire.runtime.monitor import monitor
from thinwire.runtime.retention import DEFAULT_OUTBOX_BYTES
from thinwire.runtime.sinks import CallSink
from thinwire.runtime.store import DamagedState, Store
from thinwire.transport.mqtt.connection import MqttBroker


def frame_steps(generations: Generations, recorder: Recorder | None = None) -> dict[str, Step]:
    """The steps from a source's items to frames, which are the same on a device and in a replay."""
    return {
        "parse": partial(parse, generations, recorder),
        "ticks": partial(close_ticks, generations),
        "features": compute_features,
        "encode": encode,
        "merge": partial(merge, generations),
        "pack": pack,
    }


def device_steps(
    generations: Generations,
    commit: Commit,
    links: Links,
    recorder: Recorder | None = None,
    answers: PendingAnswers | None = None,
) -> dict[str, Step]:
    """The steps of a device or gateway. They need no Bytewax, and no clock but the batch's."""
    return {
        "receive": partial(receive, links, generations, answers),
        **frame_steps(generations, recorder),
        "commit": commit,
        "send": partial(send, links, commit.has_worked),
    }


def device_flow(flow: Dataflow, arrivals: ArrivalSource, steps: dict[str, Step]) -> Stream[Batch]:
    """Pass each batch through `steps`. The outbox is their recovery, so Bytewax's is not used."""
    batches = op.input("readings", flow, arrivals)
    for name, step in steps.items():
        batches = op.flat_map_batch(name, batches, partial(_apply, step, name == [*steps][-1]))
    return batches


def _apply(step: Step, is_last: bool, batches: list[Batch]) -> list[Batch]:
    for batch in batches:
        step(batch)
        batch.passed = is_last
    return batches


def _close_out(generations: Generations, commit: Commit) -> None:
    """Turn all that some state holds into frames in its outbox."""
    batch = Batch(read_clocks())
    while not batch.drained:
        batch = Batch(read_clocks(), ended=True)
        for step in frame_steps(generations).values():
            step(batch)
        commit(batch)
        if not commit.save():
            return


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
    with ExitStack() as job:
        opened = open_input(bundle, sites, nodes, source, mapping, speed)
        readings, make_parser = job.enter_context(opened)
        job.enter_context(monitor("edge", counters, metrics))
        sink = job.enter_context(open_sink(answers, LOCAL_PREFIX))
        recorder = None
        if record is not None:
            name, limit_bytes = state_name(sites, nodes), int(record_mb * 1e6)
            recorder = job.enter_context(
                closing(Recorder(Path(record), name, limit_bytes, counters))
            )

        def close_out(store: Store, outbox: Outbox) -> None:
            over = Generations(bundle, (), nodes, store, counters, make_parser, read_clocks())
            _close_out(over, Commit(over, store, outbox))

        def serve(stack: ExitStack, store: Store, outbox: Outbox) -> None:
            pending = open_pending_answers(
                pipeline, nodes, sink, signals, store, counters, takes_rollouts=bool(trust)
            )
            generations = Generations(
                bundle, sites, nodes, store, counters, make_parser, read_clocks(), pending
            )
            commit = Commit(generations, store, outbox, recorder, pending)
            links = connect(generations, outbox, (broker, local), trust, stack)
            if pending:
                pending.watch(links.uplink)

            def is_last(batch: Batch) -> bool:
                is_waiting = outbox.frames or (pending and pending.is_waiting)
                return stop.is_set() or (batch.drained and not is_waiting)

            arrivals = ArrivalSource(
                readings,
                commit.positions,
                is_last,
                has_room=commit.has_room,
                has_mail=links.has_mail,
            )
            steps = device_steps(generations, commit, links, recorder, pending)
            batches = device_flow(Dataflow("device"), arrivals, steps)
            op.output("alive", batches, CallSink(lambda _: counters.note_step()))
            with commit:
                run_flow(batches.flow())
                take_last_receipts(links.uplink)

        served, limit_bytes = Served(sites, nodes, login_of(broker)), int(outbox_mb * 1e6)
        opening = partial(open_state, state, bundle, served, limit_bytes, counters, close_out)
        try:
            with ExitStack() as stack:
                serve(stack, *stack.enter_context(opening(is_damaged=False)))
        except DamagedState:
            # Once only: a disk that goes on spoiling what is written needs someone to see to it.
            with ExitStack() as stack:
                serve(stack, *stack.enter_context(opening(is_damaged=True)))
    return counters.summary()
