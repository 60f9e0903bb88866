"""How much each value that a device sends can move the prediction.

The model is only asked for predictions, so every family is measured in the same way. A column of
codes gets a scale from what each step between neighbouring codes does, on rows that are near that
step. The scale is then stretched to fit what the column's real moves do, since the effects of many
steps partly cancel. A column of floats gets a slope from those moves alone.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from thinwire.bundle.bundle import Bundle
from thinwire.factoring.sent_partials import Sent
from thinwire.factoring.table import FeatureTable
from thinwire.factoring.tolerance.mixing import coins
from thinwire.operators.blocks import Floats, Ints, Partials
from thinwire.operators.frames.trigger import LIMIT, Trigger
from thinwire.operators.models.interfaces import FLOAT_CODES, floats_of
from thinwire.operators.models.shared import code_alphabets

FAR_MARGIN = 0.5
"""A value is far outside training once it is beyond its range by this share of that range."""

_STEP_PREDICTIONS = 2_000_000
_MOVE_PREDICTIONS = 1_000_000
_MOST_STEPS = 256
_LONGEST_MOVE_TICKS = 8
_MOST_STRETCH = 8
_WIDEST_TABLE = 1 << 18
_THRIFT = 4
"""A model with wide columns is costly to run, so it gets this many times fewer steps, and the
square of that fewer predictions."""
_MOST_EFFECT = 1e6
"""Far beyond any limit, and small enough to leave a sum of steps its precision."""
_STEEPEST = 1e30
"""The slope of a float that never moved, so that any move of it is sent."""


@dataclass(frozen=True)
class Influence:
    """One device's scales, in deviations of the prediction or of its probabilities."""

    lows: Floats
    highs: Floats
    steps: tuple[Floats, ...] = ()
    """For each column of codes, the distance from each of its knots to the next."""
    slopes: Floats | None = None
    knots: tuple[Ints, ...] = ()
    """All of a column's codes, unless it is wide."""

    def trigger(self, limit: float) -> Trigger:
        """Return the rule by which the device speaks once it has moved further than `limit`."""
        slopes = None if self.slopes is None else self.slopes * (LIMIT / limit)
        positions = []
        for steps, knots in zip(self.steps, self.knots, strict=True):
            # All steps past the limit act alike, and cutting them short keeps the table narrow.
            moves = np.minimum(steps * (LIMIT / limit), (LIMIT + 2) * np.diff(knots))
            scale = np.append(0, moves.cumsum()).round()
            positions.append(scale.astype(np.min_scalar_type(int(scale[-1]))))
        sparse = self.knots if any(it[-1] >= len(it) for it in self.knots) else None
        return Trigger(self.lows, self.highs, tuple(positions), slopes, sparse)


class Probe:
    """Measures influence on some `rows` of a table, of which it mixes a `mixed_share`."""

    def __init__(
        self, bundle: Bundle, table: FeatureTable, sent: Sent, rows: Ints, mixed_share: float
    ) -> None:
        self._bundle, self._table, self._sent, self._rows = bundle, table, sent, rows
        self._mixed_share = mixed_share
        self._random = np.random.default_rng(0)
        encoders = [bundle.parts[device].encoder for device in bundle.devices]
        sizes = [it.alphabets for it in encoders if it and it.alphabets is not None]
        is_wide = any((it[it != FLOAT_CODES] > _WIDEST_TABLE).any() for it in sizes)
        thrift = _THRIFT if is_wide else 1
        self._most_steps = _MOST_STEPS // thrift
        steps = sum(int(np.minimum(it, self._most_steps).sum()) for it in sizes) * thrift**2
        columns = sum(len(sent.own[device]) for device in bundle.devices)
        self._rows_a_step = min(max(_STEP_PREDICTIONS // max(2 * steps, 1), 2), 32)
        self._moves = min(max(_MOVE_PREDICTIONS // (2 * columns * thrift**2), 100), 2000)
        usual = self._each_output(sent.stacked()[:, rows], rows)
        self._scales = [float(it.std()) or 1.0 for it in usual]
        """How much each target's prediction varies at all."""

    def influence(self, device: str, seen: FeatureTable) -> Influence:
        """Return a device's scales. `seen` has the values that count as training data."""
        part, width = self._bundle.parts[device], len(self._sent.own[device])
        assert part.encoder is not None
        names = [feature.name for feature in part.features]
        lows, highs = np.array([_usual_range(seen, name) for name in names]).T.copy()
        moves = self._some_moves(device, names)
        coded = [it for it in code_alphabets(part.encoder, width).tolist() if it != FLOAT_CODES]
        own = self._sent.own[device]
        knots = tuple(_knots(own[column][self._rows], it) for column, it in enumerate(coded))
        steps = tuple(self._steps(device, *it, moves) for it in enumerate(knots))
        slopes = [self._slope(device, column, moves) for column in range(len(coded), width)]
        return Influence(lows, highs, steps, np.array(slopes) if slopes else None, knots)

    def _some_moves(self, device: str, names: list[str]) -> tuple[Ints, Ints]:
        """Return rows, and rows shortly before them that lack the same features."""
        later = self._random.choice(self._rows, self._moves)
        earlier = (later - self._random.integers(1, _LONGEST_MOVE_TICKS, len(later))).clip(0)
        missing = np.isnan([self._table.values[name][[later, earlier],] for name in names])
        alike = (missing[:, 0] == missing[:, 1]).all(axis=0)
        return later[alike], earlier[alike]

    def _slope(self, device: str, column: int, moves: tuple[Ints, Ints]) -> float:
        now, before = (self._sent.own[device][column, rows] for rows in moves)
        if not (moved := np.linalg.norm(floats_of(now).astype(np.float64) - floats_of(before))):
            return _STEEPEST
        return float(np.linalg.norm(self._effects(device, column, moves[0], now, before)) / moved)

    def _steps(self, device: str, column: int, codes: Ints, moves: tuple[Ints, Ints]) -> Floats:
        """Return the distance from each of some rising `codes` to the next."""
        sent, count = self._sent.own[device][column], self._rows_a_step
        evenly = np.linspace(0, len(codes) - 1, self._most_steps + 1)
        tried = np.unique(evenly.round().astype(np.int64))
        knots = codes[tried]
        order = self._rows[np.argsort(sent[self._rows] + self._random.random(len(self._rows)))]
        reach = max(len(order) // 20, count)
        near = sent[order].searchsorted(knots[1:]).repeat(count)
        rows = order[
            (near + self._random.integers(-reach, reach, len(near))).clip(0, len(order) - 1)
        ]
        effects = self._effects(
            device, column, rows, knots[:-1].repeat(count), knots[1:].repeat(count)
        )
        spans = np.minimum(effects, _MOST_EFFECT).reshape(-1, count).mean(axis=1)
        steps: Floats = (spans / np.diff(tried)).repeat(np.diff(tried))

        now, before = (sent[rows] for rows in moves)
        scale = np.append(0, steps.cumsum())
        moved = np.linalg.norm(np.interp(now, codes, scale) - np.interp(before, codes, scale))
        if not moved:
            return steps
        stretch = float(
            np.linalg.norm(self._effects(device, column, moves[0], now, before)) / moved
        )
        return steps * min(max(stretch, 1 / _MOST_STRETCH), _MOST_STRETCH)

    def _effects(
        self, device: str, column: int, rows: Ints, first: Partials, second: Partials
    ) -> Floats:
        """Return how far the prediction moves in each row, between two values of a column."""
        own = {name: np.tile(it, 2) for name, it in self._surroundings(device, rows).items()}
        own[device][column], rows = np.concatenate([first, second]), np.tile(rows, 2)
        one, other = np.hsplit(self._outputs(self._sent.given(own, rows), rows), 2)
        with np.errstate(over="ignore", invalid="ignore"):
            return np.asarray(np.linalg.norm(np.nan_to_num(one - other), axis=0), np.float64)

    def _surroundings(self, device: str, rows: Ints) -> dict[str, Partials]:
        """Return a device's partials in some rows, and any that are mixed with them."""
        own = self._sent.own
        if not self._mixed_share:
            return {device: own[device][:, rows]}
        is_mixed = self._random.random(len(rows)) < self._mixed_share
        there = np.where(is_mixed, self._random.choice(self._rows, len(rows)), rows)
        moves = coins(own, len(rows), self._random)
        if len(own) > 1:
            moves[device][:] = 0
        return {
            name: np.take_along_axis(own[name], np.where(it, there, rows), 1)
            for name, it in moves.items()
        }

    def _outputs(self, stacked: Partials, rows: Ints) -> Floats:
        each = zip(self._each_output(stacked, rows), self._scales, strict=True)
        return np.concatenate([own / scale for own, scale in each])

    def _each_output(self, stacked: Partials, rows: Ints) -> Iterator[Floats]:
        bundle, output = self._bundle, self._bundle.cloud.output
        # A value that is held stands for every tick that the head looks back on.
        steady = np.tile(stacked, (bundle.cloud.look_back, 1))
        scores = bundle.scores(steady, self._table.ticks[rows])
        for own, raw in zip(output.each, output.parted(scores), strict=True):
            outcome = own.outcome(raw)
            if own.classes is None:
                yield outcome.prediction[None].astype(np.float64)
            else:
                yield np.asarray(raw if outcome.figures is None else outcome.figures, float)


def _knots(codes: Partials, alphabet: int) -> Ints:
    """Return every code or, of a wide column, some that are closest where its `codes` are."""
    if alphabet <= _WIDEST_TABLE:
        return np.arange(alphabet)
    usual = np.quantile(codes, np.linspace(0, 1, _MOST_STEPS // 2), method="nearest")
    beyond = 2 ** np.arange(33)
    found = [usual, int(usual[0]) - beyond, int(usual[-1]) + beyond]
    return np.unique(np.concatenate(found).clip(0, alphabet - 1))


def _usual_range(table: FeatureTable, name: str) -> tuple[float, float]:
    if name in table.categories:
        return 0, len(table.categories[name]) - 1
    values = table.values[name][np.isfinite(table.values[name])]
    low, high = (float(values.min()), float(values.max())) if len(values) else (0.0, 0.0)
    return low - FAR_MARGIN * (high - low), high + FAR_MARGIN * (high - low)
