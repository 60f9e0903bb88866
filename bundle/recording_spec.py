"""The `[recording]` table: how to read recorded data."""

from dataclasses import dataclass

from thinwire.bundle.keys import Keys


@dataclass(frozen=True, slots=True)
class RecordingSpec:
    """What a recording cannot say for itself."""

    time: tuple[str, ...] = ()
    site: str | None = None
    target: str | None = None


def parse_recording(keys: Keys) -> RecordingSpec:
    """Validate a `[recording]` table."""
    keys.allow("time", "site", "target")
    return RecordingSpec(keys.texts("time"), keys.get("site", str), keys.get("target", str))
