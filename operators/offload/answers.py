"""Answers as partials: what a node sends when it predicts for its site.

A tick's codes are its shortfall, its answer, where that was made, and then the partial that is
offloaded. Whatever does not apply holds a constant, which the range coder makes nearly free.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, TypeAlias

import numpy as np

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

    @cached_property
    def alphabets(self) -> Ints:
        answer = [self.classes or _WORD] * self.words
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
        answers = np.ascontiguousarray(outcome.prediction)
        codes = self.silence.repeat(len(answers), axis=1)
        if not self.classes:
            answers = answers.astype(f"<f{4 * self.words}").view("<u4").reshape(-1, self.words).T
        codes[0] = 2 * np.abs(shortfalls) - np.less(shortfalls, 0)
        codes[1 : self.words + 1] = answers
        codes[self.words + 1] = Place.NODE if outcome.places is None else outcome.places
        return codes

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
        words, places = codes[1 : layout.words + 1], codes[layout.words + 1].astype(np.int64)
        if layout.classes:
            answers = words[0].astype(np.intp)
        else:
            answers = np.array(words.T, "<u4", order="C").view(f"<f{4 * layout.words}")[:, 0]
        figures = np.full((len(self.output.figure_names), len(places)), np.nan)
        if (left := layout.is_offloaded(codes)).any():
            partials = codes[layout.words + 2 :, left].astype(self.silence.dtype)
            if not self.answering.exits:
                partials = self.silence.repeat(left.sum(), axis=1)
            outcome = self.model(partials, ticks[left])
            answers[left] = outcome.prediction
            if outcome.figures is not None:
                figures[:, left] = outcome.figures
        if self.output.detects:
            return Outcome(answers, None, places, figures[0])
        return Outcome(answers, figures if len(figures) else None, places)


class AnswerFormat(FrameFormat):
    """Frames of answers. They leave out no column, since there is an answer with no device."""

    def __init__(self, seed: int, devices: int, channels: int, answering: Answering) -> None:
        silence = answering.layout.silence
        owners = np.full(len(silence), -1)
        super().__init__(seed, devices, owners, silence, answering.tables, channels)

    def _coded(self, evidence: list[bytes]) -> tuple[Bools, Ints]:
        return np.ones((1, len(self.silence)), bool), np.zeros(len(evidence), np.int64)
