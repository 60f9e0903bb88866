"""Networks as deployed: ONNX graphs on onnxruntime, and the arithmetic on either side of them.

A node's network ends in a `Sending`, which turns its outputs into a partial. Whoever takes that
partial begins with a `Receiving`. The first column of a partial has one value more than a network
can give. It marks silence, and reaches the next network as a flag beside zeros.
"""

import os
import threading
from bisect import bisect_left
from dataclasses import dataclass
from functools import cached_property
from math import isnan
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from thinwire.operators.blocks import Bools, Floats, Ints, Partials
from thinwire.operators.errors import UserError
from thinwire.operators.models.interfaces import Head, code_type

Singles: TypeAlias = NDArray[np.float32]

FLOAT_BITS = 32
SILENT_FLOAT = 2.0**100
LARGEST_FLOAT = 2.0**20
"""Float partials are clipped to this, so that none is taken for silence or overflows a head."""

_CHUNK_VALUES = 1 << 16
"""Graphs run on about this many inputs at a time, which keeps their layers in cache."""
_MAX_CHUNK_ROWS = 512
_TOLERANCE = 1e-3
_WEIGHTS_FOLDER = "session.model_external_initializers_file_folder_path"
_FEW_INPUTS = 64
"""One tick of up to this many is scaled more quickly in plain Python than by numpy."""


def open_session(onnx: bytes) -> Any:
    """Return an onnxruntime session that runs on the caller's thread."""
    try:
        import onnxruntime
    except ImportError as error:
        raise UserError(
            "this bundle holds a network, which needs onnxruntime: pip install onnxruntime"
        ) from error
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.log_severity_level = 4
    options.add_session_config_entry("session.load_model_format", "ONNX")
    # Nothing can be found under this, so a graph that names another file cannot read it.
    options.add_session_config_entry(_WEIGHTS_FOLDER, os.devnull)
    try:
        return onnxruntime.InferenceSession(onnx, options, providers=["CPUExecutionProvider"])
    except Exception as error:  # onnxruntime's have no base of their own.
        reason = str(error).strip().partition("\n")[0][:200]
        raise UserError(
            f"onnxruntime {onnxruntime.__version__} cannot load the network ({reason})."
        ) from error


@dataclass(frozen=True, eq=False)
class Graph:
    """An ONNX graph from float32 rows to float32 rows, with test vectors."""

    onnx: NDArray[np.uint8]
    probes: NDArray[np.float16]
    """Some inputs: (rows, channels), or (rows, channels, length) for windows."""
    expected: Singles
    """What they gave where the graph was made."""
    exact: bool = False
    """Whether it is of integer operators, which must give the same bits on every CPU."""

    def run(self, inputs: Singles) -> Singles:
        """Turn (channels, ticks) or (channels, length, ticks) into (outputs, ticks)."""
        session, name = self._session
        rows = inputs.reshape(*self.probes.shape[1:], inputs.shape[-1])
        outputs = np.empty((self.expected.shape[1], rows.shape[-1]), np.float32)
        step = min(max(_CHUNK_VALUES // self.probes[0].size, 8), _MAX_CHUNK_ROWS)
        ticks_first = (rows.ndim - 1, *range(rows.ndim - 1))
        for start in range(0, rows.shape[-1], step):
            chunk = rows[..., start : start + step].transpose(ticks_first)
            feed = {name: np.ascontiguousarray(chunk, np.float32)}
            outputs[:, start : start + step] = session.run(None, feed)[0].T
        return outputs

    def run_one(self, inputs: Any) -> list[float]:
        """Turn one tick's inputs, end to end, into its outputs."""
        return self._bound.run(inputs)

    def check(self) -> None:
        """Load the graph and try its test vectors, unless that has been done."""
        _ = self._session

    @cached_property
    def _bound(self) -> "_BoundRow":
        return _BoundRow(*self._session, self.probes.shape[1:], self.expected.shape[1])

    @cached_property
    def _session(self) -> tuple[Any, str]:
        session = open_session(self.onnx.tobytes())
        name = session.get_inputs()[0].name
        given = session.run(None, {name: self.probes.astype(np.float32)})[0]
        allowed = 0 if self.exact else _TOLERANCE * max(np.abs(self.expected).max(), 1)
        if not (error := np.abs(given - self.expected).max()) <= allowed:
            raise UserError(
                f"the bundle's network fails its test vectors on this machine: an output is off by "
                f"{error:.3g}, and at most {allowed:.3g} was expected. Install the version of "
                "onnxruntime that it was trained with, which `thinwire inspect --json` shows."
            )
        return session, name


class _BoundRow(threading.local):
    """A session bound to each thread's own arrays for one row, which makes a call cheaper."""

    def __init__(self, session: Any, name: str, shape: tuple[int, ...], outputs: int) -> None:
        given, made = np.zeros((1, *shape), np.float32), np.zeros((1, outputs), np.float32)
        binding, made_name = session.io_binding(), session.get_outputs()[0].name
        binding.bind_input(name, "cpu", 0, np.float32, given.shape, given.ctypes.data)
        binding.bind_output(made_name, "cpu", 0, np.float32, made.shape, made.ctypes.data)
        self._parts = (session, binding, given.reshape(-1), made[0])

    def run(self, inputs: Any) -> list[float]:
        session, binding, given, made = self._parts
        given[:] = inputs
        session.run_with_iobinding(binding)
        outputs: list[float] = made.tolist()
        return outputs


@dataclass(frozen=True, eq=False)
class Scaling:
    """From features to a network's inputs. As an encoder, it sends those inputs as floats."""

    sources: NDArray[np.int32]
    """(channels, length): the feature behind each input."""
    centres: Floats
    """Each channel's training mean, which also stands in for a missing value."""
    spreads: Floats
    lows: Floats
    highs: Floats
    """Values are clipped to these, so that a wild reading cannot swamp the rest."""
    categories: Ints
    """For each channel, the category that it is one for, or -1 if it is a number."""

    @property
    def alphabets(self) -> None:
        """Inputs are floats."""

    def apply(self, features: Floats) -> Singles:
        """Turn (features, ticks) into (channels, length, ticks)."""
        values = features[self.sources].astype(np.float64, copy=False)
        missing = np.isnan(values)
        if len(texts := self._texts):
            values[texts] = values[texts] == self.categories[texts, None, None]
        np.maximum(values, self.lows[:, None, None], out=values)
        np.minimum(values, self.highs[:, None, None], out=values)
        values -= self.centres[:, None, None]
        values /= self.spreads[:, None, None]
        values[missing] = 0
        return values.astype(np.float32)

    def apply_one(self, features: list[float]) -> Any:
        """As `apply`, for one tick."""
        if self._plain is None:
            return self.apply(np.array(features)[:, None]).ravel()
        # A missing value fails all three comparisons.
        return [
            (value - centre) / spread
            if low <= (value := features[source]) <= high
            else (low - centre) / spread
            if value < low
            else (high - centre) / spread
            if value > high
            else 0.0
            for source, low, high, centre, spread in self._plain
        ]

    def encode(self, features: Floats) -> Partials:
        """Turn (features, ticks) into (inputs, ticks)."""
        return self.apply(features).reshape(self.sources.size, features.shape[1])

    def explain(self, features: list[str]) -> list[str]:
        """Name the feature behind each input."""
        return [f"{features[source]}, scaled" for source in self.sources.flat]

    @cached_property
    def _texts(self) -> Ints:
        return np.flatnonzero(self.categories >= 0)

    @cached_property
    def _plain(self) -> list[tuple[Any, ...]] | None:
        """Each input's source, bounds, centre and spread, if all are numbers and they are few."""
        if len(self._texts) or self.sources.size > _FEW_INPUTS:
            return None
        scales = np.column_stack([self.lows, self.highs, self.centres, self.spreads]).tolist()
        channels = zip(self.sources.tolist(), scales, strict=True)
        return [(source, *own) for sources, own in channels for source in sources]


@dataclass(frozen=True, eq=False)
class Sending:
    """From a network's outputs to a partial."""

    width: int
    edges: Singles | None
    """A code is the number of these below an output. None where floats are sent."""

    @cached_property
    def alphabets(self) -> Ints | None:
        """How many codes each column has."""
        if self.edges is None:
            return None
        codes = len(self.edges) + 1
        return np.array([codes + 1] + [codes] * (self.width - 1), np.int64)

    def apply(self, outputs: Singles, silent: Bools | np.bool_) -> Partials:
        """Turn (width, ticks) outputs into partials."""
        partials: Partials
        if self.edges is None:
            partials, marker = outputs.clip(-LARGEST_FLOAT, LARGEST_FLOAT), SILENT_FLOAT
        else:
            partials = self.edges.searchsorted(outputs).astype(code_type(self.alphabets))
            marker = len(self.edges) + 1
        if silent.any():
            partials[:, silent] = 0
            partials[0, silent] = marker
        return partials

    def apply_one(self, outputs: list[float]) -> Partials:
        """As `apply`, for the outputs of a tick that is not silent."""
        if self.edges is None:
            return self.apply(np.array(outputs, np.float32)[:, None], np.False_)
        edges, kind = self._plain
        return np.array([bisect_left(edges, it) for it in outputs], kind)[:, None]

    @cached_property
    def _plain(self) -> tuple[list[float], np.dtype[Any]]:
        assert self.edges is not None
        return self.edges.tolist(), code_type(self.alphabets)


@dataclass(frozen=True, eq=False)
class Receiving:
    """From stacked partials to a network's inputs: their values, then a flag for each sender."""

    widths: Ints
    bits: Ints
    """Of each sender. Codes are spread evenly from -1 to 1."""

    def apply(self, stacked: Partials) -> Singles:
        """Turn (width, ..., ticks) partials into (width + senders, ..., ticks)."""
        firsts, senders, markers, steps, lowest = self._columns
        flat = stacked.reshape(len(senders), -1)
        silent = flat[firsts] >= markers
        values = flat.astype(np.float32, copy=False) * steps + lowest
        values[silent[senders]] = 0
        inputs = np.concatenate([values, silent], dtype=np.float32)
        return inputs.reshape(len(inputs), *stacked.shape[1:])

    @cached_property
    def _columns(self) -> tuple[Ints, Ints, Floats, Singles, Singles]:
        senders = np.arange(len(self.widths)).repeat(self.widths)
        coded, levels = self.bits[:, None] < FLOAT_BITS, 2.0 ** self.bits[:, None]
        return (
            self.widths.cumsum() - self.widths,
            senders,
            np.where(coded, levels, SILENT_FLOAT),
            np.where(coded, 2 / (levels - 1), 1).astype(np.float32)[senders],
            -coded.astype(np.float32)[senders],
        )


@dataclass(frozen=True, eq=False)
class NetworkEncoder:
    """A device's network."""

    scaling: Scaling
    graph: Graph
    sending: Sending

    @property
    def alphabets(self) -> Ints | None:
        """How many codes each output has, or None for floats."""
        return self.sending.alphabets

    def encode(self, features: Floats) -> Partials:
        """Turn (features, ticks) into (outputs, ticks)."""
        if features.shape[1] == 1 and not all(map(isnan, values := features.T.tolist()[0])):
            return self.sending.apply_one(self.graph.run_one(self.scaling.apply_one(values)))
        step = max(16 * _CHUNK_VALUES // self.scaling.sources.size, 1)
        silent = np.asarray(np.isnan(features).all(axis=0))
        outputs = np.zeros((self.sending.width, len(silent)), np.float32)
        # A job asks for the silent partial as it starts, which is when a fault should stop it.
        self.graph.check()
        for start in range(0, len(silent), step):
            if not silent[some := slice(start, start + step)].all():
                outputs[:, some] = self.graph.run(self.scaling.apply(features[:, some]))
        return self.sending.apply(outputs, silent)

    def explain(self, features: list[str]) -> list[str]:
        """Say what each output is."""
        over = ", ".join(features) if len(features) <= 3 else f"{len(features):,} features"
        return [f"output {i + 1} of a network over {over}" for i in range(self.sending.width)]


@dataclass(frozen=True, eq=False)
class NetworkMerger:
    """A gateway's network. It is silent when all that it takes is."""

    receiving: Receiving
    graph: Graph
    sending: Sending

    @property
    def alphabets(self) -> Ints | None:
        """How many codes each output has, or None for floats."""
        return self.sending.alphabets

    def merge(self, stacked: Partials) -> Partials:
        """Turn stacked partials into (outputs, ticks)."""
        inputs = self.receiving.apply(stacked)
        return self.sending.apply(self.graph.run(inputs), inputs[len(stacked) :].all(axis=0))


@dataclass(frozen=True, eq=False)
class NetworkHead:
    """The cloud's network. Rows beyond the partials of `look_back` ticks are the calendar's."""

    receiving: Receiving
    graph: Graph
    centre: float = 0.0
    spread: float = 1.0
    """Bring the graph's output to the units of the target."""
    look_back: int = 1

    def scores(self, stacked: Partials) -> Floats:
        """Turn stacked partials into (outputs, ticks)."""
        width, ticks = int(self.receiving.widths.sum()), stacked.shape[1]
        sent, dates = stacked[: width * self.look_back], stacked[width * self.look_back :]
        inputs = self.receiving.apply(sent.reshape(self.look_back, width, ticks).swapaxes(0, 1))
        if len(dates):
            dates = dates[:, None].repeat(self.look_back, axis=1)
            inputs = np.concatenate([inputs, dates], dtype=np.float32)
        return self.graph.run(inputs).astype(np.float64) * self.spread + self.centre


@dataclass(frozen=True, eq=False)
class MonolithHead:
    """A whole network in the cloud, over floats as they are sent or over another head's scores."""

    graph: Graph
    order: Ints
    """The row behind each of the graph's inputs."""
    centre: float = 0.0
    spread: float = 1.0
    first: Head | None = None

    def scores(self, stacked: Partials) -> Floats:
        """Turn stacked partials into (outputs, ticks)."""
        rows = self.first.scores(stacked) if self.first else stacked
        outputs = self.graph.run(rows[self.order].astype(np.float32, copy=False))
        return outputs.astype(np.float64) * self.spread + self.centre
