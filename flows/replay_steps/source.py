"""A recording as a Bytewax source, as fast as it can be read or at a set speed."""

import pickle
import tempfile
import time
import zlib
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from bytewax.inputs import FixedPartitionedSource, StatefulSourcePartition

from thinwire.bundle.bundle import Part
from thinwire.bundle.pipeline import Pipeline
from thinwire.edge.nodes.device_set import Recorded
from thinwire.operators.blocks import Readings
from thinwire.operators.errors import UserError, suggest
from thinwire.operators.features.channels import Channel
from thinwire.operators.features.spec import needed_channels
from thinwire.operators.features.ticks import to_ticks
from thinwire.recordings.recording import Recording

LONGEST_PAUSE_TICKS = 250
"""At a set speed, a longer gap in the recording is not waited out. Its times stay as they are."""
_ENDED = 2**62
"""The position of a site that release 0.1.0 had played to its end, wherever that was."""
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
    start, and after a restart they catch up with where they would have been. If the `file`
    behind the blocks has grown since, they go on with its new rows. If it has been rewritten, they
    begin again.
    """

    def __init__(
        self,
        name: str,
        blocks: Callable[[], Iterable[Readings]],
        pipeline: Pipeline,
        speed: float | None = None,
        coded_by: Sequence[Channel] = (),
        file: Path | None = None,
    ) -> None:
        if speed is not None and not speed > 0:
            raise UserError(f"--speed: expected a number above 0, such as 1 or 10, got {speed}.")
        self._name = name
        self._file = file
        self._coded_by = coded_by
        self._blocks = blocks
        self._pipeline = pipeline
        self._speed = None if speed == float("inf") else speed

    def list_parts(self) -> list[str]:
        return [self._name]

    def build_part(
        self, step_id: str, for_part: str, resume_state: Any
    ) -> StatefulSourcePartition[Recorded, Any]:
        state = self._still_true(resume_state or {})
        played = _Played(state.get("until", {}), self._pipeline.step_ns, self._identity())
        pieces = _pieces(self._blocks(), self._pipeline.step_ns, played)
        pieces = (piece._replace(coded_by=self._coded_by) for piece in pieces)
        if self._speed is None:
            return _AtOnce(pieces, played)
        return _Paced(pieces, self._pipeline, self._speed, state, played)

    def _identity(self, most_bytes: int = 2**62) -> tuple[int, int] | None:
        """The size and checksum of the file, or of its beginning."""
        if self._file is None:
            return None
        size = checksum = 0
        # A folder of `edge --record` grows at the end of its last file.
        for path in sorted(self._file.iterdir()) if self._file.is_dir() else [self._file]:
            if path.is_file():
                with path.open("rb") as file:
                    while content := file.read(min(1 << 20, most_bytes - size)):
                        size, checksum = size + len(content), zlib.crc32(content, checksum)
        return size, checksum

    def _still_true(self, state: dict[str, Any]) -> dict[str, Any]:
        """Return what of a stored position holds for the file as it is now."""
        step_ns, file = self._pipeline.step_ns, state.get("file")
        if not state or (file and self._identity(file[0]) != file):
            return {}
        until = {site: tick for site, tick in state["until"].items() if tick != _ENDED}
        if (before_ns := state.get("step_ns", step_ns)) != step_ns:
            return {"until": {site: tick * before_ns // step_ns for site, tick in until.items()}}
        if file and self._identity() != file:
            # Rows may have been added for ticks that were played, which only their count shows.
            rows: Counter[str] = Counter()
            for block in self._blocks():
                rows[block.site] += _before(block, until.get(block.site, -_ENDED), step_ns)
            until = {
                site: tick for site, tick in until.items() if rows[site] == state["rows"].get(site)
            }
        origins = {site: tick for site, tick in state.get("origins", {}).items() if site in until}
        return state | {"until": until, "origins": origins}


class _Played:
    """For each site, the tick below which all rows have been played, and how many those are."""

    def __init__(self, until: dict[str, int], step_ns: int, file: tuple[int, int] | None) -> None:
        self.until = until
        self.rows: Counter[str] = Counter()
        self._fixed = {"step_ns": step_ns, "file": file}

    def note(self, piece: Recorded) -> Recorded:
        self.until[piece.readings.site] = piece.until + piece.last
        self.rows[piece.readings.site] += len(piece.readings.times_ns)
        return piece

    def snapshot(self) -> dict[str, Any]:
        return {"until": self.until.copy(), "rows": dict(self.rows), **self._fixed}


def _rows(readings: Readings, rows: slice) -> Readings:
    gone = None if readings.gone is None else readings.gone[:, rows]
    values = readings.values[:, rows]
    return replace(readings, times_ns=readings.times_ns[rows], values=values, gone=gone)


def _before(readings: Readings, tick: int, step_ns: int) -> int:
    """How many rows fall before `tick`."""
    return int(np.searchsorted(to_ticks(readings.times_ns, step_ns), tick))


def _pieces(blocks: Iterable[Readings], step_ns: int, played: _Played) -> Iterator[Recorded]:
    """Cut blocks between ticks, so that a tick is a position, and skip what was `played`."""
    skip = played.until.copy()
    held: Readings | None = None
    for block in blocks:
        if block.site in skip:
            played.rows[block.site] += (first := _before(block, skip[block.site], step_ns))
            block = _rows(block, slice(first, None))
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
    def __init__(self, pieces: Iterator[Recorded], played: _Played) -> None:
        self._pieces = pieces
        self._played = played

    def next_batch(self) -> list[Recorded]:
        batch, rows = [], 0
        for piece in self._pieces:
            batch.append(self._played.note(piece))
            rows += len(piece.readings.times_ns)
            if not piece.last or rows >= _SMALL_ROWS:
                break
        if not batch:
            raise StopIteration
        return batch

    def snapshot(self) -> Any:
        return self._played.snapshot()


class _Paced(StatefulSourcePartition[Recorded, Any]):
    def __init__(
        self,
        pieces: Iterator[Recorded],
        pipeline: Pipeline,
        speed: float,
        state: Any,
        played: _Played,
    ) -> None:
        self._step_ns = pipeline.step_ns
        self._frame_steps = pipeline.frame_ticks * pipeline.features.hop_ticks
        self._ticks_per_s = speed * 1e9 / pipeline.step_ns
        self._played = played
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
        return self._played.snapshot() | {"origins": self._origins.copy(), **self._clock}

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
        until = self._played.until.get(site, upcoming)
        if upcoming - until > max(LONGEST_PAUSE_TICKS, self._frame_steps):
            self._origins[site] += upcoming - until
            tick = upcoming
        else:
            tick -= tick % self._frame_steps
        if tick <= until:
            return None
        if tick >= piece.until + piece.last:
            if piece.last:
                del self._playing[site]
            else:
                self._playing[site] = self._load(site)
            return self._played.note(piece)
        cut = _before(piece.readings, tick, self._step_ns)
        self._playing[site] = piece._replace(readings=_rows(piece.readings, slice(cut, None)))
        begun = Recorded(_rows(piece.readings, slice(cut)), tick, False, piece.coded_by)
        return self._played.note(begun)
