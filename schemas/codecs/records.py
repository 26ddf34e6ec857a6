"""Encodes and decodes decisions and control records in Avro's single-object encoding."""

from functools import lru_cache
from typing import Any

import msgspec

from ..errors import Undecodable
from ..messages.control import RULES_VERSION, Configuration, ControlRecord, Directive, Maintenance
from ..messages.decision import Charge, Decision, Details, Fulfilled, Line
from . import framing
from .avro_reader import Read, build_avro_reader
from .avro_writer import build_avro_writer, build_field_getter, build_tuple_writer
from .framing import AVRO_MARKER, HEADER_BYTES, Schema

type Record = Decision | ControlRecord

_VERSIONS: dict[type[Record], list[Schema]] = {
    record_type: framing.load_schema_versions(record_type.__name__.lower())
    for record_type in (Decision, Configuration, Directive, Maintenance)
}
_CONTROL_WRITERS = {
    record_type: [
        (framing.build_avro_header(schema), build_avro_writer(framing.slice_schema(schema)))
        for schema in _VERSIONS[record_type]
    ]
    for record_type in (Configuration, Directive, Maintenance)
}
_DECISION_SCHEMA = _VERSIONS[Decision][-1]
DECISION_HEADERS = tuple(map(framing.build_avro_header, _VERSIONS[Decision]))
"""The header of each version of the decision schema, oldest first."""
_RULES_V2_HEADERS = (*DECISION_HEADERS[1:], *map(framing.build_avro_header, _VERSIONS[Maintenance]))
"""The headers that release 0.1 did not know, which are dead letters under rules version 1."""
_UNIQUE_FIELDS = framing.slice_schema(_DECISION_SCHEMA, stop="tenant")
_write_unique_fields = build_avro_writer(_UNIQUE_FIELDS)
# These fields (lane, action, version) repeat across decisions, so their encoding is cached.
_RECURRING_FIELDS = framing.slice_schema(_DECISION_SCHEMA, "tenant", "metadata")
_get_recurring_fields = build_field_getter(_RECURRING_FIELDS)
_write_recurring_fields = lru_cache(maxsize=8192)(build_tuple_writer(_RECURRING_FIELDS))
_NESTED_FIELD_WRITERS = [
    build_avro_writer(framing.slice_schema(schema, "metadata")) for schema in _VERSIONS[Decision]
]
_read_unique_fields = build_avro_reader(_UNIQUE_FIELDS, {}, {"Slice": tuple})
_NESTED_TYPES = frozendict(
    {f"orderlane.{type_.__name__}": type_ for type_ in (Details, Line, Fulfilled, Charge)}
)
_MAX_CACHED_BYTES = 256
_MAX_CACHE_ENTRIES = 32_768
AVRO_READ_ERRORS = (IndexError, ValueError, OverflowError)


class RecordReader:
    """Decodes values of one writer schema. A field that the schema lacks takes its default."""

    def __init__(self, record_type: type[Record], schema: Schema) -> None:
        self._record_type = record_type
        start = "tenant" if record_type is Decision else None
        self._suffix_reader = build_avro_reader(
            framing.slice_schema(schema, start), {}, _NESTED_TYPES
        )
        self._suffix_cache: dict[bytes, Any] = {}

    def read(self, value: bytes) -> Record:
        if self._record_type is not Decision:
            control: Record = self._read_suffix(value[HEADER_BYTES:])
            return control
        (operation_id, order_id, at), end = _read_unique_fields(value, HEADER_BYTES)
        # The fields after `at` (lane, action, version) repeat, so the decoded suffix is cached.
        suffix = value[end:]
        template = self._suffix_cache.get(suffix) or self._read_suffix(suffix)
        decision: Decision = template.__copy__()
        decision.operation_id, decision.order_id, decision.at = operation_id, order_id, at
        return decision

    def _read_suffix(self, suffix: bytes) -> Any:
        fields = read_complete_record(self._suffix_reader, suffix, 0)
        fields.setdefault("operation_id", "")
        record: Record = msgspec.convert(fields, self._record_type)
        if isinstance(record, Decision) and len(suffix) < _MAX_CACHED_BYTES:
            record.tenant, record.lane = intern_name(record.tenant), intern_name(record.lane)
            record.action = intern_name(record.action)
            if not (record.metadata or record.details):
                if len(self._suffix_cache) >= _MAX_CACHE_ENTRIES:
                    self._suffix_cache.clear()
                self._suffix_cache[suffix] = record
        return record


READERS_BY_HEADER = {
    framing.build_avro_header(schema): RecordReader(record_type, schema)
    for record_type, versions in _VERSIONS.items()
    for schema in versions
}


def encode_decision(decision: Decision) -> bytes:
    """Encodes `decision` with the oldest sufficient schema, so older releases can decode it."""
    needs_v2 = decision.details is not None and decision.details.needs_v2
    prefix = DECISION_HEADERS[needs_v2] + _write_unique_fields(decision)
    recurring_fields = _write_recurring_fields(_get_recurring_fields(decision))
    return prefix + recurring_fields + _NESTED_FIELD_WRITERS[needs_v2](decision)


def encode_control(control: ControlRecord) -> bytes:
    """Encodes `control` with the oldest sufficient schema, so older releases can decode it."""
    needs_v2 = isinstance(control, Configuration) and control.rules_version > 1
    header, write = _CONTROL_WRITERS[type(control)][needs_v2]
    return header + write(control)


@lru_cache(maxsize=4096)
def intern_name(name: str) -> str:
    """Interns `name`, so that equal names are stored once and compare by identity."""
    return name


def decode_record(value: bytes, rules_version: int = RULES_VERSION) -> Record:
    """Decodes `value`, checking types but not limits. Raises `Undecodable`."""
    reader = READERS_BY_HEADER.get(value[:HEADER_BYTES])
    if reader is None or (rules_version == 1 and value.startswith(_RULES_V2_HEADERS)):
        raise _build_header_error(value)
    try:
        return reader.read(value)
    except AVRO_READ_ERRORS as error:
        raise to_undecodable(error) from None


def read_complete_record(read: Read, data: bytes, start: int) -> Any:
    """Reads one record at offset `start`. Raises `Undecodable` if `data` has trailing bytes."""
    record, end = read(data, start)
    if byte_count := len(data) - end:
        raise Undecodable("trailing_bytes", f"{byte_count:,} bytes follow the Avro record.")
    return record


def to_undecodable(error: Exception) -> Undecodable:
    if isinstance(error, IndexError):
        return Undecodable("truncated", "The value ends inside its Avro record.")
    return Undecodable("malformed", "The value does not match its Avro schema.")


def _build_header_error(value: bytes) -> Undecodable:
    if value.startswith(AVRO_MARKER) and len(value) < HEADER_BYTES:
        return Undecodable("truncated", "The value ends inside its Avro header.")
    if value.startswith(AVRO_MARKER):
        cause = f"No known schema has the fingerprint {value[2:HEADER_BYTES].hex()}."
        hint = "Upgrade the processors before the producers."
        return Undecodable("unknown_schema", f"{cause} {hint}")
    return Undecodable("unknown_encoding", "The value lacks Avro's single-object marker, C3 01.")
