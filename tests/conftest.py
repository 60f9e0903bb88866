"""Real brokers and real data for every test."""

import os
import uuid
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tests.aedes import Aedes
from thinwire.infra.servers.kafka import Kafka
from thinwire.infra.servers.mosquitto import Mosquitto
from thinwire.infra.servers.server import NotInstalled

settings.register_profile(
    "thinwire",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("thinwire")


def _refuse_skip(report):
    if report.skipped and os.environ.get("CI") and not hasattr(report, "wasxfail"):
        report.outcome = "failed"
        report.longrepr = f"Nothing may be skipped when CI is set. {report.longrepr[2]}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _refuse_skip((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _refuse_skip((yield))


def _or_skip(kind):
    def build(*args, **kwargs):
        try:
            return kind(*args, **kwargs)
        except NotInstalled as error:
            pytest.skip(str(error))

    return build


@pytest.fixture(scope="session")
def new_mosquitto():
    """Builds a `Mosquitto` for a test that kills or configures its own. Use it in `with`."""
    return _or_skip(Mosquitto)


@pytest.fixture(scope="session")
def new_kafka():
    """Builds a `Kafka` for a test that kills or configures its own. Use it in `with`."""
    return _or_skip(Kafka)


@pytest.fixture(scope="session")
def new_aedes():
    """Builds an `Aedes`, a broker that speaks only MQTT 3.1.1. Use it in `with`."""
    return _or_skip(Aedes)


@pytest.fixture(scope="session")
def aedes(new_aedes):
    """A running MQTT 3.1.1 broker that all tests share."""
    with new_aedes() as server:
        yield server


@pytest.fixture(scope="session")
def mosquitto(new_mosquitto):
    """A running broker that all tests share."""
    with new_mosquitto() as server:
        yield server


@pytest.fixture(scope="session")
def kafka(new_kafka):
    """A running broker that all tests share."""
    with new_kafka() as server:
        yield server


@pytest.fixture(scope="session")
def data_dir():
    """The folder of the real data sets."""
    folder = os.environ.get("THINWIRE_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("The real data sets are missing. Set THINWIRE_DATA to their folder.")
    return Path(folder)


@pytest.fixture
def pipeline_name():
    """A name that no other test has, so that topics on the shared brokers do not meet."""
    return f"t{uuid.uuid4().hex[:8]}"
