"""What becomes of a process's state when it starts with another bundle, or other nodes.

The state holds the share of the bundle that made it. So what ran before can run on as a *former*
node set, under a label of its own. Its devices read on until the windows of their successors are
full, and stop at the tick where those begin. Its gateways go on merging the frames of their bundle.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from thinwire.bundle import archive
from thinwire.bundle.bundle import Bundle
from thinwire.edge.nodes.device import Reached
from thinwire.edge.nodes.device_set import stored_sites
from thinwire.edge.nodes.node_set import NodeSet
from thinwire.operators.live.clocks import Now
from thinwire.runtime.counters import Counters
from thinwire.runtime.store import Store

GATEWAYS_KEPT = 4
"""For how many earlier bundles a gateway still merges late frames."""

Shares = Mapping[str, bytes]
"""For each node, the part of a bundle that it runs."""


@dataclass
class Former:
    """A node set from before a restart."""

    node_set: NodeSet
    ends: dict[str, int | None]
    """The sites that it still reads, each with its successor's first tick once that is known."""


class Restarts:
    """Compares what a process is asked to run with what its state was made by."""

    def __init__(
        self,
        base: Bundle,
        nodes: Sequence[str],
        store: Store,
        counters: Counters,
        make: Callable[[Shares, int, str], NodeSet],
    ) -> None:
        """`make` builds a node set from its shares, generation and label."""
        self._store, self._make = store, make
        self.formers = [
            Former(make(store.get(f"shares/{label}"), generation, label), ends)
            for generation, label, ends in store.get("formers") or ()
            if f"shares/{label}" in store.names("shares/")
        ]
        """The newest first."""
        self.unsaved: dict[str, Any] = {}
        self._edition: int = 0
        self._nodes_edition: int = 0
        if store.path is None:
            return
        identity = _identity(base, nodes)
        before = store.get("runs") or self._from_first_release(base, nodes, counters)
        was, self._edition, self._nodes_edition = before
        if was not in (None, identity):
            label = self.label(0)
            if shares := self.unsaved.get(f"shares/{label}") or store.get(f"shares/{label}"):
                self.add(shares, 0, label)
            self._edition += 1
        if was != identity:
            self.unsaved[f"shares/{self.label(0)}"] = {it: base.to_bytes(it) for it in nodes}
            self.unsaved["runs"] = (identity, self._edition, self._nodes_edition)
        self._identity = identity

    def label(self, generation: int) -> str:
        """Return the name under which the current node set of a generation keeps its state."""
        edition = self._nodes_edition if generation else self._edition
        return f"{generation}.{edition}" if edition else str(generation)

    def add(self, shares: Shares, generation: int, label: str) -> None:
        """Keep a node set running as a former one, at the sites where it had not been left."""
        node_set = self._make(shares, generation, label)
        sites = [
            site
            for site in sorted(stored_sites(self._store, label))
            if generation in (self._store.get(f"generations/{site}") or [0])
        ]
        self.formers.insert(0, Former(node_set, dict.fromkeys(sites)))
        self.unsaved[f"shares/{label}"] = dict(shares)
        self._note()

    def drop_rollouts(self, delivered: Mapping[int, Shares]) -> None:
        """Make former node sets of the rollouts that were delivered for other nodes."""
        for generation, shares in delivered.items():
            self.add(shares, generation, self.label(generation))
        self._nodes_edition += 1
        self.unsaved["runs"] = (self._identity, self._edition, self._nodes_edition)

    def start(self, heir: NodeSet, sites: Collection[str], now: Now) -> None:
        """Wake the former devices. `heir` follows them at `sites`, and the rest close at once."""
        for former in self.formers:
            old = former.node_set
            can_follow = not old.generation and _grid(old.bundle) == _grid(heir.bundle)
            for site, end in list(former.ends.items()):
                old.devices.wake([site], now)
                old.devices.dismiss(site, keep=heir.nodes if can_follow and site in sites else ())
                if not old.devices.is_reading(site):
                    del former.ends[site]
                    self._note()
                elif end is not None:
                    old.devices.end_at(site, end)
                elif reached := old.devices.heard_to(site, now):
                    self._hand_over(former, heir, site, reached, now)

    def note_recorded(self, heir: NodeSet, site: str, step: int, now: Now) -> None:
        """A recording shows where it goes on only with its next rows, which begin at `step`."""
        for former in self.formers:
            if former.ends.get(site, 0) is None:
                self._hand_over(former, heir, site, Reached(step, live=False), now)

    def advance(self, heir: NodeSet) -> None:
        """Stop the former devices whose successors have begun."""
        for former in self.formers:
            for site, end in list(former.ends.items()):
                old = former.node_set.devices
                if end is not None and (began := heir.devices.began(site)) is not None:
                    end = min(end, began)
                # If the readings have ended, there may be more after the next start.
                if end is not None and old.is_reading(site) and old.retire(site, end):
                    del former.ends[site]
                    self._note()

    def saved(self) -> None:
        """Note a commit, and let go of the node sets that have no more use."""
        self.unsaved.clear()
        for place, former in reversed(list(enumerate(self.formers))):
            old = former.node_set
            is_waiting = any(it.is_waiting for it in old.gateways.values())
            if not (former.ends or is_waiting or (old.gateways and place < GATEWAYS_KEPT)):
                del self.formers[place]
                names = [f"shares/{old.label}", *self._store.names(f"device/{old.label}/")]
                self.unsaved |= dict.fromkeys(names)
                self._note()

    def _hand_over(
        self, former: Former, heir: NodeSet, site: str, reached: Reached, now: Now
    ) -> None:
        end = heir.devices.take_over(former.node_set.devices, site, reached, now)
        if end is None:
            former.node_set.devices.dismiss(site)
            del former.ends[site]
        else:
            former.ends[site] = end
        self._note()

    def _note(self) -> None:
        self.unsaved["formers"] = [
            (it.node_set.generation, it.node_set.label, it.ends) for it in self.formers
        ]

    def _from_first_release(
        self, base: Bundle, nodes: Sequence[str], counters: Counters
    ) -> tuple[str | None, int, int]:
        """Release 0.1.0 stored no shares, so only nodes that `base` still has can go on."""
        store = self._store
        held = {name: name.split("/")[2] for name in store.names("device/0/")}
        waiting = {
            scope.split("/")[1]: ticks
            for scope, _, ticks in store.waiting_ticks()
            if scope.startswith("0/")
        }
        scopes = {*held.values(), *waiting}
        if scopes <= {_scope(base, name) for name in nodes}:
            return None, 0, 0
        known = {_scope(base, name): name for name in base.parts}
        lost = sum(ticks for scope, ticks in waiting.items() if scope not in known)
        for name, scope in held.items():
            if scope not in known:
                state = store.get(name)
                unsent = state["framer"][0]
                lost += len(state["intake"]["rows"]) + (unsent[1] - unsent[0] if unsent else 0)
                self.unsaved[name] = None
        if lost:
            detail = (
                "these ticks were waiting in state from release 0.1.0, and need the bundle that "
                "it ran. Elsewhere, start this release once with that bundle before changing it"
            )
            counters.lose("other bundle", str(store.path), detail, lost)
        ran = [name for scope, name in known.items() if scope in scopes]
        if set(ran) <= set(nodes):
            return None, 0, 0
        self.unsaved["shares/0"] = {name: base.to_bytes(name) for name in ran}
        return "other nodes", 0, 0


def _scope(bundle: Bundle, name: str) -> str:
    is_top = name == bundle.pipeline.offload.node
    return (bundle.inputs[0] if is_top else bundle.node(name)).scope


def _grid(bundle: Bundle) -> tuple[int, int, int]:
    return bundle.pipeline.step_ns, bundle.pipeline.hop_ns, bundle.pipeline.time_ns(0)


def _identity(bundle: Bundle, nodes: Sequence[str]) -> str:
    """A digest of all that gives meaning to the state of some nodes."""
    pipeline = bundle.pipeline
    own = [
        [name, pipeline.devices[name].parent, _scope(bundle, name), bundle.parts[name].channels]
        for name in sorted(nodes)
    ]
    return archive.digest([pipeline.step_ns, bool(pipeline.heartbeat_ticks), own]).hex()
