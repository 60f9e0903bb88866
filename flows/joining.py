"""The cloud's join for one edition of the model, with the history that its head may need."""

import numpy as np

from thinwire.bundle.bundle import Bundle
from thinwire.edge.store import DiskShelf, Store
from thinwire.flows.catalogue import Edition
from thinwire.operators.history import History
from thinwire.operators.join import Join, Joined, Timing, silent_run
from thinwire.operators.shelved import Changes


class Joining:
    """A join and its shelves."""

    def __init__(self, edition: Edition, bundle: Bundle, wait_s: float, store: Store) -> None:
        pipeline, scope = bundle.pipeline, "{}/{}".format(*edition)
        lease_ticks = pipeline.quiet_ns // pipeline.hop_ns if pipeline.heartbeat_ticks else 0
        self.shelf = DiskShelf(store, scope)
        self.join = Join(
            [silent_run(node.silence, len(node.devices)) for node in bundle.inputs],
            Timing(wait_s, pipeline.hop_ns / 1e9, lease_ticks),
            self.shelf,
        )
        self._history_shelf = DiskShelf(store, f"{scope}/history")
        self._history = None
        if (look_back := bundle.cloud.look_back) > 1:
            silence = np.concatenate([node.silence for node in bundle.inputs])
            self._history = History(silence, len(bundle.devices), look_back, self._history_shelf)

    def take(self) -> list[Joined]:
        """Return what is ready for the head."""
        joined = self.join.take()
        return self._history.windows(joined) if self._history and joined else joined

    def changes(self) -> list[tuple[DiskShelf, Changes]]:
        """Return what brings the shelves up to date, and let go of it."""
        changes = [(self.shelf, self.join.changes())]
        self.join.forget()
        if self._history:
            changes.append((self._history_shelf, self._history.changes()))
            self._history.forget()
        return [(shelf, it) for shelf, it in changes if it.added or it.removed]
