"""What one link's frames cost, for one prediction, from their body to the wire."""

from typing import Any

from thinwire.bundle.bundle import Node
from thinwire.bundle.pipeline import SECOND_NS, Pipeline
from thinwire.factoring.table import FeatureTable
from thinwire.operators.frames.format import mixed_radix_bytes
from thinwire.operators.frames.header import Peeker
from thinwire.operators.frames.wire_estimate import Traffic, steady_traffic


def link_bytes(
    pipeline: Pipeline, node: Node, frames: list[bytes], rows: FeatureTable
) -> dict[str, Any]:
    """Return the sizes of the `frames` that a node sent for some rows, beside the baselines'."""
    count, hop_s = len(rows), pipeline.hop_ns / SECOND_NS
    is_prompt = pipeline.offload.is_learnt and node.name == pipeline.offload.node

    def traffic(messages: int, payload_bytes: float, on_change: bool) -> Traffic:
        return steady_traffic(
            messages,
            payload_bytes,
            count * hop_s,
            hop_s=hop_s,
            keepalive_s=pipeline.keepalive_s,
            on_change=on_change,
            receipts_s=pipeline.receipts_ns / SECOND_NS if is_prompt else None,
            tick=int(rows.ticks[-1]),
        )

    payload = sum(map(len, frames))
    headers = sum(header[2] for header in Peeker().headers(frames))
    ours = traffic(len(frames), payload, pipeline.heartbeat_ticks > 0)
    # Floats always change, so the baseline sends every frame even where we send on change.
    float32, every = 4 * _feature_count(node), max(len(frames), count // pipeline.frame_ticks)
    floats = traffic(every, headers / len(frames) * every + float32 * count, False)
    tables = node.frames.tables
    return {
        "wire": ours.wire_bytes(tls=False) / count,
        "megabytes_a_month": ours.megabytes_a_month(count * hop_s),
        "messages": len(frames) / count,
        "body": (payload - headers) / count,
        "payload": payload / count,
        "float32": float32,
        "float32_wire": floats.wire_bytes(tls=False) / count,
        "mixed_radix": tables and mixed_radix_bytes(tables.alphabets),
    }


def _feature_count(node: Node) -> int:
    return len(node.part.features) + sum(map(_feature_count, node.inputs))
