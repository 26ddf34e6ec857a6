"""Every value is either decoded or rejected with a reason that can be stored."""

import json
from collections import Counter
from random import Random

import pytest

from orderlane.schemas.codecs.entry_decoder import decode_entry
from orderlane.schemas.codecs.records import encode_control
from orderlane.schemas.errors import Undecodable
from orderlane.schemas.messages.control import Configuration, Directive
from orderlane.schemas.messages.entries import Operation
from tests.support.decisions import build_decision
from tests.support.rules import NOW, Rules, encode_avro_record, encode_json_record
from tests.support.traffic import generate_random_stream

EDGE = build_decision("F-READY", operation_id="k")
AVRO = encode_avro_record(EDGE)
MAX_LONG_VARINT = b"\xfe" + b"\xff" * 8 + b"\x01"
SPLICES = (
    MAX_LONG_VARINT,
    b"\xff" * 12,
    b"\x80" * 11,
    b"\x01",
    b"\0",
    b"\xed\xa0\x80",
    b"\\ud800",
    b"[",
)
EDGE_CASE_VALUES = (
    *(None, True, -1, 0, 2**63, -(2**64), 10**400, 1.5, float("nan"), float("inf")),
    *("", " ", "\0", "\ud800", "ß" * 200, "x" * 10_000, "0001-01-01T00:00:00+23:59"),
    *("9999-12-31T24:00:00Z", "9999-12-31T23:59:59-23:59", "2027-01-04T12:00:00+99:99"),
    *("9999-12-31T23:59:60Z", "2027-01-04T12." + "9" * 5000 + "Z", "2027-01-04T12:00.5"),
    *([], [None], [[]], [{}], {}, {"\0": "\0"}, {"\ud800": 1}, {"a": {"b": []}}),
)
FIELDS = (
    *("tenant", "lane", "operation_id", "action", "order_id", "at", "expires_at", "metadata"),
    *("wait_seconds", "expected_version", "courier_id", "deadline", "historical", "lifecycle"),
    *("promotion", "payment_ref", "payer", "fulfilled", "capacity", "details", "\0", "\ud800"),
)


@pytest.mark.parametrize(
    ("value", "is_json", "reason"),
    [
        (None, False, "null_value"),
        (b"", True, "empty_value"),
        (encode_json_record(EDGE)[:-1], False, "malformed_json"),
        (b"plain text", False, "unknown_encoding"),
        (AVRO[:5], False, "truncated"),
        (AVRO[:-1], False, "truncated"),
        (AVRO[:10] + MAX_LONG_VARINT, False, "truncated"),
        (AVRO[:-2] + MAX_LONG_VARINT, False, "truncated"),
        (AVRO + b"\0", False, "trailing_bytes"),
        (AVRO[:2] + bytes(8) + AVRO[10:], False, "unknown_schema"),
        (AVRO[:-1] + b"\x04", False, "malformed"),
        (AVRO.replace(b"mitte", b"mi\xffte"), False, "malformed"),
        (AVRO + bytes(2**20), False, "too_large"),
        (AVRO, True, "malformed_json"),
        (b"[]", True, "malformed_json"),
        (b"[" * 100_000, True, "malformed_json"),
        (encode_avro_record(EDGE | {"lane": ""}), False, "no_lane"),
        (encode_json_record(EDGE | {"lane": None}), True, "no_lane"),
        (encode_json_record(EDGE | {"operation_id": []}), True, "no_operation_id"),
        (encode_json_record(EDGE | {"tenant": {}}), True, "no_tenant"),
    ],
    ids=lambda parameter: parameter if isinstance(parameter, str) else "",
)
def test_a_value_with_no_decision_is_rejected_with_its_reason(value, is_json, reason):
    with pytest.raises(Undecodable) as exc_info:
        decode_entry(value, is_json, 0, 0)

    assert exc_info.value.reason == reason


def mutate_bytes(value, random):
    value = bytearray(value)
    for _ in range(random.choice((1, 1, 2, 4))):
        start = random.randrange(len(value) + 1)
        end = start + random.choice((0, 1, 1, 1, 1, 5, 1000))
        value[start:end] = random.choice((*[random.randbytes(1)] * 9, b"", *SPLICES))
    return bytes(value)


def mutate_fields(original_decision, random):
    mutated_decision = json.loads(json.dumps(original_decision))
    items = mutated_decision.get("lines") or mutated_decision.get("fulfilled") or []
    for _ in range(random.choice((1, 1, 2))):
        target = random.choice([mutated_decision, *items])
        target[random.choice((*target, *target, *FIELDS))] = random.choice(EDGE_CASE_VALUES)
    return json.dumps(mutated_decision).encode()


def classify_value(rules, value, is_json):
    try:
        entry, _ = decode_entry(value, is_json, 0, 0)
    except Undecodable as error:
        assert b"\0" not in str(error).encode()
        return error.reason
    if not isinstance(entry, Operation):
        return "control"
    fact_count = len(rules.facts)
    rules.run([(value, is_json, NOW)])
    # PostgreSQL rejects NUL characters, integers over 64 bits and long text in an index.
    for fact in rules.facts[fact_count:]:
        names = (fact.tenant, fact.lane, fact.operation_id, fact.order_id or "", fact.action)
        texts = (*names, fact.detail or "", fact.courier_id or "")
        assert b"\0" not in "".join(texts).encode()
        assert max(map(len, names)) <= 201
        assert -(2**63) <= fact.content < 2**63
    return "invalid" if entry.validation_error else "read"


@pytest.mark.parametrize(
    ("corruption_kind", "expected_results"),
    [
        ("avro", {"truncated", "malformed", "trailing_bytes", "unknown_schema", "control"}),
        ("json", {"malformed_json", "no_lane", "no_operation_id"}),
        ("fields", {"no_lane", "no_operation_id", "no_tenant"}),
    ],
)
def test_a_corrupt_value_is_decoded_or_rejected_and_never_raises(corruption_kind, expected_results):
    random, result_counts = Random(corruption_kind), Counter()
    controls = [Configuration(2, ("a", "b")), Directive("t", "l", "k", "RESUME")]
    stream = generate_random_stream(corruption_kind, 400)

    for _ in range(20):
        rules = Rules()
        for original_decision, _ in stream:
            if corruption_kind == "fields":
                value = mutate_fields(original_decision, random)
            elif corruption_kind == "json":
                value = mutate_bytes(encode_json_record(original_decision), random)
            elif random.random() < 0.05:
                value = mutate_bytes(encode_control(random.choice(controls)), random)
            else:
                value = mutate_bytes(encode_avro_record(original_decision), random)
            result_counts[classify_value(rules, value, corruption_kind != "avro")] += 1
            rules.send(original_decision)

    assert result_counts.keys() >= {"read", "invalid", *expected_results}
