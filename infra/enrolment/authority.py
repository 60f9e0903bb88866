"""A certificate authority for a broker and its clients."""

import ipaddress
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any, Self

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from thinwire.operators.errors import UserError

MAX_NAME_BYTES = 64
# A device with no clock battery boots in 1970, and must still be able to connect.
VALID_FROM = datetime(1970, 1, 1, tzinfo=UTC)
LIFETIME = timedelta(days=20 * 365)
_PEM = serialization.Encoding.PEM


@dataclass(frozen=True, slots=True)
class Identity:
    """A certificate and its key. The keys made here are P-256, for a short handshake."""

    certificate: x509.Certificate
    key: ec.EllipticCurvePrivateKey | rsa.RSAPrivateKey

    @classmethod
    def read(cls, certificate_path: Path, key_path: Path) -> Self:
        """Read both from PEM files."""
        try:
            certificate = x509.load_pem_x509_certificate(certificate_path.read_bytes())
            key = serialization.load_pem_private_key(key_path.read_bytes(), None)
        except OSError as error:
            raise UserError(f"{error.filename}: {error.strerror}.") from error
        except (ValueError, TypeError) as error:
            raise UserError(
                f"expected a PEM certificate in {certificate_path} and its unencrypted key in "
                f"{key_path}."
            ) from error
        if not isinstance(key, ec.EllipticCurvePrivateKey | rsa.RSAPrivateKey):
            raise UserError(f"{key_path}: expected an RSA or ECDSA key.")
        if key.public_key() != certificate.public_key():
            raise UserError(f"{key_path} is not the key of {certificate_path}.")
        return cls(certificate, key)

    @property
    def certificate_pem(self) -> bytes:
        return self.certificate.public_bytes(_PEM)

    @property
    def key_pem(self) -> bytes:
        return self.key.private_bytes(
            _PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        )


def read_certificates(path: Path) -> bytes:
    """Return the certificates in a PEM file, without any key that is there too."""
    try:
        found = x509.load_pem_x509_certificates(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"{path}: expected a readable file of PEM certificates.") from error
    return b"".join(certificate.public_bytes(_PEM) for certificate in found)


def new_authority(name: str) -> Identity:
    """Make an authority that signs its own certificate."""
    usage = x509.KeyUsage(
        digital_signature=False,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        key_cert_sign=True,
        crl_sign=True,
        encipher_only=False,
        decipher_only=False,
    )
    return _issue(None, name[:MAX_NAME_BYTES], x509.BasicConstraints(True, 0), usage)


def server_identity(authority: Identity, hosts: Sequence[str]) -> Identity:
    """Make a broker's certificate, good for these host names and addresses."""
    names = x509.SubjectAlternativeName([_host_name(host) for host in hosts])
    usage = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH])
    return _issue(authority, "thinwire broker", names, usage)


def client_identity(authority: Identity, user: str) -> Identity:
    """Make a certificate that logs in as `user`, and that cannot pose as a broker."""
    return _issue(authority, user, x509.ExtendedKeyUsage([ExtendedKeyUsageOID.CLIENT_AUTH]))


def revocation_list(authority: Identity, serials: Iterable[int]) -> bytes:
    """Return a CRL in PEM. It outlasts the certificates, since a stale one locks everyone out."""
    now = datetime.now(UTC)
    revoked = [x509.RevokedCertificateBuilder(serial, now).build() for serial in serials]
    builder = x509.CertificateRevocationListBuilder(
        authority.certificate.subject, VALID_FROM, now + LIFETIME, revoked_certificates=revoked
    )
    return builder.sign(authority.key, hashes.SHA256()).public_bytes(_PEM)


def _host_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)


def _key_identifier(authority: Identity | None) -> list[x509.AuthorityKeyIdentifier]:
    """Strict verifiers want a certificate to repeat the identifier that its signer has."""
    extensions = authority.certificate.extensions if authority else ()
    return [
        x509.AuthorityKeyIdentifier.from_issuer_subject_key_identifier(extension.value)
        for extension in extensions
        if isinstance(extension.value, x509.SubjectKeyIdentifier)
    ]


def _issue(authority: Identity | None, name: str, *extensions: Any) -> Identity:
    key = ec.generate_private_key(ec.SECP256R1())
    subject = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name)])
    signer = authority.key if authority else key
    builder = x509.CertificateBuilder(
        issuer_name=authority.certificate.subject if authority else subject,
        subject_name=subject,
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=VALID_FROM,
        not_valid_after=datetime.now(UTC) + LIFETIME,
    )
    for extension in extensions:
        builder = builder.add_extension(extension, critical=authority is None)
    for identifier in (
        x509.SubjectKeyIdentifier.from_public_key(key.public_key()),
        *_key_identifier(authority),
    ):
        builder = builder.add_extension(identifier, critical=False)
    return Identity(builder.sign(signer, hashes.SHA256()), key)
