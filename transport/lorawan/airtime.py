"""How long uplinks take on the air, and what each region allows."""

from dataclasses import dataclass
from math import ceil

from thinwire.operators.errors import UserError, suggest

OVERHEAD_BYTES = 13
"""What LoRaWAN adds to a payload, when the network has no commands to add."""
LARGEST_PAYLOAD_BYTES = 242
FAIR_USE_S = 30
"""A day's uplink airtime for a device on The Things Network."""

_WIDE = (242, 242, 115, 51, 51, 51)
_DWELLING = (242, 125, 53, 11)
"""Where no uplink may last over 400 ms."""
_REGIONS = {
    "EU868": (_WIDE, 0.01),
    "US915": (_DWELLING, None),
    "AU915": (_WIDE, None),
    "AS923": (_DWELLING, 0.01),
    "IN865": (_WIDE, None),
}
"""The largest payloads from SF7 up, and the share of the time that a device may send."""


@dataclass(frozen=True, slots=True)
class Rate:
    """A spreading factor on a channel of 125 kHz, in a region."""

    region: str
    spreading_factor: int
    most_bytes: int
    most_duty: float | None

    def seconds(self, payload_bytes: int) -> float:
        """Return an uplink's airtime, with a preamble of 8, a coding rate of 4/5 and a CRC."""
        factor = self.spreading_factor
        bits = 8 * (payload_bytes + OVERHEAD_BYTES) - 4 * factor + 44
        blocks = ceil(bits / (4 * (factor - 2 * (factor >= 11))))
        return (20.25 + 5 * blocks) * (1 << factor) / 125_000


def rate_of(spreading_factor: str | int, region: str = "EU868") -> Rate:
    """Read a spreading factor such as "SF7", and a region."""
    if (known := _REGIONS.get(region.upper())) is None:
        names = ", ".join(_REGIONS)
        raise UserError(
            f'--region: expected one of {names}, got "{region}".{suggest(region, _REGIONS)}'
        )
    factors = [str(factor) for factor in range(7, 7 + len(known[0]))]
    region = region.upper()
    if (given := str(spreading_factor).upper().removeprefix("SF")) not in factors:
        raise UserError(
            f'--lorawan: expected SF7 to SF{factors[-1]} in {region}, got "{spreading_factor}".'
        )
    return Rate(region, int(given), known[0][factors.index(given)], known[1])
