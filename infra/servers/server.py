"""A server run as a child process that never outlives its parent."""

import shutil
import socket
import subprocess
import tempfile
import time
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Self

from thinwire.operators.errors import UserError

LOOPBACK = "127.0.0.1"
START_TIMEOUT_S = 180
STOP_TIMEOUT_S = 30

# The parent holds this shell's input open. It ends without a line only if the parent has died.
_GUARD = 'read -r dismissed || kill -9 "$0"'


class NotInstalled(UserError):
    """A program that a server needs is missing. The message says what to install."""


def port_is_free(host: str, port: int) -> bool:
    """Return whether a server could listen on this port now."""
    try:
        socket.create_server((host, port)).close()
    except OSError:
        return False
    return True


def free_port() -> int:
    """Return a port that nothing listens on."""
    with socket.create_server((LOOPBACK, 0)) as listener:
        return int(listener.getsockname()[1])


class Server(ABC):
    """Starts, stops and kills one server. It keeps its port and its folder across restarts.

    Without a `folder` it uses a temporary one, which goes when the `with` block ends.
    """

    def __init__(self, folder: Path | None, host: str, port: int | None) -> None:
        self._name = type(self).__name__
        self._temporary = folder is None
        self.folder = Path(folder or tempfile.mkdtemp(prefix="thinwire-")).absolute()
        self.host = host
        self.port = port or free_port()
        self._process: subprocess.Popen[bytes] | None = None
        self._guard: subprocess.Popen[bytes] | None = None

    @abstractmethod
    def _prepare(self) -> list[str]:
        """Write the configuration and return the command that runs the server."""

    @property
    def log(self) -> Path:
        """The file that holds the server's output."""
        return self.folder / f"{self._name.lower()}.log"

    @property
    def pid(self) -> int | None:
        """The server's process id, or None if it is not running."""
        return self._process.pid if self._process and self._process.poll() is None else None

    def start(self) -> None:
        """Start the server, unless it is running, and wait until it takes connections."""
        if self.pid is not None:
            return
        self.kill()
        if not port_is_free(self.host, self.port):
            raise UserError(
                f"{self._name} cannot listen on {self.host}:{self.port}: the port is in use, "
                "or the address is not this machine's. Choose another."
            )
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            command = self._prepare()
        except OSError as error:
            raise UserError(f"{error.filename}: {error.strerror}.") from error
        # In sessions of their own, Ctrl-C reaches neither process: the parent decides the order.
        with self.log.open("ab") as log:
            self._process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
            )
        self._guard = subprocess.Popen(
            ["/bin/sh", "-c", _GUARD, str(self._process.pid)],
            stdin=subprocess.PIPE,
            start_new_session=True,
        )
        try:
            self._wait_ready()
        except BaseException:
            self.kill()
            raise

    def stop(self) -> None:
        """Stop the server cleanly."""
        try:
            if self._process:
                self._process.terminate()
                self._process.wait(STOP_TIMEOUT_S)
        except subprocess.TimeoutExpired:
            pass
        finally:
            self.kill()

    def kill(self) -> None:
        """End the server at once, with SIGKILL."""
        if self._process:
            self._process.kill()
            self._process.wait()
        if self._guard:
            self._guard.communicate(b"\n")
        self._process = self._guard = None

    def close(self) -> None:
        """Stop the server for good, and remove its folder if that is temporary."""
        if self._temporary:
            self.kill()
            shutil.rmtree(self.folder, ignore_errors=True)
        else:
            self.stop()

    def failure(self, what: str) -> UserError:
        """Return an error that says `what` happened, with the end of the server's log."""
        lines = self.log.read_text(errors="replace").splitlines()
        last = [line for line in lines if not line.startswith("\t")][-5:]
        return UserError("\n  ".join([f"{self._name} {what}. Its log ends:", *last]))

    def _wait_ready(self) -> None:
        deadline = time.monotonic() + START_TIMEOUT_S
        while self.pid is not None:
            try:
                socket.create_connection((self.host, self.port), timeout=1).close()
                return
            except OSError:
                if time.monotonic() > deadline:
                    raise self.failure(f"was not ready after {START_TIMEOUT_S} s") from None
                time.sleep(0.02)
        raise self.failure("stopped while starting")

    def __enter__(self) -> Self:
        try:
            self.start()
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
