"""The bundles that a pipeline's frames may come from."""

from collections.abc import Callable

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
        self._routes: dict[tuple[int, str], list[_Route]] = {}
        self._faults: dict[str, str | None] = {base.id: None}

    def bundle(self, bundle_id: str) -> Bundle:
        return self.base

    def usable(self, bundle_id: str) -> Bundle:
        """Return a bundle whose head can run here. One that cannot must not stop the others."""
        if bundle_id not in self._faults:
            try:
                bundle = self.bundle(bundle_id)
                silence = np.concatenate(
                    [it.silence for it in bundle.inputs] * bundle.cloud.look_back
                )
                bundle.predict(silence, np.zeros(1, np.int64))
                self._faults[bundle_id] = None
            except (UserError, ImportError) as error:
                self._faults[bundle_id] = str(error)
        if fault := self._faults[bundle_id]:
            raise BadData("bundle", fault)
        return self.bundle(bundle_id)

    def has(self, bundle_id: str) -> bool:
        return bundle_id == self.base.id

    def ids(self, generation: int) -> list[str]:
        """The bundles of a generation, the likeliest first."""
        return [] if generation else [self.base.id]

    def check(self, site: str, node: str, payload: bytes, age_s: float = 0.0) -> Checked:
        """Find the bundle that made a frame, or raise `BadData`."""
        generation, frame = generation_of(payload) if payload >= MARKED else (0, payload)
        fault = None
        for version, slot, check in self._routes.get((generation, node)) or self._find(
            generation, node
        ):
            try:
                return site, version, slot, frame, check(frame), age_s
            except BadData as error:
                fault = fault or error
        assert fault is not None
        raise fault

    def _find(self, generation: int, node: str) -> list[_Route]:
        routes: list[_Route] = []
        fault = BadData("generation", f"no rollout has the generation {generation}")
        for bundle_id in self.ids(generation):
            try:
                bundle = self.usable(bundle_id)
            except BadData as error:
                fault = error
                continue
            if (slot := bundle.slots.get(node)) is None:
                known = ", ".join(list(bundle.slots)[:20])
                fault = BadData("node", f"expected frames from {known}. Is it another bundle's?")
            else:
                routes.append(((generation, bundle_id), slot, bundle.inputs[slot].frames.check))
        if not routes:
            raise fault
        self._routes[generation, node] = routes
        return routes
