"""What the latest complete ticks were made of, in a bounded amount of memory.

A join needs this only to compare a second frame for a closed tick with the first, and to open
such a tick again. Both are rare, so adding is one append, and looking up is a scan.
"""

from typing import Generic, TypeVar

Content = TypeVar("Content")


class LatelyClosed(Generic[Content]):
    """Stretches of ticks by site. The older half is dropped whenever the newer half is full."""

    def __init__(self, limit_bytes: int) -> None:
        self._half_bytes = self._room = limit_bytes // 2
        self._older: dict[str, list[tuple[int, int, Content]]] = {}
        self._newer: dict[str, list[tuple[int, int, Content]]] = {}

    def add(self, site: str, start: int, stop: int, content: Content, size: int) -> None:
        """Remember a stretch that takes about `size` bytes."""
        if self._room < size:
            self._older, self._newer, self._room = self._newer, {}, self._half_bytes
        self._room -= size
        self._newer.setdefault(site, []).append((start, stop, content))

    def overlapping(self, site: str, start: int, stop: int) -> list[tuple[int, int, Content]]:
        """Return the stretches that have any of these ticks, each cut down to them."""
        return [
            (max(first, start), min(end, stop), content)
            for half in (self._older, self._newer)
            for first, end, content in half.get(site, ())
            if first < stop and end > start
        ]
