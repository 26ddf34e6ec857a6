"""Tests `attributes`, `ready_at` and the owner guards on decisions for an existing order."""

from datetime import timedelta

import pytest
from msgspec.structs import asdict

from orderlane.schemas.codecs.entry_decoder import decode_entry
from orderlane.schemas.codecs.registry_schemas import build_framed_reader
from orderlane.schemas.messages.builders import Transition
from orderlane.schemas.times import to_micros
from tests.support import foreign
from tests.support.decisions import TERMS, build_charge, build_decision
from tests.support.rules import NOW, Rules, encode_avro_record, get_status_and_reason
from tests.support.wire import encode_as_avro, encode_as_json

READY_AT = NOW + timedelta(minutes=20)
FEE = build_charge("customer", "merchant", 100)
ORDER_ACTIONS = [
    ("submitted", "F-MERCHANT-ACCEPT", {}),
    ("submitted", "F-CANCEL-C", {"charges": [FEE]}),
    ("submitted", "AMEND", {"tip": 0, "lines": TERMS["lines"]}),
    ("ready", "ALLOCATE", {}),
    ("payable", "F-PAY-PARTIAL", {"discount": 0}),
    ("settled", "REFUND", {}),
    ("settled", "ADJUST", {"charges": [FEE]}),
]


def build_attributes(start, stop):
    return {f"key-{index}": "1" for index in range(start, stop)}


@pytest.mark.parametrize(("state", "action", "fields"), ORDER_ACTIONS)
def test_only_the_owners_of_an_order_can_act_on_it(state, action, fields):
    rules, unguarded_rules = Rules.create_with_order(state), Rules.create_with_order(state)

    outcomes = rules.send(
        build_decision(action, **fields, merchant_id="other", customer_id="other"),
        build_decision(action, **fields, merchant_id="m", customer_id="other"),
        build_decision(action, **fields, merchant_id="m", customer_id="u"),
    )

    assert [outcome.reason for outcome in outcomes] == ["wrong_merchant", "wrong_customer", None]
    [expected] = unguarded_rules.apply(build_decision(action, **fields))
    for name in "state", "version", "total", "tip", "postings", "lines", "charges":
        assert getattr(outcomes[-1], name) == getattr(expected, name), name


@pytest.mark.parametrize(
    ("fields", "expected_reason"),
    [
        ({"expected_version": 0}, "wrong_merchant"),
        ({"expected_version": 9, "wait_seconds": 5}, "wrong_merchant"),
        ({"action": "F-SETTLE", "wait_seconds": 5}, "wrong_merchant"),
        ({"order_id": "other"}, "unknown_order"),
        ({"merchant_id": ""}, "invalid"),
        ({"merchant_id": None, "customer_id": ""}, "invalid"),
    ],
    ids=str,
)
def test_an_owner_guard_precedes_the_checks_of_version_and_state(fields, expected_reason):
    decision = build_decision("F-MERCHANT-ACCEPT", merchant_id="other") | fields

    outcome = Rules.create_with_order("submitted").send_one(decision)

    assert get_status_and_reason(outcome) == ("rejected", expected_reason)


@pytest.mark.parametrize("customer_id", [None, ""])
def test_an_order_with_no_customer_belongs_to_no_customer(customer_id):
    rules = Rules.create_with_order("submitted", customer_id=customer_id)

    assert rules.send_one(build_decision("F-CANCEL-C", customer_id="u")).reason == "wrong_customer"


@pytest.mark.parametrize(("rules_version", "expected_reason"), [(1, "invalid"), (2, None)])
@pytest.mark.parametrize("fields", [{"merchant_id": "m"}, {"customer_id": "u"}], ids=str)
def test_rules_version_1_has_no_owner_guards(rules_version, expected_reason, fields):
    decisions = build_decision("F-SUBMIT"), build_decision("F-CANCEL-C", **fields)

    assert Rules(rules_version).send(*decisions)[1].reason == expected_reason


def test_an_edge_merges_its_attributes_and_an_outcome_reports_only_its_own():
    rules = Rules.create_with_order("submitted", attributes={"a": "1", "b": "1"})
    accept = build_decision(
        "F-MERCHANT-ACCEPT", attributes={"b": "", "c": "2"}, ready_at=READY_AT.isoformat()
    )

    outcomes = rules.send(
        accept,
        build_decision("F-PREPARE", attributes={"c": "3"}),
        accept,
        build_decision("F-SETTLE", attributes={"d": "4"}, ready_at=NOW.isoformat()),
    )

    assert [(outcome.attributes, outcome.ready_at) for outcome in outcomes] == [
        ({"b": "", "c": "2"}, READY_AT),
        ({"c": "3"}, None),
        ({"b": "", "c": "2"}, READY_AT),
        (None, None),
    ]
    assert rules.order.attributes == {"a": "1", "b": "", "c": "3"}
    assert rules.order.ready_at == to_micros(READY_AT)


@pytest.mark.parametrize("action", ["F-MERCHANT-ACCEPT", "AMEND"])
@pytest.mark.parametrize(
    ("stop", "expected_reason", "expected_count"), [(50, None, 50), (51, "invalid", 40)]
)
def test_an_order_has_at_most_50_attributes(action, stop, expected_reason, expected_count):
    rules = Rules.create_with_order("submitted", attributes=build_attributes(0, 40))

    outcome = rules.send_one(build_decision(action, attributes=build_attributes(30, stop)))

    assert (outcome.reason, len(rules.order.attributes)) == (expected_reason, expected_count)


@pytest.mark.parametrize(
    ("changes", "expected_reason"),
    [
        ({"attributes": {"b": "2", "a": "1"}}, None),
        ({"attributes": {"a": "1"}}, "operation_conflict"),
        ({"ready_at": READY_AT.isoformat()}, "operation_conflict"),
        ({"ready_at": "1970-01-01T00:00:00Z"}, None),
        ({"merchant_id": "m"}, "operation_conflict"),
    ],
    ids=str,
)
def test_a_retry_must_have_the_same_details(changes, expected_reason):
    decision = build_decision("F-MERCHANT-ACCEPT", attributes={"a": "1", "b": "2"})

    _, retry = Rules.create_with_order("submitted").send(decision, decision | changes)

    assert (retry.reason, retry.duplicate) == (expected_reason, expected_reason is None)


@pytest.mark.parametrize("is_set", [True, False])
def test_every_encoding_of_an_edges_details_gives_the_same_operation(is_set):
    ready_at = READY_AT if is_set else NOW.replace(1970, 1, 1, 0)
    attributes = {"table": "7"} if is_set else {}
    fields = build_decision("F-READY", merchant_id="m", customer_id="u", attributes=attributes)
    schema = foreign.set_time_logical_type("timestamp-millis")
    read_framed = build_framed_reader(encode_as_json(schema).decode())
    millis = to_micros(ready_at) // 1000
    values = [
        encode_as_json(fields | {"ready_at": ready_at.isoformat()}),
        encode_as_avro(fields | {"ready_at": to_micros(ready_at)}),
        b"\0\0\0\0\1" + foreign.encode_with_schema(schema, fields | {"ready_at": millis}),
        encode_avro_record(asdict(Transition(**fields, ready_at=ready_at))),
    ]

    first, *others = (decode_entry(value, False, 0, 0, read_framed)[0] for value in values)

    details = first.decision.details
    assert others == [first] * 3
    assert (first.validation_error, details.merchant_id, details.customer_id) == (None, "m", "u")
    assert (details.attributes, details.ready_at) == (attributes or None, millis * 1000 or None)
