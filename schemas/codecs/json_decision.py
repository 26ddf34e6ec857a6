"""Parses and formats a decision as one flat JSON object, accepting common value formats."""

import json
import re
from collections.abc import Callable, Mapping
from datetime import UTC, datetime, timedelta
from difflib import get_close_matches
from functools import partial
from typing import Any
from uuid import UUID

import ciso8601
import msgspec

from ..errors import InvalidDecision
from ..messages.control import RULES_VERSION
from ..messages.decision import (
    AMEND,
    OPTIONAL,
    SINCE_V2,
    Charge,
    Decision,
    Details,
    Kind,
    find_fields,
    get_field_markers,
)
from ..messages.validation import truncate_text
from ..times import UNSET_TIMES, format_timestamp, to_micros
from .zero_amounts import find_zeroed_fields

type FieldReader = Callable[[str, Any], Any]
"""A reader takes the field's path, for error messages, and its JSON value."""
type Readers = dict[str, FieldReader]

_COARSE_FRACTION = re.compile(r"([^Tt ]+[Tt ]\d\d(:?\d\d)?)[.,](\d+)(.*)", re.ASCII)
_LEAP_SECOND = re.compile(r"([^Tt ]+[Tt ]\d\d:?\d\d:?)60(.*)", re.ASCII)
_ZONE_SUFFIX = re.compile(r"([^\[]+)(\[[\w/+=:.-]+\])+", re.ASCII)
_QUOTED_INTEGER = re.compile(r"-?(0|[1-9]\d{0,18})", re.ASCII)
_QUOTED_DECIMAL = re.compile(r"-?(0|[1-9]\d{0,18})\.\d{1,20}", re.ASCII)
_TIME_FIELDS = find_fields(Decision, Kind.TIME) + find_fields(Details, Kind.TIME)


def _build_unique_dict(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        for name, _ in pairs:
            if fields.pop(name, pairs) is pairs:
                raise InvalidDecision(f"key {_format_value(name)} appears twice; remove one")
    return fields


JSON_DECODER = json.JSONDecoder(object_pairs_hook=_build_unique_dict)
"""This decoder rejects a duplicate key, whereas the default decoder silently drops a value."""


def parse_decision(mapping: object, rules_version: int = RULES_VERSION) -> Decision:
    """Parses `mapping`, checking types but not limits. Raises `InvalidDecision`."""
    values = _to_mapping("", mapping)
    fields = _read_fields("", values, _READERS[rules_version], ("operation_id", "lane", "action"))
    if not _DETAIL_FIELDS.isdisjoint(fields):
        detail_fields = {name: fields.pop(name) for name in _DETAIL_FIELDS.intersection(fields)}
        if rules_version > 1:
            _remove_default_lists(detail_fields)
        if charges := detail_fields.get("charges"):
            is_amendment = fields["action"] == AMEND or "fulfilled" in detail_fields
            _clear_unused_prices(charges, is_amendment)
        zeroed_fields = find_zeroed_fields(fields["action"], values, detail_fields, rules_version)
        detail_fields["zeroed_fields"] = zeroed_fields
        fields["details"] = Details(**detail_fields)
    return Decision(**fields)


def to_json_mapping(decision: Decision) -> dict[str, Any]:
    """Returns the mapping that `parse_decision` accepts, omitting fields that are None or {}."""
    fields = msgspec.to_builtins(decision)
    fields |= fields.pop("details") or {}
    fields |= dict.fromkeys(fields.pop("zeroed_fields", ()), 0)
    return {
        name: format_timestamp(value) if name in _TIME_FIELDS else value
        for name, value in fields.items()
        if value not in (None, {})
    }


def read_id(field: str, value: object) -> str:
    if isinstance(value, str):
        return value if value.isascii() else _check_utf8(field, value)
    if isinstance(value, int | UUID) and not isinstance(value, bool):
        return str(value)
    raise _build_value_error(field, value, "write the value as text, in double quotes")


def _remove_default_lists(fields: dict[str, Any]) -> None:
    """No action accepts both `lines` and `fulfilled`, so beside the other an empty one is unset."""
    if "fulfilled" in fields and "lines" in fields:
        for name in "lines", "fulfilled":
            if not fields[name]:
                del fields[name]


def _clear_unused_prices(charges: list[Charge], is_amendment: bool) -> None:
    """Clears the 0 that a serializer writes for the unused one of `amount` and `rate_bps`.

    In an amendment, an `amount` of 0 could also remove the charge, so validation rejects the pair.
    """
    for charge in charges:
        if charge.amount is not None and charge.rate_bps == 0:
            charge.rate_bps = None
        elif charge.rate_bps and charge.amount == 0 and not is_amendment:
            charge.amount = None


def _to_mapping(prefix: str, value: object) -> Mapping[str, object]:
    if isinstance(value, (dict, Mapping)):
        return value
    if isinstance(value, msgspec.Struct):
        return msgspec.structs.asdict(value)
    subject = prefix.rstrip(".") or "the decision"
    raise _build_value_error(subject, value, "write an object, in braces")


def _read_fields(
    prefix: str, mapping: Mapping[str, object], readers: Readers, required: tuple[str, ...]
) -> dict[str, Any]:
    fields = {}
    for name, value in mapping.items():
        read = readers.get(name)
        if read is None:
            raise _build_unknown_field_error(prefix, str(name), readers)
        if value is not None and (value := read(prefix + name, value)) is not None:
            fields[name] = value
    for name in required:
        if name not in fields:
            raise InvalidDecision(f"{prefix}{name} is missing; the field is required")
    return fields


def _build_value_error(field: str, value: object, hint: str) -> InvalidDecision:
    return InvalidDecision(f"{field} is {_format_value(value)}; {hint}")


def _build_unknown_field_error(prefix: str, name: str, readers: Readers) -> InvalidDecision:
    matches = get_close_matches(truncate_text(name).lower(), readers, n=1, cutoff=0.7)
    hint = f"did you mean {matches[0]}?" if matches else "remove it, or move it into metadata"
    return InvalidDecision(f"{_format_value(prefix + name)} is an unknown field; {hint}")


def _check_utf8(field: str, text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InvalidDecision(f"{field} is not valid UTF-8 text; save the input as UTF-8") from None
    return text


def _build_integer_reader(convert: Callable[[object], int | str]) -> FieldReader:
    """Builds a reader that passes non-`int` values to `convert`, which returns an int or a hint."""

    def read(field: str, value: object) -> int:
        if type(value) is int:
            return value
        if isinstance(result := convert(value), str):
            raise _build_value_error(field, value, result)
        return result

    return read


def _convert_count(value: object, fraction_hint: str = "") -> int | str:
    """Converts a quoted number or an integral float to an int, or returns a hint for the user.

    Protobuf's JSON quotes 64-bit integers, and many languages write every number as a float.
    """
    if isinstance(value, str) and _QUOTED_INTEGER.fullmatch(value):
        return int(value)
    if isinstance(value, str) and _QUOTED_DECIMAL.fullmatch(value):
        value = float(value)
    if not isinstance(value, float):
        return "write a whole number, as an integer"
    return int(value) if value.is_integer() else f"write a whole number{fraction_hint}"


def _convert_rate(value: object) -> int | str:
    rate = _convert_count(value)
    return rate if isinstance(rate, int) else "write a whole number of basis points: 2500 for 25%"


def _convert_money(value: object) -> int | str:
    if isinstance(value, str) and _QUOTED_INTEGER.fullmatch(value):
        return int(value)
    hint = "write money as a whole number of minor units, with no point: 1250 for 12.50"
    if isinstance(value, float) or (isinstance(value, str) and _QUOTED_DECIMAL.fullmatch(value)):
        return f"a number with a decimal point could be in major units, so {hint}"
    return hint


def _read_boolean(field: str, value: object) -> bool:
    if type(value) is not bool:
        raise _build_value_error(field, value, "write true or false, with no quotes")
    return value


def read_time(field: str, value: Any, rules_version: int = RULES_VERSION) -> int:
    return _to_instant(field, _read_datetime(field, value, rules_version))


def _read_optional_time(field: str, value: Any) -> int | None:
    """Returns None for an unset time, which .NET writes with no offset or with the local offset."""
    timestamp = _read_datetime(field, value, rules_version=2)
    if timestamp.year <= 1970 and to_micros(timestamp.replace(tzinfo=UTC)) in UNSET_TIMES:
        return None
    instant = _to_instant(field, timestamp)
    return None if instant in UNSET_TIMES else instant


def _read_datetime(field: str, value: Any, rules_version: int) -> datetime:
    try:
        return value if isinstance(value, datetime) else _parse_time(value, rules_version)
    except ValueError, TypeError, OverflowError:
        hint = "write an ISO 8601 time, such as 2027-01-04T12:00:05Z"
        raise _build_value_error(field, value, hint) from None


def _to_instant(field: str, timestamp: datetime) -> int:
    if timestamp.tzinfo is None:
        hint = "add Z for UTC, or an offset like +01:00"
        raise InvalidDecision(f"{field} has no time zone, got {timestamp.isoformat()}; {hint}")
    return to_micros(timestamp)


def _parse_time(text: str, rules_version: int) -> datetime:
    """Extends ciso8601 with the Unicode minus, fractional hours or minutes, and leap seconds."""
    try:
        return ciso8601.parse_datetime(text)
    except ValueError:
        text = text.replace("\N{MINUS SIGN}", "-")
    # Ignore the zone name and use the UTC offset, so no outcome depends on the time zone database.
    if rules_version > 1 and (match := _ZONE_SUFFIX.fullmatch(text)):
        text = match[1]
    if match := _COARSE_FRACTION.fullmatch(text):
        unit = timedelta(minutes=1) if match[2] else timedelta(hours=1)
        return ciso8601.parse_datetime(match[1] + match[4]) + unit * float(f"0.{match[3]}")
    if match := _LEAP_SECOND.fullmatch(text):
        return ciso8601.parse_datetime(f"{match[1]}59{match[2]}") + timedelta(seconds=1)
    return ciso8601.parse_datetime(text)


def _read_metadata(field: str, value: object) -> dict[str, str]:
    if not isinstance(value, Mapping):
        raise _build_value_error(field, value, "write an object of text values")
    return {
        read_id(field, name): read_id(f"{field}[{_format_value(name)}]", text)
        for name, text in value.items()
        if text is not None
    }


def _read_names(field: str, value: object) -> list[str]:
    if not isinstance(value, list | tuple):
        raise _build_value_error(field, value, "write a list, in square brackets")
    return [read_id(field, name) for name in value]


def _build_list_reader(item_type: Any, rules_version: int) -> FieldReader:
    readers = _build_readers(item_type, rules_version)
    optional = find_fields(item_type, OPTIONAL) if rules_version > 1 else ()
    required = tuple(name for name in readers if name not in optional)

    def read_item(prefix: str, item: object) -> object:
        return item_type(**_read_fields(prefix, _to_mapping(prefix, item), readers, required))

    def read(field: str, value: object) -> list[object]:
        if not isinstance(value, list | tuple):
            raise _build_value_error(field, value, "write a list, in square brackets")
        return [read_item(f"{field}[{index}].", item) for index, item in enumerate(value)]

    return read


def _format_value(value: object) -> str:
    if isinstance(value, Mapping | list):
        return "a list" if isinstance(value, list) else "an object"
    is_json_scalar = value is None or isinstance(value, str | int | float)
    return truncate_text(json.dumps(value) if is_json_scalar else repr(value))


def _build_readers(record_type: Any, rules_version: int) -> Readers:
    readers_by_kind = _READERS_BY_KIND if rules_version > 1 else _V1_READERS_BY_KIND
    readers = {}
    for name, (kind, *markers) in get_field_markers(record_type).items():
        read = readers_by_kind.get(kind) or _build_list_reader(kind, rules_version)
        if rules_version > 1 and (SINCE_V2 in markers or kind is Kind.LOWERCASE):
            readers[name] = read if kind is Kind.MONEY else _skip_empty_value(read)
        elif SINCE_V2 not in markers:
            readers[name] = read
    return readers


def _skip_empty_value(read: FieldReader) -> FieldReader:
    """Reads "", [], {} and false as absent: protobuf, Go and .NET write them for an unset field."""
    return lambda field, value: read(field, value) or None


_WEIGHT_HINT = (
    ". For goods sold by weight, write quantity 1 with the price of the whole line as "
    "unit_price, or count in a smaller unit, such as 15 for 1.5 kg priced per 100 g"
)
_READERS_BY_KIND: dict[object, FieldReader] = {
    Kind.ID: read_id,
    Kind.TEXT: read_id,
    Kind.LOWERCASE: lambda field, value: read_id(field, value).lower(),
    Kind.UPPERCASE: lambda field, value: read_id(field, value).upper(),
    Kind.MONEY: _build_integer_reader(_convert_money),
    Kind.COUNT: _build_integer_reader(_convert_count),
    Kind.QUANTITY: _build_integer_reader(partial(_convert_count, fraction_hint=_WEIGHT_HINT)),
    Kind.RATE: _build_integer_reader(_convert_rate),
    Kind.TIME: _read_optional_time,
    Kind.BOOLEAN: _read_boolean,
    Kind.METADATA: _read_metadata,
    Kind.NAMES: _read_names,
}
# Rules version 1 accepts only JSON integers as numbers, and has no unset times.
_read_v1_count = _build_integer_reader(lambda _: "write a whole number, with no quotes")
_V1_MONEY_HINT = (
    "write money as a whole number of minor units, with no point or quotes: 1250 for 12.50"
)
_V1_READERS_BY_KIND: dict[object, FieldReader] = _READERS_BY_KIND | {
    Kind.MONEY: _build_integer_reader(lambda _: _V1_MONEY_HINT),
    Kind.COUNT: _read_v1_count,
    Kind.QUANTITY: _read_v1_count,
    Kind.TIME: partial(read_time, rules_version=1),
}
_DETAIL_FIELDS = frozenset(Details.__struct_fields__)
_READERS = {
    version: _build_readers(Decision, version) | _build_readers(Details, version)
    for version in range(1, RULES_VERSION + 1)
}
