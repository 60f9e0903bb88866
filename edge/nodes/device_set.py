"""The devices of one node set, at all of its sites: their readings, their state and their ends."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeAlias

from thinwire.bundle.bundle import Node
from thinwire.bundle.pipeline import SECOND_NS, Pipeline
from thinwire.edge.nodes.device import Device, Reached, Ticks
from thinwire.edge.offload.answerer import Answerer
from thinwire.operators.blocks import Readings
from thinwire.operators.features.channels import Channel, recode
from thinwire.operators.features.ticks import to_ticks
from thinwire.operators.live.clocks import Now
from thinwire.operators.live.open_ticks import Row
from thinwire.runtime.counters import Counters
from thinwire.runtime.store import Store
from thinwire.transport.notices import Notice

NOTICE_EVERY_NS = 300 * SECOND_NS
_SWEEP_EVERY_NS = 50_000_000
_SWEEP_NS_A_DEVICE = 100_000
_WHY = {
    "withdrawn": "these ticks were sent under a clock that has since been put right",
    "clock": "its time is far from that of the readings around it",
    "late": "its tick had closed. Raise `lateness` if this is common",
    "repeated": "its tick had been sent before the clock stepped back",
    "too fast": "too many readings are waiting for their tick to close",
}
_AHEAD = (
    "its readings are stamped ahead of time, so they are joined at the wrong ticks. Check the "
    "clocks of the sensor, this machine and the bridge."
)


class Recorded(NamedTuple):
    """Rows of a recording, and the step below which their site has no more."""

    readings: Readings
    until: int
    last: bool = False
    coded_by: Sequence[Channel] = ()
    """The channels whose categories the readings' texts are indices into, if not the bundle's."""

    def first_step(self, step_ns: int) -> int:
        times_ns = self.readings.times_ns
        return to_ticks(int(times_ns[0]), step_ns) if len(times_ns) else self.until


def stored_sites(store: Store, label: str) -> set[str]:
    """Return the sites at which the devices of a node set have state."""
    return {name.split("/", 3)[3] for name in store.names(f"device/{label}/")}


Closed: TypeAlias = list[tuple[Device, list[Ticks]]]


class DeviceSet:
    """Makes each device when its site is first heard of, and forgets it once it has ended."""

    def __init__(
        self,
        pipeline: Pipeline,
        nodes: Mapping[str, Node],
        answerers: Mapping[str, Answerer],
        label: str,
        store: Store,
        counters: Counters,
        notify: Callable[[str, str, Notice], None],
    ) -> None:
        """`notify` is given a site, a node, and what that has to tell `status`."""
        self._pipeline, self._nodes, self._answerers = pipeline, nodes, answerers
        self._label, self._store = label, store
        self._counters, self._notify = counters, notify
        self._readers = {name: it for name, it in nodes.items() if it.part.encoder}
        self._places = {
            channel.name: (name, index)
            for name, node in self._readers.items()
            for index, channel in enumerate(node.part.channels)
        }
        self._devices: dict[tuple[str, str], Device] = {}
        """By site and name, as are the collections below."""
        self._heard: dict[tuple[str, str], None] = {}
        """Those that have had a live reading since `close_due`."""
        self._changed: set[tuple[str, str]] = set()
        self._sweep_ns = 0
        self._ended: set[tuple[str, str]] = set()
        """Those that have sent all that they held, and leave memory once they are saved."""
        self._dismissed: set[tuple[str, str]] = set()
        """Those that take no more readings, and whose state is deleted."""
        self._closing: list[tuple[str, str]] = []
        """Those of them that have yet to send what they hold."""
        self._noticed: dict[tuple[str, str], tuple[int, list[str]]] = {}
        self._retiring: list[Device] = []
        self._told_ns: int | None = None
        """The far end's time less the monotonic clock's."""

    def tell_time(self, unix_ns: int, now: Now) -> None:
        """Learn the far end's time, by which devices tell a right clock from a wrong one."""
        told_ns = unix_ns - now.monotonic_ns
        if self._told_ns is None or abs(told_ns - self._told_ns) > SECOND_NS:
            self._told_ns = told_ns
            for device in self._devices.values():
                device.tell_time(told_ns)

    def wake(self, sites: Iterable[str], now: Now) -> None:
        """Start the devices of `sites`, so that those with saved state go on unprompted."""
        for site in sites:
            for name in self._readers:
                self._device(site, name, now)

    def read(self, recorded: Recorded, now: Now) -> Closed:
        """Take rows of a recording, and return the ticks that they close."""
        readings = recorded.readings
        site = readings.site
        for row, channel in enumerate(recorded.coded_by):
            if channel.categories is not None and (place := self._places.get(channel.name)):
                own = self._readers[place[0]].part.channels[place[1]]
                values = readings.values.copy()
                values[row] = recode(values[row], channel, own)
                readings = replace(readings, values=values)
        closed: Closed = []
        first_step = recorded.first_step(self._pipeline.step_ns)
        for name in self._readers:
            if (site, name) in self._dismissed:
                continue
            device = self._device(site, name, now)
            if device.is_past(first_step):  # It is another recording, or one that was rewritten.
                closed.append((device, [Ticks(then="jumps")]))
            closed.append((device, [device.read(readings, recorded.until)]))
            if recorded.last:
                closed.append(self._finish(site, name, now))
        return closed

    def hear(self, site: str, time_ns: int, values: Mapping[str, float | None], now: Now) -> None:
        """Take a live reading, of the channels of any of the devices."""
        rows: dict[str, dict[int, float | None]] = {}
        for channel, value in values.items():
            if (place := self._places.get(channel)) and (site, place[0]) not in self._dismissed:
                rows.setdefault(place[0], {})[place[1]] = value
        for name, row in rows.items():
            self._device(site, name, now).hear(Row(time_ns, row), now)
            self._heard[site, name] = None

    def succeed(self, old: "DeviceSet", site: str, reached: Reached, now: Now) -> int | None:
        """Begin at a site beside an earlier bundle. Return the first tick that all will send."""
        begins = [
            self._device(site, name, now).succeed(old._devices.get((site, name)), reached, now)
            for name in self._readers
        ]
        return max(begins, default=None)

    def take_over(self, old: "DeviceSet", site: str, reached: Reached, now: Now) -> int | None:
        """Follow `old` at a site from one tick, and return it. None means that it cannot."""
        elders = old._reading(site)
        if not reached.live and any(it.is_past(reached.step) for it in elders.values()):
            return None
        heirs = [self._device(site, name, now) for name in self._readers if name in old._nodes]
        if not heirs:
            return None
        tick = max(heir.succeed(elders.get(heir.name), reached, now) for heir in heirs)
        for heir in heirs:
            heir.begins = tick
        old.end_at(site, tick)
        return tick

    def began(self, site: str) -> int | None:
        """Return the tick from which all of a site's devices send, once they have reached it."""
        devices = self._reading(site).values()
        if any(it.begins is not None for it in devices):
            return None
        return max((it.began for it in devices if it.began is not None), default=None)

    def end_at(self, site: str, tick: int) -> None:
        """Send none of a site's own ticks from `tick` on."""
        for device in self._reading(site).values():
            device.ends = tick

    def dismiss(self, site: str, keep: Collection[str] = ()) -> None:
        """Have a site's devices, but for those to `keep`, send what they hold and be forgotten."""
        self._closing += (keys := [(site, it) for it in self._reading(site) if it not in keep])
        self._dismissed.update(keys)

    def is_reading(self, site: str) -> bool:
        return bool(self._reading(site))

    def heard_to(self, site: str, now: Now) -> Reached | None:
        """How far a site's live readings have come, if it has had any."""
        if self.is_live(site):
            return Reached(to_ticks(now.wall_ns, self._pipeline.step_ns) + 1, live=True)
        steps = [it.next_step for it in self._reading(site).values() if it.next_step is not None]
        return Reached(min(steps), live=True) if steps else None

    def is_live(self, site: str) -> bool:
        """Whether a site's ticks go on by the clock."""
        devices = (self._devices.get((site, name)) for name in self._readers)
        return any(device and device.is_live for device in devices)

    def retire(self, site: str, tick: int) -> bool:
        """Stop a site's devices if they have all passed `tick`, and say whether they had."""
        keys = [(site, name) for name in self._reading(site)]
        if not all(self._devices[key].has_passed(tick) for key in keys):
            return False
        for key in keys:
            self._retiring.append(self._devices.pop(key))
            self._counters.problem("/".join(key), None)
            self._heard.pop(key, None)
            for keys_of in (self._changed, self._ended):
                keys_of.discard(key)
        return True

    def close_due(self, now: Now) -> Closed:
        """Return the ticks that readings or the clock have closed."""
        closed: Closed = [(device, [Ticks(then="retires")]) for device in self._retiring]
        while self._closing:
            closed.append(self._finish(*self._closing.pop(), now))
        sweep = now.monotonic_ns >= self._sweep_ns
        heard, self._heard, self._retiring = self._heard, {}, []
        for site, name in self._devices if sweep else heard:
            device = self._devices[site, name]
            if ticks := device.close_due(now):
                self._changed.add((site, name))
                closed.append((device, ticks))
            self._notice(site, name, device.never_arrived(now), now)
        if sweep:
            rest_ns = max(_SWEEP_EVERY_NS, _SWEEP_NS_A_DEVICE * len(self._devices))
            self._sweep_ns = now.monotonic_ns + rest_ns
        return closed

    def close_all(self, now: Now) -> Closed:
        """Return all that the devices hold, because their readings have ended."""
        return [self._finish(*key, now) for key in self._devices if key not in self._ended]

    @property
    def changed(self) -> bool:
        """Whether any device has state that is not yet saved."""
        return bool(self._changed)

    def save(self) -> None:
        """As `NodeSet.save`."""
        for site, name in self._changed if self._store.path else ():
            state = None if (site, name) in self._dismissed else self._devices[site, name].state()
            self._store.put(self._key(site, name), state)

    def saved(self) -> None:
        while self._changed:
            site, name = self._changed.pop()
            mended, aside = self._devices[site, name].take_counts()
            self._counters.counts.update({f"readings_{how}": n for how, n in mended.items()})
            if mended["ahead"]:
                self._counters.warn("ahead", f"{site}/{name}: {_AHEAD}")
            for cause, count in aside.items():
                self._counters.set_aside(cause, f"{site}/{name}", _WHY[cause], count)
        while self._ended:
            del self._devices[self._ended.pop()]

    def _reading(self, site: str) -> dict[str, Device]:
        keys = ((site, name) for name in self._readers if (site, name) not in self._dismissed)
        return {key[1]: self._devices[key] for key in keys if key in self._devices}

    def _key(self, site: str, name: str) -> str:
        return f"device/{self._label}/{self._nodes[name].scope}/{site}"

    def _device(self, site: str, name: str, now: Now) -> Device:
        self._changed.add((site, name))
        self._ended.discard((site, name))
        if (device := self._devices.get((site, name))) is None:
            node = self._nodes[name]
            alone = None if node.inputs else self._answerers.get(name)
            device = Device(site, node, self._pipeline, alone)
            self._devices[site, name] = device
            if self._told_ns is not None:
                device.tell_time(self._told_ns)
            if state := self._store.get(self._key(site, name)):
                device.restore(state, now)
        return device

    def _finish(self, site: str, name: str, now: Now) -> tuple[Device, list[Ticks]]:
        device = self._device(site, name, now)
        self._heard.pop((site, name), None)
        self._notice(site, name, device.never_arrived(None), now)
        self._ended.add((site, name))
        return device, device.close_all(now)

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
        self._notify(site, name, Notice(name, channels))
