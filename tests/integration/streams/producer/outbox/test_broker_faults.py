"""Brokers fail while clients and a processor are running."""

import os
import signal
import time
from contextlib import suppress
from dataclasses import replace

import pytest

from orderlane.schemas.errors import UnavailableError
from orderlane.streams import Client, Outbox
from orderlane.streams.kafka.cluster import Cluster
from orderlane.streams.producer.outbox.transport import DELIVERY_TIMEOUT_SECONDS
from tests.support.deployment import wait_until
from tests.support.outbox.brokers import run_three_brokers
from tests.support.outbox.helpers import deduplicate_ids, extract_operation_ids, read_logged_ids
from tests.support.outbox.producer import start_producer, wait_for_producer
from tests.support.outbox.sql import on_both_databases
from tests.support.processors import Processor
from tests.support.traffic import generate_mixed_traffic, take_decisions

pytestmark = pytest.mark.slow


def is_idle(ns):
    """A restarted broker responds before it has recovered every partition."""
    with suppress(UnavailableError):
        return not any(status.lag or status.outbox for status in ns.get_status())


def assert_all_arrived_in_order(ns, decisions):
    wait_until(lambda: is_idle(ns))
    log = deduplicate_ids(read_logged_ids(ns))
    outcome_ids = deduplicate_ids(outcome.operation_id for outcome in ns.read_outcomes())
    for lane in {decision["lane"] for decision in decisions}:
        expected_ids = deduplicate_ids(
            extract_operation_ids(decision for decision in decisions if decision["lane"] == lane)
        )
        assert [
            operation_id for operation_id in log if operation_id in expected_ids
        ] == expected_ids
        assert [
            operation_id for operation_id in outcome_ids if operation_id in expected_ids
        ] == expected_ids
    ns.assert_consistent()


def test_both_outboxes_drain_after_an_outage_longer_than_the_delivery_timeout(
    ns, servers, tmp_path
):
    decisions, errors = take_decisions(generate_mixed_traffic(), 900), []
    processor = Processor(ns, interrupt=("after_commit", "SIGSTOP"))
    outbox = f"sqlite:///{tmp_path}/outbox.sqlite"
    with Client(
        ns.settings, outbox=outbox, should_retry=lambda error, _: errors.append(error)
    ) as client:
        receipts = client.submit_all(decisions[:300])
        assert client.flush() == 0
        processor.wait_for_interruption()
        try:
            client.submit(decisions[300]).sent()
            # Suspend the broker first, so that a batch is in flight when it is killed.
            os.kill(servers.kafka.pid, signal.SIGSTOP)
            processor.child.send_signal(signal.SIGCONT)
            receipts += client.submit_all(decisions[301:600])
            wait_until(lambda: errors)
            servers.kafka.kill()
            receipts += client.submit_all(decisions[600:])
            time.sleep(DELIVERY_TIMEOUT_SECONDS + 1)
            assert client.flush(0) == 599
            assert ns.execute_sql("SELECT count(*) FROM outbox")[0][0] > 0
        finally:
            servers.kafka.kill()
            servers.kafka.start()

        assert client.flush(120) == 0
        assert receipts[-1].outcome(120).operation_id == decisions[-1]["operation_id"]

    assert_all_arrived_in_order(ns, decisions)
    assert processor.terminate() == 0


def test_both_outboxes_drain_when_one_of_three_brokers_is_killed(empty_ns, tmp_path):
    ns, decisions = empty_ns, take_decisions(generate_mixed_traffic(3), 3000)
    with run_three_brokers(tmp_path) as (nodes, address):
        ns.settings = replace(ns.settings, kafka=address, outbox=f"sqlite:///{tmp_path}/outbox")
        ns.cluster = Cluster(ns.settings)
        ns.init(3)
        topic = ns.settings.decisions_topic
        partition = ns.cluster.admin.list_topics(topic, 30).topics[topic].partitions[0]
        assert len(partition.replicas) == 3
        processor = Processor(ns)

        with Client(ns.settings) as client:
            client.submit_all(decisions[:500])[-1].outcome(120)
            receipts = client.submit_all(decisions[500:1500])
            nodes[partition.leader].kill()
            receipts += [client.submit(decision) for decision in decisions[1500:]]

            assert client.flush(120) == 0
            for receipt in receipts[::100]:
                assert receipt.outcome(60).operation_id == receipt.operation_id

        ns.cluster = Cluster(ns.settings)
        assert_all_arrived_in_order(ns, decisions)
        assert processor.terminate() == 0


@on_both_databases
def test_eight_processes_lose_nothing_with_the_broker_down_and_some_killed(
    shared_ns, servers, settings, lane
):
    try:
        servers.kafka.kill()
        children = [
            start_producer(shared_ns, settings, "submit_until_eof", f"{lane}.{index}")
            for index in range(8)
        ]
        stored_ids = [[child.stdout.readline().strip() for _ in range(30)] for child in children]
        for child in children[:3]:
            child.kill()
    finally:
        servers.kafka.start()
    with Outbox(settings) as outbox:
        wait_until(lambda: all(row.sequence > 1 for row in outbox.rows()))
        children[3].kill()
        for index, child in enumerate(children):
            stored_ids[index] += wait_for_producer(child, -signal.SIGKILL if index < 4 else 0)
        assert outbox.count() == 0

    log = deduplicate_ids(read_logged_ids(shared_ns, lane))
    for expected_ids in stored_ids:
        assert [
            operation_id for operation_id in log if operation_id in expected_ids
        ] == expected_ids
