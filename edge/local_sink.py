"""Where a node's own answers go: a file, standard output, a local broker or a function."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from os import PathLike
from typing import IO, Any, TypeAlias

import orjson

from thinwire.edge.mqtt import MqttBroker, MqttConnection
from thinwire.operators.errors import UserError

Line: TypeAlias = dict[str, Any]
"""The fields of one prediction."""
Sink: TypeAlias = Callable[[Line], object]
SinkLike: TypeAlias = Sink | str | PathLike[str] | None

_MAX_UNSENT = 10_000
_CONNECT_S = 2.0
_SPELLING = orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_UTC_Z


@contextmanager
def open_sink(target: SinkLike, prefix: str) -> Iterator[Sink | None]:
    """Yield what takes each answer. A broker's login is in the variables that start `prefix`."""
    if target is None or callable(target):
        yield target
    elif target == "-":
        yield _writing(sys.stdout.buffer)
    elif isinstance(target, str) and "://" in target:
        with _publishing(target, prefix) as publish:
            yield publish
    else:
        try:
            file = open(target, "a+b", buffering=0)  # noqa: SIM115
        except OSError as error:
            raise UserError(f"--answers: {target}: {error.strerror}.") from error
        with file:
            # A power cut may have left half a line, which must not swallow the next.
            if (size := os.fstat(file.fileno()).st_size) and os.pread(
                file.fileno(), 1, size - 1
            ) != b"\n":
                file.write(b"\n")
            yield _writing(file)


def _writing(file: IO[bytes]) -> Sink:
    def write(line: Line) -> None:
        file.write(orjson.dumps(line, option=_SPELLING | orjson.OPT_APPEND_NEWLINE))
        file.flush()

    return write


@contextmanager
def _publishing(url: str, prefix: str) -> Iterator[Sink]:
    scheme, _, rest = url.partition("://")
    address, _, topic = rest.partition("/")
    broker = MqttBroker.from_url(f"{scheme}://{address}", prefix)
    if not topic or set("+#\0") & set(topic):
        raise UserError(f"--answers: expected a topic with no + or #, as in {broker.url}/answers.")
    with MqttConnection(broker) as connection:
        if not connection.wait_connected(_CONNECT_S) and connection.refusal:
            raise UserError(connection.refusal)

        def publish(line: Line) -> None:
            payload = orjson.dumps(line, option=_SPELLING)
            sent = connection.unsent < _MAX_UNSENT and connection.publish(topic, payload, 1)
            if not sent or connection.refusal:
                raise ConnectionError(connection.trouble or f"{broker.url} is not keeping up")

        yield publish
