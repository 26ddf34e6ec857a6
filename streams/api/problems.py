"""Error responses, as RFC 9457 problem details."""

from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

import msgspec
from msgspec import Struct
from starlette.responses import Response

from ...schemas.outcome import ORDER_ARCHIVED

JSON_TYPE = "application/json"
PROBLEM_TYPE = "application/problem+json"
RETRY_AFTER = frozendict({"Retry-After": "1"})

_encode_json = msgspec.json.Encoder().encode


class FieldError(Struct, frozen=True):
    pointer: str
    """An RFC 6901 pointer into the request's body. It is empty for the whole body."""
    detail: str


class ProblemDetails(Struct, frozen=True, omit_defaults=True):
    title: str
    status: int
    reason: str
    """The outcome's reason or status, or the API's own reason, such as `invalid_token`."""
    detail: str
    errors: list[FieldError] = []
    outcome: Any = None


class Problem(Exception):
    """Ends a request with an error response. `detail` is shown to the caller."""

    def __init__(
        self,
        status: int,
        reason: str,
        detail: str,
        *,
        errors: list[FieldError] | None = None,
        outcome: object = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(detail)
        title = HTTPStatus(status).phrase
        # A detail can quote a lone surrogate from the request, which UTF-8 cannot encode.
        detail = detail.encode(errors="backslashreplace").decode()
        self.details = ProblemDetails(title, status, reason, detail, errors or [], outcome)
        self.headers = headers or (RETRY_AFTER if status in (429, 503) else None)

    def to_response(self) -> Response:
        body = _encode_json(self.details)
        return Response(body, self.details.status, self.headers, PROBLEM_TYPE)


def create_json_response(
    value: object, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(_encode_json(value), status, headers, JSON_TYPE)


def terminate_sentence(text: str) -> str:
    """Appends a period, unless `text` ends with a question such as "did you mean X?"."""
    return text if text.endswith("?") else f"{text}."


def create_malformed(errors: list[FieldError]) -> Problem:
    detail = terminate_sentence(f"Nothing was sent: {errors[0].detail}")
    return Problem(400, "malformed", detail, errors=errors)


def create_unauthorized(detail: str) -> Problem:
    return Problem(401, "invalid_token", detail, headers={"WWW-Authenticate": "Bearer"})


def create_too_large(detail: str) -> Problem:
    return Problem(413, "too_large", detail)


def create_too_many(detail: str) -> Problem:
    return Problem(429, "too_many", detail)


def create_not_found(subject: str, *, may_be_archived: bool = False) -> Problem:
    """Returns the same problem whether `subject` does not exist or is not the caller's."""
    causes = "is not yours, or is archived" if may_be_archived else "or is not yours"
    return Problem(404, f"unknown_{subject}", f"The {subject} does not exist, {causes}.")


def create_order_archived() -> Problem:
    detail = "The order is archived. Its rows and its operations' outcomes are in the archive."
    return Problem(410, ORDER_ARCHIVED, detail)


def create_forbidden(detail: str) -> Problem:
    return Problem(403, "not_allowed", detail)
