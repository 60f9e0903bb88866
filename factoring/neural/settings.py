"""What can be chosen when a network is trained."""

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from numbers import Integral, Real
from typing import Any, TypeAlias

from thinwire.operators.errors import UserError, suggest
from thinwire.operators.models.networks import FLOAT_BITS

ByDevice: TypeAlias = int | Mapping[str, int] | None
"""One number for all, or numbers by device, with "*" for the rest."""

MAX_LAYERS = 16
MAX_WIDTH = 2048
PLACEMENTS = ("devices", "cloud")

_RANGES: dict[str, tuple[type, float, float]] = {
    "k": (Integral, 1, 256),
    "bits": (Integral, 1, 8),
    "rate_weight": (Real, 0, 100),
    "device_dropout": (Real, 0, 0.9),
    "widths": (Integral, 1, MAX_WIDTH),
    "cloud_widths": (Integral, 1, MAX_WIDTH),
    "look_back": (Integral, 2, 256),
    "epochs": (Real, 0.001, 100_000),
    "batch": (Integral, 8, 65_536),
    "learning_rate": (Real, 1e-6, 1),
    "weight_decay": (Real, 0, 10),
    "prune": (Real, 0, 0.95),
    "prune_weight": (Real, 0, 1),
    "temperature": (Real, 0.1, 100),
    "distil_weight": (Real, 0, 100),
    "noise": (Real, 0, 10),
    "time_scaling": (Real, 0, 0.5),
    "drift": (Real, 0, 10),
}


@dataclass(frozen=True)
class Settings:
    """docs/models/networks.md explains each. None leaves it to the kind of model and the task."""

    k: ByDevice = None
    bits: ByDevice = None
    rate_weight: float = 0.0
    device_dropout: float = 0.3
    widths: Sequence[int] = (64, 64)
    cloud_widths: Sequence[int] = (128, 128)
    placement: str = "devices"
    look_back: int | None = None
    epochs: float | None = None
    batch: int = 256
    learning_rate: float = 0.005
    weight_decay: float = 0.01
    int8: bool = False
    prune: float = 0.0
    prune_weight: float = 1e-4
    temperature: float = 2.0
    distil_weight: float = 1.0
    noise: float = 0.0
    time_scaling: float = 0.0
    drift: float = 0.0

    def __post_init__(self) -> None:
        for name in _RANGES:
            given = getattr(self, name)
            if name.endswith("widths"):
                if not isinstance(given, list | tuple) or len(given) > MAX_LAYERS:
                    raise refusal(name, f"a list of up to {MAX_LAYERS} widths", given)
                values = list(given)
            elif name in ("k", "bits") and isinstance(given, Mapping):
                values = list(given.values())
            else:
                values = [] if given is None and getattr(Settings, name) is None else [given]
            for value in values:
                check_range(name, value)
        if self.placement not in PLACEMENTS:
            raise refusal("placement", " or ".join(PLACEMENTS), self.placement)
        if not isinstance(self.int8, bool):
            raise refusal("int8", "True or False", self.int8)

    def changed(self, choices: Mapping[str, Any]) -> "Settings":
        """Return the settings with a user's choices. None changes nothing."""
        known = [field.name for field in fields(self)]
        for name in choices.keys() - known:
            raise UserError(f'a network has no setting "{name}".{suggest(name, known)}')
        return replace(self, **{name: at for name, at in choices.items() if at is not None})

    def plain(self) -> dict[str, Any]:
        """Return the settings as JSON values, which `changed` takes back."""
        own = {name: dict(at) if isinstance(at, Mapping) else at for name, at in vars(self).items()}
        values: dict[str, Any] = json.loads(json.dumps(own, default=lambda number: number.item()))
        return values

    def of_device(self, name: str, device: str, default: int) -> int:
        """Return a device's `k` or `bits`."""
        given = getattr(self, name)
        if isinstance(given, Mapping):
            given = given.get(device, given.get("*"))
        return default if given is None else int(given)

    def check_devices(self, devices: Collection[str]) -> None:
        """Refuse a `k` or `bits` for a device that there is not."""
        for name, given in (("k", self.k), ("bits", self.bits)):
            for device in given if isinstance(given, Mapping) else ():
                if device != "*" and device not in devices:
                    hint = suggest(device, devices) or f" There are {', '.join(devices)}."
                    raise UserError(f'--{name}: there is no device "{device}".{hint}')


def check_range(name: str, value: Any) -> None:
    """Refuse a number that a setting cannot take."""
    kind, low, high = _RANGES[name]
    is_number = isinstance(value, kind) and not isinstance(value, bool)
    if not is_number or not (low <= value <= high or (name, value) == ("bits", FLOAT_BITS)):
        what = "a whole number" if kind is Integral else "a number"
        floats = f", or {FLOAT_BITS} for floats" if name == "bits" else ""
        raise refusal(name, f"{what} from {low:g} to {high:g}{floats}", value)


def refusal(name: str, expected: str, given: Any) -> UserError:
    """The refusal of a setting's value."""
    return UserError(f"--{name.replace('_', '-')}: expected {expected}, got {given!r}.")
