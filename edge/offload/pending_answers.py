"""A deployed node's answers: its own go to the local sink at once, and the cloud's are awaited."""

import time
from collections.abc import Collection, Iterator
from datetime import UTC, datetime, timedelta
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from thinwire.bundle.bundle import Bundle
from thinwire.bundle.pipeline import Pipeline
from thinwire.edge.offload.answerer import Answered
from thinwire.edge.offload.local_sink import Line, Sink
from thinwire.edge.offload.signals import Hook, LinkGauge, SystemGauge
from thinwire.edge.uplink.sender import Uplink
from thinwire.operators.blocks import Ints
from thinwire.operators.errors import BadData, UserError
from thinwire.operators.join.lacking import stack_lacking
from thinwire.operators.join.revisions import account, revision
from thinwire.operators.models.interfaces import MADE_AT, Place
from thinwire.operators.models.output import Output
from thinwire.operators.offload.policy import Signals
from thinwire.runtime.counters import Counters
from thinwire.runtime.store import Store
from thinwire.transport.replies import read_reply
from thinwire.transport.topics import sender_of

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


class _Awaited(NamedTuple):
    asked_s: float
    due_s: float
    output: Output
    line: Line
    """The node's own answer."""


class PendingAnswers:
    """A deployed node's `AnswerHandler`. The sink gets a line for each answer, at least once."""

    def __init__(
        self, pipeline: Pipeline, sink: Sink | None, hook: Hook, store: Store, counters: Counters
    ) -> None:
        self._sink = sink
        self._store = store
        self._counters = counters
        self._receipts_s = pipeline.receipts_ns / 1e9
        self._patience_s = self._receipts_s + pipeline.offload.costs.timeout_s
        """With no receipt for this long, the link counts as down."""
        self._link = LinkGauge(self._receipts_s)
        self._uplink: Uplink | None = None
        self._system = SystemGauge(hook, counters) if pipeline.offload.is_learnt else None
        self._awaited: dict[tuple[str, str, int, int], _Awaited] = {}
        # Replies that came while the node was down are lost.
        for line in store.get("awaited") or ():
            self._fall_back(line)

    @property
    def is_waiting(self) -> bool:
        return bool(self._awaited)

    def watch(self, uplink: Uplink) -> None:
        """Judge the link by what happens on `uplink`."""
        self._uplink, uplink.on_receipt = uplink, self._link.note_receipt

    def signals(self, site: str, ticks: Ints) -> Signals:
        up = bool(self._uplink and self._uplink.is_flowing(time.monotonic() - self._patience_s))
        known = self._system.known() if self._system else {}
        return self._link.signals._replace(**{"up": up} | known)

    def take(self, answered: Answered) -> None:
        counts, now_s = self._counters.counts, time.monotonic()
        counts["answers"] += len(answered.ticks)
        if not (asked := int(answered.offloaded.sum())) and self._sink is None:
            return
        counts["answers_offloaded"] += asked
        bundle = answered.bundle
        due_s = now_s + bundle.pipeline.offload.costs.timeout_s
        for tick, offloaded, line in zip(
            answered.ticks.tolist(), answered.offloaded, _lines(answered), strict=True
        ):
            if offloaded:
                key = (line["site"], bundle.id, tick, line["revision"])
                self._awaited[key] = _Awaited(now_s, due_s, _output(bundle), line)
            else:
                self._hand_over(line)

    def hear(self, topic: str, payload: bytes) -> None:
        """Take a reply from the cloud."""
        try:
            reply = read_reply(payload)
            key = (sender_of(topic)[0], *reply[:3])
            if (awaited := self._awaited.get(key)) is None:
                self._counters.counts["replies_not_awaited"] += 1
                return
            classes = len(awaited.output.classes or ())
            if not reply.choice < classes == len(reply.chances):
                raise BadData("reply", f"expected {classes} classes")
        except BadData as error:
            self._counters.set_aside(error.cause, topic, str(error))
            return
        del self._awaited[key]
        self._link.note_round_trip(time.monotonic() - awaited.asked_s)
        fields = _answer(awaited.output, reply.choice, reply.chances)
        self._hand_over(awaited.line | fields | {"made_at": MADE_AT[Place.CLOUD]})

    def advance(self, now_s: float) -> None:
        """Give the node's own answer for the ticks whose reply is overdue."""
        while self._awaited and (key := next(iter(self._awaited))):
            if (awaited := self._awaited[key]).due_s > now_s:
                break
            del self._awaited[key]
            self._link.note_round_trip(now_s - awaited.asked_s)
            self._fall_back(awaited.line)

    def save(self) -> None:
        """Write what is awaited, in the transaction that holds its frames."""
        self._store.put("awaited", [it.line for it in self._awaited.values()] or None)

    def _fall_back(self, line: Line) -> None:
        self._counters.counts["answers_fallen_back"] += 1
        self._counters.warn(
            "replies",
            "an offloaded tick had no reply in time, so it has the node's own answer. If this "
            "goes on, check that the cloud's --to-mqtt names this broker.",
        )
        self._hand_over(line | {"fallback": True})

    def _hand_over(self, line: Line) -> None:
        try:
            if self._sink:
                self._sink(line)
        except Exception as error:  # Whatever is wrong with the sink, frames must go on.
            self._counters.lose("answer", "local sink", f"{error}. The cloud still gets it")


def open_pending_answers(
    pipeline: Pipeline,
    nodes: Collection[str],
    sink: Sink | None,
    hook: Hook,
    store: Store,
    counters: Counters,
    *,
    takes_rollouts: bool,
) -> PendingAnswers | None:
    """Return their handler if one of `nodes` answers or, after a rollout, may have to."""
    top, *others = pipeline.children(None)
    answers = top in nodes and not others and (takes_rollouts or pipeline.offload.node == top)
    if hook is not None and not (answers and pipeline.offload.is_learnt):
        raise UserError('--signals applies only to the top node, with offload = "learnt".')
    if sink is not None and not answers:
        raise UserError(
            f'--answers: only "{top}" answers. Give the option to its process.'
            if pipeline.offload.node
            else '--answers: the cloud makes this bundle\'s predictions. Set offload = "never" in '
            "the pipeline file, and make the bundle again."
        )
    return PendingAnswers(pipeline, sink, hook, store, counters) if answers else None


def _output(bundle: Bundle) -> Output:
    exits = bundle.answering and bundle.answering.exits
    return exits.output if exits else bundle.cloud.output


def _answer(output: Output, prediction: Any, figures: Any) -> Line:
    fields: Line = {output.column(): output.classes[prediction] if output.classes else prediction}
    if figures is not None:
        fields |= zip(output.figure_names, figures, strict=True)
    return fields


def _lines(answered: Answered) -> Iterator[Line]:
    bundle, generation, joined, _, outcome, _ = answered
    pipeline, each = bundle.pipeline, list(zip(_output(bundle).each, outcome.each, strict=True))
    places = np.full(len(answered.ticks), Place.NODE) if outcome.places is None else outcome.places
    ticks = ((it, tick) for it in joined for tick in range(it.start, it.stop))
    lacking = stack_lacking(joined, bundle.channel_counts)
    named = [output.name_lists(own) for output, own in each]
    for row, (stretch, tick) in enumerate(ticks):
        lacked = [] if lacking is None else list(compress(bundle.channels, lacking[:, row]))
        missing, assumed = account(bundle.devices, stretch.evidence)
        time_us = (pipeline.time_ns(tick) + pipeline.features.horizon_ns) // 1000
        fields: Line = {}
        for (output, own), last in zip(each, named, strict=True):
            figures = None if own.figures is None else own.figures[:, row]
            fields |= _answer(output, own.prediction[row], figures)
            fields |= {name: [*lists[which[row]]] for name, (lists, which) in last.items()}
        yield {
            "site": stretch.site,
            "time": _EPOCH + timedelta(microseconds=time_us),
            **fields,
            "missing": [*missing],
            "assumed": [*assumed],
            "revision": revision(generation, stretch.evidence, stretch.shortfall, stretch.era),
            "bundle": bundle.id,
            "made_at": MADE_AT[places[row]],
            "missing_channels": lacked,
            "fallback": False,
        }
