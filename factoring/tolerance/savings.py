"""Which keys of the pipeline would save how much, where transport is most of the cost."""

from dataclasses import replace
from typing import Any

import numpy as np

from thinwire.bundle.bundle import Bundle
from thinwire.bundle.keys import format_duration
from thinwire.bundle.pipeline import HEARTBEAT_TICKS, MAX_FRAME_TICKS, load_pipeline
from thinwire.factoring.measure import Predictor, stretch_rows, wire_on_change
from thinwire.factoring.sent_partials import Sent
from thinwire.factoring.table import FeatureTable
from thinwire.factoring.tolerance.calibration import with_triggers
from thinwire.operators.errors import UserError
from thinwire.operators.frames.wire_estimate import steady_traffic

LABEL_SHARE = 0.005
DEVIATION_SHARE = 0.05
"""The tolerances that are tried: a share of labels, or of the prediction's deviation."""
LONGER_FRAMES = 5

_DEVICE_TICKS = 60_000
_MESSAGES = 4000
_LEAST_TICKS = 1200
_STRETCHES = 8
_LEAST_HEARTBEATS = 4
_WORTH_TELLING = 0.8


def advised(bundle: Bundle, table: FeatureTable) -> Bundle:
    """Add `savings` to the report of a bundle whose bytes were measured on `table`."""
    pipeline, report = bundle.pipeline, bundle.cloud.report
    sent, savings = report["bytes"], []
    if 2 * sent["body"] < sent["wire"] and not pipeline.offload.is_learnt:
        if pipeline.tolerance is None and (pipeline.heartbeat_ticks or pipeline.frame_ticks == 1):
            savings += _on_change(bundle, _sample(bundle, table))
        if not pipeline.heartbeat_ticks and pipeline.frame_ticks * LONGER_FRAMES <= MAX_FRAME_TICKS:
            savings.append(_longer_frames(bundle))
    report["savings"] = [
        {"keys": keys, "wire": wire, "megabytes_a_month": megabytes}
        for keys, wire, megabytes in sorted(savings, key=lambda it: it[1])
        if wire < _WORTH_TELLING * sent["wire"]
    ]
    return bundle


def _sample(bundle: Bundle, table: FeatureTable) -> FeatureTable:
    """Return the rows to try keys on. Each message takes time, so busy devices get fewer rows.

    Those have the more messages for it, and so the estimate is about as good.
    """
    rows = stretch_rows(table, _DEVICE_TICKS)
    sent = Sent(bundle, table, rows).own.values()
    changes = sum(int(np.diff(it).any(axis=0).sum()) for it in sent)
    ticks = max(len(rows) * _MESSAGES // max(changes, 1), _LEAST_TICKS)
    if ticks < len(rows):
        heartbeat = table.pipeline.heartbeat_ticks or HEARTBEAT_TICKS
        heartbeats = max(ticks // (_STRETCHES * heartbeat), _LEAST_HEARTBEATS)
        rows = stretch_rows(table, ticks * len(table.pipeline.devices), heartbeats)
    return table.take(rows)


def _on_change(bundle: Bundle, table: FeatureTable) -> list[tuple[dict[str, Any], float, float]]:
    choices: list[dict[str, Any]] = [{"tolerance": _usual_tolerance(bundle, table)}]
    if not bundle.pipeline.heartbeat_ticks:
        choices = [{"send": "on_change"} | keys for keys in ({}, *choices)]
    found: list[tuple[dict[str, Any], float, float]] = []
    for keys in choices:
        try:
            pipeline = load_pipeline({**bundle.pipeline.source, **keys})
        except UserError:
            break
        pipeline = replace(pipeline, relays=bundle.pipeline.relays)
        other = Bundle(pipeline, bundle.parts, replace(bundle.cloud, report={}))
        rows = replace(table, pipeline=pipeline)
        wire, megabytes = wire_on_change(with_triggers(other, rows), rows)
        if not found or wire < _WORTH_TELLING * found[0][1]:
            found.append((keys, wire, megabytes))
    return found


def _usual_tolerance(bundle: Bundle, table: FeatureTable) -> float | dict[str, float]:
    outputs = bundle.cloud.output.each
    if all(it.classes for it in outputs):
        return LABEL_SHARE
    predicted = np.atleast_2d(Predictor(bundle, table, np.arange(len(table)))(None))
    deviations = DEVIATION_SHARE * np.nan_to_num(predicted.std(axis=1))
    each = {
        it.name: LABEL_SHARE if it.classes else float(f"{deviation:.2g}")
        for it, deviation in zip(outputs, deviations, strict=True)
    }
    return each.get("", each)


def _longer_frames(bundle: Bundle) -> tuple[dict[str, Any], float, float]:
    """The same bodies in fewer messages. They would in fact shrink a little too."""
    pipeline, report = bundle.pipeline, bundle.cloud.report
    ticks, hop_s = LONGER_FRAMES * pipeline.frame_ticks, pipeline.hop_ns / 1e9
    wire = megabytes = 0.0
    for node in bundle.inputs:
        sent = report["nodes"][node.name]["bytes"]
        frames = max(round(_DEVICE_TICKS * sent["messages"] / LONGER_FRAMES), 1)
        headers = (sent["payload"] - sent["body"]) / LONGER_FRAMES
        seconds = _DEVICE_TICKS * hop_s
        payload = _DEVICE_TICKS * (sent["body"] + headers)
        traffic = steady_traffic(frames, payload, seconds, hop_s=hop_s, keepalive_s=seconds)
        wire += traffic.wire_bytes(tls=False) / _DEVICE_TICKS
        megabytes += traffic.megabytes_a_month(seconds)
    return {"max_delay": format_duration(ticks * pipeline.hop_ns)}, wire, megabytes
