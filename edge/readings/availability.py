"""Availability topics: a sensor's channels are missing for as long as it is offline."""

from collections.abc import Iterable

from thinwire.edge.readings.formats import decode
from thinwire.edge.readings.mapping import BARE_FIELD
from thinwire.operators.errors import BadData
from thinwire.recordings.rules.json_fields import ItemKeys
from thinwire.recordings.rules.values import FALSE, GONE, TRUE, as_text

Values = dict[str, float | None]

_ONLINE = TRUE | {"online", "available", "connected", "ready", "1"}
_OFFLINE = FALSE | GONE | {"disconnected", "lost", "0"}


def is_online(topic: str, payload: bytes) -> bool | None:
    """Read an availability message. An empty one only clears the broker's copy."""
    if not payload.strip():
        return None
    for record in decode(payload, "", ItemKeys()):
        for name in (BARE_FIELD, "state", "status", "online"):
            word = as_text(record.fields.get(name)).strip().lower()
            if word in _ONLINE or word in _OFFLINE:
                return word in _ONLINE
    raise BadData("availability", f"{topic}: expected online or offline, got {payload[:60]!r}")


class Presence:
    """Whether one sensor of one site is online, and the state that it last reported."""

    def __init__(
        self, channels: Iterable[str], lasting: frozenset[str], shared: "Presence | None"
    ) -> None:
        """`shared` has the news that came for every site, before this one was heard from."""
        self._channels = list(channels)
        self._lasting = lasting.intersection(self._channels)
        self._offline: set[str] = set(shared._offline) if shared else set()
        self._state: Values = {}

    def announce(self, topic: str, online: bool) -> Values:
        """Return what changes. A sensor that reports on change comes back with its old state."""
        if not online:
            self._offline.add(topic)
            return dict.fromkeys(self._channels)
        returns = self._offline == {topic}
        self._offline.discard(topic)
        return self._state.copy() if returns else {}

    def report(self, values: Values, retained: bool) -> bool:
        """Note a sensor's values, and say whether they count now. Fresh ones prove it alive."""
        for channel in self._lasting.intersection(values):
            if values[channel] == values[channel]:
                self._state[channel] = values[channel]
        if not retained:
            self._offline.clear()
        return not self._offline
