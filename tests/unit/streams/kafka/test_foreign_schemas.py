"""Tests decoding with third-party writer schemas, and the resource limits on those schemas."""

import json
import tracemalloc
from random import Random

import pytest

from orderlane.schemas.codecs.entry_decoder import MAX_VALUE_BYTES, decode_entry
from orderlane.schemas.codecs.json_decision import parse_decision, to_json_mapping
from orderlane.schemas.codecs.registry_schemas import build_framed_reader
from orderlane.schemas.errors import Undecodable
from tests.support.decisions import build_decision
from tests.support.foreign import (
    FLAT_SCHEMA,
    NEWER_SCHEMA,
    NON_NULLABLE_SCHEMA,
    NULLABLE_AMOUNTS_SCHEMA,
    OLDER_SCHEMA,
    REQUIRED_FIELD_TYPES,
    add_record_field,
    build_array_schema,
    build_record_schema,
    encode_with_schema,
    set_time_logical_type,
)
from tests.support.ledger_decisions import LEDGER_DECISIONS
from tests.support.wire import SCHEMA, encode_avro_long

ORDER = build_decision("F-SUBMIT")
NOON_MILLIS = 1_714_564_800_123


def read_operation(schema, body):
    reader = build_framed_reader(schema if isinstance(schema, str) else json.dumps(schema))
    return decode_entry(b"\0\0\0\0\1" + body, False, 0, 0, reader)[0]


def capture_decode_error(schema, body):
    with pytest.raises(Undecodable) as exc_info:
        read_operation(schema, body)
    return exc_info.value


def build_order_with_line(**fields):
    return ORDER | {"lines": [*ORDER["lines"], {**ORDER["lines"][0], "sku": "tea", **fields}]}


def build_nested_schema(depth, field_type):
    for level in range(depth):
        field_type = build_record_schema(f"Level{level}", inner=field_type)
    return field_type


def build_exponential_schema(depth):
    field_type = build_record_schema("Repeated0", flag="boolean")
    for level in range(1, depth):
        references = dict.fromkeys("bcdefgh", f"Repeated{level - 1}")
        field_type = build_record_schema(
            f"Repeated{level}", flag="boolean", a=field_type, **references
        )
    return field_type


@pytest.mark.parametrize(
    "schema",
    [SCHEMA, OLDER_SCHEMA, NEWER_SCHEMA, FLAT_SCHEMA],
    ids=["ours", "older", "newer", "flat"],
)
def test_fields_are_matched_by_name(schema):
    operation = read_operation(schema, encode_with_schema(schema, ORDER))

    assert (operation.decision, operation.validation_error) == (parse_decision(ORDER), None)


def read_decision(schema, decision):
    operation = read_operation(schema, encode_with_schema(schema, decision))
    assert operation.validation_error is None
    return operation.decision


def test_ledger_fields_are_matched_by_name():
    for decision in LEDGER_DECISIONS:
        expected = parse_decision(decision)
        fields = dict(decision)
        if expected.details:
            fields["zeroed_fields"] = expected.details.zeroed_fields
        if "fulfilled" in fields:
            fields["fulfilled"] = [{"sku": ""} | item for item in fields["fulfilled"]]

        assert to_json_mapping(read_decision(NEWER_SCHEMA, fields)) == to_json_mapping(expected)


@pytest.mark.parametrize(
    ("action", "names"),
    [
        ("AMEND", ["delivery_fee", "tip", "service_fee", "discount"]),
        ("F-PAY-PARTIAL", ["discount"]),
    ],
)
def test_only_a_nullable_amount_of_zero_sets_the_amount_to_zero(action, names):
    decision = build_decision(action, tax=5, **dict.fromkeys(names, 0))

    assert read_decision(NEWER_SCHEMA, decision).details.zeroed_fields is None
    assert read_decision(NULLABLE_AMOUNTS_SCHEMA, decision).details.zeroed_fields == names


@pytest.mark.parametrize("zeroed_fields", [[], ["tip"]])
def test_a_schema_with_no_nulls_sets_amounts_to_zero_with_zeroed_fields(zeroed_fields):
    decision = build_decision("AMEND", tax=5)

    assert read_decision(NON_NULLABLE_SCHEMA, decision | {"zeroed_fields": zeroed_fields}) == (
        parse_decision(decision | dict.fromkeys(zeroed_fields, 0))
    )


@pytest.mark.parametrize(("kind", "zero"), [("int", 0), ("double", 0.0), ("string", "0")])
def test_a_non_nullable_zero_of_any_type_is_absent(kind, zero):
    schema = build_record_schema(**REQUIRED_FIELD_TYPES, tip=kind, tax="long")
    decision = build_decision("AMEND", tax=5)

    assert read_decision(schema, decision | {"tip": zero}) == parse_decision(decision)


def test_an_unknown_field_of_a_charge_is_a_dead_letter_unless_it_is_zero():
    schema, order = (
        add_record_field("Charge", name="cap", type="long", default=0),
        LEDGER_DECISIONS[1],
    )
    capped_order = order | {"charges": [order["charges"][0] | {"cap": 500}]}

    assert read_decision(schema, order) == parse_decision(order)
    assert "'cap'" in str(capture_decode_error(schema, encode_with_schema(schema, capped_order)))


def test_lines_that_expand_beyond_the_size_limit_are_invalid():
    options = {"type": "enum", "name": "Options", "symbols": ["x" * 1000]}
    item = build_record_schema(
        "Item", sku="string", quantity="int", unit_price="int", options=options
    )
    schema = build_record_schema(**REQUIRED_FIELD_TYPES, lines=build_array_schema(item))
    line = {"sku": "a", "quantity": 1, "unit_price": 1, "options": "x" * 1000}

    body = encode_with_schema(schema, build_decision("AMEND", lines=[line] * 500))

    assert "the limit is 256 KiB" in read_operation(schema, body).validation_error


@pytest.mark.parametrize(("unit", "scale"), [("timestamp-millis", 1), ("timestamp-micros", 1000)])
def test_a_time_is_read_in_the_writers_unit(unit, scale):
    schema, time = set_time_logical_type(unit), NOON_MILLIS * scale

    operation = read_operation(
        schema, encode_with_schema(schema, ORDER | {"at": time, "deadline": time})
    ).decision

    assert (operation.at, operation.details.deadline) == (NOON_MILLIS * 1000, NOON_MILLIS * 1000)


@pytest.mark.parametrize("unit", [None, "local-timestamp-millis", "timestamp-nanos"])
def test_a_time_in_an_unsupported_unit_is_rejected(unit):
    schema = set_time_logical_type(unit)

    assert read_operation(
        schema, encode_with_schema(schema, ORDER | {"at": NOON_MILLIS})
    ).validation_error.startswith("at is")
    assert read_operation(schema, encode_with_schema(schema, ORDER)).validation_error is None


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        (ORDER | {"channel": "app"}, "channel"),
        (ORDER | {"deposit": 25}, "deposit"),
        (build_order_with_line(tax=19), "tax"),
    ],
)
def test_an_unknown_field_with_a_value_is_a_dead_letter_at_any_depth(fields, name):
    error = capture_decode_error(NEWER_SCHEMA, encode_with_schema(NEWER_SCHEMA, fields))

    assert error.reason == "unknown_schema"
    assert repr(name) in str(error)


@pytest.mark.parametrize("parent", ["Decision", "Details", "Line"])
@pytest.mark.parametrize(
    ("kind", "default"),
    [("long", 75), ("string", "north"), ("boolean", True), (build_array_schema("int"), [0])],
)
def test_an_unknown_field_that_holds_a_nonzero_default_is_not_dropped(parent, kind, default):
    schema = add_record_field(parent, name="deposit", type=kind, default=default)

    assert "'deposit'" in str(capture_decode_error(schema, encode_with_schema(schema, ORDER)))


@pytest.mark.parametrize(
    ("kind", "default", "value"),
    [
        ("long", 75, 0),
        ("string", "north", ""),
        ("boolean", True, False),
        (build_array_schema("int"), [1], []),
        ({"type": "long", "logicalType": "timestamp-millis"}, 0, 0),
    ],
)
def test_an_unknown_field_that_holds_a_zero_value_is_ignored(kind, default, value):
    schema = add_record_field("Decision", name="deposit", type=kind, default=default)

    operation = read_operation(schema, encode_with_schema(schema, ORDER | {"deposit": value}))

    assert (operation.validation_error, operation.decision) == (None, parse_decision(ORDER))


def test_a_field_in_both_details_and_the_top_level_is_malformed():
    schema = add_record_field("Decision", name="tip", type="long", default=0)

    assert capture_decode_error(schema, encode_with_schema(schema, ORDER)).reason == "malformed"


INVALID_SCHEMAS = {
    "nulls": build_record_schema(x=build_array_schema("null")),
    "nulls in braces": build_record_schema(x=build_array_schema({"type": "null"})),
    "nulls under a record's name": build_record_schema(
        y=build_record_schema("null", a="long"), x=build_array_schema("null")
    ),
    "empty records": build_record_schema(x=build_array_schema(build_record_schema("Empty"))),
    "records of null": build_record_schema(
        x=build_array_schema(build_record_schema("Nothing", a="null"))
    ),
    "empty fixed": build_record_schema(
        x=build_array_schema({"type": "fixed", "name": "F", "size": 0})
    ),
    "records that only wrap records": build_record_schema(
        x=build_array_schema(build_nested_schema(8, "boolean"))
    ),
    "recursion": build_record_schema("Node", a="long", next=["null", "Node"]),
    "unconditional recursion": build_record_schema("Node", a="long", next="Node"),
    "millions of types by reference": build_record_schema(a="long", x=build_exponential_schema(8)),
    "deep JSON": "[" * 60_000,
    "oversize": build_record_schema(**REQUIRED_FIELD_TYPES) | {"doc": "x" * 65_536},
    "oversize in bytes": json.dumps(
        build_record_schema(**REQUIRED_FIELD_TYPES) | {"doc": "東" * 30_000}, ensure_ascii=False
    ),
    "a reference to another schema": build_record_schema(x="com.example.Other"),
    "a name with invalid characters": build_record_schema(x="a\0\ud800"),
    "a duplicate field": add_record_field("Details", name="tip", type="long"),
    "a number for a field's name": add_record_field("Details", name=0, type="long"),
    "a fractional fixed size": build_record_schema(x={"type": "fixed", "name": "F", "size": 1.5}),
    "a record named long": build_record_schema(a=build_record_schema("long", b="string"), c="long"),
    "no record": build_array_schema("long"),
    "Protobuf": 'syntax = "proto3";',
}


@pytest.mark.parametrize("schema", INVALID_SCHEMAS.values(), ids=INVALID_SCHEMAS)
def test_an_unbounded_schema_is_rejected_before_any_value_is_read(schema):
    with pytest.raises(Undecodable) as exc_info:
        build_framed_reader(schema if isinstance(schema, str) else json.dumps(schema))

    assert exc_info.value.reason == "unknown_schema"
    assert 0 not in str(exc_info.value).encode(), "PostgreSQL could not store it"


@pytest.mark.parametrize(
    "kind",
    [
        *(
            "string",
            "bytes",
            build_array_schema("boolean"),
            build_array_schema(["null"]),
            build_array_schema(build_array_schema("long")),
        ),
        {"type": "map", "values": "long"},
        {"type": "fixed", "name": "F", "size": 2**40},
        {"type": "enum", "name": "E", "symbols": ["A"]},
        {"type": "long", "logicalType": "timestamp-millis"},
    ],
    ids=str,
)
@pytest.mark.parametrize("count", [2**40, -(2**40), 2**63 - 1])
def test_an_oversized_count_does_not_allocate_memory(kind, count):
    tracemalloc.start()
    try:
        capture_decode_error(build_record_schema(x=kind), encode_avro_long(count) + bytes(100))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()

    assert peak < 4 * MAX_VALUE_BYTES


@pytest.mark.parametrize("schema", [NEWER_SCHEMA, FLAT_SCHEMA], ids=["newer", "flat"])
def test_a_corrupt_value_decodes_or_raises_undecodable(schema):
    valid_body, random, reasons = encode_with_schema(schema, ORDER), Random(1), set()
    reader = build_framed_reader(json.dumps(schema))
    for _ in range(3000):
        index = random.randrange(len(valid_body))
        body = valid_body[:index] + random.randbytes(random.randrange(3)) + valid_body[index + 1 :]
        try:
            decode_entry(b"\0\0\0\0\1" + body, False, 0, 0, reader)
        except Undecodable as error:
            reasons.add(error.reason)

    assert reasons >= {"truncated", "malformed"}
    assert capture_decode_error(schema, valid_body + b"\0").reason == "trailing_bytes"
