"""Streaming ML inference across many sensor devices, on the fewest possible bytes.

These names are loaded on first use, so that a device imports nothing that trains or reads tables.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from thinwire.bundle.bundle import Bundle, load_bundle
    from thinwire.factoring.features import features
    from thinwire.factoring.pages.report import write_report
    from thinwire.factoring.refresh import refresh
    from thinwire.factoring.split import split
    from thinwire.factoring.train import train
    from thinwire.factoring.tune import tune
    from thinwire.firmware.export import export
    from thinwire.flows.replay import replay
    from thinwire.operators.errors import UserError
    from thinwire.recordings.draft import draft_pipeline

__all__ = [
    "Bundle",
    "UserError",
    "draft_pipeline",
    "export",
    "features",
    "load_bundle",
    "refresh",
    "replay",
    "split",
    "train",
    "tune",
    "write_report",
]

_MODULES = {
    "Bundle": "bundle.bundle",
    "UserError": "operators.errors",
    "draft_pipeline": "recordings.draft",
    "export": "firmware.export",
    "features": "factoring.features",
    "load_bundle": "bundle.bundle",
    "refresh": "factoring.refresh",
    "replay": "flows.replay",
    "split": "factoring.split",
    "train": "factoring.train",
    "tune": "factoring.tune",
    "write_report": "factoring.pages.report",
}

# Hidden from type checkers, which would otherwise accept any misspelt name.
if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module 'thinwire' has no attribute {name!r}")
        return getattr(import_module(f"thinwire.{_MODULES[name]}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
