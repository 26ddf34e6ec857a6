"""Builds the OpenAPI 3.1 document from the endpoints and the types that validate their input."""

from collections.abc import Iterable, Mapping
from importlib.metadata import version
from inspect import getdoc
from typing import Any

import msgspec

from ...schemas.outcome import Outcome
from ..runtime.metrics import Health
from . import limits
from .decision_responses import Undecided
from .endpoint import TOKEN_PARAMETER, Endpoint
from .problems import JSON_TYPE, PROBLEM_TYPE, ProblemDetails
from .request_schemas import Schema, build_request_schemas, create_reference
from .response_schemas import build_response_schemas

_PROBLEM_DESCRIPTIONS = {
    400: "The request is malformed, and nothing was sent. `errors` points to each invalid field.",
    401: "The token is missing, invalid or expired.",
    403: "The token's role, lane or tenant does not allow the request.",
    404: "The resource does not exist, or is not the caller's. For a party, an order or an "
    "operation may also be archived.",
    408: "The body did not arrive in time.",
    409: "The decision is stale or rejected, which is final for its operation id.",
    410: "The order, or a ledger entry of the period, is archived. A decision had no effect now, "
    "and any earlier outcome of its operation id stands.",
    413: "The request is too large, or too deeply nested. A body has at most "
    f"{limits.MAX_BODY_BYTES:,} bytes, and a party's at most {limits.MAX_PARTY_BODY_BYTES:,}.",
    422: "The operation id was already used for a different decision.",
    429: "Too many requests are in progress.",
    500: "The request failed. The server's log has the cause.",
    503: "A server is unavailable. A decision may have been stored: retry with the same id.",
}
_EVENTS_GONE_DESCRIPTION = "The events after the event id are no longer retained."
_COMMON_STATUSES = (400, 401, 403, 413, 429, 500, 503)
_RETRY_AFTER = {
    "Retry-After": {
        "description": "The seconds to wait before a retry.",
        "required": True,
        "schema": {"type": "integer"},
    }
}
_PROBLEM_HEADERS: dict[int, Schema] = {
    401: {"WWW-Authenticate": {"required": True, "schema": {"type": "string"}}},
    429: _RETRY_AFTER,
    503: _RETRY_AFTER,
}
_LOCATION = {
    "Location": {
        "description": "The path from which to read the operation's outcome.",
        "required": True,
        "schema": {"type": "string"},
    }
}
_IDEMPOTENCY_KEY = {
    "name": "Idempotency-Key",
    "in": "header",
    "description": "Stands for `operation_id`, quoted or not. An empty value is ignored.",
    "schema": {"type": "string"},
}
_PREFER = {
    "name": "Prefer",
    "in": "header",
    "description": "`wait=N` waits up to N seconds for the outcome (default "
    f"{limits.DEFAULT_WAIT_SECONDS}, at most {limits.MAX_WAIT_SECONDS}). `respond-async` responds "
    "as soon as Kafka has the decision.",
    "schema": {"type": "string"},
}
_LAST_EVENT_ID = {
    "name": "Last-Event-ID",
    "in": "header",
    "description": "Resumes after this event, on any replica, with no gap and no repetition.",
    "schema": {"type": "string"},
}
_SECURITY_SCHEMES = {
    "bearer": {
        "type": "http",
        "scheme": "bearer",
        "bearerFormat": "JWT",
        "description": "A token from `orderlane token`, or from the configured issuer.",
    },
    "query_token": {
        "type": "apiKey",
        "in": "query",
        "name": TOKEN_PARAMETER,
        "description": "The same token, for an `EventSource`, which cannot set a header.",
    },
}
_STREAM_DESCRIPTION = (
    "Server-sent events, each with an applied outcome. The stream ends when the token expires. If "
    "Kafka has lost unread outcomes, a final `events_gone` event has the problem details of a 410."
)
_EVENT_SCHEMA = {
    "type": "object",
    "description": "One block of the stream. A block with no `data` only advances the id.",
    "properties": {
        "id": {"type": "string"},
        "retry": {"type": "integer"},
        "event": {
            "type": "string",
            "description": "`events_gone`. An outcome's event has no name.",
        },
        "data": {
            "type": "string",
            "contentMediaType": JSON_TYPE,
            "contentSchema": {
                "anyOf": [create_reference("Outcome"), create_reference("ProblemDetails")]
            },
        },
    },
}
_EXAMPLE_DECISION = {
    "lane": "mitte",
    "operation_id": "open-pizzeria",
    "action": "SET-MERCHANT",
    "merchant_id": "pizzeria",
    "capacity": 10,
}
_PENDING_SCHEMA = {"anyOf": [create_reference("Outcome"), create_reference("Undecided")]}


def build_openapi_document(endpoints: Iterable[Endpoint]) -> dict[str, Any]:
    endpoints = tuple(endpoints)
    types = [Outcome, ProblemDetails, Undecided, *(item.response_type for item in endpoints)]
    schemas_by_type, components = build_response_schemas(types)
    paths: dict[str, Schema] = {}
    for endpoint in endpoints:
        operation = _build_operation(endpoint, schemas_by_type[endpoint.response_type])
        paths.setdefault(endpoint.path, {})[endpoint.method.lower()] = operation
    paths["/healthz"] = {"get": _build_health_operation()}
    return {
        "openapi": "3.1.0",
        "info": {
            "title": "Orderlane",
            "version": version("orderlane"),
            "description": "Submits decisions, reads orders and balances, and streams outcomes. "
            "Percent-encode each id in a path, including any slash.",
        },
        "servers": [{"url": "/"}],
        "security": [{"bearer": []}],
        "paths": paths,
        "components": {
            "schemas": build_request_schemas() | components | {"Health": _build_health_schema()},
            "securitySchemes": _SECURITY_SCHEMES,
        },
    }


def _build_operation(endpoint: Endpoint, body_schema: Schema) -> Schema:
    summary, _, description = (getdoc(endpoint.handle) or "").partition("\n\n")
    parameters = _build_parameters(endpoint)
    responses = {200: _build_response("Success.", body_schema)}
    problem_statuses = [*_COMMON_STATUSES]
    operation: Schema = {"operationId": endpoint.handle.__name__, "summary": summary}
    operation |= {"description": description} if description else {}
    if endpoint.method == "GET" and not endpoint.is_stream:
        problem_statuses.append(404)
    if endpoint.can_be_archived or endpoint.is_stream:
        problem_statuses.append(410)
    descriptions = _PROBLEM_DESCRIPTIONS
    if endpoint.is_stream:
        parameters.append(_LAST_EVENT_ID)
        descriptions = descriptions | {410: _EVENTS_GONE_DESCRIPTION}
        operation["security"] = [{name: []} for name in _SECURITY_SCHEMES]
        responses[200] = _build_response(_STREAM_DESCRIPTION, _EVENT_SCHEMA, "text/event-stream")
    elif endpoint.method == "POST" and endpoint.response_type is Outcome:
        parameters += _IDEMPOTENCY_KEY, _PREFER
        problem_statuses += 404, 408, 409, 422
        operation["requestBody"] = _build_request_body("Decision", _EXAMPLE_DECISION)
        responses[200] = _build_response("The decision is applied.", body_schema)
        description = "Kafka has the decision, which is undecided, waiting or parked."
        responses[202] = _build_response(description, _PENDING_SCHEMA, headers=_LOCATION)
    elif endpoint.method == "POST":
        parameters.append(_PREFER)
        problem_statuses.append(408)
        operation["requestBody"] = _build_request_body("DecisionBatch", [_EXAMPLE_DECISION])
        description = "Each decision's final outcome, applied or not, in the request's order."
        responses[200] = _build_response(description, body_schema)
        description = "Kafka has every decision, and at least one is undecided, waiting or parked."
        responses[202] = _build_response(description, {"type": "array", "items": _PENDING_SCHEMA})
    elif endpoint.response_type is Outcome:
        description = "The operation is not known yet, and the processor has unread decisions."
        undecided_schema = create_reference("Undecided")
        responses[202] = _build_response(description, undecided_schema, headers=_RETRY_AFTER)
    for status in problem_statuses:
        description, headers = descriptions[status], _PROBLEM_HEADERS.get(status)
        problem_schema = create_reference("ProblemDetails")
        responses[status] = _build_response(description, problem_schema, PROBLEM_TYPE, headers)
    return operation | {
        "parameters": parameters,
        "responses": {str(status): responses[status] for status in sorted(responses)},
    }


def _build_parameters(endpoint: Endpoint) -> list[Schema]:
    _, components = msgspec.json.schema_components([endpoint.parameters])
    struct_schema = components[endpoint.parameters.__name__]
    parameters = []
    for name, schema in struct_schema["properties"].items():
        # A URL has no null: an optional parameter is omitted.
        if members := schema.pop("anyOf", None):
            [member] = [member for member in members if member != {"type": "null"}]
            schema |= member
        if schema.get("default", True) is None:
            del schema["default"]
        parameter = {
            "name": name,
            "in": "path" if f"{{{name}}}" in endpoint.path else "query",
            "required": name in struct_schema["required"],
            "schema": schema,
        }
        if description := schema.pop("description", None):
            parameter["description"] = description
        parameters.append(parameter)
    return parameters


def _build_request_body(name: str, example: object) -> Schema:
    content = {JSON_TYPE: {"schema": create_reference(name), "example": example}}
    return {"required": True, "content": content}


def _build_response(
    description: str,
    schema: Schema,
    media_type: str = JSON_TYPE,
    headers: Mapping[str, object] | None = None,
) -> Schema:
    response = {"description": description, "content": {media_type: {"schema": schema}}}
    return response | ({"headers": headers} if headers else {})


def _build_health_operation() -> Schema:
    schema = create_reference("Health")
    return {
        "operationId": "get_health",
        "summary": "Check whether this replica can accept decisions.",
        "security": [],
        "responses": {
            "200": _build_response("It can. Without PostgreSQL, `state` is `degraded`.", schema),
            "503": _build_response("It cannot. `cause` has the reason.", schema),
        },
    }


def _build_health_schema() -> Schema:
    """`Health` is a named tuple, which msgspec would describe as an array."""
    hints = Health.__annotations__
    properties = {name: msgspec.json.schema(hint) for name, hint in hints.items()}
    return {"type": "object", "properties": properties, "required": list(properties)}
