"""Reads a request's body within its limits, and the headers that apply to decisions."""

import asyncio
import re
from contextlib import ExitStack

from starlette.datastructures import Headers
from starlette.requests import Request

from . import limits
from .callers import Caller
from .limits import Quota
from .problems import FieldError, Problem, create_malformed, create_too_large

_WAIT_PATTERN = re.compile(r'(?:^|,)\s*wait\s*=\s*"?0*(\d{1,9})', re.IGNORECASE | re.ASCII)
_QUOTED_KEY_PATTERN = re.compile(r'"((?:[^"\\]|\\["\\])*)"')


async def read_body(
    request: Request, caller: Caller, quota: Quota, reservations: ExitStack
) -> bytes:
    """Returns the body, whose bytes count against `quota` until `reservations` closes."""
    max_bytes = limits.MAX_PARTY_BODY_BYTES if caller.party_id else limits.MAX_BODY_BYTES
    chunks, byte_count = [], 0
    # The HTTP parser accepts any number of leading zeros, and `int` does not.
    _check_body_size(int(request.headers.get("content-length", "").lstrip("0") or 0), max_bytes)
    try:
        async with asyncio.timeout(limits.READ_TIMEOUT_SECONDS):
            async for chunk in request.stream():
                if chunk:
                    _check_body_size(byte_count := byte_count + len(chunk), max_bytes)
                    reservations.enter_context(quota.reserve(caller, len(chunk)))
                    chunks.append(chunk)
    except TimeoutError:
        detail = f"The body did not arrive within {limits.READ_TIMEOUT_SECONDS} s."
        raise Problem(408, "timeout", detail, headers={"Connection": "close"}) from None
    return b"".join(chunks)


def parse_idempotency_key(headers: Headers) -> str | None:
    """Returns the `Idempotency-Key`, which can be a quoted string, or None if it is empty."""
    try:
        key = headers.get("idempotency-key", "").encode("latin-1").decode()
    except UnicodeDecodeError:
        error = FieldError("/operation_id", "Idempotency-Key is not valid UTF-8")
        raise create_malformed([error]) from None
    if match := _QUOTED_KEY_PATTERN.fullmatch(key):
        key = re.sub(r"\\(.)", r"\1", match[1])
    return key or None


def parse_wait_seconds(headers: Headers) -> int:
    """Reads RFC 7240's `Prefer` header, which a server must ignore if it is invalid."""
    preferences = ",".join(headers.getlist("prefer"))
    if match := _WAIT_PATTERN.search(preferences):
        return min(int(match[1]), limits.MAX_WAIT_SECONDS)
    return 0 if "respond-async" in preferences.lower() else limits.DEFAULT_WAIT_SECONDS


def _check_body_size(byte_count: int, max_bytes: int) -> None:
    if byte_count > max_bytes:
        raise create_too_large(f"The body exceeds the limit of {max_bytes:,} bytes.")
