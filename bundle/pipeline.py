"""The pipeline file."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from os import PathLike
from pathlib import Path
from typing import Any, TypeAlias

from thinwire.bundle import feature_spec, offload_spec
from thinwire.bundle.feature_spec import FeatureSpec, Ticks, parse_features
from thinwire.bundle.keys import Keys, format_duration
from thinwire.bundle.offload_spec import OffloadSpec, parse_offload
from thinwire.bundle.recording_spec import RecordingSpec, parse_recording
from thinwire.operators.errors import suggest

SECOND_NS = 10**9
MIN_STEP_NS = 100_000
MAX_DEVICES = 4096
MAX_DEPTH = 32
MAX_FRAME_TICKS = 4096
MAX_KEEPALIVE_S = 65_535
HEARTBEAT_TICKS = 60

NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}")
_SIZE = re.compile(r"(\d{1,12}(?:\.\d+)?) ?(?:([km])i?)?b?", re.IGNORECASE | re.ASCII)
_NAME_RULE = "expected up to 64 letters, digits, _ or -, starting with a letter or digit"


@dataclass(frozen=True, slots=True)
class DeviceSpec:
    """A `[devices.NAME]` table."""

    name: str
    channels: tuple[str, ...]
    """Names or globs."""
    parent: str | None


@dataclass(frozen=True, slots=True)
class Pipeline:
    """A validated pipeline file."""

    name: str
    step_ns: int
    max_delay_ns: int
    wait_ns: int
    lateness_ns: int
    max_ahead_ns: int
    receipts_ns: int
    heartbeat_ticks: int
    """In hops. Zero unless devices send on change."""
    tolerance: float | tuple[float, ...] | None
    """How far live predictions may be from the final ones, if devices send on change. Several
    targets may each have their own."""
    relays: bool
    """Whether gateways pass frames on unmerged, as those of version 0.1.0 do on change."""
    keepalive_ns: int
    flash_bytes: int | None
    """The most that a node's thresholds and coding tables may take."""
    recording: RecordingSpec
    features: FeatureSpec
    offload: OffloadSpec
    devices: dict[str, DeviceSpec]
    source: Mapping[str, Any] = field(repr=False)
    """The file as written, which is what a bundle stores."""
    origin: str
    """Where it came from, for messages."""

    @property
    def hop_ns(self) -> int:
        """The time between predictions, and so the unit of the ticks in frames."""
        return self.step_ns * self.features.hop_ticks

    def time_ns(self, ticks: Ticks) -> Ticks:
        """Return the times at which the windows of some ticks end."""
        return self.features.step_of(ticks) * self.step_ns

    def tick_at(self, time_ns: int) -> int:
        """Return the latest tick whose windows have ended by a time."""
        return (time_ns - self.time_ns(0)) // self.hop_ns

    @property
    def frame_ticks(self) -> int:
        """How many partials fill a frame."""
        return min(max(self.max_delay_ns // self.hop_ns, 1), MAX_FRAME_TICKS)

    @property
    def quiet_ns(self) -> int:
        """The longest that a working device goes without a frame."""
        return max(self.frame_ticks, self.heartbeat_ticks) * self.hop_ns

    @property
    def has_quiet_gateways(self) -> bool:
        """Whether any gateway's inputs send on change."""
        return self.heartbeat_ticks > 0 and any(it.parent for it in self.devices.values())

    @property
    def period_ticks(self) -> int:
        """The ticks between the frames in which a gateway sends what is final."""
        return self.heartbeat_ticks - self.heartbeat_ticks % self.frame_ticks or self.frame_ticks

    @property
    def keepalive_s(self) -> int:
        """Receipts show whether a link is alive, so by default no ping falls between two frames."""
        keepalive_ns = self.keepalive_ns or self.quiet_ns + 60 * SECOND_NS
        return min(keepalive_ns // SECOND_NS, MAX_KEEPALIVE_S)

    def aimed_at(self, target: str) -> "Pipeline":
        """Return the pipeline that one of several targets would have by itself, in the cloud."""
        source = {key: it for key, it in self.source.items() if key not in offload_spec.TOP_KEYS}
        source["recording"] = {**source["recording"], "target": target}
        if isinstance(self.tolerance, tuple):
            source["tolerance"] = self.tolerance[self.recording.targets.index(target)]
        return replace(load_pipeline(source, self.origin), relays=self.relays)

    def last_credible_tick(self, time_ns: int) -> int:
        """The latest tick that a right clock could have sent by `time_ns`."""
        return self.tick_at(time_ns + self.max_ahead_ns)

    def is_ahead(self, tick: int, time_ns: int) -> bool:
        """Whether a tick that arrives at `time_ns` can only come from a wrong clock."""
        return tick > self.last_credible_tick(time_ns)

    def children(self, parent: str | None) -> list[str]:
        """The nodes that send to `parent`, or to the cloud for None, in pipeline order."""
        return [name for name, device in self.devices.items() if device.parent == parent]

    def inputs(self, node: str | None) -> list[str]:
        """The nodes whose partials `node`, or the cloud for None, joins."""
        if not self.relays:
            return self.children(node)
        return list(self.devices) if node is None else []

    def stacking_order(self, node: str | None = None) -> list[str]:
        """The devices at and below `node`, in the order that their partials are stacked."""
        below = [name for child in self.inputs(node) for name in self.stacking_order(child)]
        return below if node is None else [node, *below]

    def ancestors(self, node: str) -> list[str]:
        """The gateways between a node and the cloud, nearest first."""
        parent = self.devices[node].parent
        return [] if parent is None else [parent, *self.ancestors(parent)]


PipelineLike: TypeAlias = Pipeline | Mapping[str, Any] | str | PathLike[str]


def load_pipeline(source: PipelineLike, origin: str = "pipeline") -> Pipeline:
    """Validate a pipeline, given as a path or as the tables that its file would hold."""
    if isinstance(source, Pipeline):
        return source
    top = Keys(source, origin) if isinstance(source, Mapping) else Keys.read(Path(source))
    top.allow(
        *("name", "step", "max_delay", "wait", "lateness", "max_ahead", "send", "heartbeat"),
        *(
            "tolerance",
            "receipts",
            "keepalive",
            "flash",
            "recording",
            "devices",
            *feature_spec.TOP_KEYS,
        ),
        *offload_spec.TOP_KEYS,
    )
    top.require("name", '"activity"')
    top.require("step", '"1s"')
    name = top.get("name", str) or ""
    if not NAME.fullmatch(name):
        raise top.error("name", f'{_NAME_RULE}, since it names topics; got "{name}".')
    step_ns = top.duration_ns("step")
    if step_ns < MIN_STEP_NS:
        raise top.error("step", f'expected at least "{format_duration(MIN_STEP_NS)}".')

    devices = _parse_devices(top)
    features = parse_features(top, step_ns)
    hop_ns = step_ns * features.hop_ticks
    max_delay_ns = top.duration_ns("max_delay", SECOND_NS)
    keepalive_ns = top.duration_ns("keepalive")
    if "keepalive" in top.values and keepalive_ns < 5 * SECOND_NS:
        raise top.error("keepalive", 'expected at least "5s".')
    receipts_ns = top.duration_ns("receipts", 5 * SECOND_NS)
    if receipts_ns < SECOND_NS // 10:
        raise top.error("receipts", 'expected at least "100ms".')
    heartbeat_ticks = _parse_heartbeat(top, hop_ns)
    parents = {name: device.parent for name, device in devices.items()}
    recording = parse_recording(top.table("recording"))
    if len(recording.targets) > 1 and top.values.get("offload") == "learnt":
        raise top.error(
            "offload",
            '"learnt" decides by the confidence of one label, and there are several targets. '
            'Choose "never" or "always".',
        )
    # A quiet device's ticks are timed from when a frame's last tick would have been sent.
    filling_ns = max(max_delay_ns - hop_ns, 0) if heartbeat_ticks else max_delay_ns
    return Pipeline(
        name=name,
        step_ns=step_ns,
        max_delay_ns=max_delay_ns,
        wait_ns=top.duration_ns("wait", filling_ns + 3 * SECOND_NS),
        lateness_ns=top.duration_ns("lateness", SECOND_NS),
        max_ahead_ns=top.duration_ns("max_ahead", 1200 * SECOND_NS + step_ns),
        receipts_ns=receipts_ns,
        heartbeat_ticks=heartbeat_ticks,
        tolerance=_parse_tolerances(top, recording.targets),
        relays=False,
        keepalive_ns=keepalive_ns,
        flash_bytes=_parse_flash(top),
        recording=recording,
        features=features,
        offload=parse_offload(top, parents),
        devices=devices,
        source=top.values,
        origin=top.origin,
    )


def _parse_heartbeat(top: Keys, hop_ns: int) -> int:
    if top.choice("send", ("always", "on_change"), "always") == "always":
        for key in ("heartbeat", "tolerance"):
            if key in top.values:
                raise top.error(key, 'applies only with send = "on_change". Add that.')
        return 0
    ticks = top.duration_ns("heartbeat", HEARTBEAT_TICKS * hop_ns) // hop_ns
    if not 1 <= ticks <= MAX_FRAME_TICKS:
        longest = format_duration(MAX_FRAME_TICKS * hop_ns)
        raise top.error("heartbeat", f'expected from "{format_duration(hop_ns)}" to "{longest}".')
    return ticks


def _parse_tolerances(top: Keys, targets: tuple[str, ...]) -> float | tuple[float, ...] | None:
    if not (targets and isinstance(top.values.get("tolerance"), Mapping)):
        return _parse_tolerance(top, "tolerance")
    keys = top.table("tolerance")
    keys.allow(*targets)
    for target in targets:
        keys.require(target, "0.005")
    return tuple(_parse_tolerance(keys, target) or 0.0 for target in targets)


def _parse_tolerance(top: Keys, key: str) -> float | None:
    tolerance = top.get(key, float)
    if tolerance is not None and not 0 <= tolerance < math.inf:
        raise top.error(
            key,
            "expected a share of labels, such as 0.005, or for a number an RMS difference in the "
            f"target's units; got {tolerance:g}.",
        )
    return tolerance


def _parse_flash(top: Keys) -> int | None:
    if (size := top.values.get("flash")) is None:
        return None
    if not (match := _SIZE.fullmatch(str(size).strip())) or not float(match[1]):
        raise top.error("flash", f'expected a size such as "8kB" or "1MB", got "{size}".')
    return int(float(match[1]) * 1024 ** " km".index((match[2] or " ").lower()))


def _parse_devices(top: Keys) -> dict[str, DeviceSpec]:
    tables = top.table("devices")
    if not tables.values:
        raise top.error("devices", 'missing. Add a table such as [devices.a] channels = ["a_*"].')
    if len(tables.values) > MAX_DEVICES:
        raise top.error("devices", f"expected at most {MAX_DEVICES}, got {len(tables.values)}.")
    devices = {}
    for name in tables.values:
        if not NAME.fullmatch(name):
            raise tables.error(name, f"{_NAME_RULE}, since it is part of a topic.")
        keys = tables.table(name)
        keys.allow("channels", "parent", *feature_spec.DEVICE_KEYS)
        devices[name] = DeviceSpec(name, keys.texts("channels"), keys.get("parent", str))

    parents = {device.parent for device in devices.values()}
    for name, device in devices.items():
        keys = tables.table(name)
        if not device.channels and name not in parents:
            raise keys.error("channels", f'missing. Add it, as in channels = ["{name}_*"].')
        if device.parent is not None and device.parent not in devices:
            hint = suggest(device.parent, devices) or f" Add a [devices.{device.parent}] table."
            raise keys.error("parent", f'there is no device "{device.parent}".{hint}')
    for name in devices:
        path = [name]
        while (parent := devices[path[-1]].parent) is not None:
            if parent in path or len(path) == MAX_DEPTH:
                raise tables.table(name).error(
                    "parent",
                    f"{' -> '.join([*path, parent])} does not reach the cloud within {MAX_DEPTH} "
                    "links. Leave out the parent of the top gateway.",
                )
            path.append(parent)
    return devices
