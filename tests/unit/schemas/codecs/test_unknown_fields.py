"""Rules version 2 ignores an unknown Avro field only if its value is a zero value."""

import json
from io import BytesIO

import pytest
from fastavro import schemaless_writer

from orderlane.schemas.codecs.registry_schemas import build_framed_reader
from orderlane.schemas.errors import Undecodable
from tests.support.foreign import build_array_schema, build_record_schema

DECIMAL = {"type": "bytes", "logicalType": "decimal", "precision": 9, "scale": 2}
FIXED_DECIMAL = DECIMAL | {"type": "fixed", "name": "Amount", "size": 4}
FEE = build_record_schema(
    "Fee", amount=DECIMAL, note=["null", "string"], tax=build_record_schema("Tax", rate="int")
)
ZERO_FEE = {"amount": b"\0", "note": None, "tax": {"rate": 0}}


def decode_with_field(field_type, value, rules_version):
    schema, stream = build_record_schema(lane="string", extra=field_type), BytesIO()
    schemaless_writer(stream, schema, {"lane": "north", "extra": value})
    return build_framed_reader(json.dumps(schema))(b"\0\0\0\0\1" + stream.getvalue(), rules_version)


@pytest.mark.parametrize(
    ("field_type", "value"),
    [
        (DECIMAL, b"\0"),
        (["null", DECIMAL], b"\0"),
        (FIXED_DECIMAL, bytes(4)),
        (["null", FEE], ZERO_FEE),
        (
            build_record_schema("Pair", low=FIXED_DECIMAL, high="Amount"),
            {"low": bytes(4), "high": bytes(4)},
        ),
    ],
)
def test_only_version_2_ignores_a_zero_decimal_or_record(field_type, value):
    assert decode_with_field(field_type, value, 2) == {"lane": "north"}
    with pytest.raises(Undecodable, match="extra"):
        decode_with_field(field_type, value, 1)


@pytest.mark.parametrize(
    ("field_type", "value"),
    [
        (DECIMAL, b"\1\0"),
        ("bytes", b"\0"),
        (FEE, ZERO_FEE | {"tax": {"rate": 1}}),
        ({"type": "map", "values": "int"}, {"key": 0}),
        (build_array_schema("int"), [0]),
    ],
)
def test_any_other_value_is_a_dead_letter(field_type, value):
    with pytest.raises(Undecodable, match="extra"):
        decode_with_field(field_type, value, 2)
