"""What a client shows a broker and whom it trusts, read from the environment."""

import base64
import binascii
import ipaddress
import os
import socket
import ssl
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from thinwire.operators.errors import UserError

CONNECT_TIMEOUT_S = 15.0
INLINE = "base64:"
"""Starts a variable that holds a PEM file's contents in place of its path."""

_CLIENT_CERTIFICATE_ALERTS = ("CERTIFICATE", "UNKNOWN_CA", "HANDSHAKE_FAILURE", "DECRYPT_ERROR")


def flag(variable: str) -> bool:
    """Read a yes-or-no environment variable."""
    value = os.environ.get(variable, "").lower()
    if value not in ("", "0", "false", "no", "off", "1", "true", "yes", "on"):
        raise UserError(f'{variable}: expected true or false, got "{value}".')
    return value in ("1", "true", "yes", "on")


def is_loopback(host: str) -> bool:
    """Whether traffic to `host` stays on this machine."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


@dataclass(frozen=True, slots=True)
class Credentials:
    """The variables that start with `prefix`, such as THINWIRE_MQTT_USERNAME."""

    prefix: str
    username: str | None = None
    password: str | None = field(default=None, repr=False)
    ca: str | None = field(default=None, repr=False)
    cert: str | None = field(default=None, repr=False)
    key: str | None = field(default=None, repr=False)

    @classmethod
    def from_environment(cls, prefix: str) -> Self:
        """Read and check the variables, and the files that they name."""
        username, password, password_file, ca, cert, key = (
            os.environ.get(f"{prefix}_{name}") or None
            for name in ("USERNAME", "PASSWORD", "PASSWORD_FILE", "CA", "CERT", "KEY")
        )
        if password_file:
            if password:
                raise UserError(f"set {prefix}_PASSWORD or {prefix}_PASSWORD_FILE, not both.")
            try:
                password = Path(password_file).read_text(encoding="utf-8-sig").rstrip("\r\n")
            except (OSError, UnicodeDecodeError) as error:
                raise UserError(f"{prefix}_PASSWORD_FILE: {error}.") from error
        if password and not username:
            raise UserError(f"a password needs a user. Set {prefix}_USERNAME.")
        if key and not cert:
            raise UserError(f"{prefix}_KEY needs its certificate. Set {prefix}_CERT.")
        credentials = cls(prefix, username, password, ca, cert, key)
        if credentials.has_certificates:
            credentials.tls_context()
        return credentials

    @property
    def has_certificates(self) -> bool:
        """Whether any setting makes sense only with TLS."""
        return bool(self.ca or self.cert)

    @property
    def user(self) -> str:
        """Who the client is, for messages."""
        if self.username:
            return f'user "{self.username}"'
        return f"the holder of {self.prefix}_CERT" if self.cert else "an anonymous client"

    def check_clear_link(self, host: str, use_tls: str) -> None:
        """Refuse to let a password cross a network without TLS, unless the user has allowed it."""
        allow = f"{self.prefix}_ALLOW_CLEAR_PASSWORD"
        if self.password and not is_loopback(host) and not flag(allow):
            raise UserError(
                f"the password would travel to {host} unencrypted. {use_tls}, or on a network "
                f"that you trust set {allow}=true."
            )

    def tls_context(self) -> ssl.SSLContext:
        """Return a context that verifies the broker's certificate and its host name."""
        with _pem_file(self.ca, f"{self.prefix}_CA", "a certificate") as ca:
            context = ssl.create_default_context(cafile=ca)
        if self.cert:
            expected = f"a certificate, with its unencrypted key there or in {self.prefix}_KEY"
            with (
                _pem_file(self.key, f"{self.prefix}_KEY", "a key") as key,
                _pem_file(self.cert, f"{self.prefix}_CERT", expected) as cert,
            ):
                # An empty passphrase keeps OpenSSL from prompting a service that has no terminal.
                context.load_cert_chain(cert or "", key, password="")
        return context

    def dial(self, host: str, port: int, tls: bool) -> socket.socket:
        """Return a connected socket. Certificates are read each time, so they can be renewed."""
        context = self.tls_context() if tls else None
        link = socket.create_connection((host, port), CONNECT_TIMEOUT_S)
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return context.wrap_socket(link, server_hostname=host) if context else link

    def tls_refusal(self, error: BaseException, broker: str) -> str | None:
        """Say which side rejected which certificate, or None if `error` is of another kind."""
        if isinstance(error, ssl.SSLCertVerificationError):
            if "mismatch" in error.verify_message:
                return (
                    f"untrusted certificate: that of {broker} is for another host name. "
                    "Connect by a name that it lists, or issue it again for this one."
                )
            return (
                f"untrusted certificate at {broker}: {error.verify_message}. Set {self.prefix}_CA "
                "to the certificate of the authority that signed it, and check this clock."
            )
        reason = (isinstance(error, ssl.SSLError) and getattr(error, "reason", None)) or ""
        if "ALERT" not in reason or not any(name in reason for name in _CLIENT_CERTIFICATE_ALERTS):
            return None
        alert = reason.partition("ALERT_")[2].lower().replace("_", " ")
        if self.cert:
            return (
                f"client certificate rejected: {broker} does not accept {self.prefix}_CERT "
                f"({alert}). Use a current one from the authority that the broker trusts."
            )
        return (
            f"client certificate needed: {broker} ended the handshake ({alert}). "
            f"Set {self.prefix}_CERT and {self.prefix}_KEY."
        )

    def login_refusal(self, broker: str) -> str:
        """Say why a broker would not let this client in."""
        if self.password:
            return (
                f"wrong password: {broker} refused {self.user}. Check {self.prefix}_USERNAME and "
                "its password, and that the user has not been revoked."
            )
        return (
            f"password needed: {broker} does not admit {self.user} without one. "
            f"Set {self.prefix}_USERNAME and {self.prefix}_PASSWORD_FILE."
        )


@contextmanager
def _pem_file(value: str | None, variable: str, expected: str) -> Iterator[str | None]:
    """Yield the path of a variable's PEM file, and blame the variable if it cannot be used."""
    try:
        if value and value.startswith(INLINE):
            with tempfile.NamedTemporaryFile(buffering=0) as file:
                file.write(base64.b64decode(value.removeprefix(INLINE)))
                yield file.name
        else:
            if value:
                Path(value).open("rb").close()
            yield value
    except (OSError, binascii.Error) as error:
        # A value that is neither form may be a key, pasted in whole.
        path = value and not value.startswith(INLINE) and "-----" not in value
        raise UserError(
            f"{variable}: expected a PEM file of {expected}{f', got {value}' if path else ''}: "
            f"{getattr(error, 'strerror', error)}."
        ) from None
