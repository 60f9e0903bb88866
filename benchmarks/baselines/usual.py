"""The usual pipeline's cloud: JSON readings joined by Bytewax and passed to XGBoost.

It is spared what a first attempt often gets wrong: the join is a keyed map, not an event-time
window, and XGBoost takes whole batches.
"""

import argparse
import json
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

import bytewax.operators as op
import numpy as np
from bytewax.dataflow import Dataflow

from benchmarks.baselines.heads import xgboost_head
from benchmarks.baselines.job import COMPLETE, Ends, deployed
from thinwire.flows.cloud_steps.state_folder import recovery_in
from thinwire.runtime.lifecycle import run_flow
from thinwire.runtime.sinks import DurableSink
from thinwire.transport.kafka.records import Delivery
from thinwire.transport.topics import Topics


class _Output:
    def __init__(self, ends: Ends) -> None:
        self._writer = ends.writer
        self._topic = Topics(ends.bundle.pipeline.name).kafka_predictions
        self.flush = ends.writer.flush

    def write(self, row: dict[str, Any]) -> None:
        value = json.dumps(row, separators=(",", ":")).encode()
        self._writer.send(self._topic, row["site"].encode(), value)


def run_usual(ends: Ends) -> None:
    """Predict until the source stops."""
    bundle, head = ends.bundle, xgboost_head()
    channels = [it.name for node in bundle.inputs for it in node.part.features]
    names = [f"p_{label}" for label in bundle.cloud.output.classes]

    def parse(item: Any) -> Iterator[tuple[str, dict[str, Any]]]:
        for _, payload in item.frames if isinstance(item, Delivery) else ():
            yield item.site, json.loads(payload)

    def join(waiting: dict[int, Any] | None, reading: dict[str, Any]) -> tuple[Any, Any]:
        waiting = waiting or {}
        row = waiting.setdefault(reading["time"], {})
        row.update(reading)
        complete = waiting.pop(reading["time"]) if len(row) > len(channels) else None
        return waiting or None, complete

    def predict(batch: list[tuple[str, Any]]) -> Iterator[dict[str, Any]]:
        if not (batch := [(site, row) for site, row in batch if row]):
            return
        shares = head(np.array([[row[it] for it in channels] for _, row in batch], np.float32))
        labels = shares.argmax(axis=1).tolist()
        for (site, row), label, own in zip(batch, labels, shares.tolist(), strict=True):
            time = datetime.fromtimestamp(row["time"] / 1000, UTC).isoformat()
            yield {
                "site": site,
                "time": time.replace("+00:00", "Z"),
                "prediction": label,
                **dict(zip(names, own, strict=True)),
                "missing": [],
                "assumed": [],
                "revision": COMPLETE,
                "bundle": bundle.id,
            }

    sink = DurableSink(_Output(ends), 0)
    flow = Dataflow("usual")
    readings = op.flat_map("parse", op.input("messages", flow, ends.source), parse)
    predictions = op.flat_map_batch("predict", op.stateful_map("join", readings, join), predict)
    op.output("write", op.key_on("here", predictions, lambda _: sink.key), sink)
    run_flow(flow, recovery_config=recovery_in(ends.state))


if __name__ == "__main__":
    with deployed(argparse.ArgumentParser(description=__doc__)) as (ends, _):
        run_usual(ends)
