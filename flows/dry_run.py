"""Reading a node's source as `edge` would, and sending nothing."""

import threading
from collections.abc import Callable, Sequence
from os import PathLike
from typing import Any

import bytewax.operators as op
import numpy as np
from bytewax.dataflow import Dataflow

from thinwire.bundle.bundle import BundleLike, load_bundle
from thinwire.edge.nodes.device_set import Recorded
from thinwire.edge.readings.parser import Reading
from thinwire.edge.readings.preview import Preview
from thinwire.flows.device_steps.arrivals import ArrivalSource
from thinwire.flows.device_steps.batch import Batch
from thinwire.flows.device_steps.inputs import ANY_SITE, SourceLike, open_input
from thinwire.operators.errors import BadData
from thinwire.operators.features.spec import needed_channels
from thinwire.runtime.lifecycle import run_flow
from thinwire.runtime.sinks import CallSink


def dry_run(
    bundle: BundleLike,
    *,
    sites: Sequence[str] = (),
    nodes: Sequence[str],
    source: SourceLike,
    mapping: str | PathLike[str] | None = None,
    show: Callable[[str], object] = lambda line: None,
    stop: threading.Event | None = None,
) -> dict[str, Any]:
    """`show` how each message is understood, until the source ends or `stop` is set.

    Return, for each channel, what arrived beside its range in the training data.
    """
    bundle, stop = load_bundle(bundle), stop or threading.Event()
    parts = [bundle.node(name).part for name in nodes]
    channels = [channel for part in parts for channel in part.channels]
    preview = Preview(channels, {it for part in parts for it in needed_channels(part.features)})
    with open_input(bundle, sites or ANY_SITE, nodes, source, mapping, np.inf) as (
        readings,
        make_parser,
    ):
        parser = make_parser(channels)

        def look(batch: Batch) -> None:
            for item in batch.items:
                if isinstance(item, Recorded):
                    block = item.readings
                    for time_ns, row in zip(block.times_ns.tolist(), block.values.T, strict=True):
                        values = dict(zip(block.channels, row.tolist(), strict=True))
                        preview.add(Reading(block.site, time_ns, values))
                    continue
                try:
                    if isinstance(item, BadData):
                        raise item
                    for reading in parser.parse(item):
                        preview.add(reading)
                        show(preview.line(reading))
                except BadData as error:
                    parser.set_aside[error.cause] += 1
                    parser.examples.setdefault(error.cause, str(error))
                    show(f"set aside ({error.cause}): {error}")
            batch.passed = True

        flow = Dataflow("dry_run")
        arriving = ArrivalSource(readings, {}, lambda batch: stop.is_set() or batch.ended)
        op.output("look", op.input("readings", flow, arriving), CallSink(look))
        run_flow(flow)
    return preview.summary(parser)
