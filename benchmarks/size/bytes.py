"""Bytes a prediction on the reference workload's test rows, with tables from its training rows."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from benchmarks import workload
from benchmarks.verdict import Figure, conclude, cpu_seconds
from thinwire.bundle.bundle import Node
from thinwire.factoring.splitting.flash import stored_bytes
from thinwire.operators.blocks import Evidence, Run
from thinwire.operators.frames.format import mixed_radix_bytes, peek


def recorded_runs(node: Node) -> list[Run]:
    """Return the node's partials for each unbroken stretch of test rows, at their real ticks."""
    rows = workload.reference_rows()[1].sort("subject", "timestamp")
    ticks = rows["timestamp"].dt.epoch("ns").to_numpy() // node.hop_ns
    channels = rows.select(workload.reference_channels())
    partials = node.partials({row.name: row.to_numpy().astype(np.float64) for row in channels})
    breaks = np.flatnonzero((np.diff(ticks) != 1) | (np.diff(rows["subject"].to_numpy()) != 0)) + 1
    return [
        Run(int(run[0]), int(run[-1]) + 1, block, bytes([Evidence.PRESENT]))
        for run, block in zip(np.split(ticks, breaks), np.hsplit(partials, breaks), strict=True)
    ]


def pack(node: Node, runs: list[Run], frame_ticks: int, compiled: bool = True) -> list[bytes]:
    """Return the frames of the runs."""
    payloads = []
    for run in runs:
        bounds = np.append(np.arange(0, run.stop - run.start, frame_ticks), run.stop - run.start)
        payloads += node.frames.pack_block(run, bounds, compiled=compiled)
    return payloads


def figures() -> Iterator[Figure]:
    """Code every test row, check that it decodes, and count."""
    nodes = workload.reference_bundle().inputs
    runs = [recorded_runs(node) for node in nodes]
    predictions = len(workload.reference_rows()[1])
    yield Figure("float32", 4 * len(workload.reference_channels()), "bytes")
    yield Figure("mixed radix", sum(mixed_radix_bytes(node.alphabets) for node in nodes), "bytes")

    for ticks in (1, 5, workload.FRAME_TICKS, 125):
        body = payload = 0
        for node, sent in zip(nodes, runs, strict=True):
            frames = pack(node, sent, ticks)
            got = node.frames.unpack(frames, compiled=True)
            np.testing.assert_array_equal(
                *(np.hstack([r.partials for r in x]) for x in (got, sent))
            )
            payload += sum(map(len, frames))
            body += sum(len(frame) - peek(frame).header_bytes for frame in frames)
        limits = (17.5, 20.5) if ticks == workload.FRAME_TICKS else (None, None)
        for name, total, limit in zip(("body", "payload"), (body, payload), limits, strict=True):
            yield Figure(f"{name}, {ticks}-tick frames", total / predictions, "bytes", None, limit)

    node, sent = nodes[0], runs[0]
    for compiled, way, some in ((True, "compiled", sent), (False, "plain Python", sent[:3])):
        frames = pack(node, some, workload.FRAME_TICKS)
        times = cpu_seconds(
            partial(pack, node, some, workload.FRAME_TICKS, compiled),
            partial(node.frames.unpack, frames, compiled=compiled),
            rounds=3,
        )
        for name, seconds in zip(("pack", "unpack"), times, strict=True):
            yield Figure(f"{name}, {way}", seconds / len(frames) * 1e6, "us a frame")
    yield from _small_model(nodes, runs, predictions)


def _small_model(nodes: tuple[Node, ...], runs: list[list[Run]], count: int) -> Iterator[Figure]:
    """Compare the curves that `--flash` gives with the tables."""
    small = workload.reference_bundle("8kB").inputs
    sent = [pack(node, own, workload.FRAME_TICKS) for node, own in zip(small, runs, strict=True)]
    body = sum(len(frame) - peek(frame).header_bytes for frames in sent for frame in frames)
    yield Figure("body with --flash 8kB", body / count, "bytes", None, 16.0)
    for name, node in (("tables", nodes[0]), ("curves", small[0])):
        frames = pack(node, runs[0], workload.FRAME_TICKS)
        (seconds,) = cpu_seconds(partial(node.frames.unpack, frames, compiled=True), rounds=5)
        yield Figure(f"torso's thresholds and {name}", stored_bytes(node.part) / 1024, "kB")
        yield Figure(f"unpack with {name}", seconds / len(frames) * 1e6, "us a frame")


if __name__ == "__main__":
    conclude(figures())
