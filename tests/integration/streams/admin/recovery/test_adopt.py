"""A topic whose id differs from the stored one halts processing until `adopt` is run."""

import dataclasses
import json
import shutil

import pytest

from orderlane import streams
from orderlane.compose.stack import LocalStack
from orderlane.schemas.errors import OrderlaneError
from orderlane.schemas.outcome import CONTROL, decode_outcome
from orderlane.streams.kafka.cluster import Cluster
from orderlane.streams.kafka.topics import create_missing_topics
from tests.support.decisions import MERCHANT_ACTIONS, build_decision, build_decisions
from tests.support.deployment import wait_until
from tests.support.fault_injection import (
    commit_without_publishing,
    delete_topic,
    read_projected_rows,
    read_stored_halts,
    recreate_topic,
)
from tests.support.history import HOUR, JSON_HEADERS, LANES, encode_as_json

LANE = LANES[0]
UNCHECKED_FACTS_MESSAGE = "the facts before generation 1 came from a replaced log"


def run_adopt(ns, is_confirmed=True):
    return streams.adopt(confirm=lambda plan: is_confirmed, settings=ns.settings)


def read_outcome_summaries(ns):
    """Returns (action, status, duplicate) per sequence number, which need not start at 1."""
    ns.cluster = Cluster(ns.settings)  # The old client may have cached the topic as deleted.
    outcomes = {
        outcome.sequence: outcome for outcome in map(decode_outcome, ns.read_outcome_values(0))
    }
    return [
        (outcome.action, outcome.status, outcome.duplicate)
        for outcome in outcomes.values()
        if outcome.status != CONTROL
    ]


def assert_available_history_valid(ns, *unchecked_ranges):
    assert streams.verify(settings=ns.settings).findings == []
    replay = streams.replay(settings=ns.settings)
    assert replay.findings == []
    assert [finding.problem for finding in replay.unchecked if finding.partition == 0] == [
        *unchecked_ranges
    ]
    with pytest.raises(OrderlaneError, match=r"logs are incomplete.*adopt"):
        streams.rebuild(settings=ns.settings)


@pytest.mark.slow
def test_a_recreated_topic_with_a_higher_end_offset_is_detected_at_startup(ns):
    decisions = build_decisions(MERCHANT_ACTIONS, lane=LANE)
    ns.send_and_process(decisions[:2])
    rows = read_projected_rows(ns)
    recreate_topic(ns, ns.settings.decisions_topic)
    ns.produce(0, encode_as_json(*decisions), LANE, JSON_HEADERS)

    result = ns.run_command("process", "--until-idle")
    assert result.returncode == 1
    assert "was deleted and recreated. If this is intended, run `orderlane adopt`" in result.stderr
    assert all("recreated" in partition.halt for partition in ns.get_status())
    for command in streams.init, streams.replay, streams.rebuild:
        with pytest.raises(OrderlaneError, match="recreated"):
            command(settings=ns.settings)
    with pytest.raises(OrderlaneError, match="recreated"):
        streams.skip(0, confirm=lambda plan: True, settings=ns.settings)
    assert ns.run_command("adopt").returncode == 1
    assert run_adopt(ns, is_confirmed=False) == []
    assert (read_projected_rows(ns), ns.execute_sql("SELECT * FROM interventions")) == (rows, [])

    adopt_result = ns.run_command("adopt", "--yes", "--json")
    assert [entry["kafka_partition"] for entry in json.loads(adopt_result.stdout)] == [0, 1]
    assert (
        ns.execute_sql("SELECT command, decisions_replaced FROM interventions")
        == [("adopt", True)] * 2
    )
    ns.process()

    assert read_outcome_summaries(ns)[2:] == [
        (action, "applied", action in MERCHANT_ACTIONS[:2]) for action in MERCHANT_ACTIONS
    ]
    assert ns.execute_sql("SELECT state, version FROM orders") == [("ready", 4)]
    assert_available_history_valid(ns, UNCHECKED_FACTS_MESSAGE)
    with pytest.raises(OrderlaneError, match="no new topic to adopt"):
        run_adopt(ns)


def test_a_running_processor_halts_on_a_recreated_topic_and_continues_after_adopt(ns):
    decisions = build_decisions(MERCHANT_ACTIONS[:3], lane=LANE)
    with ns.run_worker_thread(lease_seconds=2):
        ns.send([build_decision("F-READY", lane=LANE, wait_seconds=HOUR), decisions[0]])
        ns.wait_until_idle()
        recreate_topic(ns, ns.settings.decisions_topic)
        ns.produce(
            0,
            encode_as_json(*decisions, build_decision("F-SUBMIT", "new", LANE)),
            LANE,
            JSON_HEADERS,
        )
        wait_until(lambda: len(read_stored_halts(ns)) == 2)
        assert ns.execute_sql("SELECT order_id, version FROM orders") == [("o", 1)]

        run_adopt(ns)
        ns.wait_until_idle()

    assert ns.execute_sql("SELECT order_id, version FROM orders ORDER BY 1") == [
        ("new", 1),
        ("o", 4),
    ]
    assert_available_history_valid(ns, UNCHECKED_FACTS_MESSAGE)


@pytest.mark.slow
def test_a_recreated_outcomes_topic_receives_the_outbox_and_later_outcomes(ns):
    decisions = build_decisions(MERCHANT_ACTIONS, lane=LANE)
    ns.send_and_process(decisions[:1])
    ns.send(decisions[1:2])
    commit_without_publishing(ns)
    recreate_topic(ns, ns.settings.outcomes_topic)
    ns.send(decisions[2:3])
    with pytest.raises(OrderlaneError, match="outcomes was deleted and recreated"):
        ns.process()
    assert read_outcome_summaries(ns) == []

    run_adopt(ns)
    ns.process()
    ns.send(decisions[3:])
    ns.process()

    assert read_outcome_summaries(ns) == [
        (action, "applied", False) for action in MERCHANT_ACTIONS[1:]
    ]
    assert_available_history_valid(ns, "outcomes 1 to 2 were on a replaced log")


def test_an_outcomes_topic_deleted_during_processing_is_recreated_only_by_adopt(ns):
    decisions = build_decisions(MERCHANT_ACTIONS[:2], lane=LANE)
    with ns.run_worker_thread(lease_seconds=2):
        ns.send(decisions[:1])
        ns.wait_until_idle()
        delete_topic(ns, ns.settings.outcomes_topic)
        ns.produce(0, encode_as_json(decisions[1]), LANE, JSON_HEADERS)
        wait_until(lambda: len(read_stored_halts(ns)) == 2)
        assert ns.cluster.get_topics()[1] is None

        run_adopt(ns)
        ns.wait_until_idle()

    assert read_outcome_summaries(ns) == [("F-MERCHANT-ACCEPT", "applied", False)]
    assert_available_history_valid(ns, "outcomes 1 to 2 were on a replaced log")


@pytest.fixture
def other_kafka(tmp_path):
    stack = LocalStack(tmp_path / "home")
    try:
        yield stack.kafka.start()
    finally:
        stack.down()
        shutil.rmtree(stack.home, ignore_errors=True)


@pytest.mark.slow
def test_a_different_cluster_is_rejected_until_adopted(ns, other_kafka):
    decisions = build_decisions(MERCHANT_ACTIONS, lane=LANE)
    ns.send_and_process(decisions[:2])
    ns.settings = dataclasses.replace(ns.settings, kafka=other_kafka)
    ns.cluster = Cluster(ns.settings)

    with pytest.raises(OrderlaneError, match=r"has no topic.*Check the addresses"):
        ns.process()
    with pytest.raises(OrderlaneError, match="the database belongs to"):
        ns.init()
    assert ns.cluster.get_topics() == (None, None)
    create_missing_topics(ns.cluster, 2)
    ns.produce(0, encode_as_json(*decisions), LANE, JSON_HEADERS)
    with pytest.raises(
        OrderlaneError, match=f"halted. The Kafka cluster id is {ns.cluster.get_cluster_id()}"
    ):
        ns.process()

    run_adopt(ns)
    ns.process()

    assert read_outcome_summaries(ns) == [
        (action, "applied", action in MERCHANT_ACTIONS[:2]) for action in MERCHANT_ACTIONS
    ]
    assert_available_history_valid(
        ns,
        UNCHECKED_FACTS_MESSAGE,
        "outcomes 1 to 3 were on a replaced log",
    )
