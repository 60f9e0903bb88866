"""The steps from a source's items to each device's partials: parse, ticks, features, encode."""

from thinwire.edge.nodes.device import Device, Ticks
from thinwire.edge.nodes.device_set import Recorded
from thinwire.edge.nodes.node_set import NodeSet
from thinwire.edge.readings.receive import hear
from thinwire.edge.readings.recorder import Recorder
from thinwire.edge.rollout.generations import Generations
from thinwire.flows.device_steps.batch import Batch, DeviceWork
from thinwire.runtime.counters import Counters


def parse(generations: Generations, recorder: Recorder | None, batch: Batch) -> None:
    """Turn items into readings, for each bundle that their site runs."""
    generations.resume(batch.received)
    if batch.items:
        running = generations.running()
        # Each bundle numbers its categories in its own way, so each parses for itself.
        for node_set in running:
            is_newest = node_set is running[0]
            counters = generations.counters if is_newest else Counters(quiet=True)
            _parse_for(node_set, generations, recorder if is_newest else None, counters, batch)
    if recorder:
        recorder.advance(batch.now.monotonic_ns)


def _parse_for(
    node_set: NodeSet,
    generations: Generations,
    recorder: Recorder | None,
    counters: Counters,
    batch: Batch,
) -> None:
    for item in batch.items:
        if isinstance(item, Recorded):
            counters.counts["readings"] += len(item.readings.times_ns)
            generations.note_recorded(item, batch.now)
            if generations.runs(item.readings.site, node_set):
                batch.readings.append((node_set, item))
            if recorder:
                recorder.read(item.readings, item.coded_by or node_set.channels)
            continue
        parser = generations.parser(node_set)
        for heard in hear(item, parser, generations.live, batch.now, counters):
            site, time_ns, values, _ = heard
            if generations.runs(site, node_set):
                generations.note_heard(site, time_ns, node_set)
                batch.readings.append((node_set, heard))
            if recorder:
                recorder.hear(site, time_ns, values, node_set.channels)


def close_ticks(generations: Generations, batch: Batch) -> None:
    """Put readings in order, and find the ticks for which no more will come."""
    now = batch.now
    works: dict[Device, DeviceWork] = {}

    def add(node_set: NodeSet, closed: list[tuple[Device, list[Ticks]]]) -> None:
        for device, ticks in closed:
            works.setdefault(device, DeviceWork(node_set, device, [])).ticks += ticks

    for node_set, reading in batch.readings:
        if isinstance(reading, Recorded):
            add(node_set, node_set.devices.read(reading, now))
        else:
            node_set.devices.hear(*reading)
    for node_set in generations.node_sets:
        add(node_set, node_set.devices.close_due(now))
        if batch.ended:
            add(node_set, node_set.devices.close_all(now))
        batch.received += [(node_set, notice) for notice in node_set.take_notices()]
    batch.devices += works.values()


def compute_features(batch: Batch) -> None:
    """Fill and filter each device's ticks, and compute its windows."""
    for work in batch.devices:
        work.features = work.device.features(work.ticks)


def encode(batch: Batch) -> None:
    """Run each device's share of the model, and find where its frames end."""
    for work in batch.devices:
        work.partials, work.features = work.device.encode(work.features, batch.now), []
