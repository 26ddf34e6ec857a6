"""The Avro reader accepts the binary encodings in the specification and rejects all others."""

import pytest
from fastavro import parse_schema

from orderlane.schemas.codecs.avro_reader import build_avro_reader
from orderlane.schemas.codecs.records import decode_record
from orderlane.schemas.errors import Undecodable
from tests.support.decisions import build_decision
from tests.support.foreign import build_array_schema
from tests.support.rules import encode_avro_record
from tests.support.wire import encode_avro_long

ENUM = {"type": "enum", "name": "E", "symbols": [f"S{index}" for index in range(70)]}
# Each varint would decode to 5 if the bits beyond the 64th were dropped.
OVERLONG_VARINTS = (b"\x8a" + b"\x80" * 8 + b"\x02", b"\x8a" + b"\x80" * 9 + b"\0")


def decode_value(schema, data):
    return build_avro_reader(parse_schema(schema), {})(data, 0)


@pytest.mark.parametrize(
    ("schema", "data", "expected_value"),
    [
        *(
            ("long", encode_avro_long(value), value)
            for value in (0, -1, 63, 64, -65, 2**63 - 1, -(2**63))
        ),
        *(("int", encode_avro_long(value), value) for value in (2**31 - 1, -(2**31))),
        *(("string", encode_avro_long(value) + b"x" * value, "x" * value) for value in (0, 63, 64)),
        *((ENUM, encode_avro_long(value), f"S{value}") for value in (0, 63, 64, 69)),
        ("long", b"\x8a\x80\0", 5),
        ("boolean", b"\1", True),
        ("float", b"\0\0\xc0\x3f", 1.5),
        ("double", bytes(6) + b"\xf8\x3f", 1.5),
        ("bytes", b"\2\xff", b"\xff"),
        ({"type": "fixed", "name": "F", "size": 2}, b"ab", b"ab"),
        (["null", "long"], b"\x82\0\x0a", 5),
        (build_array_schema("long"), b"\3\4\2\4" + b"\2\6" + b"\0", [1, 2, 3]),
        ({"type": "map", "values": "long"}, b"\1\6\2a\2" + b"\2\2b\4" + b"\0", {"a": 1, "b": 2}),
    ],
)
def test_every_valid_encoding_is_decoded_and_no_prefix_of_it(schema, data, expected_value):
    assert decode_value(schema, data + b"\xff") == (expected_value, len(data))
    for size in range(len(data)):
        with pytest.raises(IndexError):
            decode_value(schema, data[:size])


@pytest.mark.parametrize(
    ("schema", "data"),
    [
        *((["null", "long"], encode_avro_long(index) + b"\0") for index in (-1, -2, 2)),
        *((ENUM, encode_avro_long(index)) for index in (-1, -70, 70)),
        *(("int", encode_avro_long(value)) for value in (2**31, -(2**31) - 1)),
        *(("long", data) for data in OVERLONG_VARINTS),
        ("boolean", b"\2"),
    ],
)
def test_an_encoding_that_the_specification_forbids_is_rejected(schema, data):
    with pytest.raises(ValueError):
        decode_value(schema, data)


@pytest.mark.parametrize(
    "corrupt_value", [b"\1\x0a", b"\3", *(b"\2" + varint for varint in OVERLONG_VARINTS)]
)
def test_a_corrupt_index_or_number_never_decodes_as_another_decision(corrupt_value):
    value = encode_avro_record(build_decision("F-READY", expected_version=5))

    with pytest.raises(Undecodable) as exc_info:
        decode_record(value.replace(b"F-READY\2\x0a", b"F-READY" + corrupt_value))

    assert exc_info.value.reason == "malformed"
