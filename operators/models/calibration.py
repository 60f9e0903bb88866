"""Calibrated probabilities: a curve for each class, averaged over the models of several folds."""

from dataclasses import dataclass

import numpy as np

from thinwire.operators.blocks import Floats


@dataclass(frozen=True)
class Curve:
    """From what a model says of one class to its probability."""

    slope: float = 0.0
    intercept: float = 0.0
    """Of a sigmoid, if there are no `knots`."""
    knots: tuple[float, ...] = ()
    heights: tuple[float, ...] = ()

    def apply(self, values: Floats) -> Floats:
        if self.knots:
            return np.asarray(np.interp(values, self.knots, self.heights))
        return np.asarray(1 / (1 + np.exp(-(self.slope * values + self.intercept))))


@dataclass(frozen=True)
class Fold:
    """One model's calibration: a curve for each class, or for the second of two, or a softmax."""

    curves: tuple[Curve, ...] = ()
    sharpness: float = 1.0
    """Without curves, what multiplies the logits."""

    def apply(self, given: Floats, are_probabilities: bool) -> Floats:
        """Turn a model's scores or probabilities into (classes, ticks) weights."""
        if not self.curves:
            if are_probabilities:
                given = np.log(given + 1e-12)
            logits = self.sharpness * (given if len(given) > 1 else np.concatenate([-given, given]))
            return np.asarray(np.exp(logits - logits.max(axis=0)))
        if len(self.curves) == 1:
            second = self.curves[0].apply(given[-1])
            return np.stack([1 - second, second])
        weights = np.stack([it.apply(own) for it, own in zip(self.curves, given, strict=True)])
        return np.where(weights.any(axis=0), weights, 1.0)
