"""A broker's address, and a connection to it that starts offline and mends itself."""

import logging
import math
import random
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self
from urllib.parse import urlsplit

from thinwire.operators.errors import UserError
from thinwire.transport.credentials import Credentials
from thinwire.transport.link import OnMessage
from thinwire.transport.mqtt.limits import Limits
from thinwire.transport.mqtt.session import CLOSE_TIMEOUT_S, OtherVersion, Refused, Request, Session

FIRST_RETRY_S = 0.1
LAST_RETRY_S = 30.0
PASSING_REFUSAL_S = 30.0
"""How long a refusal such as a spent quota counts against a connection."""
_RETRY_GROWTH = 1.5
_PORTS = {"mqtt": 1883, "mqtts": 8883}

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class MqttBroker:
    """Where a broker is and how to log in."""

    host: str
    port: int
    tls: bool
    credentials: Credentials

    @classmethod
    def from_url(cls, url: str, prefix: str = "THINWIRE_MQTT") -> Self:
        """Read `url`, and credentials from the environment variables that start with `prefix`."""
        if "@" in url:
            raise UserError(
                "an MQTT URL may not hold a user or password, which others could read from the "
                f"list of processes. Set {prefix}_USERNAME and {prefix}_PASSWORD_FILE."
            )
        try:
            parts = urlsplit(url)
            default_port, host = _PORTS[parts.scheme], parts.hostname or ""
            port = default_port if parts.port is None else parts.port
            valid = port and host.encode("idna") and parts.path in ("", "/") and not parts.query
        except (KeyError, ValueError):
            valid = False
        if not valid:
            got = url.partition("?")[0]
            raise UserError(f'expected mqtts://HOST[:PORT] or mqtt://HOST[:PORT], got "{got}".')
        broker = cls(host, port, parts.scheme == "mqtts", Credentials.from_environment(prefix))
        if not broker.tls:
            if broker.credentials.has_certificates:
                raise UserError(
                    f"{prefix}_CA or _CERT is set, but {url} is not encrypted. Use mqtts://."
                )
            broker.credentials.check_clear_link(host, "Use mqtts://")
        return broker

    @property
    def url(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{'mqtts' if self.tls else 'mqtt'}://{host}:{self.port}"

    def connect(
        self,
        subscriptions: Sequence[str],
        on_message: OnMessage,
        keepalive_s: int = 60,
        *,
        optional: Sequence[str] = (),
        will: tuple[str, bytes] | None = None,
    ) -> "MqttConnection":
        return MqttConnection(
            self,
            subscriptions=subscriptions,
            on_message=on_message,
            keepalive_s=keepalive_s,
            optional=optional,
            will=will,
        )


def retry_delay_s(failures: int) -> float:
    """How long to wait after so many failures in a row. Jitter spreads a fleet's return."""
    longest = min(FIRST_RETRY_S * _RETRY_GROWTH ** min(failures, 100), LAST_RETRY_S)
    return random.uniform(longest / 2, longest)


class MqttConnection:
    """A `Link` over MQTT 5 or else 3.1.1, on a thread of its own, where `on_message` runs.

    It promises no delivery: whatever is unsent or unacknowledged when a link ends is forgotten,
    and `connects` tells the caller that it is time to send again.
    """

    def __init__(
        self,
        broker: MqttBroker,
        *,
        subscriptions: Sequence[str] = (),
        on_message: OnMessage = lambda topic, payload, retained: None,
        keepalive_s: int = 60,
        optional: Sequence[str] = (),
        will: tuple[str, bytes] | None = None,
    ) -> None:
        for topic in subscriptions:
            _check_filter(topic)
        self.broker = broker
        self.connected = False
        """True once the broker has acknowledged every subscription."""
        self.connects = 0
        """How many times `connected` has become true."""
        self._refusal: str | None = None
        self._refused_until_s = math.inf
        self.limits = Limits()
        """What the broker announced on the latest connection."""
        self._request = Request(list(subscriptions), list(optional), keepalive_s, will)
        self._on_message = on_message
        self._session: Session | None = None
        self._last_complaint: str | None = None
        self._settled = threading.Condition()
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._run, name="thinwire-mqtt", daemon=True)
        self._thread.start()

    @property
    def refusal(self) -> str | None:
        """What the broker refused on the latest connection or attempt, and what to do."""
        return self._refusal if self._refusal and time.monotonic() < self._refused_until_s else None

    @property
    def endpoint(self) -> MqttBroker:
        return self.broker

    @property
    def unsent(self) -> int:
        """How many published messages wait in memory. The caller keeps this bounded."""
        session = self._session
        return session.unsent if session else 0

    @property
    def unacknowledged(self) -> int:
        """How many published messages are unsent or, at QoS 1, have had no answer."""
        session = self._session
        return session.unacknowledged if session else 0

    @property
    def trouble(self) -> str | None:
        """Why the connection carries nothing, if that is so."""
        return self.refusal or (None if self.connected else f"not connected to {self.broker.url}")

    def most_bytes(self, topic: str) -> int:
        return self.limits.most_bytes(topic)

    def wait_connected(self, timeout_s: float) -> bool:
        """Wait until connected, or until an attempt is refused. Return `connected`."""
        with self._settled:
            if not self.connected and not self._closed.is_set():
                return self._settled.wait(timeout_s) and self.connected
            return self.connected

    def publish(self, topic: str, payload: bytes, qos: int = 0, retain: bool = False) -> bool:
        """Queue a message, or return False if offline. Only at QoS 1 is a denial reported."""
        session = self._session
        if session is None or not self.connected:
            return False
        session.publish(topic, payload, qos, retain)
        return True

    def reconnect(self) -> None:
        """Drop a link that looks dead, and make a new one."""
        with self._settled:
            if self._session and self.connected:
                self.connected = False
                self._session.drop()

    def close(self) -> None:
        """Send what is queued, for a few seconds at most, and disconnect."""
        with self._settled:
            self._closed.set()
            self._settled.notify_all()
            session, connected = self._session, self.connected
        if session:
            if connected:
                session.finish()
                self._thread.join(2 * CLOSE_TIMEOUT_S)
            session.drop()
        self.connected = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _run(self) -> None:
        failures = 0
        while not self._closed.is_set():
            connects, started = self.connects, time.monotonic()
            try:
                try:
                    self._connect_and_serve(version_5=True)
                except OtherVersion:
                    self._connect_and_serve(version_5=False)
            except (Refused, UserError) as error:
                self._refuse(str(error))
            except OSError as error:
                self._lose(error, was_connected=self.connects > connects)
            except Exception:
                log.exception("%s: dropping the connection after an error", self.broker.url)
            # A link that ends as soon as it is made counts as a failure, or it would flap fast.
            held = self.connects > connects and time.monotonic() - started > 1
            failures = 0 if held else failures + 1
            self._closed.wait(retry_delay_s(failures))

    def _connect_and_serve(self, version_5: bool) -> None:
        broker = self.broker
        with broker.credentials.dial(broker.host, broker.port, broker.tls) as link:
            session = Session(
                link, broker.url, broker.credentials, self._on_message, self._deny, version_5
            )
            try:
                with self._settled:
                    if self._closed.is_set():
                        return
                    self._session = session
                session.open(broker.host, self._request)
                with self._settled:
                    self._refusal = self._last_complaint = None
                    self.limits = session.limits
                    self.connects += 1
                    self.connected = not self._closed.is_set()
                    self._settled.notify_all()
                log.info("%s: connected%s", broker.url, "" if version_5 else " with MQTT 3.1.1")
                session.serve()
            except ConnectionResetError as error:
                # Some brokers say nothing of a version that they lack, and hang up.
                if version_5 and not session.was_answered:
                    raise OtherVersion from error
                raise
            finally:
                self.connected, self._session = False, None
                session.close()

    def _lose(self, error: OSError, was_connected: bool) -> None:
        if refusal := self.broker.credentials.tls_refusal(error, self.broker.url):
            self._refuse(refusal)
            return
        self._refusal = None
        cause = error.strerror or str(error)
        if not was_connected and isinstance(error, ConnectionResetError):
            cause += f" (is this port for {'mqtt' if self.broker.tls else 'mqtts'}://?)"
        self._complain(f"{self.broker.url}: offline, and retrying: {cause}")

    def _deny(self, refusal: str, may_pass: bool) -> None:
        if self.refusal is None:
            self._refuse(refusal, PASSING_REFUSAL_S if may_pass else math.inf)

    def _refuse(self, refusal: str, lasting_s: float = math.inf) -> None:
        self._complain(refusal)
        with self._settled:
            self._refusal, self._refused_until_s = refusal, time.monotonic() + lasting_s
            self._settled.notify_all()

    def _complain(self, complaint: str) -> None:
        if complaint != self._last_complaint and not self._closed.is_set():
            self._last_complaint = complaint
            log.warning("%s", complaint)


def _check_filter(topic: str) -> None:
    *levels, last = topic.split("/")
    named = [level for level in levels if level != "+"] + ([] if last in ("+", "#") else [last])
    if not 0 < len(topic.encode()) < 1 << 16 or set("+#\0") & set("".join(named)):
        raise UserError(
            "expected an MQTT topic filter, in which + is a whole level and # is the whole last "
            f"level, got {topic[:200]!r}."
        )
