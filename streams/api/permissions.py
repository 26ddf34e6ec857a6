"""Checks a decision against its caller's role, and adds the fields that the token determines.

Whether a party owns the order, and may take the edge from the order's state, is decided by the
processor in log order, because of the decision's `actor`.
"""

from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from ...schemas.codecs.json_decision import parse_decision, read_id
from ...schemas.errors import InvalidDecision
from ...schemas.lifecycle.catalog import Catalog
from ...schemas.messages.decision import (
    NO_DETAILS,
    SET_COURIER,
    SET_MERCHANT,
    Decision,
    Details,
    get_field_markers,
)
from ...schemas.messages.terms import COURIER, MERCHANT
from ...schemas.messages.validation import MAX_ID_CHARACTERS, check_id, truncate_text
from .callers import MAX_PARTY_OPERATION_ID_CHARACTERS, SERVICE, Caller
from .problems import create_forbidden

_CAPACITY_ACTIONS = frozendict({MERCHANT: SET_MERCHANT, COURIER: SET_COURIER})
_COMMON_FIELDS = frozenset({"tenant", "lane", "operation_id", "action", "metadata"})
_EDGE_FIELDS = frozenset({"order_id", "expected_version", "wait_seconds", "attributes"})
_DECISION_FIELDS = frozenset(get_field_markers(Decision) | get_field_markers(Details))
_REQUIRED_FIELDS = frozendict(lane="-", operation_id="-", action="-")
_BLANK_DECISION = parse_decision(_REQUIRED_FIELDS)
_BLANK_DECISIONS = _BLANK_DECISION, replace(_BLANK_DECISION, details=NO_DETAILS)


def authorize_sender(caller: Caller) -> None:
    """Raises a 403 `Problem` if `caller` may send no decision at all."""
    if caller.role != SERVICE and not caller.party_id:
        raise create_forbidden(f"A {caller.role} may not send decisions.")


def authorize_decision(
    caller: Caller, fields: Mapping[str, Any], catalog: Catalog
) -> dict[str, Any]:
    """Returns the fields to validate and send. Raises a 403 `Problem`, or `InvalidDecision`."""
    token_fields = {"tenant": caller.tenant}
    if caller.lane is not None:
        token_fields["lane"] = caller.lane
    if caller.party_id:
        token_fields[caller.party_field] = caller.party_id
    for name, expected_value in token_fields.items():
        value = fields.get(name)
        if value not in (None, "") and read_id(name, value) != expected_value:
            raise create_forbidden(f"{name} differs from the token's; omit the field.")
    if caller.party_id:
        fields = _authorize_party(caller, fields, catalog)
    return {**fields, **token_fields}


def _authorize_party(caller: Caller, fields: Mapping[str, Any], catalog: Catalog) -> dict[str, Any]:
    operation_id = _require_id(fields, "operation_id", MAX_PARTY_OPERATION_ID_CHARACTERS)
    action = _require_id(fields, "action").upper()
    added_fields = {"operation_id": caller.to_stored_id(operation_id)}
    allowed_fields = _COMMON_FIELDS | {caller.party_field}
    if action == _CAPACITY_ACTIONS.get(caller.role):
        allowed_fields |= {"capacity"}
    else:
        _check_edge(caller, action, fields.get("attributes"), catalog)
        allowed_fields |= _EDGE_FIELDS | ({"ready_at"} if caller.role == MERCHANT else set())
        added_fields["actor"] = caller.role
    kept_fields = {}
    for name, value in fields.items():
        # The validator rejects an unknown field, and suggests the closest name.
        if name in allowed_fields or name not in _DECISION_FIELDS:
            kept_fields[name] = value
        elif not _is_unset(name, value):
            problem = f"A {caller.role} may not send the field {name!r}"
            raise create_forbidden(f"{problem}; it may send {', '.join(sorted(allowed_fields))}.")
    return kept_fields | added_fields


def _is_unset(name: str, value: object) -> bool:
    """Returns whether `value` is empty or the default, as a generated client writes it."""
    try:
        return not value or parse_decision({**_REQUIRED_FIELDS, name: value}) in _BLANK_DECISIONS
    except InvalidDecision:
        return False


def _check_edge(caller: Caller, action: str, attributes: object, catalog: Catalog) -> None:
    """Rejects what no lifecycle allows, so that such a decision never reaches the log."""
    if action not in catalog.action_schemas_by_name:
        return  # The validator rejects an unknown action, and suggests the closest name.
    edges = [lifecycle.edges.get(action) for lifecycle in catalog.versions]
    own_edges = [edge for edge in edges if edge and caller.role in edge.actors]
    if not own_edges:
        raise create_forbidden(f"A {caller.role} may not send action {truncate_text(action)!r}.")
    for key, value in attributes.items() if isinstance(attributes, dict) else ():
        if value is not None and not any(key in edge.actor_attributes for edge in own_edges):
            problem = f"A {caller.role} may not set the attribute {truncate_text(key)!r}"
            raise create_forbidden(f"{problem} with action {action}.")


def _require_id(
    fields: Mapping[str, Any], name: str, max_characters: int = MAX_ID_CHARACTERS
) -> str:
    if (value := fields.get(name)) is None:
        raise InvalidDecision(f"{name} is missing; the field is required")
    check_id(name, text := read_id(name, value), max_characters)
    return text
