"""A recording as a Bytewax source, as fast as it can be read or at a set speed."""

import pickle
import tempfile
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from bytewax.inputs import FixedPartitionedSource, StatefulSourcePartition

from thinwire.bundle.bundle import Part
from thinwire.bundle.pipeline import Pipeline
from thinwire.edge.nodes.node_set import Recorded
from thinwire.operators.blocks import Readings
from thinwire.operators.errors import UserError, suggest
from thinwire.operators.features.channels import Channel
from thinwire.operators.features.spec import needed_channels
from thinwire.operators.features.ticks import to_ticks
from thinwire.recordings.recording import Recording

LONGEST_PAUSE_TICKS = 250
"""At a set speed, a longer gap in the recording is not waited out. Its times stay as they are."""
_ENDED = 2**62
_SMALL_ROWS = 2048
"""Sites with fewer rows share a batch, and with it the fixed costs of every later step."""


def channels_in(recording: Recording, parts: Iterable[Part]) -> list[Channel]:
    """Return the channels that the model needs, and those of the others that are recorded."""
    return [
        channel
        for part in parts
        if part.encoder
        for needed in [needed_channels(part.features)]
        for channel in part.channels
        if channel.name in needed or recording.find(channel.name)
    ]


def for_sites(blocks: Iterable[Readings], sites: Collection[str]) -> Iterator[Readings]:
    """Keep the rows of `sites`, and refuse a site that has none."""
    recorded: dict[str, None] = {}
    for block in blocks:
        recorded[block.site] = None
        if block.site in sites:
            yield block
    for site in sites:
        if site not in recorded:
            hint = suggest(site, recorded) or f" It has {', '.join(list(recorded)[:10])}."
            raise UserError(f'the recording has no rows of the site "{site}".{hint}')


class RecordingSource(FixedPartitionedSource[Recorded, Any]):
    """Plays blocks that come in site and time order.

    With no `speed`, one site follows another. With one, all play together, each from its own
    start, and after a restart they catch up with where they would have been.
    """

    def __init__(
        self,
        name: str,
        blocks: Callable[[], Iterable[Readings]],
        pipeline: Pipeline,
        speed: float | None = None,
        coded_by: Sequence[Channel] = (),
    ) -> None:
        if speed is not None and not speed > 0:
            raise UserError(f"--speed: expected a number above 0, such as 1 or 10, got {speed}.")
        self._name = name
        self._coded_by = coded_by
        self._blocks = blocks
        self._pipeline = pipeline
        self._speed = None if speed == float("inf") else speed

    def list_parts(self) -> list[str]:
        return [self._name]

    def build_part(
        self, step_id: str, for_part: str, resume_state: Any
    ) -> StatefulSourcePartition[Recorded, Any]:
        state = resume_state or {"until": {}}
        pieces = _pieces(self._blocks(), self._pipeline.step_ns, state["until"])
        pieces = (piece._replace(coded_by=self._coded_by) for piece in pieces)
        if self._speed is None:
            return _AtOnce(pieces, state["until"])
        return _Paced(pieces, self._pipeline, self._speed, state)


def _rows(readings: Readings, rows: slice) -> Readings:
    gone = None if readings.gone is None else readings.gone[:, rows]
    values = readings.values[:, rows]
    return replace(readings, times_ns=readings.times_ns[rows], values=values, gone=gone)


def _before(readings: Readings, tick: int, step_ns: int) -> int:
    """How many rows fall before `tick`."""
    return int(np.searchsorted(to_ticks(readings.times_ns, step_ns), tick))


def _pieces(blocks: Iterable[Readings], step_ns: int, done: dict[str, int]) -> Iterator[Recorded]:
    """Cut blocks between ticks, so that a tick is a position, and skip what is `done`."""
    skip = done.copy()
    held: Readings | None = None
    for block in blocks:
        if block.site in skip:
            block = _rows(block, slice(_before(block, skip[block.site], step_ns), None))
        if not len(block.times_ns):
            continue
        if held is not None and held.site != block.site:
            yield Recorded(held, to_ticks(int(held.times_ns[-1]), step_ns), last=True)
        elif held is not None:
            until = to_ticks(int(block.times_ns[0]), step_ns)
            cut = _before(held, until, step_ns)
            yield Recorded(_rows(held, slice(cut)), until)
            if cut < len(held.times_ns):
                block = _concatenate([_rows(held, slice(cut, None)), block])
        held = block
    if held is not None:
        yield Recorded(held, to_ticks(int(held.times_ns[-1]), step_ns), last=True)


def _concatenate(blocks: Sequence[Readings]) -> Readings:
    gone = [np.zeros(it.values.shape, bool) if it.gone is None else it.gone for it in blocks]
    return replace(
        blocks[0],
        times_ns=np.concatenate([it.times_ns for it in blocks]),
        values=np.concatenate([it.values for it in blocks], axis=1),
        gone=np.concatenate(gone, axis=1),
    )


class _AtOnce(StatefulSourcePartition[Recorded, Any]):
    def __init__(self, pieces: Iterator[Recorded], until: dict[str, int]) -> None:
        self._pieces = pieces
        self._until = until

    def next_batch(self) -> list[Recorded]:
        batch, rows = [], 0
        for piece in self._pieces:
            self._until[piece.readings.site] = _ENDED if piece.last else piece.until
            batch.append(piece)
            rows += len(piece.readings.times_ns)
            if not piece.last or rows >= _SMALL_ROWS:
                break
        if not batch:
            raise StopIteration
        return batch

    def snapshot(self) -> Any:
        return {"until": self._until.copy()}


class _Paced(StatefulSourcePartition[Recorded, Any]):
    def __init__(
        self, pieces: Iterator[Recorded], pipeline: Pipeline, speed: float, state: Any
    ) -> None:
        self._step_ns = pipeline.step_ns
        self._frame_steps = pipeline.frame_ticks * pipeline.features.hop_ticks
        self._ticks_per_s = speed * 1e9 / pipeline.step_ns
        self._until: dict[str, int] = state["until"]
        # Sites come one after another but play together, so their pieces wait on disk.
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._offsets: dict[str, list[int]] = {}
        for piece in pieces:
            self._offsets.setdefault(piece.readings.site, []).insert(0, self._file.tell())
            pickle.dump(piece, self._file, 5)
        self._playing = {site: self._load(site) for site in self._offsets}
        resumed = state.get("speed") == speed
        self._origins: dict[str, int] = state["origins"] if resumed else {}
        """The tick that each site would have been at when playing began."""
        self._clock = {"speed": speed, "began": state["began"] if resumed else time.time()}
        self._began_s = time.monotonic() - max(time.time() - self._clock["began"], 0)

    def next_batch(self) -> list[Recorded]:
        if not self._playing:
            raise StopIteration
        played = int((time.monotonic() - self._began_s) * self._ticks_per_s)
        due = [self._play(site, played) for site in list(self._playing)]
        return [piece for piece in due if piece]

    def snapshot(self) -> Any:
        return {"until": self._until.copy(), "origins": self._origins.copy(), **self._clock}

    def close(self) -> None:
        self._file.close()

    def _load(self, site: str) -> Recorded:
        self._file.seek(self._offsets[site].pop())
        piece: Recorded = pickle.load(self._file)
        return piece

    def _play(self, site: str, played: int) -> Recorded | None:
        piece = self._playing[site]
        times_ns = piece.readings.times_ns
        upcoming = to_ticks(int(times_ns[0]), self._step_ns) if len(times_ns) else piece.until
        tick = self._origins.setdefault(site, upcoming - played) + played
        until = self._until.get(site, upcoming)
        if upcoming - until > max(LONGEST_PAUSE_TICKS, self._frame_steps):
            self._origins[site] += upcoming - until
            tick = upcoming
        else:
            tick -= tick % self._frame_steps
        if tick <= until:
            return None
        if tick >= piece.until + piece.last:
            self._until[site] = _ENDED if piece.last else piece.until
            if piece.last:
                del self._playing[site]
            else:
                self._playing[site] = self._load(site)
            return piece
        cut = _before(piece.readings, tick, self._step_ns)
        self._playing[site] = piece._replace(readings=_rows(piece.readings, slice(cut, None)))
        self._until[site] = tick
        return Recorded(_rows(piece.readings, slice(cut)), tick, False, piece.coded_by)
