"""Making an anomaly detector smaller, by ever wider intervals."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from thinwire.bundle.bundle import Bundle
from thinwire.factoring.training_task import Task

_WIDEST = 8.0


@dataclass(frozen=True)
class WidthSpace:
    """No feature is ever dropped, since a fault could then go unseen."""

    task: Task
    train: Callable[..., Bundle]
    has_scouts: bool = False

    def start(self) -> None:
        return None

    def steps(self, settings: float | None, bundle: Bundle, share: float) -> list[float]:
        width = bundle.cloud.report["detector"]["width"]
        return [it for power in (1, 2) if (it := round(width / share**power, 2)) <= _WIDEST]

    def fit(self, settings: float, scout: bool) -> Bundle:
        return self.train(self.task, width=settings)

    def describe(self, settings: float) -> dict[str, Any]:
        return {"width": settings}
