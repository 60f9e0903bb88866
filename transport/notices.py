"""Notices: a device's word that channels have never arrived, or a gateway's that frames conflict.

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
    conflicts: int = 0
    """How many of the device's frames its gateway has found to conflict, since it last said."""
    number: int = 0
    """Tells such notices apart, so that one which is delivered twice counts once."""


def is_notice(payload: bytes) -> bool:
    return payload.startswith(_MARK)


def write_notice(notice: Notice) -> bytes:
    named = notice._replace(never_arrived=notice.never_arrived[:_MOST_NAMED])
    fields = {key: value for key, value in named._asdict().items() if value != 0}
    return _MARK[:1] + orjson.dumps({"version": 1, **fields})


def read_notice(payload: bytes) -> Notice:
    try:
        fields = orjson.loads(payload[1:])
        names = [str(name) for name in fields["never_arrived"][:_MOST_NAMED]]
        conflicts, number = (int(fields.get(key, 0)) for key in ("conflicts", "number"))
        return Notice(str(fields["device"]), names, conflicts, number)
    except (ValueError, KeyError, TypeError) as error:
        raise BadData("malformed", "expected a frame or a notice") from error
