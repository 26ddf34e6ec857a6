"""Derives the JSON Schema of a decision from the annotations and limits that validate it.

The schema describes the canonical spelling. The parser also accepts others, such as "12" for 12.
No property has a `default`, because client generators would make such a property required.
"""

from typing import Any

from msgspec import Struct

from ...schemas.messages import validation
from ...schemas.messages.decision import (
    ACTOR_FIELDS,
    CARD,
    CASH,
    DEFAULT_LIFECYCLE,
    DEFAULT_PAYER,
    OPTIONAL,
    PAYERS,
    Charge,
    Decision,
    Details,
    Fulfilled,
    Kind,
    Line,
    get_field_markers,
)
from ...schemas.messages.terms import AMOUNT_FIELDS, CHARGE_ACCOUNTS, FULL_RATE_BPS
from . import limits
from .callers import MAX_PARTY_OPERATION_ID_CHARACTERS
from .endpoint import NO_NUL_PATTERN

type Schema = dict[str, Any]

REFERENCE_TEMPLATE = "#/components/schemas/{name}"

_STRING: Schema = {"type": "string", "pattern": NO_NUL_PATTERN}
_TEXT = _STRING | {"maxLength": validation.MAX_ID_CHARACTERS}
_ID = _TEXT | {"minLength": 1}
_COUNT = {"type": "integer", "format": "int64", "minimum": 0, "maximum": validation.MAX_AMOUNT}
_SCHEMAS_BY_KIND: dict[object, Schema] = {
    Kind.ID: _ID,
    Kind.TEXT: _TEXT,
    Kind.LOWERCASE: _ID,
    Kind.UPPERCASE: _ID,
    Kind.MONEY: _COUNT | {"description": "Minor units: 1250 for 12.50."},
    Kind.COUNT: _COUNT,
    Kind.QUANTITY: _COUNT,
    Kind.RATE: _COUNT | {"maximum": FULL_RATE_BPS, "description": "Basis points: 2500 for 25%."},
    Kind.TIME: {"type": "string", "format": "date-time"},
    Kind.BOOLEAN: {"type": "boolean"},
    Kind.METADATA: {"type": "object", "propertyNames": _STRING, "additionalProperties": _STRING},
    Kind.NAMES: {"type": "array", "items": {"type": "string", "enum": list(AMOUNT_FIELDS)}},
}
_FIELD_KEYWORDS: dict[type[Struct], dict[str, Schema]] = {
    Decision: {
        "tenant": {"description": "The token's tenant. Omit this field."},
        "lane": {"description": "Required, unless the token has a lane."},
        "operation_id": {
            "description": "Identifies the decision in its lane, so that a retry applies once. "
            "Required, unless `Idempotency-Key` is sent. A party's has at most "
            f"{MAX_PARTY_OPERATION_ID_CHARACTERS} characters."
        },
        "action": {"description": "An edge of an active lifecycle, or a built-in action."},
        "expected_version": {"description": "Apply only if the order has this version."},
        "wait_seconds": {
            "maximum": validation.MAX_WAIT_SECONDS,
            "description": "How long the decision waits if it arrives too early for the order.",
        },
    },
    Details: {
        "currency": {"pattern": f"^{validation.CURRENCY_PATTERN.pattern}$"},
        "lifecycle": {"description": f"Default `{DEFAULT_LIFECYCLE}`."},
        "lines": {"minItems": 1, "maxItems": validation.MAX_LINES},
        "fulfilled": {"maxItems": validation.MAX_LINES},
        "charges": {"maxItems": validation.MAX_CHARGES},
        "payer": {
            "enum": list(PAYERS),
            "description": f"Who bears a refund. Default `{DEFAULT_PAYER}`.",
        },
        "payment_method": {"enum": [CARD, CASH], "description": f"Default `{CARD}`."},
        "attributes": {
            "maxProperties": validation.MAX_ATTRIBUTES,
            "propertyNames": _ID,
            "additionalProperties": _TEXT,
        },
        "actor": {
            "enum": list(ACTOR_FIELDS),
            "description": "The party on whose behalf a service sends the decision.",
        },
    },
    Line: {"quantity": {"minimum": 1}, "options": {"maxLength": validation.MAX_OPTIONS_CHARACTERS}},
    Fulfilled: {},
    Charge: {
        "code": {"pattern": f"^{validation.CODE_PATTERN.pattern}$"},
        "payer": {"enum": list(CHARGE_ACCOUNTS)},
        "payee": {"enum": list(CHARGE_ACCOUNTS)},
    },
}
"""What a field's `Kind` does not determine."""
_DECISION_DESCRIPTION = (
    "A request to change an order, a capacity or a balance. The action determines which other "
    "fields are required or accepted. Null means absent."
)


def create_reference(name: str) -> Schema:
    return {"$ref": REFERENCE_TEMPLATE.format(name=name)}


def build_request_schemas() -> dict[str, Schema]:
    """Returns the components by name: `Decision`, `DecisionBatch`, and those they refer to."""
    properties = _build_properties(Decision, ["action"]) | _build_properties(Details, [])
    schemas = {
        "Decision": _build_object(_DECISION_DESCRIPTION, properties, ["action"]),
        "DecisionBatch": {
            "type": "array",
            "maxItems": limits.MAX_BATCH_DECISIONS,
            "items": {"allOf": [create_reference("Decision")], "required": ["operation_id"]},
        },
    }
    for item_type in Line, Fulfilled, Charge:
        markers = get_field_markers(item_type)
        required = [name for name in markers if OPTIONAL not in markers[name]]
        properties = _build_properties(item_type, required)
        schemas[_get_item_name(item_type)] = _build_object(item_type.__doc__, properties, required)
    return schemas


def _build_object(description: str | None, properties: Schema, required: list[str]) -> Schema:
    schema = {"type": "object", "properties": properties, "required": required}
    schema |= {"description": description} if description else {}
    return schema | {"additionalProperties": False}


def _build_properties(record_type: type[Struct], required: list[str]) -> dict[str, Schema]:
    properties = {}
    for name, (kind, *_) in get_field_markers(record_type).items():
        if isinstance(kind, type):
            schema: Schema = {"type": "array", "items": create_reference(_get_item_name(kind))}
        else:
            schema = _SCHEMAS_BY_KIND[kind]
        schema = schema | _FIELD_KEYWORDS[record_type].get(name, {})
        if "enum" in schema:
            schema = {key: value for key, value in schema.items() if _ID.get(key) != value}
            schema["type"] = "string"
        if name not in required:
            schema["type"] = [schema["type"], "null"]
            schema |= {"enum": [*schema["enum"], None]} if "enum" in schema else {}
        properties[name] = schema
    return properties


def _get_item_name(item_type: type) -> str:
    """An outcome's `Line` and `Charge` have other constraints, and so other components."""
    return f"Decision{item_type.__name__}"
