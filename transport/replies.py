"""Replies: the cloud's answer to an offloaded tick, on its way back to the node.

A reply is a version byte, the bundle's id (6 bytes), the tick (64 bits), the revision (32 bits),
the class (16 bits) and each class's probability (float32), all little-endian.
"""

import struct
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from thinwire.operators.errors import BadData

VERSION = 1
_HEAD = struct.Struct("<B6sqIH")


class Reply(NamedTuple):
    bundle_id: str
    tick: int
    revision: int
    choice: int
    chances: NDArray[np.floating[Any]]


def reply_bytes(classes: int) -> int:
    return _HEAD.size + 4 * classes


def write_reply(reply: Reply) -> bytes:
    head = _HEAD.pack(VERSION, bytes.fromhex(reply.bundle_id), *reply[1:4])
    return head + reply.chances.astype("<f4").tobytes()


def read_reply(payload: bytes) -> Reply:
    if len(payload) < _HEAD.size or payload[0] != VERSION or (len(payload) - _HEAD.size) % 4:
        raise BadData("reply", f"expected a reply of version {VERSION}")
    _, bundle_id, tick, revision, choice = _HEAD.unpack_from(payload)
    chances = np.frombuffer(payload, "<f4", offset=_HEAD.size)
    return Reply(bundle_id.hex(), tick, revision, choice, chances)
