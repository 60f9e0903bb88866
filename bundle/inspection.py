"""What a bundle holds, as plain values."""

from typing import Any

from thinwire.bundle.bundle import BundleLike, load_bundle
from thinwire.bundle.keys import format_duration
from thinwire.operators.features.spec import needed_channels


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
    return {
        "name": pipeline.name,
        "id": bundle.id,
        "step": format_duration(pipeline.step_ns),
        "hop": format_duration(pipeline.hop_ns),
        "heartbeat_ticks": pipeline.heartbeat_ticks,
        "classes": cloud.output.classes,
        "channels": channels,
        **cloud.report,
    }
