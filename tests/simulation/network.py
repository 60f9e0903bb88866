"""A broker in memory that loses, delays and repeats messages when it is told to."""

from functools import cache

from paho.mqtt.client import topic_matches_sub

from tests.transport.memory import MemoryBroker

_matches = cache(topic_matches_sub)


class Network(MemoryBroker):
    """Each message meets each kind of trouble with the chance `trouble`."""

    def __init__(self, chance, faults):
        super().__init__()
        self.trouble = 0.0
        self._chance, self._faults = chance, faults
        self._late = []

    def restart(self):
        """Lose all that is on its way, and have everyone connect again."""
        self.queue.clear()
        self._late.clear()
        for link in self.links:
            if link.connected:
                self.mend(link)

    def mend(self, link):
        link.reconnect()
        for topic, payload in self.retained.items():
            if any(_matches(it, topic) for it in link.filters):
                link.on_message(topic, payload, True)

    def carry(self, now_s):
        due = [it[1:] for it in self._late if it[0] <= now_s]
        self._late = [it for it in self._late if it[0] > now_s]
        while self.queue:
            message = self.queue.popleft()
            # What is retained is sent at QoS 1, so only a lost connection loses it.
            if message[0] in self.retained:
                due.append(message)
            elif not self._strikes("lost message"):
                if (is_late := self._strikes("late message")) or self._strikes("repeated message"):
                    self._late.append((now_s + self._chance.uniform(0, 12), *message))
                due += [] if is_late else [message]
        for topic, payload in due:
            for link in list(self.links):
                if link.connected and any(_matches(it, topic) for it in link.filters):
                    link.on_message(topic, payload, False)
        self.log.clear()

    @property
    def is_empty(self):
        return not (self.queue or self._late)

    def _strikes(self, fault):
        strikes = self.trouble > 0 and self._chance.random() < self.trouble
        self._faults[fault] += strikes
        return strikes
