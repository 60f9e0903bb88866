import random

import pytest

from tests.transport.memory import MemoryBroker
from thinwire.edge.rollout.relay import Relay
from thinwire.operators.errors import BadData
from thinwire.transport import pieces

PART = "p/*/a/part/1"


def link(most_bytes):
    return MemoryBroker(most_bytes).connect([], None)


@pytest.mark.parametrize("size", [1, 40, 41, 100, 101, 1000, 1001])
def test_a_share_is_whole_again_after_two_brokers_with_ever_smaller_limits(size):
    share, above, below = random.Random(size).randbytes(size), link(100), link(40)
    relay = Relay(above.endpoint, ["p/*/a/part/+"], 60)
    for piece in pieces.cut(PART, share, above):
        above.publish(*piece)
    above.endpoint.deliver()
    relay.pass_on(below)
    kept = below.endpoint.retained
    whole, topics = pieces.join(PART, kept)
    assert (whole, set(topics)) == (share, set(kept))
    assert {pieces.whole_of(it) for it in topics} == {PART}
    for topic in topics:
        assert pieces.join(PART, kept | {topic: b""})[0] is None


def test_a_share_said_to_be_in_endless_pieces_is_refused():
    count = dict(pieces.cut(PART, bytes(50), link(40)))[PART]
    with pytest.raises(BadData):
        pieces.join(PART, {PART + ".0" * depth: count for depth in range(9)})
    with pytest.raises(BadData):
        pieces.join(PART, {PART: count[:-2] + b"\xff\xff"})
