"""The container of a bundle: named members, each a tree of plain values, arrays and dataclasses.

A file is `MAGIC`, a 16-bit version, the SHA-256 of the rest, and then a zip archive with one
JSON document for each member and one `.npy` for each array. Nothing in it is executed: only the
classes in `KINDS` can be built.
"""

import hashlib
import io
import json
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import fields, is_dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from thinwire.operators.errors import UserError

MAGIC = b"THINWIRE"
VERSION = 2
"""Version 2 is for bundles whose gateways merge what is sent on change. Others are still 1."""
MAX_BYTES = 4 << 30

KINDS = {
    "Adder": "operators.models.linear",
    "AnswerLayout": "operators.offload.answers",
    "Answering": "operators.offload.answers",
    "Channel": "operators.features.channels",
    "Cloud": "bundle.bundle",
    "Curve": "operators.models.calibration",
    "Curves": "operators.frames.curves.model",
    "DistanceHead": "operators.models.distance",
    "DistanceView": "operators.models.shared",
    "Exits": "operators.offload.policy",
    "Feature": "operators.features.spec",
    "Feed": "operators.models.whole",
    "FloatEncoder": "operators.models.grid",
    "Fold": "operators.models.calibration",
    "Graph": "operators.models.networks",
    "GridEncoder": "operators.models.grid",
    "IntervalEncoder": "operators.models.intervals",
    "IntervalView": "operators.models.shared",
    "Lookup": "operators.models.whole",
    "MonolithHead": "operators.models.networks",
    "NetworkEncoder": "operators.models.networks",
    "NetworkHead": "operators.models.networks",
    "NetworkMerger": "operators.models.networks",
    "Output": "operators.models.output",
    "Part": "bundle.bundle",
    "PlainView": "operators.models.shared",
    "Policy": "operators.offload.policy",
    "Preparation": "operators.models.whole",
    "Receiving": "operators.models.networks",
    "Scaling": "operators.models.networks",
    "Sending": "operators.models.networks",
    "SharedEncoder": "operators.models.shared",
    "SharedHead": "operators.models.shared",
    "SharedMerger": "operators.models.shared",
    "SharedOutput": "operators.models.shared",
    "StackedView": "operators.models.shared",
    "SumEncoder": "operators.models.linear",
    "Tables": "operators.frames.tables",
    "TreeHead": "operators.models.trees",
    "Trigger": "operators.frames.trigger",
    "ViewingHead": "operators.models.shared",
    "WholeGraph": "operators.models.whole",
    "WholeHead": "operators.models.whole",
}
"""The classes that a bundle may hold, and where each is. Their names are part of the format."""

_PREFIX = struct.Struct("<8sH32s")


def digest(value: Any) -> bytes:
    """Return a SHA-256 of a storable value that is the same on every machine."""

    def summarise(array: NDArray[Any]) -> list[Any]:
        content = hashlib.sha256(np.ascontiguousarray(array).tobytes()).hexdigest()
        return [array.dtype.str, array.shape, content]

    return hashlib.sha256(json.dumps(_flatten(value, summarise)).encode()).digest()


def pack(members: Mapping[str, Any], version: int = 1) -> bytes:
    """Return the bytes of an archive."""
    body = io.BytesIO()
    with zipfile.ZipFile(body, "w") as packed:

        def put(name: str, content: bytes) -> str:
            # ZipInfo's fixed date makes equal bundles equal files.
            packed.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED, 1)
            return name

        def put_array(array: NDArray[Any]) -> str:
            content = io.BytesIO()
            np.save(content, array, allow_pickle=False)
            return put(f"{len(packed.filelist)}.npy", content.getvalue())

        for name, value in members.items():
            put(f"{name}.json", json.dumps(_flatten(value, put_array)).encode())

    content = body.getvalue()
    return _PREFIX.pack(MAGIC, version, hashlib.sha256(content).digest()) + content


def check_replaceable(path: Path) -> None:
    """Refuse to put a bundle in the place of a recording, a model or any other kind of file."""
    if path.is_file():
        with path.open("rb") as file:
            if not MAGIC.startswith(file.read(len(MAGIC))):
                raise UserError(f"{path} exists and is no bundle. Give the bundle another name.")


def write_file(path: Path, content: bytes) -> None:
    """Replace `path` only once the new file is whole, and only if it is a bundle too."""
    unfinished = path.with_name(f".{path.name}.part")
    try:
        check_replaceable(path)
        unfinished.write_bytes(content)
        unfinished.replace(path)
    except OSError as error:
        unfinished.unlink(missing_ok=True)
        raise UserError(f"{path}: cannot write the bundle: {error.strerror}.") from error


def read_file(path: Path) -> bytes:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise UserError(f"{path}: expected a bundle of at most 4 GB.")
        return path.read_bytes()
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}.") from error


class Archive:
    """A verified archive whose members are built when asked for. `path` names it in messages."""

    def __init__(self, content: bytes, path: str) -> None:
        self._path = path
        magic, version, expected = _PREFIX.unpack(content[: _PREFIX.size].ljust(_PREFIX.size))
        if magic != MAGIC:
            raise UserError(
                f"{path}: this is not a thinwire bundle. `thinwire split` and `train` make one."
            )
        self.version: int = version
        if not 1 <= version <= VERSION:
            raise UserError(
                f"{path}: this bundle has format version {version}, and this thinwire reads "
                f"up to {VERSION}. Upgrade thinwire, or copy the bundle again if it is damaged."
            )
        if hashlib.sha256(memoryview(content)[_PREFIX.size :]).digest() != expected:
            raise self._damaged("its checksum does not match")
        try:
            self._zip = zipfile.ZipFile(io.BytesIO(content))
        except zipfile.BadZipFile as error:
            raise self._damaged(str(error)) from error
        if sum(entry.file_size for entry in self._zip.filelist) > MAX_BYTES:
            raise UserError(f"{path}: expected a bundle of at most 4 GB unpacked.")

    def read(self, name: str) -> Any:
        """Build one member."""
        try:
            return self._build(json.loads(self._zip.read(f"{name}.json")))
        except (
            *(ValueError, TypeError, LookupError, AttributeError, RecursionError, MemoryError),
            *(zipfile.BadZipFile, zlib.error),
        ) as error:
            raise self._damaged(f"{name}: {error}") from error

    def section(self, prefix: str) -> Mapping[str, Any]:
        """Return the members whose names start with `prefix`, each built when first used."""
        names = [name.removesuffix(".json") for name in self._zip.namelist()]
        keys = [name.removeprefix(prefix) for name in names if name.startswith(prefix)]
        return _Section(keys, lambda key: self.read(prefix + key))

    def _build(self, value: Any) -> Any:
        if not isinstance(value, dict):
            return [self._build(item) for item in value] if isinstance(value, list) else value
        ((kind, content),) = value.items()
        if kind == "array":
            return np.load(io.BytesIO(self._zip.read(content)), allow_pickle=False)
        if kind == "tuple":
            return tuple(self._build(content))
        built = {key: self._build(item) for key, item in content.items()}
        if kind == "dict":
            return built
        return getattr(import_module(f"thinwire.{KINDS[kind]}"), kind)(**built)

    def _damaged(self, detail: str) -> UserError:
        return UserError(
            f"{self._path}: this bundle is cut short or altered ({detail}). Copy it again."
        )


class _Section(Mapping[str, Any]):
    def __init__(self, keys: list[str], read: Callable[[str], Any]) -> None:
        self._keys = keys
        self._read = read
        self._built: dict[str, Any] = {}

    def __getitem__(self, key: str) -> Any:
        if key not in self._built:
            self._built[key] = self._read(key)
        return self._built[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)


def _flatten(value: Any, put_array: Callable[[NDArray[Any]], Any]) -> Any:
    """Turn a value into JSON in which every object has one key: the kind of what it holds."""
    if isinstance(value, np.ndarray):
        return {"array": put_array(value)}
    if isinstance(value, list | tuple):
        items = [_flatten(item, put_array) for item in value]
        return items if isinstance(value, list) else {"tuple": items}
    if isinstance(value, dict):
        return {"dict": {key: _flatten(item, put_array) for key, item in value.items()}}
    if is_dataclass(value):
        kind = type(value).__name__
        if kind not in KINDS:
            raise TypeError(f"{kind} is not among the kinds that a bundle may hold")
        # Fields at their default are left out, so that adding one changes no fingerprint.
        return {
            kind: {
                field.name: _flatten(item, put_array)
                for field in fields(value)
                if field.init and not _is_default(item := getattr(value, field.name), field.default)
            }
        }
    return value.item() if isinstance(value, np.generic) else value


def _is_default(value: Any, default: Any) -> bool:
    return isinstance(value, str | int | float | None) and value == default
