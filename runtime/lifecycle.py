"""Running a job until it ends or is told to stop."""

import gc
import logging
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any, TypeVar

from bytewax.dataflow import Dataflow
from bytewax.run import cli_main

from thinwire.operators.errors import UserError
from thinwire.operators.live.clocks import Now
from thinwire.runtime.counters import Counters

T = TypeVar("T")

STATE_FOLDER = Path("thinwire-state")
EPOCH = timedelta(seconds=1)
STOP_WITHIN_S = 15.0
AT_ONCE = datetime(1900, 1, 1, tzinfo=UTC)
"""The `next_awake` of every source that Bytewax runs. Any other, even None, is a time on the wall
clock, so a step back of that clock would stop the job for as long."""
_IDLE_S = 0.005

log = logging.getLogger(__name__)
_watched: list[Counters] = []


class Stopped(Exception):
    """The job was told to stop while it waited for a peer."""


def read_clocks() -> Now:
    return Now(time.time_ns(), time.monotonic_ns())


def rest(seconds: float = _IDLE_S) -> None:
    """Pause a job, by default for as long as suits a source whose `next_awake` is `AT_ONCE`.

    Under faketime 0.9.10, with which people rehearse steps of the clock, `time.sleep` raises.
    """
    threading.Event().wait(seconds)


@contextmanager
def seldom_collecting() -> Iterator[None]:
    """Spare a loop that makes many short-lived tuples most of the cycle collector's passes."""
    before = gc.get_threshold()
    gc.set_threshold(10_000, *before[1:])
    try:
        yield
    finally:
        gc.set_threshold(*before)


def run_flow(flow: Dataflow, **settings: Any) -> None:
    """Run a dataflow, and let our own exceptions out from under Bytewax's."""
    try:
        with seldom_collecting():
            cli_main(flow, epoch_interval=EPOCH, **settings)  # type: ignore[no-untyped-call]
    except RuntimeError as error:
        cause = error.__cause__
        while cause is not None:
            if isinstance(cause, UserError | OSError | Stopped | KeyboardInterrupt):
                raise cause from None
            cause = cause.__cause__
        raise


@contextmanager
def watching(counters: Counters) -> Iterator[None]:
    """Let a job's counters decide the exit status, should the job be cut short."""
    _watched.append(counters)
    try:
        yield
    finally:
        _watched.remove(counters)


@contextmanager
def stopping_on_signals() -> Iterator[threading.Event]:
    """Yield an event that SIGTERM and Ctrl-C set. A job that cannot then end is cut short."""
    stop = threading.Event()

    def give_up() -> None:
        if any(it.lost or it.has_unsaved for it in _watched):
            log.error("error: cut short, with data lost or not yet saved. Check the disk")
            os._exit(1)
        # Jobs survive kill -9, so this costs only some repeated work at the next start.
        log.warning("stopping without waiting any longer for peers")
        os._exit(0)

    deadline = threading.Timer(STOP_WITHIN_S, give_up)
    deadline.daemon = True

    def ask_to_stop(*_: object) -> None:
        if not stop.is_set():
            # The handler may interrupt code that holds the event's lock.
            threading.Thread(target=stop.set).start()
            if not deadline.is_alive():
                deadline.start()

    before = {it: signal.signal(it, ask_to_stop) for it in (signal.SIGTERM, signal.SIGINT)}
    try:
        yield stop
    finally:
        deadline.cancel()
        for number, handler in before.items():
            signal.signal(number, handler)


def patiently(connect: Callable[[], T], counters: Counters, stop: threading.Event) -> T:
    """Call `connect` until Kafka can be reached."""
    while True:
        try:
            connected = connect()
        except ConnectionError as error:
            counters.problem("kafka", str(error))
            counters.warn("kafka", f"{error}. Retrying.")
            if stop.wait(1):
                raise Stopped from error
        else:
            counters.problem("kafka", None)
            return connected
