"""Answers as partials: what a node sends when it predicts for its site.

A tick's codes are its shortfall, its answer, where that was made, and then the partial that is
offloaded. Whatever does not apply holds a constant, which the range coder makes nearly free.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from thinwire.operators.blocks import Bools, Ints, Partials
from thinwire.operators.frames.format import FrameFormat
from thinwire.operators.frames.tables import Tables
from thinwire.operators.models.interfaces import Outcome, Place, code_type
from thinwire.operators.models.networks import Singles
from thinwire.operators.models.output import Output
from thinwire.operators.offload.policy import Exits, Signals

_WORD = 1 << 32


def shortfall_of(code: int) -> int:
    """Read a tick's first code. A shortfall is below zero where `History` overstates a lack."""
    return ~(code >> 1) if code & 1 else code >> 1


@dataclass(frozen=True, eq=False)
class AnswerLayout:
    """The columns of a node that answers."""

    classes: int
    """Zero for a number, which travels as its bits so that it stays exact."""
    words: int
    """How many columns an answer takes: two for a float64."""
    most_shortfall: int
    """The most evidence that earlier ticks can lack, for a head that looks back."""
    offloaded: Ints
    """The alphabets of the partial that can be offloaded. Empty if none can."""
    members: tuple[tuple[int, int], ...] | None = None
    """With several targets, the `classes` and `words` of each. `words` is then their sum."""

    @cached_property
    def each(self) -> tuple[tuple[int, int], ...]:
        return self.members or ((self.classes, self.words),)

    @cached_property
    def alphabets(self) -> Ints:
        answer = [classes or _WORD for classes, words in self.each for _ in range(words)]
        own = [2 * self.most_shortfall + 1, *answer, len(Place)]
        return np.array([*own, *self.offloaded + 1], np.int64)

    @cached_property
    def silence(self) -> Partials:
        """What stands in for a node that has stopped. The cloud answers for it."""
        codes = np.zeros((len(self.alphabets), 1), code_type(self.alphabets))
        codes[self.words + 2 :, 0] = self.offloaded
        return codes

    def explain(self) -> list[str]:
        """Say what each column carries."""
        offloaded = [f"value {i + 1} of an offloaded partial" for i in range(len(self.offloaded))]
        answer = ["the answer"] * self.words
        return ["the evidence that earlier ticks lack", *answer, "where it was made", *offloaded]

    def pack(self, outcome: Outcome, shortfalls: Ints | int = 0) -> Partials:
        """Return the codes of answers that the node made."""
        codes, first = self.silence.repeat(outcome.prediction.shape[-1], axis=1), 1
        for (classes, words), own in zip(self.each, outcome.each, strict=True):
            answers = np.ascontiguousarray(own.prediction)
            if not classes:
                answers = answers.astype(f"<f{4 * words}").view("<u4").reshape(-1, words).T
            codes[first : (first := first + words)] = answers
        codes[0] = 2 * np.abs(shortfalls) - np.less(shortfalls, 0)
        codes[self.words + 1] = Place.NODE if outcome.places is None else outcome.places
        return codes

    def unpack(self, codes: Partials) -> Iterator[NDArray[Any]]:
        """Yield each target's answers."""
        first = 1
        for classes, words in self.each:
            own = codes[first : (first := first + words)]
            if classes:
                yield own[0].astype(np.intp)
            else:
                yield np.array(own.T, "<u4", order="C").view(f"<f{4 * words}")[:, 0]

    def offload(self, codes: Partials, ticks: Bools, partials: Partials) -> None:
        """Put partials in the place of some ticks' answers."""
        codes[1 : self.words + 1, ticks] = 0
        codes[self.words + 1, ticks] = Place.CLOUD
        codes[self.words + 2 :, ticks] = partials

    def is_offloaded(self, codes: Partials) -> Bools:
        return np.asarray(codes[self.words + 1] == Place.CLOUD)


@dataclass(frozen=True, eq=False)
class Answering:
    """What a node needs to answer. Without `exits` it runs the cloud's own head."""

    layout: AnswerLayout
    tables: Tables
    exits: Exits | None = None


Predict: TypeAlias = Callable[[Partials, Ints], Outcome]
"""A model's answers for what its head takes, at some ticks."""


class Answers(NamedTuple):
    """What a node made of some ticks."""

    codes: Partials
    outcome: Outcome
    """Its own best answers."""
    offloaded: Bools
    """Where it asks the cloud, and its own answer is only to fall back on."""


@dataclass(frozen=True)
class AnswerEncoder:
    """The top node's last step, live and offline: from what it is given to the codes that it sends.

    A lone device is given its features, and a gateway its inputs' stacked partials.
    """

    answering: Answering
    partials: Callable[[Partials], Partials]
    """What the node would send if it did not answer."""
    network_inputs: Callable[[Partials], Singles]
    predict: Predict

    def prepare(self, given: Partials) -> Partials:
        """Return what `encode` takes. A head that looks back needs earlier ticks stacked on it."""
        return given if self.answering.exits else self.partials(given)

    def encode(
        self, prepared: Partials, ticks: Ints, signals: Signals, shortfalls: Ints | int = 0
    ) -> Answers:
        layout, exits = self.answering.layout, self.answering.exits
        if exits:
            outcome, offloaded = exits.decide(self.network_inputs(prepared), signals)
        else:
            outcome, offloaded = self.predict(prepared, ticks), np.zeros(len(ticks), bool)
        codes = layout.pack(outcome, shortfalls)
        if offloaded.any():
            layout.offload(codes, offloaded, self.partials(prepared[:, offloaded]))
        return Answers(codes, outcome, offloaded)


@dataclass(frozen=True)
class AnswerHead:
    """The cloud's head for such codes. It runs the model only for ticks that were left to it."""

    answering: Answering
    output: Output
    silence: Partials
    """What the model takes for a site that has stopped."""
    model: Predict

    def predict(self, codes: Partials, ticks: Ints) -> Outcome:
        """Figures do not travel, so they are NaN for the node's own answers."""
        layout = self.answering.layout
        places, made = codes[layout.words + 1].astype(np.int64), None
        if (left := layout.is_offloaded(codes)).any():
            partials = codes[layout.words + 2 :, left].astype(self.silence.dtype)
            if not self.answering.exits:
                partials = self.silence.repeat(left.sum(), axis=1)
            made = self.model(partials, ticks[left]).each
        each: list[Outcome] = []
        for output, answers in zip(self.output.each, layout.unpack(codes), strict=True):
            figures = np.full((len(output.figure_names), len(places)), np.nan)
            if made:
                answers[left] = (own := made[len(each)]).prediction
                if own.figures is not None:
                    figures[:, left] = own.figures
            if output.detects:
                each.append(Outcome(answers, None, places, figures[0]))
            else:
                each.append(Outcome(answers, figures if len(figures) else None, places))
        return Outcome.of(each)


class AnswerFormat(FrameFormat):
    """Frames of answers. They leave out no column, since there is an answer with no device."""

    def __init__(self, seed: int, devices: int, channels: int, answering: Answering) -> None:
        silence = answering.layout.silence
        owners = np.full(len(silence), -1)
        super().__init__(seed, devices, owners, silence, answering.tables, channels)

    def _coded(self, evidence: list[bytes]) -> tuple[Bools, Ints]:
        return np.ones((1, len(self.silence)), bool), np.zeros(len(evidence), np.int64)
