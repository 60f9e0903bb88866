"""The C of each kind of encoder.

A writer adds the templates that define `tw_encode`, with the encoder's numbers as their data. To
export another kind, write one and list it in `WRITERS`. Nothing else knows the kinds.
"""

import re
from collections.abc import Callable
from typing import Any

import numpy as np

from thinwire.firmware.perceptron import read_layers
from thinwire.firmware.source import Source, narrowest, starts_of
from thinwire.operators.errors import UserError
from thinwire.operators.models import linear, networks
from thinwire.operators.models.grid import GridEncoder
from thinwire.operators.models.interfaces import Encoder
from thinwire.operators.models.intervals import IntervalEncoder
from thinwire.operators.models.linear import SumEncoder
from thinwire.operators.models.networks import NetworkEncoder, Scaling
from thinwire.operators.models.shared import SharedEncoder

_ENCODER_FUNCTIONS = re.compile(r"\btw_(encode|interval_code|scaled_input)\b")


def add_encoder(source: Source, encoder: Encoder) -> None:
    if type(encoder) not in WRITERS:
        raise UserError(
            f"a {type(encoder).__name__} has no twin in C. Use trees, a linear model, or "
            "`train --model mlp --int8`."
        )
    WRITERS[type(encoder)](source, encoder)


def _trees(source: Source, encoder: IntervalEncoder) -> None:
    _intervals(source, encoder)
    source.add("tw_trees.c")


def _intervals(source: Source, encoder: IntervalEncoder) -> None:
    source.use(INTERVALS=True)
    arrays: dict[str, Any] = {
        "thresholds": source.keys(np.concatenate(encoder.edges), down=True),
        "starts": starts_of(encoder.edges),
    }
    if any((it != np.arange(len(it)) + 1).any() for it in encoder.codes):
        source.use(SHARED_CODES=True)
        arrays["interval_codes"] = narrowest(np.concatenate(encoder.codes))
    source.add_data("tw_intervals.c", arrays)


def _sums(source: Source, encoder: SumEncoder) -> None:
    sources, adder = np.concatenate([encoder.measured, encoder.coded]), encoder.adder
    arrays: dict[str, Any] = {
        "TERMS": len(sources),
        "DISTANCES": len(encoder.measured),
        "LARGEST": linear.LARGEST,
        "sources": narrowest(sources),
        "centres": np.asarray(encoder.centres, np.float64),
        "fills": np.asarray(encoder.fills, np.float64),
    }
    if len(encoder.coded):
        _intervals(source, encoder.coder)
    if adder:
        arrays["weights"] = np.asarray(adder.weights, np.float64)
    if adder and adder.lookups:
        by_row = dict(zip(adder.lookup_rows, adder.lookups, strict=True))
        lookups = [by_row.get(row, np.empty(0)).T.ravel() for row in range(len(sources))]
        arrays |= {"lookup_starts": starts_of(lookups), "lookups": np.concatenate(lookups)}
    source.use(ARITHMETIC=True, ADDER=adder, LOOKUPS=adder and adder.lookups)
    source.add_data("tw_sums.c", arrays)


def _grid(source: Source, encoder: GridEncoder) -> None:
    arrays: dict[str, Any] = {
        "PLACES": int(np.count_nonzero(encoder.points)),
        "ESCAPES": int(np.count_nonzero(encoder.escapes)),
        "LARGEST": linear.LARGEST,
    }
    arrays |= {name: getattr(encoder, name) for name in ("origins", "steps", "divisors")}
    arrays |= {name: narrowest(getattr(encoder, name)) for name in ("points", "escapes", "doubles")}
    source.use(ARITHMETIC=True)
    source.add_data("tw_grid.c", arrays)


def _scaling(source: Source, scaling: Scaling) -> None:
    arrays: dict[str, Any] = {
        "LENGTH": scaling.sources.shape[1],
        "sources": narrowest(scaling.sources),
        "categories": scaling.categories.astype(np.int32),
    }
    for name in ("lows", "highs", "centres", "spreads"):
        arrays[name] = np.asarray(getattr(scaling, name), np.float64)
    source.use(ARITHMETIC=True, SCALING=True)
    source.add_data("tw_scaling.c", arrays)


def _inputs(source: Source, scaling: Scaling) -> None:
    _scaling(source, scaling)
    source.add("tw_inputs.c")


def _network(source: Source, encoder: NetworkEncoder) -> None:
    layers, edges = read_layers(encoder.graph), encoder.sending.edges
    _scaling(source, encoder.scaling)
    widest = max(it.weights.shape[0] for it in layers)
    silence = encoder.sending.apply(np.zeros((encoder.sending.width, 1), np.float32), np.True_)
    arrays: dict[str, Any] = {
        "LAYERS": len(layers),
        "WIDEST": widest,
        "SILENCE": (silence.view(np.uint32) if edges is None else silence).item(0),
        "weights": np.concatenate([it.weights.T.ravel() for it in layers]),
        "biases": np.concatenate([it.biases for it in layers]),
        "scales": np.concatenate([it.scales for it in layers]),
    }
    arrays |= {"LARGEST": networks.LARGEST_FLOAT} if edges is None else {"edges": edges}
    rows = [
        ((*it.weights.shape, it.step, it.zero, it.has_relu), f"layer {number}")
        for number, it in enumerate(layers, 1)
    ]
    source.scratch_bytes = 4 * widest
    source.use(SINGLES=True, OUTPUT_CODES=edges is not None)
    source.add("tw_perceptron.c", data=source.declare(arrays), layers=source.rows(rows, 12))


def _shared(source: Source, encoder: SharedEncoder) -> None:
    """Write each member as if it were alone, in one file, and then give it names of its own."""
    calls, first = [], 0
    members = zip(encoder.encoders, encoder.takes, encoder.widths, strict=True)
    for number, (member, taken, width) in enumerate(members, 1):
        own = Source()
        own.types = source.types
        add_encoder(own, member)
        text = "\n".join(map(own.render, own.templates))
        text = _ENCODER_FUNCTIONS.sub(rf"\g<0>_{number}", text)
        text = text.replace("TW_WIDTH", str(width)).replace("TW_FEATURES", str(len(taken)))
        source.written[f"tw_model_{number}.c"] = text
        source.uses |= own.uses & {"ARITHMETIC", "SINGLES"}
        source.data_bytes += own.data_bytes
        source.scratch_bytes = max(source.scratch_bytes, own.scratch_bytes)
        calls.append(((f"tw_encode_{number}", first, len(taken)), type(member).__name__))
        first += width
    source.scratch_bytes += source.constants["FEATURES"] * source.types["real"].itemsize
    source.add(
        "tw_models.c",
        names=", ".join(name for (name, *_), _ in calls),
        data=source.array("taken", narrowest(np.concatenate(encoder.takes))),
        models=source.rows(calls, 8),
    )


WRITERS: dict[type, Callable[[Source, Any], None]] = {
    IntervalEncoder: _trees,
    SumEncoder: _sums,
    GridEncoder: _grid,
    Scaling: _inputs,
    NetworkEncoder: _network,
    SharedEncoder: _shared,
}
