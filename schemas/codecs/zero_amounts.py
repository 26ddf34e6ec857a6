"""Decides whether an amount of 0 in a JSON decision sets that amount to 0, or means absent."""

from collections.abc import Mapping
from typing import Any

from ..errors import InvalidDecision
from ..messages.control import LEDGER_RULES_VERSION
from ..messages.decision import AMEND, NO_DETAILS, Details
from ..messages.terms import AMOUNT_FIELDS

_PARTIAL_CAPTURE_FIELDS = ("discount", "tax")
# Handwritten decisions also have an empty `charges` or `attributes`, so those prove nothing.
_DEFAULTED_FIELDS = [
    name for name in Details.__struct_fields__ if name not in ("charges", "attributes")
]


class AvroFields(dict[str, object]):
    """The fields of a foreign Avro record. An amount is 0 only if its type is nullable."""


def find_zeroed_fields(
    action: str, mapping: Mapping[str, object], fields: dict[str, Any], rules_version: int
) -> list[str]:
    """Returns the amount fields to set to 0. `fields` has the parsed details of `mapping`.

    Raises `InvalidDecision` if a 0 could be the default of a serializer that omits no field.
    """
    listed_names: list[str] = fields.get("zeroed_fields", [])
    if not (names := _get_zeroable_fields(action, fields, rules_version)):
        return listed_names
    zero_names = [name for name in names if fields.get(name) == 0 and name not in listed_names]
    if not zero_names or _has_nullable_amounts(mapping, names):
        return listed_names + zero_names
    if "zeroed_fields" in mapping and all(name in fields for name in names):
        return listed_names
    default_field = _find_explicit_default(mapping, fields, names)
    if default_field is None:
        return listed_names + zero_names
    # Release 0.1 accepted these zeros as absent, in a partial capture or an edge named AMEND.
    if rules_version < LEDGER_RULES_VERSION or (action != AMEND and "tax" not in mapping):
        return listed_names
    raise InvalidDecision(
        f"{zero_names[0]} is 0, which could mean unset, because {default_field} holds its default "
        "too; omit unset fields or write null, or list the amounts to set to 0 in zeroed_fields"
    )


def _get_zeroable_fields(
    action: str, fields: dict[str, Any], rules_version: int
) -> tuple[str, ...]:
    # With a currency, AMEND is a root edge from a lifecycle of release 0.1.
    if action == AMEND and rules_version > 1 and "currency" not in fields:
        return AMOUNT_FIELDS
    is_partial_capture = "fulfilled" in fields and rules_version >= LEDGER_RULES_VERSION
    return _PARTIAL_CAPTURE_FIELDS if is_partial_capture else ()


def _has_nullable_amounts(mapping: Mapping[str, object], zeroable_names: tuple[str, ...]) -> bool:
    """Returns whether the producer is known to write every unset amount as null."""
    if isinstance(mapping, AvroFields):
        return True
    # A 0 in an amount that the action does not accept shows that some amounts are not nullable.
    other_names = [name for name in AMOUNT_FIELDS if name not in zeroable_names]
    has_null_amount = any(mapping.get(name, 0) is None for name in AMOUNT_FIELDS)
    return has_null_amount and all(mapping.get(name) is None for name in other_names)


def _find_explicit_default(
    mapping: Mapping[str, object], fields: dict[str, Any], excluded_names: tuple[str, ...]
) -> str | None:
    """Returns a field of `mapping` that is not null and has no effect, if there is one."""
    for name in _DEFAULTED_FIELDS:
        is_default = name not in fields or fields[name] == getattr(NO_DETAILS, name)
        if is_default and name not in excluded_names and mapping.get(name) is not None:
            return name
    return None
