"""Reads decisions in Confluent's framing, with the writer schema from a registry."""

import json
from collections.abc import Callable
from datetime import datetime
from functools import cache
from operator import index
from typing import Any, cast

from fastavro import parse_schema

from ..errors import Undecodable
from ..messages.decision import SINCE_V2, Decision, Details, get_field_markers
from ..messages.terms import AMOUNT_FIELDS
from ..messages.validation import truncate_text
from ..times import UNSET_TIMES, to_micros
from .avro_reader import TIME_UNITS, build_avro_reader
from .framing import CONFLUENT_PREFIX_BYTES, Schema, build_avro_header, load_schema_versions
from .records import AVRO_READ_ERRORS, decode_record, read_complete_record, to_undecodable
from .zero_amounts import AvroFields

MAX_SCHEMA_BYTES = 64 * 1024
_MAX_DEPTH = 10
_MAX_TYPES = 2000
_PRIMITIVES = ("boolean", "int", "long", "float", "double", "bytes", "string")
_DECIMAL = "unvalidated-decimal"
_DECISION_TYPES = Decision, Details

type _NamedSchemas = dict[str, Schema]
type ReadFramed = Callable[[bytes, int], Decision | dict[str, object]]
"""A reader takes a framed value and the rules version. A foreign schema yields a JSON mapping."""


def build_framed_reader(text: str) -> ReadFramed:
    """Builds a reader for schema `text`. Raises `Undecodable` for an unsupported schema."""
    try:
        if (size := len(text.encode())) > MAX_SCHEMA_BYTES:
            raise ValueError(f"the schema has {size:,} bytes; the limit is 64 KiB")
        schema = json.loads(text, object_hook=_strip_non_time_logical_types)
        if not isinstance(schema, dict) or schema.get("type") != "record":
            raise ValueError("the top-level type is not an Avro record")
        named_schemas: dict[str, Any] = {}
        parsed_schema = parse_schema(schema, named_schemas=named_schemas)
        if any(name.rpartition(".")[2] in ("null", *_PRIMITIVES) for name in named_schemas):
            raise ValueError("a named type has the name of a primitive type")
        _count_types(parsed_schema, named_schemas, 0)
        fingerprints = _compute_fingerprints(schema)
        read_foreign = _build_foreign_reader(text, parsed_schema, named_schemas)
        native_fingerprints = [*map(_compute_fingerprints, load_schema_versions("decision"))]
        if fingerprints in native_fingerprints:
            is_v1_schema = fingerprints == native_fingerprints[0]
            return _build_native_reader(fingerprints[0], None if is_v1_schema else read_foreign)
        return read_foreign
    except Exception as error:  # fastavro's errors have no common base class.
        cause = truncate_text(str(error)).encode(errors="replace").decode()
        raise Undecodable("unknown_schema", f"The writer schema is unsupported: {cause}.") from None


@cache
def _get_known_fields(record_types: tuple[Any, ...], is_v1: bool) -> dict[str, tuple[Any, ...]]:
    """Maps each field that the rules know in `record_types` to the record types nested in it."""
    known_fields: dict[str, tuple[Any, ...]] = {
        name: (kind,) if isinstance(kind, type) else ()
        for record_type in record_types
        for name, (kind, *markers) in get_field_markers(record_type).items()
        if not (is_v1 and SINCE_V2 in markers)
    }
    return known_fields | ({"details": record_types} if Decision in record_types else {})


class _FieldFilter:
    """Removes unknown fields and unset amounts from a record and its nested records."""

    def __init__(
        self, schema: Any, named_schemas: _NamedSchemas, record_types: tuple[Any, ...], is_v1: bool
    ) -> None:
        fields = _get_fields(schema, named_schemas)
        known_fields = _get_known_fields(record_types, is_v1)
        self._is_v1 = is_v1
        unknown_fields = [field for field in fields if field["name"] not in known_fields]
        self._defaults = {field["name"]: field.get("default") for field in unknown_fields}
        self._named_schemas = named_schemas
        self._types = _group_field_types(fields)
        self._non_nullable_amounts = [
            field["name"]
            for field in fields
            if field["name"] in known_fields.keys() & AMOUNT_FIELDS
            and not (is_v1 or _find_branches(field["type"], named_schemas, ("null",)))
        ]
        self._nested_filters = {
            field["name"]: _FieldFilter(field["type"], named_schemas, nested_types, is_v1)
            for field in fields
            if (nested_types := known_fields.get(field["name"]))
        }

    def remove_fields(self, value: object) -> None:
        for record in value if isinstance(value, list) else [value]:
            if not isinstance(record, dict):
                continue
            for name, default in self._defaults.items():
                # Ignore only an unset field: any other value, even the default, could be a fee.
                content = record.pop(name, None)
                if self._is_v1:
                    is_unset = content in (None, default)
                else:
                    is_unset = _is_zero_value(content, self._types[name], self._named_schemas)
                if not is_unset:
                    raise Undecodable(
                        "unknown_schema",
                        f"This release does not support the field {truncate_text(str(name))!r}. "
                        "Upgrade the processors before the producers, "
                        "or move the field into metadata.",
                    )
            # A type with no null writes 0 for an unset amount, so that 0 must not change an order.
            for name in self._non_nullable_amounts:
                if (amount := record.get(name)) is not None and (
                    amount == "0" or _is_zero_value(amount, self._types[name], self._named_schemas)
                ):
                    record[name] = None
            for name, nested_filter in self._nested_filters.items():
                nested_filter.remove_fields(record.get(name))


def _is_zero_value(value: object, schema: Any, named_schemas: _NamedSchemas) -> bool:
    """Returns whether `value` is zero in every branch of `schema` that could have produced it."""
    if isinstance(value, datetime):
        return to_micros(value) in UNSET_TIMES
    if not value:
        return True
    if isinstance(value, bytes):
        branches = _find_branches(schema, named_schemas, ("bytes", "fixed"))
        return not any(value) and all(
            isinstance(branch, dict) and branch.get("logicalType") == _DECIMAL
            for branch in branches
        )
    if isinstance(value, dict) and not _find_branches(schema, named_schemas, ("map",)):
        types = _group_field_types(_get_fields(schema, named_schemas))
        return all(_is_zero_value(item, types[name], named_schemas) for name, item in value.items())
    return False


def _find_branches(schema: Any, named_schemas: _NamedSchemas, kinds: tuple[str, ...]) -> list[Any]:
    schema, kind = _resolve_schema(schema, named_schemas)
    if isinstance(schema, list):
        return [leaf for branch in schema for leaf in _find_branches(branch, named_schemas, kinds)]
    return [schema] if kind in kinds else []


def _group_field_types(fields: list[dict[str, Any]]) -> dict[str, list[Any]]:
    """Returns the types by field name. Several records of a union may use the same name."""
    types: dict[str, list[Any]] = {}
    for field in fields:
        types.setdefault(field["name"], []).append(field["type"])
    return types


def _build_native_reader(header: bytes, read_under_v1: ReadFramed | None) -> ReadFramed:
    """Builds a reader for one of Orderlane's schemas. To release 0.1, a later one was foreign."""

    def read(value: bytes, rules_version: int) -> Decision | dict[str, object]:
        if rules_version == 1 and read_under_v1:
            return read_under_v1(value, rules_version)
        return cast(Decision, decode_record(header + value[CONFLUENT_PREFIX_BYTES[value[0]] :]))

    return read


def _build_foreign_reader(text: str, schema: Any, named_schemas: _NamedSchemas) -> ReadFramed:
    """Builds a reader that matches a foreign schema's fields by name, in `details` or at top level.

    `schema` and `named_schemas` are the result of parsing `text`.
    """
    # Only version 2 reads decimals. A separate parse keeps the defaults of version 1 unchanged.
    marked_named_schemas: dict[str, Any] = {}
    marked_schema = parse_schema(json.loads(text, object_hook=_mark_decimals), marked_named_schemas)
    v1_filter = _FieldFilter(schema, named_schemas, _DECISION_TYPES, is_v1=True)
    v2_filter = _FieldFilter(marked_schema, marked_named_schemas, _DECISION_TYPES, is_v1=False)
    read_record = build_avro_reader(schema, named_schemas)

    def read(value: bytes, rules_version: int) -> dict[str, object]:
        try:
            record = read_complete_record(read_record, value, CONFLUENT_PREFIX_BYTES[value[0]])
        except AVRO_READ_ERRORS as error:
            raise to_undecodable(error) from None
        (v2_filter if rules_version > 1 else v1_filter).remove_fields(record)
        details = record.pop("details", None) or {}
        if not isinstance(details, dict) or details.keys() & record.keys():
            message = "The field details is not a record, or duplicates a field."
            raise Undecodable("malformed", message)
        return AvroFields(record | details)

    return read


def _strip_non_time_logical_types(node: dict[str, Any]) -> dict[str, Any]:
    if node.get("logicalType") not in tuple(TIME_UNITS):
        node.pop("logicalType", None)
    return node


def _mark_decimals(node: dict[str, Any]) -> dict[str, Any]:
    """Renames the logical type so that fastavro does not reject an invalid precision or scale."""
    if node.get("logicalType") == "decimal" and node.get("type") in ("bytes", "fixed"):
        return node | {"logicalType": _DECIMAL}
    return _strip_non_time_logical_types(node)


def _compute_fingerprints(schema: Schema) -> tuple[bytes, bytes]:
    """Returns the Avro fingerprint, which ignores time units, and a unit-sensitive fingerprint."""

    def mark_micros(node: dict[str, Any]) -> dict[str, Any]:
        is_micros = node.get("logicalType") == "timestamp-micros" and node["type"] == "long"
        return node | {"type": "double"} if is_micros else node

    marked_schema = json.loads(json.dumps(schema), object_hook=mark_micros)
    return build_avro_header(schema), build_avro_header(marked_schema)


def _resolve_schema(schema: Any, named_schemas: _NamedSchemas) -> tuple[Any, Any]:
    """Returns the definition of `schema`, with a name resolved, and its Avro type."""
    if isinstance(schema, str):
        schema = named_schemas.get(schema, schema)
    return schema, schema["type"] if isinstance(schema, dict) else schema


def _get_fields(schema: Any, named_schemas: _NamedSchemas) -> list[dict[str, Any]]:
    schema, kind = _resolve_schema(schema, named_schemas)
    if isinstance(schema, list):
        return [field for branch in schema for field in _get_fields(branch, named_schemas)]
    if kind == "array":
        return _get_fields(schema["items"], named_schemas)
    return schema["fields"] if kind == "record" else []


def _count_types(schema: Any, named_schemas: _NamedSchemas, depth: int) -> int:
    """Counts the types in `schema`. Rejects zero-width types, whose item count has no bound."""
    if depth > _MAX_DEPTH:
        raise ValueError(f"a type is recursive or nested too deeply (limit: {_MAX_DEPTH} levels)")
    schema, kind = _resolve_schema(schema, named_schemas)
    child_types: list[Any] = []
    if isinstance(schema, list):
        child_types = [branch for branch in schema if branch not in ("null", {"type": "null"})]
    elif kind == "record":
        child_types = [field["type"] for field in schema["fields"]]
        names = {field["name"] for field in schema["fields"] if isinstance(field["name"], str)}
        if len(names) < len(child_types):
            raise ValueError(f"record type {schema['name']} has a missing or duplicate field name")
        if all(_resolve_schema(child, named_schemas)[1] == "record" for child in child_types):
            raise ValueError(f"record type {schema['name']} has zero length")
    elif kind in ("array", "map"):
        child_types = [schema["items" if kind == "array" else "values"]]
    elif not (kind in (*_PRIMITIVES, "enum") or (kind == "fixed" and index(schema["size"]) > 0)):
        raise ValueError(f"type {kind} is unknown or has zero length")
    count = 1
    for child_type in child_types:
        count += _count_types(child_type, named_schemas, depth + 1)
        if count > _MAX_TYPES:
            raise ValueError(f"the schema has more than {_MAX_TYPES:,} types")
    return count
