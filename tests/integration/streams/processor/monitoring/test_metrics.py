"""Covers the /metrics endpoint of `process`."""

import socket
import time
from collections import Counter
from datetime import UTC, datetime, timedelta
from unittest.mock import patch

import psutil
import pytest

from orderlane.schemas.errors import OrderlaneError
from orderlane.streams.processor.publisher import OutcomePublisher
from orderlane.streams.runtime.metrics import METRICS
from tests.support.decisions import (
    MERCHANT_ACTIONS,
    build_decision,
    build_decisions,
    find_lane_for_partition,
)
from tests.support.deployment import wait_until
from tests.support.history import park_decisions
from tests.support.processors import Processor, read_lease_owner_pids
from tests.support.promtool import run_promtool

LANES = find_lane_for_partition(0), find_lane_for_partition(1)


def send_mixed_records(ns):
    """Sends records that produce every status, and returns the record count."""
    decisions = []
    for lane in LANES:
        decisions += (valid_decisions := build_decisions(MERCHANT_ACTIONS, "valid", lane))
        decisions += [
            valid_decisions[0],
            build_decision("F-PICKUP", "valid", lane),
            build_decision("F-CANCEL-C", "valid", lane, expected_version=1),
            build_decision("F-READY", "early", lane, wait_seconds=3600),
        ]
    ns.send(decisions)
    ns.produce(1, [b"noise"])
    return len(decisions) + 1


def assert_counts_match_outcomes(ns, endpoint, record_count):
    ns.wait_until_idle()
    outcomes = Counter(
        (outcome.status, outcome.reason or "", str(outcome.duplicate).lower())
        for outcome in ns.read_outcomes()
    )
    assert {key[0] for key in outcomes} == {
        "applied",
        "rejected",
        "stale",
        "waiting",
        "dead_letter",
    }
    # Each partition begins with its configuration.
    wait_until(
        lambda: endpoint.read_total("batch_records_sum") == record_count + len(ns.partitions)
    )
    assert endpoint.read_metric("outcomes_total", "status", "reason", "duplicate") == outcomes
    assert (
        endpoint.read_total("batch_seconds_count") == endpoint.read_total("batch_records_count") > 0
    )
    assert endpoint.read_total("batch_seconds_sum") > 0


def test_the_counters_match_the_outcomes_and_pass_promtool(ns, endpoint):
    with ns.run_worker_thread(metrics_port=endpoint.port):
        assert_counts_match_outcomes(ns, endpoint, send_mixed_records(ns))
        wait_until(lambda: endpoint.read_metric("dead_letters", "partition") == {"0": 0, "1": 1})
        text, samples = endpoint.fetch_metrics_text(), endpoint.fetch_samples()

    run_promtool("check", "metrics", input=text)
    exported_names = {line.split()[2] for line in text.splitlines() if line.startswith("# TYPE")}
    other_services = "policy_", "subscriber_", "api_", "sink_"
    absent_prefixes = *other_services, "topic_misconfigured", "durability_warning"
    assert exported_names == {
        f"orderlane_{name}" for name in METRICS if not name.startswith(absent_prefixes)
    }
    assert {sample.labels["ns"] for sample in samples} == {ns.name}


def test_metrics_of_several_workers_are_aggregated_on_one_loopback_port(ns, endpoint):
    record_count = send_mixed_records(ns)
    processor = Processor(ns, "--workers", "2", "--partitions", "0-1", *endpoint.flags)

    assert_counts_match_outcomes(ns, endpoint, record_count)
    wait_until(lambda: endpoint.get_reported_partitions() == {"0", "1"})

    assert len(set(read_lease_owner_pids(ns))) == 2
    parent = psutil.Process(processor.pid)
    sockets = [
        connection
        for process in (parent, *parent.children())
        for connection in process.net_connections()
    ]
    listen_addresses = [
        connection.laddr for connection in sockets if connection.status == psutil.CONN_LISTEN
    ]
    assert listen_addresses == [("127.0.0.1", endpoint.port)]
    assert processor.terminate() == 0


def test_lag_is_the_count_and_age_of_unapplied_records(ns, endpoint):
    with ns.run_worker_thread(metrics_port=endpoint.port, lease_seconds=600):
        ns.wait_until_idle()
        with ns.connect() as connection, connection.transaction():
            connection.execute("LOCK fact_rows IN EXCLUSIVE MODE")
            start = time.time()
            ns.send(build_decisions(MERCHANT_ACTIONS[:1], "o", LANES[1]))
            time_between_sends = time.time()
            wait_until(lambda: endpoint.read_metric("lag_seconds", "partition").get("1", 0) > 0.5)
            minimum_lag = time.time() - time_between_sends
            ns.send(build_decisions(MERCHANT_ACTIONS[1:], "o", LANES[1]))
            wait_until(lambda: endpoint.read_metric("lag_records", "partition") == {"0": 0, "1": 4})
            seconds = endpoint.read_metric("lag_seconds", "partition")
            # Kafka timestamps have millisecond precision.
            assert seconds["0"] == 0 and minimum_lag <= seconds["1"] <= time.time() - start + 0.001

        wait_until(
            lambda: endpoint.read_total("lag_records") == endpoint.read_total("lag_seconds") == 0
        )


@pytest.mark.parametrize("skew_seconds", [3600, -3600])
def test_lag_seconds_do_not_depend_on_the_local_clock(ns, endpoint, monkeypatch, skew_seconds):
    read_real_time = time.time
    monkeypatch.setattr(time, "time", lambda: read_real_time() + skew_seconds)
    with ns.run_worker_thread(metrics_port=endpoint.port, lease_seconds=600):
        ns.wait_until_idle()
        with ns.connect() as connection, connection.transaction():
            connection.execute("LOCK fact_rows IN EXCLUSIVE MODE")
            ns.send([build_decision("F-SUBMIT", "o", LANES[1])])
            lag_seconds = wait_until(
                lambda: endpoint.read_metric("lag_seconds", "partition").get("1")
            )

    assert 0 < lag_seconds < 1800


def test_a_due_timer_is_exported_while_no_policies_run(ns, endpoint):
    def read_delays():
        return endpoint.read_metric("timer_overdue_seconds", "partition")

    activate_at = (datetime.now(UTC) + timedelta(seconds=1)).isoformat()
    ns.send([build_decision("F-SCH-CREATE", "o", LANES[1], activate_at=activate_at)])
    with ns.run_worker_thread(metrics_port=endpoint.port):
        wait_until(lambda: read_delays().get("1"))
        assert read_delays()["0"] == 0

        ns.send([build_decision("F-SCH-ACT", "o", LANES[1])])
        wait_until(lambda: read_delays() == {"0": 0, "1": 0})


def test_the_outbox_and_the_pending_operations_are_counted_by_partition(ns, endpoint):
    ns.send_and_process([build_decision("F-SUBMIT", "broken", LANES[0])])
    park_decisions(ns, [build_decision("F-MERCHANT-ACCEPT", "broken", LANES[0])])
    ns.send([build_decision("F-READY", name, LANES[1], wait_seconds=3600) for name in "ab"])

    with (
        patch.object(OutcomePublisher, "publish"),
        ns.run_worker_thread(metrics_port=endpoint.port),
    ):
        wait_until(lambda: endpoint.read_metric("outbox_outcomes", "partition") == {"0": 0, "1": 2})
        pending_counts = endpoint.read_metric("pending_operations", "partition", "status")

    assert +Counter(pending_counts) == {("0", "parked"): 1, ("1", "waiting"): 2}


@pytest.mark.slow
def test_the_series_of_a_reassigned_partition_move_to_its_new_owner(ns, endpoints):
    own_endpoint, peer_endpoint = next(endpoints), next(endpoints)
    with ns.run_worker_thread(partitions=None, metrics_port=own_endpoint.port):
        wait_until(lambda: own_endpoint.get_reported_partitions() == {"0", "1"})

        peer = Processor(ns, *peer_endpoint.flags)
        wait_until(lambda: peer.pid in read_lease_owner_pids(ns))
        moved_partition = str(read_lease_owner_pids(ns).index(peer.pid))
        wait_until(lambda: own_endpoint.get_reported_partitions() == {"0", "1"} - {moved_partition})
        wait_until(lambda: peer_endpoint.get_reported_partitions() == {moved_partition})

        assert own_endpoint.read_total("partitions") == peer_endpoint.read_total("partitions") == 2
        assert peer.terminate() == 0


def test_a_port_in_use_is_reported_before_processing_starts(ns):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        with pytest.raises(
            OrderlaneError, match=f"{port}: Address already in use; set a different"
        ):
            ns.process(metrics_port=port)

    assert ns.read_outcomes(control=True) == []
