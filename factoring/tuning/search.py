"""Judging models by their bytes and their validation errors, and walking to smaller ones.

The walk starts at a large model and takes, again and again, the step that loses least for the
bytes that it saves. Where training is slow, it walks with scouts, which learn from a sample of the
rows, and only the most promising of them are then trained on all.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from math import inf
from typing import Any, Generic, Protocol, TypeVar

import numpy as np

from thinwire.bundle.bundle import Bundle
from thinwire.factoring.splitting.flash import too_large
from thinwire.factoring.table import FeatureTable
from thinwire.factoring.tolerance.calibration import calibrated
from thinwire.factoring.training.scores import validation_errors
from thinwire.factoring.training_task import Task
from thinwire.operators.blocks import Floats
from thinwire.operators.errors import UserError

S = TypeVar("S")

MAX_TRIALS = 48

_BLOCKS = 30
_STEP_SHARE = 0.75
_FINE_SHARES = (0.87, 0.94)
_MAX_RETRAINED = 4
_MAX_SLOW_TRIALS = 7


@dataclass(frozen=True, eq=False)
class Trial:
    """One model, and how it did on the validation rows."""

    settings: Any
    """None for the untuned model."""
    fitted: Bundle
    bundle: Bundle
    """The same model, calibrated and measured."""
    scout: bool
    sent: float
    """Bytes a prediction, as the goal counts them, in frames of the whole recording."""
    loss: float
    """Against the untuned model: accuracy given up, or RMSE added as a share."""
    loss_bound: float
    """The loss plus one standard error, since the smallest model that passes is partly lucky."""


class Space(Protocol[S]):
    """The settings that one family of models can be made smaller by."""

    @property
    def has_scouts(self) -> bool:
        """Whether a scout learns from fewer rows than there are."""

    def start(self) -> S | None:
        """Return where to start, or None to start at the untuned model."""

    def steps(self, settings: S | None, bundle: Bundle, share: float) -> Iterable[S]:
        """Return the ways on from a model, aiming at `share` of its bytes where they can."""

    def fit(self, settings: S, scout: bool) -> Bundle:
        """Train a model."""

    def describe(self, settings: S) -> dict[str, Any]:
        """Return the settings that a trial's bundle does not show, as plain JSON values."""


@dataclass(frozen=True, slots=True)
class Limit:
    """A limit on either loss or bytes. The other is to be as small as it can."""

    max_loss: float = inf
    max_bytes: float = inf
    size: str = "wire"
    """Which bytes count: "wire" or "payload"."""

    def admits(self, trial: Trial) -> bool:
        """Whether a trial is within the limit, whatever room it needs on a device."""
        return trial.loss_bound <= self.max_loss and trial.sent <= self.max_bytes

    def rank(self, trial: Trial) -> tuple[float, float]:
        """Return what to sort trials by, best first. It is infinite beyond the limit or `flash`."""
        if not self.admits(trial) or too_large(trial.bundle):
            return inf, inf
        return (trial.sent, trial.loss) if self.max_loss < inf else (trial.loss, trial.sent)


@dataclass
class Search(Generic[S]):
    """The trials of one search. The first is the untuned model."""

    task: Task
    recorded: FeatureTable
    """The rows that bytes are measured on."""
    space: Space[S]
    goal: Limit
    tried: Callable[[Trial], None]
    trials: list[Trial] = field(default_factory=list)
    failures: list[dict[str, Any]] = field(default_factory=list)
    """Settings that gave no model, such as those that left nothing to split on."""
    _seen: dict[tuple[S, bool], Trial | None] = field(default_factory=dict)
    _untuned_errors: Floats = field(init=False)

    def run(self, untuned: Bundle) -> Trial | None:
        """Return the best trial within the goal, if there is one."""
        self._untuned_errors = validation_errors(self.task, untuned)
        first = self._judge(None, untuned, scout=False)
        if (start := self.space.start()) is not None:
            first = self._try(start, self.space.has_scouts) or first
        self._descend(first)
        if self.space.has_scouts:
            self._retrain(first)
        if self.goal.max_loss < inf:
            self._refine()
        best = self._best()
        return best if self.goal.rank(best)[0] < inf else None

    def _descend(self, first: Trial) -> None:
        # One bad step may be chance, so the walk goes on until the loss, even less its margin, is
        # well past the limit.
        hopeless = max(first.loss, 0) + max(2 * self.goal.max_loss, 0.01)
        here = first
        while 2 * here.loss - here.loss_bound <= hopeless and len(self.trials) < MAX_TRIALS:
            if here is not first and self.goal.max_bytes < inf and self.goal.rank(here)[0] < inf:
                break
            # Too fine a step might save nothing, and too coarse a one jumps far below the limit.
            share = _STEP_SHARE
            if here.sent > self.goal.max_bytes:
                share = max(share, 0.96 * self.goal.max_bytes / here.sent)
            smaller = [it for it in self._steps(here, share) if it.sent < here.sent]
            if not smaller and here.sent > self.goal.max_bytes:
                smaller = self._steps(here, _STEP_SHARE)
            if not smaller:
                break
            here = min(smaller, key=lambda it: _price(here, it))

    def _retrain(self, first: Trial) -> None:
        """Train on all rows each scout that would win if it gained as much as the last one did.

        Until one has been, the guess is that all rows would make `first` as good as the untuned.
        """
        scouts = [trial for trial in self.trials if trial.scout]
        gain, bound_gain = first.loss, first.loss_bound

        def promise(scout: Trial) -> tuple[float, float]:
            hoped = replace(scout, loss=scout.loss - gain, loss_bound=scout.loss_bound - bound_gain)
            return self.goal.rank(hoped)

        for _ in range(_MAX_RETRAINED):
            best = self._best()
            hopes = [it for it in scouts if promise(it) < self.goal.rank(best)]
            scout = min(hopes, key=promise, default=None)
            if scout is None and best.scout and best in scouts:
                scout = best
            if scout is None and best.settings is None and self.goal.max_loss < inf:
                # The gain is only a guess, so the nearest miss gets its chance before giving up.
                smaller = (it for it in scouts if it.sent < best.sent)
                scout = min(smaller, key=lambda it: it.loss_bound, default=None)
            if scout is None:
                break
            scouts.remove(scout)
            if full := self._try(scout.settings, scout=False):
                gain, bound_gain = scout.loss - full.loss, scout.loss_bound - full.loss_bound

    def _refine(self) -> None:
        """Go on from the best model in shorter steps, for as long as they pass."""
        most = _MAX_SLOW_TRIALS if self.space.has_scouts else MAX_TRIALS
        for share in _FINE_SHARES:
            here = None
            while here is not (best := self._best()):
                here = best
                for way in self.space.steps(here.settings, here.bundle, share):
                    if sum(not trial.scout for trial in self.trials) > most:
                        return
                    self._try(way, scout=False)

    def _best(self) -> Trial:
        return min(self.trials, key=self.goal.rank)

    def _steps(self, here: Trial, share: float) -> list[Trial]:
        ways = self.space.steps(here.settings, here.bundle, share)
        return [trial for way in ways if (trial := self._try(way, self.space.has_scouts))]

    def _try(self, settings: S, scout: bool) -> Trial | None:
        if (settings, scout) not in self._seen:
            try:
                trial = self._judge(settings, self.space.fit(settings, scout), scout)
            except UserError as error:
                trial = None
                self.failures.append(self.space.describe(settings) | {"cause": str(error)})
            self._seen[settings, scout] = trial
        return self._seen[settings, scout]

    def _judge(self, settings: S | None, fitted: Bundle, scout: bool) -> Trial:
        bundle = calibrated(fitted, self.recorded, self.task.training, self.task.validation)
        sent = bundle.cloud.report["bytes"][self.goal.size]
        errors = validation_errors(self.task, bundle)
        loss, bound = added_loss(errors, self._untuned_errors, relative=self.task.classes is None)
        self.trials.append(Trial(settings, fitted, bundle, scout, sent, loss, bound))
        self.tried(self.trials[-1])
        return self.trials[-1]


def added_loss(errors: Floats, untuned: Floats, *, relative: bool) -> tuple[float, float]:
    """Return the loss, and its bound, from two models' errors on the same rows in time order.

    Errors are squares if `relative`, and otherwise 1 for a wrong class. Neighbouring rows err
    together, so the margin comes from how long blocks of rows differ.
    """
    added = errors - untuned
    blocks = [block.mean() for block in np.array_split(added, min(_BLOCKS, len(added)))]
    margin = float(np.std(blocks)) / max(len(blocks) - 1, 1) ** 0.5
    loss, bound = float(added.mean()), float(added.mean()) + margin
    if not relative:
        return loss, bound
    square = max(float(untuned.mean()), 1e-30)
    return max(1 + loss / square, 0) ** 0.5 - 1, max(1 + bound / square, 0) ** 0.5 - 1


def _price(here: Trial, there: Trial) -> float:
    """The loss for each byte saved. Among steps that lose nothing, the longest is cheapest."""
    return (max(there.loss - here.loss, 0) + 1e-4) / max(here.sent - there.sent, 1e-6)
