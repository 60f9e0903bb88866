"""Brokers that lack something: MQTT 5, large packets, QoS 1, retained messages or quota."""

import socket
import time
from contextlib import ExitStack

import pytest

from tests.waiting import wait_until
from thinwire.transport.mqtt.connection import MqttBroker


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def connect(stack):
    def connect(url, *subscriptions, wait=True, **options):
        received = []
        link = MqttBroker.from_url(url).connect(
            subscriptions, lambda *message: received.append(message), **options
        )
        stack.enter_context(link).received = received
        assert not wait or link.wait_connected(30)
        return link

    return connect


class Scripted:
    """A listener on loopback for which the test writes the broker's part, packet by packet."""

    def __init__(self, stack):
        self._stack = stack
        self._listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        self._listener.settimeout(30)
        self.url = f"mqtt://127.0.0.1:{self._listener.getsockname()[1]}"

    def accept(self, properties=b""):
        """Take a connection, and return the version of MQTT that it asks for."""
        self.peer = self._stack.enter_context(self._listener.accept()[0])
        self.peer.settimeout(30)
        version = self.read()[1][6]
        if properties is not None:
            self.write(0x20, b"\0\0" + (bytes([len(properties)]) + properties) * (version == 5))
        return version

    def read(self):
        kind, size, shift, byte = self.peer.recv(1)[0], 0, 0, 128
        while byte > 127:
            byte = self.peer.recv(1)[0]
            size, shift = size | (byte & 127) << shift, shift + 7
        return kind, self.peer.recv(size, socket.MSG_WAITALL) if size else b""

    def write(self, kind, content):
        self.peer.sendall(bytes([kind, len(content)]) + content)


def test_a_broker_without_mqtt_5_carries_everything_and_is_found_again(new_aedes, connect):
    with new_aedes() as broker:
        link = connect(broker.url, *(f"t/{number}" for number in range(20)))
        for connects in (1, 2):
            wait_until(lambda connects=connects: link.connects == connects)
            sent = [(f"t/{number % 20}", b"%d" % number, False) for number in range(200)]
            for number, (topic, payload, _) in enumerate(sent):
                link.publish(topic, payload, number % 2)
            wait_until(lambda: len(link.received) == 200 and not link.unacknowledged)
            assert sorted(link.received) == sorted(sent)
            link.received.clear()
            link.publish("kept", b"x", 1, retain=True)
            wait_until(lambda: not link.unacknowledged)
            assert wait_until(connect(broker.url, "kept").received.copy) == [("kept", b"x", True)]
            broker.kill()
            broker.start()


def test_a_broker_that_hangs_up_on_mqtt_5_is_tried_with_3_1_1(stack, connect):
    broker = Scripted(stack)
    link = connect(broker.url, wait=False)
    assert broker.accept(None) == 5
    broker.peer.close()
    assert broker.accept() == 4
    assert link.wait_connected(30)
    broker.peer.close()


def test_the_limits_that_mosquitto_announces_are_kept(new_mosquitto, connect):
    limits = "max_packet_size 1000\nretain_available false\nmax_qos 0\nmax_topic_alias 2"
    with new_mosquitto(settings=f"allow_anonymous true\n{limits}") as broker:
        link = connect(broker.url, "t/+")
        link.publish("t/0", bytes(1000))
        sent = [(f"t/{it % 5}", bytes(link.most_bytes("t/0")), False) for it in range(20)]
        for number, (topic, payload, _) in enumerate(sent):
            link.publish(topic, payload, 1, retain=number == 0)
        wait_until(lambda: len(link.received) == len(sent))
        assert (link.received, link.connects) == (sent, 1)
        assert link.refusal.startswith("too large")
        assert "1,000 bytes" in link.refusal


def test_a_topic_is_spelt_once_on_each_connection(stack, connect):
    broker = Scripted(stack)
    link = connect(broker.url, wait=False)
    for connects in (1, 2):
        broker.accept(b"\x22\0\1")
        wait_until(lambda connects=connects: link.connects == connects and link.connected)
        for topic in "abab":
            link.publish(topic, b"!")
        packets = [broker.read()[1] for _ in range(4)]
        assert packets == [b"\0\1a\3\x23\0\1!", b"\0\1b\0!", b"\0\0\3\x23\0\1!", b"\0\1b\0!"]
        broker.peer.close()


@pytest.mark.parametrize("code", [0x80, 0x83, 0x90, 0x91, 0x97, 0x99])
def test_every_reason_code_from_0x80_is_a_failure_and_the_window_is_kept(stack, connect, code):
    broker = Scripted(stack)
    link = connect(broker.url, wait=False)
    broker.accept(b"\x21\0\1")
    assert link.wait_connected(30)
    link.publish("a", b"", 1)
    link.publish("b", b"", 1)
    first = broker.read()[1]
    assert wait_until(lambda: link.unsent == 1)
    broker.write(0x40, first[3:5] + b"\x10")  # Nobody has subscribed, which is no failure.
    second = broker.read()[1]
    assert link.refusal is None
    broker.write(0x40, second[3:5] + bytes([code]))
    assert wait_until(lambda: link.refusal).startswith("publish failed")
    broker.peer.close()


def test_a_spent_quota_does_not_count_against_a_connection_for_good(
    stack, connect, monkeypatch, caplog
):
    monkeypatch.setattr("thinwire.transport.mqtt.connection.PASSING_REFUSAL_S", 0.1)
    broker = Scripted(stack)
    link = connect(broker.url, wait=False)
    broker.accept()
    assert link.wait_connected(30)
    link.publish("a", b"", 1)
    broker.write(0x40, broker.read()[1][3:5] + b"\x97")
    wait_until(lambda: "Quota exceeded" in caplog.text)
    time.sleep(0.2)
    wait_until(lambda: link.trouble is None)
    broker.peer.close()


def test_filters_go_eight_at_a_time_and_an_optional_one_may_be_denied(stack, connect):
    broker = Scripted(stack)
    link = connect(broker.url, *["t"] * 17, wait=False, optional=["o"])
    broker.accept()
    for granted in (bytes(8), bytes(8), b"\0\x87"):
        _, content = broker.read()
        assert len(content) == 3 + 4 * len(granted)
        broker.write(0x90, content[:2] + b"\0" + granted)
    assert link.wait_connected(30)
    broker.peer.close()


def test_the_brokers_keepalive_is_kept_and_only_an_idle_link_pings(stack, connect):
    broker = Scripted(stack)
    link = connect(broker.url, wait=False, keepalive_s=3600)
    broker.accept(b"\x13\0\3")
    assert link.wait_connected(30)
    for _ in range(20):
        link.publish("a", b"")
        assert broker.read()[0] == 0x30
        time.sleep(0.2)
    assert broker.read()[0] == 0xC0
    broker.peer.close()
