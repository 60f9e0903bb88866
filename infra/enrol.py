"""Issues credentials for sites, and writes the broker configuration that admits them.

The folder's register is the truth, and the broker's files are rewritten from it on every run. It
holds no client's secret, so a credential file may be deleted once it has been handed over.
"""

import base64
import hashlib
import json
import os
import secrets
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from thinwire.bundle.pipeline import Pipeline, PipelineLike, load_pipeline
from thinwire.infra.enrolment import authority, secret_files
from thinwire.infra.enrolment.authority import Identity
from thinwire.infra.enrolment.broker_settings import BrokerSettings
from thinwire.infra.enrolment.rights import Right, acl_file, job_rights, node_rights, rollout_rights
from thinwire.operators.errors import UserError, suggest
from thinwire.transport.credentials import INLINE
from thinwire.transport.topics import Topics, escape

FORMAT = 1
MAX_USERS = 1_000_000
_REGISTER = "register.json"
_MAX_FOLDER_NAME = 200


@dataclass(frozen=True, slots=True)
class Enrolment:
    """What one run did."""

    url: str
    sites: int
    issued: dict[str, Path]
    """The credential file of each user who got a new one."""
    kept: int
    revoked: int
    config: Path
    """The broker's mosquitto.conf."""


class _Issued(NamedTuple):
    site: str | None
    login: str
    """The MQTT user name. It stays as it was issued when the hierarchy changes."""
    proof: str
    """The password's hash, or the certificate's serial number."""


@dataclass(slots=True)
class _Register:
    pipeline: str
    format: int = FORMAT
    settings: dict[str, Any] = field(default_factory=dict)
    sites: dict[str, bool] = field(default_factory=dict)
    """For each site, whether one process serves all of it."""
    users: dict[str, _Issued] = field(default_factory=dict)
    """By SITE/NODE, or by job."""
    revoked_serials: list[int] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class _User:
    file: str
    login: str
    variables: Mapping[str, str]
    rights: list[Right]


def enrol(
    pipeline: PipelineLike,
    folder: Path | str,
    sites: Iterable[str] = (),
    *,
    per_site: bool = False,
    revoke: Iterable[str] = (),
    reissue: Iterable[str] = (),
    **settings: Any,
) -> Enrolment:
    """Add `sites` to the enrolment in `folder`, keeping the credentials already issued.

    `revoke` names sites to remove, and `reissue` users whose secret is to be replaced. `settings`
    are fields of `BrokerSettings`; those left out stay as they were.
    """
    pipeline, folder = load_pipeline(pipeline), Path(folder)
    with secret_files.locked(folder):
        register = _read_register(folder, pipeline.name)
        broker = _update_settings(register, settings)
        config = broker.mosquitto_conf(folder / "broker")
        gone = _update_sites(register, list(sites), per_site, list(revoke))
        if len(register.sites) * len(pipeline.devices) > MAX_USERS:
            raise UserError(f"expected at most {MAX_USERS:,} nodes on one broker. Use several.")
        users = dict(_users(pipeline, register.sites, broker.rollouts))
        revoked = _withdraw(register, gone, list(reissue))

        signer = _signer(broker, folder, pipeline.name)
        broker_files = _tls_files(broker, signer, register.revoked_serials)
        shared = {"MQTT": broker.url, **_trust(broker, signer)}
        issued = {name: folder / u.file for name, u in users.items() if name not in register.users}
        for name, path in issued.items():
            user = users[name]
            proof, secret = _new_secret(user.login, signer if broker.certificates else None)
            register.users[name] = _Issued(user.variables.get("SITE"), user.login, proof)
            variables = {**user.variables, "MQTT_USERNAME": user.login, **secret, **shared}
            secret_files.write(path, secret_files.environment_file(variables))
        secret_files.write(folder / _REGISTER, json.dumps(asdict(register)).encode(), durable=True)

        broker_files["mosquitto.conf"] = config.encode()
        # A node that this pipeline lacks stays in the register, for a bundle that has it.
        admitted = {register.users[name]: user.rights for name, user in users.items()}
        rights = {it.login: granted for it, granted in admitted.items()}
        by_pattern = broker.mosquitto == "2.0"
        broker_files["acl"] = acl_file(pipeline.name, rights, by_pattern=by_pattern).encode()
        if not broker.certificates:
            lines = (f"{it.login}:{it.proof}\n" for it in admitted)
            broker_files["passwords"] = "".join(lines).encode()
        secret_files.write_for_broker(folder / "broker", broker_files)
        for site in gone:
            secret_files.remove_environment_files(folder / _site_folder(site))
    return Enrolment(
        url=broker.url,
        sites=len(register.sites),
        issued=issued,
        kept=len(users) - len(issued),
        revoked=revoked,
        config=folder / "broker" / "mosquitto.conf",
    )


def _read_register(folder: Path, name: str) -> _Register:
    path = folder / _REGISTER
    if not path.exists():
        return _Register(name)
    try:
        register = _Register(**json.loads(path.read_bytes()))
        register.users = {name: _Issued(*row) for name, row in register.users.items()}
    except (AttributeError, TypeError, ValueError) as error:
        raise UserError(f"{path} is damaged. Restore it from a backup.") from error
    if register.format != FORMAT:
        raise UserError(f"{path}: expected format {FORMAT}, got {register.format}. Upgrade.")
    if register.pipeline != name:
        raise UserError(f'{folder} is for "{register.pipeline}", not "{name}". Use another folder.')
    return register


def _update_settings(register: _Register, changes: Mapping[str, Any]) -> BrokerSettings:
    before = register.settings
    merged: dict[str, Any] = before | {
        name: os.path.abspath(value) if isinstance(value, Path) else value
        for name, value in changes.items()
    }
    if "hosts" in changes:
        # Devices in the field still dial the earlier names.
        merged["hosts"] = tuple(dict.fromkeys([*changes["hosts"], *before.get("hosts", ())]))
    broker = BrokerSettings(**merged)
    register.settings = asdict(broker)
    for name in ("certificates", "ca", "server_cert"):
        if before and bool(before[name]) != bool(register.settings[name]):
            raise UserError(
                f"a change of --{name.replace('_', '-')} would lock out the devices that are "
                "already enrolled. Use a new folder."
            )
    return broker


def _update_sites(
    register: _Register, added: list[str], per_site: bool, revoked: list[str]
) -> set[str]:
    """Apply the changes, and return the sites that are gone."""
    for site in revoked:
        if site not in register.sites:
            raise UserError(f"no site {site!r} is enrolled.{suggest(site, register.sites)}")
    if both := set(added) & set(revoked):
        raise UserError(f"the site {min(both)!r} is both listed and revoked. Choose one.")
    for site in added:
        if register.sites.setdefault(site, per_site) != per_site:
            raise UserError(
                f"the site {site!r} was enrolled {'without' if per_site else 'with'} --per-site. "
                "Give the same again, or revoke it first."
            )
    for site in set(revoked):
        del register.sites[site]
    if not register.sites and not register.users:
        raise UserError("no site to enrol. Give --site NAME or --sites FILE.")
    return set(revoked)


def _withdraw(register: _Register, sites: set[str], reissue: list[str]) -> int:
    """Make the secrets of these sites and users useless, and return how many there were."""
    for name in reissue:
        if name not in register.users:
            hint = suggest(name, register.users) or " Give SITE/NODE, or a job."
            raise UserError(f"no user {name!r} is enrolled.{hint}")
    names = {name for name, it in register.users.items() if it.site in sites}
    withdrawn = [register.users.pop(name).proof for name in names.union(reissue)]
    if register.settings["certificates"]:
        register.revoked_serials += map(int, withdrawn)
    return len(withdrawn)


def _users(
    pipeline: Pipeline, sites: Mapping[str, bool], rollouts: bool
) -> Iterator[tuple[str, _User]]:
    topics = Topics(pipeline.name)
    for job, rights in job_rights(pipeline.name).items():
        yield job, _User(f"jobs/{job}.env", f"{job}@jobs", {}, rights)
    for site, per_site in sites.items():
        home = _site_folder(site)
        for node in [None] if per_site else pipeline.devices:
            # No node's name starts with an underscore.
            leaf = node or "_site"
            link = topics.link(site, leaf, node and pipeline.devices[node].parent)
            login = _shorten(link.partition("/")[2], authority.MAX_NAME_BYTES)
            variables = {"SITE": site, "NODE": node} if node else {"SITE": site}
            rights = list(node_rights(pipeline, site, node))
            rights += rollout_rights(pipeline, site, node) if rollouts else ()
            yield f"{site}/{leaf}", _User(f"{home}/{leaf}.env", login, variables, rights)


def _site_folder(site: str) -> str:
    return f"sites/{_shorten(escape(site), _MAX_FOLDER_NAME)}"


def _shorten(name: str, limit: int) -> str:
    """Fit a name to a limit. No escaped name has a "=", so a shortened one cannot be forged."""
    if len(name) <= limit:
        return name
    return f"{name[: limit - 33]}={hashlib.sha256(name.encode()).hexdigest()[:32]}"


def _signer(broker: BrokerSettings, folder: Path, name: str) -> Identity | None:
    if not broker.signs:
        return None
    if broker.ca and broker.ca_key:
        return Identity.read(Path(broker.ca), Path(broker.ca_key))
    certificate, key = folder / "authority" / "ca.crt", folder / "authority" / "ca.key"
    if not (folder / _REGISTER).exists() and not key.exists():
        made = authority.new_authority(f"thinwire {name} {secrets.token_hex(4)}")
        secret_files.write(certificate, made.certificate_pem, durable=True)
        secret_files.write(key, made.key_pem, durable=True)
    return Identity.read(certificate, key)


def _tls_files(
    broker: BrokerSettings, signer: Identity | None, revoked: list[int]
) -> dict[str, bytes]:
    files = {}
    if broker.server_cert and broker.server_key:
        chain = Path(broker.server_cert)
        key_pem = Identity.read(chain, Path(broker.server_key)).key_pem
        files = {"server.crt": chain.read_bytes(), "server.key": key_pem}
    elif signer:
        server = authority.server_identity(signer, broker.hosts)
        files = {"server.crt": server.certificate_pem, "server.key": server.key_pem}
    if signer and broker.certificates:
        files["ca.crt"] = signer.certificate_pem
        files["revoked.crl"] = authority.revocation_list(signer, revoked)
    return files


def _trust(broker: BrokerSettings, signer: Identity | None) -> dict[str, str]:
    """Tell clients whom to trust: nothing, and so the system's store, for a public certificate."""
    if broker.ca:
        return {"MQTT_CA": _inline(authority.read_certificates(Path(broker.ca)))}
    return {"MQTT_CA": _inline(signer.certificate_pem)} if signer and not broker.server_cert else {}


def _new_secret(user: str, signer: Identity | None) -> tuple[str, dict[str, str]]:
    """Return what the register keeps of a new secret, and the variables that hold it."""
    if signer:
        client = authority.client_identity(signer, user)
        pem = {"MQTT_CERT": client.certificate_pem, "MQTT_KEY": client.key_pem}
        return str(client.certificate.serial_number), {k: _inline(v) for k, v in pem.items()}
    # Mosquitto's PBKDF2 format. 192 random bits need no stretching, and one round keeps a fleet's
    # return cheap for the broker.
    password, salt = secrets.token_urlsafe(24), secrets.token_bytes(12)
    digest = hashlib.pbkdf2_hmac("sha512", password.encode(), salt, 1)
    return f"$7$1${_base64(salt)}${_base64(digest)}", {"MQTT_PASSWORD": password}


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


def _inline(pem: bytes) -> str:
    return INLINE + _base64(pem)
