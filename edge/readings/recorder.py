"""`edge --record`: a device's own readings, kept on its disk within a limit.

Delivery comes first. Nothing here waits for the disk or raises once it has started, and the
files give way before the outbox could run short of space.
"""

import gzip
import math
import os
import shutil
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import orjson

from thinwire.operators.blocks import Readings
from thinwire.operators.errors import UserError
from thinwire.operators.features.channels import Channel
from thinwire.recordings.edge_record_format import GONE, SITE, SUFFIX, TIME, UNSEEN
from thinwire.runtime.counters import Counters

DEFAULT_RECORD_BYTES = 256_000_000
KEPT_FREE_BYTES = 64_000_000

_FILES = 16
"""How many files share the limit, and so how finely the oldest readings are deleted."""
_MOST_FILE_BYTES = 4_000_000
_MOST_WAITING_BYTES = 64_000
_WRITE_EVERY_NS = 10**9


class Recorder:
    """Appends to files in `folder` that start with `name`. It leaves all others alone."""

    def __init__(
        self,
        folder: Path,
        name: str,
        limit_bytes: int,
        counters: Counters,
        free_bytes: int = KEPT_FREE_BYTES,
    ) -> None:
        self._folder, self._name, self._counters = folder, name, counters
        self._limit_bytes, self._free_bytes = limit_bytes, free_bytes
        self._file_bytes = min(limit_bytes // _FILES, _MOST_FILE_BYTES)
        try:
            folder.mkdir(0o700, parents=True, exist_ok=True)
            own = sorted(
                (int(number), path.stat().st_size)
                for path in folder.iterdir()
                if (number := path.name.removeprefix(f"{name}-").removesuffix(SUFFIX)).isdecimal()
                and path == self._path(int(number))
            )
        except OSError as error:
            raise UserError(f"--record: cannot use {folder}: {error.strerror}.") from error
        if not os.access(folder, os.W_OK):
            raise UserError(f"--record: cannot write in {folder}. Give a folder that is yours.")
        self._files = deque([number, size] for number, size in own)
        self._size = sum(size for _, size in own)
        self._next_number = own[-1][0] + 1 if own else 1
        self._descriptor: int | None = None
        self._waiting = bytearray()
        self._written_ns = 0

    def hear(
        self, site: str, time_ns: int, values: Mapping[str, Any], channels: Sequence[Channel]
    ) -> None:
        """Keep a live reading."""
        row: dict[str, Any] = {TIME: time_ns, SITE: site}
        for channel in channels:
            value, texts = values.get(channel.name, math.nan), channel.categories
            if value is None:
                row[channel.name] = GONE
            elif not math.isfinite(value):
                if not math.isnan(value):
                    row[channel.name] = str(value)
            elif texts is None:
                row[channel.name] = value
            else:
                row[channel.name] = texts[int(value)] if value < len(texts) else UNSEEN
        self._waiting += orjson.dumps(row, option=orjson.OPT_APPEND_NEWLINE)
        if len(self._waiting) >= min(_MOST_WAITING_BYTES, self._file_bytes):
            self._write()

    def read(self, readings: Readings, channels: Sequence[Channel]) -> None:
        """Keep the rows of a recording that is being played."""
        values: Any = readings.values
        if readings.gone is not None:
            values = np.where(readings.gone, np.array(None), values)
        for time_ns, row in zip(readings.times_ns.tolist(), values.T.tolist(), strict=True):
            named = dict(zip(readings.channels, row, strict=True))
            self.hear(readings.site, time_ns, named, channels)

    def advance(self, monotonic_ns: int) -> None:
        """Write what waits, about once a second."""
        if monotonic_ns - self._written_ns >= _WRITE_EVERY_NS:
            self._written_ns = monotonic_ns
            self._write()

    def give_way(self, beside: Path | None) -> None:
        """Free space for a file that found none, if it is on the same disk."""
        with suppress(OSError):
            if beside and beside.stat().st_dev == self._folder.stat().st_dev:
                self._make_room(0)

    def close(self) -> None:
        self._write()
        self._end_file()

    def _write(self) -> None:
        lines, self._waiting = self._waiting, bytearray()
        if not lines:
            return
        member, rows = gzip.compress(lines, 1), lines.count(b"\n")
        try:
            if lack := self._make_room(len(member)):
                raise OSError(0, lack)
            self._append(member)
        except OSError as error:
            # Whatever followed a torn member could not be read, so the next goes in a new file.
            self._end_file()
            detail = f"{error.strerror}. Free some space, or give --record another disk"
            self._counters.lose("not recorded", str(self._folder), detail, rows)
        else:
            self._counters.counts["readings_recorded"] += rows
        self._counters.levels["recorded_bytes"] = self._size

    def _make_room(self, needed: int) -> str | None:
        """Delete the oldest files until `needed` bytes fit, or else return why they do not."""
        if needed > self._limit_bytes:
            return "one write is larger than --record-mb"
        self._folder.mkdir(0o700, parents=True, exist_ok=True)
        while (
            self._size + needed > self._limit_bytes
            or shutil.disk_usage(self._folder).free < needed + self._free_bytes
        ):
            if not self._files:
                return "the disk is nearly full, and what is left is for the outbox"
            if len(self._files) == 1:
                self._end_file()
            self._path(self._files[0][0]).unlink(missing_ok=True)
            self._size -= self._files.popleft()[1]
            self._counters.counts["recorded_files_deleted"] += 1
        return None

    def _append(self, member: bytes) -> None:
        # Someone who fetches the files may take the open one away too.
        if self._descriptor is not None and (
            self._files[-1][1] >= self._file_bytes or not self._path(self._files[-1][0]).exists()
        ):
            self._end_file()
        if self._descriptor is None:
            number, self._next_number = self._next_number, self._next_number + 1
            flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
            self._descriptor = os.open(self._path(number), flags, 0o600)
            self._files.append([number, 0])
        while member:
            written = os.write(self._descriptor, member)
            self._files[-1][1] += written
            self._size += written
            member = member[written:]

    def _end_file(self) -> None:
        if self._descriptor is not None:
            with suppress(OSError):
                os.close(self._descriptor)
            self._descriptor = None

    def _path(self, number: int) -> Path:
        return self._folder / f"{self._name}-{number:08}{SUFFIX}"
