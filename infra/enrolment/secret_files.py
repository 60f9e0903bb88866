"""Writes files that only their owner can read."""

import fcntl
import os
import pwd
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from thinwire.operators.errors import UserError

_BARE = re.compile(r"[\w%+,./:=@-]*", re.ASCII)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Make a folder, and keep other runs out of it."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(folder, os.O_RDONLY)
    except OSError as error:
        raise UserError(f"{folder}: expected a folder to write in: {error.strerror}.") from error
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def write(path: Path, data: bytes, *, durable: bool = False) -> None:
    """Put a whole file of mode 600 at `path`, in a folder of mode 700."""
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    draft = f"{path}.new"
    with suppress(FileNotFoundError):
        os.unlink(draft)
    with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
        file.write(data)
        if durable:
            file.flush()
            os.fsync(file.fileno())
    os.replace(draft, path)


def write_for_broker(folder: Path, files: Mapping[str, bytes]) -> None:
    """Write files for Mosquitto, which stops being root before it reads them."""
    for name, data in files.items():
        write(folder / name, data, durable=True)
    if os.geteuid() == 0:
        with suppress(KeyError):
            user = pwd.getpwnam("mosquitto")
            for path in (*(folder / name for name in files), folder):
                os.chown(path, user.pw_uid, user.pw_gid, follow_symlinks=False)


def remove_environment_files(folder: Path) -> None:
    """Remove a folder's credentials, and the folder if nothing else is in it."""
    for path in folder.glob("*.env"):
        path.unlink()
    with suppress(OSError):
        folder.rmdir()


def environment_file(variables: Mapping[str, str]) -> bytes:
    """Spell THINWIRE_* variables so that a shell, systemd and compose all read them alike."""
    return "".join(f"THINWIRE_{k}={_quote(v)}\n" for k, v in variables.items()).encode()


def _quote(value: str) -> str:
    if _BARE.fullmatch(value):
        return value
    if "'" not in value and "\\" not in value:
        return f"'{value}'"
    return '"' + re.sub(r'(["$\\`])', r"\\\1", value) + '"'
