"""The nodes that one process runs, for any number of sites.

Frames between two nodes of the process are coded and decoded like any others, so that a replay,
which runs them all, measures every link.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

from thinwire.bundle.bundle import Bundle
from thinwire.bundle.pipeline import SECOND_NS
from thinwire.edge.nodes.device import Device, Reached
from thinwire.edge.nodes.gateway import Gateway
from thinwire.edge.offload.answerer import Answerer, AnswerHandler
from thinwire.operators.blocks import Readings, Run
from thinwire.operators.errors import BadData
from thinwire.operators.features.channels import Channel, recode
from thinwire.operators.features.live_order import Now, Row
from thinwire.operators.frames.framer import FramedRun
from thinwire.operators.frames.header import generation_of, with_generation
from thinwire.runtime.counters import Counters
from thinwire.runtime.store import DiskJoinStore, Store
from thinwire.transport.notices import Notice, is_notice, write_notice

NOTICE_EVERY_NS = 300 * SECOND_NS
_SWEEP_EVERY_NS = 50_000_000
_SWEEP_NS_A_DEVICE = 100_000
_WHY = {
    "clock": "its time is far from that of the readings around it",
    "late": "its tick had closed. Raise `lateness` if this is common",
    "repeated": "its tick had been sent before the clock stepped back",
    "too fast": "too many readings are waiting for their tick to close",
}


class Frames(NamedTuple):
    """Frames in the name of one node, on their way to the gateway `to` or to the cloud."""

    site: str
    node: str
    to: str | None
    payloads: list[bytes]


class Recorded(NamedTuple):
    """Rows of a recording, and the step below which their site has no more."""

    readings: Readings
    until: int
    last: bool = False
    coded_by: Sequence[Channel] = ()
    """The channels whose categories the readings' texts are indices into, if not the bundle's."""


class NodeSet:
    """Runs `nodes`. `compiled` chooses the coder's fast form, which is too big for a device."""

    def __init__(
        self,
        bundle: Bundle,
        nodes: Sequence[str],
        store: Store,
        counters: Counters,
        *,
        compiled: bool = False,
        generation: int = 0,
        answer_handler: AnswerHandler | None = None,
    ) -> None:
        self.bundle = bundle
        self._generation = generation
        self._pipeline = bundle.pipeline
        self._nodes = {name: bundle.node(name) for name in nodes}
        self._store = store
        self._answerers: dict[str, Answerer] = {}
        if (top := self._pipeline.offload.node) in self._nodes and bundle.answering:
            (self._nodes[top],) = bundle.inputs
            join_store = DiskJoinStore(store, f"{self._scope(top)}/history")
            self._answerers[top] = Answerer(
                bundle, generation, join_store, answer_handler, compiled=compiled
            )
        self._counters = counters
        self._compiled = compiled
        self._readers = {name: it for name, it in self._nodes.items() if it.part.encoder}
        self._places = {
            channel.name: (name, index)
            for name, node in self._readers.items()
            for index, channel in enumerate(node.part.channels)
        }
        self._gateways = {
            name: Gateway(
                node,
                self._pipeline,
                DiskJoinStore(store, self._scope(name)),
                self._answerers.get(name),
            )
            for name, node in self._nodes.items()
            if node.inputs
        }
        self._devices: dict[tuple[str, str], Device] = {}
        self._heard: set[tuple[str, str]] = set()
        self._changed: set[tuple[str, str]] = set()
        self._sweep_ns = 0
        self._ended: set[tuple[str, str]] = set()
        self._noticed: dict[tuple[str, str], tuple[int, list[str]]] = {}
        self._outgoing: list[Frames] = []
        self._clock_s: float = store.get(f"clock/{generation}") or 0.0
        """The gateways' time, which stands still while the process is down."""
        self._advanced_ns: int | None = None
        self.unix_s: float | None = None
        """The time, if that is known for sure."""

    def wake(self, sites: Iterable[str], now: Now) -> None:
        """Start the devices of `sites`, so that those with saved state go on unprompted."""
        for site in sites:
            for name in self._readers:
                self._device(site, name, now)

    def read(self, recorded: Recorded, now: Now) -> None:
        """Take rows of a recording."""
        readings = recorded.readings
        site = readings.site
        for row, channel in enumerate(recorded.coded_by):
            if channel.categories is not None and (place := self._places.get(channel.name)):
                own = self._readers[place[0]].part.channels[place[1]]
                values = readings.values.copy()
                values[row] = recode(values[row], channel, own)
                readings = replace(readings, values=values)
        for name in self._readers:
            framed_runs = self._device(site, name, now).read(readings, recorded.until)
            if recorded.last:
                self._finish(site, name, now, framed_runs)
            else:
                self._send_own(site, name, framed_runs)

    def hear(self, site: str, time_ns: int, values: Mapping[str, float | None], now: Now) -> None:
        """Take a live reading, of the channels of any of the devices."""
        rows: dict[str, dict[int, float | None]] = {}
        for channel, value in values.items():
            if place := self._places.get(channel):
                rows.setdefault(place[0], {})[place[1]] = value
        for name, row in rows.items():
            self._device(site, name, now).hear(Row(time_ns, row), now)
            self._heard.add((site, name))

    def succeed(self, old: "NodeSet", site: str, reached: Reached, now: Now) -> int | None:
        """Begin at a site beside an earlier bundle. Return the first tick that all will send."""
        begins = [
            self._device(site, name, now).succeed(old._devices.get((site, name)), reached, now)
            for name in self._readers
        ]
        return max(begins, default=None)

    def is_live(self, site: str) -> bool:
        """Whether a site's ticks go on by the clock."""
        devices = (self._devices.get((site, name)) for name in self._readers)
        return any(device and device.is_live for device in devices)

    def retire(self, site: str, tick: int) -> bool:
        """Stop a site's devices if they have all passed `tick`, and say whether they had."""
        keys = [(site, name) for name in self._readers if (site, name) in self._devices]
        if not all(self._devices[key].has_passed(tick) for key in keys):
            return False
        for key in keys:
            self._send_own(*key, self._devices.pop(key).retire())
            self._counters.problem("/".join(key), None)
            for keys_of in (self._heard, self._changed, self._ended):
                keys_of.discard(key)
        return True

    def receive(self, frames: Frames) -> None:
        """Take frames for one of the gateways."""
        site, child, name, payloads = frames
        assert name is not None
        parent = self._pipeline.devices[name].parent
        if self._pipeline.heartbeat_ticks:
            self._send(frames._replace(to=parent))
            return
        if notices := [payload for payload in payloads if is_notice(payload)]:
            self._send(Frames(site, name, parent, notices))
            payloads = [payload for payload in payloads if not is_notice(payload)]
        gateway = self._gateways.get(name)
        runs: Sequence[Run | BadData]
        if gateway and child in gateway.slots:
            bare = [generation_of(it)[1] for it in payloads] if self._generation else payloads
            runs = self.bundle.node(child).frames.unpack(bare, compiled=self._compiled)
        else:
            detail = "the model needs nothing from it. Does it run another bundle?"
            runs = [BadData("node", detail)] * len(payloads)
        for payload, run in zip(payloads, runs, strict=True):
            if isinstance(run, BadData):
                # The child will be told that it is safe, so it goes on to the cloud's dead letters.
                self._counters.set_aside(run.cause, f"{site}/{child}", str(run))
                self._send(Frames(site, name, parent, [payload]))
            else:
                self._join(site, name, child, run)

    def _join(self, site: str, name: str, sender: str, run: Run) -> None:
        gateway, unix_s = self._gateways[name], self.unix_s
        if not unix_s or not self._pipeline.is_ahead(run.stop - 1, int(unix_s * SECOND_NS)):
            gateway.join.add(site, gateway.slots[sender], run, self._clock_s)
        elif gateway.answerer:
            detail = "its ticks are in the future. Set the clock"
            self._counters.set_aside("clock", f"{site}/{sender}", detail)
        else:
            # Kept here, it would be joined with the others' partials once its time came.
            for _, framed in gateway.framed_runs(
                [gateway.join.alone(site, gateway.slots[sender], run)]
            ):
                self._send_framed(site, name, [framed])

    def advance(self, now: Now) -> None:
        """Do what has fallen due by the clock."""
        self._clock_s += (now.monotonic_ns - (self._advanced_ns or now.monotonic_ns)) / 1e9
        self._advanced_ns = now.monotonic_ns
        sweep = now.monotonic_ns >= self._sweep_ns
        heard, self._heard = self._heard, set()
        for site, name in self._devices if sweep else heard:
            device = self._devices[site, name]
            if (framed_runs := device.advance(now)) is not None:
                self._changed.add((site, name))
                self._send_own(site, name, framed_runs)
            self._notice(site, name, device.never_arrived(now), now)
        if sweep:
            rest_ns = max(_SWEEP_EVERY_NS, _SWEEP_NS_A_DEVICE * len(self._devices))
            self._sweep_ns = now.monotonic_ns + rest_ns
            for gateway in self._gateways.values():
                gateway.join.advance(self._clock_s)

    def finish_readings(self, now: Now) -> None:
        """Send all that the devices hold, because their readings have ended."""
        for site, name in self._devices:
            self._finish(site, name, now)

    def finish_joins(self) -> bool:
        """Stop waiting for children, because they all run here and have ended.

        Return whether any ticks were waiting. If so, `take`, save and call again.
        """
        ancestors = self._pipeline.ancestors
        deepest_first = sorted(self._gateways, key=lambda name: -len(ancestors(name)))
        return any(self._gateways[name].join.finish() for name in deepest_first)

    def take(self) -> list[Frames]:
        """Return the frames made since the last call, on every link."""
        self._merge()
        outgoing, self._outgoing = self._outgoing, []
        return outgoing

    def leaves(self, frames: Frames) -> bool:
        """Whether frames are for a node that does not run here."""
        return frames.to not in self._nodes

    @property
    def changed(self) -> bool:
        """Whether any device has state that is not yet saved."""
        return bool(self._changed)

    def save(self) -> None:
        """Write the state, inside the caller's transaction. Call `saved` once that commits."""
        for site, name in self._changed if self._store.path else ():
            self._store.put(self._key(site, name), self._devices[site, name].state())
        for gateway in self._gateways.values():
            gateway.join_store.apply(gateway.join.changes())
        for answerer in self._answerers.values():
            answerer.save()
        if self._gateways:
            self._store.put(f"clock/{self._generation}", self._clock_s)

    def saved(self) -> None:
        """Let go of what is now on disk, and bring the counters up to date."""
        while self._changed:
            site, name = self._changed.pop()
            mended, aside = self._devices[site, name].take_counts()
            self._counters.counts.update({f"readings_{how}": n for how, n in mended.items()})
            for cause, count in aside.items():
                self._counters.set_aside(cause, f"{site}/{name}", _WHY[cause], count)
        while self._ended:
            del self._devices[self._ended.pop()]
        for gateway in self._gateways.values():
            gateway.join.forget()
        for answerer in self._answerers.values():
            answerer.saved()

    def _scope(self, name: str) -> str:
        return f"{self._generation}/{self._nodes[name].scope}"

    def _key(self, site: str, name: str) -> str:
        return f"device/{self._scope(name)}/{site}"

    def _device(self, site: str, name: str, now: Now) -> Device:
        self._changed.add((site, name))
        self._ended.discard((site, name))
        if (device := self._devices.get((site, name))) is None:
            alone = None if name in self._gateways else self._answerers.get(name)
            device = Device(site, self._nodes[name], self._pipeline, alone)
            self._devices[site, name] = device
            if state := self._store.get(self._key(site, name)):
                device.restore(state, now)
        return device

    def _finish(self, site: str, name: str, now: Now, unsent: Sequence[FramedRun] = ()) -> None:
        device = self._device(site, name, now)
        self._heard.discard((site, name))
        self._send_own(site, name, [*unsent, *device.finish(now)])
        self._notice(site, name, device.never_arrived(None), now)
        self._ended.add((site, name))

    def _notice(self, site: str, name: str, channels: list[str], now: Now) -> None:
        again_ns, noticed = self._noticed.get((site, name), (0, []))
        if channels == noticed and (not channels or now.monotonic_ns < again_ns):
            return
        every_ns = max(NOTICE_EVERY_NS, self._pipeline.quiet_ns)
        self._noticed[site, name] = (now.monotonic_ns + every_ns, channels)
        named = ", ".join(f'"{channel}"' for channel in channels)
        problem = f"{site}/{name}: the model needs {named}, which never arrived"
        self._counters.problem(f"{site}/{name}", problem if channels else None)
        if channels:
            self._counters.warn(f"channels of {name}", f"{problem}. Try `edge --dry-run`.")
        parent = self._pipeline.devices[name].parent
        self._send(Frames(site, name, parent, [write_notice(Notice(name, channels))]))

    def _send_own(self, site: str, name: str, framed_runs: list[FramedRun]) -> None:
        if name in self._gateways:
            for framed in framed_runs:
                self._join(site, name, name, framed.run)
        elif framed_runs:
            self._send_framed(site, name, framed_runs)

    def _send_framed(self, site: str, name: str, framed_runs: list[FramedRun]) -> None:
        payloads = self._nodes[name].frames.pack_framed(framed_runs, compiled=self._compiled)
        if self._generation:
            payloads = [with_generation(self._generation, payload) for payload in payloads]
        self._send(Frames(site, name, self._pipeline.devices[name].parent, payloads))

    def _send(self, frames: Frames) -> None:
        self._outgoing.append(frames)
        if not self.leaves(frames):
            self.receive(frames)

    def _merge(self) -> None:
        busy = True
        while busy:
            busy = False
            for name, gateway in self._gateways.items():
                for site, own in groupby(
                    gateway.framed_runs(gateway.join.take()), lambda it: it[0]
                ):
                    self._send_framed(site, name, [framed for _, framed in own])
                    busy = True
