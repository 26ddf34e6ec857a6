"""Tests that erasing a stored JSON value equals encoding the erased decision."""

import msgspec
import pytest

from orderlane.schemas.codecs.json_decision import parse_decision
from orderlane.schemas.messages.erasure import erase_decision, erase_details_json
from orderlane.schemas.messages.terms import extract_terms
from tests.support.decisions import build_decision

LINE = {"sku": "options", "quantity": 1, "unit_price": 10**15, "name": 'ü\n"\u2028\x7f😀'}


def encode_json(value):
    return msgspec.json.encode(value).decode()


@pytest.mark.parametrize(
    "fields",
    [
        build_decision(
            "F-SUBMIT", lines=[LINE | {"options": "secret"}, LINE], payment_ref="secret"
        ),
        build_decision("AMEND", attributes={"secret": "secret"}, metadata={"a": "secret"}),
        build_decision("REFUND", customer_id="secret"),
    ],
)
def test_erased_json_is_the_encoding_of_the_erased_decision(fields):
    decision = parse_decision(fields)
    erased = erase_decision(decision)
    assert "secret" in encode_json(decision)
    assert "secret" not in encode_json(erased)
    for extract in (lambda details: details), extract_terms:
        expected = encode_json(extract(erased.details))
        assert erase_details_json(encode_json(extract(decision.details))) == expected
        assert erase_details_json(expected) == expected


@pytest.mark.parametrize("stored_json", [None, '"secret"', '["secret"]', '{"a": "\\ud800"}'])
def test_a_value_that_is_not_a_valid_object_becomes_null(stored_json):
    assert erase_details_json(stored_json) is None
