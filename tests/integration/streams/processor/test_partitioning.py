"""Tests producers with other partitioners, and adding partitions to the decisions topic."""

import zlib
from contextlib import closing
from itertools import islice

import pytest
from confluent_kafka import Producer, murmur2
from confluent_kafka.admin import NewPartitions

from orderlane import streams
from orderlane.streams.consumer import subscription
from orderlane.streams.consumer import tail as tailing
from orderlane.streams.processor import ownership
from tests.support.decisions import find_lane_for_partition
from tests.support.deployment import wait_until
from tests.support.history import JSON_HEADERS, encode_as_json
from tests.support.subscribers import Subscriber, build_submit_decisions, sort_by_partition


def produce_decisions(ns, decisions, *, has_key=True, **properties):
    """Produces `decisions` with librdkafka choosing the partition."""
    producer = Producer({"bootstrap.servers": ns.settings.kafka, **properties})
    for decision, value in zip(decisions, encode_as_json(*decisions), strict=True):
        key = decision["lane"] if has_key else None
        producer.produce(ns.settings.decisions_topic, value, key, headers=JSON_HEADERS)
    assert producer.flush(60) == 0


def assert_applied_once_on_lane_partition(ns, decisions, partitions):
    outcomes = [outcome for outcome in ns.read_outcomes() if outcome.status == "applied"]
    assert sorted((outcome.operation_id, outcome.partition) for outcome in outcomes) == sorted(
        (decision["operation_id"], murmur2(decision["lane"].encode(), partitions))
        for decision in decisions
    )
    ns.assert_consistent()


def test_misrouted_records_are_dead_letters_with_a_hint_and_apply_when_resent(ns):
    lanes = [f"city-{index}" for index in range(40)]
    keyed_decisions, keyless_decisions = (
        build_submit_decisions(1, "keyed", lanes),
        build_submit_decisions(1, "keyless", lanes),
    )
    produce_decisions(ns, keyed_decisions)
    produce_decisions(ns, keyless_decisions, has_key=False, **{"sticky.partitioning.linger.ms": 0})
    ns.process()

    dead_letters = [outcome for outcome in ns.read_outcomes() if outcome.status != "applied"]
    assert {dead_letter.order_id for dead_letter in dead_letters} == {"keyed0", "keyless0"}
    assert {
        dead_letter.lane for dead_letter in dead_letters if dead_letter.order_id == "keyed0"
    } == {lane for lane in lanes if zlib.crc32(lane.encode()) % 2 != murmur2(lane.encode(), 2)}
    for dead_letter in dead_letters:
        assert (dead_letter.status, dead_letter.reason) == ("dead_letter", "wrong_partition")
        assert "murmur2" in dead_letter.detail

    list(streams.dead_letters(resend=True, settings=ns.settings))
    ns.process()
    assert_applied_once_on_lane_partition(ns, keyed_decisions + keyless_decisions, 2)


@pytest.mark.slow
def test_adding_partitions_during_a_backlog_loses_no_record_and_moves_no_lane(
    empty_ns, tmp_path, monkeypatch
):
    ns, lanes = empty_ns, [find_lane_for_partition(index, 8) for index in range(8)]
    create_consumer = subscription.create_group_consumer
    for module in subscription, ownership:
        monkeypatch.setattr(
            module,
            "create_group_consumer",
            lambda settings, properties: create_consumer(
                settings, properties | {"topic.metadata.refresh.interval.ms": 300}
            ),
        )
    monkeypatch.setattr(tailing, "TOPIC_CHECK_SECONDS", 0.1)
    ns.init(4)
    ns.process()
    backlog, decisions, foreign_decisions, old_client_decisions, new_client_decisions = (
        build_submit_decisions(2, name, lanes)
        for name in ("backlog", "sent", "foreign", "old", "new")
    )
    topic = ns.settings.decisions_topic

    with (
        streams.Client(ns.settings, outbox=f"sqlite:///{tmp_path}/old") as old_client,
        Subscriber(ns, start="latest", statuses=["applied", "dead_letter"]) as subscriber,
        closing(streams.tail(settings=ns.settings)) as tail,
    ):
        subscriber.wait_until_caught_up()
        old_client.submit_all(backlog)[-1].sent()
        ns.cluster.admin.create_partitions([NewPartitions(topic, 8)])[topic].result()
        wait_until(lambda: ns.cluster.get_topics()[0].partitions == 8)
        ns.send(decisions)
        produce_decisions(ns, foreign_decisions, partitioner="murmur2_random")
        with (
            streams.Client(ns.settings, outbox=f"sqlite:///{tmp_path}/new") as new_client,
            ns.run_worker_thread(partitions=None),
        ):
            for receipt in old_client.submit_all(old_client_decisions) + new_client.submit_all(
                new_client_decisions
            ):
                assert receipt.outcome(90).status == "applied"
            wait_until(lambda: len(ns.execute_sql("TABLE dead_letters")) == 8)
            list(streams.dead_letters(resend=True, settings=ns.settings))
            ns.wait_until_idle()

        assert [topic.partitions for topic in ns.cluster.get_topics()] == [8, 8]
        ns.partitions = range(8)
        outcomes = ns.read_outcomes()
        assert sort_by_partition(subscriber.wait_until_caught_up()) == outcomes
        assert sort_by_partition(islice(tail, len(outcomes))) == outcomes

    assert [
        (outcome.partition, outcome.reason) for outcome in outcomes if outcome.status != "applied"
    ] == [(index, "wrong_partition") for index in range(4, 8) for _ in range(2)]
    assert_applied_once_on_lane_partition(
        ns, backlog + decisions + foreign_decisions + old_client_decisions + new_client_decisions, 4
    )
    assert streams.rebuild(settings=ns.settings).differences == []


@pytest.mark.slow
def test_a_running_processor_acquires_added_partitions(ns):
    topic = ns.settings.decisions_topic
    with ns.run_worker_thread(partitions=None):
        ns.send(first := build_submit_decisions(1), wait=True)
        ns.cluster.admin.create_partitions([NewPartitions(topic, 3)])[topic].result()
        wait_until(lambda: ns.cluster.get_topics()[0].partitions == 3)
        ns.produce(2, encode_as_json(*build_submit_decisions(1, "misrouted")), headers=JSON_HEADERS)
        wait_until(lambda: len(ns.execute_sql("TABLE dead_letters")) == 2)
        ns.wait_until_idle()

    ns.partitions = range(3)
    assert_applied_once_on_lane_partition(ns, first, 2)
