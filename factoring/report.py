"""What a bundle costs and how it copes, measured when it is made.

`Bundle.cloud.report` holds plain JSON values. All bytes are for one prediction.

    model        a line that describes the model
    rows         how many rows the coding tables were learnt from
    frame_ticks  the length of the frames measured
    bytes        `body`, `payload`, `float32` and `mixed_radix`, summed over what reaches the cloud
    nodes        by name, for each node that sends anything:
        parent     its gateway, or None
        devices    the devices that it speaks for
        bytes      as above, on its own link. `float32` is 4 for each feature that its devices
                   encode, and `mixed_radix` is None where partials are floats
        columns    for each column of its partial: `explain`, `alphabet` (None for a float) and
                   `bits`, an estimate of its share of the body
    unused       the devices of which the model needs nothing
    calendar     the features that the cloud computes
    score        a `Scorer.result()` on a sample of the rows, or None without a target
    silent       by device, on that sample with the device silent: `agreement` with the full
                 prediction for a classifier, or else `rmse` against it; and `score`, a number
                 or None

`split` adds:

    checked      against the source library: `rows` of the data, `crafted_rows`, `thresholds` in
                 the model, `thresholds_checked` and the `largest_difference` of a raw score
    expected     with `expect`: `rows` and `features` compared, `rounding` (values that differ
                 by rounding alone), `flipped_codes` (codes that this changes) and `rows_skipped`
"""

from typing import Any

import numpy as np

from thinwire.bundle.bundle import Bundle, Node
from thinwire.factoring.table import FeatureTable
from thinwire.operators.blocks import Evidence, Ints, Partials, Run
from thinwire.operators.frames import mixed_radix_bytes, peek
from thinwire.operators.output import Scorer

_MAX_FRAMES = 2000
_MAX_FRAMED_TICKS = 50_000
_COMPILE_FROM_CODES = 100_000
_MAX_SILENT_ROWS = 10_000
_SILENT_PREDICTIONS = 200_000


def measure(bundle: Bundle, table: FeatureTable) -> dict[str, Any]:
    """Return the keys that do not depend on the model's family."""
    pipeline = table.pipeline
    senders = [node for node in map(bundle.node, pipeline.devices) if node.devices]
    frame_ticks = min(pipeline.frame_ticks, *(node.frames.max_ticks for node in senders))
    rows, bounds = _sample_frames(table, frame_ticks)
    framed = table.take(rows)
    nodes: dict[str, dict[str, Any]] = {
        node.name: {"parent": pipeline.devices[node.name].parent} | _link(node, framed, bounds)
        for node in senders
    }
    links = [nodes[node.name]["bytes"] for node in bundle.inputs]
    return {
        "rows": len(table),
        "frame_ticks": frame_ticks,
        "bytes": {
            key: None if links[0][key] is None else sum(link[key] or 0 for link in links)
            for key in links[0]
        },
        "nodes": nodes,
        "unused": [
            name for name, part in bundle.parts.items() if part.channels and not part.encoder
        ],
        "calendar": [feature.name for feature in bundle.cloud.calendar.features],
    } | _silence(bundle, table)


def spread(count: int, most: int) -> Ints:
    """Return at most `most` of the numbers below `count`, in order and the same every time."""
    if count <= most:
        return np.arange(count)
    # A regular stride could fall in step with a daily cycle.
    return np.sort(np.random.default_rng(0).choice(count, most, replace=False))


def with_past(bundle: Bundle, table: FeatureTable, rows: Ints) -> tuple[FeatureTable, Ints]:
    """Return some rows with those that the head looks back on, and where the former are."""
    needed = np.unique((rows - np.arange(bundle.cloud.look_back)[:, None]).clip(min=0))
    return table.take(needed), needed.searchsorted(rows)


def _sample_frames(table: FeatureTable, frame_ticks: int) -> tuple[Ints, Ints]:
    """Return the rows of some of the table's frames, and where each frame starts among them."""
    index = np.arange(len(table))
    since_start = index - np.maximum.accumulate(np.where(table.starts, index, 0))
    firsts = np.flatnonzero(since_start % frame_ticks == 0)
    chosen = spread(len(firsts), min(_MAX_FRAMES, _MAX_FRAMED_TICKS // frame_ticks))
    lengths = np.diff(firsts, append=len(table))[chosen]
    bounds = np.concatenate([[0], lengths.cumsum()])
    return np.arange(bounds[-1]) + (firsts[chosen] - bounds[:-1]).repeat(lengths), bounds


def _link(node: Node, framed: FeatureTable, bounds: Ints) -> dict[str, Any]:
    partials, count = node.partials(framed.values), len(framed)
    heard = [np.logical_or.reduceat(framed.present[name], bounds[:-1]) for name in node.devices]
    evidence = np.where(heard, Evidence.PRESENT, Evidence.ABSENT).astype(np.uint8).T
    runs = [
        Run(tick, tick + stop - start, partials[:, start:stop], known.tobytes())
        for tick, start, stop, known in zip(
            framed.ticks[bounds[:-1]].tolist(),
            bounds[:-1].tolist(),
            bounds[1:].tolist(),
            evidence,
            strict=True,
        )
    ]
    frames = node.frames.pack(runs, compiled=partials.size > _COMPILE_FROM_CODES)
    payload = sum(map(len, frames))
    body = payload - sum(peek(frame).header_bytes for frame in frames)

    coded = node.alphabets is not None
    shares = _entropies(partials, bounds) if coded else np.ones(len(partials))
    bits = shares / shares.sum() * 8 * body / count
    alphabets = [None] * len(partials) if node.alphabets is None else node.alphabets.tolist()
    return {
        "devices": list(node.devices),
        "bytes": {
            "body": body / count,
            "payload": payload / count,
            "float32": 4 * _feature_count(node),
            "mixed_radix": None if node.alphabets is None else mixed_radix_bytes(node.alphabets),
        },
        "columns": [
            {"explain": text, "alphabet": alphabet, "bits": round(share, 3)}
            for text, alphabet, share in zip(_explain(node), alphabets, bits.tolist(), strict=True)
        ],
    }


def _feature_count(node: Node) -> int:
    return len(node.part.features) + sum(map(_feature_count, node.inputs))


def _explain(node: Node) -> list[str]:
    if node.part.merger:
        width, devices = len(node.silence), ", ".join(node.devices)
        return [f"{devices} combined: value {i + 1} of {width}" for i in range(width)]
    names = [feature.name for feature in node.part.features]
    own = node.part.encoder.explain(names) if node.part.encoder else []
    return own + [text for below in node.inputs for text in _explain(below)]


def _entropies(partials: Partials, bounds: Ints) -> Any:
    """Return for each column the bits of its codes at frame starts, and of its steps after."""

    def bits(symbols: Ints) -> float:
        counts = np.unique(symbols, return_counts=True)[1]
        return float(-(counts * np.log2(counts / max(len(symbols), 1))).sum())

    later = np.ones(partials.shape[1], bool)
    later[bounds[:-1]] = False
    steps = (np.diff(codes.astype(np.int64), prepend=0) for codes in partials)
    return 1e-9 + np.array(
        [
            bits(codes[~later]) + bits(step[later])
            for codes, step in zip(partials, steps, strict=True)
        ]
    )


def _silence(bundle: Bundle, table: FeatureTable) -> dict[str, Any]:
    most = min(max(_SILENT_PREDICTIONS // len(bundle.devices), 200), _MAX_SILENT_ROWS)
    needed, chosen = with_past(bundle, table, spread(len(table), most))
    sample = needed.take(chosen)
    output = bundle.cloud.output
    sent = [node.partials(needed.values) for node in bundle.inputs]

    def predict(stack: list[Partials]) -> tuple[Any, dict[str, Any] | None]:
        stacked = bundle.with_history(np.concatenate(stack), needed.site_index, needed.ticks)
        prediction = bundle.predict(stacked[:, chosen], sample.ticks).prediction
        if sample.target is None:
            return prediction, None
        scorer = Scorer(output)
        scorer.add(prediction, sample.target, sample.target_categories)
        return prediction, scorer.result()

    full, full_score = predict(sent)
    silent = {}
    for i, node in enumerate(bundle.inputs):
        for device in node.devices:
            without = node.partials(needed.values, {device})
            prediction, score = predict([*sent[:i], without, *sent[i + 1 :]])
            if output.classes is None:
                change = {"rmse": float(np.sqrt(np.square(prediction - full, dtype=float).mean()))}
            else:
                change = {"agreement": float((prediction == full).mean())}
            silent[device] = change | {"score": score and score["value"]}
    return {"score": full_score, "silent": silent}
