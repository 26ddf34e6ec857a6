"""Kafka transactions leave offset gaps, and an open transaction blocks the records after it."""

import time

import pytest
from confluent_kafka import Producer

from orderlane import streams
from orderlane.cli.console import health_messages
from tests.support.command_line import run_cli_commands
from tests.support.console import parse_html_table, run_console_server
from tests.support.decisions import build_decision
from tests.support.deployment import wait_until
from tests.support.fault_injection import (
    drop_namespace_schema,
    read_outcome_end_offsets,
    read_projected_rows,
)
from tests.support.history import JSON_HEADERS, encode_as_json
from tests.support.monitoring import Endpoint
from tests.support.subscribers import LANES, Subscriber, sort_by_partition

LANE = LANES[0]


@pytest.fixture
def open_transaction(ns):
    """Returns a function that opens a transaction with one order and returns its producer."""
    producer = Producer({"bootstrap.servers": ns.settings.kafka, "transactional.id": ns.name})
    producer.init_transactions(60)

    def begin_transaction(order_id):
        producer.begin_transaction()
        [value] = encode_as_json(build_decision("F-SUBMIT", order_id, LANE))
        producer.produce(ns.settings.decisions_topic, value, LANE, 0, headers=JSON_HEADERS)
        assert producer.flush(60) == 0
        return producer

    return begin_transaction


def read_tail(ns):
    return list(streams.tail(start="earliest", follow=False, settings=ns.settings))


def test_receipts_subscribers_and_tail_read_only_committed_records(ns, open_transaction, tmp_path):
    with (
        ns.run_worker_thread(),
        Subscriber(ns) as subscriber,
        streams.Client(ns.settings, outbox=f"sqlite:///{tmp_path}/outbox") as client,
    ):
        open_transaction("aborted").abort_transaction(60)
        open_transaction("committed").commit_transaction(60)
        assert (
            client.submit(build_decision("F-SUBMIT", "after", LANE)).outcome(90).order_id == "after"
        )

        producer = open_transaction("open")
        blocked_receipt = client.submit(build_decision("F-SUBMIT", "held", LANE))
        blocked_receipt.sent(90)
        assert (
            client.submit(build_decision("F-SUBMIT", "free", LANES[1])).outcome(90).order_id
            == "free"
        )
        with pytest.raises(streams.NotKnownYet):
            blocked_receipt.outcome(0.2)
        assert {outcome.order_id for outcome in read_tail(ns)} == {"committed", "after", "free"}

        producer.abort_transaction(60)
        assert blocked_receipt.outcome(90).order_id == "held"
        names = ["committed", "after", "held", "free"]
        assert [
            outcome.order_id for outcome in sort_by_partition(subscriber.wait_until_caught_up())
        ] == names
        assert {outcome.order_id for outcome in read_tail(ns)} == set(names)


@pytest.mark.slow
def test_admin_commands_complete_and_report_an_open_transaction(ns, open_transaction):
    open_transaction("committed").commit_transaction(60)
    producer = open_transaction("open")
    wait_until(lambda: ns.get_status()[0].held_back == 1)
    ns.process()

    status, verify_result = run_cli_commands(ns, [("status",), ("verify", "--ready")])
    assert (status.returncode, verify_result.returncode) == (0, 1)
    for result in status, verify_result:
        assert "open transaction" in result.stdout + result.stderr
    ns.assert_consistent()
    assert streams.rebuild(settings=ns.settings).differences == []
    assert list(streams.dead_letters(settings=ns.settings)) == []

    producer.abort_transaction(60)
    wait_until(lambda: not ns.get_status()[0].held_back)
    ns.process()
    assert streams.rebuild(settings=ns.settings).differences == []
    state_before = read_projected_rows(ns), read_outcome_end_offsets(ns)
    drop_namespace_schema(ns)
    ns.init()
    ns.process()
    assert (read_projected_rows(ns), read_outcome_end_offsets(ns)) == state_before


def test_an_open_transaction_is_reported_with_its_age_and_its_records(
    ns, open_transaction, tmp_path, monkeypatch
):
    endpoint = Endpoint(tmp_path / "port")
    monkeypatch.setattr(health_messages, "HELD_BACK_SECONDS", 3600)
    with ns.run_worker_thread(metrics_port=endpoint.port), run_console_server(ns) as console:
        open_transaction("committed").commit_transaction(60)
        time.sleep(2)  # The age must not be measured from an earlier record.
        earliest_time = time.monotonic()
        producer = open_transaction("open")
        latest_time = time.monotonic()
        ns.send([build_decision("F-SUBMIT", "held", LANE)])

        # Below the threshold, the console shows the records and is still healthy.
        wait_until(
            lambda: (
                [row[-1] for row in parse_html_table(console.fetch_page("/"), "Partitions")]
                == ["2", "0"]
            )
        )
        console.wait_for_text("Healthy")

        wait_until(lambda: endpoint.read_metric("held_back_seconds", "partition").get("0", 0) >= 3)
        assert endpoint.read_metric("held_back_records", "partition") == {"0": 2, "1": 0}
        ns.send(
            [build_decision("F-SUBMIT", "newer", LANE)]
        )  # The age must not be measured from this record.
        minimum = time.monotonic() - latest_time - 1
        assert minimum <= ns.get_status()[0].held_back_seconds <= time.monotonic() - earliest_time
        monkeypatch.setattr(health_messages, "HELD_BACK_SECONDS", 3)
        assert "Healthy" not in console.wait_for_text("has held back 3 records on partition 0 for")

        producer.commit_transaction(60)
        wait_until(lambda: endpoint.read_metric("held_back_seconds") == {(): 0})
        console.wait_for_text("Healthy")
