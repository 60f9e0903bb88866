"""A library's model, bound by name to the features of a table."""

import re
import warnings
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from thinwire.factoring.importers.estimator import (
    GOALS,
    UNSEEN_TEXT,
    Estimator,
    Front,
    Input,
    OnnxModel,
    Values,
    Whole,
    complaint,
    importer_for,
    text_as_number,
)
from thinwire.factoring.table import FeatureTable
from thinwire.operators.blocks import Floats
from thinwire.operators.errors import UserError, suggest
from thinwire.operators.models.output import Label

_MOST_GUESSED_CLASSES = 20


class _LibraryFailure(UserError):
    pass


class BoundModel:
    """A model as a function of raw (inputs, rows) values, defined for all that a device can see.

    Where the library would raise, an unseen category becomes missing, and a missing value
    becomes the data's mean or mode. What the library accepts is found by trying it.
    """

    def __init__(self, inputs: Sequence[Input], front: Front, estimator: Estimator) -> None:
        self.inputs, self.front, self.estimator = inputs, front, estimator
        self.names = [given.name for given in inputs]
        self.categories = _all_categories(inputs, front)
        """For text, the data's categories and then those that only the model knows."""
        self._refuse_mismatched_kinds()
        self._known = {i: self._raw(i, labels) for i, labels in front.labels.items()}
        self.typical = np.array([self._typical(i) for i in range(len(inputs))])
        """The mean or mode of each input."""
        self.strict: list[int] = []
        """The inputs for which the library takes nothing but the categories that it knows."""
        self._filled: list[int] = []
        self.scores(self.typical[:, None])
        self._filled = self._refusing(dict.fromkeys(range(len(inputs)), np.nan))
        self.strict = self._refusing({i: self._stranger(i) for i in self._known})
        for i in self.strict if isinstance(estimator.core, Whole) else ():
            self._known[i] = np.array([it for it in self._known[i] if self._accepts({i: it})])
        numeric = [i for i in range(len(inputs)) if i not in self.categories]
        self.takes_infinity = self._accepts(dict.fromkeys(numeric, np.inf))
        for i in self._filled:
            if not np.isfinite(inputs[i].values).any():
                raise UserError(
                    f'"{self.names[i]}" is missing throughout the data, so there is no mean to '
                    "stand in for it. Give --data a recording that has it."
                )

    def call(self, function: Callable[[Any], Any], raw: Floats, narrow: bool = True) -> Any:
        """Call one of the library's functions. With `narrow`, float32 data stays float32."""
        with warnings.catch_warnings(), np.errstate(all="ignore"):
            warnings.simplefilter("ignore")
            values = self._values(raw, narrow)
            try:
                return function(self.front.feed(values))
            except UserError:
                raise
            except Exception as error:  # Each library has its own.
                rows = "a typical row" if raw.shape[1] == 1 else "some rows"
                raise _LibraryFailure(
                    f"the model's own library fails on {rows} ({complaint(error)}). Check that it "
                    "was trained on these features, with the version installed here."
                ) from error

    def scores(self, raw: Floats) -> Floats:
        """Return the library's raw (outputs, rows) scores."""
        scores = np.asarray(self.call(self.estimator.scores, raw), np.float64)
        return scores.reshape(raw.shape[1], -1).T

    def columns(self, trials: Mapping[int, Floats], narrow: bool = True) -> Floats:
        """Return the estimator's (columns, trials) for values of some inputs, from the left."""
        raw = self.typical[:, None].repeat(max(map(len, trials.values()), default=1), axis=1)
        for i, values in trials.items():
            raw[i, : len(values)] = values
        columns: Floats = self.call(self.front.columns, raw, narrow)
        return columns

    def label_edges(self, i: int) -> Floats:
        """Return edges that give each category of an input an interval of its own."""
        if i in self.categories:
            return np.arange(len(self.categories[i]), dtype=np.float64)
        known = self._known.get(i, np.empty(0))
        return np.unique([np.nextafter(known, -np.inf), known])

    def widen(self, table: FeatureTable) -> FeatureTable:
        """Return the table with the categories that only the model knows added to its channels."""
        wider = {self.inputs[i].channel: texts for i, texts in self.categories.items()}
        values, categories = dict(table.values), dict(table.categories)
        for name, texts in table.categories.items():
            categories[name] = wider.get(table.features[name].channel, texts)
            values[name] = np.where(values[name] == len(texts), len(categories[name]), values[name])
        channels = {
            device: tuple(replace(c, categories=wider.get(c.name, c.categories)) for c in own)
            for device, own in table.channels.items()
        }
        return replace(table, values=values, categories=categories, channels=channels)

    def every_category(self, i: int) -> Floats:
        """Return the raw value of each of an input's categories and of an unseen one, if any."""
        if i in self.categories:
            return np.arange(len(self.categories[i]) + 1.0)
        return np.append(self._known[i], self._stranger(i)) if i in self._known else np.empty(0)

    def fill_unless_met(self) -> None:
        """Let the mean or mode stand in for every input that the data never lacks."""
        whole = [i for i, given in enumerate(self.inputs) if not np.isnan(given.values).any()]
        self._filled = sorted({*self._filled, *whole})

    def by_owner(self, table: FeatureTable) -> dict[str | None, list[int]]:
        """Return each device's inputs in stacking order, and then the calendar's."""
        owned: dict[str | None, list[int]] = {it: [] for it in table.pipeline.stacking_order()}
        owned[None] = []
        for i, name in enumerate(self.names):
            owned[table.owners[name]].append(i)
        return owned

    def show(self, i: int, value: float) -> str:
        """Spell a raw value for a message."""
        if np.isnan(value):
            return "missing"
        return repr(self._texts(i, np.array([value]))[0] if i in self.categories else float(value))

    def _values(self, raw: Floats, narrow: bool) -> Values:
        values: Values = [
            np.ceil(row) if i in self.categories else row for i, row in enumerate(raw)
        ]
        for i in self.strict:
            values[i] = np.where(np.isin(values[i], self._known[i]), values[i], np.nan)
        for i in self._filled:
            values[i] = np.where(np.isnan(values[i]), self.typical[i], values[i])
        for i, given in enumerate(self.inputs):
            if i in self.categories:
                values[i] = self._texts(i, values[i])
            elif narrow and given.float32 and self.front.transforms and i not in self._known:
                values[i] = values[i].astype(np.float32)
        return values

    def _texts(self, i: int, indices: Floats) -> Any:
        texts = np.array([*self.categories[i], UNSEEN_TEXT, np.nan], object)
        places = np.where(np.isnan(indices), -1, indices.clip(0, len(texts) - 2))
        return texts[places.astype(np.intp)]

    def _raw(self, i: int, labels: Sequence[Label]) -> Floats:
        if i not in self.categories:
            return np.array(labels, np.float64)
        places = {text: place for place, text in enumerate(self.categories[i])}
        return np.array([places[str(label)] for label in labels], np.float64)

    def _stranger(self, i: int) -> float:
        if i in self.categories:
            return len(self.categories[i])
        return float(np.abs(self._known[i]).max(initial=0) * 2 + 1)

    def _typical(self, i: int) -> float:
        values = self.inputs[i].values
        if len(self._known.get(i, ())):
            given = values[~np.isnan(values)]
            seen, counts = np.unique(values[np.isin(values, self._known[i])], return_counts=True)
            if len(given) and not len(seen):
                raise UserError(
                    f'the model knows "{self.names[i]}" as {self.show(i, self._known[i][0])} and '
                    f"the like, but the data has none of those: it has {self.show(i, given[0])}. "
                    "Spell the categories the same in both."
                )
            return float(seen[counts.argmax()] if len(seen) else self._known[i][0])
        finite = values[np.isfinite(values)]
        return float(finite.mean()) if len(finite) else 0.0

    def _accepts(self, changes: Mapping[int, float]) -> bool:
        row = self.typical.copy()
        row[list(changes)] = list(changes.values())
        try:
            return bool(np.isfinite(self.scores(row[:, None])).all())
        except _LibraryFailure:
            return False

    def _refusing(self, changes: Mapping[int, float]) -> list[int]:
        """Return the inputs for which the library refuses the value given."""
        if not changes or self._accepts(changes):
            return []
        return [i for i, value in changes.items() if not self._accepts({i: value})]

    def _refuse_mismatched_kinds(self) -> None:
        measured = set(self.front.sources[~self.front.looked_up].tolist())
        for i, name in enumerate(self.names):
            texts = [isinstance(label, str) for label in self.front.labels.get(i, ())]
            if i in self.categories and (i in measured or not all(texts)):
                raise text_as_number(name)
            if i not in self.categories and any(texts):
                raise UserError(
                    f'the model takes "{name}" as text, such as "{self.front.labels[i][0]}", but '
                    "the data has numbers there. Train on what `thinwire features` writes."
                )


def with_meaning(
    model: object, table: FeatureTable, predict: str | None, classes: Sequence[Label] | None
) -> object:
    """Add to an ONNX model what the user and the target say of its outputs. Others know that."""
    if predict not in (None, *GOALS):
        raise UserError(f'--predict: expected one of {", ".join(GOALS)}, got "{predict}".')
    if hasattr(model, "SerializeToString"):
        model = model.SerializeToString()
    if not isinstance(model, bytes):
        if predict:
            raise UserError("--predict: only an ONNX model needs it. Leave the option out.")
        return model
    if len(targets := table.pipeline.recording.targets) > 1:
        return OnnxModel(model, predict, targets=len(targets))
    if classes is not None or table.target is None:
        return OnnxModel(model, predict, None if classes is None else len(classes))
    values = np.unique(table.target[~np.isnan(table.target)])
    are_few = len(values) <= _MOST_GUESSED_CLASSES and np.array_equal(values, values.round())
    return OnnxModel(model, predict, len(values) if are_few or table.target_categories else None)


def bind(
    model: object,
    table: FeatureTable,
    feature_names: Sequence[str] | None = None,
    categories: Mapping[str, Sequence[Label]] | None = None,
) -> BoundModel:
    """Read a model of any supported library, and find its features in a table."""
    importer = importer_for(model)
    own_names, count = importer.feature_names(model)
    names = list(feature_names) if feature_names is not None else own_names
    if names is None:
        raise UserError(
            f"the model has no names for its {count} features, and features are never bound by "
            "position. Train it on a data frame, or list the names in training order with "
            "--feature-names A,B,... (feature_names= in Python)."
        )
    if len(names) != count:
        raise UserError(f"--feature-names: the model takes {count} features, got {len(names)}.")
    names = [_find(name, table, importer.__name__.endswith("lightgbm")) for name in names]
    if repeated := [name for name, times in Counter(names).items() if times > 1]:
        raise UserError(f'"{repeated[0]}" is named twice among the features. Name each once.')
    for name in categories or ():
        if name not in names:
            raise UserError(f'--categories: the model has no "{name}".{suggest(name, names)}')
    inputs = [
        Input(
            name,
            table.features[name].channel,
            table.values[name],
            table.categories.get(name),
            name in table.float32,
            _given_labels(name, (categories or {}).get(name), name in table.categories),
        )
        for name in names
    ]
    return BoundModel(inputs, *importer.read(model, inputs))


def _find(name: str, table: FeatureTable, underscored: bool) -> str:
    matches = [name] if name in table.values else []
    if underscored:
        matches = [known for known in table.values if name in (known, re.sub(r"\s", "_", known))]
    if len(matches) > 1:
        raise UserError(
            f'LightGBM writes spaces as underscores, so its "{name}" could be "{matches[0]}" or '
            f'"{matches[1]}". Rename one of them.'
        )
    if not matches:
        hint = suggest(name, table.values) or " Add it to a device's channels, or to [features]."
        for text, categories in table.categories.items():
            if name in (f"{text}_{category}" for category in categories):
                hint = (
                    f' It looks like a dummy column of "{text}". Train on "{text}" itself: as a '
                    "pandas category, or behind a OneHotEncoder in the model's Pipeline."
                )
        raise UserError(
            f'the model needs "{name}", which no device in {table.pipeline.origin} has.{hint}'
        )
    return matches[0]


def _given_labels(
    name: str, labels: Sequence[Label] | None, text: bool
) -> tuple[Label, ...] | None:
    if labels is None:
        return None
    try:
        return tuple(str(label) if text else float(label) for label in labels)
    except ValueError as error:
        raise UserError(f'--categories: "{name}" holds numbers in the data: {error}.') from error


def _all_categories(inputs: Sequence[Input], front: Front) -> dict[int, tuple[str, ...]]:
    """A channel has one list of categories, however many features are made from it."""
    texts = {i: given for i, given in enumerate(inputs) if given.categories is not None}
    known = {given.channel: dict.fromkeys(given.categories or ()) for given in texts.values()}
    for i, given in texts.items():
        known[given.channel] |= dict.fromkeys(map(str, front.labels.get(i, ())))
    return {i: tuple(known[given.channel]) for i, given in texts.items()}
