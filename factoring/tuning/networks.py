"""Smaller networks: fewer outputs, fewer bits, a higher price on bytes, and fewer devices."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from thinwire.bundle.bundle import Bundle, load_bundle
from thinwire.factoring.training_task import Task
from thinwire.factoring.tuning.features import (
    mostly_headers,
    narrowed,
    sent_features,
    worth_keeping,
)

_RATE_FACTOR = 4
_LEAST_RATE_WEIGHT = 1e-4
_MOST_RATE_WEIGHT = 1.0


@dataclass(frozen=True, slots=True)
class Narrowing:
    """The features that a network may use, and the settings of its links."""

    features: frozenset[str]
    k: int
    bits: int
    rate_weight: float


def with_one_teacher(task: Task, train: "partial[Bundle]") -> tuple[Bundle, "partial[Bundle]"]:
    """Train the untuned model. Return it, and what trains others with the teacher that it had."""
    if train.keywords.get("teacher") is None:
        return train(task), train
    kept = train.keywords.get("save_teacher")
    with TemporaryDirectory() as folder:
        path = kept or Path(folder, "teacher")
        untuned = train(task, save_teacher=path)
        teacher = load_bundle(path)
    if not kept:
        untuned.cloud.report["network"]["teacher"]["file"] = None
    spent = dict.fromkeys(("teacher_features", "teacher_classes", "save_teacher"))
    return untuned, partial(train, teacher=teacher, **spent)


class NetworkSpace:
    """Networks that send less and less. Every trial learns from all rows."""

    has_scouts = False

    def __init__(self, task: Task, train: "partial[Bundle]", untuned: Bundle, size: str) -> None:
        self._task, self._train, self._size = task, train, size
        self._rate_weight = untuned.cloud.report["network"]["settings"]["rate_weight"]
        self._teacher = untuned.cloud.report["network"]["teacher"]

    def start(self) -> None:
        return None

    def steps(
        self, settings: Narrowing | None, bundle: Bundle, share: float
    ) -> Iterator[Narrowing]:
        report = bundle.cloud.report
        if settings is None:
            links = [report["network"]["nodes"][device] for device in bundle.devices]
            k, bits = (min(link[key] for link in links) for key in ("k", "bits"))
            settings = Narrowing(frozenset(self._task.training.values), k, bits, self._rate_weight)
        # A teacher needs every feature, and is given the same tables as its student.
        if self._teacher is None:
            kept = worth_keeping(self._task, bundle, share, self._size, whole_devices=True)
            if kept != sent_features(bundle):
                yield replace(settings, features=kept)
        if mostly_headers(bundle, self._size):
            return
        if settings.k > 1:
            yield replace(settings, k=settings.k * 2 // 3)
        if settings.bits > 1:
            yield replace(settings, bits=min(settings.bits * 3 // 4, 6))
        weight = max(settings.rate_weight * _RATE_FACTOR, _LEAST_RATE_WEIGHT)
        if report["bytes"]["mixed_radix"] is not None and weight <= _MOST_RATE_WEIGHT:
            yield replace(settings, rate_weight=weight)

    def fit(self, settings: Narrowing, scout: bool) -> Bundle:
        task = self._task
        training, validation, test = (
            narrowed(table, settings.features)
            for table in (task.training, task.validation, task.test)
        )
        task = replace(task, training=training, validation=validation, test=test)
        bundle = self._train(task, **self.describe(settings))
        bundle.cloud.report["network"]["teacher"] = self._teacher
        return bundle

    def describe(self, settings: Narrowing) -> dict[str, Any]:
        return {"k": settings.k, "bits": settings.bits, "rate_weight": settings.rate_weight}
