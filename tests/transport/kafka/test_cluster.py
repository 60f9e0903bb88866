import os
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from unittest import mock

import pytest
from kafka import KafkaAdminClient, TopicPartition
from kafka.admin import (
    ACL,
    ACLOperation,
    ACLPermissionType,
    ConfigResource,
    ResourcePattern,
    ResourceType,
    ScramMechanism,
    UserScramCredentialUpsertion,
)
from kafka.errors import OffsetOutOfRangeError

from tests.waiting import wait_until
from thinwire.infra.enrolment import authority
from thinwire.infra.servers.server import free_port
from thinwire.operators.errors import UserError
from thinwire.transport.kafka.cluster import KafkaCluster
from thinwire.transport.kafka.topic_settings import prepare_topic


def cluster(address, **variables):
    environment = {f"THINWIRE_KAFKA_{name}": str(value) for name, value in variables.items()}
    with mock.patch.dict(os.environ, environment):
        return pickle.loads(pickle.dumps(KafkaCluster.from_address(address)))


def echo(kafka_cluster, topic):
    """Write a record and read it back."""
    kafka_cluster.ensure_topic(topic, partitions=1)
    with closing(kafka_cluster.producer()) as producer:
        sent = producer.send(topic, b"frame").get(30)
    with closing(kafka_cluster.consumer()) as consumer:
        consumer.assign([sent.topic_partition])
        consumer.seek(sent.topic_partition, sent.offset)
        return wait_until(lambda: consumer.poll(100))[sent.topic_partition][0].value


@pytest.fixture(scope="module")
def secured(new_kafka, tmp_path_factory):
    """A broker with a port each for plain text, for passwords over TLS and for certificates."""
    folder = tmp_path_factory.mktemp("kafka")
    ca = authority.new_authority("ca")
    identities = {
        "server": authority.server_identity(ca, ["localhost"]),
        "client": authority.client_identity(ca, "cloud"),
        "foreign": authority.client_identity(authority.new_authority("other"), "cloud"),
    }
    (folder / "ca").write_bytes(ca.certificate_pem)
    for name, identity in identities.items():
        (folder / name).write_bytes(identity.key_pem + identity.certificate_pem)
    module = "org.apache.kafka.common.security"
    settings = {
        "ssl.keystore.type": "PEM",
        "ssl.keystore.location": str(folder / "server"),
        "ssl.truststore.type": "PEM",
        "ssl.truststore.location": str(folder / "ca"),
        "listener.name.ssl.ssl.client.auth": "required",
        "sasl.enabled.mechanisms": "PLAIN,SCRAM-SHA-512",
        "listener.name.sasl_ssl.plain.sasl.jaas.config": (
            f'{module}.plain.PlainLoginModule required user_cloud="right" user_guest="right";'
        ),
        "listener.name.sasl_ssl.scram-sha-512.sasl.jaas.config": (
            f"{module}.scram.ScramLoginModule required;"
        ),
        "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
        "super.users": "User:ANONYMOUS;User:cloud;User:CN=cloud",
    }
    ports = {"SASL_SSL": free_port(), "SSL": free_port()}
    listeners = {protocol: f"localhost:{port}" for protocol, port in ports.items()}
    with (
        new_kafka(listeners=listeners, settings=settings) as server,
        KafkaAdminClient(bootstrap_servers=server.address) as admin,
    ):
        scram = UserScramCredentialUpsertion("cloud", ScramMechanism.SCRAM_SHA_512, "right")
        admin.alter_user_scram_credentials([scram])
        topic = ResourcePattern(ResourceType.TOPIC, "granted")
        admin.create_acls(
            [
                ACL("User:guest", "*", operation, ACLPermissionType.ALLOW, topic)
                for operation in (ACLOperation.READ, ACLOperation.WRITE)
            ]
        )
        admin.create_topics({"granted": {"num_partitions": 3}}, wait_for_metadata=True)

        def log_in(protocol, **variables):
            return cluster(listeners[protocol], **{"CA": folder / "ca"} | variables)

        log_in.folder, log_in.ports = folder, ports
        yield log_in


def test_a_topic_is_created_once_and_then_left_alone(kafka, pipeline_name):
    plain = cluster(kafka.address)
    with ThreadPoolExecutor() as pool:
        jobs = [
            pool.submit(plain.ensure_topic, pipeline_name, partitions=3, retention_ms=10**9)
            for _ in range(4)
        ]
    assert [job.result() for job in jobs] == [3] * 4
    assert plain.ensure_topic(pipeline_name, partitions=5, retention_ms=1000) == 3
    with KafkaAdminClient(bootstrap_servers=kafka.address) as admin:
        configs = admin.describe_configs([ConfigResource("TOPIC", pipeline_name)])
    assert configs["topic"][pipeline_name]["retention.ms"]["value"] == str(10**9)


def test_an_offset_that_kafka_lacks_raises_and_is_not_skipped(kafka, pipeline_name):
    plain = cluster(kafka.address)
    plain.ensure_topic(pipeline_name, partitions=1)
    partition = TopicPartition(pipeline_name, 0)
    with closing(plain.consumer()) as consumer:
        consumer.assign([partition])
        consumer.seek(partition, 99)
        with pytest.raises(OffsetOutOfRangeError):
            wait_until(lambda: consumer.poll(100))


def test_one_live_server_in_the_list_is_enough(kafka, pipeline_name):
    assert echo(cluster(f"127.0.0.1:{free_port()}, {kafka.address}"), pipeline_name) == b"frame"


def test_an_unreachable_cluster_is_a_connection_error_that_leaks_nothing():
    absent = cluster(f"127.0.0.1:{free_port()}")
    threads, descriptors = threading.active_count(), len(os.listdir("/dev/fd"))
    for call in (absent.producer, absent.consumer, lambda: absent.ensure_topic("t")):
        with pytest.raises(ConnectionError, match="cannot be reached"):
            call()
    assert threading.active_count() <= threads
    assert len(os.listdir("/dev/fd")) <= descriptors


def test_an_illegal_topic_is_the_users_mistake(kafka):
    with pytest.raises(UserError, match='refused the topic "a b"'):
        cluster(kafka.address).ensure_topic("a b")


@pytest.mark.parametrize("mechanism", ["", "scram-sha-512"])
def test_a_password_over_tls_is_accepted_and_a_wrong_one_is_named(secured, mechanism):
    login = {"USERNAME": "cloud", "MECHANISM": mechanism}
    assert echo(secured("SASL_SSL", PASSWORD="right", **login), "t") == b"frame"
    with pytest.raises(UserError, match=r'^wrong password.*user "cloud"'):
        secured("SASL_SSL", PASSWORD="wrong", **login).producer()


def test_a_client_certificate_is_accepted(secured):
    assert echo(secured("SSL", CERT=secured.folder / "client"), "t") == b"frame"


def test_each_refusal_is_named(secured, kafka):
    login = {"USERNAME": "cloud", "PASSWORD": "right"}
    by_address = f"127.0.0.1:{secured.ports['SASL_SSL']}"
    cases = {
        "^untrusted certificate at": secured("SASL_SSL", CA="", TLS=1, **login),
        "for another host name": cluster(by_address, CA=secured.folder / "ca", **login),
        "^client certificate rejected": secured("SSL", CERT=secured.folder / "foreign"),
        "^client certificate needed": secured("SSL"),
        "_MECHANISM": secured("SASL_SSL", MECHANISM="SCRAM-SHA-256", **login),
        "^password needed": secured("SASL_SSL"),
        "takes no password": cluster(kafka.address, **login),
        "expects TLS": cluster(by_address),
    }
    for message, refused in cases.items():
        with pytest.raises(UserError, match=message):
            refused.consumer()


def test_an_existing_topic_needs_no_right_to_create_or_to_see_its_settings(secured):
    guest = secured("SASL_SSL", USERNAME="guest", PASSWORD="right")
    assert guest.settings_of("granted") == {}
    assert prepare_topic(guest, "granted").partitions == 3
    assert echo(guest, "granted") == b"frame"
    with pytest.raises(UserError, match=r'^access denied.*user "guest".*"other"'):
        guest.ensure_topic("other")


@pytest.mark.parametrize(
    ("address", "variables", "message"),
    [
        *((address, {}, "expected Kafka as HOST:PORT") for address in ("", "h", "h:0", "k://h:1")),
        ("me:hunter2@h:1", {}, "may not hold"),
        ("localhost:1,h:1", {"USERNAME": "me", "PASSWORD": "hunter2"}, "to h unencrypted"),
        ("h:1", {"USERNAME": "me"}, "needs a password"),
        ("h:1", {"MECHANISM": "md5"}, "expected one of PLAIN"),
        ("h:1", {"TLS": "ture"}, "expected true or false"),
    ],
)
def test_unsafe_or_broken_settings_are_refused(address, variables, message):
    with pytest.raises(UserError, match=message) as raised:
        cluster(address, **variables)
    assert "hunter2" not in str(raised.value)
