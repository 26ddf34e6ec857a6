"""Decodes a record of the decisions topic into the entry that the rules process."""

import json
from contextlib import suppress

from ..errors import InvalidDecision, Undecodable
from ..messages import digests
from ..messages.control import RULES_VERSION, Directive, Maintenance
from ..messages.decision import DEFAULT_TENANT, Decision
from ..messages.entries import Control, Operation
from ..messages.maintenance import check_maintenance
from ..messages.validation import MAX_DECISION_BYTES, check_limits, check_size, to_storable_decision
from ..times import UNSET_TIMES
from ..trees import MAX_DEPTH, is_too_deep, measure_text_length
from .envelopes import unwrap_envelopes
from .framing import AVRO_MARKER, has_confluent_prefix
from .json_decision import JSON_DECODER, parse_decision, read_id
from .records import Record, decode_record, encode_decision
from .registry_schemas import ReadFramed
from .zero_amounts import AvroFields

type _Fields = dict[str, object]
"""A decision's unparsed fields by name, from JSON or a foreign Avro schema."""

MAX_VALUE_BYTES = 4 * MAX_DECISION_BYTES
"""A record value larger than `MAX_VALUE_BYTES` is rejected before decoding."""
_SIZE_LIMITS = "the limit is 1 MiB for a value, and 256 KiB for a decision"
_MARKER_BYTE = AVRO_MARKER[0]


def decode_entry(
    value: bytes | None,
    is_json: bool,
    offset: int,
    recorded_at: int,
    read_framed: ReadFramed | None = None,
    rules_version: int = RULES_VERSION,
) -> tuple[Operation | Control, str | None]:
    """Decodes `value` and returns the entry and its lane. Raises `Undecodable`.

    The lane is not truncated, because the full lane determines the target partition.
    """
    if not value:
        state = "null" if value is None else "empty"
        raise Undecodable(f"{state}_value", f"The record's value is {state}.")
    if len(value) > MAX_VALUE_BYTES:
        raise Undecodable("too_large", f"The value has {len(value):,} bytes; {_SIZE_LIMITS}.")
    payload: Record | _Fields
    if is_json:
        payload = _read_json(value, rules_version)
    elif value[0] == _MARKER_BYTE:
        payload = decode_record(value, rules_version)
    else:
        payload = _read_other_encoding(value, read_framed, rules_version)
    if isinstance(payload, Decision):
        if rules_version > 1:
            _clear_unset_values(payload)
        decision, content, validation_error = payload, digests.compute_content_digest(payload), None
    elif isinstance(payload, dict):
        decision, content, validation_error = _parse_mapping(payload, rules_version)
    else:
        if isinstance(payload, Maintenance):
            check_maintenance(payload)
        lane = payload.lane if isinstance(payload, Directive) else None
        return Control(offset, recorded_at, payload), lane
    if not decision.lane:
        raise Undecodable("no_lane", "The decision has no lane.")
    if not decision.operation_id:
        raise Undecodable("no_operation_id", "The decision has no operation_id.")
    key = digests.compute_operation_key(decision)
    operation = Operation(offset, recorded_at, decision, key, content, validation_error)
    try:
        check_size(value)
        check_limits(decision, rules_version)
        # Enum symbols can expand to lines that no outcome could hold.
        if type(payload) is AvroFields and decision.details and decision.details.needs_v2:
            check_size(encode_decision(decision))
    except InvalidDecision as error:
        operation.validation_error = validation_error or str(error)
    if operation.validation_error:
        operation.decision = to_storable_decision(decision)
    return operation, decision.lane


def _read_other_encoding(
    value: bytes, read_framed: ReadFramed | None, rules_version: int
) -> Record | _Fields:
    """Reads a value that has neither the JSON header nor Avro's single-object marker."""
    if has_confluent_prefix(value, rules_version):
        if read_framed:
            return _check_decoded_size(read_framed(value, rules_version))
        hint = "To decode the value, set ORDERLANE_SCHEMA_REGISTRY on the processors."
        raise Undecodable("unknown_encoding", f"The value may be in Confluent's framing. {hint}")
    text = value.lstrip(b"\xef\xbb\xbf \t\r\n")
    if rules_version > 1 and text.startswith((b"{", b"[", b'"')):
        return _read_json(value, rules_version)
    if text.startswith((b"{", b"[")):
        detail = "A JSON value needs the header content-type: application/json."
        raise Undecodable("unlabelled_json", detail)
    return decode_record(value)


def _clear_unset_values(decision: Decision) -> None:
    """Sets each unset time and empty line text of an Avro `decision` to None, as JSON does."""
    if decision.at in UNSET_TIMES:
        decision.at = None
    if decision.expires_at in UNSET_TIMES:
        decision.expires_at = None
    if details := decision.details:
        if details.deadline in UNSET_TIMES:
            details.deadline = None
        if details.activate_at in UNSET_TIMES:
            details.activate_at = None
        if details.ready_at in UNSET_TIMES:
            details.ready_at = None
        for line in details.lines or ():
            line.name, line.options = line.name or None, line.options or None


def _read_json(value: bytes, rules_version: int) -> _Fields:
    try:
        fields = JSON_DECODER.decode(value.decode("utf-8-sig"))
        if rules_version > 1:
            fields = unwrap_envelopes(fields)
    except RecursionError:
        raise _build_nesting_error() from None
    except ValueError as error:
        raise Undecodable("malformed_json", f"The value is not JSON: {error}.") from None
    if not isinstance(fields, dict):
        detail = f"The value is JSON of type {type(fields).__name__}, expected an object."
        raise Undecodable("malformed_json", detail)
    return fields


def _check_decoded_size(payload: Decision | _Fields) -> Decision | _Fields:
    """Limits the decoded size: in a foreign schema, a byte can expand to a long symbol or name."""
    if isinstance(payload, dict) and (size := measure_text_length(payload)) > MAX_VALUE_BYTES:
        raise Undecodable("too_large", f"The value expands to {size:,} bytes; {_SIZE_LIMITS}.")
    return payload


def _parse_mapping(fields: _Fields, rules_version: int) -> tuple[Decision, int, str | None]:
    try:
        decision = parse_decision(fields, rules_version)
    except InvalidDecision as error:
        if is_too_deep(fields):
            raise _build_nesting_error() from None
        return *_parse_invalid_decision(fields, rules_version), str(error)
    validation_error = None
    if decision.metadata and (size := measure_text_length(decision.metadata)) > MAX_DECISION_BYTES:
        validation_error = f"metadata has {size:,} characters; the limit is 256 KiB"
    return decision, digests.compute_content_digest(decision), validation_error


def _parse_invalid_decision(fields: _Fields, rules_version: int) -> tuple[Decision, int]:
    """Returns the identifiers and content digest of a JSON decision that has an invalid field."""
    content = {key: value for key, value in fields.items() if key not in digests.NON_CONTENT_FIELDS}
    with suppress(InvalidDecision):
        decision = parse_decision(type(fields)(content), rules_version)
        return decision, digests.compute_content_digest(decision)
    has_tenant = fields.get("tenant") is not None
    tenant = _read_id_or_empty(fields, "tenant") if has_tenant else DEFAULT_TENANT
    if not tenant:
        raise Undecodable("no_tenant", "The decision's tenant is not a valid id.")
    decision = Decision(
        tenant=tenant,
        lane=_read_id_or_empty(fields, "lane"),
        operation_id=_read_id_or_empty(fields, "operation_id"),
        action=_read_id_or_empty(fields, "action").upper(),
        order_id=_read_id_or_empty(fields, "order_id") or None,
    )
    canonical_json = json.dumps(content, sort_keys=True, default=repr)
    return decision, digests.compute_digest(canonical_json.encode())


def _build_nesting_error() -> Undecodable:
    return Undecodable("malformed_json", f"The JSON nesting depth exceeds {MAX_DEPTH} levels.")


def _read_id_or_empty(fields: _Fields, field: str) -> str:
    try:
        return read_id(field, fields.get(field))
    except InvalidDecision:
        return ""
