"""The device flow's steps up to `pack`, called in order with the time that a test supplies."""

from functools import partial

from thinwire.edge.readings.parser import Parser
from thinwire.edge.rollout.generations import Generations
from thinwire.flows.device import frame_steps
from thinwire.flows.device_steps.batch import Batch
from thinwire.runtime.counters import Counters


class Nodes:
    """One run of a process, from its start at `now`."""

    def __init__(self, bundle, sites, nodes, store, now, counters=None):
        self._store, self.counters = store, counters or Counters()
        parser = partial(Parser, recording=bundle.pipeline.recording)
        self.generations = Generations(bundle, sites, nodes, store, self.counters, parser, now)
        self._heard = []

    def hear(self, site, time_ns, values, now):
        """Put a reading that is already parsed into the next batch."""
        self._heard += [(it, (site, time_ns, values, now)) for it in self.generations.running()]

    def step(self, now, items=(), *, received=(), ended=False):
        """Pass one batch through, and return the frames that leave."""
        batch = Batch(now, list(items), ended=ended, readings=self._heard)
        for frames in received:
            assert self.generations.assign(frames, batch.received)
        self._heard = []
        for step in frame_steps(self.generations).values():
            step(batch)
        return batch.frames

    def save(self):
        with self._store.transaction():
            self.generations.save()
        self.generations.saved()
