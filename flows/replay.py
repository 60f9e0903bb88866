"""Replay: the device flow and the cloud flow in one process, over recorded data."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, nullcontext
from dataclasses import dataclass
from datetime import datetime
from os import PathLike
from typing import Any

import bytewax.operators as op
import polars as pl
from bytewax.dataflow import Dataflow, Stream

from thinwire.bundle.bundle import Bundle, BundleLike, load_bundle
from thinwire.edge.host import Frames, Host, Recorded
from thinwire.edge.store import Store
from thinwire.edge.tally import Tally
from thinwire.flows.catalogue import Catalogue
from thinwire.flows.cloud import predictions_from
from thinwire.flows.drift_watch import judge_links
from thinwire.flows.finals import Finals
from thinwire.flows.link_replay import TraceDesk
from thinwire.flows.links import Links
from thinwire.flows.playback import RecordingSource, channels_in
from thinwire.flows.predictions import ROWS_A_TABLE, Predictions
from thinwire.flows.records import DeadLetter, Delivery
from thinwire.flows.running import read_clocks, run_flow
from thinwire.flows.shard import Shard
from thinwire.flows.sinks import CallSink
from thinwire.operators.blocks import Readings
from thinwire.operators.costs import Trace
from thinwire.operators.errors import UserError
from thinwire.recordings.recording import RecordingsLike, open_recording
from thinwire.recordings.writer import TableWriter, with_times

Progress = Callable[[int, int], None]


@dataclass(frozen=True)
class Replay:
    """What a replay gave."""

    predictions: pl.DataFrame
    """The final revision of each tick. It has no rows if they were written to a file."""
    summary: dict[str, Any]


def replay(
    bundle: BundleLike,
    recordings: RecordingsLike,
    *,
    output: str | PathLike[str] | None = None,
    mqtt: str | None = None,
    kafka: str | None = None,
    speed: float | None = None,
    link: RecordingsLike | Trace | None = None,
    progress: Progress | None = None,
) -> Replay:
    """Predict from recordings, in this process or through the brokers `mqtt` and `kafka`.

    With an `output` file, memory stays bounded. `speed` is a multiple of real time. `link` is
    the trace over which a learnt policy decides.
    """
    began_s = time.perf_counter()
    if (mqtt is None) != (kafka is None):
        raise UserError("--mqtt and --kafka go together. Give both, or neither.")
    bundle, tally = load_bundle(bundle), Tally()
    pipeline, links, desk = bundle.pipeline, Links(bundle), TraceDesk(bundle, link)
    writer = None if output is None else TableWriter(output)
    with ExitStack() as stack:
        recording = stack.enter_context(
            open_recording(recordings, pipeline.recording, pipeline.step_ns)
        )
        channels = channels_in(recording, bundle.parts.values())
        target = None
        if (column := pipeline.recording.target) and recording.find(column):
            target = pipeline.features.target_channel(column, recording.categories(column))
        finals = stack.enter_context(Finals(bundle, target))

        refusals: list[UserError] = []

        def blocks() -> Iterable[Readings]:
            # Raised inside the flow, a mistake in the data would come with Bytewax's panic.
            try:
                yield from finals.noting_targets(
                    recording.blocks([*channels, *filter(None, [target])])
                )
            except UserError as error:
                refusals.append(error)

        store = stack.enter_context(closing(Store()))
        devices = _Devices(
            bundle, store, links, desk, tally, progress and (progress, recording.rows)
        )
        flow = Dataflow("replay")
        recorded = op.input("readings", flow, RecordingSource("replay", blocks, pipeline, speed))
        frames = op.flat_map("frames", recorded, devices.frames)
        if mqtt is None or kafka is None:
            delivered: Stream[Any] = op.map("deliver", frames, _delivery)
        else:
            from thinwire.flows.round_trip import through_brokers

            delivered = through_brokers(frames, bundle, mqtt, kafka, tally)
        predict_finite(delivered, Catalogue(bundle), finals, tally)
        if refusals:
            raise refusals[0]
        for cause, count in recording.statistics().set_aside.items():
            tally.aside[cause, "recording"] += count
        links.replies = desk.offloaded
        done = _conclude(finals, writer, links, tally, began_s)
    done.summary["drift"] = judge_links(bundle, done.summary["links"])
    done.summary.update(desk.summary())
    return done


def recompute(
    bundle: BundleLike,
    *,
    kafka: str,
    since: datetime | None = None,
    until: datetime | None = None,
    output: str | PathLike[str] | None = None,
) -> Replay:
    """Predict again from the frames that Kafka holds, for the times from `since` up to `until`."""
    from thinwire.flows.ledger import ledger_of
    from thinwire.flows.round_trip import stored_frames

    began_s = time.perf_counter()
    bundle, tally = load_bundle(bundle), Tally()
    links, writer = Links(bundle), None if output is None else TableWriter(output)
    with Finals(bundle) as finals, ledger_of(bundle, kafka) as ledger:
        frames, finals.times_ns = stored_frames(bundle, kafka, since, until, links, tally)
        predict_finite(frames, ledger, finals, tally)
        return _conclude(finals, writer, links, tally, began_s)


class _Devices:
    """Every node of every site."""

    def __init__(
        self,
        bundle: Bundle,
        store: Store,
        links: Links,
        desk: TraceDesk,
        tally: Tally,
        progress: tuple[Progress, int] | None,
    ) -> None:
        nodes = list(bundle.pipeline.devices)
        self._host = Host(bundle, nodes, store, tally, compiled=True, desk=desk)
        self._store = store
        self._links = links
        self._tally = tally
        self._progress = progress

    def frames(self, recorded: Recorded) -> Iterator[Frames]:
        """Yield the frames that leave for the cloud."""
        host = self._host
        host.read(recorded, read_clocks())
        yield from self._take()
        while recorded.last and host.finish_joins():
            yield from self._take()
        self._tally.counts["rows"] += len(recorded.readings.times_ns)
        if self._progress:
            self._progress[0](self._tally.counts["rows"], self._progress[1])

    def _take(self) -> Iterator[Frames]:
        for frames in self._host.take():
            self._links.count(frames)
            if self._host.leaves(frames):
                yield frames
        with self._store.transaction():
            self._host.save()
        self._host.saved()


def _delivery(frames: Frames) -> Delivery:
    return Delivery(frames.site, [(frames.node, payload) for payload in frames.payloads])


def predict_finite(frames: Stream[Any], catalogue: Catalogue, finals: Finals, tally: Tally) -> None:
    """Add the cloud's steps to a flow of finite frames, and run it."""
    with ExitStack() as stack:

        def gather(it: Predictions | DeadLetter) -> None:
            if isinstance(it, DeadLetter):
                it.note(tally)
            else:
                finals.add(it)

        def open_shard(resumed: None) -> Shard:
            return stack.enter_context(closing(Shard(catalogue, 0.0, None, None, tally)))

        results = predictions_from(frames, catalogue, 1, open_shard, tally, ROWS_A_TABLE)
        op.output("gather", results, CallSink(gather))
        run_flow(frames.flow())


def _conclude(
    finals: Finals, writer: TableWriter | None, links: Links, tally: Tally, began_s: float
) -> Replay:
    tables = finals.tables()
    kept = [next(tables)]
    with writer or nullcontext():
        for table in tables:
            (writer.write if writer else kept.append)(table)
        if writer and not writer.rows:
            writer.write(kept[0])
    predictions = with_times(pl.concat(kept))
    summary = finals.summary() | links.summary()
    seconds = time.perf_counter() - began_s
    readings = {name: n for name, n in tally.counts.items() if name.startswith("readings_")}
    return Replay(
        predictions,
        summary
        | {"rows": tally.counts["rows"], **readings, "set_aside": tally.by_cause()}
        | {"seconds": seconds, "predictions_per_second": summary["predictions"] / seconds},
    )
