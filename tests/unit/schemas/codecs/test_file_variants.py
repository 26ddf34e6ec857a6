"""Syntax variants of a decision file parse to the same decisions as the canonical format."""

import json

import pytest

from orderlane.schemas.messages.decision import Decision, Details, Line
from tests.support.files import parse_decision_file

SUBMIT = {
    "operation_id": "2",
    "lane": "köln",
    "action": "F-SUBMIT",
    "order_id": "1",
    "merchant_id": "3",
    "currency": "EUR",
    "at": "2027-01-04T12:00:00Z",
    "lines": [{"sku": "7", "quantity": 2, "unit_price": 1250}],
}
READY = {"operation_id": "k\u2028", "lane": "köln", "action": "F-READY", "order_id": "1"}
SUBMIT_JSON, READY_JSON = (json.dumps(decision, ensure_ascii=False) for decision in (SUBMIT, READY))
EXPECTED_DECISIONS = [
    Decision(
        operation_id="2",
        lane="köln",
        action="F-SUBMIT",
        order_id="1",
        at=1_799_064_000_000_000,
        details=Details(merchant_id="3", currency="EUR", lines=[Line("7", 2, 1250)]),
    ),
    Decision(**READY),
]
LAYOUTS = {
    "clean": f"{SUBMIT_JSON}\n{READY_JSON}\n",
    "no last newline": f"{SUBMIT_JSON}\n{READY_JSON}",
    "BOM": f"\ufeff{SUBMIT_JSON}\n{READY_JSON}\n",
    "CRLF": f"{SUBMIT_JSON}\r\n{READY_JSON}\r\n",
    "blank lines": f"\n \n{SUBMIT_JSON}\n\t\r\n\n  {READY_JSON}  \n\n",
    "escapes": f"{json.dumps(SUBMIT)}\n{json.dumps(READY)}\n",
    "array": f"[{SUBMIT_JSON},{READY_JSON}]",
    "indented array": json.dumps([SUBMIT, READY], indent=2) + "\n",
    "array with BOM, CRLF, blank lines": (
        f"\ufeff\r\n [\r\n{SUBMIT_JSON}\r\n,\r\n\r\n{READY_JSON}]\r\n\r\n"
    ),
}
OPTIONAL_FIELDS = (
    *("tenant", "expires_at", "metadata", "expected_version", "wait_seconds", "delivery_fee"),
    *("tip", "service_fee", "discount", "promotion", "customer_id", "payment_ref", "deadline"),
    *("historical", "lifecycle", "activate_at", "courier_id", "fulfilled", "amount", "payer"),
)
TIMES = (
    *("2027-01-04T12:00:00+00:00", "2027-01-04T13:00:00+01:00", "2027-01-04T06:30:00-05:30"),
    *("2027-01-04T13:00:00+0100", "2027-01-04T13:00:00+01", "2027-01-04 12:00:00Z"),
    *("2027-01-04t12:00:00z", "2027-01-04T12:00Z", "2027-01-04T12Z", "20270104T120000Z"),
    *("2027-01-04T12:00:00.000Z", "2027-01-04T12:00:00,0Z", "2027-01-04T12:00:00.000000000Z"),
    *("2027-W01-1T12:00:00Z", "2027W011T1200Z", "2027-004T12:00:00Z", "2027-01-03T24:00:00-12:00"),
    *("2027-01-04T06:30:00\N{MINUS SIGN}05:30", "2027-01-04T17.5+05:30", "2027-01-04T11:59:60Z"),
)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_file_layout_parses_to_the_same_decisions(layout):
    assert parse_decision_file(LAYOUTS[layout]) == EXPECTED_DECISIONS


@pytest.mark.parametrize(
    "variant_fields",
    [
        pytest.param(dict.fromkeys(OPTIONAL_FIELDS), id="nulls"),
        {"operation_id": 2, "order_id": 1, "merchant_id": 3},
        {"lines": [{"sku": 7, "quantity": 2, "unit_price": 1250}]},
        {"action": "f-submit"},
        {"action": "F-Submit", "currency": "eur"},
        {"tenant": "default", "lifecycle": "food", "tip": 0, "historical": False, "metadata": {}},
        *({"at": time} for time in TIMES),
    ],
    ids=str,
)
def test_a_common_representation_equals_the_canonical_one(variant_fields):
    assert parse_decision_file(json.dumps(SUBMIT | variant_fields)) == EXPECTED_DECISIONS[:1]


@pytest.mark.parametrize("time", ["2027-01-04T12:00,25Z", "20270104T1200.25Z"])
def test_a_time_may_end_in_a_fraction_of_a_minute(time):
    [parsed_decision] = parse_decision_file(json.dumps(SUBMIT | {"at": time}))

    assert parsed_decision.at == EXPECTED_DECISIONS[0].at + 15_000_000


@pytest.mark.parametrize("content", ["", "\n\r\n", "\ufeff", "[]", " [\n]\n"])
def test_a_file_may_be_empty(content):
    assert parse_decision_file(content) == []


def test_an_array_on_one_line_may_be_longer_than_any_decision():
    large_decision = READY | {"metadata": {"note": "x" * 200_000}}

    assert len(parse_decision_file(json.dumps([large_decision] * 15))) == 15


@pytest.mark.parametrize("field", ["lane", "operation_id", "order_id", "merchant_id"])
def test_an_id_with_a_trailing_space_is_sent_with_one_warning(caplog, field):
    line = json.dumps(SUBMIT | {field: "x "})

    assert len(parse_decision_file(f"{SUBMIT_JSON}\n{line}\n{line}")) == 3
    assert caplog.messages == ["line 2: id 'x ' has surrounding whitespace, so it differs from 'x'"]
