"""A loop of partials, encoded once, that any number of sites play from different places.

Coding a frame costs far more than sending it. A body does not depend on its ticks, so each is
kept and sealed again under new ones.
"""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from thinwire.bundle.bundle import Bundle
from thinwire.operators.blocks import Evidence, Floats, Ints, Partials, Run
from thinwire.operators.errors import UserError
from thinwire.operators.frames.framer import Framer
from thinwire.operators.frames.header import CHECKSUM_BYTES, HOLDS, MIXED_RADIX, peek, seal
from thinwire.operators.models.interfaces import Outcome


class Body(NamedTuple):
    """All of a frame but its first tick."""

    ticks: int
    flags: int
    repeats: int
    content: bytes


class Tape:
    """What a site sends to the cloud, and what the cloud should answer.

    A period is the time in which a frame fills. Gateways are played whole: their children's
    frames never reach the cloud's broker.
    """

    def __init__(
        self, bundle: Bundle, features: Mapping[str, Floats], frame_ticks: int | None = None
    ) -> None:
        pipeline = bundle.pipeline
        most_ticks = min(node.frames.max_ticks for node in bundle.inputs)
        self.bundle = bundle
        self.nodes = [node.name for node in bundle.inputs]
        self.frame_ticks = min(frame_ticks or pipeline.frame_ticks, most_ticks)
        self.heartbeat_ticks = min(pipeline.heartbeat_ticks, most_ticks)
        found = len(next(iter(features.values())))
        if not found:
            raise UserError("the recording is too short for even one prediction.")
        self.periods = max(found // self.frame_ticks, 1)
        self.ticks = self.periods * self.frame_ticks
        self.features = {name: np.resize(it, self.ticks) for name, it in features.items()}
        ticks = np.arange(self.ticks)
        self._partials = bundle.sent(self.features, np.zeros_like(ticks), ticks)
        self._seeds = [node.frames.seed for node in bundle.inputs]
        self._clipped: dict[tuple[int, int, int], Body] = {}
        self._bodies = [self.encode(slot) for slot in range(len(self.nodes))]

    def encode(self, slot: int) -> Sequence[Body | None]:
        """Return for each period the frame that a node sends at its end, if it sends one."""
        node = self.bundle.inputs[slot]
        frames = node.frames
        framer = Framer(
            self.frame_ticks, self.heartbeat_ticks, None if node.inputs else node.part.trigger
        )
        cuts = framer.push(np.arange(self.ticks), self._partials[slot], np.ones(self.ticks, bool))
        ends = {cut.run.start + int(bound) for cut in cuts for bound in cut.bounds}
        run = self._run(slot, 0, self.ticks)._replace(holds=self.heartbeat_ticks > 0)
        bodies: list[Body | None] = [None] * self.periods
        for frame in frames.pack_block(run, np.array(sorted({0, *ends, self.ticks}))):
            bodies[peek(frame).stop // self.frame_ticks - 1] = _body_of(frame)
        return bodies

    def wrap(self, slot: int, stop: int, body: Body) -> bytes:
        """Return the payload for a body whose ticks end at `stop`."""
        ticks, flags, repeats, content = body
        return seal(self._seeds[slot], stop - ticks, ticks, flags, repeats, b"", content)

    def body(self, slot: int, period: int, played: int, last: bool) -> Body | None:
        """Return what a node sends after a `period`, having played so many ticks in all."""
        body = self._bodies[slot][period]
        if not self.heartbeat_ticks or not (last or (body and body.ticks > played)):
            return body
        # On change a frame spans periods, so a site's first and last are cut to its own ticks.
        earlier = period - 1
        while earlier >= 0 and self._bodies[slot][earlier] is None:
            earlier -= 1
        stop = (period + 1) * self.frame_ticks
        start = max((earlier + 1) * self.frame_ticks, stop - played)
        key = (slot, start, -stop if last else stop)
        if key not in self._clipped:
            run = self._run(slot, start, stop)._replace(holds=not last)
            self._clipped[key] = _body_of(self.bundle.inputs[slot].frames.pack([run])[0])
        return self._clipped[key]

    @cached_property
    def waits(self) -> Ints:
        """For each period, how many more pass before every node has sent its ticks."""
        periods = np.arange(self.periods)
        sent = [np.flatnonzero([it is not None for it in bodies]) for bodies in self._bodies]
        return np.asarray(np.max([it[it.searchsorted(periods)] for it in sent], axis=0) - periods)

    def expected(self, places: Ints, played: Ints, ticks: Ints) -> Floats:
        """Return the offline answers, as `rows_of` lays them out.

        `places` are on the tape, `played` counts from a site's first tick, and `ticks` from 1970.
        """
        if self.bundle.cloud.calendar.encoder:
            return self._predict(places, played, ticks)
        rows = self._answers[places]
        if (early := played < self.bundle.look_back - 1).any():
            rows[early] = self._predict(places[early], played[early], ticks[early])
        return rows

    def warm(self) -> None:
        """Do now what would otherwise hold up the first check."""
        self.expected(*np.zeros((3, 1), np.int64))

    @cached_property
    def _answers(self) -> Floats:
        places = np.arange(self.ticks)
        return self._predict(places, places + self.bundle.look_back, places)

    @cached_property
    def _stacked(self) -> Partials:
        return np.concatenate(self._partials)

    def _predict(self, places: Ints, played: Ints, ticks: Ints) -> Floats:
        silence = np.concatenate([node.frames.silence for node in self.bundle.inputs])
        window = [
            np.where(played < lag, silence, self._stacked[:, (places - lag) % self.ticks])
            for lag in reversed(range(self.bundle.look_back))
        ]
        return rows_of(self.bundle.conclude(np.ascontiguousarray(np.concatenate(window)), ticks))

    def _run(self, slot: int, start: int, stop: int) -> Run:
        evidence = bytes([Evidence.PRESENT]) * len(self.bundle.inputs[slot].devices)
        return Run(start, stop, self._partials[slot][:, start:stop], evidence)


def rows_of(outcome: Outcome) -> Floats:
    """Return a row for each tick: each target's number or class index, then any figures."""
    columns = [it for own in outcome.each for it in (own.prediction, own.figures) if it is not None]
    return np.ascontiguousarray(np.vstack(columns).T, np.float64)


def _body_of(frame: bytes) -> Body:
    start, stop, header_bytes, flags, repeats, _ = peek(frame)
    content = frame[header_bytes - CHECKSUM_BYTES : -CHECKSUM_BYTES]
    return Body(stop - start, flags & (MIXED_RADIX | HOLDS), repeats, content)
