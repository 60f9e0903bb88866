"""Where a deployed cloud tells of alerts: Kafka, metrics, the log, and on request MQTT."""

import logging
import threading
from collections.abc import Iterable, Sequence
from contextlib import closing
from datetime import UTC, datetime, timedelta
from functools import cached_property
from typing import Any

import orjson

from thinwire.flows.cloud_steps.write import MAX_UNSENT_MESSAGES
from thinwire.operators.alerts.latches import FIRING, NOT_KNOWN, OK, Episode
from thinwire.operators.alerts.rules import Rules, Subject
from thinwire.operators.alerts.timeline import Change
from thinwire.runtime.counters import Counters
from thinwire.runtime.lifecycle import Stopped, patiently
from thinwire.transport.kafka.cluster import KafkaCluster
from thinwire.transport.kafka.topic import KafkaTopic
from thinwire.transport.kafka.topic_settings import prepare_topic
from thinwire.transport.kafka.writer import KafkaWriter
from thinwire.transport.mqtt.connection import MqttConnection
from thinwire.transport.topics import Topics

VERSION = 1
_LOOK_BACK_RECORDS = 50_000
_UNIX_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)

log = logging.getLogger(__name__)


class AlertOutlets:
    """Kafka gets each change of an episode. The others get each alert's present state."""

    def __init__(
        self,
        rules: Rules,
        topics: Topics,
        cluster: KafkaCluster,
        kafka: KafkaWriter,
        mqtt: MqttConnection | None,
        counters: Counters,
        stop: threading.Event,
    ) -> None:
        patiently(lambda: prepare_topic(cluster, topics.kafka_alerts), counters, stop)
        self._rules, self._topics, self._cluster = rules, topics, cluster
        self._kafka, self._mqtt, self._counters, self._stop = kafka, mqtt, counters, stop
        self._raised = counters.labelled["alert_raised"] = {}
        self._unknown = counters.labelled["alert_unknown"] = {}
        self._retained: dict[str, bytes] = {}
        self._unpublished: set[str] = set()
        self._published_on = 0

    def record(self, site: str, change: Change) -> bytes:
        """Return the value of a change's Kafka record."""
        rule, source, state, start_ns, end_ns = change.episode
        span = {"start": _time(start_ns), "end": _time(end_ns), "withdrawn": change.withdrawn}
        return self._json(site, (rule, source), {"state": state, **span})

    def write(self, records: Sequence[bytes]) -> None:
        """Return once Kafka has them."""
        for value in records:
            if self._kafka.is_full:
                self._kafka.flush()
            self._kafka.send(self._topics.kafka_alerts, orjson.loads(value)["site"].encode(), value)
        self._kafka.flush()
        self._counters.counts["alert_records"] += len(records)

    def unwritten(self, records: Sequence[bytes]) -> list[bytes]:
        """Return those that Kafka lacks, of records that a killed cloud was about to write."""
        return [it for it in records if self._latest.get(_identity(it)) != it]

    def show(self, site: str, subjects: Iterable[Subject], lasting: Iterable[Episode]) -> None:
        """Set the state of a site's alerts from the episodes that have not ended."""
        starts = {it[:3]: it.start_ns for it in lasting}
        for subject in subjects:
            raised, unknown = (_time(starts.get((*subject, it))) for it in (FIRING, NOT_KNOWN))
            state = NOT_KNOWN if unknown else FIRING if raised else OK
            labels = self._labels(site, subject)
            if self._raised.get(labels, 0) != bool(raised):
                name = " ".join(filter(None, subject))
                log.info("%s: the alert %s is %s", site, name, "raised" if raised else "over")
            self._raised[labels], self._unknown[labels] = bool(raised), bool(unknown)
            fields = {"state": state, "raised_since": raised, "unknown_since": unknown}
            self._retain(site, subject, self._json(site, subject, fields))

    def remove(self, site: str, subjects: Iterable[Subject]) -> None:
        """Delete the retained messages of alerts that are no longer followed."""
        for subject in subjects:
            self._retain(site, subject, b"")

    def publish(self) -> None:
        """Send the states that are new, or all of them to a broker that may have lost them."""
        if (mqtt := self._mqtt) is None:
            return
        self._counters.problem("mqtt", mqtt.trouble)
        if mqtt.connects != self._published_on:
            self._published_on, self._unpublished = mqtt.connects, set(self._retained)
        while self._unpublished and mqtt.connected and mqtt.unsent < MAX_UNSENT_MESSAGES:
            topic = self._unpublished.pop()
            mqtt.publish(topic, self._retained[topic], 1, retain=True)

    def _retain(self, site: str, subject: Subject, payload: bytes) -> None:
        if (
            self._mqtt
            and self._retained.get(topic := self._topics.alert(site, *subject)) != payload
        ):
            self._retained[topic] = payload
            self._unpublished.add(topic)

    def _labels(self, site: str, subject: Subject) -> tuple[tuple[str, str], ...]:
        values = self._topics.name, site, *subject, self._rules.severities[subject[0]]
        return tuple(zip(("pipeline", "site", "rule", "source", "severity"), values, strict=True))

    def _json(self, site: str, subject: Subject, fields: dict[str, Any]) -> bytes:
        rule, source = subject
        about = {"version": VERSION, "site": site, "rule": rule, "source": source or None}
        severity = {"severity": self._rules.severities.get(rule)}
        return orjson.dumps(about | severity | fields, option=orjson.OPT_UTC_Z)

    @cached_property
    def _latest(self) -> dict[tuple[object, ...], bytes]:
        """The last record of each episode, among the topic's newest."""
        values = patiently(self._read_newest, self._counters, self._stop)
        return {_identity(it): it for it in values}

    def _read_newest(self) -> list[bytes]:
        name, values = self._topics.kafka_alerts, []
        with closing(KafkaTopic(self._cluster, name, self._counters, self._stop)) as topic:
            _, starts, stops = topic.open()
            topic.follow({it: max(starts[it], stops[it] - _LOOK_BACK_RECORDS) for it in stops})
            while any(topic.progress(it)[0] < stop for it, stop in stops.items()):
                if self._stop.is_set():
                    raise Stopped
                values += [it.value for some in topic.poll().values() for it in some]
                if not topic.is_steady():
                    raise ConnectionError(f'the Kafka topic "{name}" changed while it was read')
        return values


def _identity(record: bytes) -> tuple[object, ...]:
    """What names a record's episode. Anything else in the topic names none."""
    try:
        fields = orjson.loads(record)
        return tuple(str(fields[it]) for it in ("site", "rule", "source", "state", "start"))
    except (KeyError, TypeError, ValueError):
        return ()


def _time(time_ns: int | None) -> datetime | None:
    return None if time_ns is None else _UNIX_EPOCH + timedelta(microseconds=time_ns // 1000)
