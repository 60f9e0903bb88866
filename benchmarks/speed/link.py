"""The highest rate held over 200 kbit/s each way, with `max_delay` at one second for all.

The sites sit behind the link and share one MQTT connection, as behind a site's own modem, so
frames that are due together share TCP segments. That helps small messages most, and so the usual
pipeline. The link's rate counts Ethernet headers too.
"""

from benchmarks.baselines.choice import smallest_codec
from benchmarks.network import network
from benchmarks.rates import highest_rate, kafka_at, options, rate_figures, running
from benchmarks.verdict import conclude
from thinwire.infra.servers.mosquitto import Mosquitto

KBIT_S = 200
TARGETS = {"tuned": 3.5, "usual": 20}
_BYTES_AROUND_A_BODY = 55
"""A guess at a message's header, topic and share of TCP, for the first probe."""

if __name__ == "__main__":
    parser, names = options(__doc__), ["thinwire", *TARGETS]
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    given, rates = parser.parse_args(), {}
    with (
        network(KBIT_S) as link,
        Mosquitto(host=link.host) as mosquitto,
        kafka_at(given.kafka) as kafka,
    ):
        for name in given.only:
            with running(name, mosquitto.url, kafka, smallest_codec()) as rig:
                sample = rig.schedule(100, None, 1)
                sizes = [size for turn in range(100) for _, size, _ in sample.frames(turn)]
                site_bytes = (sum(sizes) + _BYTES_AROUND_A_BODY * len(sizes)) / 100
                guess = KBIT_S * 125 / site_bytes * rig.tape.frame_ticks
                rates[name] = highest_rate(name, rig, guess, given.seconds, link)
    conclude(rate_figures(rates, TARGETS))
