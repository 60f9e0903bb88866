"""What each library's importer gives: an estimator, and the front that leads up to it.

Features, as devices compute them, pass through the front to become the estimator's columns.
Each column depends on one feature, which is what lets a model be split by device.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from importlib import import_module
from types import ModuleType
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from thinwire.factoring.importers.forest import Forest
from thinwire.operators.blocks import Bools, Floats, Ints
from thinwire.operators.errors import UserError
from thinwire.operators.models.output import Label, Output
from thinwire.operators.models.shared import SharedOutput
from thinwire.operators.models.whole import WholeGraph

GOALS = ("classes", "number", "outliers")
UNSEEN_TEXT = "\N{REPLACEMENT CHARACTER}unseen"

_LIBRARIES = ("xgboost", "lightgbm", "catboost", "sklearn")

Values: TypeAlias = list[NDArray[Any]]
"""One array for each input: floats, or objects for text. NaN is missing in both."""


@dataclass(frozen=True)
class Input:
    """One feature that a model takes, as the data has it."""

    name: str
    channel: str | None
    values: Floats
    categories: tuple[str, ...] | None
    float32: bool
    labels: tuple[Label, ...] | None
    """What the user says that the model's category numbers stand for."""


@dataclass(frozen=True)
class Linear:
    """Scores are `weights @ columns + intercepts`."""

    weights: Floats
    intercepts: Floats


@dataclass(frozen=True)
class Whole:
    """A model that cannot be taken apart."""

    graphs: tuple[WholeGraph, ...]
    """Versions of it, the most precise first."""
    reads_doubles: bool
    """Whether its library would tell a value from that value's float32."""


@dataclass(frozen=True)
class OnnxModel:
    """An ONNX file, with what is known of the meaning that it lacks."""

    content: bytes
    predict: str | None = None
    """One of `GOALS`."""
    classes: int | None = None
    """How many classes the user named or the target has."""
    targets: int = 1


class NoExactSplit(UserError):
    """The model needs more of a feature than its interval or its share of a sum."""


@dataclass(frozen=True)
class Estimator:
    """A model's arithmetic, and the library's own calls to check it against.

    The calls take what `Front.feed` gives, and answer with one row for each row.
    """

    description: str
    core: Forest | Linear | Whole
    output: Output
    scores: Callable[[Any], Any]
    predict: Callable[[Any], Any]
    probabilities: Callable[[Any], Any] | None = None

    @property
    def each(self) -> list["Estimator"]:
        """The `output`, `predict` and `probabilities` of each target."""
        outputs, chances = self.output.each, self.probabilities

        def own(place: int) -> Estimator:
            def probabilities(rows: Any) -> Any:
                # A list has each target's own. An array has the chance of each one's second class.
                assert chances is not None
                if isinstance(given := chances(rows), list):
                    return given[place]
                return np.column_stack([1 - given[:, place], given[:, place]])

            return replace(
                self,
                output=outputs[place],
                predict=lambda rows: np.asarray(self.predict(rows))[:, place],
                probabilities=chances and probabilities,
            )

        return [self] if len(outputs) == 1 else list(map(own, range(len(outputs))))

    def behind(self, steps: Sequence[str]) -> "Estimator":
        """Return the estimator with the transformers in front of it added to its description."""
        return replace(
            self, description=self.description + f", after {', '.join(steps)}" * bool(steps)
        )


@dataclass(frozen=True)
class Front:
    """The way from a model's inputs to its estimator's columns."""

    feed: Callable[[Values], Any]
    """Gives what the estimator's library takes."""
    columns: Callable[[Any], Floats]
    """Turns that into (columns, rows)."""
    sources: Ints
    """The input behind each column."""
    looked_up: Bools
    """Which columns depend only on which of its `labels` the input equals."""
    labels: Mapping[int, Sequence[Label]]
    transforms: bool = False
    """Whether the other columns are rising functions of their inputs, rather than the inputs."""
    untransformed: Callable[[Values], Any] | None = None

    @property
    def plain(self) -> Callable[[Values], Any]:
        """Gives what the first of its transformers takes."""
        return self.untransformed or self.feed


def importer_for(model: object) -> ModuleType:
    """Return the module that reads a model, importing no library but the model's own.

    It has `feature_names(model)` and `read(model, inputs)`. If its models can end a Pipeline, it
    also has `read_estimator(model, sparse)`.
    """
    if isinstance(model, OnnxModel):
        return import_module("thinwire.factoring.importers.from_onnx")
    packages = {kind.__module__.partition(".")[0] for kind in type(model).__mro__}
    for library in _LIBRARIES:
        if library in packages:
            return import_module(f"thinwire.factoring.importers.from_{library}")
    raise UserError(
        "expected a model from XGBoost, LightGBM, CatBoost or scikit-learn, or ONNX, got "
        f"{type(model).__name__}. A network from PyTorch or Keras must be exported to ONNX."
    )


def numbered(values: NDArray[Any], labels: Sequence[Label]) -> Floats:
    """Return each value's place among `labels`, or NaN if it has none."""
    numbers = {label: number for number, label in enumerate(labels)}
    return np.array([numbers.get(value, np.nan) for value in values.tolist()], np.float64)


def numbering_front(count: int, labels: Mapping[int, Sequence[Label]]) -> Front:
    """Return the front of a booster, which numbers categories and takes others for missing."""

    def feed(values: Values) -> Floats:
        return np.column_stack(
            [
                numbered(column, labels[i]) if i in labels else column
                for i, column in enumerate(values)
            ]
        )

    inputs = np.arange(count)
    return Front(feed, np.transpose, inputs, np.isin(inputs, list(labels)), labels)


def booster_calls(
    model: Any, output: Output, predict: Callable[[Any], Any], **options: Any
) -> tuple[Callable[[Any], Any], Callable[[Any], Any] | None]:
    """Return `Estimator.predict` and `probabilities` for a booster or its scikit-learn wrapper.

    `predict` is the booster's own, which gives probabilities where there are any.
    """
    if hasattr(model, "fit"):
        has_probabilities = output.has_probabilities and hasattr(model, "predict_proba")
        return (
            (lambda rows: model.predict(rows, **options)) if has_probabilities else predict,
            (lambda rows: model.predict_proba(rows, **options)) if has_probabilities else None,
        )
    if not output.has_probabilities:
        return predict, None

    def probabilities(rows: Any) -> Any:
        given = predict(rows)
        return given if given.ndim == 2 else np.column_stack([1 - given, given])

    return lambda rows: probabilities(rows).argmax(axis=1), probabilities


def class_labels(model: Any, target: int | None = None) -> tuple[Label, ...]:
    """Return a scikit-learn classifier's labels, or one target's, as plain values."""
    classes = model.classes_ if target is None else model.classes_[target]
    labels = tuple(np.array(classes.tolist()).tolist())
    if len(labels) < 2 or not isinstance(labels[0], Label):
        raise UserError(f"expected two or more classes that are text or numbers, got {labels[:3]}.")
    return labels


def complaint(error: Exception) -> str:
    """Return the gist of a library's error, without the time and source line that XGBoost adds."""
    first = str(error).strip().partition("\n")[0]
    return re.sub(r"^\[[\d:]+\] \S+: ", "", first)[:200] or type(error).__name__


def untrained(model: object) -> UserError:
    """The refusal of something that holds no trained model."""
    return UserError(f"expected a trained model, got {type(model).__name__}. Train it first.")


def several_labels() -> UserError:
    """The refusal of a model that has no exact split and gives several labels."""
    return UserError(
        "the model gives several labels for each row, and has no exact split. Put it in a "
        "MultiOutputClassifier, or give a model for each target."
    )


def for_targets(output: Output, count: int) -> Output:
    """Return the output of a model with one raw score for each of `count` targets."""
    return output if count == 1 else SharedOutput(members=(output,) * count, widths=(1,) * count)


def text_as_number(name: str) -> UserError:
    """The refusal of a model that knows a feature's texts only by number."""
    return UserError(
        f'the model takes "{name}" as a number, but the data has text there. If you numbered the '
        f"text yourself: {naming_advice(name)} In scikit-learn, put an OrdinalEncoder or "
        "OneHotEncoder in the model's Pipeline."
    )


def naming_advice(name: str) -> str:
    """Say how to supply category names that a model does not hold."""
    return (
        f'Give its categories in the order of their numbers with --categories "{name}=A,B,..." '
        "(pandas lists them in `column.cat.categories`)."
    )
