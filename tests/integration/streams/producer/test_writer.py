"""No record is stored after a rejected record, even in a producer's first batch."""

import random

import pytest
from confluent_kafka.admin import NewTopic

from orderlane.schemas.errors import SendError
from orderlane.streams.kafka.writer import LogWriter
from tests.support.deployment import wait_until

pytestmark = pytest.mark.single_server


def test_no_record_is_written_after_a_rejected_first_batch(empty_ns):
    topic = empty_ns.settings.outcomes_topic
    size_limited_topic = NewTopic(topic, 1, config={"max.message.bytes": "100000"})
    empty_ns.cluster.admin.create_topics([size_limited_topic])[topic].result()
    wait_until(lambda: empty_ns.cluster.get_topics()[1])
    assert empty_ns.cluster.get_end_offsets(topic, [0]) == {0: 0}
    # Write one record first, because the broker's checks are stricter on an empty log.
    first_writer, writer = LogWriter(empty_ns.settings, topic), LogWriter(empty_ns.settings, topic)
    first_writer.write(0, [(b"lane", b"earlier")])
    assert first_writer.drain(30) == 0
    # The first value fills a whole batch, so the remaining values go in later batches.
    values = [random.Random(1).randbytes(990_000), *[bytes(20_000)] * 200]

    with pytest.raises(SendError, match="too large"):
        writer.write(0, [(b"lane", value) for value in values])
        writer.drain(30)

    assert empty_ns.read_outcome_values(0) == [b"earlier"]


def test_a_rejection_during_a_short_drain_is_not_counted_as_an_acknowledgement(empty_ns):
    topic = empty_ns.settings.outcomes_topic
    size_limited_topic = NewTopic(topic, 1, config={"max.message.bytes": "100000"})
    empty_ns.cluster.admin.create_topics([size_limited_topic])[topic].result()
    wait_until(lambda: empty_ns.cluster.get_topics()[1])
    writer = LogWriter(empty_ns.settings, topic)
    writer.write(0, [(b"lane", b"earlier")])
    assert writer.drain(30) == 0

    with pytest.raises(SendError, match="too large"):
        writer.write(0, [(b"lane", random.Random(1).randbytes(200_000))])
        for _ in range(2000):
            writer.drain(0.001)
        writer.drain(30)
