"""Runs `forward` on real Kafka, with receivers that work and receivers that fail."""

import json

import pytest
from standardwebhooks import Webhook

from orderlane import streams
from orderlane.schemas.errors import InputError, OrderlaneError
from orderlane.streams.consumer import subscription
from orderlane.streams.kafka.clients import get_lane_partition
from orderlane.streams.kafka.topics import create_auxiliary_topic
from orderlane.streams.kafka.writer import LogWriter
from orderlane.streams.runtime.metrics import METRICS
from tests.support.command_line import assert_command_fails
from tests.support.decisions import HAPPY_PATH, build_decision, build_decisions, set_courier
from tests.support.deployment import wait_until
from tests.support.fault_injection import delete_records, read_outcome_end_offsets
from tests.support.sinks import (
    SECRET,
    SECRET_VARIABLES,
    Receiver,
    get_expected_ids,
    group_ids_by_lane,
    read_topic_messages,
    run_forward_thread,
    wait_for_sinks,
    write_sinks,
)
from tests.support.subscribers import LANES, build_submit_decisions, read_group_offsets
from tests.support.topic_config import read_config

pytestmark = pytest.mark.single_server


@pytest.fixture(autouse=True)
def secret_variables(monkeypatch):
    for name, value in SECRET_VARIABLES.items():
        monkeypatch.setenv(name, value)


def test_each_sink_gets_its_events_in_order(ns, tmp_path, caplog):
    order = build_decisions(HAPPY_PATH, "paid")
    other_tenant_order = build_decision("F-SUBMIT", "other", tenant="other")
    rejected_decision = build_decision("F-READY", "unknown")
    decisions = [set_courier(), *order, order[0], other_tenant_order, rejected_decision]
    ns.send_and_process([*decisions, *build_submit_decisions(3)])
    topic = f"{ns.name}.events"
    with Receiver() as receiver:
        path = write_sinks(
            tmp_path,
            all={"url": f"{receiver.url}/all"},
            kitchen={"url": f"{receiver.url}/kitchen", "tenant": "default", "merchant": "m"},
            new={"url": f"{receiver.url}/new", "start": "latest", "action": ["F-SUBMIT", "F-REDY"]},
            warehouse={"topic": topic, "partitions": 5, "retention_days": 2},
        )
        with run_forward_thread(ns, path):
            ns.send_and_process(build_decisions(HAPPY_PATH[:2], "new"))
            wait_for_sinks(ns, "all", "kitchen", "new", "warehouse")

    requests = receiver.get_accepted("/all")
    events = [Webhook(SECRET).verify(request.body, request.headers) for request in requests]
    assert group_ids_by_lane(events) == get_expected_ids(ns.read_outcomes())
    assert [request.id for request in requests] == [event["id"] for event in events]
    assert len(events) == len(HAPPY_PATH) + 10
    [new_event] = (request.event for request in receiver.get_accepted("/new"))
    assert (new_event["subject"], new_event["type"]) == ("new", "orderlane.outcome.f-submit")
    assert "sink new: no installed lifecycle has the action F-REDY" in caplog.text
    assert caplog.text.count("no installed lifecycle") == 1

    kitchen_data = [request.event["data"] for request in receiver.get_accepted("/kitchen")]
    assert len(kitchen_data) == len(HAPPY_PATH) + 8
    assert {data["tenant"] for data in kitchen_data} == {"default"}
    postings = [posting for data in kitchen_data for posting in data.get("postings", ())]
    assert {posting["account"] for posting in postings} == {"merchant"}
    assert not {"tip", "delivery_fee", "total", "customer_id"} & set().union(*kitchen_data)

    messages = read_topic_messages(ns, topic)
    bodies = sorted(request.body for request in requests)
    assert sorted(message.value() for message in messages) == bodies
    topic_events = [json.loads(message.value()) for message in messages]
    assert group_ids_by_lane(topic_events) == group_ids_by_lane(events)
    for message, event in zip(messages, topic_events, strict=True):
        lane = event["data"]["lane"]
        assert (message.key(), message.partition()) == (lane.encode(), get_lane_partition(lane, 5))
        assert message.headers() == [("content-type", b"application/cloudevents+json")]
    config = read_config(ns, topic)
    assert (config["retention.ms"], config["compression.type"]) == ("172800000", "gzip")


def test_rejected_events_are_set_aside_up_to_the_limit_and_resent(ns, tmp_path, endpoint, caplog):
    outcomes = ns.send_and_process(build_submit_decisions(5, lanes=LANES[:1]))
    ids = [outcome.idempotency_key for outcome in outcomes]
    rejected_ids = set(ids[:3])

    def list_failed_ids():
        return [event.id for event in streams.list_failed_events(path, settings=ns.settings)]

    with Receiver(lambda request: 422 if request.id in rejected_ids else 200) as receiver:
        keys = {"url": receiver.url, "set_aside_seconds": 0, "max_consecutive_set_aside": 2}
        path = write_sinks(tmp_path, kitchen=keys)
        assert list_failed_ids() == []
        with run_forward_thread(ns, path, metrics_port=endpoint.port):
            wait_until(lambda: "max_consecutive_set_aside is reached" in caplog.text)
            endpoint.wait_for_health("degraded", "sink kitchen: HTTP 422")
            assert (list_failed_ids(), receiver.accepted) == (ids[:2], [])
            rejected_ids.remove(ids[2])
            wait_for_sinks(ns, "kitchen")
            assert [request.id for request in receiver.accepted] == ids[2:]
            counts = endpoint.read_metric("sink_events_total", "result")
            assert counts == {"delivered": 3, "set_aside": 2}
            assert endpoint.read_metric("sink_failures_total", "reason")["422"] >= 3
            assert endpoint.read_total("sink_failing_seconds") == 0
            assert {sample.name for sample in endpoint.fetch_samples()} == {
                f"orderlane_{name}" for name in METRICS if name.startswith(("sink_", "stalled"))
            }

        rejected_ids.remove(ids[0])
        result = ns.run_command("forward", path, "--resend", "all")
        assert result.returncode == 1
        assert "Delivered 1 event." in result.stdout and ids[1] in result.stdout
    first_attempt, resent = receiver.requests[0], receiver.accepted[-1]
    assert (resent.id, resent.body) == (first_attempt.id, first_attempt.body)
    Webhook(SECRET).verify(resent.body, resent.headers)
    with pytest.raises(InputError, match="no failed event has the id"):
        streams.resend_failed_events(path, [ids[0]], settings=ns.settings)
    [event] = streams.discard_failed_events(path, "all", settings=ns.settings)
    assert (event.sink, event.id, event.error) == ("kitchen", ids[1], "HTTP 422")
    assert list_failed_ids() == []


def test_topic_sink_delivers_the_events_before_a_sequence_gap(ns, tmp_path, monkeypatch):
    # No commit may end the batch before the gap.
    monkeypatch.setattr(subscription, "COMMIT_INTERVAL_SECONDS", 3600)
    *outcomes, lost_outcome, _ = ns.send_and_process(build_submit_decisions(5, lanes=LANES[:1]))
    lost_sequence, outcomes_topic = lost_outcome.sequence, ns.settings.outcomes_topic
    messages = [entry for entry in read_topic_messages(ns, outcomes_topic) if not entry.partition()]
    del messages[-2]
    delete_records(ns, outcomes_topic, 0, read_outcome_end_offsets(ns)[0])
    writer = LogWriter(ns.settings, outcomes_topic)
    writer.write(0, [(LANES[0], message.value()) for message in messages])
    assert not writer.drain(60)
    topic = f"{ns.name}.events"
    with pytest.raises(OrderlaneError, match=f"lost outcomes {lost_sequence} to {lost_sequence},"):
        streams.forward(write_sinks(tmp_path, a={"topic": topic}), settings=ns.settings)
    events = [json.loads(message.value()) for message in read_topic_messages(ns, topic)]
    assert [event["id"] for event in events] == [outcome.idempotency_key for outcome in outcomes]
    assert read_group_offsets(ns, "sink.a")[0] == read_outcome_end_offsets(ns)[0] - 1


def test_compacted_topic_stops_only_its_sink(ns, tmp_path, endpoint, caplog):
    outcomes = ns.send_and_process(build_submit_decisions(1))
    topic = f"{ns.name}.events"
    create_auxiliary_topic(ns.cluster, topic, {"cleanup.policy": "compact"})
    with Receiver() as receiver:
        path = write_sinks(tmp_path, a={"topic": topic}, b={"url": receiver.url})
        with (
            pytest.raises(OrderlaneError, match="is compacted"),
            run_forward_thread(ns, path, metrics_port=endpoint.port),
        ):
            endpoint.wait_for_health("stalled", f"sink a: topic {topic} is compacted")
            wait_until(lambda: len(receiver.accepted) == len(outcomes))
    assert len(receiver.accepted) == len(outcomes)
    assert f"sink a stopped: topic {topic} is compacted" in caplog.text
    with pytest.raises(OrderlaneError, match="is compacted"):
        streams.forward(path, sinks=["a"], settings=ns.settings)


def test_missing_secret_is_a_usage_error(empty_ns, tmp_path):
    path = write_sinks(tmp_path, a={"url": "http://127.0.0.1/", "secret_env": "UNSET_SECRET"})
    assert_command_fails(empty_ns.run_command("forward", path), 2, "UNSET_SECRET is not set")
