"""Dead letters are listed, and decodable ones are resent once to their lane's partition."""

import json

import pytest
from confluent_kafka import murmur2
from confluent_kafka.admin import NewPartitions

from orderlane import streams
from orderlane.schemas.codecs.json_decision import parse_decision
from orderlane.schemas.codecs.records import encode_decision
from orderlane.schemas.errors import InputError
from tests.support.decisions import MERCHANT_ACTIONS, build_decision, build_decisions
from tests.support.deployment import wait_until
from tests.support.fault_injection import read_decision_end_offsets
from tests.support.history import JSON_HEADERS, LANES, encode_as_json
from tests.support.releases import load_topics
from tests.support.wire import ENVELOPES

LANE = LANES[0]


def resend_dead_letters(ns):
    return [
        dead_letter.standing
        for dead_letter in streams.dead_letters(resend=True, settings=ns.settings)
    ]


def test_misrouted_decisions_apply_once_and_in_order_when_resent(ns):
    decisions = build_decisions(MERCHANT_ACTIONS, lane=LANE)
    ns.produce(1, [encode_decision(parse_decision(decision)) for decision in decisions[:2]], LANE)
    ns.produce(1, encode_as_json(decisions[2]), LANE, JSON_HEADERS)
    ns.produce(1, [*encode_as_json(decisions[3]), b"invalid", None], LANE)
    ns.process()
    end_offsets = read_decision_end_offsets(ns)

    listed_entries = json.loads(ns.run_command("dead-letters", "--json").stdout)
    assert [
        (dead_letter["offset"], dead_letter["operation_id"]) for dead_letter in listed_entries
    ] == list(enumerate([*(decision["operation_id"] for decision in decisions), None, None], 1))
    assert [dead_letter["reason"] for dead_letter in listed_entries[:4]] == ["wrong_partition"] * 4
    assert [dead_letter["standing"] for dead_letter in listed_entries] == ["resendable"] * 4 + [
        "unreadable"
    ] * 2
    assert (read_decision_end_offsets(ns), ns.execute_sql("TABLE orders")) == (end_offsets, [])

    resent_entries = json.loads(ns.run_command("dead-letters", "--resend", "--json").stdout)
    ns.process()
    assert [dead_letter["standing"] for dead_letter in resent_entries] == ["resent"] * 4 + [
        "unreadable"
    ] * 2
    assert [
        (outcome.action, outcome.duplicate)
        for outcome in ns.read_outcomes()
        if outcome.partition == 0
    ] == [(action, False) for action in MERCHANT_ACTIONS]
    assert ns.execute_sql("SELECT state, version FROM orders") == [("ready", 4)]

    end_offsets = read_decision_end_offsets(ns)
    assert resend_dead_letters(ns) == ["answered"] * 4 + ["unreadable"] * 2
    assert read_decision_end_offsets(ns) == end_offsets
    assert [status.dead_letters for status in ns.get_status()] == [0, 2]
    ns.assert_consistent()


def test_letters_are_selected_by_id_and_reason_for_resend_and_dismissal(ns):
    def run_dead_letters(*ids, **options):
        reports = streams.dead_letters(*ids, **options, settings=ns.settings)
        return [(row.id, row.standing, row.dismissed_at is not None) for row in reports]

    first, second = (build_decision("F-SUBMIT", name, LANE) for name in ("first", "second"))
    decisions = first, second, {**second, "tip": 1}
    ns.produce(1, [*encode_as_json(*decisions), None], LANE, JSON_HEADERS)
    ns.process()
    for options, message in (
        ({"dismiss": True}, "needs ids, reason"),
        ({"dismiss": True, "resend": True}, "at most one"),
        ({"all": True, "reason": "null_value"}, "cannot be combined"),
        ({"ids": ["1:1", "1:9"], "resend": True}, "dead letter 1:9 does not exist"),
        ({"ids": ["1"]}, "expected PARTITION:OFFSET"),
        ({"reason": "nul"}, "reason 'nul' is unknown"),
    ):
        with pytest.raises(InputError, match=message):
            run_dead_letters(**options)
    assert run_dead_letters([], dismiss=True) == []

    with ns.run_worker_thread():
        assert run_dead_letters("1:1", dismiss=True) == [("1:1", "resendable", True)]
        assert run_dead_letters(reason="wrong_partition", resend=True) == [
            ("1:1", "resendable", True),
            ("1:2", "resent", False),
            ("1:3", "conflicting", False),
        ]
        assert run_dead_letters(reason="null_value", dismiss=True) == [("1:4", "unreadable", True)]
        assert run_dead_letters(["1:1:0", "1:1"], resend=True) == [("1:1", "resent", True)]
        ns.wait_until_idle()
    assert run_dead_letters(only_open=True) == [("1:3", "conflicting", False)]
    assert ns.execute_sql("SELECT order_id FROM orders ORDER BY 1") == [("first",), ("second",)]


@pytest.mark.slow
def test_letters_are_dismissed_on_a_partition_added_to_a_namespace_of_release_0_1(empty_ns):
    ns = empty_ns
    load_topics(ns, "v0.1")
    topic, partition_id = ns.settings.decisions_topic, len(ns.partitions)
    ns.cluster.admin.create_partitions([NewPartitions(topic, partition_id + 1)])[topic].result()
    wait_until(lambda: ns.cluster.get_topics()[0].partitions == partition_id + 1)
    streams.init(settings=ns.settings)
    ns.partitions = range(partition_id + 1)
    ns.produce(partition_id, [b"noise"] * 1001)
    ns.process()

    assert ns.run_command("dead-letters", "--resend", f"{partition_id}:0").returncode == 1
    with ns.run_worker_thread():
        assert ns.run_command("dead-letters", "--dismiss", "--all").returncode == 0

    assert {status.dead_letters for status in ns.get_status()} == {0}
    ns.assert_consistent()
    assert streams.rebuild(settings=ns.settings).passed


def test_a_dead_letter_resent_twice_before_its_outcome_applies_once(ns):
    ns.produce(1, encode_as_json(build_decision("F-SUBMIT", lane=LANE)), LANE, JSON_HEADERS)
    ns.process()

    resend_dead_letters(ns)
    resend_dead_letters(ns)
    ns.process()

    assert [outcome.status for outcome in ns.read_outcomes() if not outcome.duplicate] == (
        ["applied", "dead_letter"]
    )
    ns.assert_consistent()


def test_a_dead_letter_with_a_conflicting_operation_id_is_not_resent(ns):
    misrouted_decision = build_decision("F-SUBMIT", lane=LANE)
    ns.produce(1, encode_as_json(misrouted_decision), LANE, JSON_HEADERS)
    ns.send_and_process([{**misrouted_decision, "tip": 1}])
    end_offsets = read_decision_end_offsets(ns)

    statuses = resend_dead_letters(ns)

    assert read_decision_end_offsets(ns) == end_offsets
    assert statuses == ["conflicting"]


def test_dead_letters_that_only_release_0_1_could_not_decode_are_resent(empty_ns):
    ns, lane = empty_ns, LANES[0]
    load_topics(ns, "v0.1")
    submit, *edges = build_decisions(MERCHANT_ACTIONS, "wrapped", lane)
    partition = murmur2(lane.encode(), len(ns.partitions))
    ns.produce(partition, encode_as_json(submit), lane)
    for name, edge in zip(("string", "connect struct", "cloud event"), edges, strict=True):
        ns.produce(partition, [json.dumps(ENVELOPES[name](edge)).encode()], lane, JSON_HEADERS)
    streams.init(settings=ns.settings)
    ns.process()

    dead_letters = streams.dead_letters(resend=True, settings=ns.settings)[-4:]
    ns.process()

    assert [(dead_letter.reason, dead_letter.standing) for dead_letter in dead_letters] == [
        (reason, "resent") for reason in ("unlabelled_json", "malformed_json", "no_lane", "no_lane")
    ]
    assert ns.execute_sql("SELECT state FROM orders WHERE order_id = 'wrapped'") == [("ready",)]
    ns.assert_consistent()
