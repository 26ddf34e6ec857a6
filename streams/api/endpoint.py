"""Declares an endpoint once, for the router and for the OpenAPI document."""

import re
from collections.abc import Awaitable, Callable
from typing import Annotated, Any
from urllib.parse import parse_qsl, quote, unquote

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import astuple
from starlette.requests import Request
from starlette.responses import Response

from ...schemas.messages.validation import MAX_ID_CHARACTERS, truncate_text
from .backend import Backend
from .callers import Caller
from .problems import Problem

TOKEN_PARAMETER = "access_token"
NO_NUL_PATTERN = r"^[^\x00]*$"
_MAX_PARAMETERS = 50
_ERROR_LOCATION_PATTERN = re.compile(r"(.*) - at `\$\.(\w+)`", re.DOTALL)

Id = Annotated[str, Meta(min_length=1, max_length=MAX_ID_CHARACTERS, pattern=NO_NUL_PATTERN)]


class Parameters(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The base of an endpoint's path and query parameters."""


class Call[Values: Parameters](Struct):
    backend: Backend
    caller: Caller
    parameters: Values
    request: Request
    verify_token: Callable[[], Awaitable[Caller]]
    """Verifies the request's token again, and raises a 401 `Problem` if it is no longer valid."""


class Endpoint(Struct, frozen=True):
    method: str
    path: str
    handle: Callable[[Call[Any]], Awaitable[Response]]
    """Its name is the OpenAPI operation id and a metric label. Its docstring is the summary."""
    parameters: type[Parameters] = Parameters
    response_type: Any = None
    """The type of the 200 response's body."""
    is_stream: bool = False
    """Whether the response is an event stream, which also accepts the token in the query."""
    can_be_archived: bool = False
    """Whether the response is 410 for an archived order or period."""


def parse_query(request: Request) -> dict[str, str]:
    """Raises a 400 `Problem` for a query that is not UTF-8, or that repeats a parameter."""
    try:
        query = request.scope["query_string"].decode()
        pairs = parse_qsl(query, True, errors="strict", max_num_fields=_MAX_PARAMETERS)
    except UnicodeDecodeError:
        raise _create_malformed("The query is not percent-encoded UTF-8") from None
    except ValueError:
        raise _create_malformed(f"The query has more than {_MAX_PARAMETERS} parameters") from None
    values = {}
    for name, text in pairs:
        if name in values:
            raise _create_malformed(f"The query repeats the parameter {truncate_text(name)!r}")
        values[name] = text
    return values


def parse_parameters(endpoint: Endpoint, request: Request, query: dict[str, str]) -> Parameters:
    """Returns the path and query parameters, or raises a 400 `Problem` that names the parameter.

    An unknown or empty parameter is an error: ignoring it would silently widen a filter.
    """
    try:
        path = {name: unquote(text, errors="strict") for name, text in request.path_params.items()}
    except UnicodeDecodeError:
        raise _create_malformed("The path is not percent-encoded UTF-8") from None
    names = endpoint.parameters.__struct_encode_fields__
    for name in query:
        if name in path or name not in names:
            choices = ", ".join(name for name in names if name not in path) or "no parameters"
            problem = f"The query parameter {truncate_text(name)!r} is unknown"
            raise _create_malformed(f"{problem}; this endpoint accepts {choices}")
    try:
        parameters = msgspec.convert(query | path, endpoint.parameters, strict=False)
    except msgspec.ValidationError as error:
        raise _create_malformed(_describe_conversion_error(str(error))) from None
    for name, value in zip(names, astuple(parameters), strict=True):
        # msgspec converts the text "null" to None, which would remove the filter.
        if value is None and name in query:
            raise _create_malformed(f"The parameter {name} is null; omit it, or set a value")
    return parameters


def encode_path_segment(name: str) -> str:
    """Encodes "." and ".." too, which a client would otherwise resolve as relative paths."""
    return name.replace(".", "%2E") if name in (".", "..") else quote(name, safe="")


def _describe_conversion_error(message: str) -> str:
    # A URL has only text, so the type that msgspec received is of no use to the caller.
    message = message.replace(", got `str`", "").replace(" | null", "")
    if match := _ERROR_LOCATION_PATTERN.fullmatch(message):
        return f"The parameter {match[2]} is invalid: {match[1]}"
    return message.replace("Object missing required field", "The query lacks the parameter")


def _create_malformed(detail: str) -> Problem:
    return Problem(400, "malformed", f"{detail}.")
