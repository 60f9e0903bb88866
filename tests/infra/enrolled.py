"""A real Mosquitto that runs the configuration of `enrol` just as it was written."""

import os
import subprocess
from contextlib import ExitStack
from unittest import mock

import pytest

from thinwire.infra.enrol import enrol
from thinwire.infra.servers.mosquitto import find_mosquitto
from thinwire.infra.servers.server import LOOPBACK, NotInstalled, Server
from thinwire.transport.mqtt.connection import MqttBroker, MqttConnection


def read_environment_file(path):
    """Return the variables in a credential file, as a shell reads them."""
    script = 'set -a; . "$0"; env -0'
    output = subprocess.check_output(["/bin/sh", "-c", script, path], env={}, text=True)
    pairs = (line.split("=", 1) for line in output.split("\0") if line.startswith("THINWIRE_"))
    return dict(pairs)


class EnrolledBroker(Server):
    """Use it in `with`. Connections made by `connect` close when it does."""

    def __init__(self, pipeline, sites, **options):
        try:
            self._program = find_mosquitto()
        except NotInstalled as error:
            pytest.skip(str(error))
        super().__init__(None, LOOPBACK, None)
        self.folder.chmod(0o755)
        self.pipeline = pipeline
        self._connections = ExitStack()
        self.enrol(sites, port=self.port, **options)

    def enrol(self, sites=(), **options):
        """Run `enrol` again, and restart the broker if it is running."""
        self.enrolment = enrol(self.pipeline, self.folder, sites, **options)
        if self.pid:
            self.stop()
            self.start()

    def environment(self, user):
        """The variables issued to a job ("bridge") or a node ("site/node")."""
        kind = "sites" if "/" in user else "jobs"
        return read_environment_file(self.folder / kind / f"{user}.env")

    def connect(self, environment, *subscriptions):
        """Connect, and wait for the broker's answer. Messages collect in `.received`."""
        with mock.patch.dict(os.environ, environment):
            broker = MqttBroker.from_url(environment["THINWIRE_MQTT"])
        received = []
        connection = MqttConnection(
            broker, subscriptions=subscriptions, on_message=lambda *m: received.append(m[:2])
        )
        connection.received = received
        self._connections.enter_context(connection).wait_connected(20)
        return connection

    def close(self):
        self._connections.close()
        super().close()

    def _prepare(self):
        return [self._program, "-c", str(self.enrolment.config)]
