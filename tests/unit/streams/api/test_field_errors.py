"""A malformed decision gets a pointer to each invalid field, and to no other."""

import json
import random
from copy import deepcopy

import msgspec
import pytest

from orderlane.schemas.lifecycle.catalog import get_shipped_catalog
from orderlane.streams.api.callers import Caller
from orderlane.streams.api.field_errors import MAX_ERRORS, MAX_VALIDATED_BYTES, list_field_errors
from orderlane.streams.api.permissions import authorize_decision
from orderlane.streams.producer.validation import DecisionValidator

VALIDATOR = DecisionValidator(get_shipped_catalog(), "decision")
NAMES = {"lane": "l", "operation_id": "1"}
CHECKOUT = NAMES | {
    "action": "F-SCH-CREATE",
    "order_id": "o",
    "merchant_id": "m",
    "currency": "EUR",
    "activate_at": "2030-01-01T00:00:00Z",
    "lines": [{"sku": sku, "line_id": sku, "quantity": 2, "unit_price": 900} for sku in "ab"],
    "charges": [
        {"code": "a", "payer": "tax", "payee": "platform", "amount": 1},
        {"code": "b", "payer": "merchant", "payee": "tax", "rate_bps": 100},
    ],
    "discount": 3000,
    "payment_method": "cash",
    "attributes": {"door": "1"},
    "metadata": {"a/b~": "c"},
}
AMENDMENT = NAMES | {"action": "AMEND", "order_id": "o"}
PAYOUT = NAMES | {"action": "PAYOUT", "currency": "EUR", "merchant_id": "m"}
FULFILLED = [{"line_id": "a", "quantity": 1}, {"sku": "b", "quantity": 0}]
VALID_DECISIONS = [
    CHECKOUT,
    AMENDMENT | {"tip": 0, "zeroed_fields": ["tip"]},
    PAYOUT | {"amount": 0, "historical": True},
    NAMES | {"action": "F-PAY-PARTIAL", "order_id": "o", "fulfilled": FULFILLED},
]


def validate(fields):
    return VALIDATOR.validate(None, fields)


def list_pointers(fields, validate=validate):
    original = deepcopy(fields)
    errors = list_field_errors(fields, validate)
    assert fields == original
    msgspec.json.encode(errors)
    return sorted(error.pointer for error in errors)


def iterate_leaves(node, pointer=""):
    """Yields each scalar's pointer, container and key."""
    for key, value in node.items() if isinstance(node, dict) else enumerate(node):
        child_pointer = f"{pointer}/{str(key).replace('~', '~0').replace('/', '~1')}"
        if isinstance(value, dict | list) and key != "zeroed_fields":
            yield from iterate_leaves(value, child_pointer)
        else:
            yield child_pointer, node, key


def test_exactly_the_corrupted_fields_are_listed():
    generator = random.Random(19)
    for _ in range(600):
        decision = deepcopy(generator.choice(VALID_DECISIONS))
        assert list_pointers(decision) == []
        leaves = generator.sample(list(iterate_leaves(decision)), generator.randint(1, 5))
        for _, container, key in leaves:
            container[key] = generator.choice([1.5, {"a": 1}, "\ud800"])
        assert list_pointers(decision) == sorted(pointer for pointer, *_ in leaves), decision


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ([], [""]),
        ({}, ["/action", "/lane", "/operation_id"]),
        (NAMES | {"action": "F-SUBMIT"}, ["/currency", "/lines", "/merchant_id", "/order_id"]),
        (NAMES | {"action": "F-PAY-PARTIAL"}, ["/fulfilled", "/order_id"]),
        (CHECKOUT | {"capacity": 1, "amount": 1, "tip": -1}, ["/amount", "/capacity", "/tip"]),
        (CHECKOUT | {"lines": [1, [], {"sku": "a", "quantity": 0, "unit_price": 9999}]},
         ["/lines/0", "/lines/1", "/lines/2/quantity"]),
        (CHECKOUT | {"lines": [], "currency": "EURO"}, ["/currency", "/lines"]),
        (CHECKOUT | {"attributes": {"'": "x" * 201, "b": "\0"}},
         ["/attributes/'", "/attributes/b"]),
        (CHECKOUT | {"discount": 10**6}, [""]),
        (AMENDMENT, [""]),
        (AMENDMENT | {"tipp": 1}, ["/tipp"]),
        (AMENDMENT | {"tip": 1, "lines[0].x": 1, "": None}, ["/", "/lines[0].x"]),
        (AMENDMENT | {"lines": [{"sku": "a", "qty": 1, "unit_price": 1}]},
         ["/lines/0/qty", "/lines/0/quantity"]),
        # A key that cannot be echoed is located by its enclosing object.
        (AMENDMENT | {"\ud800": 1, "tip": -1}, ["", "/tip"]),
        (AMENDMENT | {"x" * 1000: 1, "tip": -1}, ["", "/tip"]),
    ],
)  # fmt: skip
def test_pointers(fields, expected):
    assert list_pointers(fields) == expected


def test_a_placeholder_that_the_caller_may_not_send_hides_no_later_error():
    caller = Caller(tenant="t", role="service", lane="l", party_id=None, expires_at=0)

    def validate_for_caller(fields):
        return validate(authorize_decision(caller, fields, get_shipped_catalog()))

    fields = CHECKOUT | {"tenant": 1.5, "lane": [], "tip": -1}
    assert list_pointers(fields, validate_for_caller) == ["/lane", "/tenant", "/tip"]


@pytest.mark.parametrize("padding_length", [0, 200_000, 8_000_000])
def test_the_validated_bytes_are_bounded(padding_length):
    fields = CHECKOUT | {"lines": [{}] * 500, "metadata": {"a": "x" * padding_length}}
    validated_values = []

    def record_validation(value):
        validated_values.append(value)
        validate(value)

    errors = list_field_errors(fields, record_validation, "/7")

    size = len(json.dumps(fields))
    assert len(errors) == len(validated_values) == min(MAX_ERRORS, MAX_VALIDATED_BYTES // size or 1)
    assert errors[0].pointer == "/7/lines/0/sku"
    assert all(value["metadata"] is fields["metadata"] for value in validated_values)
