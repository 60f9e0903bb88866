"""The bundles that a pipeline's frames may come from."""

from thinwire.bundle.bundle import Bundle
from thinwire.operators.blocks import Run
from thinwire.operators.errors import BadData
from thinwire.operators.header import generation_of

Edition = tuple[int, str]
"""A rollout generation, and the id of its bundle. Generation 0 is one that jobs start with."""
Decoded = tuple[Edition, int, Run]
"""A frame's edition, the place of its node among that bundle's inputs, and its run."""


class Catalogue:
    """One bundle and no rollouts."""

    def __init__(self, base: Bundle) -> None:
        self.base = base

    def bundle(self, bundle_id: str) -> Bundle:
        return self.base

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
                bundle, edition = self.bundle(bundle_id), (generation, bundle_id)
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
