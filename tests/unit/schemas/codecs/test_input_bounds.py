"""Tests short inputs that could exhaust a parser's stack, memory or CPU time."""

import json

import pytest

from orderlane.schemas.codecs.entry_decoder import decode_entry
from orderlane.schemas.codecs.registry_schemas import build_framed_reader
from orderlane.schemas.errors import InputError, Undecodable
from orderlane.schemas.lifecycle.catalog import get_cached_catalog
from orderlane.schemas.lifecycle.parser import parse_lifecycle
from tests.support.decisions import build_decision
from tests.support.foreign import (
    REQUIRED_FIELD_TYPES,
    build_array_schema,
    build_record_schema,
    encode_with_schema,
)
from tests.support.lifecycles import LAUNDRY


def build_nested_tip(depth):
    tip = "[" * (depth - 1) + "]" * (depth - 1)
    return f'{{"operation_id":"k","lane":"l","action":"F-SUBMIT","tip":{tip}}}'.encode()


def test_json_may_nest_32_deep_and_gets_the_same_error_at_any_greater_depth():
    assert decode_entry(build_nested_tip(32), True, 0, 0)[0].validation_error.startswith(
        "tip is a list"
    )
    for depth in 33, *range(800, 1010), 100_000:
        with pytest.raises(
            Undecodable, match=r"^The JSON nesting depth exceeds 32 levels\.$"
        ) as exc_info:
            decode_entry(build_nested_tip(depth), True, 0, 0)
        assert exc_info.value.reason == "malformed_json"


def test_a_lifecycle_that_nests_too_deeply_gets_the_same_error_at_any_depth():
    for depth in 32, *range(400, 510):
        with pytest.raises(InputError, match=r"^invalid TOML: nesting exceeds 32"):
            parse_lifecycle(f"extra = {'[' * depth}{']' * depth}\n{LAUNDRY}")


@pytest.mark.parametrize("template", ["{}a = 1", "[{}a]", "extra = {{{}a = 1}}"])
@pytest.mark.parametrize("part", ["a.", "a . ", '"".', "'\u2028'.\t"])
def test_a_line_may_have_100_dotted_parts_and_no_more_are_parsed(template, part):
    with pytest.raises(InputError, match="nesting exceeds"):
        parse_lifecycle(template.format(part * 99))
    with pytest.raises(InputError, match=r"^line 2: a key has more than 100 parts"):
        parse_lifecycle("\n" + template.format(part * 100))


def test_dots_in_a_comment_do_not_count_as_key_parts():
    assert parse_lifecycle(f"# {'.' * 200} {'. ' * 200}\n{LAUNDRY}").name == "laundry"


def test_a_lifecycle_on_the_log_may_have_64_kib_like_a_file():
    largest_text = f"{LAUNDRY}#é".encode().ljust(65_536).decode()

    assert "laundry" in get_cached_catalog((largest_text,)).lifecycles
    with pytest.raises(InputError, match="larger than 64 KiB"):
        get_cached_catalog((largest_text + " ",))


def test_a_parser_error_is_short_and_keeps_its_line_number():
    with pytest.raises(InputError, match=r"^invalid TOML: .{,250}\(at line 2, column \d+\)$"):
        parse_lifecycle(f"[{'a' * 30_000}]\n" * 2)


def read_foreign_field(field, field_type, field_value):
    schema = build_record_schema(**REQUIRED_FIELD_TYPES, **{field: field_type})
    value = b"\0\0\0\0\1" + encode_with_schema(
        schema, build_decision("F-READY", **{field: field_value})
    )
    return decode_entry(value, False, 0, 0, build_framed_reader(json.dumps(schema)))[0]


SYMBOL = "x" * 50_000
ENUM = {"type": "enum", "name": "E", "symbols": [SYMBOL]}


def test_metadata_that_a_foreign_schema_expands_counts_towards_256_kib():
    def read_with_entries(count):
        field_value = dict.fromkeys(map(str, range(count)), SYMBOL)
        return read_foreign_field("metadata", {"type": "map", "values": ENUM}, field_value)

    assert read_with_entries(5).validation_error is None
    assert read_with_entries(6).validation_error.endswith("the limit is 256 KiB")
    assert read_with_entries(20).decision.metadata == {}


@pytest.mark.parametrize(
    ("kind", "element"),
    [(ENUM, SYMBOL), (build_record_schema("Flag", **{SYMBOL: "boolean"}), {SYMBOL: True})],
    ids=["symbols", "names of fields"],
)
def test_a_foreign_value_that_expands_to_more_than_1_mib_is_a_dead_letter(kind, element):
    assert read_foreign_field(
        "tip", build_array_schema(kind), [element] * 20
    ).validation_error.startswith("tip is a list")
    with pytest.raises(Undecodable) as exc_info:
        read_foreign_field("tip", build_array_schema(kind), [element] * 21)

    assert exc_info.value.reason == "too_large"
