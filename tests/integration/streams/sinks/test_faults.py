"""Checks that `forward` loses and reorders no event when a receiver, Kafka or the process fails."""

import json
import shutil
import signal
import time
from dataclasses import replace

import pytest

from orderlane import streams
from orderlane.compose.kafka import Kafka
from orderlane.schemas.errors import OrderlaneError
from orderlane.streams.kafka.cluster import Cluster
from tests.support.deployment import wait_until
from tests.support.fault_injection import delete_records, read_outcome_end_offsets
from tests.support.sinks import (
    SECRET,
    Receiver,
    build_response,
    get_expected_ids,
    group_ids_by_lane,
    read_topic_messages,
    run_forward_thread,
    start_forward_process,
    wait_for_sinks,
    write_sinks,
)
from tests.support.subscribers import LANES, build_submit_decisions, read_group_offsets
from tests.support.topic_config import alter_config

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def secret_variable(monkeypatch):
    monkeypatch.setenv("SINK_SECRET", SECRET)


@pytest.fixture
def private_broker(empty_ns, tmp_path):
    broker = Kafka(tmp_path / "home", {})
    try:
        empty_ns.settings = replace(empty_ns.settings, kafka=broker.start())
        empty_ns.cluster = Cluster(empty_ns.settings)
        empty_ns.init()
        yield broker
    finally:
        broker.kill()
        shutil.rmtree(broker.home, ignore_errors=True)


def assert_received_all(ns, requests):
    events = (request.event for request in requests)
    assert group_ids_by_lane(events) == get_expected_ids(ns.read_outcomes())


def assert_topic_has_all(ns, topic):
    events = (json.loads(message.value()) for message in read_topic_messages(ns, topic))
    assert group_ids_by_lane(events) == get_expected_ids(ns.read_outcomes())


def test_hanging_receiver_blocks_no_other_sink_and_no_shutdown(ns, tmp_path, endpoint):
    ns.send_and_process(build_submit_decisions(5))
    log_path = tmp_path / "log"
    with Receiver() as healthy, Receiver(lambda _: hanging.hang()) as hanging:
        url = hanging.url.replace("://", "://user:hunter2@") + "/hunter2"
        sinks = {"slow": {"url": url, "timeout_seconds": 120}, "healthy": {"url": healthy.url}}
        path = write_sinks(tmp_path, **sinks)
        with log_path.open("w") as log:
            flags = *endpoint.flags, "--log-format", "json"
            child = start_forward_process(ns, path, *flags, stderr=log)
        wait_until(lambda: hanging.requests)
        ns.send_and_process(build_submit_decisions(5, "later"))
        wait_for_sinks(ns, "healthy")
        assert_received_all(ns, healthy.accepted)
        lag = {"slow": sum(read_outcome_end_offsets(ns).values()), "healthy": 0}
        wait_until(lambda: endpoint.read_metric("sink_lag_records", "sink") == lag)
        wait_until(lambda: endpoint.read_metric("sink_lag_seconds", "sink")["slow"] > 0)
        child.send_signal(signal.SIGTERM)
        assert child.wait(90) == 0  # A shutdown that times out exits with status 1.

        hanging.respond = lambda _: 200
        with run_forward_thread(ns, path):
            wait_for_sinks(ns, "slow", "healthy")
    assert_received_all(ns, hanging.accepted)
    assert len(healthy.requests) == 20
    messages = [json.loads(line)["message"] for line in log_path.read_text().splitlines()]
    assert "forwarding to 2 sinks: slow, healthy" in messages
    assert not any("hunter2" in message or SECRET[6:] in message for message in messages)


def test_failing_receiver_gets_every_event_after_its_outage(ns, tmp_path):
    ns.send_and_process(build_submit_decisions(5))
    request_times = []

    def respond(_):
        request_times.append(time.monotonic())
        if len(request_times) == 1:
            return build_response(429, "retry-after: 3")
        return 503 if len(request_times) < 5 else 200

    with Receiver(respond) as receiver:
        path = write_sinks(tmp_path, a={"url": receiver.url, "set_aside_seconds": 0})
        with run_forward_thread(ns, path):
            wait_for_sinks(ns, "a")
    assert request_times[1] - request_times[0] >= 3
    assert_received_all(ns, receiver.accepted)
    assert streams.list_failed_events(path, settings=ns.settings) == []


def test_event_that_times_out_is_set_aside_after_retries(ns, tmp_path):
    outcomes = ns.send_and_process(build_submit_decisions(3, lanes=LANES[:1]))
    first_id, *other_ids = (outcome.idempotency_key for outcome in outcomes)
    with Receiver(lambda request: receiver.hang() if request.id == first_id else 200) as receiver:
        keys = {"url": receiver.url, "timeout_seconds": 2, "set_aside_seconds": 1}
        path = write_sinks(tmp_path, a=keys)
        with run_forward_thread(ns, path):
            wait_for_sinks(ns, "a")
    assert [request.id for request in receiver.requests] == [first_id, first_id, *other_ids]
    [event] = json.loads(ns.run_command("forward", path, "--list-failed", "--json").stdout)
    assert (event["id"], event["error"]) == (first_id, "no response within 2 s")


def test_kill_in_mid_delivery_loses_no_event(ns, tmp_path):
    ns.send_and_process(build_submit_decisions(200))
    topic = f"{ns.name}.events"
    with Receiver(lambda _: receiver.hang() if len(receiver.requests) == 150 else 200) as receiver:
        path = write_sinks(tmp_path, hook={"url": receiver.url}, warehouse={"topic": topic})
        child = start_forward_process(ns, path)
        wait_until(lambda: len(receiver.requests) >= 150)
        child.kill()
        child.wait()
        with run_forward_thread(ns, path):
            wait_for_sinks(ns, "hook", "warehouse")
    assert_received_all(ns, receiver.accepted)
    assert_topic_has_all(ns, topic)


def test_two_replicas_deliver_each_partition_in_order(ns, tmp_path):
    ns.send_and_process(build_submit_decisions(300))
    topic, is_throttled = f"{ns.name}.events", True

    def respond(_):
        if is_throttled:  # Keep a backlog during both rebalances.
            time.sleep(0.2)
        return 200

    def run_replica(name):
        hook = {"url": f"{receiver.url}/{name}"}
        return run_forward_thread(ns, write_sinks(tmp_path, hook=hook, warehouse={"topic": topic}))

    with Receiver(respond) as receiver, run_replica("first"):
        wait_until(lambda: receiver.get_accepted("/first"))
        with run_replica("second"):
            wait_until(lambda: receiver.get_accepted("/second"))
            ns.send_and_process(build_submit_decisions(20, "later"))
            first_count = len(receiver.get_accepted("/first"))
            wait_until(lambda: len(receiver.get_accepted("/first")) > first_count)
        is_throttled = False
        wait_for_sinks(ns, "hook", "warehouse")
    assert_received_all(ns, receiver.accepted)
    assert_topic_has_all(ns, topic)


def test_position_does_not_pass_records_that_kafka_rejects(ns, tmp_path, endpoint):
    topic = f"{ns.name}.events"
    path = write_sinks(tmp_path, warehouse={"topic": topic})
    with run_forward_thread(ns, path, metrics_port=endpoint.port):
        alter_config(ns, topic, "max.message.bytes", "100")
        ns.send_and_process(build_submit_decisions(20, lanes=LANES[:1]))
        endpoint.wait_for_health("degraded", "Kafka rejected a record")
    first_event_offset = next(o.sequence for o in ns.read_outcomes()) - 1
    assert read_group_offsets(ns, "sink.warehouse")[0] <= first_event_offset
    with run_forward_thread(ns, path, metrics_port=endpoint.port):
        endpoint.wait_for_health("degraded", "Kafka rejected a record")
        alter_config(ns, topic, "max.message.bytes", "1048588")
        wait_for_sinks(ns, "warehouse")
    assert_topic_has_all(ns, topic)


def test_sink_that_lost_outcomes_stops_alone(ns, tmp_path, endpoint):
    with Receiver() as receiver:
        keys = {"url": receiver.url, "start": "latest"}
        path = write_sinks(tmp_path, old=keys, new=keys)
        with run_forward_thread(ns, path, sinks=["old"]):
            pass
        ns.send_and_process(build_submit_decisions(2))
        delete_records(ns, ns.settings.outcomes_topic, 0, read_outcome_end_offsets(ns)[0] - 1)
        with (
            pytest.raises(OrderlaneError, match="deleted before this group handled them"),
            run_forward_thread(ns, path, metrics_port=endpoint.port),
        ):
            endpoint.wait_for_health("stalled", "deleted before")
            ns.send(build_submit_decisions(1, "later", LANES[1:]))
            ns.process(partitions=[1])
            wait_until(lambda: "later0" in (r.event["subject"] for r in receiver.accepted))


def test_kafka_outage_loses_no_event(empty_ns, private_broker, tmp_path, endpoint):
    ns, topic = empty_ns, f"{empty_ns.name}.events"
    first_id = ns.send_and_process(build_submit_decisions(20))[0].idempotency_key

    def respond(request):
        if request.id != first_id:
            return 200
        # The first rejection cannot be stored, so the event must be attempted again.
        if sum(earlier.id == first_id for earlier in receiver.requests) == 1:
            private_broker.kill()
        return 400

    with Receiver(respond) as receiver:
        hook = {"url": receiver.url, "set_aside_seconds": 0}
        path = write_sinks(tmp_path, hook=hook, warehouse={"topic": topic})
        with (log_path := tmp_path / "log").open("w") as log:
            child = start_forward_process(ns, path, *endpoint.flags, stderr=log)
        wait_until(lambda: "cannot set it aside" in log_path.read_text())
        endpoint.wait_for_health("stalled", "Kafka")
        private_broker.start()
        ns.cluster = Cluster(ns.settings)
        ns.send_and_process(build_submit_decisions(20, "later"))
        wait_for_sinks(ns, "hook", "warehouse")
        endpoint.wait_for_health("idle")
    assert child.poll() is None
    assert_received_all(ns, receiver.requests)
    assert_topic_has_all(ns, topic)
    failed_events = streams.list_failed_events(path, settings=ns.settings)
    assert [event.id for event in failed_events] == [first_id]
