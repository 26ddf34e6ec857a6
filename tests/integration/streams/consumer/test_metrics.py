"""A subscriber whose handler keeps failing is reported by its metrics and its health check."""

from threading import Event

import pytest

from orderlane.streams.runtime import metrics, timeouts
from tests.support.monitoring import Endpoint
from tests.support.subscribers import Subscriber, build_submit_decisions

pytestmark = pytest.mark.single_server


def test_a_handler_that_always_raises_is_reported_until_it_succeeds(ns, tmp_path, monkeypatch):
    monkeypatch.setattr(metrics, "STALL_SECONDS", 0.5)
    monkeypatch.setattr(timeouts, "MAX_BACKOFF_DELAY_SECONDS", 0.1)
    ns.send_and_process(build_submit_decisions(1))
    endpoint, recovery_event = Endpoint(tmp_path / "ports"), Event()

    def handler(outcome):
        if outcome.partition == 1 and not recovery_event.is_set():
            raise ConnectionError

    def read_blocked_seconds():
        return endpoint.read_metric("subscriber_blocked_seconds", "partition")

    with Subscriber(ns, handler, metrics_port=endpoint.port) as subscriber:
        subscriber.wait_until(lambda: subscriber.calls and read_blocked_seconds().get("1", 0) > 0.5)
        assert read_blocked_seconds()["0"] == 0
        assert endpoint.read_metric("subscriber_calls_total", "result")["raised"] >= 1
        assert endpoint.read_metric("stalled", "ns") == {ns.name: 1}
        recovery_event.set()
        subscriber.wait_until_caught_up()
        assert endpoint.read_metric("subscriber_calls_total", "result")["returned"] == 2
        assert endpoint.read_metric("stalled", "ns") == {ns.name: 0}
