"""Covers the /healthz endpoint of `process`."""

import time
from contextlib import contextmanager
from dataclasses import replace
from threading import Event
from unittest.mock import patch

import psutil
import pytest

from orderlane import streams
from orderlane.projector.storage.database import Database
from orderlane.streams.processor import monitor, partition_status
from orderlane.streams.processor.monitor import WorkerReport
from orderlane.streams.processor.publisher import OutcomePublisher
from tests.support.decisions import build_decision, find_lane_for_partition
from tests.support.deployment import wait_until
from tests.support.fault_injection import delete_records
from tests.support.monitoring import create_revocable_role
from tests.support.processors import Processor, read_lease_owner_pids


@pytest.fixture
def short_stall_timeout(monkeypatch):
    for module in partition_status, monitor:
        monkeypatch.setattr(module, "STALL_SECONDS", 1)


@contextmanager
def lock_table(ns, table, mode):
    with ns.connect() as connection, connection.transaction():
        connection.execute(f"LOCK {table} IN {mode} MODE")
        yield


def test_a_backlog_without_progress_is_stalled_and_no_backlog_is_idle(ns, endpoint, monkeypatch):
    with ns.run_worker_thread(metrics_port=endpoint.port, lease_seconds=600):
        ns.wait_until_idle()
        endpoint.wait_for_health("idle")
        with lock_table(ns, "fact_rows", "EXCLUSIVE"):
            ns.send([build_decision("F-SUBMIT", lane=find_lane_for_partition(1))])
            endpoint.wait_for_health("working")
            monkeypatch.setattr(partition_status, "STALL_SECONDS", 0.2)
            endpoint.wait_for_health("stalled", "partition 1 has a backlog and makes no progress")
            assert endpoint.read_total("stalled") == 1
        endpoint.wait_for_health("idle")
        assert endpoint.read_total("stalled") == 0


def test_unpublished_outcomes_are_a_stall_although_decisions_are_applied(ns, monkeypatch):
    monkeypatch.setattr(partition_status, "STALL_SECONDS", 0)
    with Database(ns.settings.get_database_url(), ns.name) as database, ns.run_worker_thread():
        ns.wait_until_idle()
        detector, stalled_partitions = partition_status.StallDetector(database), []
        with patch.object(OutcomePublisher, "drain", return_value=False):
            for count in 1, 2:
                ns.send([build_decision("F-SUBMIT", f"o-{count}", find_lane_for_partition(1))])
                wait_until(lambda count=count: ns.get_status()[1].outbox == count)
                stalled_partitions.append(detector.find_stalled_partitions(ns.get_status()))
    assert stalled_partitions == [[], [1]]


@pytest.mark.single_server
def test_an_unreachable_database_is_a_stall_even_without_a_backlog(ns, endpoint):
    with create_revocable_role(ns) as (url, revoke_access):
        settings = replace(ns.settings, database=url)
        with ns.run_worker_thread(metrics_port=endpoint.port, settings=settings, lease_seconds=1):
            wait_until(lambda: endpoint.get_reported_partitions() == {"0", "1"})
            with revoke_access():
                endpoint.wait_for_health("stalled", "PostgreSQL")
                wait_until(lambda: endpoint.read_total("retries_total"))
                wait_until(lambda: not endpoint.get_reported_partitions())
            endpoint.wait_for_health("idle")
            wait_until(lambda: endpoint.get_reported_partitions() == {"0", "1"})


def test_a_blocked_status_poll_is_a_stall_and_exports_no_stale_gauges(
    ns, endpoint, short_stall_timeout, monkeypatch
):
    unblock_event, read_statuses = Event(), monitor.read_partition_statuses
    with ns.run_worker_thread(metrics_port=endpoint.port):
        wait_until(endpoint.get_reported_partitions)
        monkeypatch.setattr(
            monitor,
            "read_partition_statuses",
            lambda *arguments, **options: (
                unblock_event.wait(90) and read_statuses(*arguments, **options)
            ),
        )
        wait_until(lambda: not endpoint.get_reported_partitions())
        endpoint.wait_for_health("stalled", "has not responded")
        unblock_event.set()
        endpoint.wait_for_health("idle")


@pytest.mark.slow
def test_one_suspended_worker_of_two_is_a_stall(ns, endpoint, short_stall_timeout):
    with ns.run_worker_thread(workers=2, metrics_port=endpoint.port):
        wait_until(lambda: None not in read_lease_owner_pids(ns))
        endpoint.wait_for_health("idle")
        worker = psutil.Process(read_lease_owner_pids(ns)[0])
        worker.suspend()
        try:
            time.sleep(monitor.STALL_SECONDS + 0.2)
            endpoint.wait_for_health("stalled", "has not responded")
        finally:
            worker.resume()
        endpoint.wait_for_health("idle")


def test_health_is_starting_until_every_worker_has_reported(ns, endpoint):
    health_monitor = monitor.Monitor(ns.settings, worker_count=2)
    with health_monitor.serve_metrics("127.0.0.1", endpoint.port):
        health_monitor.record_report(WorkerReport("first", [], [], []))
        wait_until(lambda: endpoint.read_metric("partitions"))
        endpoint.wait_for_health("starting")
        health_monitor.record_report(WorkerReport("second", [], [], []))
        endpoint.wait_for_health("idle")


def test_a_standby_process_is_stalled_while_a_backlog_has_no_owner(ns, endpoint, monkeypatch):
    monkeypatch.setattr(partition_status, "STALL_SECONDS", 0)
    health_monitor = monitor.Monitor(ns.settings, worker_count=1)
    health_monitor.record_report(WorkerReport("standby", [], [], []))
    with health_monitor.serve_metrics("127.0.0.1", endpoint.port):
        endpoint.wait_for_health("stalled", "has a backlog and has no owner")


def test_a_halted_partition_is_a_stall_until_it_is_skipped(ns, endpoint):
    ns.process()
    ns.send([build_decision("F-SUBMIT", name, find_lane_for_partition(1)) for name in "ab"])
    delete_records(ns, ns.settings.decisions_topic, 1, 2)

    with ns.run_worker_thread(metrics_port=endpoint.port):
        endpoint.wait_for_health("stalled", "partition 1 is halted")
        assert endpoint.read_metric("halted", "partition") == {"0": 0, "1": 1}
        assert endpoint.read_metric("lag_seconds", "partition") == {"0": 0}

        streams.skip(1, confirm=lambda *_: True, settings=ns.settings)
        ns.wait_until_idle()
        endpoint.wait_for_health("idle")
        assert endpoint.read_total("halted") == 0


@pytest.mark.slow
def test_a_long_lock_is_one_continuous_stall_at_the_default_intervals(ns, endpoint):
    processor = Processor(ns, *endpoint.flags)
    ns.wait_until_idle()
    endpoint.wait_for_health("idle")

    with lock_table(ns, "partitions", "ACCESS EXCLUSIVE"):
        endpoint.wait_for_health("stalled", "lock timeout")
        while endpoint.read_total("retries_total") < 3:
            assert endpoint.get("/healthz").status == 503
            time.sleep(0.1)

    endpoint.wait_for_health("idle")
    assert processor.terminate() == 0
