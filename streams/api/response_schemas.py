"""Derives the JSON Schemas of the response bodies from their msgspec types."""

from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from typing import Any

import msgspec
from msgspec import inspect

from ...schemas.outcome import REJECTED, Outcome
from .callers import Caller
from .request_schemas import REFERENCE_TEMPLATE, Schema, create_reference
from .visibility import select_outcome_fields


def build_response_schemas(types: Sequence[Any]) -> tuple[dict[Any, Schema], dict[str, Schema]]:
    """Returns the schema of each of `types`, and the components that they refer to by name.

    `types` must include `Outcome` and `ProblemDetails`.
    """
    schemas, components = msgspec.json.schema_components(types, ref_template=REFERENCE_TEMPLATE)
    for node in _iterate_types(inspect.multi_type_info(types)):
        if isinstance(node, inspect.StructType):
            _describe_encoding(components[node.cls.__name__], node)
    outcome = components["Outcome"]
    outcome["required"] = _list_common_outcome_fields()
    outcome["description"] = "The result of a decision. A party receives only some fields."
    components["Line"]["properties"]["unit_price"] = {
        "type": ["integer", "null"],
        "description": "Null for a courier.",
    }
    components["ProblemDetails"]["properties"]["outcome"] = create_reference("Outcome")
    return dict(zip(types, schemas, strict=True)), components


def _describe_encoding(schema: Schema, struct: inspect.StructType) -> None:
    """Corrects a schema from msgspec, which describes what is decoded and not what is encoded."""
    if not struct.cls.__struct_config__.omit_defaults:
        schema["required"] = list(schema["properties"])
    for field in struct.fields:
        field_schema = schema["properties"][field.encode_name]
        # Client generators treat a property with a default as always present.
        field_schema.pop("default", None)
        members = field.type.types if isinstance(field.type, inspect.UnionType) else [field.type]
        if any(isinstance(member, inspect.DateTimeType) for member in members):
            field_schema.get("anyOf", [field_schema])[0]["format"] = "date-time"
        elif any(isinstance(member, inspect.IntType) for member in members):
            field_schema.get("anyOf", [field_schema])[0]["format"] = "int64"


def _iterate_types(nodes: Sequence[inspect.Type]) -> Iterator[inspect.Type]:
    for node in nodes:
        yield node
        match node:
            case inspect.StructType():
                yield from _iterate_types([field.type for field in node.fields])
            case inspect.UnionType():
                yield from _iterate_types(node.types)
            case inspect.CollectionType():
                yield from _iterate_types([node.item_type])


def _list_common_outcome_fields() -> list[str]:
    """Returns the fields that every caller gets: those of another party's outcome."""
    caller = Caller(tenant="t", role="customer", lane="l", party_id="c", expires_at=0)
    at = datetime.fromtimestamp(0, UTC)
    outcome = Outcome(status=REJECTED, detail="", at=at, partition=0, offset=0, sequence=0)
    return list(msgspec.to_builtins(select_outcome_fields(caller, outcome)))
