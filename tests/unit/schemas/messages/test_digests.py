"""Keys and digests are stored, so changing them would make old retries apply again."""

import json
from hashlib import sha256

import pytest

from orderlane.schemas.codecs.entry_decoder import decode_entry
from tests.support.rules import encode_avro_record, encode_json_record
from tests.support.wire import V1_SCHEMA, encode_as_avro

NAMES = {"operation_id": "k", "lane": "mitte"}
RAMEN = {"sku": "ramen", "quantity": 2, "unit_price": 1250}
TEA = {"sku": "茶", "quantity": 1, "unit_price": 0}
ORDER = {"merchant_id": "m", "currency": "EUR", "lines": [TEA, RAMEN]}
SUBMIT = {**NAMES, "action": "F-SUBMIT", "order_id": "o", **ORDER}
OPTIONAL_TERMS = {
    "delivery_fee": 1,
    "tip": 2,
    "service_fee": 3,
    "discount": 4,
    "promotion": 'a "b"\n',
    "customer_id": "ü",
    "payment_ref": "p",
    "deadline": "1970-01-01T00:00:01Z",
    "historical": True,
    "lifecycle": "parcel",
    "activate_at": "1970-01-01T00:00:02Z",
}
LINES = (
    '"lines":[{"sku":"ramen","quantity":2,"unit_price":1250},'
    '{"sku":"茶","quantity":1,"unit_price":0}]'
)
COMMISSION = {"code": "commission", "payer": "merchant", "payee": "platform", "rate_bps": 2500}
PAY = {"code": "pay", "payer": "platform", "payee": "courier", "amount": 450}
NAMED_LINES = [
    RAMEN | {"line_id": "2", "options": "辛い"},
    RAMEN | {"line_id": "1", "name": "Ramen"},
]
LEDGER_TERMS = {
    "lines": NAMED_LINES,
    "tax": 175,
    "payment_method": "cash",
    "charges": [PAY, COMMISSION],
    "attributes": {"table": "7", "floor": "2"},
}
# Each row is (decision, canonical text, digest). The digest is a prefix of the text's SHA-256.
GOLDEN_CASES = [
    (
        {"action": "F-ARRIVE", "order_id": "o", "expected_version": 5, "courier_id": "c"},
        '["F-ARRIVE","o",5,"c",null]',
        -3999633664924620001,
    ),
    (
        SUBMIT,
        '["F-SUBMIT","o",null,null,{"merchant_id":"m","currency":"EUR",' + LINES + "}]",
        6814749541132769533,
    ),
    (
        SUBMIT | OPTIONAL_TERMS,
        '["F-SUBMIT","o",null,null,{"merchant_id":"m","currency":"EUR",' + LINES + ","
        '"delivery_fee":1,"tip":2,"service_fee":3,"discount":4,"promotion":"a \\"b\\"\\n",'
        '"customer_id":"ü","payment_ref":"p","deadline":1000000,"historical":true,'
        '"lifecycle":"parcel","activate_at":2000000}]',
        3520207929594615868,
    ),
    (
        {"action": "F-PAY-PARTIAL", "order_id": "o", "fulfilled": [{"sku": "a", "quantity": 0}]},
        '["F-PAY-PARTIAL","o",null,null,{"fulfilled":[{"sku":"a","quantity":0}]}]',
        -30381146959535576,
    ),
    (
        {"action": "F-PAY-PARTIAL", "order_id": "o", "fulfilled": [{"sku": "", "quantity": 1}]},
        '["F-PAY-PARTIAL","o",null,null,{"fulfilled":[{"sku":"","quantity":1}]}]',
        1649005630911386655,
    ),
    (
        {"action": "REFUND", "order_id": "o", "amount": 9, "payer": "courier"},
        '["REFUND","o",null,null,{"amount":9,"payer":"courier"}]',
        -777954268180470356,
    ),
    (
        {"action": "SET-COURIER", "courier_id": "c", "capacity": 0},
        '["SET-COURIER",null,null,"c",{"capacity":0}]',
        4693622065421754447,
    ),
    (
        SUBMIT | LEDGER_TERMS,
        '["F-SUBMIT","o",null,null,{"merchant_id":"m","currency":"EUR","lines":['
        '{"sku":"ramen","quantity":2,"unit_price":1250,"line_id":"1","name":"Ramen"},'
        '{"sku":"ramen","quantity":2,"unit_price":1250,"line_id":"2","options":"辛い"}],'
        '"tax":175,"payment_method":"cash","charges":['
        '{"code":"commission","payer":"merchant","payee":"platform","rate_bps":2500},'
        '{"code":"pay","payer":"platform","payee":"courier","amount":450}],'
        '"attributes":{"floor":"2","table":"7"}}]',
        -6022471248503938263,
    ),
    (
        {"action": "AMEND", "order_id": "o", "tip": 0, "discount": 0, "tax": 5},
        '["AMEND","o",null,null,{"tax":5,"zeroed_fields":["discount","tip"]}]',
        -855165565777051420,
    ),
    (
        {"action": "PAYOUT-FAILED", "payout_id": "p", "external": True},
        '["PAYOUT-FAILED",null,null,null,{"external":true,"payout_id":"p"}]',
        8302528016020712058,
    ),
]


def compute_identity(decision):
    """Returns (key, digest) and checks that every encoding gives the same pair."""
    values = [(encode_avro_record(decision), False), (encode_json_record(decision), True)]
    values.append((json.dumps(decision, sort_keys=True, indent=1).encode(), True))
    operations = [decode_entry(value, is_json, 0, 0)[0] for value, is_json in values]
    [key_and_digest] = {(operation.key, operation.content) for operation in operations}
    return key_and_digest


@pytest.mark.parametrize(
    ("tenant", "lane", "operation_id", "key"),
    [
        (None, "mitte", "k1", "33f6fc23b47c3e0a9c9c9b1c6998ea97"),
        ("zwölf", "東京", "🍜", "130016b220700ad81b1be69d30b52fde"),
    ],
)
def test_an_operation_key_never_changes(tenant, lane, operation_id, key):
    names = {"tenant": tenant, "lane": lane, "operation_id": operation_id}

    assert compute_identity(SUBMIT | names)[0].hex() == key


def test_ids_with_the_same_concatenation_have_different_keys():
    splits = [("ab", "c", "d"), ("a", "bc", "d"), ("a", "b", "cd"), ("a", "c", "bd")]
    names = [dict(zip(("tenant", "lane", "operation_id"), parts, strict=True)) for parts in splits]

    assert len({compute_identity(SUBMIT | fields)[0] for fields in names}) == 4


@pytest.mark.parametrize(("decision", "text", "digest"), GOLDEN_CASES, ids=range(len(GOLDEN_CASES)))
def test_a_content_digest_never_changes(decision, text, digest):
    assert int.from_bytes(sha256(text.encode()).digest()[:8], signed=True) == digest
    assert compute_identity(NAMES | decision)[1] == digest


@pytest.mark.parametrize(
    "change",
    [
        {"at": "2027-01-04T12:00:05Z"},
        {"expires_at": "2027-01-04T12:00:05Z"},
        {"wait_seconds": 5},
        {"metadata": {"trace": "t"}},
        {"tenant": "default", "tip": 0, "historical": False, "lifecycle": "food"},
        {"customer_id": None, "action": "f-submit", "currency": "eur"},
        {"lines": [RAMEN, TEA]},
    ],
    ids=str,
)
def test_a_retry_may_differ_in_times_metadata_and_representation(change):
    assert compute_identity(SUBMIT | change) == compute_identity(SUBMIT)


@pytest.mark.parametrize(
    "change",
    [
        {"charges": [COMMISSION, PAY]},
        {"charges": [PAY | {"rate_bps": 0, "amount": "450"}, COMMISSION | {"amount": 0}]},
        {"attributes": {"floor": 2, "table": 7}},
        {"lines": NAMED_LINES[::-1]},
        {"payment_method": "CASH", "external": False, "zeroed_fields": [], "payout_id": ""},
    ],
    ids=str,
)
def test_a_retry_may_reorder_and_respell_ledger_fields(change):
    order = SUBMIT | LEDGER_TERMS

    assert compute_identity(order | change) == compute_identity(order)


def test_the_order_of_a_repeated_sku_is_content_because_it_determines_the_line_ids():
    lines = [RAMEN, RAMEN | {"quantity": 1}]

    identities = {compute_identity(SUBMIT | {"lines": items}) for items in (lines, lines[::-1])}

    assert len(identities) == 2


def test_a_decision_of_release_0_1_has_one_digest_in_every_rules_and_schema_version():
    lines = [line | {"name": "", "options": ""} for line in SUBMIT["lines"]]
    defaults = {"lines": lines, "charges": [], "attributes": {}, "zeroed_fields": []}
    cases = [
        *((encode_as_avro(SUBMIT, V1_SCHEMA), version) for version in (1, 2, 3)),
        *((encode_json_record(SUBMIT), version) for version in (1, 2, 3)),
        *((encode_as_avro(SUBMIT | defaults), version) for version in (2, 3)),
        *((encode_json_record(SUBMIT | defaults), version) for version in (2, 3)),
    ]

    digests = {
        decode_entry(value, value.startswith(b"{"), 0, 0, None, version)[0].content
        for value, version in cases
    }

    assert digests == {6814749541132769533}


def test_an_explicit_default_equals_no_details():
    edge = NAMES | {"action": "F-READY", "order_id": "o"}

    assert compute_identity(edge | {"tip": 0, "payer": "platform"}) == compute_identity(edge)


def test_any_other_field_changes_the_content_digest():
    changes = [
        *({name: value} for name, value in OPTIONAL_TERMS.items()),
        *({name: "OTH"} for name in ("action", "order_id", "merchant_id", "currency")),
        *({name: 0} for name in ("expected_version", "courier_id", "amount", "capacity")),
        *({"lines": [TEA, RAMEN | {name: 3}]} for name in RAMEN),
        *({name: value} for name, value in LEDGER_TERMS.items()),
        *({"lines": [TEA, RAMEN | {name: "a"}]} for name in ("line_id", "name", "options")),
        *({"charges": [PAY | {name: "tax"}]} for name in ("code", "payer", "payee")),
        *({"charges": [PAY | {"amount": None, name: 3}]} for name in ("amount", "rate_bps")),
        *({"external": True}, {"payout_id": "p"}, {"zeroed_fields": ["tip"]}),
        *({"lines": [TEA]}, {"payer": "courier"}, {"lines": None}, {}),
        *({"lines": None, "fulfilled": []}, {"fulfilled": [{"sku": "a", "quantity": 0}]}),
    ]

    assert len({compute_identity(SUBMIT | change)[1] for change in changes}) == len(changes)
