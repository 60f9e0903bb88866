"""The MQTT integrations of network servers: their topics, and their JSON."""

from base64 import b64decode, b64encode
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import orjson

from thinwire.operators.errors import BadData, UserError, suggest
from thinwire.transport.lorawan.messages import Message

MAX_EVENT_BYTES = 1 << 20


@dataclass(frozen=True, slots=True)
class Server:
    """How one make of network server hands uplinks over, and takes downlinks."""

    title: str
    devices: str
    """The filter for the topic under which each device has its own."""
    up: str
    down: str
    fields: Callable[[Any], tuple[str, int, str]]
    """Finds the EUI, port and payload in an event. Both servers leave out what is zero or empty."""
    command: Callable[[str, int, str], Any]
    """Makes a downlink of the same three."""

    def read_uplink(self, event: bytes) -> tuple[str, Message]:
        """Return a device's EUI, in lower case, and what it sent."""
        if len(event) > MAX_EVENT_BYTES:
            raise BadData("too large", f"expected an event of at most {MAX_EVENT_BYTES:,} bytes")
        try:
            eui, port, data = self.fields(orjson.loads(event))
            return eui.lower(), Message(int(port), b64decode(data, validate=True))
        except (ValueError, TypeError, LookupError, AttributeError) as error:
            raise BadData("event", f"expected an uplink event of {self.title}, as JSON") from error

    def write_downlink(self, uplink_topic: str, eui: str, message: Message) -> tuple[str, bytes]:
        """Return the topic and content that queue a message for the sender of an uplink."""
        command = self.command(eui, message.port, b64encode(message.payload).decode())
        return uplink_topic.removesuffix(self.up) + self.down, orjson.dumps(command)


SERVERS = {
    "chirpstack": Server(
        "ChirpStack 4",
        "application/+/device/+",
        "/event/up",
        "/command/down",
        lambda event: (event["deviceInfo"]["devEui"], event.get("fPort", 0), event.get("data", "")),
        lambda eui, port, data: {"devEui": eui, "confirmed": False, "fPort": port, "data": data},
    ),
    "things-stack": Server(
        "The Things Stack 3",
        "v3/+/devices/+",
        "/up",
        "/down/push",
        lambda event: (
            event["end_device_ids"].get("dev_eui", ""),
            event["uplink_message"].get("f_port", 0),
            event["uplink_message"].get("frm_payload", ""),
        ),
        lambda eui, port, data: {
            "downlinks": [{"f_port": port, "frm_payload": data, "priority": "NORMAL"}]
        },
    ),
}


def server_named(name: str) -> Server:
    if name not in SERVERS:
        known = " or ".join(SERVERS)
        raise UserError(f'--network: expected {known}, got "{name}".{suggest(name, SERVERS)}')
    return SERVERS[name]
