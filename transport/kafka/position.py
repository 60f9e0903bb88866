"""How far a partition has been read, in a form that shows whether Kafka still agrees.

An offset alone does not: after a restore from a backup, or the loss of a log's end, Kafka gives
the same offsets to other records, even under the same topic id and leader epoch.
"""

from typing import Any, NamedTuple
from zlib import crc32

_MOST_MARKS = 96

Mark = tuple[int, int]
"""A record's offset and checksum."""


class Position(NamedTuple):
    topic_id: str | None
    """None for whichever topic now has the name."""
    offset: int
    """Of the next record."""
    marks: tuple[Mark, ...] = ()
    """Of the last record, and of earlier ones at ever wider distances, the oldest first."""

    def after(self, record: Any) -> "Position":
        marks = (*self.marks, mark_of(record))
        if len(marks) > _MOST_MARKS:
            marks = _thinned(marks)
        return Position(self.topic_id, record.offset + 1, marks)

    def before(self, offset: int, start: int) -> "Position":
        """Go back to the last mark below `offset`, or else to the partition's `start`."""
        marks = tuple(it for it in self.marks if start <= it[0] < offset)
        return Position(self.topic_id, marks[-1][0] + 1 if marks else start, marks)


def mark_of(record: Any) -> Mark:
    return record.offset, crc32(record.value or b"", crc32(record.key or b"", record.timestamp))


def _thinned(marks: tuple[Mark, ...]) -> tuple[Mark, ...]:
    """Keep enough marks that going back never reads much more than twice what was lost."""
    newest, kept = marks[-1][0], [marks[-1]]
    for mark, older in zip(marks[-2:0:-1], marks[-3::-1], strict=True):
        if kept[-1][0] - older[0] > newest - kept[-1][0]:
            kept.append(mark)
    return (marks[0], *reversed(kept))
