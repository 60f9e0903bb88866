"""The simulated sites: frames by the clock, through the outbox and uplink of a real device."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, closing
from itertools import groupby

from thinwire.edge.uplink.outbox import Frame, Outbox
from thinwire.edge.uplink.sender import Uplink
from thinwire.flows.load.latency import Latencies
from thinwire.flows.load.schedule import Schedule
from thinwire.flows.replay_steps.via_brokers import require_connected
from thinwire.operators.errors import UserError
from thinwire.operators.frames.wire_estimate import steady_traffic
from thinwire.runtime.counters import Counters
from thinwire.runtime.retention import DEFAULT_OUTBOX_BYTES
from thinwire.runtime.store import Store
from thinwire.transport.mqtt.connection import MqttBroker
from thinwire.transport.topics import Topics

MAX_CONNECTIONS = 1000
_LINKS_A_CONNECTION = 2000
"""An uplink looks over all its links now and then, which must not hold up frames."""
_FRAMES_AT_ONCE = 1000
_SWEEP_S = 0.1
"""How often a connection with nothing to send looks at its receipts."""


class Generator:
    """Sends a schedule's frames. Its outboxes stay in memory, since no restart is tested."""

    def __init__(
        self, schedule: Schedule, broker: MqttBroker, topics: Topics, connections: int | None
    ) -> None:
        tape, pipeline = schedule.tape, schedule.tape.bundle.pipeline
        self._schedule = schedule
        self._links = [topics.link(site, node) for site in schedule.names for node in tape.nodes]
        self.counters = Counters()
        self.turns = self.frames = self.body_bytes = self.payload_bytes = 0
        self.lag = Latencies()
        """How long after they were due frames reached their uplink."""
        self._swept_s = 0.0
        count = min(
            connections or math.ceil(len(self._links) / _LINKS_A_CONNECTION), len(self._links)
        )
        self._line_of = [link * count // len(self._links) for link in range(len(self._links))]
        self._outboxes: list[Outbox] = []
        self._uplinks: list[Uplink] = []
        with ExitStack() as stack:
            store = stack.enter_context(closing(Store()))
            for _, links in groupby(range(len(self._links)), self._line_of.__getitem__):
                outbox = Outbox(store, DEFAULT_OUTBOX_BYTES // count, self.counters)
                uplink = Uplink(
                    broker,
                    [self._links[link] for link in links],
                    outbox,
                    self.counters,
                    receipts_s=pipeline.receipts_ns / 1e9,
                    keepalive_s=pipeline.keepalive_s,
                    quiet_s=schedule.hold_s,
                )
                self._outboxes.append(outbox)
                self._uplinks.append(stack.enter_context(closing(uplink)))
                if not uplink.connection.connected and len(self._uplinks) == 1:
                    require_connected(uplink.connection)
            for uplink in self._uplinks:
                if not uplink.connection.connected and not uplink.connection.wait_connected(30):
                    require_connected(uplink.connection)
            self.close = stack.pop_all().close

    @property
    def connections(self) -> int:
        return len(self._uplinks)

    def send(self, now_s: float) -> bool:
        """Send the frames that are due, or a share of them. Return whether more are."""
        schedule = self._schedule
        due = schedule.turns_due(now_s)
        stop = min(due, self.turns + math.ceil(_FRAMES_AT_ONCE / len(schedule.tape.nodes)))
        fresh: dict[int, list[Frame]] = {}
        if stop > self.turns:
            self.lag.add_one(now_s - schedule.turn_due_s(self.turns), stop - self.turns)
            line_of, outboxes, links = self._line_of, self._outboxes, self._links
            for link, payload in self._payloads(stop):
                line = line_of[link]
                fresh.setdefault(line, []).extend(outboxes[line].add(links[link], (payload,)))
        for line, frames in fresh.items():
            self._uplinks[line].send(frames, now_s)
        if now_s - self._swept_s > _SWEEP_S:
            self._swept_s = now_s
            for uplink in self._uplinks:
                uplink.send((), now_s, finishing=self.turns == schedule.turns)
                if uplink.connection.refusal:
                    raise UserError(uplink.connection.refusal)
        return stop < due

    def wire_bytes(self, *, tls: bool) -> int:
        """Estimate the IP bytes so far, had each node a connection of its own."""
        if not (frames := self.counters.counts["frames_sent"]):
            return 0
        schedule, pipeline = self._schedule, self._schedule.tape.bundle.pipeline
        ticks_each = schedule.tape.frame_ticks * self.turns * len(schedule.tape.nodes) / self.frames
        return steady_traffic(
            frames,
            self.counters.counts["payload_bytes_sent"],
            frames * ticks_each * pipeline.hop_ns / 1e9,
            hop_s=pipeline.hop_ns / 1e9,
            keepalive_s=pipeline.keepalive_s,
            on_change=pipeline.heartbeat_ticks > 0,
            topic_bytes=round(sum(map(len, self._links)) / len(self._links)),
        ).wire_bytes(tls=tls)

    def _payloads(self, stop: int) -> Iterator[tuple[int, bytes]]:
        schedule, nodes = self._schedule, len(self._schedule.tape.nodes)
        for turn in range(self.turns, stop):
            first_link = turn % schedule.sites * nodes
            for slot, body_bytes, payload in schedule.frames(turn):
                self.frames += 1
                self.body_bytes += body_bytes
                self.payload_bytes += len(payload)
                yield first_link + slot, payload
        self.turns = stop
