"""What a live node measures for its offload policy: its link, its load and its battery."""

import math
import os
import time
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, TypeAlias

import orjson

from thinwire.operators.errors import UserError, suggest
from thinwire.operators.offload.policy import Signals
from thinwire.runtime.counters import Counters

Hook: TypeAlias = Callable[[], Mapping[str, Any]] | str | PathLike[str] | None
"""A function, or a JSON file, that gives some of the fields of `Signals`."""

POWER_SUPPLIES = Path("/sys/class/power_supply")
_READ_EVERY_S = 1.0
_SMOOTHING = 0.5
_SIZES_KEPT = 16


class LinkGauge:
    """Judges a link by receipts, by the cloud's answers and by the growth of the outbox."""

    def __init__(self, receipts_s: float) -> None:
        self._receipts_s = receipts_s
        self._sizes: deque[int] = deque(maxlen=_SIZES_KEPT)
        self._receipt_s: float | None = None
        self.signals = Signals()

    def note_receipt(self, now_s: float, waited_s: float, confirmed: int, left: int) -> None:
        """Take a receipt of `confirmed` bytes, the oldest sent `waited_s` ago. Some are `left`."""
        # The far end gathers identities for a fixed time from the first, unless many come.
        if waited_s >= self._receipts_s:
            self.note_round_trip(waited_s - self._receipts_s)
        self._sizes.append(left)
        backlog, before = left - min(self._sizes), self.signals
        since_s = now_s - (self._receipt_s or now_s - waited_s)
        carried = confirmed / 125 / max(since_s, 1e-3)
        # Only a link that falls behind shows its rate. One that keeps up may be any faster.
        behind = backlog > confirmed
        kbit_s = carried if behind else max(carried, before.kbit_s, Signals().kbit_s)
        self._receipt_s = now_s
        self.signals = before._replace(kbit_s=kbit_s, backlog_bytes=backlog)

    def note_round_trip(self, seconds: float) -> None:
        before_s = self.signals.round_trip_s
        self.signals = self.signals._replace(
            round_trip_s=before_s + _SMOOTHING * (seconds - before_s)
        )


class SystemGauge:
    """Reads the load and the battery, and then whatever a hook knows better."""

    def __init__(self, hook: Hook, counters: Counters) -> None:
        self._hook = partial(_read_json, Path(hook)) if isinstance(hook, str | PathLike) else hook
        self._counters = counters
        self._read_s = time.monotonic()
        try:
            self._known = self._read()
        except (OSError, ValueError) as error:
            raise UserError(f"--signals: {error}") from error

    def known(self) -> dict[str, Any]:
        """Return the fields of `Signals` that it has. If the hook fails, they stay as they were."""
        if (now_s := time.monotonic()) - self._read_s >= _READ_EVERY_S:
            self._read_s = now_s
            try:
                self._known = self._read()
            except Exception as error:  # A hook may raise anything, and must not stop the node.
                self._counters.set_aside("signals", "hook", str(error))
        return self._known

    def _read(self) -> dict[str, Any]:
        known = {"battery": battery(), "load": 0.0}
        with suppress(OSError, AttributeError):
            known["load"] = os.getloadavg()[0] / (os.cpu_count() or 1)
        given = self._hook() if self._hook else {}
        if not isinstance(given, Mapping):
            raise ValueError('expected an object such as {"battery": 0.4}.')
        for name, value in given.items():
            if name not in Signals._fields:
                hint = suggest(name, Signals._fields) or f" There are {', '.join(Signals._fields)}."
                raise ValueError(f'there is no signal "{name}".{hint}')
            most = 1 if name in ("up", "battery") else math.inf
            if not isinstance(value, int | float) or not 0 <= value <= most:
                raise ValueError(f"expected {name} from 0 to {most}, got {value!r}.")
        return known | dict(given)


def battery(supplies: Path = POWER_SUPPLIES) -> float:
    """Return the charge of the emptiest battery that the system is running on, or 1."""
    charges = [1.0]
    for supply in supplies.glob("*"):
        with suppress(OSError, ValueError):
            scope = supply / "scope"
            peripheral = scope.exists() and scope.read_text().strip() == "Device"
            if not peripheral and (supply / "status").read_text().strip() == "Discharging":
                charges.append(int((supply / "capacity").read_text()) / 100)
    return min(charges)


def _read_json(path: Path) -> Any:
    return orjson.loads(path.read_bytes())
