"""Lists every invalid field of a decision, although the validator raises at the first."""

import json
import re
from collections import Counter
from collections.abc import Callable
from typing import Any

from ...schemas.errors import InvalidDecision
from ...schemas.messages.decision import (
    Charge,
    Decision,
    Details,
    Fulfilled,
    Kind,
    Line,
    get_field_markers,
)
from ...schemas.messages.terms import AMOUNT_FIELDS, PLATFORM, TAX
from ...schemas.messages.validation import MAX_ID_CHARACTERS, truncate_text
from .problems import FieldError, Problem

MAX_ERRORS = 20
MAX_VALIDATED_BYTES = 1024 * 1024
"""The JSON size of a decision times its validations. One validation is always allowed."""

type _Path = tuple[str | int, ...]

_KINDS = {
    name: markers[0]
    for record_type in (Decision, Details, Line, Fulfilled, Charge)
    for name, markers in get_field_markers(record_type).items()
}
_FIELD_PATTERN = re.compile(r"(?!action \S+ (?:changes|requires))(\w+)(?:\[(\d+)\](?:\.(\w+))?)?")
_UNKNOWN_FIELD_PATTERN = re.compile(r'"((\w+)\[(\d{1,9})\]\.)?', re.ASCII)
_CROSS_FIELD_PATTERN = re.compile(
    r"lines (and fees )?total|discount is \d+; the maximum|\w+ is 0, which could mean unset"
    r"|\S+ is (\w+, like the payer|set beside rate_bps)"
    rf"|zeroed_fields has '({'|'.join(AMOUNT_FIELDS)})'"
)
"""Matches an error that depends on other fields, and that a placeholder can therefore cause."""


def list_field_errors(
    fields: object, validate: Callable[[Any], object], prefix: str = ""
) -> list[FieldError]:
    """Returns the errors of `validate`, with `prefix` before each pointer.

    To reveal the next error, an invalid field is replaced by a placeholder, and removed if it is
    still invalid. An error that depends on several fields is listed only if it is the first.
    """
    messages: dict[_Path, str] = {}
    repair_counts = Counter[_Path]()
    path: _Path = ()
    remaining_bytes, size = MAX_VALIDATED_BYTES, 0
    while len(messages) < MAX_ERRORS and remaining_bytes >= size:
        try:
            validate(fields)
            break
        except Problem:
            pass  # The caller may not send the last placeholder, which `path` still locates.
        except InvalidDecision as error:
            path = _locate_error(message := str(error), fields)
            is_single_field = path and not _CROSS_FIELD_PATTERN.match(message)
            if not messages or (is_single_field and not _overlaps_any(path, repair_counts)):
                messages[path] = message
        repair_counts[path] += 1
        # Removing an item of a list would change the later items' pointers.
        if not path or repair_counts[path] > (1 if isinstance(path[-1], int) else 2):
            break
        size = size or len(json.dumps(fields))
        remaining_bytes -= size
        placeholder = _create_placeholder(path) if repair_counts[path] == 1 else None
        fields = _replace_value(fields, path, placeholder)
    return [FieldError(prefix + _format_pointer(path), text) for path, text in messages.items()]


def _overlaps_any(path: _Path, repair_counts: Counter[_Path]) -> bool:
    """Returns whether `path` is a placeholder, or is inside one."""
    return any(path[:length] in repair_counts for length in range(1, len(path) + 1))


def _locate_error(message: str, fields: Any) -> _Path:
    """Returns the field that `message` starts with, or () if the message names no field."""
    if match := _UNKNOWN_FIELD_PATTERN.match(message):
        return _locate_unknown_field(match, fields)
    if not (match := _FIELD_PATTERN.match(message)) or match[1] not in _KINDS:
        return ()
    path = tuple(int(part) if part.isdigit() else part for part in match.groups() if part)
    if _KINDS[name := match[1]] is Kind.METADATA and message.startswith(f"{name}["):
        for key in fields[name]:
            if message.startswith((f"{name}[{_quote_name(key)}]", f"{name}[{key!r}]")):
                return name, key
    return path


def _locate_unknown_field(match: re.Match[str], fields: Any) -> _Path:
    """Searches the keys, because the message truncates a long key, and a key can look nested."""
    for key in fields:
        if match.string.startswith(_quote_name(key)):
            return (key,)
    if match[1]:
        name, index = match[2], int(match[3])
        for key in fields[name][index]:
            if match.string.startswith(_quote_name(match[1] + key)):
                return name, index, key
    return ()


def _quote_name(name: str) -> str:
    return truncate_text(json.dumps(name))


def _create_placeholder(path: _Path) -> object:
    """Returns a valid value for `path`, or None if the field can simply be absent."""
    # The items of a list must have distinct ids.
    text = "_".join(["placeholder", *(str(key) for key in path if isinstance(key, int))])
    items: dict[object, object] = {
        Line: {"sku": text, "quantity": 1, "unit_price": 10**9},
        Fulfilled: {"sku": text, "quantity": 1},
        Charge: {"code": text, "payer": PLATFORM, "payee": TAX, "amount": 1},
    }
    match path:
        case (str(name), int()):
            return items.get(_KINDS[name])
        case (_, str()):
            return None
        case (_, _, "payer"):
            return PLATFORM
        case (_, _, "payee"):
            return TAX
        case ("currency",):
            return "EUR"
    match kind := _KINDS.get(str(path[-1])):
        case Kind.ID | Kind.UPPERCASE:
            return text
        case Kind.MONEY | Kind.COUNT | Kind.QUANTITY | Kind.RATE:
            return 1
        case Kind.TIME:
            return "2000-01-01T00:00:00Z"
        case Kind.BOOLEAN:
            return True  # `historical` allows an `amount` of 0.
    return [items[kind]] if kind in items else None


def _replace_value(container: Any, path: _Path, value: object) -> Any:
    """Returns a copy that shares everything outside `path`. None removes the key."""
    key, copy = path[0], container.copy()
    if len(path) > 1:
        copy[key] = _replace_value(container[key], path[1:], value)
    elif value is None:
        copy.pop(key, None)
    else:
        copy[key] = value
    return copy


def _format_pointer(path: _Path) -> str:
    """Points to the enclosing object if the last key is too long or not valid Unicode."""
    keys = [str(key) for key in path]
    if keys and (len(keys[-1]) > MAX_ID_CHARACTERS or re.search("[\ud800-\udfff]", keys[-1])):
        keys.pop()
    return "".join(f"/{key.replace('~', '~0').replace('/', '~1')}" for key in keys)
