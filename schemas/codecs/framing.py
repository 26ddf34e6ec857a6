"""Loads the `.avsc` files, and builds the two headers that identify a value's schema."""

import json
from importlib.resources import files
from typing import Any

from fastavro import parse_schema
from fastavro.schema import fingerprint, to_parsing_canonical_form

type Schema = dict[str, Any]

AVRO_MARKER = b"\xc3\x01"
HEADER_BYTES = 10
CONFLUENT_PREFIX_BYTES = {0: 5, 1: 17}
"""The length of Confluent's prefix by its first byte: 0 precedes a schema id, and 1 a GUID."""


def load_schema_versions(name: str) -> list[Schema]:
    """Returns every released version of schema `name`, oldest first."""
    directory = files("orderlane.schemas") / "avro"
    versions: list[Schema] = []
    while (file := directory / f"{name}.v{len(versions) + 1}.avsc").is_file():
        versions.append(json.loads(file.read_bytes()))
    return versions


def build_avro_header(schema: Schema) -> bytes:
    canonical_form = to_parsing_canonical_form(schema)
    return AVRO_MARKER + bytes.fromhex(fingerprint(canonical_form, "CRC-64-AVRO"))


def build_confluent_header(schema_id: int) -> bytes:
    return b"\0" + schema_id.to_bytes(4)


def has_confluent_prefix(value: bytes, rules_version: int) -> bool:
    length = CONFLUENT_PREFIX_BYTES.get(value[0])
    return length is not None and len(value) > length and (rules_version > 1 or value[0] == 0)


def slice_schema(schema: Schema, start: str | None = None, stop: str | None = None) -> Any:
    """Returns a record schema of the fields from `start` up to, but excluding, `stop`.

    Avro concatenates a record's fields, so a recurring slice can be encoded or decoded once.
    Times remain integers, which is faster and lets validation report the name of a field whose
    time is after the year 9999.
    """
    fields = json.loads(to_parsing_canonical_form(schema))["fields"]
    names = [field["name"] for field in fields]
    fields = fields[names.index(start) if start else 0 : names.index(stop) if stop else None]
    return parse_schema({"type": "record", "name": "Slice", "fields": fields})
