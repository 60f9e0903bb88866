"""Notices: a device's word that channels which the model needs have never arrived.

A notice travels like a frame. It is a zero byte, which starts no frame, and then JSON.
"""

from typing import NamedTuple

import orjson

from thinwire.operators.errors import BadData

_MARK = b"\0{"
_MOST_NAMED = 32


class Notice(NamedTuple):
    device: str
    never_arrived: list[str]


def is_notice(payload: bytes) -> bool:
    return payload.startswith(_MARK)


def write_notice(notice: Notice) -> bytes:
    named = notice._replace(never_arrived=notice.never_arrived[:_MOST_NAMED])
    return _MARK[:1] + orjson.dumps({"version": 1, **named._asdict()})


def read_notice(payload: bytes) -> Notice:
    try:
        fields = orjson.loads(payload[1:])
        names = [str(name) for name in fields["never_arrived"][:_MOST_NAMED]]
        return Notice(str(fields["device"]), names)
    except (ValueError, KeyError, TypeError) as error:
        raise BadData("malformed", "expected a frame or a notice") from error
