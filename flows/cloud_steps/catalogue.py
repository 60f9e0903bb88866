"""The bundles that a pipeline's frames may come from."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

from thinwire.bundle.bundle import Bundle
from thinwire.operators.errors import BadData, UserError
from thinwire.operators.frames.header import MARKED, Fields, generation_of

ModelVersion = tuple[int, str]
"""A rollout generation, and the id of its bundle. Generation 0 is one that jobs start with."""
Checked = tuple[str, ModelVersion, int, bytes, Fields, float]
"""A sound frame: its site, version, place among that bundle's inputs, bytes, header, and age in
seconds. It is a plain tuple because there is one for every frame."""
_Route = tuple[ModelVersion, int, Callable[[bytes], Fields]]


class Catalogue:
    """One bundle and no rollouts."""

    def __init__(self, base: Bundle) -> None:
        self.base = base
        self.edition = 0
        """Rises whenever a frame that was refused might now be known."""
        self._routes: dict[tuple[int, str], list[_Route]] = {}
        self._shared: dict[tuple[str, str], dict[int, int]] = {}
        self._faults: dict[str, str | None] = {base.id: None}

    def bundle(self, bundle_id: str) -> Bundle:
        return self.base

    def usable(self, bundle_id: str) -> Bundle:
        """Return a bundle whose head can run here. One that cannot must not stop the others."""
        with self._loading(bundle_id):
            bundle = self.bundle(bundle_id)
            if bundle_id not in self._faults:
                silence = [it.silence for it in bundle.inputs] * bundle.cloud.look_back
                bundle.predict(np.concatenate(silence), np.zeros(1, np.int64))
                self._faults[bundle_id] = None
        return bundle

    def shared_inputs(self, one: str, other: str) -> dict[int, int]:
        """Pair the slots at which two bundles take the very same frames."""
        if (one, other) not in self._shared:
            ours, theirs = (
                {(node.name, node.frames.seed): slot for slot, node in enumerate(it.inputs)}
                for it in map(self.bundle, (one, other))
            )
            self._shared[one, other] = {ours[it]: theirs[it] for it in ours.keys() & theirs}
        return self._shared[one, other]

    def knows(self, generation: int) -> bool:
        return not generation

    def has(self, bundle_id: str) -> bool:
        return bundle_id == self.base.id

    def ids(self, generation: int) -> list[str]:
        """The bundles that frames of a generation may come from, the likeliest first."""
        return [] if generation else [self.base.id]

    def refresh(self) -> None:
        """Look for new bundles, if it is time to."""

    def changed(self) -> None:
        self.edition += 1
        self._routes.clear()

    def check(self, site: str, node: str, payload: bytes, age_s: float = 0.0) -> Checked:
        """Find the bundle that made a frame, or raise `BadData`."""
        generation, frame = generation_of(payload) if payload >= MARKED else (0, payload)
        for version, slot, check in self._routes.get((generation, node), ()):
            try:
                return site, version, slot, frame, check(frame), age_s
            except BadData as error:
                if error.cause != "checksum":
                    raise
        version, slot, check = self._find(generation, node, frame)
        return site, version, slot, frame, check(frame), age_s

    def _find(self, generation: int, node: str, frame: bytes) -> _Route:
        """Try every bundle, and remember the first whose checksum holds."""
        faults, ids = [], self.ids(generation)
        for bundle_id in ids:
            try:
                route = self._route((generation, bundle_id), node, frame)
            except BadData as error:
                if error.cause not in ("checksum", "node", "bundle"):
                    raise
                faults.append(error)
                continue
            routes = self._routes.setdefault((generation, node), [])
            routes.append(route)
            routes.sort(key=lambda it: ids.index(it[0][1]))
            return route
        if not self.knows(generation):
            raise BadData("generation", f"no rollout has the generation {generation}")
        raise faults[0]

    def _route(self, version: ModelVersion, node: str, frame: bytes) -> _Route:
        with self._loading(version[1]):
            bundle = self.bundle(version[1])
            slot = bundle.slots.get(node)
            check = None if slot is None else bundle.inputs[slot].frames.check
        if slot is None or check is None:
            known = ", ".join(list(bundle.slots)[:20])
            raise BadData("node", f"expected frames from {known}. Is it another bundle's?")
        check(frame)
        self.usable(version[1])
        return version, slot, check

    @contextmanager
    def _loading(self, bundle_id: str) -> Iterator[None]:
        if not self._faults.get(bundle_id):
            try:
                yield
                return
            except (UserError, ImportError) as error:
                self._faults[bundle_id] = str(error)
        raise BadData("bundle", self._faults[bundle_id] or "")
