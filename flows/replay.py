"""Replay: the device flow and the cloud flow in one process, over recorded data."""

import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack, closing, nullcontext
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import bytewax.operators as op
import polars as pl
from bytewax.dataflow import Dataflow, Stream

from thinwire.bundle.bundle import Bundle, BundleLike, load_bundle
from thinwire.edge.nodes.node_set import Frames
from thinwire.edge.readings.parser import Parser
from thinwire.edge.rollout.generations import Generations
from thinwire.flows.alert_steps.rules_file import RulesLike, load_rules
from thinwire.flows.cloud import predictions_from
from thinwire.flows.cloud_steps.catalogue import Catalogue
from thinwire.flows.cloud_steps.predict import ROWS_A_TABLE, Predictions
from thinwire.flows.cloud_steps.shard import Shard
from thinwire.flows.cloud_steps.watches.drift_watch import judge_links
from thinwire.flows.device import device_flow, frame_steps
from thinwire.flows.device_steps.arrivals import ArrivalSource
from thinwire.flows.device_steps.batch import Batch
from thinwire.flows.replay_steps.airtime import Airtime
from thinwire.flows.replay_steps.link_bytes import Links
from thinwire.flows.replay_steps.link_trace import TracedAnswers
from thinwire.flows.replay_steps.live_view import LiveView
from thinwire.flows.replay_steps.outline import Outline
from thinwire.flows.replay_steps.report import replay_page
from thinwire.flows.replay_steps.results import ReplayResults
from thinwire.flows.replay_steps.source import RecordingSource, channels_in
from thinwire.operators.blocks import Readings
from thinwire.operators.errors import UserError
from thinwire.operators.live.clocks import Now
from thinwire.operators.models.output import add_facts
from thinwire.operators.offload.costs import Trace
from thinwire.recordings.recording import RecordingsLike, open_recording
from thinwire.recordings.writer import TableWriter, check_output, with_times
from thinwire.runtime.counters import Counters
from thinwire.runtime.lifecycle import run_flow
from thinwire.runtime.sinks import CallSink
from thinwire.runtime.store import Store
from thinwire.transport.kafka.records import DeadLetter, Delivery
from thinwire.transport.lorawan.airtime import rate_of

Progress = Callable[[int, int], None]
_NOW = Now(0, 0)
"""Time stands still, so that no gateway gives up on a child because the machine is slow."""


@dataclass(frozen=True)
class Replay:
    """What a replay gave."""

    predictions: pl.DataFrame
    """The final revision of each tick. It has no rows if they were written to a file."""
    summary: dict[str, Any]
    alerts: pl.DataFrame | None = None
    """A row for each time that an alert was firing or unknown, if there were rules."""


def replay(
    bundle: BundleLike,
    recordings: RecordingsLike,
    *,
    output: str | PathLike[str] | None = None,
    alerts: RulesLike | None = None,
    report: str | PathLike[str] | None = None,
    mqtt: str | None = None,
    kafka: str | None = None,
    speed: float | None = None,
    link: RecordingsLike | Trace | None = None,
    lorawan: str | int | None = None,
    region: str = "EU868",
    progress: Progress | None = None,
) -> Replay:
    """Predict from recordings, in this process or through the brokers `mqtt` and `kafka`.

    With an `output` file, memory stays bounded. `speed` is a multiple of real time. `link` is
    the trace over which a learnt policy decides. `lorawan` is a spreading factor, such as "SF7",
    at which to estimate airtime in `region`. `alerts` is a file of rules, and `report` an HTML
    page to write.
    """
    began_s = time.perf_counter()
    if (mqtt is None) != (kafka is None):
        raise UserError("--mqtt and --kafka go together. Give both, or neither.")
    bundle, counters = load_bundle(bundle), Counters()
    pipeline, links, answer_handler = bundle.pipeline, Links(bundle), TracedAnswers(bundle, link)
    airtime = None if lorawan is None else Airtime(bundle, rate_of(lorawan, region))
    writer = None if output is None else TableWriter(output)
    rules = None if alerts is None else load_rules(alerts, bundle)
    outline = _outline_for(bundle, report)
    with ExitStack() as stack:
        recording = stack.enter_context(
            open_recording(recordings, pipeline.recording, pipeline.step_ns)
        )
        channels = channels_in(recording, bundle.parts.values())
        targets = [
            pipeline.features.target_channel(column, recording.categories(column))
            for column in filter(recording.find, pipeline.recording.targets)
        ]
        results = stack.enter_context(ReplayResults(bundle, targets, rules, outline))

        live = LiveView(bundle) if pipeline.heartbeat_ticks else None
        refusals: list[UserError] = []

        def blocks() -> Iterable[Readings]:
            # Raised inside the flow, a mistake in the data would come with Bytewax's panic.
            try:
                yield from results.noting_targets(recording.blocks([*channels, *targets]))
            except UserError as error:
                refusals.append(error)

        store = stack.enter_context(closing(Store()))
        nodes, parser = list(pipeline.devices), partial(Parser, recording=pipeline.recording)
        generations = Generations(
            bundle, (), nodes, store, counters, parser, _NOW, answer_handler, compiled=True
        )

        def commit(batch: Batch) -> None:
            with store.transaction():
                generations.save()
            generations.saved()

        def measure(batch: Batch) -> None:
            for frames in batch.internal + batch.frames:
                links.count(frames)
                if outline:
                    outline.count(frames)
                if airtime:
                    airtime.count(frames)
            if live:
                live.add(batch.frames)
            if progress and batch.items:
                progress(counters.counts["readings"], recording.rows)

        source = RecordingSource("replay", blocks, pipeline, speed)
        arrivals = ArrivalSource(source, {}, lambda batch: batch.drained, clocks=lambda: _NOW)
        steps = frame_steps(generations) | {"commit": commit, "measure": measure}
        batches = device_flow(Dataflow("replay"), arrivals, steps)
        frames = op.flat_map("send", batches, lambda batch: batch.frames)
        if mqtt is None or kafka is None:
            delivered: Stream[Any] = op.map("deliver", frames, _delivery)
        else:
            from thinwire.flows.replay_steps.via_brokers import through_brokers

            delivered = through_brokers(frames, bundle, mqtt, kafka, counters)
        predict_finite(delivered, Catalogue(bundle), results, counters)
        if refusals:
            raise refusals[0]
        for cause, count in recording.statistics().set_aside.items():
            counters.aside[cause, "recording"] += count
        links.replies = answer_handler.offloaded
        done = _conclude(results, writer, report, links, counters, began_s)
    done.summary["drift"] = judge_links(bundle, done.summary["links"])
    add_facts(done.summary, answer_handler.summary() | (live.summary() if live else {}))
    done.summary.update(airtime.summary() if airtime else {})
    return done


def recompute(
    bundle: BundleLike,
    *,
    kafka: str,
    since: datetime | None = None,
    until: datetime | None = None,
    output: str | PathLike[str] | None = None,
    alerts: RulesLike | None = None,
    report: str | PathLike[str] | None = None,
) -> Replay:
    """Predict again from the frames that Kafka holds, for the times from `since` up to `until`."""
    from thinwire.flows.cloud_steps.bundle_log import bundle_log_of
    from thinwire.flows.replay_steps.via_brokers import stored_frames

    began_s = time.perf_counter()
    bundle, counters = load_bundle(bundle), Counters()
    links, writer = Links(bundle), None if output is None else TableWriter(output)
    rules = None if alerts is None else load_rules(alerts, bundle)
    outline = _outline_for(bundle, report)

    def measure(frames: Frames) -> None:
        links.count(frames)
        if outline:
            outline.count(frames)

    with (
        ReplayResults(bundle, (), rules, outline) as results,
        bundle_log_of(bundle, kafka) as bundle_log,
    ):
        frames, results.times_ns = stored_frames(bundle, kafka, since, until, measure, counters)
        predict_finite(frames, bundle_log, results, counters)
        return _conclude(results, writer, report, links, counters, began_s)


def _outline_for(bundle: Bundle, report: str | PathLike[str] | None) -> Outline | None:
    if report is None:
        return None
    if Path(report).suffix.lower() not in (".html", ".htm"):
        raise UserError(f"--report: expected a name that ends in .html, got {report}.")
    check_output(Path(report))
    return Outline(bundle)


def _delivery(frames: Frames) -> Delivery:
    return Delivery(frames.site, [(frames.node, payload) for payload in frames.payloads])


def predict_finite(
    frames: Stream[Any], catalogue: Catalogue, results: ReplayResults, counters: Counters
) -> None:
    """Add the cloud's steps to a flow of finite frames, and run it."""
    with ExitStack() as stack:

        def gather(it: Predictions | DeadLetter) -> None:
            if isinstance(it, DeadLetter):
                it.note(counters)
            else:
                results.add(it)

        def open_shard(resumed: None) -> Shard:
            return stack.enter_context(closing(Shard(catalogue, 0.0, None, None, counters)))

        made = predictions_from(frames, catalogue, 1, open_shard, counters, ROWS_A_TABLE)
        op.output("gather", made, CallSink(gather))
        run_flow(frames.flow())


def _conclude(
    results: ReplayResults,
    writer: TableWriter | None,
    report: str | PathLike[str] | None,
    links: Links,
    counters: Counters,
    began_s: float,
) -> Replay:
    tables = results.tables()
    kept = [next(tables)]
    with writer or nullcontext():
        for table in tables:
            (writer.write if writer else kept.append)(table)
        if writer and not writer.rows:
            writer.write(kept[0])
    predictions = with_times(pl.concat(kept))
    summary = results.summary() | links.summary()
    alerts = results.alerts.table() if results.alerts else None
    if report and results.outline:
        rules = results.alerts.rules.own if results.alerts else ()
        Path(report).write_text(replay_page(results.outline, summary, rules, alerts), "utf-8")
    seconds = time.perf_counter() - began_s
    readings = {name: n for name, n in counters.counts.items() if name.startswith("readings_")}
    return Replay(
        predictions,
        summary
        | {"rows": counters.counts["readings"], **readings, "set_aside": counters.by_cause()}
        | {"seconds": seconds, "predictions_per_second": summary["predictions"] / seconds},
        alerts,
    )
