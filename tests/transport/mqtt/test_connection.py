import json
import os
import pickle
import random
import signal
import socket
import threading
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.infra.enrolled import EnrolledBroker
from tests.waiting import wait_until
from thinwire.infra.enrolment import authority
from thinwire.operators.errors import UserError
from thinwire.transport.mqtt.connection import MqttBroker, MqttConnection, retry_delay_s

PIPELINE = {"name": "p", "step": "1s", "devices": {"n": {"channels": ["x"]}}}


@pytest.fixture
def connect():
    """Connects to a URL. Messages collect in the connection's `.received`."""
    with ExitStack() as stack:

        def connect(url, *subscriptions, wait=True, **options):
            received = []
            options.setdefault("on_message", lambda *message: received.append(message))
            broker = MqttBroker.from_url(url)
            connection = MqttConnection(broker, subscriptions=subscriptions, **options)
            connection.received = received
            stack.enter_context(connection)
            assert not wait or connection.wait_connected(20)
            return connection

        yield connect


@pytest.fixture(scope="module")
def with_passwords():
    with EnrolledBroker(PIPELINE, "ab", hosts=["localhost"]) as broker:
        yield broker


@pytest.fixture(scope="module")
def with_certificates():
    with EnrolledBroker(PIPELINE, "ab", certificates=True) as broker:
        yield broker


def test_messages_of_any_size_arrive_whole_and_in_order(mosquitto, connect, pipeline_name):
    rng = random.Random(0)
    sizes = [0, 1, 127, 128, 16_384, 1 << 20] + [rng.randrange(300) for _ in range(3000)]
    sent = [(f"{pipeline_name}/{i}", rng.randbytes(size), False) for i, size in enumerate(sizes)]
    reader = connect(mosquitto.url, f"{pipeline_name}/#")
    writer = connect(mosquitto.url)
    for topic, payload, _ in sent:
        assert writer.publish(topic, payload, qos=rng.randrange(2))
    writer.close()
    wait_until(lambda: len(reader.received) >= len(sent))
    assert reader.received == sent
    assert not writer.publish("late", b"")


def test_a_burst_passes_through_tls_whole(with_passwords):
    bridge = with_passwords.connect(with_passwords.environment("bridge"), "p/+/+")
    device = with_passwords.connect(with_passwords.environment("a/n"))
    rng = random.Random(0)
    sent = [("p/a/n", rng.randbytes(rng.randrange(40_000))) for _ in range(500)]
    for message in sent:
        device.publish(*message)
    wait_until(lambda: len(bridge.received) >= len(sent))
    assert bridge.received == sent


def test_a_retained_message_is_marked_as_such(mosquitto, connect, pipeline_name):
    with connect(mosquitto.url) as writer:
        writer.publish(pipeline_name, b"old", qos=1, retain=True)
    reader = connect(mosquitto.url, pipeline_name)
    assert wait_until(lambda: reader.received) == [(pipeline_name, b"old", True)]


def test_it_starts_offline_and_subscribes_again_after_the_broker_dies(new_mosquitto, connect):
    topics = [f"t/{i}" for i in range(1000)]
    with new_mosquitto() as broker:
        broker.kill()
        client = connect(broker.url, *topics, wait=False)
        for generation in (1, 2):
            assert not client.wait_connected(0.05)
            assert not client.publish("t/0", b"offline")
            broker.start()
            assert client.wait_connected(20)
            assert (client.connects, client.refusal) == (generation, None)
            client.publish(topics[-1], b"online")
            assert wait_until(lambda: client.received) == [(topics[-1], b"online", False)]
            client.received.clear()
            broker.kill()
            wait_until(lambda: not client.connected)


def test_what_a_stalled_link_holds_is_counted_and_never_sent_again(new_mosquitto, connect):
    with new_mosquitto() as broker:
        client = connect(broker.url, "t")
        os.kill(broker.pid, signal.SIGSTOP)
        for _ in range(500):
            client.publish("t", bytes(100_000), qos=1)
        wait_until(lambda: 100 < client.unsent < 500)
        broker.kill()
        broker.start()
        wait_until(lambda: client.connects == 2 and client.connected)
        assert client.unsent == 0
        client.publish("t", b"fresh", qos=1)
        assert wait_until(lambda: client.received) == [("t", b"fresh", False)]


def test_a_broker_that_stops_answering_is_noticed_by_keepalive(new_mosquitto, connect):
    with new_mosquitto() as broker:
        client = connect(broker.url, keepalive_s=1)
        os.kill(broker.pid, signal.SIGSTOP)
        wait_until(lambda: not client.connected)


def test_reconnect_makes_a_new_link(mosquitto, connect):
    client = connect(mosquitto.url)
    client.reconnect()
    assert client.wait_connected(20)
    assert client.connects == 2


def test_a_failing_callback_is_logged_and_the_connection_recovers(
    mosquitto, connect, pipeline_name, caplog
):
    client = connect(mosquitto.url, pipeline_name, on_message=lambda *message: 1 / 0)
    client.publish(pipeline_name, b"")
    wait_until(lambda: client.connects == 2)
    assert "ZeroDivisionError" in caplog.text


def test_close_ends_the_thread_even_if_the_broker_never_answers(connect):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        before = set(threading.enumerate())
        client = connect(f"mqtt://127.0.0.1:{silent.getsockname()[1]}", wait=False)
        with silent.accept()[0]:
            client.close()
            wait_until(lambda: set(threading.enumerate()) <= before, timeout_s=10)


def test_retries_start_quickly_spread_out_and_level_off():
    assert retry_delay_s(0) <= 0.1
    late = [retry_delay_s(10**6) for _ in range(100)]
    assert 15 <= min(late) < max(late) <= 30


def test_a_wrong_or_absent_password_is_named(with_passwords):
    good = with_passwords.environment("a/n")
    wrong = with_passwords.connect(good | {"THINWIRE_MQTT_PASSWORD": "hunter2"})
    assert not wrong.connected
    assert wrong.refusal.startswith("wrong password")
    assert 'user "a/n"' in wrong.refusal
    assert "hunter2" not in wrong.refusal + repr(wrong.broker)
    nobody = good | {"THINWIRE_MQTT_USERNAME": "", "THINWIRE_MQTT_PASSWORD": ""}
    assert with_passwords.connect(nobody).refusal.startswith("password needed")


def test_an_untrusted_broker_is_named(with_passwords, with_certificates):
    good = with_passwords.environment("a/n")
    for ca in ("", with_certificates.environment("a/n")["THINWIRE_MQTT_CA"]):
        refusal = with_passwords.connect(good | {"THINWIRE_MQTT_CA": ca}).refusal
        assert refusal.startswith("untrusted certificate")
        assert "THINWIRE_MQTT_CA" in refusal
    by_address = good | {"THINWIRE_MQTT": f"mqtts://127.0.0.1:{with_passwords.port}"}
    assert "for another host name" in with_passwords.connect(by_address).refusal


def test_a_foreign_or_absent_client_certificate_is_named(with_certificates, tmp_path):
    good = with_certificates.environment("a/n")
    foreign = authority.client_identity(authority.new_authority("other"), "a/n")
    (tmp_path / "pem").write_bytes(foreign.certificate_pem + foreign.key_pem)
    for cert, expected in ((str(tmp_path / "pem"), "rejected"), ("", "needed")):
        environment = good | {"THINWIRE_MQTT_CERT": cert, "THINWIRE_MQTT_KEY": ""}
        refusal = with_certificates.connect(environment).refusal
        assert refusal.startswith(f"client certificate {expected}")


def test_publishing_as_another_device_is_named(with_passwords, with_certificates):
    for broker in (with_passwords, with_certificates):
        device = broker.connect(broker.environment("a/n"))
        device.publish("p/a/n", b"", qos=1)
        device.publish("p/b/n", b"", qos=1)
        refusal = wait_until(lambda device=device: device.refusal)
        assert refusal.startswith("publish denied")
        assert 'user "a/n" publish on p/b/n' in refusal


def test_a_denied_subscription_is_named(new_mosquitto, connect, tmp_path):
    # An ACL file grants every subscription and withholds the messages. This plugin says no.
    plugins = [*Path("/usr/lib").glob("*/mosquitto_dynamic_security.so")]
    if not plugins:
        pytest.skip("Mosquitto's dynamic security plugin is missing: apt install mosquitto")
    (tmp_path / "rules.json").write_text(json.dumps({"defaultACLAccess": {"subscribe": False}}))
    settings = (
        f"allow_anonymous true\nplugin {plugins[0]}\nplugin_opt_config_file {tmp_path}/rules.json"
    )
    with new_mosquitto(settings=settings) as broker:
        client = connect(broker.url, "secret/#", wait=False)
        assert not client.wait_connected(20)
        assert client.refusal.startswith("subscription denied")
        assert "secret/#" in client.refusal


def test_the_wrong_scheme_for_a_port_is_hinted_at(with_passwords, mosquitto, connect, caplog):
    connect(f"mqtt://localhost:{with_passwords.port}", wait=False)
    connect(f"mqtts://localhost:{mosquitto.port}", wait=False)
    for scheme in ("mqtt", "mqtts"):
        wait_until(lambda scheme=scheme: f"is this port for {scheme}://?" in caplog.text)


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("mqtt://Broker.example", "mqtt://broker.example:1883"),
        ("MQTTS://broker.example/", "mqtts://broker.example:8883"),
        ("mqtts://[::1]:1", "mqtts://[::1]:1"),
    ],
)
def test_urls_get_their_default_port(url, expected):
    assert pickle.loads(pickle.dumps(MqttBroker.from_url(url))).url == expected


@pytest.mark.parametrize(
    ("url", "variables", "message"),
    [
        *(
            (url, {}, "expected mqtts://HOST")
            for url in ("h:1", "http://h", "mqtt://", "mqtt://h:0")
        ),
        *(
            (url, {}, "expected mqtts://HOST")
            for url in ("mqtt://h:x", "mqtt://h/t", "mqtt://a..b")
        ),
        ("mqtt://h?password=hunter2", {}, "expected mqtts://HOST"),
        ("mqtts://me:hunter2@h", {}, "may not hold a user or password"),
        ("mqtt://h", {"USERNAME": "me", "PASSWORD": "hunter2"}, "unencrypted"),
        ("mqtts://h", {"PASSWORD": "hunter2"}, "needs a user"),
        ("mqtts://h", {"PASSWORD": "hunter2", "PASSWORD_FILE": "f"}, "not both"),
        ("mqtts://h", {"USERNAME": "me", "PASSWORD_FILE": "absent"}, "_PASSWORD_FILE: .*absent"),
        ("mqtts://h", {"CA": "absent"}, "_CA: expected a PEM file .* absent"),
        ("mqtts://h", {"CA": "base64:hunter2"}, "_CA: expected a PEM file"),
        ("mqtts://h", {"CERT": __file__}, "_CERT: expected a PEM file"),
        ("mqtts://h", {"CERT": __file__, "KEY": "-----hunter2"}, "_KEY: expected a PEM file"),
        ("mqtts://h", {"KEY": "k"}, "needs its certificate"),
    ],
)
def test_unsafe_or_broken_settings_are_refused_without_echoing_secrets(
    monkeypatch, url, variables, message
):
    for name, value in variables.items():
        monkeypatch.setenv(f"THINWIRE_MQTT_{name}", value)
    with pytest.raises(UserError, match=message) as raised:
        MqttBroker.from_url(url)
    assert "hunter2" not in str(raised.value)


def test_a_certificate_with_an_unencrypted_url_is_refused(monkeypatch, with_passwords):
    monkeypatch.setenv("THINWIRE_MQTT_CA", str(with_passwords.folder / "authority" / "ca.crt"))
    with pytest.raises(UserError, match="not encrypted"):
        MqttBroker.from_url("mqtt://localhost")


def test_a_password_goes_in_clear_on_loopback_or_with_consent(monkeypatch, tmp_path):
    (tmp_path / "password").write_bytes(b" pass word\r\n")
    monkeypatch.setenv("LOCAL_USERNAME", "me")
    monkeypatch.setenv("LOCAL_PASSWORD_FILE", str(tmp_path / "password"))
    assert MqttBroker.from_url("mqtt://127.0.0.1", "LOCAL").credentials.password == " pass word"
    assert MqttBroker.from_url("mqtt://h").credentials.password is None
    monkeypatch.setenv("LOCAL_ALLOW_CLEAR_PASSWORD", "true")
    assert MqttBroker.from_url("mqtt://h", "LOCAL").credentials.username == "me"


@pytest.mark.parametrize("topic", ["", "a/#/b", "a+", "a/b#"])
def test_a_malformed_filter_is_refused_at_the_start(mosquitto, connect, topic):
    with pytest.raises(UserError, match="topic filter"):
        connect(mosquitto.url, topic)
