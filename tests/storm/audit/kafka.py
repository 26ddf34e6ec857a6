"""Reads a topic's messages and start offsets with a plain Kafka consumer."""

import time
from contextlib import closing

from confluent_kafka import OFFSET_BEGINNING, Consumer, KafkaError, KafkaException, TopicPartition

_TIMEOUT_SECONDS = 120


def read_messages(kafka, topic, start_offsets):
    """Yields (partition, offset, append time in microseconds, value) up to each partition's end.

    A partition is read from its earliest retained offset if that follows its entry in
    `start_offsets`, or if it has no entry.
    """
    with closing(_create_consumer(kafka)) as consumer:
        partitions = _list_partitions(consumer, topic)
        consumer.assign(
            [
                TopicPartition(topic, partition, start_offsets.get(partition, OFFSET_BEGINNING))
                for partition in partitions
            ]
        )
        for message in _consume_to_end(consumer, partitions):
            append_time = message.timestamp()[1] * 1000
            yield message.partition(), message.offset(), append_time, message.value()


def read_start_offsets(kafka, topic):
    """Returns the earliest retained offset of each partition, in partition order."""
    with closing(_create_consumer(kafka)) as consumer:
        return [
            consumer.get_watermark_offsets(TopicPartition(topic, partition), _TIMEOUT_SECONDS)[0]
            for partition in sorted(_list_partitions(consumer, topic))
        ]


def _create_consumer(kafka):
    return Consumer(
        {
            "bootstrap.servers": kafka,
            "group.id": "auditor",
            "auto.offset.reset": "earliest",
            "enable.auto.commit": False,
            "enable.partition.eof": True,
            "fetch.wait.max.ms": 10,
            "fetch.queue.backoff.ms": 10,
        }
    )


def _list_partitions(consumer, topic):
    metadata = consumer.list_topics(topic, _TIMEOUT_SECONDS).topics[topic]
    if metadata.error or not metadata.partitions:
        raise KafkaException(metadata.error or KafkaError(KafkaError.UNKNOWN_TOPIC_OR_PART))
    return set(metadata.partitions)


def _consume_to_end(consumer, unread_partitions):
    last_message_time = time.monotonic()
    while unread_partitions:
        for message in (messages := consumer.consume(5000, 0.02)):
            if not message.error():
                yield message
            elif message.error().code() == KafkaError._PARTITION_EOF:
                unread_partitions.discard(message.partition())
            else:
                raise KafkaException(message.error())
        if messages:
            last_message_time = time.monotonic()
        elif time.monotonic() - last_message_time > _TIMEOUT_SECONDS:
            raise TimeoutError(
                f"no message from partitions {unread_partitions} in {_TIMEOUT_SECONDS} s"
            )
