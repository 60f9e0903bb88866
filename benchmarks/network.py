"""A real network link of a benchmark's own: a namespace, a veth pair and `tc tbf` each way.

It needs Linux, iproute2 and root. The namespace can reach nothing but this end of the pair.

    with network(kbit_s=200) as link, Mosquitto(host=link.host) as broker:
        before = link.counters()
        link.run(["thinwire", "edge", ..., "--mqtt", broker.url], timeout=60)
        used = link.counters() - before
"""

import ctypes
import ipaddress
import json
import os
import secrets
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

ADDRESSES = ipaddress.ip_network("198.18.0.0/15")
"""Set aside for benchmarks by RFC 2544."""
ETHERNET_BYTES = 14
"""In the interfaces' counters and in what `tc` shapes, but not in `Counters`."""
QUEUE_MS = 400
_BURST_S = 0.005
_LEAST_BURST_BYTES = 1600
_CLONE_NEWNET = 0x40000000


@dataclass(frozen=True, slots=True)
class Counters:
    """IP bytes and packets. Up is from the namespace to the host."""

    up_bytes: int
    down_bytes: int
    up_packets: int
    down_packets: int

    @property
    def bytes(self) -> int:
        return self.up_bytes + self.down_bytes

    def __sub__(self, earlier: "Counters") -> "Counters":
        return Counters(*(getattr(self, it) - getattr(earlier, it) for it in self.__slots__))


@dataclass(frozen=True, slots=True)
class Network:
    """Servers listen on `host`. Only traffic from inside crosses the link to reach them."""

    name: str
    """Of the namespace, and of the host's end of the pair."""
    host: str

    def shape(self, kbit_s: float) -> None:
        """Limit each direction to a rate."""
        burst = max(round(kbit_s * 125 * _BURST_S), _LEAST_BURST_BYTES)
        bucket = f"root tbf rate {round(kbit_s * 1000)}bit burst {burst} latency {QUEUE_MS}ms"
        _call(f"tc qdisc replace dev {self.name} {bucket}")
        _call(f"tc -n {self.name} qdisc replace dev uplink {bucket}")

    def counters(self) -> Counters:
        """Return what has crossed the link so far."""
        with open("/proc/self/net/dev") as table:
            rows = dict(line.strip().split(":") for line in table if ":" in line)
        fields = [int(it) for it in rows[self.name].split()]
        (up, ups), (down, downs) = fields[0:2], fields[8:10]
        return Counters(up - ETHERNET_BYTES * ups, down - ETHERNET_BYTES * downs, ups, downs)

    def command(self, arguments: Sequence[object]) -> list[str]:
        """Return a command line that runs `arguments` inside, as the same process."""
        return ["ip", "netns", "exec", self.name, *map(str, arguments)]

    def run(self, arguments: Sequence[object], **settings: Any) -> subprocess.CompletedProcess[Any]:
        """Run a command inside, as `subprocess.run` with `check` would."""
        return subprocess.run(self.command(arguments), **({"check": True} | settings))

    @contextmanager
    def inside(self) -> Iterator[None]:
        """Move this thread inside. Threads and sockets that it makes there stay there."""
        with open("/proc/thread-self/ns/net") as home, open(f"/run/netns/{self.name}") as away:
            _enter(away.fileno())
            try:
                yield
            finally:
                _enter(home.fileno())


@contextmanager
def network(kbit_s: float | None = None) -> Iterator[Network]:
    """Make a link, shaped if it has a rate, and remove it afterwards."""
    if os.geteuid() or not (shutil.which("ip") and shutil.which("tc")):
        raise SystemExit("This benchmark makes a network namespace. It needs root and iproute2.")
    name, (host, guest) = f"tw{secrets.token_hex(4)}", _free_addresses()
    host_mac, guest_mac = (f"02:{secrets.token_bytes(5).hex(':')}" for _ in range(2))
    with ExitStack() as stack:
        _call(f"ip netns add {name}")
        stack.callback(_call, f"ip netns delete {name}")
        peer = f"peer name uplink address {guest_mac} netns {name}"
        _call(f"ip link add {name} address {host_mac} type veth {peer}")
        stack.callback(_call, f"ip link delete {name}")
        for ip, device, own, other, other_mac in (
            ("ip", name, host, guest, guest_mac),
            (f"ip -n {name}", "uplink", guest, host, host_mac),
        ):
            # No offload, IPv6 or ARP: the counters then see each IPv4 packet, and nothing else.
            _call(f"{ip} link set {device} gso_max_segs 1 addrgenmode none")
            _call(f"{ip} address add {own}/30 dev {device}")
            _call(f"{ip} link set {device} up")
            _call(f"{ip} neighbour replace {other} lladdr {other_mac} dev {device} nud permanent")
        _call(f"ip -n {name} link set lo up")
        link = Network(name, host)
        if kbit_s:
            link.shape(kbit_s)
        yield link


def _free_addresses() -> tuple[str, str]:
    routes = [it["dst"] for it in json.loads(_call("ip -4 -json route")) if it["dst"] != "default"]
    for _ in range(100):
        first = ADDRESSES[4 * secrets.randbelow(ADDRESSES.num_addresses // 4)]
        subnet = ipaddress.ip_network(f"{first}/30")
        if not any(subnet.overlaps(ipaddress.ip_network(it)) for it in routes):
            return str(first + 1), str(first + 2)
    raise SystemExit(f"This machine already routes {ADDRESSES}, which the benchmark needs.")


def _call(command: str) -> str:
    done = subprocess.run(command.split(), capture_output=True, text=True, timeout=30)
    if done.returncode:
        raise SystemExit(f"{command}: {done.stderr.strip()}")
    return done.stdout


def _enter(namespace: int) -> None:
    # Python has os.setns only from 3.12.
    if ctypes.CDLL(None, use_errno=True).setns(namespace, _CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), "cannot enter the network namespace")
