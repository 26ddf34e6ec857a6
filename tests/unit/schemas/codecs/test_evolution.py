"""Each schema is backward and forward compatible with all of its released versions."""

import json
from hashlib import sha256
from importlib.resources import files
from itertools import permutations

import avro.schema
import pytest
from avro.compatibility import ReaderWriterCompatibilityChecker, SchemaCompatibilityType

from orderlane.schemas.codecs.framing import build_avro_header, load_schema_versions
from orderlane.schemas.codecs.json_decision import parse_decision
from orderlane.schemas.codecs.records import RecordReader
from orderlane.schemas.messages.decision import Decision
from tests.support.decisions import build_decision
from tests.support.foreign import (
    OLDER_SCHEMA,
    add_record_field,
    change_record_fields,
    encode_with_schema,
    remove_record_fields,
    set_time_logical_type,
)
from tests.support.wire import SCHEMA

# Add a line for each new file, and never change an existing line. An Avro fingerprint would not
# detect a changed default or time unit.
RELEASED_SCHEMAS = {
    "configuration.v1.avsc": "d64b6412b7f29d89",
    "configuration.v2.avsc": "9d1eba7bb0b400a8",
    "decision.v1.avsc": "62f1379520136fc9",
    "decision.v2.avsc": "9591ca3363d12e3f",
    "directive.v1.avsc": "45ae2fbde3d2de7d",
    "maintenance.v1.avsc": "496d23f3fe93a821",
    "outcome.v1.avsc": "20347ba8aa187e7b",
    "outcome.v2.avsc": "07db00ed4e4d4825",
}
NAMES = sorted({file.partition(".")[0] for file in RELEASED_SCHEMAS})


def compute_schema_digest(schema):
    def remove_doc(node):
        return {key: value for key, value in node.items() if key != "doc"}

    stripped_schema = json.loads(json.dumps(schema), object_hook=remove_doc)
    return sha256(json.dumps(stripped_schema, sort_keys=True).encode()).hexdigest()[:16]


def collect_defaults_and_units(schema):
    """Returns each field's default and time unit, which Avro's checker does not compare."""
    attributes_by_field = {}

    def visit_node(node):
        for field in node.get("fields", ()):
            field_types = field["type"] if isinstance(field["type"], list) else [field["type"]]
            units = [
                field_type.get("logicalType")
                for field_type in field_types
                if isinstance(field_type, dict)
            ]
            attributes_by_field[node["name"], field["name"]] = field.get("default"), units
        return node

    json.loads(json.dumps(schema), object_hook=visit_node)
    return attributes_by_field


def find_incompatibilities(versions):
    incompatibilities = []
    for reader, writer in permutations(versions, 2):
        result = ReaderWriterCompatibilityChecker().get_compatibility(
            avro.schema.parse(json.dumps(reader)), avro.schema.parse(json.dumps(writer))
        )
        if result.compatibility is not SchemaCompatibilityType.compatible:
            incompatibilities.append(result.messages)
        writer_fields = collect_defaults_and_units(writer)
        incompatibilities += [
            field
            for field, attributes in collect_defaults_and_units(reader).items()
            if writer_fields.get(field, attributes) != attributes
        ]
    return incompatibilities


def alter_field(name, field, /, **change):
    return change_record_fields(
        name,
        lambda fields: [
            definition | change if definition["name"] == field else definition
            for definition in fields
        ],
    )


def test_every_schema_file_is_loaded_and_unchanged_since_its_release():
    in_use = {
        f"{name}.v{version}.avsc": compute_schema_digest(schema)
        for name in NAMES
        for version, schema in enumerate(load_schema_versions(name), 1)
    }

    assert in_use == RELEASED_SCHEMAS
    assert {path.name for path in (files("orderlane.schemas") / "avro").iterdir()} == set(
        RELEASED_SCHEMAS
    )


@pytest.mark.parametrize("name", NAMES)
def test_all_versions_are_compatible_and_allow_a_new_field_with_a_default(name):
    versions = load_schema_versions(name)
    next_version = add_record_field(
        name.title(), versions[-1], name="later", type="long", default=0
    )

    assert find_incompatibilities([*versions, next_version]) == []
    assert (
        len({build_avro_header(schema) for schema in [*versions, next_version]})
        == len(versions) + 1
    )


INCOMPATIBLE_CHANGES = {
    "a field with no default": add_record_field("Decision", name="channel", type="string"),
    "the same, deep inside": add_record_field("Line", name="tax", type="long"),
    "a required field removed": remove_record_fields("Decision", "lane"),
    "a field renamed": alter_field("Line", "sku", name="article"),
    "a narrower type": alter_field("Details", "tip", type="int"),
    "a wider type": alter_field("Details", "tip", type="double"),
    "null allowed": alter_field("Decision", "lane", type=["null", "string"]),
    "another default": alter_field("Details", "payer", default="merchant"),
    "another unit of time": set_time_logical_type("timestamp-millis"),
}


@pytest.mark.parametrize("schema", INCOMPATIBLE_CHANGES.values(), ids=INCOMPATIBLE_CHANGES)
def test_the_check_rejects_an_incompatible_change(schema):
    assert find_incompatibilities([SCHEMA, schema])
    assert compute_schema_digest(schema) != compute_schema_digest(SCHEMA)


def test_the_check_compares_non_adjacent_versions():
    first, last = (
        add_record_field("Decision", name="note", type=field_type, default=default)
        for field_type, default in ((["null", "string"], None), (["null", "long"], None))
    )

    assert find_incompatibilities([first, SCHEMA]) == find_incompatibilities([SCHEMA, last]) == []
    assert find_incompatibilities([first, SCHEMA, last])


@pytest.mark.parametrize(
    "older_schema", [OLDER_SCHEMA, remove_record_fields("Decision", "wait_seconds", "metadata")]
)
def test_the_codec_uses_defaults_for_fields_missing_from_an_older_version(older_schema):
    order = build_decision("F-SUBMIT")

    decoded_record = RecordReader(Decision, older_schema).read(
        build_avro_header(older_schema) + encode_with_schema(older_schema, order)
    )

    assert decoded_record == parse_decision(order)
