"""One encoder for all that several models need of a device, and each model's view of it.

Models of one family share an ordinary encoder of that family.
"""

from collections.abc import Iterator, Mapping
from dataclasses import astuple, replace
from itertools import accumulate, compress, takewhile
from operator import itemgetter
from typing import NamedTuple, TypeVar

import numpy as np

from thinwire.bundle import archive
from thinwire.factoring.splitting.assemble import Piece
from thinwire.factoring.splitting.interval_codes import share_codes, trial_values
from thinwire.factoring.splitting.resolution import Grid, encoder_of
from thinwire.operators.blocks import Floats, Ints, Partials
from thinwire.operators.models.grid import GridEncoder
from thinwire.operators.models.interfaces import Encoder, code_type
from thinwire.operators.models.intervals import IntervalEncoder
from thinwire.operators.models.linear import Adder, SumEncoder
from thinwire.operators.models.shared import (
    MISSING_DISTANCE,
    DistanceView,
    IntervalView,
    PlainView,
    SharedEncoder,
    StackedView,
    View,
)

E = TypeVar("E")
Members = Mapping[str, tuple[tuple[str, ...], E]]
"""By target, the names of some features and the encoder that takes them."""


class Shared(NamedTuple):
    """An encoder, and by target the view of its partials."""

    piece: Piece
    views: dict[str, View]


def shared_encoder(pieces: Mapping[str, Piece], as_codes: bool) -> Shared:
    """Unite a device's pieces, given by target. With `as_codes`, floats are sent as codes."""
    groups = sorted(_by_family(pieces), key=lambda it: it.piece.encoder.alphabets is None)
    if len(groups) == 1 and as_codes == (groups[0].piece.encoder.alphabets is not None):
        return groups[0]
    names = tuple(dict.fromkeys(name for it in groups for name in it.piece.features))
    widths = tuple(width_of(it.piece) for it in groups)
    encoder = SharedEncoder(
        tuple(it.piece.encoder for it in groups),
        tuple(_places(it.piece.features, names) for it in groups),
        widths,
        as_codes,
    )
    views = {
        target: moved(view, np.arange(first, first + width))
        for it, first, width in zip(groups, accumulate(widths, initial=0), widths, strict=False)
        for target, view in it.views.items()
    }
    return Shared(Piece(names, encoder), views)


def width_of(piece: Piece) -> int:
    return len(piece.encoder.encode(np.full((len(piece.features), 1), np.nan)))


def moved(view: View, places: Ints) -> View:
    """Return the view for when each row `r` is at `places[r]`."""
    if isinstance(view, StackedView):
        return replace(view, views=tuple(moved(it, places) for it in view.views))
    return replace(view, rows=places[view.rows])


def _by_family(pieces: Mapping[str, Piece]) -> Iterator[Shared]:
    def of(kind: type[E]) -> Members[E]:
        return {
            target: (it.features, it.encoder)
            for target, it in pieces.items()
            if isinstance(it.encoder, kind)
        }

    trees, linear, whole = of(IntervalEncoder), of(SumEncoder), of(GridEncoder)
    if trees:
        yield _intervals(trees)
    if linear:
        yield min(_sums(linear), _terms(linear), key=lambda it: width_of(it.piece))
    yield from _grids(whole)
    alike: dict[bytes, Shared] = {}
    for target, piece in pieces.items():
        if target not in {*trees, *linear, *whole}:
            same = archive.digest([piece.features, piece.encoder])
            view = _plain(np.arange(width_of(piece)), piece.encoder)
            alike.setdefault(same, Shared(piece, {})).views[target] = view
    yield from alike.values()


def _intervals(members: Members[IntervalEncoder]) -> Shared:
    """Cut each feature at the thresholds of all the models."""
    users: dict[str, dict[str, IntervalEncoder]] = {}
    for target, (names, encoder) in members.items():
        for name, edges, codes in zip(names, encoder.edges, encoder.codes, strict=True):
            users.setdefault(name, {})[target] = IntervalEncoder((edges,), (codes,))
    all_edges, all_codes = [], []
    lookups: dict[tuple[str, str], Partials] = {}
    for name, encoders in users.items():
        edges = np.unique(np.concatenate([it.edges[0] for it in encoders.values()]))
        tried = np.concatenate([it.encode(trial_values(edges)[None]) for it in encoders.values()])
        edges, codes, firsts = share_codes(edges, tried.T)
        all_edges.append(edges)
        all_codes.append(codes)
        lookups |= {(name, it): own[firsts] for it, own in zip(encoders, tried, strict=True)}
    views: dict[str, View] = {
        target: IntervalView(
            _places(names, tuple(users)),
            tuple(lookups[name, target].astype(code_type(encoder.alphabets)) for name in names),
        )
        for target, (names, encoder) in members.items()
    }
    return Shared(Piece(tuple(users), IntervalEncoder(tuple(all_edges), tuple(all_codes))), views)


def _terms(members: Members[SumEncoder]) -> Shared:
    """Send each feature once, and leave the models' sums to whoever takes the partial."""
    names = tuple(dict.fromkeys(name for own, _ in members.values() for name in own))
    centres: dict[int, float] = {}
    for own, encoder in members.values():
        measured = _places(own, names)[encoder.measured]
        centres = dict(zip(measured.tolist(), encoder.centres.tolist(), strict=True)) | centres
    centres = dict(sorted(centres.items()))
    shared, shared_centres = np.array(list(centres), np.int64), np.array(list(centres.values()))
    codings: dict[bytes, tuple[int, int, Floats, Ints]] = {}
    views: dict[str, View] = {}
    for target, (own, encoder) in members.items():
        places, coder = _places(own, names), encoder.coder
        rows = shared.searchsorted(places[encoder.measured])
        coded = [
            codings.setdefault(archive.digest(it), (len(shared) + len(codings), *it))[0]
            for it in zip(places[encoder.coded].tolist(), coder.edges, coder.codes, strict=True)
        ]
        distances = DistanceView(rows, shared_centres[rows] - encoder.centres, encoder.fills)
        codes = _plain(np.array(coded, np.int64), encoder)
        views[target] = StackedView((distances, codes), encoder.adder)
    united = SumEncoder(
        measured=shared,
        centres=shared_centres,
        fills=np.full(len(shared), MISSING_DISTANCE),
        coded=np.array([it[1] for it in codings.values()], np.int64),
        coder=IntervalEncoder(
            tuple(it[2] for it in codings.values()), tuple(it[3] for it in codings.values())
        ),
        adder=None,
    )
    return Shared(Piece(names, united), views)


def _sums(members: Members[SumEncoder]) -> Shared:
    """Send what each model would by itself, one after another."""
    names = tuple(dict.fromkeys(name for own, _ in members.values() for name in own))
    encoders = [encoder for _, encoder in members.values()]
    places = [_places(own, names) for own, _ in members.values()]
    adders = [it.adder or Adder(np.eye(len(it.measured) + len(it.coded))) for it in encoders]
    outputs = sum(it.weights.shape[1] for it in adders)
    weights, lookups = np.zeros((sum(len(it.weights) for it in adders), outputs)), {}
    views: dict[str, View] = {}
    distance, code, output = 0, sum(len(it.measured) for it in encoders), 0
    for target, encoder, adder in zip(members, encoders, adders, strict=True):
        rows = [
            *range(distance, distance := distance + len(encoder.measured)),
            *range(code, code := code + len(encoder.coded)),
        ]
        own = np.arange(output, output := output + adder.weights.shape[1])
        weights[np.ix_(rows, own)] = adder.weights
        for row, lookup in zip(adder.lookup_rows, adder.lookups, strict=True):
            lookups[rows[row]] = np.pad(lookup, ((own[0], outputs - output), (0, 0)))
        views[target] = _plain(own, encoder)
    pairs = list(zip(places, encoders, strict=True))
    united = SumEncoder(
        measured=np.concatenate([own[it.measured] for own, it in pairs]),
        centres=np.concatenate([it.centres for it in encoders]),
        fills=np.concatenate([it.fills for it in encoders]),
        coded=np.concatenate([own[it.coded] for own, it in pairs]),
        coder=IntervalEncoder(
            tuple(edges for it in encoders for edges in it.coder.edges),
            tuple(codes for it in encoders for codes in it.coder.codes),
        ),
        adder=Adder(weights, tuple(lookups), tuple(lookups.values())),
    )
    return Shared(Piece(names, united), views)


def _grids(members: Members[GridEncoder]) -> Iterator[Shared]:
    """Send each feature once for all the whole models that take it at the same resolution."""
    groups: list[tuple[dict[str, Grid], list[str]]] = [({}, []) for _ in members]
    for target, (names, encoder) in members.items():
        own = dict(zip(names, map(Grid, *astuple(encoder)), strict=True))
        grids, targets = next(it for it in groups if it[0] | own == own | it[0])
        grids |= own
        targets.append(target)
    for grids, targets in takewhile(itemgetter(1), groups):
        piece, views = Piece(tuple(grids), united := encoder_of(list(grids.values()))), {}
        sent = _grid_columns(piece.features, united)
        for target in targets:
            rows = _places(_grid_columns(*members[target]), sent)
            views[target] = _plain(rows, members[target][1])
        yield Shared(piece, dict(views))


def _grid_columns(names: tuple[str, ...], encoder: GridEncoder) -> tuple[str, ...]:
    kinds = (encoder.points > 0, encoder.escapes, encoder.doubles)
    return tuple(f"{kind} {it}" for kind, has in enumerate(kinds) for it in compress(names, has))


def _plain(rows: Ints, encoder: Encoder) -> PlainView:
    return PlainView(rows, code_type(encoder.alphabets).name)


def _places(some: tuple[str, ...], names: tuple[str, ...]) -> Ints:
    place = {name: index for index, name in enumerate(names)}
    return np.array([place[name] for name in some], np.int64)
