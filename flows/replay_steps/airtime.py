"""An estimate of what a replay's devices would take of a LoRaWAN network that loses nothing."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from thinwire.bundle.bundle import Bundle
from thinwire.edge.nodes.node_set import Frames
from thinwire.operators.errors import BadData, UserError
from thinwire.operators.frames.budget import recut
from thinwire.operators.frames.header import peek
from thinwire.transport.lorawan.airtime import FAIR_USE_S, Rate
from thinwire.transport.lorawan.budget import DAY_S, DOWNLINKS_A_DAY, routine_downlinks
from thinwire.transport.lorawan.messages import shorten
from thinwire.transport.notices import is_notice

_HOUR_S = 3600


@dataclass(slots=True)
class _Radio:
    """One device of one site."""

    ticks: int = 0
    sizes: Counter[int] = field(default_factory=Counter)
    hours: dict[int, float] = field(default_factory=dict)
    """Seconds on the air in each, which is how a duty cycle is judged."""
    is_too_large: bool = False


class Airtime:
    """Counts frames as they pass, cut to the payloads that a data rate allows."""

    def __init__(self, bundle: Bundle, rate: Rate) -> None:
        if gateways := [node.name for node in bundle.inputs if node.inputs]:
            raise UserError(
                f'--lorawan: "{gateways[0]}" is a gateway, and LoRaWAN devices send only to the '
                "network. Remove `parent` from the pipeline."
            )
        self._nodes = {node.name: node for node in bundle.inputs}
        self._hop_s = bundle.pipeline.hop_ns / 1e9
        self._rate = rate
        self._radios: dict[str, dict[str, _Radio]] = {name: {} for name in self._nodes}

    def count(self, frames: Frames) -> None:
        radio = self._radios[frames.node].setdefault(frames.site, _Radio())
        for frame in (it for it in frames.payloads if not is_notice(it)):
            start, stop, *_ = peek(frame)
            try:
                pieces = recut(self._nodes[frames.node].frames, frame, self._rate.most_bytes, _size)
            except BadData:
                pieces, radio.is_too_large = [frame], True
            sizes, hour = list(map(_size, pieces)), int((stop - 1) * self._hop_s // _HOUR_S)
            radio.ticks += stop - start
            radio.sizes.update(sizes)
            radio.hours[hour] = radio.hours.get(hour, 0) + sum(map(self._rate.seconds, sizes))

    def summary(self) -> dict[str, Any]:
        """Return under `lorawan` each node's figures, at the site where its airtime is longest."""
        nodes = {}
        for name, radios in self._radios.items():
            if sites := [self._figures(radio) for radio in radios.values() if radio.ticks]:
                nodes[name] = max(sites, key=lambda it: (len(it["over"]), it["airtime_s_a_day"]))
        rate = self._rate
        return {
            "lorawan": {
                "region": rate.region,
                "spreading_factor": rate.spreading_factor,
                "most_bytes": rate.most_bytes,
                "most_duty_cycle": rate.most_duty,
                "most_airtime_s_a_day": FAIR_USE_S,
                "fits": not any(it["over"] for it in nodes.values()),
                "nodes": nodes,
            }
        }

    def _figures(self, radio: _Radio) -> dict[str, Any]:
        seconds, uplinks = radio.ticks * self._hop_s, radio.sizes.total()
        days, on_air_s = seconds / DAY_S, sum(radio.hours.values())
        duty = max(max(radio.hours.values()) / _HOUR_S, on_air_s / seconds)
        over = {
            "payload": radio.is_too_large,
            "duty cycle": duty > (self._rate.most_duty or 1),
            "fair use": on_air_s / days > FAIR_USE_S,
        }
        return {
            "uplinks_a_day": uplinks / days,
            "payload_bytes": sum(size * count for size, count in radio.sizes.items()) / uplinks,
            "airtime_s_a_day": on_air_s / days,
            "duty_cycle": duty,
            "downlinks_a_day": min(uplinks / days, routine_downlinks(DOWNLINKS_A_DAY)),
            "over": [limit for limit, is_over in over.items() if is_over],
        }


def _size(frame: bytes) -> int:
    return len(shorten(frame, 0).payload)
