"""Decodes both topics, using only the published `.avsc` files and docs/reference/wire.md."""

import json
from collections import namedtuple
from io import BytesIO
from pathlib import Path

from fastavro import parse_schema, schemaless_reader
from fastavro.schema import fingerprint, to_parsing_canonical_form

SCHEMAS = Path(__file__).parents[3] / "schemas"
_HEADER_BYTES = 10
_DETAIL_DEFAULTS = {
    **dict.fromkeys(("delivery_fee", "tip", "service_fee", "tax", "discount"), 0),
    **dict.fromkeys(("historical", "external"), False),
    "lifecycle": "food",
    "payer": "platform",
    "payment_method": "card",
}

ArchiveRecord = namedtuple("ArchiveRecord", "archive_id orders")


def decode_decisions(messages):
    """Yields (partition, offset, append time, content).

    The content is a decision, an `ArchiveRecord`, or None for any other control record.
    """
    schemas = dict(_load_schema("decision", version) for version in (1, 2))
    maintenance_header, maintenance_schema = _load_schema("maintenance", 1)
    for partition, offset, append_time, value in messages:
        header, body, content = value[:_HEADER_BYTES], BytesIO(value[_HEADER_BYTES:]), None
        if schema := schemas.get(header):
            content = _to_json_decision(schemaless_reader(body, schema))
        elif header == maintenance_header:
            record = schemaless_reader(body, maintenance_schema)
            if record["action"] == "ARCHIVE":
                orders = [(row["order_key"], row["last_sequence"]) for row in record["orders"]]
                content = ArchiveRecord(record["archive_id"], orders)
        yield partition, offset, append_time, content


def decode_outcomes(messages):
    """Yields (partition, offset, value, fields), including republished outcomes."""
    header, schema = _load_schema("outcome", 2)
    for partition, offset, _, value in messages:
        if not value.startswith(header):
            raise ValueError(f"{value!r} on partition {partition} has no outcome header")
        yield partition, offset, value, schemaless_reader(BytesIO(value[len(header) :]), schema)


def _to_json_decision(record):
    """Returns the Avro `record` as a client would write it in JSON, with no unset field."""
    details = record.pop("details") or {}
    decision = _omit_unset_fields(record)
    for name, value in _omit_unset_fields(details).items():
        if name == "zeroed_fields":
            decision |= dict.fromkeys(value, 0)
        elif isinstance(value, list):
            decision[name] = list(map(_omit_unset_fields, value))
        elif value != _DETAIL_DEFAULTS.get(name):
            decision[name] = value
    return decision


def _omit_unset_fields(record):
    return {name: value for name, value in record.items() if value not in (None, "")}


def _load_schema(name, version):
    def strip_logical_type(node):
        return node["type"] if "logicalType" in node else node

    text = (SCHEMAS / "avro" / f"{name}.v{version}.avsc").read_text()
    schema = json.loads(text, object_hook=strip_logical_type)
    schema_fingerprint = fingerprint(to_parsing_canonical_form(schema), "CRC-64-AVRO")
    return b"\xc3\x01" + bytes.fromhex(schema_fingerprint), parse_schema(schema)
