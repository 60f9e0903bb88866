"""A job's Prometheus metrics and health check, over HTTP."""

import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

from prometheus_client import (
    CONTENT_TYPE_PLAIN_0_0_4,
    CollectorRegistry,
    ProcessCollector,
    generate_latest,
)
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from thinwire.operators.errors import UserError
from thinwire.runtime.counters import Counters
from thinwire.runtime.lifecycle import watching

STUCK_AFTER_S = 60.0


def problems(counters: Counters) -> list[str]:
    """Return what makes a job unhealthy."""
    idle_s = time.monotonic() - counters.alive_at
    stuck = [f"the job has made no step for {idle_s:.0f} s"] if idle_s > STUCK_AFTER_S else []
    return stuck + list(counters.problems.values())


class _Metrics(Collector):
    def __init__(self, job: str, counters: Counters) -> None:
        self._prefix = f"thinwire_{job}_"
        self._counters = counters

    def collect(self) -> Iterator[Metric]:
        counters = self._counters
        for name, count in list(counters.counts.items()):
            yield CounterMetricFamily(self._prefix + name, name.replace("_", " "), count)
        for name, level in [*counters.levels.items(), ("healthy", not problems(counters))]:
            yield GaugeMetricFamily(self._prefix + name, name.replace("_", " "), level)
        for name, levels in list(counters.labelled.items()):
            family = GaugeMetricFamily(self._prefix + name, name.replace("_", " "))
            for named, level in list(levels.items()):
                family.add_sample(family.name, dict(named), level)
            yield family
        aside = CounterMetricFamily(
            self._prefix + "set_aside", "what was dropped", labels=["cause", "source"]
        )
        for labels, count in list(counters.aside.items()):
            aside.add_metric(labels, count)
        yield aside
        lost = CounterMetricFamily(self._prefix + "lost", "what is gone for good", labels=["cause"])
        for cause, count in list(counters.lost.items()):
            lost.add_metric([cause], count)
        yield lost


@contextmanager
def monitor(job: str, counters: Counters, address: str | None) -> Iterator[None]:
    """Serve /metrics and /health on `[HOST:]PORT`, on loopback unless a host is named."""
    with watching(counters), nullcontext() if address is None else _serving(job, counters, address):
        yield


@contextmanager
def _serving(job: str, counters: Counters, address: str) -> Iterator[None]:
    registry = CollectorRegistry()
    registry.register(_Metrics(job, counters))
    ProcessCollector(registry=registry)

    class Handler(BaseHTTPRequestHandler):
        timeout = 10

        def do_GET(self) -> None:
            status, body = HTTPStatus.NOT_FOUND, b"try /metrics or /health\n"
            if (path := urlsplit(self.path).path) == "/metrics":
                status, body = HTTPStatus.OK, generate_latest(registry)
            elif path == "/health":
                wrong = problems(counters)
                status = HTTPStatus.SERVICE_UNAVAILABLE if wrong else HTTPStatus.OK
                body = "".join(f"{line}\n" for line in wrong or ["ok"]).encode()
            self.send_response(status)
            self.send_header("Content-Type", CONTENT_TYPE_PLAIN_0_0_4)
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, format: str, *args: object) -> None:
            pass

    host, _, port = address.rpartition(":")

    class Server(ThreadingHTTPServer):
        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET

    try:
        server = Server((host.strip("[]") or "127.0.0.1", int(port)), Handler)
    except (ValueError, OverflowError, OSError) as error:
        raise UserError(
            f'--metrics: expected a free [HOST:]PORT, got "{address}": {error}.'
        ) from error
    threading.Thread(target=server.serve_forever, name="thinwire-monitor", daemon=True).start()
    with server:
        try:
            yield
        finally:
            server.shutdown()
