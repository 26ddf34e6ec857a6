"""Tests batches that are small on the log and very large when decompressed."""

import re
from dataclasses import replace
from pathlib import Path

import pytest
from confluent_kafka import KafkaError, Producer

from orderlane import streams
from orderlane.schemas.errors import OrderlaneError
from orderlane.streams.kafka import reader
from tests.support.decisions import build_decision, find_lane_for_partition
from tests.support.processors import Processor
from tests.support.topic_config import alter_config
from tests.support.wire import encode_as_avro

LANE = find_lane_for_partition(0)


def produce_as_one_batch(ns, megabytes):
    """Returns the set of delivery error codes, with None for success."""
    delivery_errors, topic = [], ns.settings.decisions_topic
    compression = {"compression.type": "zstd", "linger.ms": 60_000}
    sizes = dict.fromkeys(("message.max.bytes", "batch.size"), 10**9)
    producer = Producer({"bootstrap.servers": ns.settings.kafka, **compression, **sizes})
    producer.list_topics(topic)
    value = encode_as_avro(build_decision("F-READY", lane=LANE, metadata={"note": "x" * 500_000}))
    for _ in range(2 * megabytes):
        producer.produce(
            topic, value, LANE, 0, on_delivery=lambda error, _: delivery_errors.append(error)
        )
    assert producer.flush(60) == 0
    return {error and error.code() for error in delivery_errors}


def test_a_batch_above_librdkafkas_default_100_mb_limit_is_read(ns):
    assert produce_as_one_batch(ns, 110) == {None}

    outcomes = ns.send_and_process([build_decision("F-SUBMIT", lane=LANE)])

    assert [outcome.reason for outcome in outcomes] == ["invalid"] * 220 + [None]


@pytest.mark.slow
def test_the_broker_rejects_a_batch_of_300_mb(ns):
    assert produce_as_one_batch(ns, 300) == {KafkaError.MSG_SIZE_TOO_LARGE}
    assert [
        outcome.status for outcome in ns.send_and_process([build_decision("F-SUBMIT", lane=LANE)])
    ] == ["applied"]


@pytest.fixture
def producer_codec_ns(empty_ns):
    """Provides a namespace whose broker stores each batch in the producer's codec."""
    ns = empty_ns
    ns.init()
    alter_config(ns, ns.settings.decisions_topic, "compression.type", "producer")
    reader.compression_types.clear()
    return ns


@pytest.mark.slow
def test_an_oversized_zstd_batch_halts_only_its_partition_until_the_limit_is_raised(
    producer_codec_ns, tmp_path
):
    ns = producer_codec_ns
    ns.send([build_decision("F-SUBMIT", "before", LANE)])
    assert produce_as_one_batch(ns, 300) == {None}
    ns.send(
        [
            build_decision("F-SUBMIT", "after", LANE),
            build_decision("F-SUBMIT", "other", find_lane_for_partition(1)),
        ]
    )

    with pytest.raises(OrderlaneError, match=r"partition 0 is halted.*offset 2 .*receive\.message"):
        ns.process()

    assert [outcome.order_id for outcome in ns.read_outcomes()] == ["before", "other"]
    assert streams.replay(settings=ns.settings).findings == []
    (path := tmp_path / "kafka.properties").write_text("receive.message.max.bytes=1000000000")
    ns.process(settings=replace(ns.settings, kafka_config=path))
    order_ids = [outcome.order_id for outcome in ns.read_outcomes() if outcome.status == "applied"]
    assert order_ids == ["before", "after", "other"]


@pytest.mark.slow
def test_many_highly_compressed_batches_are_not_decompressed_at_once(producer_codec_ns):
    ns, batch_count, batch_megabytes = producer_codec_ns, 20, 50
    for _ in range(batch_count):
        assert produce_as_one_batch(ns, batch_megabytes) == {None}

    processor = Processor(ns, lease_seconds=60)
    ns.wait_until_idle()

    status = Path(f"/proc/{processor.pid}/status").read_text()
    peak_megabytes = int(re.search(r"VmHWM:\s*(\d+)", status)[1]) / 1000
    assert peak_megabytes < 0.75 * batch_count * batch_megabytes
