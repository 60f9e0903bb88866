"""A node's one Bytewax input: readings from any source, and the time.

It drives the user's source itself, so that each batch comes with the position after it. That
is what lets the outbox store frames and position in one transaction.
"""

import time
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any

from bytewax.inputs import (
    DynamicSource,
    FixedPartitionedSource,
    Source,
    StatefulSourcePartition,
    StatelessSourcePartition,
)

from thinwire.flows.device_steps.batch import Batch
from thinwire.operators.errors import UserError
from thinwire.operators.live.clocks import Now
from thinwire.runtime.lifecycle import AT_ONCE, read_clocks, rest

_STEP_ID = "thinwire.readings"
_IDLE_BATCH_NS = 50_000_000
"""With nothing arriving, a batch brings only the time, and this often is enough."""


class ArrivalSource(DynamicSource[Batch]):
    """Reads `source` from `positions` while `has_room`, and keeps time until a batch `is_last`.

    `has_mail` says that the links have something for the steps to take in.
    """

    def __init__(
        self,
        source: Source[Any] | None,
        positions: dict[str, Any],
        is_last: Callable[[Batch], bool],
        *,
        has_room: Callable[[], bool] = lambda: True,
        has_mail: Callable[[], bool] = lambda: False,
        clocks: Callable[[], Now] = read_clocks,
    ) -> None:
        if not isinstance(source, FixedPartitionedSource | DynamicSource | None):
            raise UserError(f"source: expected a Bytewax source, got {type(source).__name__}.")
        self._source = source
        self._positions = positions
        self.is_last, self.has_room, self.has_mail = is_last, has_room, has_mail
        self.clocks = clocks

    def build(self, step_id: str, worker_index: int, worker_count: int) -> "_Arriving":
        source, prefix = self._source, type(self._source).__name__
        parts: dict[str, _Part] = {}
        if isinstance(source, FixedPartitionedSource):
            for name in source.list_parts():
                key = f"{prefix}/{name}"
                parts[key] = source.build_part(_STEP_ID, name, self._positions.get(key))
        elif source is not None:
            parts[prefix] = source.build(_STEP_ID, 0, 1)
        return _Arriving(parts, self)


_Part = StatefulSourcePartition[Any, Any] | StatelessSourcePartition[Any]


class _Arriving(StatelessSourcePartition[Batch]):
    def __init__(self, parts: dict[str, _Part], settings: ArrivalSource) -> None:
        self._parts = parts
        self._settings = settings
        self._awake: dict[str, tuple[datetime, float]] = {}
        """When each partition asked to be read next, and that time on the monotonic clock."""
        for key in parts:
            self._schedule(key)
        self._latest: Batch | None = None
        self._idle_batch_ns = 0

    def next_batch(self) -> list[Batch]:
        settings, latest = self._settings, self._latest
        if latest and not latest.passed:
            return []
        if latest and settings.is_last(latest):
            raise StopIteration
        if latest and not latest.items:
            rest()
        # Read first: whatever had arrived by this time is then in the batch, and is not late.
        now = settings.clocks()
        items: list[Any] = []
        positions: dict[str, Any] = {}
        for key in list(self._parts) if settings.has_room() else ():
            if key not in self._awake or self._awake[key][1] <= time.monotonic():
                items += self._read(key, positions)
        ended = not self._parts
        is_news = items or not latest or latest.items or ended != latest.ended
        if not (is_news or settings.has_mail() or time.monotonic_ns() >= self._idle_batch_ns):
            return []
        self._idle_batch_ns = time.monotonic_ns() + _IDLE_BATCH_NS
        self._latest = Batch(now, items, positions, ended)
        return [self._latest]

    def next_awake(self) -> datetime:
        return AT_ONCE

    def close(self) -> None:
        for part in self._parts.values():
            part.close()

    def _read(self, key: str, positions: dict[str, Any]) -> list[Any]:
        part, items = self._parts[key], []
        try:
            items = list(part.next_batch())
        except StopIteration:
            del self._parts[key]
        if isinstance(part, StatefulSourcePartition) and (items or key not in self._parts):
            positions[key] = part.snapshot()
        if key in self._parts:
            self._schedule(key)
        else:
            part.close()
        return items

    def _schedule(self, key: str) -> None:
        before = self._awake.pop(key, None)
        if awake := self._parts[key].next_awake():
            # The time that it last asked for has come, even if the wall clock has since gone back.
            present = max(datetime.now(UTC), before[0] if before else AT_ONCE)
            self._awake[key] = awake, time.monotonic() + (awake - present).total_seconds()
