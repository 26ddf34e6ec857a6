"""Tests which dead letters an erasure attributes to a customer."""

import json
import random
from base64 import b64encode

import pytest

from orderlane.projector.retention.erasure_subject import Match, Subject
from orderlane.projector.storage.selection import Selection
from orderlane.schemas.codecs.json_decision import parse_decision
from orderlane.schemas.codecs.records import encode_decision
from tests.support.decisions import build_decision

LONG_ID = "cust-0001"
DIRECT, INDIRECT, DEFERRED = Match.DIRECT, Match.INDIRECT, Match.DEFERRED


def encode_json(action="F-SUBMIT", order_id="other", **fields):
    return json.dumps(build_decision(action, order_id, **fields)).encode()


def encode_avro(action="F-SUBMIT", order_id="other", **fields):
    return encode_decision(parse_decision(build_decision(action, order_id, **fields)))


def match_record(customer_id, value, key=None):
    subject = Subject(Selection("default", "mitte"), customer_id)
    subject.add_names([("mitte", "finished-order"), ("mitte", "open"), ("mitte", "7")])
    subject.open_names = {("mitte", "open")}
    references = subject.create_references()
    references.add_record(key, value)
    return subject.match_references(references)


@pytest.mark.parametrize("encode", [encode_json, encode_avro])
@pytest.mark.parametrize("customer_id", ["42", LONG_ID, 'Jö "x"\\', "10000042"])
def test_a_decodable_decision_is_matched_by_field(encode, customer_id):
    cases = [
        (encode(customer_id=customer_id), DIRECT),
        (encode("F-READY", metadata={"customerId": customer_id}), DIRECT),
        (encode("F-READY", "finished-order"), INDIRECT),
        (encode("F-READY", "open"), DEFERRED),
        (encode(order_id="open", customer_id=customer_id), DEFERRED),
        (encode(customer_id=customer_id + "1"), None),
        (encode(customer_id=customer_id, tenant="other"), None),
        (encode(customer_id=customer_id, lane="other"), None),
        (encode(order_id="finished-order", customer_id="other"), None),
        (encode(metadata={"referrer": customer_id}, customer_id="other"), None),
        (encode("F-READY", "finished-order", lane="other"), None),
        (encode("ALLOCATE", customer_id, courier_id=customer_id), None),
    ]
    assert [match_record(customer_id, value) for value, _ in cases] == [case[1] for case in cases]


@pytest.mark.parametrize("customer_id", ["42", LONG_ID, 'Jö "x"\\', "a" * 100])
def test_a_damaged_or_wrapped_decision_is_matched(customer_id):
    for actual_id, expected in (customer_id, DIRECT), (customer_id + "1", None):
        text, avro = encode_json(customer_id=actual_id), encode_avro(customer_id=actual_id)
        values = [
            *(text[:-3], text + b"x", b"[" + text + b"]", text.decode().encode("utf-16")),
            text.replace(b'"currency"', b'"customer_id": "duplicate", "currency"'),
            json.dumps({"schema": None, "payload": text.decode()}).encode(),
            json.dumps({"specversion": "1.0", "data_base64": b64encode(text).decode()}).encode(),
            json.dumps({"customer": {"id": actual_id}}).encode(),
            json.dumps({"customer_id": {"string": actual_id}}).encode(),
            *(avro[:-1], avro + b"\0", avro[:2] + bytes(8) + avro[10:], b"\0\0\0\0\1" + avro[10:]),
        ]
        assert [match_record(customer_id, value) for value in values] == [expected] * len(values)


@pytest.mark.parametrize(
    ("customer_id", "key", "value", "expected"),
    [
        ("42", None, b'{"customer_id": 42}', DIRECT),
        ("42", None, b"lane=mitte&customer_id=42&tip=1", DIRECT),
        ("42", None, b"<customerId>42</customerId>", DIRECT),
        ("42", b"42", None, DIRECT),
        ("42", None, b"tenant=other&customer_id=42", None),
        ("42", None, b"customer_id=421", None),
        ("42", None, b"error 42 in line 1042", None),
        ("42", None, b'{"tip": 42, "note": "42"}', None),
        ("42", b"42", encode_json("F-READY", "42"), None),
        ("42", None, encode_avro("F-READY", "42")[:-1], None),
        (
            "42",
            None,
            encode_avro(lines=[{"sku": "42", "quantity": 1, "unit_price": 1}]) + b"x",
            None,
        ),
        ("12345", None, b"count:\n123456", None),
        (LONG_ID, None, b"1,cust-0001,EUR", DIRECT),
        (LONG_ID, b"user:cust-0001", b"junk", DIRECT),
        (LONG_ID, None, b"1,cust-00012,cust-0001-b,EUR", None),
        (LONG_ID, None, b'{"order_id": 7, "note": "no lane"}', INDIRECT),
        (LONG_ID, None, encode_json("F-READY", "7")[:-2], INDIRECT),
        (LONG_ID, None, b"\0\0\0\0\1" + encode_avro("F-READY", "finished-order")[10:], INDIRECT),
        (LONG_ID, None, b"line 7", None),
        (LONG_ID, None, b"[" * 200_000, None),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_short_id_needs_a_field_name_and_a_long_id_a_word_boundary(
    customer_id, key, value, expected
):
    assert match_record(customer_id, value, key) == expected


def test_random_corruption_of_another_customers_record_neither_matches_nor_raises():
    generator = random.Random(21)
    for value in [encode_json(), encode_avro()] * 300:
        corrupt_value = bytearray(value)
        for _ in range(3):
            corrupt_value[generator.randrange(len(value))] = generator.randrange(256)
        assert match_record(LONG_ID, bytes(corrupt_value), generator.randbytes(4)) is None
