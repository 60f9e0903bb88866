"""The `offload` key, with the `[reward]` and `[power]` tables: where answers are made."""

import math
from dataclasses import dataclass, field
from typing import Any

from thinwire.bundle.keys import Keys
from thinwire.operators.offload.costs import Costs

TOP_KEYS = ("offload", "reward", "power")
MODES = ("always", "never", "learnt")

_NUMBERS = {
    "reward": ("alpha", "beta", "gamma"),
    "power": ("cpu_watts", "radio_watts", "joules_per_kb"),
}
_DURATIONS = {"reward": ("timeout",), "power": ("shallow", "deep", "encode")}


@dataclass(frozen=True, slots=True)
class OffloadSpec:
    """Where a site's answers are made."""

    mode: str = "always"
    node: str | None = None
    """The node that answers, unless the cloud always does."""
    costs: Costs = field(default_factory=Costs)

    @property
    def is_learnt(self) -> bool:
        return self.mode == "learnt"


def parse_offload(top: Keys, parents: dict[str, str | None]) -> OffloadSpec:
    """Validate the keys, given each device's parent."""
    mode = top.choice("offload", MODES, "always")
    for table in _NUMBERS:
        if table in top.values and mode != "learnt":
            raise top.error(table, 'applies only with offload = "learnt". Add that.')
    if mode == "always":
        return OffloadSpec()
    first, *others = (name for name, parent in parents.items() if parent is None)
    if others:
        raise top.error(
            "offload",
            f'"{mode}" needs one node that sees the whole site, but {first} and {others[0]} both '
            f'send to the cloud. Give every other device a parent, as in parent = "{first}".',
        )
    return OffloadSpec(mode, first, _parse_costs(top))


def _parse_costs(top: Keys) -> Costs:
    given: dict[str, Any] = {}
    for table, numbers in _NUMBERS.items():
        keys = top.table(table)
        keys.allow(*numbers, *_DURATIONS[table])
        for key in keys.values:
            if key not in numbers:
                given[f"{key}_s"] = keys.duration_ns(key) / 1e9
            elif 0 <= (number := keys.get(key, float) or 0.0) < math.inf:
                given[key] = number
            else:
                raise keys.error(key, f"expected a number of zero or more, got {number}.")
    costs = Costs(**given)
    if not 0.001 <= costs.timeout_s <= 600:
        raise top.table("reward").error("timeout", 'expected from "1ms" to "10min".')
    return costs
