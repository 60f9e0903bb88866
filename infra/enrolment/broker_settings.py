"""How an enrolled broker is reached and trusted, and the mosquitto.conf that follows from it."""

import ipaddress
import re
from dataclasses import dataclass
from pathlib import Path

from thinwire.infra.servers.mosquitto import TUNING
from thinwire.infra.servers.server import LOOPBACK
from thinwire.operators.errors import UserError
from thinwire.transport.credentials import is_loopback

MAX_PACKET_BYTES = 16 << 20
_HOST_NAME = re.compile(r"[\w-]{1,63}(\.[\w-]{1,63})*", re.ASCII)


@dataclass(frozen=True, slots=True)
class BrokerSettings:
    """The choices that `enrol` remembers from one run to the next."""

    hosts: tuple[str, ...] = ("localhost", LOOPBACK)
    """The names in the broker's certificate. Clients are told the first."""
    port: int = 8883
    listen: str | None = None
    """The address to listen on: by default loopback if all `hosts` are, and otherwise every one."""
    certificates: bool = False
    """Whether clients log in with certificates, in place of passwords."""
    rollouts: bool = False
    """Whether nodes may take part in rollouts. A large fleet's rules then load more slowly."""
    mosquitto: str = "any"
    """Or "2.0", for access rules that only that version reads, and loads sooner."""
    ca: str | None = None
    ca_key: str | None = None
    server_cert: str | None = None
    server_key: str | None = None
    broker_dir: str | None = None
    """Where the broker will find its files, if they are to be moved."""

    def __post_init__(self) -> None:
        for host in (*self.hosts, self.listen or LOOPBACK):
            if not _HOST_NAME.fullmatch(host) and not _is_address(host):
                raise UserError(f"expected a host name or an IP address alone, got {host!r}.")
        if not self.hosts or not 0 < self.port < 1 << 16:
            raise UserError("expected at least one host, and a port from 1 to 65535.")
        if self.mosquitto not in ("any", "2.0"):
            raise UserError(f'--mosquitto: expected "any" or "2.0", got {self.mosquitto!r}.')
        if bool(self.server_cert) != bool(self.server_key):
            raise UserError("--server-cert and --server-key go together.")
        if bool(self.ca) != bool(self.ca_key) and (self.ca_key or self.signs):
            raise UserError("--ca and --ca-key go together when there are certificates to sign.")

    @property
    def signs(self) -> bool:
        """Whether there is any certificate to issue."""
        return self.certificates or not self.server_cert

    @property
    def url(self) -> str:
        host = self.hosts[0]
        return f"mqtts://{f'[{host}]' if ':' in host else host}:{self.port}"

    def mosquitto_conf(self, folder: Path) -> str:
        """Return the configuration of a broker whose files were written to `folder`."""
        home = Path(self.broker_dir or folder).absolute()
        if not str(home).isprintable():
            raise UserError(f"expected a folder with a printable name, got {str(home)!r}.")
        address = self.listen or (LOOPBACK if all(map(is_loopback, self.hosts)) else "")
        with_certificates = [
            "require_certificate true",
            "use_identity_as_username true",
            f"cafile {home}/ca.crt",
            f"crlfile {home}/revoked.crl",
        ]
        lines = [
            "# Written by `thinwire enrol`, which replaces this file each time it runs.",
            *TUNING.splitlines(),
            f"max_packet_size {MAX_PACKET_BYTES}",
            "allow_anonymous false",
            f"acl_file {home}/acl",
            f"listener {self.port} {address}".rstrip(),
            f"certfile {home}/server.crt",
            f"keyfile {home}/server.key",
            *(with_certificates if self.certificates else [f"password_file {home}/passwords"]),
        ]
        return "\n".join(lines) + "\n"


def _is_address(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return "%" not in host
