"""A simulated LoRaWAN network server with class A devices, on any broker.

ChirpStack's JSON is written and read with its own message types. The Things Stack's follows its
manual. Nothing of a real server's timing or radio is simulated, only loss and the downlink queue.
"""

import json
import random
from base64 import b64decode, b64encode
from collections import defaultdict, deque

from chirpstack_api import integration
from google.protobuf import json_format

from thinwire.transport.link import Endpoint
from thinwire.transport.lorawan.messages import Message

_CHIRPSTACK = "application/17c82e96-be03-4f38-aef3-f83d48582d97/device/{}"
_THINGS_STACK = "v3/rooms@ttn/devices/eui-{}"


class SimulatedServer:
    """Loses a share of the messages each way, and downlinks longer than `most_bytes`."""

    def __init__(self, broker: Endpoint, make: str, loss: float = 0.0, seed: int = 0) -> None:
        self.loss, self.most_bytes = loss, 242
        self.queues: dict[str, deque[Message]] = defaultdict(deque)
        self.counters: dict[str, int] = defaultdict(int)
        self._random, self._is_chirpstack = random.Random(seed), make == "chirpstack"
        self._topic = _CHIRPSTACK if self._is_chirpstack else _THINGS_STACK
        down = "/command/down" if self._is_chirpstack else "/down/push"
        self.link = broker.connect([self._topic.rpartition("/")[0] + "/+" + down], self._queue)
        assert self.link.wait_connected(10)

    def send(self, eui: str, uplink: Message) -> tuple[Message | None, bool]:
        """Take a device's uplink. Return the downlink that then goes out, and whether it arrives.

        That is one which was queued before, so never an answer to this uplink.
        """
        assert len(uplink.payload) <= self.most_bytes
        self.counters[eui] += 1
        if self._random.random() < self.loss:
            return None, False
        downlink = self.queues[eui].popleft() if self.queues[eui] else None
        up, event = ("/event/up", _chirpstack) if self._is_chirpstack else ("/up", _things_stack)
        self.link.publish(self._topic.format(eui) + up, event(eui, self.counters[eui] - 1, uplink))
        if downlink is None or len(downlink.payload) > self.most_bytes:
            return None, False
        return downlink, self._random.random() >= self.loss

    def _queue(self, topic: str, content: bytes, retained: bool) -> None:
        eui = topic.split("/")[3].removeprefix("eui-")
        assert topic.startswith(self._topic.format(eui))
        if self._is_chirpstack:
            command = json_format.Parse(content, integration.DownlinkCommand())
            assert command.dev_eui == eui and not command.confirmed  # noqa: PT018
            self.queues[eui].append(Message(command.f_port, command.data))
        else:
            for it in json.loads(content)["downlinks"]:
                self.queues[eui].append(Message(it["f_port"], b64decode(it["frm_payload"])))


def _chirpstack(eui: str, count: int, uplink: Message) -> bytes:
    event = integration.UplinkEvent(dr=5, f_cnt=count, f_port=uplink.port, data=uplink.payload)
    event.device_info.dev_eui = eui
    return json_format.MessageToJson(event).encode()


def _things_stack(eui: str, count: int, uplink: Message) -> bytes:
    fields = {"f_port": uplink.port, "f_cnt": count, "frm_payload": b64encode(uplink[1]).decode()}
    event = {
        "end_device_ids": {"device_id": f"eui-{eui}", "dev_eui": eui.upper()},
        "uplink_message": {name: value for name, value in fields.items() if value},
    }
    return json.dumps(event).encode()
