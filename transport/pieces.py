"""A share of a bundle that is larger than a link carries, as several retained messages.

Its topic then holds only the number of pieces, which are on that topic plus `.0`, `.1` and so on.
A relay to a broker with a still smaller limit may cut a piece again.
"""

from collections.abc import Iterator, Mapping

from thinwire.operators.errors import BadData
from thinwire.transport.link import Link
from thinwire.transport.topics import is_part

MAX_PIECES = 10_000
_COUNT_FOLLOWS = b"\0thinwire pieces\0"
_DEEPEST = 4


def cut(topic: str, payload: bytes, link: Link) -> Iterator[tuple[str, bytes]]:
    """Yield messages that fit `link`. What is no share, or far too large, is left to be refused."""
    size = link.most_bytes(f"{topic}.{MAX_PIECES}")
    if not is_part(topic) or not link.most_bytes(topic) < len(payload) <= size * MAX_PIECES:
        yield topic, payload
        return
    starts = range(0, len(payload), size)
    yield from ((f"{topic}.{number}", payload[at : at + size]) for number, at in enumerate(starts))
    yield topic, _COUNT_FOLLOWS + len(starts).to_bytes(2)


def whole_of(topic: str) -> str:
    """Return the topic of the message of which `topic` may be a piece."""
    return topic.partition(".")[0]


def join(topic: str, arrived: Mapping[str, bytes]) -> tuple[bytes | None, list[str]]:
    """Return a message if all of it has arrived, and the topics that it is known to be on."""
    topics, waiting, pieces = [], [topic], []
    while waiting:
        topics.append(own := waiting.pop())
        payload = arrived.get(own, b"")
        if payload.startswith(_COUNT_FOLLOWS):
            count = int.from_bytes(payload[len(_COUNT_FOLLOWS) :][:2])
            if len(topics) + len(waiting) + count > 2 * MAX_PIECES or own.count(".") == _DEEPEST:
                raise BadData("altered update", "it is said to be in too many pieces")
            waiting += [f"{own}.{number}" for number in reversed(range(count))]
        else:
            pieces.append(payload)
    return b"".join(pieces) if all(pieces) else None, topics
