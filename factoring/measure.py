"""What a bundle costs and how it copes, measured when it is made.

`Bundle.cloud.report` holds plain JSON values. All bytes are for one prediction.

    model        a line that describes the model
    rows         how many rows the coding tables were learnt from
    frame_ticks  the length of the frames measured
    bytes        `wire`, `megabytes_a_month`, `messages`, `body`, `payload`, `float32`,
                 `float32_wire` and `mixed_radix`, summed over what reaches the cloud. The wire is
                 an estimate, and the month is one site's, with TLS
    nodes        by name, for each node that sends anything:
        parent     its gateway, or None
        devices    the devices that it speaks for
        bytes      as above, on its own link. `float32` is 4 for each feature that its devices
                   encode, and `mixed_radix` is None where partials are floats
        steady_body  its body if it sent every frame, against which drift is judged
        columns    for each column of its partial: `explain`, `alphabet` (None for a float) and
                   `bits`, an estimate of its share of the body
    unused       the devices of which the model needs nothing
    calendar     the features that the cloud computes
    score        a `Scorer.result()` on a sample of the rows, or None without a target
    silent       by device, on that sample with the device silent: `agreement` with the full
                 prediction for a classifier, or else `rmse` against it; and `score`, a number
                 or None

Every command that makes a bundle adds:

    tolerance    with that key: its value, and on so many `rows`, held out or for classes mixed,
                 the `live_error` and each class's `live_recall`
    savings      where transport is most of the wire: `keys` that would lower it, each with the
                 `wire` and `megabytes_a_month` that they would give

`split` adds:

    checked      against the source library: `rows` of the data, `crafted_rows`, `thresholds` in
                 the model, `thresholds_checked`, the `largest_difference` of a raw score and the
                 `largest_probability_difference`
    threshold    for a detector, the score above which it finds an outlier
    whole        for a model that runs whole: `borderline_rows`, on which rounding tipped it, and
                 from the command line `teaching`, the command that trains a network to imitate it
    expected     with `expect`: `rows` and `features` compared, `rounding` (values that differ
                 by rounding alone), `flipped_codes` (codes that this changes),
                 `changed_predictions`, their `largest_change`, and `rows_skipped`

With several targets, the keys that are about one of them are under `targets`, by its name.
"""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from thinwire.bundle.bundle import Bundle, Node
from thinwire.bundle.pipeline import HEARTBEAT_TICKS
from thinwire.factoring.sent_frames import frames_on_change, steady_frames
from thinwire.factoring.sent_partials import Sent
from thinwire.factoring.table import FeatureTable
from thinwire.factoring.wire import link_bytes
from thinwire.operators.blocks import Ints, Partials
from thinwire.operators.models.output import Output, Scorer, by_target

_MAX_FRAMES = 2000
_MAX_FRAMED_TICKS = 50_000
_MAX_DEVICE_TICKS = 400_000
_MAX_VALUES = 20_000_000
_HEARTBEATS_A_STRETCH = 40
_COMPILE_FROM_CODES = 100_000
_MAX_SILENT_ROWS = 10_000
_SILENT_PREDICTIONS = 200_000


def measure(bundle: Bundle, table: FeatureTable) -> dict[str, Any]:
    """Return the keys that do not depend on the model's family."""
    return {
        "rows": len(table),
        **measure_bytes(bundle, table),
        "unused": [
            name for name, part in bundle.parts.items() if part.channels and not part.encoder
        ],
        "calendar": [feature.name for feature in bundle.cloud.calendar.features],
    } | _silence(bundle, table)


def measure_bytes(bundle: Bundle, table: FeatureTable) -> dict[str, Any]:
    """Return `frame_ticks`, `bytes` and `nodes`."""
    pipeline = bundle.pipeline
    tops = {node.name: node for node in bundle.inputs}
    every = (tops.get(name) or bundle.node(name) for name in pipeline.devices)
    senders = [node for node in every if node.devices]
    frame_ticks = min(pipeline.frame_ticks, *(node.frames.max_ticks for node in senders))
    rows, bounds = _sample_frames(table, frame_ticks)
    sent, framed = _sent(bundle, table, rows), replace(table, values={}).take(rows)
    compiled = sum(it.size for it in sent.by_node.values()) > _COMPILE_FROM_CODES
    if pipeline.heartbeat_ticks:
        stretches = table.take(rows := stretch_rows(table))
        on_change = frames_on_change(bundle, stretches, _sent(bundle, table, rows))
    nodes: dict[str, dict[str, Any]] = {}
    for node in senders:
        partials, pack = sent.by_node[node.name], node.frames.pack_framed
        frames = pack(steady_frames(node, partials, framed, bounds), compiled=compiled)
        steady = sizes = link_bytes(pipeline, node, frames, framed)
        if pipeline.heartbeat_ticks:
            frames = pack(on_change[node.name], compiled=compiled)
            sizes = link_bytes(pipeline, node, frames, stretches)
        nodes[node.name] = {
            "parent": pipeline.devices[node.name].parent,
            "devices": list(node.devices),
            "bytes": sizes,
            "steady_body": steady["body"],
            "columns": _columns(node, partials, bounds, sizes["body"]),
        }
    links = [nodes[node.name]["bytes"] for node in bundle.inputs]
    return {
        "frame_ticks": frame_ticks,
        "bytes": {
            key: None if links[0][key] is None else sum(link[key] or 0 for link in links)
            for key in links[0]
        },
        "nodes": nodes,
    }


def wire_on_change(bundle: Bundle, table: FeatureTable) -> tuple[float, float]:
    """Return only the `wire` and `megabytes_a_month`, on every row, for sending on change."""
    runs = frames_on_change(bundle, table, _sent(bundle, table, np.arange(len(table))))
    links = [
        link_bytes(bundle.pipeline, it, it.frames.pack_framed(runs[it.name], compiled=False), table)
        for it in bundle.inputs
    ]
    return sum(it["wire"] for it in links), sum(it["megabytes_a_month"] for it in links)


def frame_sample(table: FeatureTable) -> FeatureTable:
    """Return whole frames of a table, as many as `measure_bytes` uses."""
    return table.take(frame_rows(table))


def frame_rows(table: FeatureTable) -> Ints:
    """Return the rows of `frame_sample`: long stretches, if sending on change is or may be used."""
    pipeline = table.pipeline
    if pipeline.heartbeat_ticks or pipeline.frame_ticks == 1:
        return stretch_rows(table)
    return _sample_frames(table, pipeline.frame_ticks)[0]


def stretch_rows(
    table: FeatureTable,
    device_ticks: int = _MAX_DEVICE_TICKS,
    heartbeats: int = _HEARTBEATS_A_STRETCH,
) -> Ints:
    """Return rows from all over a table, in stretches so long that their ends cost little."""
    pipeline = table.pipeline
    least = heartbeats * (pipeline.heartbeat_ticks or HEARTBEAT_TICKS)
    most = min(device_ticks // len(pipeline.devices), _MAX_VALUES // max(len(table.features), 1))
    count = max(min(most, _MAX_FRAMED_TICKS) // least, 1)
    if len(table) <= max(min(most, _MAX_FRAMED_TICKS), least):
        return np.arange(len(table))
    firsts = np.linspace(0, len(table) - least, count).astype(np.int64)
    return (firsts[:, None] + np.arange(least)).ravel()


def spread(count: int, most: int) -> Ints:
    """Return at most `most` of the numbers below `count`, in order and the same every time."""
    if count <= most:
        return np.arange(count)
    # A regular stride could fall in step with a daily cycle.
    return np.sort(np.random.default_rng(0).choice(count, most, replace=False))


def with_past(bundle: Bundle, table: FeatureTable, rows: Ints) -> tuple[FeatureTable, Ints]:
    """Return some rows with those that the head looks back on, and where the former are."""
    needed = _past(bundle, rows)
    return table.take(needed), needed.searchsorted(rows)


class Predictor:
    """Encodes some rows once, and predicts them with one device or channel lacking, or none."""

    def __init__(self, bundle: Bundle, table: FeatureTable, rows: Ints) -> None:
        needed = _past(bundle, rows)
        self._bundle, self._sent = bundle, Sent(bundle, table, needed)
        self._sites, self._ticks = table.site_index[needed], table.ticks[needed]
        self._chosen = needed.searchsorted(rows)

    def __call__(self, device: str | None, channel: str | None = None) -> NDArray[Any]:
        sent, bundle, chosen = self._sent, self._bundle, self._chosen
        stacked = sent.lacking(device, channel) if device and channel else sent.stacked(device)
        stacked = bundle.with_history(stacked, self._sites, self._ticks)
        return bundle.predict(stacked[:, chosen], self._ticks[chosen]).prediction


def _sent(bundle: Bundle, table: FeatureTable, rows: Ints) -> Sent:
    """Return what the frames of some rows hold, which for a node that answers is its answers."""
    sent = Sent(bundle, table, rows)
    if bundle.answering:
        some, chosen = with_past(bundle, table, rows)
        (codes,) = bundle.sent(some.values, some.site_index, some.ticks)
        sent.by_node[bundle.inputs[0].name] = codes[:, chosen]
    return sent


def _past(bundle: Bundle, rows: Ints) -> Ints:
    return np.unique((rows - np.arange(bundle.cloud.look_back)[:, None]).clip(min=0))


def _sample_frames(table: FeatureTable, frame_ticks: int) -> tuple[Ints, Ints]:
    """Return the rows of some of the table's frames, and where each frame starts among them."""
    index = np.arange(len(table))
    since_start = index - np.maximum.accumulate(np.where(table.starts, index, 0))
    firsts = np.flatnonzero(since_start % frame_ticks == 0)
    chosen = spread(len(firsts), min(_MAX_FRAMES, _MAX_FRAMED_TICKS // frame_ticks or 1))
    lengths = np.diff(firsts, append=len(table))[chosen]
    bounds = np.concatenate([[0], lengths.cumsum()])
    return np.arange(bounds[-1]) + (firsts[chosen] - bounds[:-1]).repeat(lengths), bounds


def _columns(node: Node, partials: Partials, bounds: Ints, body: float) -> list[dict[str, Any]]:
    tables = node.frames.tables
    shares = _entropies(partials, bounds) if tables else np.ones(len(partials))
    bits = shares / shares.sum() * 8 * body
    alphabets = [None] * len(partials) if tables is None else tables.alphabets.tolist()
    return [
        {"explain": text, "alphabet": alphabet, "bits": round(share, 3)}
        for text, alphabet, share in zip(_explain(node), alphabets, bits.tolist(), strict=True)
    ]


def _explain(node: Node) -> list[str]:
    if node.part.answering:
        return node.part.answering.layout.explain()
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
    rows, output = spread(len(table), most), bundle.cloud.output
    predict = Predictor(bundle, table, rows)
    made = {device: np.atleast_2d(predict(device)) for device in (None, *bundle.devices)}
    facts = [
        _silence_of(own, aimed, rows, {device: it[place] for device, it in made.items()})
        for place, (own, aimed) in enumerate(zip(output.each, table.each, strict=True))
    ]
    return by_target(output, facts)


def _silence_of(
    output: Output, table: FeatureTable, rows: Ints, made: dict[str | None, NDArray[Any]]
) -> dict[str, Any]:
    """Compare one target's predictions, given by silent device, with those under None."""

    def scored(prediction: NDArray[Any]) -> dict[str, Any] | None:
        if table.target is None:
            return None
        scorer = Scorer(output)
        scorer.add(prediction, table.target[rows], table.target_categories)
        return scorer.result()

    full, silent = made.pop(None), {}
    for device, prediction in made.items():
        if output.classes is None:
            change = {"rmse": float(np.sqrt(np.square(prediction - full, dtype=float).mean()))}
        else:
            change = {"agreement": float((prediction == full).mean())}
        score = scored(prediction)
        silent[device] = change | {"score": score and score["value"]}
    return {"score": scored(full), "silent": silent}
