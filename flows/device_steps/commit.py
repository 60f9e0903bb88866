"""The step that makes a batch safe: frames, state and source position in one transaction."""

from functools import partial
from typing import Any

from thinwire.edge.offload.pending_answers import PendingAnswers
from thinwire.edge.readings.recorder import Recorder
from thinwire.edge.rollout.generations import Generations
from thinwire.edge.uplink.outbox import Outbox
from thinwire.flows.device_steps.batch import Batch
from thinwire.operators.blocks import Evidence, Run
from thinwire.operators.errors import BadData
from thinwire.operators.frames.header import generation_of, peek
from thinwire.runtime.retention import revising_s
from thinwire.runtime.store import DiskError, Store
from thinwire.transport.topics import Topics

_RETRY_SAVE_S = 1.0
_TIDY_EVERY_S = 5.0
_SILENT = bytes([Evidence.SILENT])


class Commit:
    """Queues each batch's frames, and saves whenever there is something to lose."""

    def __init__(
        self,
        generations: Generations,
        store: Store,
        outbox: Outbox,
        recorder: Recorder | None = None,
        answers: PendingAnswers | None = None,
    ) -> None:
        self._generations = generations
        self._store = store
        self._outbox = outbox
        self._recorder = recorder
        self._answers = answers
        self._counters = generations.counters
        self._pipeline = generations.base.pipeline
        self._topics = Topics(self._pipeline.name)
        self.positions: dict[str, Any] = store.get("positions") or {}
        """Where each partition of the source is."""
        self._has_worked: bool = store.get("has worked") or False
        self._can_resume = self._owes_receipts = self._is_drained = False
        self._readings = self._counters.counts["readings"]
        self._unsaved_readings = 0
        """Those that the source cannot give again."""
        self._saved_s = self._retry_s = 0.0

    def has_room(self) -> bool:
        """Whether to read on. A source with a position can wait, and live readings cannot."""
        return not self._can_resume or self._outbox.has_room

    def has_worked(self) -> bool:
        """Whether any frame from this state was ever confirmed."""
        return self._has_worked or self._counters.counts["frames_confirmed"] > 0

    def __call__(self, batch: Batch) -> None:
        outbox, now_s = self._outbox, batch.now.monotonic_ns / 1e9
        for frames in batch.frames:
            batch.queued += outbox.add(self._topics.link(*frames[:3]), frames.payloads)
        self._counters.counts["frames"] += len(batch.queued)
        self._drop_withdrawn(batch)
        self.positions |= batch.positions
        if batch.items:
            self._can_resume = any(it is not None for it in batch.positions.values())
            before, self._readings = self._readings, self._counters.counts["readings"]
            self._unsaved_readings += 0 if self._can_resume else self._readings - before
            self._counters.has_unsaved = self._unsaved_readings > 0
        self._is_drained = batch.drained
        self._owes_receipts |= batch.owes_receipts
        since_s = now_s - self._saved_s
        if now_s >= self._retry_s and (
            outbox.has_unsaved
            or self._owes_receipts
            or self._generations.must_save
            or (batch.ended and not batch.drained and not self._generations.has_outside_children)
            or (since_s >= self._pipeline.max_delay_ns / 2e9 and self._generations.changed)
            or (since_s >= _TIDY_EVERY_S and outbox.has_removed)
        ):
            batch.saved = self.save()
            if batch.saved:
                self._saved_s = now_s
            else:
                self._retry_s = now_s + _RETRY_SAVE_S

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        """Save for the last time, or else count the readings that go with the process.

        After an error a batch may be half done, and must not be saved.
        """
        if error is None and self.save():
            return
        if self._unsaved_readings and (self._outbox.has_unsaved or not self._is_drained):
            why = str(error or "the disk took no more before the stop. Free some space")
            self._counters.lose("unsaved", str(self._store.path), why, self._unsaved_readings)

    def save(self) -> bool:
        """Commit now, and return whether the disk took it."""
        try:
            try:
                with self._outbox.saving():
                    self._generations.save()
                    if self._answers:
                        self._answers.save()
                    self._store.expire(revising_s(self._pipeline), self._counters)
                    self._store.put("positions", self.positions)
                    self._store.put("has worked", self.has_worked())
            except DiskError:
                if self._recorder:
                    self._recorder.give_way(self._store.path)
                self._outbox.make_room()
                raise
        except DiskError as error:
            problem = f"{error} Until then, frames wait in memory."
            self._counters.problem("disk", problem)
            self._counters.warn("disk", problem)
            return False
        self._owes_receipts = self._counters.has_unsaved = False
        self._unsaved_readings = 0
        self._counters.problem("disk", None)
        self._generations.saved()
        return True

    def _drop_withdrawn(self, batch: Batch) -> None:
        """Take what devices have withdrawn out of the outbox, before it closes ticks further up."""
        for node_set, site, name, partials in batch.merged:
            for run, _ in partials:
                # A gateway's frames also carry its children's partials, which still count.
                if run.era and run.evidence == _SILENT and name not in node_set.gateways:
                    topic = self._topics.link(site, name, node_set.parent(name))
                    is_withdrawn = partial(_is_withdrawn, node_set.generation, run)
                    gone = self._outbox.remove_if(topic, is_withdrawn)
                    batch.queued = [it for it in batch.queued if it.number not in gone]


def _is_withdrawn(generation: int, withdrawal: Run, payload: bytes) -> bool:
    marked, frame = generation_of(payload)
    try:
        header = peek(frame)
    except BadData:
        return False
    inside = withdrawal.start <= header.start and header.stop <= withdrawal.stop
    # An earlier withdrawal goes too, since this one says the same in a later era.
    return inside and marked == generation and header.era < withdrawal.era
