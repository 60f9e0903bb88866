"""The highest rate held end to end on this machine, through Mosquitto, the bridge and Kafka.

Sites run in real time. The generator and its checker share the machine with all of them.
"""

from benchmarks import workload
from benchmarks.rates import highest_rate, kafka_at, options, rate_figures, running
from benchmarks.verdict import conclude
from thinwire.infra.servers.mosquitto import Mosquitto

FIRST_RATES = {"thinwire": 60_000, "tuned": 50_000, "usual": 2500}
TARGETS = {"usual": 20, "tuned": 1}
LAST_RATE = "brokers-rate.txt"
"""Where `latency` finds thinwire's rate."""

if __name__ == "__main__":
    parser = options(__doc__)
    parser.add_argument("--only", nargs="+", choices=FIRST_RATES, default=list(FIRST_RATES))
    given, rates = parser.parse_args(), {}
    with Mosquitto() as mosquitto, kafka_at(given.kafka) as kafka:
        for name in given.only:
            with running(name, mosquitto.url, kafka) as rig:
                rates[name] = highest_rate(name, rig, FIRST_RATES[name], given.seconds)
    if "thinwire" in rates:
        workload.cache_file(LAST_RATE).write_text(str(rates["thinwire"]))
    conclude(rate_figures(rates, TARGETS))
