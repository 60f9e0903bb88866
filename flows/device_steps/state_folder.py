"""Opening a process's state, and finding it again after its sites or nodes have changed.

The default folder is named after both lists, so that processes on one machine keep apart. Only
folders that no process is using are touched.
"""

import hashlib
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from os import PathLike
from pathlib import Path
from typing import NamedTuple

from thinwire.bundle.bundle import Bundle
from thinwire.edge.uplink.outbox import Outbox
from thinwire.operators.errors import UserError
from thinwire.runtime.counters import Counters
from thinwire.runtime.lifecycle import STATE_FOLDER
from thinwire.runtime.salvage import open_mended
from thinwire.runtime.store import DiskError, Store
from thinwire.transport.mqtt.connection import MqttBroker
from thinwire.transport.topics import escape, sender_of

FILE = "outbox.db"
_AT_ONCE = 4096

log = logging.getLogger(__name__)


class Served(NamedTuple):
    """What a process ran."""

    sites: Sequence[str]
    nodes: Sequence[str]
    login: str | None
    """A digest of its broker, and of who it was there."""

    def shared_with(self, other: "Served") -> int:
        """How many devices and gateways both ran."""
        return len({*self.sites} & {*other.sites}) * len({*self.nodes} & {*other.nodes})


def state_name(sites: Sequence[str], nodes: Sequence[str]) -> str:
    """Return the name of the folder in which a process keeps its state by default."""
    name = f"edge-{escape(sites[0])[:100]}-{nodes[0]}"
    whole = repr((sorted(sites), sorted(nodes))).encode()
    return f"{name}-{hashlib.sha256(whole).hexdigest()[:8]}"


def login_of(broker: MqttBroker) -> str:
    who = broker.url, broker.credentials.username, broker.credentials.cert
    return hashlib.sha256(repr(who).encode()).hexdigest()


@contextmanager
def open_state(
    named: str | PathLike[str] | None,
    bundle: Bundle,
    served: Served,
    limit_bytes: int,
    counters: Counters,
    close_out: Callable[[Store, Outbox], None],
    *,
    is_damaged: bool,
) -> Iterator[tuple[Store, Outbox]]:
    """Open the folder `named`, or else the default one with all that is left for it in others.

    `close_out` puts all that a store holds into its outbox.
    """
    folder = Path(named or STATE_FOLDER / bundle.pipeline.name / state_name(*served[:2]))
    if (is_new := not folder.exists()) and not named:
        _inherit_folder(folder, bundle, served)
    with closing(open_mended(folder / FILE, counters, is_damaged=is_damaged)) as store:
        outbox = Outbox(store, limit_bytes, counters)
        noted = (list(served.sites), list(served.nodes), served.login)
        if store.get("served") != noted:
            with suppress(DiskError):
                store.put("served", noted)
        if not named:
            _gather_frames(folder, bundle, served, outbox, close_out, is_new=is_new)
        log.info("state is in %s, with %d frames in the outbox", folder, outbox.frames)
        yield store, outbox


def _inherit_folder(folder: Path, bundle: Bundle, served: Served) -> None:
    """Give the name `folder` to the state that has most in common with `served`, if any has."""
    shared = {
        store.path: served.shared_with(_served(store, bundle)) for store in _unused_beside(folder)
    }
    for path in sorted((it for it in shared if it and shared[it]), key=lambda it: -shared[it]):
        with suppress(OSError, UserError), closing(Store(path, wait_s=0)):
            path.parent.rename(folder)
            log.info("carrying on from %s, which has been renamed", path.parent)
            return


def _gather_frames(
    folder: Path,
    bundle: Bundle,
    served: Served,
    outbox: Outbox,
    close_out: Callable[[Store, Outbox], None],
    *,
    is_new: bool,
) -> None:
    """Move into `outbox` the frames that other folders hold, and that may have no other sender.

    A folder that ran some of the same devices is over, and is closed out first. Any other may only
    be pausing, so just a process that `is_new` takes its frames, and only with the same login.
    """
    for store in _unused_beside(folder):
        theirs = _served(store, bundle)
        try:
            other = Outbox(store, 2**62, Counters())
            if is_over := served.shared_with(theirs):
                close_out(store, other)
            if is_over or (is_new and theirs.login == served.login):
                _move(other, outbox)
        except OSError as error:
            log.warning("%s", error)
            continue
        if other.frames:
            log.warning(
                "%s holds %d frames, and no process is sending them. Unless one is about to "
                "start, run `edge` on that folder with --state.",
                store.path and store.path.parent,
                other.frames,
            )


def _move(source: Outbox, target: Outbox) -> None:
    while frames := source.after(None, 0, _AT_ONCE):
        if target.size + sum(frame.size for frame in frames) > target.limit_bytes:
            return
        for frame in frames:
            target.add(frame.topic, [frame.payload])
            source.remove(frame)
        # In this order a crash sends them twice, which does no harm.
        for outbox in (target, source):
            with outbox.saving():
                pass


def _unused_beside(folder: Path) -> Iterator[Store]:
    for path in sorted(folder.parent.glob(f"edge-*/{FILE}")):
        if path.parent != folder:
            try:
                store = Store(path, wait_s=0)
            except (OSError, UserError):
                continue
            with closing(store):
                yield store


def _served(store: Store, bundle: Bundle) -> Served:
    with suppress(OSError):
        if served := store.get("served"):
            return Served(*served)
        # Release 0.1.0 did not write that down, but the names in its state show most of it.
        devices = [name.split("/", 3)[2:] for name in store.names("device/")]
        links = [sender_of(topic) for topic in Outbox(store, 2**62, Counters()).topics()]
        scopes = {scope for scope, _ in devices}
        nodes = [name for name in bundle.parts if bundle.node(name).scope in scopes]
        # A gateway that passes frames on holds them under its children's names.
        nodes += [] if bundle.pipeline.relays else [node for _, node in links]
        return Served([site for _, site in devices] + [site for site, _ in links], nodes, None)
    return Served((), (), None)
