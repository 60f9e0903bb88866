"""Real Mosquitto as a child process."""

import os
import shutil
from pathlib import Path

from thinwire.infra.servers.server import LOOPBACK, NotInstalled, Server

# Receipts make delivery durable, so the broker keeps nothing on disk. Its queue for each
# subscriber is deep enough for a fleet's burst, and bounded in bytes.
TUNING = """\
persistence false
set_tcp_nodelay true
max_inflight_messages 1000
max_queued_messages 100000
max_queued_bytes 67108864
"""


def find_mosquitto() -> str:
    """Return the path of the broker, which packages put outside a user's PATH."""
    folders = [*os.get_exec_path(), "/usr/sbin", "/usr/local/sbin", "/opt/homebrew/sbin"]
    program = shutil.which("mosquitto", path=os.pathsep.join(folders))
    if program is None:
        raise NotInstalled("Mosquitto is missing. Install it: apt install mosquitto")
    return program


class Mosquitto(Server):
    """A broker on loopback, open to anyone who can reach it.

    `settings` are lines of mosquitto.conf that take the place of anonymous access.
    """

    def __init__(
        self,
        folder: Path | None = None,
        *,
        host: str = LOOPBACK,
        port: int | None = None,
        settings: str = "allow_anonymous true",
    ) -> None:
        self._program = find_mosquitto()
        super().__init__(folder, host, port)
        self._settings = settings

    @property
    def url(self) -> str:
        """What to give as `--mqtt`."""
        return f"mqtt://{self.host}:{self.port}"

    def _prepare(self) -> list[str]:
        # Started by root, Mosquitto would become a user who cannot read the caller's files.
        user = "user root\n" if os.geteuid() == 0 else ""
        config = self.folder / "mosquitto.conf"
        config.write_text(f"{user}{TUNING}listener {self.port} {self.host}\n{self._settings}\n")
        return [self._program, "-c", str(config)]
