"""Records from other languages and connectors decode like canonical ones, in any encoding."""

import json
from base64 import b64encode
from datetime import UTC, datetime

import pytest

from orderlane.schemas.codecs.entry_decoder import decode_entry
from orderlane.schemas.codecs.records import decode_record
from orderlane.schemas.codecs.registry_schemas import build_framed_reader
from orderlane.schemas.errors import Undecodable
from orderlane.schemas.lifecycle.catalog import get_shipped_catalog
from orderlane.streams.producer.validation import DecisionValidator
from tests.support.decisions import build_decision, set_courier
from tests.support.files import collect_file_errors, parse_decision_file
from tests.support.foreign import encode_with_schema, set_time_logical_type
from tests.support.wire import CLOUD_EVENT, ENVELOPES, encode_as_avro, encode_as_json

LINE = {"sku": "tea", "quantity": 3, "unit_price": 420}
ORDER = build_decision("F-SUBMIT", lines=[LINE])
TIME_FIELDS = ("at", "expires_at", "deadline", "activate_at")
YEAR_1_MICROS = -62_135_596_800 * 10**6


def read_operation(value, is_json=True, read_framed=None):
    return decode_entry(value, is_json, 0, 0, read_framed)[0]


def assert_same_meaning(variant, canonical_decision):
    """Asserts that `variant` decodes like `canonical_decision`, as a record and from a file."""
    value, expected = encode_as_json(variant), read_operation(encode_as_json(canonical_decision))

    assert expected.validation_error is None
    assert read_operation(value) == expected
    assert read_operation(value, is_json=False) == expected
    assert parse_decision_file(value) == parse_decision_file(b"[%s]" % value) == [expected.decision]


@pytest.mark.parametrize("field", TIME_FIELDS)
@pytest.mark.parametrize(
    "text",
    [
        *("0001-01-01T00:00:00Z", "0001-01-01T00:00:00", "0001-01-01T00:00:00.0000000+01:00"),
        *("1970-01-01T00:00:00.000Z", "1969-12-31T19:00:00-05:00", "1970-01-01T00:00Z[UTC]"),
    ],
)
def test_an_unset_time_in_json_is_absent(field, text):
    assert_same_meaning(ORDER | {field: text}, ORDER)


@pytest.mark.parametrize("field", TIME_FIELDS)
@pytest.mark.parametrize("micros", [0, YEAR_1_MICROS])
def test_an_unset_time_in_avro_is_absent(field, micros):
    expected, schema = (
        read_operation(encode_as_json(ORDER)),
        set_time_logical_type("timestamp-millis"),
    )
    foreign_value = b"\0\0\0\0\1" + encode_with_schema(schema, ORDER | {field: micros // 1000})

    assert read_operation(encode_as_avro(ORDER | {field: micros}), False) == expected
    assert read_operation(foreign_value, False, build_framed_reader(json.dumps(schema))) == expected


def test_a_client_replaces_an_unset_time_with_the_current_time():
    validator = DecisionValidator(get_shipped_catalog(), "decision", partial=True)

    _, value, _ = validator.validate_and_encode(
        None, ORDER | {"at": datetime.min.replace(tzinfo=UTC)}, 123
    )

    assert decode_record(value).at == 123


def test_a_required_time_that_is_unset_is_missing():
    [error] = collect_file_errors(
        encode_as_json(build_decision("F-SCH-CREATE", activate_at="1970-01-01T00:00:00Z"))
    )

    assert "activate_at is missing" in error


def test_a_time_one_microsecond_after_the_epoch_is_preserved():
    value = encode_as_json(ORDER | {"at": "1970-01-01T00:00:00.000001Z"})

    assert read_operation(value).decision.at == 1


@pytest.mark.parametrize(
    ("canonical_fields", "variant_fields"),
    [
        *((ORDER, {"lines": [LINE | {"quantity": quantity}]}) for quantity in (3.0, "3", "3.00")),
        (ORDER, {"lines": [LINE | {"unit_price": "420"}], "tip": "100", "discount": "150"}),
        (build_decision("REFUND", amount=5, wait_seconds=9), {"amount": "5", "wait_seconds": 9.0}),
        (build_decision("F-READY", expected_version=3), {"expected_version": "3"}),
        (set_courier(2), {"capacity": 2.0}),
        (build_decision("F-PAY-PARTIAL"), {"fulfilled": [{"sku": "ramen", "quantity": 1.0}]}),
        *(
            (ORDER | {"deadline": "2027-07-01T10:00:00Z"}, {"deadline": text})
            for text in (
                "2027-07-01T12:00+02:00[Europe/Paris]",
                "2027-07-01T07:00:00-03:00[Etc/GMT+3][u-ca=iso8601]",
            )
        ),
    ],
)
def test_numbers_and_times_of_other_languages_are_read(canonical_fields, variant_fields):
    assert_same_meaning(canonical_fields | variant_fields, canonical_fields)


@pytest.mark.parametrize(
    "invalid_fields",
    [
        *({"tip": text} for text in ("", " 1", "1_0", "+1", "007", "\u0661", "1.0", "9" * 5000)),
        *(
            {"lines": [LINE | {"quantity": quantity}]}
            for quantity in (True, 1e300, float("inf"), "1e3")
        ),
        {"at": "2027-07-01T12:00[Europe/Paris]"},
    ],
    ids=lambda invalid_fields: str(invalid_fields)[:60],
)
def test_an_ambiguous_number_or_time_is_invalid(invalid_fields):
    assert read_operation(encode_as_json(ORDER | invalid_fields)).validation_error.startswith(
        *invalid_fields
    )


@pytest.mark.parametrize("prefix", [b"", b"\xef\xbb\xbf", b"\r\n "])
def test_json_needs_no_header(prefix):
    assert read_operation(prefix + encode_as_json(ORDER), False) == read_operation(
        encode_as_json(ORDER)
    )


@pytest.mark.parametrize("inner_envelope", [None, "cloud event", "string"])
@pytest.mark.parametrize(
    "outer_envelope", ["connect struct", "connect string", "string", "cloud event"]
)
def test_envelopes_are_removed(outer_envelope, inner_envelope):
    assert_same_meaning(
        ENVELOPES[outer_envelope](ENVELOPES[inner_envelope](ORDER) if inner_envelope else ORDER),
        ORDER,
    )


def test_a_cloud_event_can_hold_base64():
    assert_same_meaning(
        CLOUD_EVENT | {"data_base64": b64encode(encode_as_json(ORDER)).decode()}, ORDER
    )


@pytest.mark.parametrize(
    ("envelope", "reason"),
    [
        ({"schema": None, "payload": None}, "malformed_json"),
        ({"schema": None, "payload": '{"lane": "a", "lane": "b"}'}, "malformed_json"),
        ({"schema": json.loads("[" * 40 + "]" * 40), "payload": ORDER}, "malformed_json"),
        ({"schema": None, "payload": ORDER, "tip": 1}, "no_lane"),
        (CLOUD_EVENT | {"data_base64": "?"}, "malformed_json"),
        (CLOUD_EVENT, "no_lane"),
    ],
)
def test_an_envelope_without_one_decision_is_a_dead_letter(envelope, reason):
    with pytest.raises(Undecodable) as exc_info:
        read_operation(encode_as_json(envelope))

    assert exc_info.value.reason == reason
