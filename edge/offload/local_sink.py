"""Where a node's own answers go: a file, standard output, a local broker or a function."""

import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from os import PathLike
from queue import SimpleQueue
from typing import IO, Any, TypeAlias

import orjson

from thinwire.operators.errors import UserError
from thinwire.transport.mqtt.connection import MqttBroker, MqttConnection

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
        with _writing(sys.stdout.buffer) as write:
            yield write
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
                with suppress(OSError):  # On a full disk the answers fail too, and say so.
                    file.write(b"\n")
            with _writing(file) as write:
                yield write


@contextmanager
def _writing(file: IO[bytes]) -> Iterator[Sink]:
    """Write on a thread, so that a reader who stalls holds up no reading and no frame."""
    waiting: SimpleQueue[bytes] = SimpleQueue()
    failures: list[OSError] = []

    def drain() -> None:
        while text := waiting.get():
            try:
                # Past any buffer, whose lock a stalled thread would hold at exit.
                while text:
                    text = text[os.write(file.fileno(), text) :]
            except OSError as error:
                failures.append(OSError(f"{error.strerror}. Check where --answers leads"))

    def write(line: Line) -> None:
        if waiting.qsize() >= _MAX_UNSENT:
            raise BlockingIOError("its reader is not keeping up")
        waiting.put(orjson.dumps(line, option=_SPELLING | orjson.OPT_APPEND_NEWLINE))
        if failures:
            raise failures.pop()

    thread = threading.Thread(target=drain, name="thinwire-answers", daemon=True)
    thread.start()
    try:
        yield write
    finally:
        waiting.put(b"")
        thread.join(_CONNECT_S)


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
