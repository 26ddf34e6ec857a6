"""A record that release 0.1 processed still decodes as it did in that release."""

import json

import pytest

from orderlane.schemas.codecs.entry_decoder import decode_entry
from orderlane.schemas.codecs.records import encode_control
from orderlane.schemas.codecs.registry_schemas import build_framed_reader
from orderlane.schemas.errors import Undecodable
from orderlane.schemas.messages.control import Configuration
from tests.support.decisions import build_decision
from tests.support.foreign import add_record_field, encode_with_schema
from tests.support.fuzz.record_checks import decode_fuzz_record
from tests.support.fuzz.records import Record
from tests.support.lifecycles import LAUNDRY
from tests.support.wire import ENVELOPES, V1_SCHEMA, encode_as_avro, encode_as_json
from tests.support.wire import SCHEMA as V2_SCHEMA

ORDER = build_decision("F-SUBMIT")
SCHEMA = add_record_field("Details", V1_SCHEMA, name="deposit", type="long", default=75)
LINE = ORDER["lines"][0]
CHARGE = {"code": "fee", "payer": "merchant", "payee": "platform", "amount": 30}
LEDGER_FIELDS = [
    ("tax", {"tax": 175}),
    ("payment_method", {"payment_method": "cash"}),
    ("charges", {"charges": [CHARGE]}),
    ("attributes", {"attributes": {"table": "7"}}),
    ("zeroed_fields", {"zeroed_fields": ["tax"]}),
    ("external", {"external": True}),
    ("payout_id", {"payout_id": "p"}),
    *((name, {"lines": [LINE | {name: "a"}]}) for name in ("line_id", "name", "options")),
    ("line_id", {"fulfilled": [{"sku": "a", "quantity": 1, "line_id": "a"}]}),
]


def read_operation(value, is_json=True, schema=SCHEMA):
    return decode_entry(value, is_json, 0, 0, build_framed_reader(json.dumps(schema)), 1)[0]


def read_framed_operation(schema, decision):
    return read_operation(b"\0\0\0\0\1" + encode_with_schema(schema, decision), False, schema)


def test_an_unset_time_is_a_time():
    from_json = read_operation(encode_as_json(ORDER | {"deadline": "1970-01-01T00:00:00Z"}))

    assert from_json.decision.details.deadline == 0
    assert read_operation(encode_as_avro(ORDER | {"deadline": 0}, V1_SCHEMA), False) == from_json


@pytest.mark.parametrize("schema", [SCHEMA, V2_SCHEMA], ids=["foreign", "version 2"])
def test_an_unknown_field_that_holds_its_default_is_ignored(schema):
    assert read_framed_operation(schema, ORDER) == read_operation(encode_as_json(ORDER))


@pytest.mark.parametrize(("name", "fields"), LEDGER_FIELDS)
def test_a_ledger_field_is_unknown(name, fields):
    operation = read_operation(encode_as_json(ORDER | fields))

    assert f'{name}" is an unknown field' in operation.validation_error
    with pytest.raises(Undecodable, match=f"does not support the field '{name}'"):
        read_framed_operation(V2_SCHEMA, ORDER | fields)


def test_ready_at_is_an_unknown_field():
    operation = read_operation(encode_as_json(ORDER | {"ready_at": "2027-01-04T12:00:00Z"}))

    assert operation.validation_error.startswith('"ready_at" is an unknown field')
    with pytest.raises(Undecodable, match="does not support the field 'ready_at'"):
        read_framed_operation(V2_SCHEMA, ORDER | {"ready_at": 1})


def test_an_amount_of_zero_is_absent():
    for action in "AMEND", "F-PAY-PARTIAL":
        decision = build_decision(action)

        operation = read_operation(encode_as_json(decision | {"discount": 0}))

        assert operation.content == read_operation(encode_as_json(decision)).content


@pytest.mark.parametrize(
    ("fields", "problem"),
    [
        ({"capacity": 1.0}, "capacity is 1.0; write a whole number, with no quotes"),
        ({"tip": "5"}, 'tip is "5"; write money as a whole number of minor units, with no point'),
        ({"lines": [LINE, LINE]}, "lines has duplicate sku 'ramen'"),
        ({"discount": 3101}, "discount is 3101; the maximum is goods=3100"),
        ({"amount": 0, "historical": True}, "amount is 0"),
        ({"payer": ""}, "payer must be"),
        ({"lines": [], "fulfilled": []}, "lines is empty"),
        ({"at": "2027-07-01T12:00Z[UTC]"}, 'at is "2027-07-01T12:00Z[UTC]"; write an ISO 8601'),
    ],
)
def test_a_later_representation_is_invalid(fields, problem):
    assert read_operation(encode_as_json(ORDER | fields)).validation_error.startswith(problem)


@pytest.mark.parametrize(
    ("value", "is_json", "reason"),
    [
        (encode_as_json(ORDER), False, "unlabelled_json"),
        (encode_as_avro(ORDER, V2_SCHEMA), False, "unknown_schema"),
        (encode_as_json(ENVELOPES["string"](ORDER)), False, "unknown_encoding"),
        (encode_as_json(ENVELOPES["string"](ORDER)), True, "malformed_json"),
        (encode_as_json(ENVELOPES["cloud event"](ORDER)), True, "no_lane"),
        (b"\1" + bytes(16) + encode_with_schema(SCHEMA, ORDER), False, "unknown_encoding"),
    ],
    ids=lambda parameter: parameter if isinstance(parameter, str) else "",
)
def test_a_later_encoding_is_a_dead_letter(value, is_json, reason):
    with pytest.raises(Undecodable) as exc_info:
        read_operation(value, is_json)

    assert exc_info.value.reason == reason


def test_a_lifecycle_with_currencies_needs_version_2():
    files = (f'currencies = ["PTS"]\n{LAUNDRY}',)
    old_entry, new_entry = (
        decode_fuzz_record(
            Record(encode_control(Configuration(1, files, version))), rules_version=1
        )
        for version in (1, 2)
    )

    assert old_entry.reason == "invalid_configuration"
    assert new_entry.record.lifecycles == files
