"""A broker and a Kafka writer in memory, with no thread and no clock."""

from collections import deque
from types import SimpleNamespace

from paho.mqtt.client import topic_matches_sub

from thinwire.transport.kafka.records import read_record


class MemoryBroker:
    """An `Endpoint`. Messages wait in `queue` until `deliver`, and `log` keeps them all."""

    url = "memory://"

    def __init__(self, most_bytes=1 << 20):
        self.most_bytes = most_bytes
        self.links, self.queue, self.log, self.retained = [], deque(), [], {}

    def connect(self, subscriptions, on_message, keepalive_s=60, *, optional=(), will=None):
        link = MemoryLink(self, [*subscriptions, *optional], on_message, will)
        self.links.append(link)
        for topic, payload in self.retained.items():
            if any(topic_matches_sub(it, topic) for it in link.filters):
                on_message(topic, payload, True)
        return link

    def deliver(self):
        while self.queue:
            topic, payload = self.queue.popleft()
            for link in self.links:
                filters = (it.removeprefix("$share/thinwire/") for it in link.filters)
                if link.connected and any(topic_matches_sub(it, topic) for it in filters):
                    link.on_message(topic, payload, False)


class MemoryLink:
    unsent, refusal, trouble = 0, None, None

    def __init__(self, endpoint, filters, on_message, will):
        self.endpoint, self.filters, self.on_message = endpoint, filters, on_message
        self.connected, self.connects, self._will = True, 1, will

    def most_bytes(self, topic):
        return self.endpoint.most_bytes

    def wait_connected(self, timeout_s):
        return self.connected

    def publish(self, topic, payload, qos=0, retain=False):
        assert len(payload) <= self.endpoint.most_bytes
        if self.connected:
            self.endpoint.queue.append((topic, payload))
            self.endpoint.log.append((topic, payload))
            if retain:
                self.endpoint.retained[topic] = payload
        return self.connected

    def cut(self):
        """End the connection as a crash would."""
        if self._will:
            self.publish(*self._will)
        self.connected = False

    def reconnect(self):
        self.connected, self.connects = True, self.connects + 1

    def close(self):
        self.connected = False
        self.endpoint.links.remove(self)


class MemoryWriter:
    """A `RecordWriter` that puts frames in `stored`, and confirms them unless it `is_down`."""

    is_full = is_down = False

    def __init__(self, stored):
        self._stored, self._pending = stored, []

    def send(self, topic, key, value, token=None):
        self._pending.append((SimpleNamespace(key=key, value=value, timestamp=0), token))

    def confirmed(self):
        if self.is_down:
            return []
        done, self._pending = self._pending, []
        self._stored += [frame for record, _ in done for _, frame in read_record(record).frames]
        return [token for _, token in done]

    def wait(self, seconds):
        pass

    def close(self):
        pass
