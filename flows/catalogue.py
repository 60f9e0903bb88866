"""The bundles that a pipeline's frames may come from."""

import numpy as np

from thinwire.bundle.bundle import Bundle
from thinwire.operators.blocks import Run
from thinwire.operators.errors import BadData, UserError
from thinwire.operators.header import generation_of

Edition = tuple[int, str]
"""A rollout generation, and the id of its bundle. Generation 0 is one that jobs start with."""
Decoded = tuple[Edition, int, Run]
"""A frame's edition, the place of its node among that bundle's inputs, and its run."""


class Catalogue:
    """One bundle and no rollouts."""

    def __init__(self, base: Bundle) -> None:
        self.base = base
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

    def decode(self, node: str, payloads: list[bytes]) -> list[Decoded | BadData]:
        """Decode a node's frames, with one kernel call for each bundle that they come from."""
        waiting: dict[int, dict[int, bytes]] = {}
        for index, payload in enumerate(payloads):
            generation, frame = generation_of(payload)
            waiting.setdefault(generation, {})[index] = frame
        results: dict[int, Decoded | BadData] = {}
        for generation, frames in waiting.items():
            fault = BadData("generation", f"no rollout has the generation {generation}")
            faults: dict[int, BadData] = {}
            for bundle_id in self.ids(generation):
                try:
                    bundle, edition = self.usable(bundle_id), (generation, bundle_id)
                except BadData as error:
                    fault = error
                    continue
                if (slot := bundle.slots.get(node)) is None:
                    known = ", ".join(list(bundle.slots)[:20])
                    fault = BadData(
                        "node", f"expected frames from {known}. Is it another bundle's?"
                    )
                    continue
                runs = bundle.inputs[slot].frames.unpack(list(frames.values()), compiled=True)
                for index, run in zip(list(frames), runs, strict=True):
                    if isinstance(run, BadData):
                        faults.setdefault(index, run)
                    else:
                        results[index] = (edition, slot, run)
                        del frames[index]
                if not frames:
                    break
            results.update({index: faults.get(index, fault) for index in frames})
        return [results[index] for index in range(len(payloads))]
