"""Children's frames of a bundle that their gateway does not run, kept until it does.

Left with the child, they would hold up the frames behind them. A damaged frame looks the same, so
the room for them is bounded, and past it they do stay with the child.
"""

from collections import deque
from collections.abc import Callable
from typing import Any

from thinwire.edge.nodes.node_set import Frames
from thinwire.runtime.counters import Counters
from thinwire.runtime.store import Store

MOST_FRAMES = 100_000
MOST_BYTES = 64 * 10**6
_AT_ONCE = 256


class WaitingFrames:
    """They are tried again after each start, since only a start brings such a bundle."""

    def __init__(self, store: Store, counters: Counters) -> None:
        self._store, self._counters = store, counters
        self._untried = deque(store.names("waiting/"))
        self._next = int(self._untried[-1].removeprefix("waiting/")) + 1 if self._untried else 0
        self._frames = len(self._untried)
        self._bytes = 0
        """Of those that have been tried."""
        self.unsaved: dict[str, Any] = {}

    def keep(self, frames: Frames) -> list[bytes]:
        """Keep what there is room for, and return that."""
        kept = []
        for payload in frames.payloads:
            if self._frames < MOST_FRAMES and self._bytes + len(payload) <= MOST_BYTES:
                self.unsaved[f"waiting/{self._next:016}"] = (*frames[:3], payload)
                self._next, self._frames = self._next + 1, self._frames + 1
                self._bytes += len(payload)
                kept.append(payload)
        self._report(frames)
        return kept

    def retry(self, take: Callable[[Frames], bool]) -> None:
        """Offer some more of the stored frames, and forget those that are taken."""
        for _ in range(min(len(self._untried), _AT_ONCE)):
            site, node, to, payload = self._store.get(name := self._untried.popleft())
            if take(frames := Frames(site, node, to, [payload])):
                self.unsaved[name] = None
                self._frames -= 1
                self._counters.levels["frames_waiting"] = self._frames
            else:
                self._bytes += len(payload)
                self._report(frames)

    def _report(self, frames: Frames) -> None:
        self._counters.levels["frames_waiting"] = self._frames
        self._counters.warn(
            "waiting frames",
            f"{frames.site}/{frames.node}: its frames are of a bundle that this gateway does not "
            f"run, or damaged. {self._frames:,} wait on disk. Start the gateway with that bundle.",
        )
