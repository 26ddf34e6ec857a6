"""Covers the /metrics and /healthz endpoints of `policies`."""

import socket
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from threading import Event

import psutil
import pytest

from orderlane import streams
from orderlane.schemas.errors import OrderlaneError
from orderlane.streams.policies import monitor
from orderlane.streams.runtime.metrics import METRICS
from tests.support.decisions import find_lane_for_partition
from tests.support.deployment import wait_until
from tests.support.monitoring import create_revocable_role
from tests.support.policies.workers import Worker
from tests.support.policies.workload import build_policy_workload, is_workload_complete
from tests.support.promtool import run_promtool


@contextmanager
def run_policies(settings, port, **options):
    stop = Event()
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(
            lambda: streams.Policies(settings=settings, **options).run(stop, metrics_port=port)
        )
        try:
            yield
        finally:
            stop.set()
            future.result()


@pytest.mark.slow
def test_counters_match_sent_decisions_and_missing_processor_reports_stalled(
    ns, endpoint, monkeypatch
):
    ns.send(build_policy_workload("a", find_lane_for_partition(1)))
    with run_policies(ns.settings, endpoint.port, timers=True, dispatch=True, settle=True):
        wait_until(
            lambda: len(endpoint.read_metric("policy_lag_seconds", "policy", "partition")) == 6
        )
        with monkeypatch.context() as patch:
            patch.setattr(monitor, "STALL_SECONDS", 1.5)
            endpoint.wait_for_health("stalled", "is waiting for a processor")
            assert (
                max(endpoint.read_metric("policy_lag_seconds", "policy", "partition").values())
                > 1.5
            )

        monkeypatch.setattr(monitor, "BUSY_SECONDS", 600)
        with ns.run_worker_thread():
            wait_until(lambda: is_workload_complete(ns, 3))
            endpoint.wait_for_health("working")
            monkeypatch.setattr(monitor, "BUSY_SECONDS", 0)
            endpoint.wait_for_health("idle")
            ns.wait_until_idle()
        sent_counts = Counter(
            outcome.action
            for outcome in ns.read_outcomes()
            if outcome.operation_id.startswith("policy:")
        )
        assert set(sent_counts) == {"F-SCH-ACT", "ALLOCATE", "F-ASSIGN", "F-SETTLE"}
        wait_until(lambda: endpoint.read_metric("policy_decisions_total", "action") == sent_counts)
        text, sockets = endpoint.fetch_metrics_text(), psutil.Process().net_connections()

    run_promtool("check", "metrics", input=text)
    metric_names = {line.split()[2] for line in text.splitlines() if line.startswith("# TYPE")}
    assert metric_names == {
        f"orderlane_{name}" for name in METRICS if name.startswith(("policy_", "stalled"))
    }
    assert {
        connection.laddr.ip for connection in sockets if connection.laddr.port == endpoint.port
    } == {"127.0.0.1"}


def test_unreachable_database_reports_stalled_without_stale_gauges(ns, endpoint):
    ns.process()
    with (
        create_revocable_role(ns) as (url, revoke_access),
        run_policies(replace(ns.settings, database=url), endpoint.port, timers=True),
    ):
        wait_until(endpoint.get_reported_partitions)
        with revoke_access():
            endpoint.wait_for_health("stalled", "timers: PostgreSQL")
            assert not endpoint.get_reported_partitions()
        endpoint.wait_for_health("idle")


def test_port_in_use_error_names_the_port(ns):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        expect_error = pytest.raises(OrderlaneError, match=f"{port}: Address already in use")
        with expect_error, run_policies(ns.settings, port, timers=True):
            pass


@pytest.mark.slow
def test_partition_series_move_to_new_owner_after_rebalance(ns, endpoints, tmp_path):
    ns.process()
    own_endpoint, peer_endpoint = next(endpoints), next(endpoints)
    Worker(ns, tmp_path / "first", "--timers", *own_endpoint.flags)
    wait_until(lambda: own_endpoint.get_reported_partitions() == {"0", "1"})

    peer = Worker(ns, tmp_path / "second", "--timers", *peer_endpoint.flags)

    [moved_partition] = map(str, wait_until(lambda: peer.partitions))
    wait_until(lambda: own_endpoint.get_reported_partitions() == {"0", "1"} - {moved_partition})
    wait_until(lambda: peer_endpoint.get_reported_partitions() == {moved_partition})
