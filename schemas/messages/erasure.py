"""Defines the personal fields of a decision, and removes them."""

import msgspec
from msgspec.structs import replace

from .decision import Decision

ERASED_DETAIL = "The detail was erased."
"""Replaces the `detail` of an erased rejection or dead letter, which can quote any value."""
PERSONAL_FIELDS = ("customer_id", "payment_ref", "attributes")
"""The fields of `Details`, and the columns of `order_rows`, that an erasure removes."""
PERSONAL_LINE_FIELD = "options"


def erase_decision(decision: Decision) -> Decision:
    """Returns the decision whose `metadata` and `details` an erased fact stores."""
    details = decision.details
    if details is not None:
        lines = details.lines and [replace(line, options=None) for line in details.lines]
        details = replace(details, lines=lines, **dict.fromkeys(PERSONAL_FIELDS))
    return replace(decision, metadata={}, details=details)


def erase_details_json(stored_json: str | None) -> str | None:
    """Removes the personal fields from the stored JSON of a `Details` or a `Terms`.

    The result equals the encoding of the erased struct. A corrupt value becomes None, since any
    part of it could be personal.
    """
    try:
        fields = erase_details_fields(msgspec.json.decode(stored_json or "null"))
    except msgspec.DecodeError, RecursionError:
        return None
    return None if fields is None else msgspec.json.encode(fields).decode()


def erase_details_fields(fields: object) -> dict[str, object] | None:
    """Applies `erase_details_json` to a value that is already decoded."""
    if not isinstance(fields, dict):
        return None
    result = {name: value for name, value in fields.items() if name not in PERSONAL_FIELDS}
    if isinstance(lines := result.get("lines"), list):
        result["lines"] = [
            {name: value for name, value in line.items() if name != PERSONAL_LINE_FIELD}
            for line in lines
            if isinstance(line, dict)
        ]
    return result
