"""The tuned pipeline's cloud: float32 frames, a numpy join, and a batched model.

It is a plain loop, with no dataflow engine to pay for. It gathers frames for a moment so that
its batches are large, and saves its offsets and waiting frames once a second. It is spared the
rest of thinwire's join: silent devices, revisions, duplicates and frames whose borders differ.
"""

import argparse
import io
import os
import pickle
import time
from collections.abc import Callable
from functools import lru_cache

import numpy as np
import orjson
import polars as pl

from benchmarks.baselines.codecs import CODECS
from benchmarks.baselines.heads import HEADS
from benchmarks.baselines.job import COMPLETE, Ends, deployed
from thinwire.bundle.bundle import Bundle
from thinwire.operators.frames.header import CHECKSUM_BYTES, read_header
from thinwire.runtime.lifecycle import seldom_collecting
from thinwire.transport.kafka.records import read_record
from thinwire.transport.topics import Topics

LINGER_S = 0.02
"""As long as still leaves room to meet the latency target that thinwire has."""
SAVE_EVERY_S = 1.0
BATCH_BYTES = 128 << 10

Writer = Callable[[list[str], list[int], np.ndarray], list[bytes]]
"""Takes the site and first tick of each frame, and probabilities. Gives a JSON array for each."""


def _times(bundle: Bundle) -> Callable[[int], list[str]]:
    pipeline = bundle.pipeline

    @lru_cache(maxsize=1024)
    def times(start: int) -> list[str]:
        times_ms = (start + np.arange(pipeline.frame_ticks)) * pipeline.hop_ns // 10**6
        return np.datetime_as_string(times_ms.astype("M8[ms]"), timezone="UTC").tolist()

    return times


def polars_writer(bundle: Bundle) -> Writer:
    ticks, times = bundle.pipeline.frame_ticks, _times(bundle)
    names = [f"p_{label}" for label in bundle.cloud.output.classes]
    nobody = pl.Series([[]], dtype=pl.List(pl.String))
    same = {
        "missing": nobody,
        "assumed": nobody,
        "revision": [COMPLETE],
        "bundle": [bundle.id],
        "made_at": ["cloud"],
        "missing_channels": nobody,
    }
    tail = lru_cache(maxsize=256)(lambda rows: pl.DataFrame(same)[np.zeros(rows, np.uint32)])

    def write(sites: list[str], starts: list[int], shares: np.ndarray) -> list[bytes]:
        head = [
            pl.Series("site", sites, pl.String).gather(np.arange(len(shares)) // ticks),
            pl.Series("time", [it for start in starts for it in times(start)], pl.String),
            pl.Series("prediction", shares.argmax(axis=1)),
            *map(pl.Series, names, np.ascontiguousarray(shares.T)),
        ]
        pl.DataFrame(head).hstack(tail(len(shares))).write_ndjson(text := io.BytesIO())
        text.seek(0)
        lines = [line[:-1] for line in text]
        return [b"[%b]" % b",".join(lines[at : at + ticks]) for at in range(0, len(lines), ticks)]

    return write


def orjson_writer(bundle: Bundle) -> Writer:
    ticks, times = bundle.pipeline.frame_ticks, _times(bundle)
    classes = bundle.cloud.output.classes
    fields = {"prediction": "%b", **{f"p_{label}": "%b" for label in classes}}
    same = {
        "missing": [],
        "assumed": [],
        "revision": COMPLETE,
        "bundle": bundle.id,
        "made_at": "cloud",
        "missing_channels": [],
    }
    rest = orjson.dumps(fields | same).replace(b'"%b"', b"%b")[1:]
    labels = np.array([orjson.dumps(label) for label in classes], object)
    width = len(classes)

    @lru_cache(maxsize=1024)
    def form(start: int) -> list[bytes]:
        return [b',"time":"%b",%b,' % (it.encode(), rest) for it in times(start)]

    def write(sites: list[str], starts: list[int], shares: np.ndarray) -> list[bytes]:
        # orjson spells a whole array of float32 at once, and a format string adds the keys.
        cells = np.empty((len(shares), 1 + width), np.float32)
        cells[:, 1:], chosen = shares, labels[shares.argmax(axis=1)].reshape(-1, ticks).tolist()
        cells[:, 0] = 0
        values = []
        for site, start, own, block in zip(
            sites, starts, chosen, cells.reshape(len(sites), -1), strict=True
        ):
            numbers = orjson.dumps(block, option=orjson.OPT_SERIALIZE_NUMPY)[1:-1].split(b",")
            numbers[:: 1 + width] = own
            opening = b'{"site":' + orjson.dumps(site).replace(b"%", b"%%")
            values.append(b"[%b%b]" % (opening, opening.join(form(start))[:-1]) % tuple(numbers))
        return values

    return write


WRITERS = {"polars": polars_writer, "orjson": orjson_writer}


class Tuned:
    """Records of frames in, records of predictions out."""

    def __init__(self, bundle: Bundle, codec: str, head: str, writer: str) -> None:
        self._ticks = bundle.pipeline.frame_ticks
        self._nodes = {it.name: (slot, it.frames.seed) for slot, it in enumerate(bundle.inputs)}
        self._widths = [len(node.part.features) for node in bundle.inputs]
        self._decode, self._head = CODECS[codec].decode, HEADS[head]()
        self._write = WRITERS[writer](bundle)
        self.waiting: dict[tuple[str, int], list[bytes | None]] = {}

    def predict(self, records: list[object]) -> list[tuple[str, bytes]]:
        """Return the site and the JSON of each stretch of ticks that is now complete."""
        waiting, nodes = self.waiting, self._nodes
        sites, starts, joined = [], [], []
        for site, frames, _ in map(read_record, records):
            for node, payload in frames:
                slot, seed = nodes[node]
                start, _, header_bytes, _, _, _ = read_header(payload, seed)
                if (bodies := waiting.get((site, start))) is None:
                    bodies = waiting[site, start] = [None] * len(nodes)
                bodies[slot] = payload[header_bytes - CHECKSUM_BYTES : -CHECKSUM_BYTES]
                if None not in bodies:
                    sites.append(site)
                    starts.append(start)
                    joined.append(waiting.pop((site, start)))
        if not joined:
            return []
        by_node = zip(zip(*joined, strict=True), self._widths, strict=True)
        blocks = [self._decode(bodies, self._ticks, width) for bodies, width in by_node]
        rows = np.concatenate(blocks, axis=2).reshape(-1, sum(self._widths))
        return list(zip(sites, self._write(sites, starts, self._head(rows)), strict=True))

    @seldom_collecting()
    def run(self, ends: Ends) -> None:
        """Predict until the source stops."""
        source, writer = ends.source, ends.writer
        topic = Topics(ends.bundle.pipeline.name).kafka_predictions
        offsets, saved_s = dict(source.extent.starts), time.monotonic()
        for part in source.list_parts():
            source.build_part("frames", part, None)
        ends.state.mkdir(parents=True, exist_ok=True)
        while not source.stop.is_set():
            began_s, reader, records = time.monotonic(), source.reader(), []
            for part in offsets:
                if taken := reader.take(part, BATCH_BYTES):
                    offsets[part] = taken[-1].offset + 1
                    records += taken
            for site, value in self.predict(records):
                writer.send(topic, site.encode(), value)
            if writer.is_full or began_s - saved_s > SAVE_EVERY_S:
                writer.flush()
                with (ends.state / "draft").open("wb") as file:
                    pickle.dump((offsets, self.waiting), file)
                    file.flush()
                    os.fsync(file.fileno())
                (ends.state / "draft").replace(ends.state / "saved")
                saved_s = began_s
            if len(records) < 100:
                time.sleep(max(began_s + LINGER_S - time.monotonic(), 0))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for option, choices in {"--codec": CODECS, "--head": HEADS, "--writer": WRITERS}.items():
        parser.add_argument(option, choices=choices, required=True)
    with deployed(parser) as (ends, given):
        Tuned(ends.bundle, given.codec, given.head, given.writer).run(ends)
