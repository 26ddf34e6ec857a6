"""Sends decisions that Kafka appears to have recorded in the past."""

from datetime import UTC, datetime, timedelta

from confluent_kafka import Producer

from tests.support.releases import set_topic_config
from tests.support.rules import encode_avro_record


def send_in_past(ns, *groups):
    """Each of `groups` is a pair: the record age in seconds, and the decisions."""
    now = datetime.now(UTC)
    send_at_times(ns, *((now - timedelta(seconds=age), decisions) for age, decisions in groups))


def send_at_times(ns, *groups):
    """Each of `groups` is a pair: the append time as an aware `datetime`, and the decisions."""
    topic = ns.settings.decisions_topic
    set_topic_config(ns, topic, "message.timestamp.type", "CreateTime")
    options = {"partitioner": "murmur2_random", "enable.idempotence": True}
    producer = Producer({"bootstrap.servers": ns.settings.kafka, **options})
    for recorded_at, decisions in groups:
        timestamp = round(recorded_at.timestamp() * 1000)
        for decision in decisions:
            producer.produce(
                topic, encode_avro_record(decision), decision["lane"], timestamp=timestamp
            )
    assert producer.flush(60) == 0
    set_topic_config(ns, topic, "message.timestamp.type", "LogAppendTime")
