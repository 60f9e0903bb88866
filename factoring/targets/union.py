"""From a bundle for each target to one bundle that gives the predictions of all.

Its report has what `measure` gives for the frames. What belongs to one target is under
`targets`, by name: the keys that its own bundle had, and as `alone` that bundle's `bytes`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from thinwire.bundle.bundle import Bundle
from thinwire.factoring.splitting.assemble import Piece, assemble
from thinwire.factoring.table import FeatureTable
from thinwire.factoring.targets.encoders import moved, shared_encoder, width_of
from thinwire.operators.blocks import Ints
from thinwire.operators.models.interfaces import Merger, code_type
from thinwire.operators.models.shared import (
    PlainView,
    SharedHead,
    SharedMerger,
    SharedOutput,
    StackedView,
    View,
    ViewingHead,
    code_alphabets,
)

_OF_FRAMES = ("savings", "tolerance")
"""What a target's own report says of frames that are no longer sent, besides `measure`'s keys."""


class _Columns(NamedTuple):
    """Some of the union's columns, and the view that each target has of them."""

    alphabets: Ints
    views: dict[str, View]


def unite(members: Mapping[str, Bundle], table: FeatureTable) -> Bundle:
    """Unite bundles that were made from `table`, given by target. No prediction changes."""
    wiring = _Wiring(members, table)
    sent = _stacked([wiring.sent(node) for node in table.pipeline.inputs(None)])
    calendar, look_back = wiring.own(None), max(it.cloud.look_back for it in members.values())
    heads, scores = [], []
    for target, member in members.items():
        unseen = look_back - member.cloud.look_back
        ticks = [sent._replace(views={})] * unseen + [sent] * member.cloud.look_back
        heads.append(ViewingHead(_stacked([*ticks, calendar]).views[target], member.cloud.head))
        silence = np.concatenate([node.silence for node in member.inputs] * member.cloud.look_back)
        scores.append(member.scores(silence, np.zeros(1, np.int64)))
    output = SharedOutput(
        members=tuple(replace(it.cloud.output, name=target) for target, it in members.items()),
        widths=tuple(map(len, scores)),
        kinds=tuple(it.dtype.name for it in scores),
    )
    head, description = SharedHead(tuple(heads)), f"{len(members)} targets on one set of frames"
    bundle = assemble(table, wiring.pieces, head, output, description, wiring.mergers, look_back)
    report = bundle.cloud.report
    for target, member in members.items():
        own = member.cloud.report
        kept = {key: it for key, it in own.items() if key not in (*report, *_OF_FRAMES)}
        report["targets"][target] |= {"model": own["model"], "alone": own["bytes"]} | kept
    return bundle


def alone(bundle: Bundle, target: str) -> Bundle:
    """Return a united bundle's model of one target, on the same frames."""
    cloud, place = bundle.cloud, bundle.pipeline.recording.targets.index(target)
    assert isinstance(cloud.head, SharedHead)
    report = cloud.report | cloud.report["targets"][target]
    del report["targets"]
    output = replace(cloud.output.each[place], name="")
    own = replace(cloud, head=cloud.head.heads[place], output=output, report=report)
    parts = {name: replace(part, answering=None) for name, part in bundle.parts.items()}
    return Bundle(bundle.pipeline.aimed_at(target), parts, own)


class _Wiring:
    """Works out the encoders and mergers from the devices up."""

    def __init__(self, members: Mapping[str, Bundle], table: FeatureTable) -> None:
        self._members, self._pipeline = members, table.pipeline
        parts = [part for it in members.values() for part in it.parts.values()]
        steps = [step for part in parts for step in (part.encoder, part.merger) if step]
        self._as_codes = any(step.alphabets is not None for step in steps)
        self.pieces: dict[str | None, Piece] = {}
        self.mergers: dict[str, Merger] = {}

    def own(self, owner: str | None) -> _Columns:
        """Return the columns of a device's own features, or for None those of the calendar."""
        pieces = {}
        for target, member in self._members.items():
            part = member.parts[owner] if owner else member.cloud.calendar
            if part.encoder:
                pieces[target] = Piece(tuple(it.name for it in part.features), part.encoder)
        if not pieces:
            return _stacked([])
        piece, views = shared_encoder(pieces, self._as_codes)
        self.pieces[owner] = piece
        return _Columns(code_alphabets(piece.encoder, width_of(piece)), views)

    def sent(self, node: str) -> _Columns:
        """Return what a node sends. It leaves merging to those above it if that is no wider."""
        given = _stacked([self.own(node), *map(self.sent, self._pipeline.inputs(node))])
        merging, merged = {}, []
        for target, member in self._members.items():
            if merger := member.parts[node].merger:
                merging[target] = StackedView((given.views[target],), merger)
                width = len(member.node(node).silence)
                view = PlainView(np.arange(width), code_type(merger.alphabets).name)
                merged.append(_Columns(code_alphabets(merger, width), {target: view}))
        others = {target: view for target, view in given.views.items() if target not in merging}
        passed = np.array(sorted({row for it in others.values() for row in _rows(it)}), np.int64)
        places = passed.searchsorted(np.arange(len(given.alphabets)))
        views = {target: moved(view, places) for target, view in others.items()}
        sent = _stacked([_Columns(given.alphabets[passed], views), *merged])
        if np.log2(sent.alphabets).sum() >= np.log2(given.alphabets).sum():
            return given._replace(views=given.views | merging)
        alphabets = sent.alphabets if self._as_codes else None
        self.mergers[node] = SharedMerger(passed, tuple(merging.values()), alphabets)
        return sent


def _stacked(stack: Sequence[_Columns]) -> _Columns:
    views: dict[str, list[View]] = {}
    first = 0
    for columns in stack:
        places = np.arange(first, first := first + len(columns.alphabets))
        for target, view in columns.views.items():
            views.setdefault(target, []).append(moved(view, places))
    return _Columns(
        np.concatenate([np.empty(0, np.int64), *(it.alphabets for it in stack)]),
        {it: own[0] if len(own) == 1 else StackedView(tuple(own)) for it, own in views.items()},
    )


def _rows(view: View) -> list[int]:
    if isinstance(view, StackedView):
        return [row for it in view.views for row in _rows(it)]
    return list(view.rows.tolist())
