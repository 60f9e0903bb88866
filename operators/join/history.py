"""What a head that looks back needs: each tick's partials with those of the ticks before it.

The head starts afresh for every tick, and a tick that nobody reported counts as silent. So a
prediction depends only on its own window, and whatever changes one tick revises every reported
tick whose window holds it.

Ticks are kept in pages. A page that is complete, between two that are, can never be needed
again and is deleted, so only the surroundings of gaps stay in the store. A tick with an era may
yet be superseded, so it counts as a gap.
"""

import marshal
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from thinwire.operators.blocks import IN_DOUBT, Bools, Evidence, Ints, Partials, Run
from thinwire.operators.join.join import Joined, stack
from thinwire.operators.join.lacking import stack_lacking
from thinwire.operators.join.revisions import corrections
from thinwire.operators.join.storage import MARSHAL_VERSION, Changes, Entry, JoinStore

_UNREPORTED = -1


def lagged(
    stacked: Partials, silence: Partials, sites: Ints, ticks: Ints, look_back: int
) -> Partials:
    """Stack on each row the `look_back - 1` ticks before it, for rows in site and tick order."""
    if look_back == 1:
        return stacked
    # Lay the rows out with gaps of silence, none longer than matters.
    steps = np.where(np.diff(sites) == 0, np.minimum(np.diff(ticks), look_back), look_back)
    places = look_back - 1 + np.concatenate([[0], np.cumsum(steps)])[: len(ticks)]
    line = silence.repeat(places.max(initial=0) + 1, axis=1)
    line[:, places] = stacked
    return np.concatenate([line[:, places - lag] for lag in reversed(range(look_back))])


@dataclass(slots=True)
class _Page:
    partials: Partials
    evidence: NDArray[np.int8]
    """(devices, ticks)."""
    complete_neighbours: int = 0
    eras: Ints | None = None
    """For each tick. None while all are 0."""
    lacking: Bools | None = None
    """(channels, ticks). None while no channel was lacking."""

    @property
    def complete(self) -> bool:
        return self.eras is None and bool(self.evidence.min() >= Evidence.ABSENT)


class History:
    """Follows a `Join`, and is saved in the same way."""

    def __init__(
        self,
        silence: Partials,
        devices: int,
        look_back: int,
        join_store: JoinStore,
        channel_counts: Sequence[int] = (),
    ) -> None:
        self._channel_counts = channel_counts
        self._silence = silence
        self._devices = devices
        self._look_back = look_back
        self._size = max(look_back, 64)
        self._join_store = join_store
        self._pages: dict[tuple[str, int], _Page] = {}
        self._recalled: list[Entry] = []

    def windows(
        self,
        joined: list[Joined],
        closed: Callable[[str, int, int], Iterable[Joined]] = lambda site, start, stop: (),
    ) -> list[Joined]:
        """Take joined ticks, and return every tick that they bear on, with its window.

        `closed` is the join's. A correction may need ticks whose pages have been deleted.
        """
        spans: dict[str, list[tuple[int, int]]] = {}
        for stretch in sorted(joined, key=lambda it: it.start):
            site_spans = spans.setdefault(stretch.site, [])
            start, stop = stretch.start, stretch.stop + self._look_back - 1
            if site_spans and start <= site_spans[-1][1]:
                earlier = site_spans.pop()
                start, stop = earlier[0], max(stop, earlier[1])
            site_spans.append((start, stop))
        for stretch in joined:
            self._write(stretch)
        reach = self._look_back - 1
        for site, start, stop, _, _ in (it for it in joined if corrections(it.era)):
            for around in closed(site, start - reach, stop + reach):
                self._write(around, if_deleted=True)
        return [it for site in spans for span in spans[site] for it in self._read(site, *span)]

    def changes(self) -> Changes:
        added = []
        for (site, number), page in self._pages.items():
            if page.complete_neighbours < 2 and page.evidence.max() > _UNREPORTED:
                flat = (page.partials.tobytes(), page.evidence.tobytes(), page.complete_neighbours)
                eras = None if page.eras is None else page.eras.tolist()
                lacking = None if page.lacking is None else page.lacking.tobytes()
                rare = (eras, lacking) if eras or lacking else ()
                content = marshal.dumps((*flat, *rare), MARSHAL_VERSION)
                added.append(Entry(site, 2 * number, 2 * number, None, content))
        return Changes(self._recalled.copy(), added)

    def forget(self) -> None:
        self._pages.clear()
        self._recalled.clear()

    def _page(self, site: str, number: int) -> _Page:
        if (page := self._pages.get((site, number))) is None:
            page = self._pages[site, number] = _Page(
                self._silence.repeat(self._size, axis=1),
                np.full((self._devices, self._size), _UNREPORTED, np.int8),
            )
            for entry in self._join_store.touching(site, 2 * number, 2 * number):
                self._recalled.append(entry)
                flat = marshal.loads(entry.content or b"")
                partials, evidence, page.complete_neighbours, *rare = flat
                eras, lacking = rare or (None, None)
                page.eras = np.array(eras) if eras else None
                if lacking:
                    page.lacking = np.frombuffer(lacking, bool).reshape(-1, self._size).copy()
                page.partials.ravel()[:] = np.frombuffer(partials, page.partials.dtype)
                page.evidence.ravel()[:] = np.frombuffer(evidence, np.int8)
        return page

    def _write(self, stretch: Joined, *, if_deleted: bool = False) -> None:
        site, start, stop, size = stretch.site, stretch.start, stretch.stop, self._size
        _, partials = stack([stretch])
        lacking = stack_lacking([stretch], self._channel_counts)
        for number in range(start // size, (stop - 1) // size + 1):
            page, base = self._page(site, number), number * size
            first, end = max(start, base), min(stop, base + size)
            own = slice(first - base, end - base)
            reported = page.evidence[0, own] != _UNREPORTED
            if if_deleted and reported.all():
                continue
            counted = if_deleted or (reported.all() and page.complete)
            page.partials[:, own] = partials[:, first - start : end - start]
            page.evidence[:, own] = np.array([*stretch.evidence])[:, None]
            if lacking is not None and page.lacking is None:
                page.lacking = np.zeros((len(lacking), size), bool)
            if page.lacking is not None:
                page.lacking[:, own] = (
                    False if lacking is None else lacking[:, first - start : end - start]
                )
            if era := stretch.era:
                page.eras = np.zeros(size, np.int64) if page.eras is None else page.eras
                page.eras[own], page.complete_neighbours = era, 0
            if page.complete and not counted:
                for neighbour in (self._page(site, number - 1), self._page(site, number + 1)):
                    if neighbour.complete:
                        neighbour.complete_neighbours += 1
                        page.complete_neighbours += 1

    def _read(self, site: str, start: int, stop: int) -> Iterator[Joined]:
        look_back, size = self._look_back, self._size
        first = start - look_back + 1
        pages = [
            self._page(site, number) for number in range(first // size, (stop - 1) // size + 1)
        ]
        span = slice(first % size, first % size + stop - first)
        partials = np.concatenate([page.partials for page in pages], axis=1)[:, span]
        evidence = np.concatenate([page.evidence for page in pages], axis=1)[:, span]
        seen = sliding_window_view(evidence, look_back, axis=1)
        # A device was missing if any reported tick of the window lacked it.
        lacked = ((seen == Evidence.SILENT) | (seen == Evidence.ABSENT)).any(axis=2)
        assumed = np.where(
            (seen == Evidence.ASSUMED).any(axis=2), Evidence.ASSUMED, Evidence.PRESENT
        )
        verdicts = np.where(lacked, Evidence.SILENT, assumed).astype(np.uint8)
        # What the verdicts do not already show of the evidence that the window lacks.
        present = Evidence.PRESENT.value
        shortfalls = (present - seen).sum(axis=(0, 2)) - (present - verdicts).sum(0, np.int64)
        reported = seen[0, :, -1] != _UNREPORTED
        windows = np.concatenate(
            [partials[:, lag : lag + stop - start] for lag in range(look_back)]
        )
        eras = np.zeros(stop - start, np.int64)
        if any(page.eras is not None for page in pages):
            line = [np.zeros(size, np.int64) if it.eras is None else it.eras for it in pages]
            within = sliding_window_view(np.concatenate(line)[span], look_back)
            # As `joint_era`, for each window.
            eras = np.maximum(within - IN_DOUBT, 0).sum(axis=1) + IN_DOUBT * within.any(axis=1)
        lacking = self._lacking(pages, span)
        kinds = np.concatenate([verdicts, [shortfalls, reported, eras]])
        breaks = np.flatnonzero((kinds[:, 1:] != kinds[:, :-1]).any(axis=0)) + 1
        for at, end in pairwise([0, *breaks.tolist(), stop - start]):
            if reported[at]:
                run = Run(start + at, start + end, windows[:, at:end], verdicts[:, at].tobytes())
                own = None if lacking is None else lacking[:, at:end]
                run = run._replace(era=int(eras[at]), lacking=own)
                yield Joined(site, run.start, run.stop, [run], int(shortfalls[at]))

    def _lacking(self, pages: list[_Page], span: slice) -> Bools | None:
        """As with devices, a channel was lacking if any tick of the window lacked it."""
        if all(page.lacking is None for page in pages):
            return None
        none = np.zeros((sum(self._channel_counts), self._size), bool)
        line = np.concatenate([none if it.lacking is None else it.lacking for it in pages], axis=1)
        return np.asarray(sliding_window_view(line[:, span], self._look_back, axis=1).any(axis=2))
