"""Tests the boundary values of each limit, in files and in raw Avro and JSON records."""

import json

import pytest

from orderlane.schemas.codecs.registry_schemas import build_framed_reader
from orderlane.schemas.errors import InputError, Undecodable
from orderlane.streams import Settings
from orderlane.streams.kafka.properties import read_properties
from tests.support.files import collect_file_errors, parse_decision_file
from tests.support.foreign import build_array_schema, build_record_schema
from tests.support.limits import KIB_256, LIMITS, build_decision_of_size
from tests.support.rules import (
    NOW,
    Rules,
    encode_avro_record,
    encode_json_record,
    get_status_and_reason,
)

parametrize_limits = pytest.mark.parametrize(
    ("field", "build_input", "valid_value", "invalid_value"),
    LIMITS,
    ids=[limit[0] for limit in LIMITS],
)
parametrize_encodings = pytest.mark.parametrize("encode", [encode_avro_record, encode_json_record])


def process_raw_record(request, encode):
    [outcome] = Rules().run([(encode(request), encode is encode_json_record, NOW)])
    return outcome


@parametrize_limits
def test_a_file_may_reach_but_not_exceed_a_limit(field, build_input, valid_value, invalid_value):
    errors = collect_file_errors(
        f"{json.dumps(build_input(valid_value))}\n{json.dumps(build_input(invalid_value))}"
    )

    # An action name at the length limit is valid, but no lifecycle defines that action, so ignore
    # the unknown-action error.
    [error] = [message for message in errors if "no active lifecycle defines" not in message]
    assert error.startswith(f"line 2: {field} ")


@parametrize_limits
@parametrize_encodings
def test_a_raw_record_may_reach_but_not_exceed_a_limit(
    encode, field, build_input, valid_value, invalid_value
):
    outcome = process_raw_record(build_input(invalid_value), encode)

    assert get_status_and_reason(outcome) == ("rejected", "invalid")
    assert outcome.detail.startswith(f"{field} ")
    assert process_raw_record(build_input(valid_value), encode).reason != "invalid"


def test_a_decision_in_a_file_may_have_256_kib_once_encoded():
    assert (
        len(parse_decision_file(json.dumps(build_decision_of_size(KIB_256, encode_avro_record))))
        == 1
    )
    assert collect_file_errors(
        json.dumps(build_decision_of_size(KIB_256 + 1, encode_avro_record))
    ) == ["line 1: the decision has 262,145 bytes; the limit is 256 KiB"]


@parametrize_encodings
def test_a_raw_record_may_have_256_kib(encode):
    assert (
        process_raw_record(build_decision_of_size(KIB_256, encode), encode).reason
        == "unknown_order"
    )
    assert (
        process_raw_record(build_decision_of_size(KIB_256 + 1, encode), encode).reason == "invalid"
    )


@parametrize_encodings
def test_a_raw_record_is_read_up_to_1_mib(encode):
    assert process_raw_record(build_decision_of_size(2**20, encode), encode).reason == "invalid"
    with pytest.raises(Undecodable, match="1,048,577 bytes"):
        process_raw_record(build_decision_of_size(2**20 + 1, encode), encode)


def build_schema_of_size(size):
    return json.dumps(build_record_schema(a="long")).ljust(size)


def build_schema_with_types(count):
    schema = build_record_schema(**{f"f{index}": "int" for index in range(count - 1)})
    return json.dumps(schema, separators=(",", ":"))


def build_schema_of_depth(depth):
    field_type = "long"
    for _ in range(depth - 1):
        field_type = build_array_schema(field_type)
    return json.dumps(build_record_schema(a=field_type))


@pytest.mark.parametrize(
    ("build_input", "maximum", "expected_message"),
    [
        (build_schema_of_size, 65_536, "64 KiB"),
        (build_schema_with_types, 2000, "2,000 types"),
        (build_schema_of_depth, 10, "too deeply"),
    ],
)
def test_a_foreign_schema_may_reach_but_not_exceed_a_limit(build_input, maximum, expected_message):
    build_framed_reader(build_input(maximum))
    with pytest.raises(Undecodable, match=expected_message):
        build_framed_reader(build_input(maximum + 1))


def test_a_namespace_may_have_48_characters():
    assert Settings(namespace="n" * 48).namespace == "n" * 48
    with pytest.raises(InputError, match="up to 48"):
        Settings(namespace="n" * 49)


def test_a_properties_file_may_have_1_mib(tmp_path):
    path = tmp_path / "kafka.properties"
    path.write_bytes(b"client.id=a\n#".ljust(2**20))
    assert read_properties(path) == {"client.id": "a"}
    path.write_bytes(b"client.id=a\n#".ljust(2**20 + 1))
    with pytest.raises(InputError, match="larger than 1 MiB"):
        read_properties(path)
