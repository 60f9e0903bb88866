"""What a bundle holds, as plain values."""

from collections.abc import Iterable
from copy import deepcopy
from typing import Any

from thinwire.bundle.bundle import BundleLike, load_bundle
from thinwire.bundle.keys import format_duration
from thinwire.bundle.pipeline import Pipeline
from thinwire.operators.features.spec import needed_channels
from thinwire.operators.frames.wire_estimate import RUN_FRAMES, Traffic, steady_traffic
from thinwire.operators.models.output import add_facts, by_target


def inspect(bundle: BundleLike) -> dict[str, Any]:
    """Return what was measured when the bundle was made, with its settings and its channels."""
    bundle = load_bundle(bundle)
    pipeline, cloud = bundle.pipeline, bundle.cloud
    channels = {}
    for name, part in bundle.parts.items():
        needed = needed_channels(part.features)
        channels[name] = {
            "needed": [it.name for it in part.channels if it.name in needed],
            "unused": [it.name for it in part.channels if it.name not in needed],
        }
    facts = {
        "name": pipeline.name,
        "id": bundle.id,
        "step": format_duration(pipeline.step_ns),
        "hop": format_duration(pipeline.hop_ns),
        "heartbeat_ticks": pipeline.heartbeat_ticks,
        "channels": channels,
        **(cloud.report if "wire" in cloud.report["bytes"] else _with_wire(cloud.report, pipeline)),
    }
    facts = deepcopy(facts)
    add_facts(facts, by_target(cloud.output, [{"classes": it.classes} for it in cloud.output.each]))
    return facts


def target_reports(report: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Return a report for each of several targets, like a lone one's but naming its `target`."""
    shared = {key: it for key, it in report.items() if key != "targets"}
    return {
        name: shared | own | {"target": name} for name, own in report.get("targets", {}).items()
    }


def _with_wire(report: dict[str, Any], pipeline: Pipeline) -> dict[str, Any]:
    """Return a report of version 0.1.0 with the wire that its payloads take, in every frame."""
    report, hop_s = deepcopy(report), pipeline.hop_ns / 1e9
    ticks = RUN_FRAMES * report["frame_ticks"]

    def traffic(payload: float, links: int) -> Traffic:
        seconds = ticks * hop_s
        frames = RUN_FRAMES * links
        return steady_traffic(frames, payload * ticks, seconds, hop_s=hop_s, keepalive_s=seconds)

    def add(sent: dict[str, Any], devices: Iterable[str]) -> None:
        links = len({[name, *pipeline.ancestors(name)][-1] for name in devices})
        ours = traffic(sent["payload"], links)
        sent["wire"] = ours.wire_bytes(tls=False) / ticks
        sent["megabytes_a_month"] = ours.megabytes_a_month(ticks * hop_s)
        if "float32" in sent:
            sent["float32_wire"] = sent["wire"] - sent["body"] + sent["float32"]

    add(report["bytes"], report["nodes"])
    for name, node in report["nodes"].items():
        add(node["bytes"], [name])
    if tuning := report.get("tuning"):
        add(tuning["untuned"]["bytes"], tuning["trials"][0]["devices"])
        for trial in tuning["trials"]:
            add(trial["test"], trial["devices"])
    return report
