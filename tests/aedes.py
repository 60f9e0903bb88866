"""Aedes, the broker inside Node-RED, which speaks only MQTT 3.1.1. npm installs it on first use."""

import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from thinwire.infra.servers.server import LOOPBACK, NotInstalled, Server

VERSION = "0.51.3"
_HOME = Path(sys.prefix) / f"aedes-{VERSION}"
_SERVE = """
const [package, port, host] = process.argv.slice(1)
require("net").createServer(require(package)().handle).listen(Number(port), host)
"""


def _installed():
    if not (shutil.which("node") and shutil.which("npm")):
        raise NotInstalled("Node.js is missing. Install it: apt install npm")
    if not _HOME.exists():
        with tempfile.TemporaryDirectory(dir=_HOME.parent) as scratch:
            folder = Path(scratch) / "aedes"
            options = ["--ignore-scripts", "--no-audit", "--no-fund", "--prefix", folder]
            if subprocess.run(["npm", "install", *options, f"aedes@{VERSION}"]).returncode:
                raise NotInstalled(f"Aedes is missing, and `npm install aedes@{VERSION}` fails.")
            with suppress(OSError):  # Another run may have been quicker.
                folder.rename(_HOME)
    return _HOME / "node_modules" / "aedes"


class Aedes(Server):
    """A broker on loopback, started, stopped and killed as `Mosquitto` is."""

    def __init__(self):
        self._package = _installed()
        super().__init__(None, LOOPBACK, None)

    @property
    def url(self):
        return f"mqtt://{self.host}:{self.port}"

    def _prepare(self):
        return ["node", "-e", _SERVE, str(self._package), str(self.port), self.host]
