"""What passes through the steps of the device flow. Each step fills in its own part."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from thinwire.edge.nodes.device import Device, Features, Ticks
from thinwire.edge.nodes.device_set import Recorded
from thinwire.edge.nodes.node_set import Frames, NodeSet
from thinwire.edge.readings.receive import Heard
from thinwire.edge.uplink.outbox import Frame
from thinwire.operators.frames.framer import FramedRun
from thinwire.operators.live.clocks import Now


@dataclass(slots=True)
class DeviceWork:
    """One device's share of a batch."""

    node_set: NodeSet
    device: Device
    ticks: list[Ticks]
    features: list[Features] = field(default_factory=list)
    partials: list[FramedRun] = field(default_factory=list)


class Merged(NamedTuple):
    """The partials that one node sends."""

    node_set: NodeSet
    site: str
    node: str
    partials: list[FramedRun]


@dataclass(slots=True)
class Batch:
    """What came since the last look, which may be nothing, and what has been made of it.

    The steps keep state, and `commit` stores that state with `positions`. So a batch must pass
    through all of them before the next one starts.
    """

    now: Now
    items: list[Any] = field(default_factory=list)
    positions: dict[str, Any] = field(default_factory=dict)
    """Where each partition of the source is, after `items`."""
    ended: bool = False
    """The source has no more."""

    readings: list[tuple[NodeSet, Recorded | Heard]] = field(default_factory=list)
    devices: list[DeviceWork] = field(default_factory=list)
    received: list[tuple[NodeSet, Frames]] = field(default_factory=list)
    """Frames that `merge` must take: those of children elsewhere, and the devices' notices."""
    owes_receipts: bool = False
    """Children wait to hear that their frames are safe."""
    merged: list[Merged] = field(default_factory=list)
    internal: list[Frames] = field(default_factory=list)
    """Frames that went from one node of this process to another."""
    frames: list[Frames] = field(default_factory=list)
    """Frames that leave this process."""
    queued: list[Frame] = field(default_factory=list)
    """The same, with their places in the outbox."""
    drained: bool = False
    """No later batch will make a frame."""
    saved: bool = False
    """All that was taken in so far is on disk."""
    passed: bool = False
    """It has been through the last step."""


Step: TypeAlias = Callable[[Batch], None]
