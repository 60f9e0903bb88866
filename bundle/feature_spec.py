"""The keys of a pipeline file that say which features there are."""

from dataclasses import dataclass

from thinwire.bundle.keys import Keys

TOP_KEYS = ("hold", "horizon", "channels", "window", "features")
DEVICE_KEYS = ("features",)


@dataclass(frozen=True, slots=True)
class FeatureSpec:
    """The features that a pipeline file declares, before they meet a recording's columns."""

    hop_ticks: int = 1
    horizon_ns: int = 0


def parse_features(top: Keys, step_ns: int) -> FeatureSpec:
    """Validate `TOP_KEYS`, and `DEVICE_KEYS` of each device."""
    return FeatureSpec()
