"""The two halves of a deployed node: making frames safe on disk, and getting them confirmed."""

import sqlite3
import time
from collections.abc import Collection
from typing import Any

from thinwire.edge.children import Children
from thinwire.edge.host import Host, Recorded
from thinwire.edge.outbox import Frame, Outbox
from thinwire.edge.payloads import Parser
from thinwire.edge.store import Store
from thinwire.edge.tally import Tally
from thinwire.edge.topics import Topics
from thinwire.edge.uplink import Uplink
from thinwire.flows.arrivals import Arrivals
from thinwire.operators.errors import BadData, UserError
from thinwire.operators.intake import Now

_RETRY_SAVE_S = 1.0
_TIDY_EVERY_S = 5.0


class Station:
    """A host with its outbox and its links."""

    def __init__(
        self,
        host: Host,
        sites: Collection[str],
        parser: Parser | None,
        store: Store,
        outbox: Outbox,
        uplink: Uplink,
        children: Children | None,
        tally: Tally,
    ) -> None:
        self._host = host
        self._sites = sites
        self._parser = parser
        self._store = store
        self._outbox = outbox
        self._uplink = uplink
        self._children = children
        self._tally = tally
        self._topics = Topics(host.bundle.pipeline.name)
        self._max_delay_s = host.bundle.pipeline.max_delay_ns / 1e9
        self.positions: dict[str, Any] = store.get("positions") or {}
        self._has_worked: bool = store.get("has worked") or False
        self._ended = False
        self._saved_s = self._retry_s = 0.0

    def has_room(self) -> bool:
        """Whether to read on. A recording can wait, and live readings cannot."""
        return not self._host.plays_recording or self._outbox.size < self._outbox.limit_bytes / 2

    def is_done(self) -> bool:
        """Whether nothing more can come, and all that came is confirmed."""
        return self._ended and self._children is None and not self._outbox.frames

    def make_frames(self, arrivals: Arrivals) -> list[Frame]:
        """Turn what arrived into frames, and store them with the state that they came from."""
        host, now = self._host, arrivals.now
        now_s = now.monotonic_ns / 1e9
        for item in arrivals.items:
            if isinstance(item, Recorded):
                self._tally.counts["readings"] += len(item.readings.times_ns)
                host.read(item, now)
            else:
                self._hear(item, now)
        self.positions |= arrivals.positions
        for frames in self._children.take() if self._children else ():
            host.receive(frames, self._uplink.unix_time(now_s))
        host.advance(now)
        if arrivals.ended and not self._ended:
            self._ended = True
            host.finish_readings(now)

        fresh = self._queue()
        if self._ended and self._children is None and host.finish_joins():
            fresh += self._queue()
        since_s = now_s - self._saved_s
        if now_s >= self._retry_s and (
            self._outbox.has_unsaved
            or (self._children and self._children.has_unsafe)
            or (host.changed and since_s >= self._max_delay_s / 2)
            or (self._outbox.has_removed and since_s >= _TIDY_EVERY_S)
        ):
            self.save()
        return fresh

    def send(self, fresh: list[Frame]) -> None:
        """Publish frames and receipts, and take in receipts."""
        now_s = self._tally.alive_at = time.monotonic()
        self._uplink.send(fresh, now_s)
        if self._children:
            self._children.confirm(now_s, self._uplink.unix_time(now_s))
        self._has_worked |= self._tally.counts["frames_confirmed"] > 0
        # A node that has worked keeps its readings through a refusal, which may well pass.
        for side in (self._uplink, self._children):
            if side and side.connection.refusal and (self._ended or not self._has_worked):
                raise UserError(side.connection.refusal)

    def save(self) -> None:
        """Commit frames, state and source position together. A full disk is tried again."""
        now_s = time.monotonic()
        try:
            try:
                with self._outbox.saving():
                    self._host.save()
                    self._store.put("positions", self.positions)
                    self._store.put("has worked", self._has_worked)
            except sqlite3.OperationalError:
                self._outbox.make_room()
                raise
        except sqlite3.OperationalError as error:
            self._retry_s = now_s + _RETRY_SAVE_S
            problem = f"{self._store.path}: cannot save, so frames wait in memory: {error}"
            self._tally.problem("disk", problem)
            self._tally.warn("disk", problem)
            return
        self._saved_s = now_s
        self._tally.problem("disk", None)
        self._host.saved()
        if self._children:
            self._children.safe(now_s)

    def _queue(self) -> list[Frame]:
        fresh = []
        for frames in self._host.take():
            if self._host.leaves(frames):
                fresh += self._outbox.add(self._topics.link(*frames[:3]), frames.payloads)
        self._tally.counts["frames"] += len(fresh)
        return fresh

    def _hear(self, item: Any, now: Now) -> None:
        assert self._parser is not None
        source = getattr(item, "topic", None) or "readings"
        try:
            if isinstance(item, BadData):
                raise item
            readings = self._parser.parse(item)
        except BadData as error:
            self._tally.set_aside(error.cause, source, str(error))
            readings = []
        while self._parser.set_aside:
            cause, count = self._parser.set_aside.popitem()
            self._tally.set_aside(cause, source, self._parser.examples.get(cause, ""), count)
        arrived: Now = getattr(item, "arrived", None) or now
        for site, time_ns, values in readings:
            if site is None and len(self._sites) == 1:
                (site,) = self._sites
            if site is None or site not in self._sites:
                detail = f"expected a site that this process serves, got {site!r}"
                self._tally.set_aside("site", source, detail)
                continue
            self._tally.counts["readings"] += 1
            self._host.hear(site, arrived.wall_ns if time_ns is None else time_ns, values, arrived)
