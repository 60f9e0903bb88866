import base64
import json
import stat
import tempfile
from pathlib import Path
from urllib.parse import unquote

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.infra.enrolled import EnrolledBroker, read_environment_file
from tests.waiting import wait_until
from thinwire.infra.enrol import enrol
from thinwire.infra.enrolment import authority
from thinwire.operators.errors import UserError
from thinwire.transport.topics import Topics, escape

PIPELINE = {
    "name": "p",
    "step": "1s",
    "devices": {
        "top": {"channels": ["t"]},
        "mid": {"channels": ["m"], "parent": "top"},
        "leaf": {"channels": ["l"], "parent": "mid"},
        "solo": {"channels": ["s"]},
    },
}
LINKS = [
    f"p/{site}/{node}{to}"
    for site in "ab"
    for node in PIPELINE["devices"]
    for to in ("", "/to/top", "/to/mid")
]
PREDICTIONS = Topics("p").predictions("a")
TOPICS = [*LINKS, *(f"{link}/r" for link in LINKS), PREDICTIONS, "p-replay/a/top", "p-load/a/top"]
TOPICS += (
    ALERTS := [Topics("p").alert("a", "hot"), Topics("p").alert("a", "quiet_channel", "x/#")]
)
both_kinds = pytest.mark.parametrize("certificates", [False, True])


def round_trip(client):
    client.publish("nowhere", b"", qos=1)
    wait_until(lambda: not client.unsent and not client._session._unacknowledged)


def traffic(broker, users):
    """Let everyone try to write and read every topic. Return who reached whom on which."""
    clients = {user: broker.connect(broker.environment(user), "#") for user in users}
    for user, client in clients.items():
        assert client.connected, client.refusal
        for topic in TOPICS:
            client.publish(topic, user.encode(), qos=1)
    # The broker answers in order. One round trip each shows that it has handled every message,
    # and a second that each client has been given all of its own.
    for client in 2 * list(clients.values()):
        round_trip(client)
    return {
        (sender.decode(), topic, user)
        for user, client in clients.items()
        for topic, sender in client.received
    }


def link(sender, topic, receiver):
    return {(sender, topic, receiver), (receiver, f"{topic}/r", sender)}


@pytest.mark.parametrize("settings", [{}, {"certificates": True}, {"mosquitto": "2.0"}], ids=str)
def test_frames_and_receipts_travel_only_along_the_hierarchy(settings):
    users = ["a/top", "a/mid", "a/leaf", "a/solo", "b/solo", "bridge", "cloud", "operator"]
    with EnrolledBroker(PIPELINE, "ab", **settings) as broker:
        assert traffic(broker, users) == {
            *link("a/leaf", "p/a/leaf/to/mid", "a/mid"),
            *link("a/mid", "p/a/mid/to/top", "a/top"),
            *link("a/top", "p/a/top", "bridge"),
            *link("a/solo", "p/a/solo", "bridge"),
            *link("b/solo", "p/b/solo", "bridge"),
            *(("cloud", it, "operator") for it in (PREDICTIONS, *ALERTS)),
            ("operator", "p-replay/a/top", "operator"),
            ("operator", "p-load/a/top", "operator"),
        }


def test_gateways_pass_on_the_frames_of_those_below_when_devices_send_on_change():
    with EnrolledBroker(PIPELINE | {"send": "on_change"}, "a") as broker:
        assert traffic(broker, ["a/top", "a/mid", "a/leaf", "bridge"]) == {
            *link("a/leaf", "p/a/leaf/to/mid", "a/mid"),
            *link("a/mid", "p/a/leaf/to/top", "a/top"),
            *link("a/mid", "p/a/mid/to/top", "a/top"),
            *link("a/top", "p/a/leaf", "bridge"),
            *link("a/top", "p/a/mid", "bridge"),
            *link("a/top", "p/a/top", "bridge"),
        }


def test_credentials_follow_a_changed_hierarchy_and_lose_their_old_links():
    swapped = PIPELINE["devices"] | {
        "leaf": {"channels": ["l"]},
        "solo": {"channels": ["s"], "parent": "mid"},
    }
    with EnrolledBroker(PIPELINE, "a") as broker:
        broker.pipeline = PIPELINE | {"devices": swapped}
        broker.enrol()
        assert not broker.enrolment.issued
        assert traffic(broker, ["a/mid", "a/leaf", "a/solo", "bridge"]) == {
            *link("a/solo", "p/a/solo/to/mid", "a/mid"),
            *link("a/leaf", "p/a/leaf", "bridge"),
        }


def test_no_right_rests_on_a_pattern_that_mosquitto_2_1_would_not_match(tmp_path):
    enrol(PIPELINE, tmp_path, "a", mosquitto="2.0")
    assert not enrol(PIPELINE, tmp_path, mosquitto="any").issued
    rules = (tmp_path / "broker" / "acl").read_text()
    assert "%u" not in rules
    assert "user a/solo\ntopic write p/a/solo\ntopic read p/a/solo/r\n" in rules


def test_every_node_hears_the_bridges_call_and_only_the_bridge_makes_one():
    with EnrolledBroker(PIPELINE, "a") as broker:
        calls = Topics("p").calls
        device = broker.connect(broker.environment("a/solo"), calls)
        device.publish(calls, b"device", qos=1)
        assert wait_until(lambda: device.refusal).startswith("publish denied")
        broker.connect(broker.environment("bridge")).publish(calls, b"bridge")
        assert wait_until(lambda: device.received) == [(calls, b"bridge")]


def test_only_gateways_and_jobs_lengthen_the_list_that_mosquitto_2_0_scans(tmp_path):
    enrol(PIPELINE, tmp_path, "a", mosquitto="2.0")
    lines = (tmp_path / "broker" / "acl").read_text().splitlines()
    listed = [line for line in lines if line.startswith("user ") and "@" not in line]
    assert listed == ["user a/top", "user a/mid/to/top"]


def test_a_credential_for_a_whole_site_serves_its_nodes_and_no_other_site():
    with EnrolledBroker(PIPELINE, "ab", per_site=True) as broker:
        seen = traffic(broker, ["a/_site", "bridge"])
    assert seen >= link("a/_site", "p/a/top", "bridge")
    assert seen >= link("a/_site", "p/a/leaf/to/mid", "a/_site")
    assert all(topic.startswith("p/a/") for _, topic, _ in seen)


def test_the_bridge_can_share_a_subscription():
    with EnrolledBroker(PIPELINE, "a") as broker:
        bridge = broker.connect(broker.environment("bridge"), "$share/bridges/p/+/+")
        broker.connect(broker.environment("a/solo")).publish("p/a/solo", b"frame")
        assert wait_until(lambda: bridge.received) == [("p/a/solo", b"frame")]


@both_kinds
def test_a_later_run_adds_revokes_and_reissues_and_keeps_the_rest(certificates):
    with EnrolledBroker(PIPELINE, "ab", certificates=certificates) as broker:
        old = {user: broker.environment(user) for user in ("a/top", "a/solo", "b/top")}
        broker.enrol(["a", "c"], revoke=["b"], reissue=["a/solo"])

        assert (len(broker.enrolment.issued), broker.enrolment.revoked) == (5, 5)
        assert broker.environment("a/top") == old["a/top"]
        assert not (broker.folder / "sites" / "b").exists()
        for user in ("a/top", "a/solo", "c/top"):
            assert broker.connect(broker.environment(user)).connected
        expected = "client certificate rejected" if certificates else "wrong password"
        for user in ("a/solo", "b/top"):
            assert broker.connect(old[user]).refusal.startswith(expected)


def test_a_node_that_one_bundle_lacks_keeps_its_credential_for_the_next(tmp_path):
    enrol(PIPELINE, tmp_path, "a")
    before = (tmp_path / "broker" / "passwords").read_text()
    enrol(PIPELINE | {"devices": {"solo": {"channels": ["s"]}}}, tmp_path)
    assert "a/top" not in (tmp_path / "broker" / "passwords").read_text()
    assert not enrol(PIPELINE, tmp_path).issued
    assert (tmp_path / "broker" / "passwords").read_text() == before


@both_kinds
def test_sites_with_long_and_odd_names_can_publish(certificates):
    sites = ["é" * 64, "é" * 63 + "e", "../x", "a:b #+", "predictions"]
    with EnrolledBroker(PIPELINE, sites, certificates=certificates) as broker:
        bridge = broker.connect(broker.environment("bridge"), "p/+/+")
        for path in broker.folder.glob("sites/*/solo.env"):
            environment = read_environment_file(path)
            topic = Topics("p").link(environment["THINWIRE_SITE"], "solo")
            broker.connect(environment).publish(topic, b"")
        wait_until(lambda: len(bridge.received) == len(sites))
    assert {topic for topic, _ in bridge.received} == {f"p/{escape(s)}/solo" for s in sites}


@settings(max_examples=40)
@given(st.text("./\\'\"`$#+%: =aé\n\0", min_size=1, max_size=8))
def test_a_site_name_stays_text_in_its_folder_its_file_and_the_rules(site):
    pipeline = PIPELINE | {"devices": {"solo": {"channels": ["s"]}}}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name).resolve()
        if not site.isprintable():
            with pytest.raises(UserError, match="printable"):
                enrol(pipeline, folder, [site])
            assert not list(folder.iterdir())
            return
        enrolment = enrol(pipeline, folder, [site], per_site=True)
        (path,) = (path for user, path in enrolment.issued.items() if "/" in user)
        assert path.resolve().parent.parent == folder / "sites"
        assert read_environment_file(path)["THINWIRE_SITE"] == site
        user, *rules = (folder / "broker" / "acl").read_text().split("\n\n")[-1].splitlines()
        assert len(user.split()) == 2
        for _, _, topic in map(str.split, rules):
            assert unquote(topic.split("/")[1]) == site
            assert not set("+#") & set(topic.split("/")[1])


@both_kinds
def test_only_the_owner_can_read_any_file_and_the_register_holds_no_secret(tmp_path, certificates):
    enrol(PIPELINE, tmp_path, "a", certificates=certificates)
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert {stat.S_IMODE(path.stat().st_mode) for path in files} == {0o600}
    environment = read_environment_file(tmp_path / "sites" / "a" / "top.env")
    secret = environment["THINWIRE_MQTT_KEY" if certificates else "THINWIRE_MQTT_PASSWORD"]
    assert [path.name for path in files if secret in path.read_text()] == ["top.env"]


def test_the_broker_listens_beyond_loopback_only_for_a_host_that_is_beyond_it(tmp_path):
    def listener(**options):
        config = enrol(PIPELINE, tmp_path, "a", **options).config.read_text()
        return next(line for line in config.splitlines() if line.startswith("listener"))

    assert listener() == "listener 8883 127.0.0.1"
    assert listener(hosts=["broker.example"]) == "listener 8883"
    assert listener(listen="192.0.2.1") == "listener 8883 192.0.2.1"


@both_kinds
@pytest.mark.parametrize("own_server_certificate", [False, True])
def test_a_users_own_authority_and_certificate_are_used(
    tmp_path, certificates, own_server_certificate
):
    ca = authority.new_authority("ours")
    server = authority.server_identity(ca, ["localhost"])
    contents = {"ca": ca.certificate_pem + ca.key_pem, "ca_key": ca.key_pem}
    if own_server_certificate:
        contents |= {"server_cert": server.certificate_pem, "server_key": server.key_pem}
    for name, pem in contents.items():
        (tmp_path / name).write_bytes(pem)
    paths = {name: tmp_path / name for name in contents}
    with EnrolledBroker(PIPELINE, "a", certificates=certificates, **paths) as broker:
        environment = broker.environment("a/top")
        assert broker.connect(environment).connected
        assert not (broker.folder / "authority").exists()
    given_to_devices = environment["THINWIRE_MQTT_CA"].removeprefix("base64:")
    assert base64.b64decode(given_to_devices) == ca.certificate_pem


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"certificates": True}, "--certificates would lock out"),
        ({"sites": ["home"], "per_site": True}, "enrolled without --per-site"),
        ({"revoke": ["hom"]}, 'Did you mean "home"'),
        ({"sites": ["home"], "revoke": ["home"]}, "both listed and revoked"),
        ({"reissue": ["home/tp"]}, 'Did you mean "home/top"'),
        ({"hosts": ["x\nallow_anonymous true"]}, "expected a host name"),
        ({"hosts": ["mqtts://x:1"]}, "expected a host name"),
        ({"broker_dir": "/x\nallow_anonymous true"}, "printable name"),
        ({"server_cert": "x"}, "go together"),
        ({"pipeline": PIPELINE | {"name": "q"}}, 'is for "p"'),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(tmp_path, options, message):
    def contents():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    enrol(PIPELINE, tmp_path, ["home"])
    before = contents()
    with pytest.raises(UserError, match=message):
        enrol(**{"pipeline": PIPELINE, "folder": tmp_path} | options)
    assert contents() == before


def test_a_lost_authority_or_a_register_of_another_format_is_not_replaced(tmp_path):
    enrol(PIPELINE, tmp_path, "a")
    (tmp_path / "authority" / "ca.key").unlink()
    with pytest.raises(UserError, match=r"ca\.key"):
        enrol(PIPELINE, tmp_path, "b")
    (tmp_path / "register.json").write_text(json.dumps({"pipeline": "p", "format": 2}))
    with pytest.raises(UserError, match="expected format 1"):
        enrol(PIPELINE, tmp_path, "b")
