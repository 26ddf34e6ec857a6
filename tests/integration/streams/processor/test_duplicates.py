"""An operation has one fact, however its records are batched or encoded."""

import copy

from orderlane.schemas.codecs import records
from orderlane.schemas.codecs.framing import build_avro_header
from orderlane.schemas.messages.decision import Decision
from tests.support.decisions import (
    MERCHANT_ACTIONS,
    build_decision,
    build_decisions,
    find_lane_for_partition,
)
from tests.support.wire import JSON, SCHEMA, encode_as_avro, encode_as_json

LANE = find_lane_for_partition(0)


def count_fact_transactions(ns):
    return len(set(ns.execute_sql("SELECT xmin::text FROM fact_rows")))


def test_one_operation_twice_in_a_batch_has_one_fact(ns):
    submit = build_decision("F-SUBMIT", lane=LANE)

    outcomes = ns.send_and_process(
        [submit, submit, {**submit, "tip": 1}, build_decision("F-CANCEL-C", lane=LANE)]
    )

    assert [(outcome.status, outcome.reason, outcome.duplicate) for outcome in outcomes] == [
        ("applied", None, False),
        ("applied", None, True),
        ("rejected", "operation_conflict", False),
        ("applied", None, False),
    ]
    assert count_fact_transactions(ns) == 1
    assert ns.execute_sql("SELECT action FROM operation_facts ORDER BY kafka_offset") == [
        ("F-SUBMIT",),
        ("F-CANCEL-C",),
    ]
    ns.assert_consistent(ready=True)


def test_five_edges_of_one_order_in_a_batch_are_five_events(ns):
    edges = [*MERCHANT_ACTIONS, "F-CANCEL-S"]

    ns.send_and_process(build_decisions(edges, lane=LANE))

    assert count_fact_transactions(ns) == 1
    assert ns.execute_sql("SELECT version, edge FROM order_events ORDER BY 1") == [
        *enumerate(edges, 1)
    ]
    ns.assert_consistent(ready=True)


def test_a_retry_is_a_duplicate_in_any_schema_version_or_encoding(ns, monkeypatch):
    newer_schema = copy.deepcopy(SCHEMA)
    newer_schema["fields"].insert(-1, {"name": "channel", "type": "string", "default": "web"})
    monkeypatch.setitem(
        records.READERS_BY_HEADER,
        build_avro_header(newer_schema),
        records.RecordReader(Decision, newer_schema),
    )
    submit = build_decision("F-SUBMIT", lane=LANE)
    retry_fields = {"metadata": {"attempt": "2"}, "wait_seconds": 5}
    equivalent_fields = {"action": "f-submit", "tenant": "default", "promotion": None}

    ns.produce(0, [encode_as_avro(submit)], LANE)
    ns.process()
    ns.produce(
        0,
        [
            encode_as_avro(submit, newer_schema),
            encode_as_avro({**submit, **retry_fields, "at": 1}, newer_schema),
        ],
        LANE,
    )
    ns.produce(
        0,
        [encode_as_json(submit), encode_as_json({**submit, **retry_fields, **equivalent_fields})],
        LANE,
        JSON,
    )
    ns.produce(0, [encode_as_avro({**submit, "tip": 1}, newer_schema)], LANE)
    ns.produce(0, [encode_as_json({**submit, "tip": 1})], LANE, JSON)
    ns.process()

    assert [
        (outcome.status, outcome.reason, outcome.duplicate) for outcome in ns.read_outcomes()
    ] == [
        ("applied", None, False),
        *[("applied", None, True)] * 4,
        *[("rejected", "operation_conflict", False)] * 2,
    ]
    assert ns.execute_sql("SELECT count(*) FROM operation_facts") == [(1,)]
    assert ns.execute_sql("SELECT version, open_hold FROM orders") == [(1, 3399)]
    ns.assert_consistent()
