"""One attempt to log in to one Kafka server, which says why it failed.

The library's clients retry a wrong password or certificate until they report a timeout. They also
discard an answer that arrives together with the end of the connection, as a refusal does.
"""

import socket
from contextlib import suppress
from typing import Any

from kafka import errors
from kafka.net.sasl import get_sasl_mechanism
from kafka.protocol.metadata import ApiVersionsRequest, MetadataRequest
from kafka.protocol.parser import KafkaProtocol
from kafka.protocol.sasl import SaslAuthenticateRequest, SaslHandshakeRequest

from thinwire.operators.errors import UserError
from thinwire.transport.credentials import Credentials

_TLS_ALERT = b"\x15\x03"


def check_login(host: str, port: int, tls: bool, mechanism: str, credentials: Credentials) -> None:
    """Raise `UserError` if the server refuses us, and `OSError` if it cannot be reached."""
    server = f"Kafka at {host}:{port}"
    try:
        # A server that wants a password hangs up on a plain request. So does one that is stopping,
        # but that one does not greet us again.
        for _ in range(2):
            with credentials.dial(host, port, tls) as link:
                exchange = _Exchange(link, server, credentials)
                exchange.ask(ApiVersionsRequest(version=0))
                if credentials.username:
                    exchange.send_password(host, mechanism)
                    return
                if exchange.is_admitted():
                    return
    except OSError as error:
        if refusal := credentials.tls_refusal(error, server):
            raise UserError(refusal) from error
        raise
    raise UserError(credentials.login_refusal(server))


class _Exchange:
    def __init__(self, link: socket.socket, server: str, credentials: Credentials) -> None:
        self._link = link
        self._server = server
        self._credentials = credentials
        self._protocol = KafkaProtocol(client_id="thinwire", receive_message_max_bytes=1 << 20)

    def ask(self, request: Any) -> Any:
        self._protocol.send_request(request)
        # A server that has rejected our certificate has hung up, but its reason can still be read.
        with suppress(OSError):
            self._link.sendall(self._protocol.send_bytes())
        while data := self._link.recv(1 << 16):
            try:
                for _, response in self._protocol.receive_bytes(data):
                    return response
            except errors.KafkaError as error:
                tls = f"expects TLS. Set {self._credentials.prefix}_TLS=true."
                problem = tls if data.startswith(_TLS_ALERT) else "does not answer as Kafka does."
                raise UserError(f"{self._server} {problem}") from error
        raise ConnectionResetError("it closed the connection")

    def is_admitted(self) -> bool:
        try:
            self.ask(MetadataRequest(version=4, topics=[], allow_auto_topic_creation=False))
        except ConnectionError:
            return False
        return True

    def send_password(self, host: str, mechanism: str) -> None:
        prefix = self._credentials.prefix
        offer = self.ask(SaslHandshakeRequest(version=1, mechanism=mechanism))
        if not offer.mechanisms:
            raise UserError(f"{self._server} takes no password. Unset {prefix}_USERNAME.")
        if offer.error_code:
            raise UserError(
                f"{self._server} does not take passwords by {mechanism}. "
                f"Set {prefix}_MECHANISM to one of {', '.join(offer.mechanisms)}."
            )
        sasl = get_sasl_mechanism(mechanism)(
            host=host,
            sasl_mechanism=mechanism,
            sasl_plain_username=self._credentials.username,
            sasl_plain_password=self._credentials.password,
        )
        while not sasl.is_done():
            answer = self.ask(SaslAuthenticateRequest(version=0, auth_bytes=sasl.auth_bytes()))
            if answer.error_code:
                raise UserError(self._credentials.login_refusal(self._server))
            sasl.receive(answer.auth_bytes)
