"""What the frames in Kafka say about each site and device."""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from typing import Any

from thinwire.bundle.bundle import BundleLike, load_bundle
from thinwire.bundle.keys import parse_duration
from thinwire.flows.cloud_steps.bundle_log import bundle_log_of
from thinwire.flows.cloud_steps.catalogue import Catalogue, Checked
from thinwire.flows.cloud_steps.waiting import can_wait, require_credible
from thinwire.flows.cloud_steps.watches.conflict_watch import ConflictWatch
from thinwire.flows.cloud_steps.watches.drift_watch import DriftWatch
from thinwire.flows.cloud_steps.watches.site_watch import quiet_after_s
from thinwire.operators.blocks import Evidence, Run
from thinwire.operators.errors import BadData, UserError
from thinwire.operators.features.spec import used_channels
from thinwire.recordings.ordering.spool import site_order
from thinwire.runtime.counters import Counters
from thinwire.transport.kafka.cluster import KafkaCluster
from thinwire.transport.kafka.reader import KafkaReader, extent_of, reached_by_user
from thinwire.transport.kafka.records import Delivery, SiteNote, read_record, read_site_note
from thinwire.transport.notices import Notice, is_notice, read_notice
from thinwire.transport.topics import Topics

LOOK_BACK_NS = 600 * 10**9
_Ranges = list[tuple[int, int]]


@dataclass(slots=True)
class _Seen:
    arrived_ns: int | None = None
    offset_ns: int = 0
    """The last tick of a fresh frame, less the time at which it arrived."""
    offset_at_ns: int | None = None
    payload_bytes: int = 0
    reported: _Ranges = field(default_factory=list)
    present: _Ranges = field(default_factory=list)
    present_ticks: int = 0
    lacked: Counter[str] = field(default_factory=Counter)
    """For each channel, how many of `present_ticks` lacked it. Both count a duplicate again."""
    never_arrived: list[str] = field(default_factory=list)
    refusal: str | None = None
    waiting: int = 0
    conflicts: int = 0
    conflicts_noticed: set[int] = field(default_factory=set)
    version: tuple[int, str] | tuple[None, None] = (None, None)
    """The newest that it has sent frames of."""


class Fleet:
    """Gathers frames into a row for each device of each site."""

    def __init__(self, catalogue: Catalogue) -> None:
        self._catalogue = catalogue
        self._bundle = catalogue.base
        self._pipeline = catalogue.base.pipeline
        self._sites: dict[str, dict[str, _Seen]] = {}
        self._notes: dict[str, SiteNote] = {}
        self._conflict_watch = ConflictWatch(catalogue)
        self._drift = DriftWatch(catalogue, Counters(quiet=True), most_stride=1)

    def add(self, deliveries: list[Delivery], now_ns: int = 0) -> None:
        checked = []
        for site, frames, arrived_ns in deliveries:
            for name, payload in frames:
                sender = self._seen(site, name)
                sender.payload_bytes += len(payload)
                try:
                    if is_notice(payload):
                        self._note(site, name, read_notice(payload))
                    else:
                        checked.append(self._catalogue.check(site, name, payload))
                        self._hear_all(checked[-1], arrived_ns or 0)
                        sender.conflicts += self._conflict_watch.conflicts(checked[-1])
                        sender.refusal = None
                        require_credible(self._catalogue, checked[-1], arrived_ns, now_ns)
                except BadData as error:
                    sender.arrived_ns, sender.refusal = arrived_ns, str(error)
                    sender.waiting += can_wait(error.cause, payload)
        self._drift.add(checked)

    def add_note(self, note: SiteNote) -> None:
        """Take what the cloud says of a site, which may have sent nothing for a long time."""
        self._notes[note.site] = note

    def rows(self, now_ns: int) -> list[dict[str, Any]]:
        rows = []
        for site, quiet_since_ns, waiting, _ in self._notes.values():
            if quiet_since_ns is not None or waiting:
                self._seen(site, self._bundle.devices[0])
        for site in sorted(self._sites, key=site_order):
            of_site = self._of_site(site, now_ns)
            expected = self._expected(self._sites[site])
            for device, seen in self._sites[site].items():
                row = {"site": site, "device": device, "payload_bytes": seen.payload_bytes}
                row |= dict.fromkeys(("last_seen_s", "lag_s", "clock_offset_s", "missing_share"))
                row["generation"], row["bundle"] = seen.version
                row |= of_site | {"conflicts": seen.conflicts}
                row |= self._drift.figures(site, device)
                if seen.arrived_ns is not None:
                    row["last_seen_s"] = (now_ns - seen.arrived_ns) / 1e9
                if seen.offset_at_ns is not None:
                    row["lag_s"] = (now_ns - seen.offset_at_ns - seen.offset_ns) / 1e9
                    row["clock_offset_s"] = seen.offset_ns / 1e9
                if expected and device in self._bundle.devices:
                    lacked = _ticks(_union(expected + seen.present)) - _ticks(_union(seen.present))
                    row["missing_share"] = lacked / _ticks(expected)
                row["missing_channels"] = {
                    name: ticks / seen.present_ticks for name, ticks in seen.lacked.most_common()
                }
                rows.append(row | {"never_arrived": seen.never_arrived, "refusal": seen.refusal})
        return rows

    def _of_site(self, site: str, now_ns: int) -> dict[str, Any]:
        devices, note = self._sites[site].values(), self._notes.get(site)
        last_ns = max(seen.arrived_ns or 0 for seen in devices) or (note and note.quiet_since_ns)
        quiet_s = (now_ns - last_ns) / 1e9 if last_ns else 0.0
        # The cloud's count is the true one: it may lack the bundle that this command was given.
        waiting = note.frames_waiting if note else sum(seen.waiting for seen in devices)
        runs = [self._catalogue.bundle(it) for seen in devices if (it := seen.version[1])]
        limit_s = max(quiet_after_s(bundle.pipeline) for bundle in runs or [self._bundle])
        return {
            "site_quiet_s": quiet_s if quiet_s > limit_s else None,
            "site_frames_waiting": waiting,
            "site_live_error": note and note.live_error,
        }

    def _seen(self, site: str, device: str) -> _Seen:
        if site not in self._sites:
            self._sites[site] = {name: _Seen() for name in self._bundle.devices}
        return self._sites[site].setdefault(device, _Seen())

    def _hear_all(self, frame: Checked, arrived_ns: int) -> None:
        site, version, slot, payload, header, _ = frame
        start, stop, _, _, _, stated = header
        bundle = self._catalogue.bundle(version[1])
        node = bundle.inputs[slot]
        lacking, skipped = node.frames.gaps(payload, header)
        pieces = Run(start, stop, node.frames.silence, b"", skipped=skipped).pieces()
        lacked = {} if lacking is None else dict(zip(node.channels, lacking.sum(1), strict=True))
        for device, evidence in zip(node.devices, stated or node.frames.all_present, strict=True):
            if evidence >= Evidence.ABSENT:
                seen = self._seen(site, device)
                seen.version = max(version, seen.version, key=lambda it: it[0] or 0)
                for piece in pieces:
                    self._hear(seen, range(piece.start, piece.stop), evidence, arrived_ns)
                if lacked and evidence == Evidence.PRESENT:
                    part = bundle.parts[device]
                    own = used_channels(part.channels, part.features)
                    seen.lacked += Counter({name: int(lacked[name]) for name in own})

    def _note(self, site: str, node: str, notice: Notice) -> None:
        # A node speaks only for itself and for those below it.
        device, pipeline = notice.device, self._pipeline
        if device in pipeline.devices and node in (device, *pipeline.ancestors(device)):
            seen = self._seen(site, device)
            if not notice.conflicts:
                seen.never_arrived = notice.never_arrived
            elif notice.number not in seen.conflicts_noticed:
                seen.conflicts += notice.conflicts
                seen.conflicts_noticed.add(notice.number)

    def _hear(self, seen: _Seen, run: range, evidence: int, arrived_ns: int) -> None:
        seen.arrived_ns = max(seen.arrived_ns or 0, arrived_ns)
        offset_ns = self._pipeline.time_ns(run.stop - 1) - arrived_ns
        # Frames from a backlog look late, so the earliest of the recent ones shows the clock.
        stale_ns = 2 * self._pipeline.quiet_ns + 10**9
        if (
            seen.offset_at_ns is None
            or offset_ns + arrived_ns >= seen.offset_ns + seen.offset_at_ns
            or arrived_ns - seen.offset_at_ns > stale_ns
        ):
            seen.offset_ns, seen.offset_at_ns = offset_ns, arrived_ns
        seen.present_ticks += len(run) * (evidence == Evidence.PRESENT)
        for ranges in (seen.reported, seen.present)[: 1 + (evidence == Evidence.PRESENT)]:
            if ranges and ranges[-1][1] == run.start:
                ranges[-1] = (ranges[-1][0], run.stop)
            else:
                ranges.append((run.start, run.stop))

    def _expected(self, devices: dict[str, _Seen]) -> _Ranges:
        """The ticks that are due from all, by the devices whose clocks agree with the best one."""
        pipeline = self._pipeline
        heard = [seen for seen in devices.values() if seen.reported]
        if not heard:
            return []
        best_ns = min((seen.offset_ns for seen in heard), key=abs)
        agreeing = [it for it in heard if abs(it.offset_ns - best_ns) <= pipeline.max_ahead_ns]
        ranges = _union([span for seen in agreeing for span in seen.reported])
        due = ranges[-1][1] - pipeline.quiet_ns // pipeline.hop_ns
        return [(start, min(stop, due)) for start, stop in ranges if start < due] or ranges


def _union(ranges: _Ranges) -> _Ranges:
    merged: _Ranges = []
    for start, stop in sorted(ranges):
        if merged and start <= merged[-1][1]:
            merged[-1] = (merged[-1][0], max(merged[-1][1], stop))
        else:
            merged.append((start, stop))
    return merged


def _ticks(ranges: _Ranges) -> int:
    return sum(stop - start for start, stop in ranges)


def watch(
    bundle: BundleLike, *, kafka: str, look_back: str | None = None, every_s: float = 1.0
) -> Iterator[list[dict[str, Any]]]:
    """Yield a row for each site and device, as soon as Kafka is read and then `every_s`.

    It covers the frames that arrived within `look_back` before the start, and all since.
    """
    bundle, cluster = load_bundle(bundle), KafkaCluster.from_address(kafka)
    default_ns = max(LOOK_BACK_NS, 3 * bundle.pipeline.quiet_ns)
    since_ns = time.time_ns() - (parse_duration(look_back) if look_back else default_ns)
    topics = Topics(bundle.pipeline.name)
    with reached_by_user(), ExitStack() as stack:
        frames = stack.enter_context(closing(_Tail(cluster, topics.kafka_frames, since_ns)))
        notes = None
        # No cloud may have run yet, and a login need not have this topic.
        with suppress(UserError):
            notes = stack.enter_context(closing(_Tail(cluster, topics.kafka_sites)))
        bundle_log = stack.enter_context(bundle_log_of(bundle, kafka))
        fleet, due_s = Fleet(bundle_log), 0.0
        while True:
            bundle_log.refresh()
            records = list(map(read_record, frames.take()))
            fleet.add([it for it in records if isinstance(it, Delivery)], time.time_ns())
            for record in notes.take() if notes else ():
                if note := read_site_note(record.value or b""):
                    fleet.add_note(note)
            if not (frames.unread or (notes and notes.unread)) and time.monotonic() >= due_s:
                yield fleet.rows(time.time_ns())
                due_s = time.monotonic() + every_s
            elif not records:
                time.sleep(0.02)


class _Tail:
    """A topic's records from some time on."""

    def __init__(self, cluster: KafkaCluster, topic: str, since_ns: int | None = None) -> None:
        _, starts, stops = extent_of(cluster, topic, since_ns)
        self.unread = stops
        """Where partitions ended at the start, for those that have not been read so far."""
        self._reader = KafkaReader(cluster, topic, starts, Counters())
        self.close = self._reader.close

    def take(self) -> list[Any]:
        reader = self._reader
        records = [it for number in reader.partitions for it in reader.take(number, 1 << 20)]
        self.unread = {n: end for n, end in self.unread.items() if not reader.has_reached(n, end)}
        return records


def status(bundle: BundleLike, *, kafka: str, look_back: str | None = None) -> list[dict[str, Any]]:
    """Return a row for each site and device, from the frames that arrived within `look_back`."""
    return next(watch(bundle, kafka=kafka, look_back=look_back))
