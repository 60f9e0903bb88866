"""Changes to trained weights: pruning, folding batch normalisation, and choosing int8 grids."""

from typing import Any

import numpy as np

from thinwire.factoring.neural.layers import Layer, Weights
from thinwire.operators.models.networks import Singles

_LEAST_RANGE = 0.1
_GRID_VALUES = 100_000
_RANGE_SHARES = (1.0, 0.8, 0.6, 0.45, 0.3, 0.2)


def strengths(layer: Layer) -> Any:
    """Return how much each output of a prunable layer matters, as (members, outputs).

    Their sum is the penalty that prepares for pruning: it drives the weak ones towards zero.
    """
    if "gain" in layer:
        return abs(layer["gain"])
    return ((layer["w"] ** 2).sum(axis=(1, 2)) + 1e-12) ** 0.5


def pruned(weights: Weights, share: float) -> Weights:
    """Mask the weakest `share` of each prunable layer's outputs."""

    def prune(layer: Layer) -> Layer:
        ranks = strengths(layer).argsort(axis=1, kind="stable").argsort(axis=1)
        dropped = min(round(share * ranks.shape[1]), ranks.shape[1] - 1)
        return layer | {"mask": (ranks >= dropped).astype(np.float32)}

    return {name: prune(layer) if "mask" in layer else layer for name, layer in weights.items()}


def folded(weights: Weights, seen: Weights) -> Weights:
    """Move batch normalisation into the weights, with the statistics of a large batch."""

    def fold(layer: Layer, batch: Layer) -> Layer:
        factor = layer["gain"] / batch["deviation"]
        moved = {"w": layer["w"] * factor[:, None, None], "b": layer["b"] - batch["mean"] * factor}
        return {part: array for part, array in layer.items() if part != "gain"} | moved

    return {
        name: fold(layer, seen[name]) if "gain" in layer else layer
        for name, layer in weights.items()
    }


def with_grids(weights: Weights, seen: Weights) -> Weights:
    """Give each layer the uint8 grids that best hold what it saw, which turns int8 on."""
    result = {name: dict(layer) for name, layer in weights.items()}
    for name, tensors in seen.items():
        for side, key in (("input", "grid_in"), ("output", "grid_out")):
            if side in tensors:
                result[name][key] = np.array([_grid(own) for own in tensors[side]], np.float32)
    return result


def _grid(values: Singles) -> tuple[float, float]:
    """Return the step and zero point with the least squared error. Clipping a tail may pay."""
    low, high = min(float(values.min()), 0), max(float(values.max()), _LEAST_RANGE)
    sample = values.ravel()
    if len(sample) > _GRID_VALUES:
        sample = sample[np.random.default_rng(0).integers(len(sample), size=_GRID_VALUES)]
    zero = round(-255 * low / (high - low))

    def error(step: float) -> float:
        snapped = np.rint(sample / step).clip(-zero, 255 - zero) * step
        return float(np.square(snapped - sample).mean())

    return min((share * (high - low) / 255 for share in _RANGE_SHARES), key=error), zero


def member(weights: Weights, scope: str, index: int = 0) -> Weights:
    """Return the weights of one network, as `export` takes them."""
    return {
        name.removeprefix(f"{scope}/"): {part: array[index] for part, array in layer.items()}
        for name, layer in weights.items()
        if name.startswith(f"{scope}/")
    }
