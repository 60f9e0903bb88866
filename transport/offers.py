"""Offers: a signed word that a node is to run its share of a new bundle.

An offer is a 64-byte Ed25519 signature and then the JSON that it signs. It names its pipeline,
site, node and generation, so it is of no use anywhere else, nor once a later one has been taken.
"""

import hashlib
import os
from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import NamedTuple

import orjson
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from thinwire.operators.errors import BadData, UserError

VERSION = 1
MAX_OFFER_BYTES = 1 << 20
_PURPOSE = b"thinwire rollout\0"
_SIGNATURE_BYTES = 64


class Offer(NamedTuple):
    pipeline: str
    site: str | None
    """None for every site."""
    node: str
    generation: int
    bundle_id: str
    digest: str
    """The SHA-256 of the node's share."""
    needed: list[str]
    """The nodes that must run the bundle before the earlier ones can be left."""
    look_back: int


def digest_of(share: bytes) -> str:
    return hashlib.sha256(share).hexdigest()


def sign(offer: Offer, key: Ed25519PrivateKey) -> bytes:
    text = orjson.dumps({"version": VERSION, **offer._asdict()})
    return key.sign(_PURPOSE + text) + text


def verify(payload: bytes, keys: Sequence[Ed25519PublicKey]) -> Offer:
    """Read an offer, if one of the trusted `keys` signed it. Nothing is parsed before that."""
    signature, text = payload[:_SIGNATURE_BYTES], payload[_SIGNATURE_BYTES:]
    for key in keys if len(payload) <= MAX_OFFER_BYTES else ():
        try:
            key.verify(signature, _PURPOSE + text)
        except InvalidSignature:
            continue
        fields = orjson.loads(text)
        if fields.pop("version") != VERSION:
            raise BadData("update version", "it is for a later thinwire. Upgrade this one")
        return Offer(**fields)
    raise BadData("untrusted update", "it is unsigned, altered, or signed with another key")


def make_key(path: str | PathLike[str]) -> Path:
    """Write a new signing key to `path`, and return where its public half is."""
    path, key = Path(path), Ed25519PrivateKey.generate()
    pem, public = serialization.Encoding.PEM, path.with_name(f"{path.name}.pub")
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    try:
        with open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(secret)
        form = serialization.PublicFormat.SubjectPublicKeyInfo
        public.write_bytes(key.public_key().public_bytes(pem, form))
    except OSError as error:
        raise UserError(f"{path}: cannot write a new key: {error.strerror}.") from error
    return public


def signing_key(path: str | PathLike[str]) -> Ed25519PrivateKey:
    try:
        key = serialization.load_pem_private_key(Path(path).read_bytes(), None)
    except (OSError, ValueError, TypeError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, Ed25519PrivateKey):
        raise UserError(f"{path}: expected a private Ed25519 key. `rollout --new-key` makes one.")
    return key


def trusted_key(path: str | PathLike[str]) -> Ed25519PublicKey:
    try:
        key = serialization.load_pem_public_key(Path(path).read_bytes())
    except (OSError, ValueError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, Ed25519PublicKey):
        raise UserError(f"{path}: expected a public Ed25519 key, the .pub of `rollout --new-key`.")
    return key
