"""Extracts a JSON decision from the envelopes that connectors and frameworks add."""

import re
from base64 import b64decode

from ..trees import is_too_deep
from .json_decision import JSON_DECODER

_MAX_ENVELOPES = 4
_EMBEDDED_JSON = re.compile(r'\s*[{"]')


def unwrap_envelopes(value: object) -> object:
    """Removes Kafka Connect envelopes, structured CloudEvents and JSON strings, in any order.

    Any other value is returned unchanged. Raises `ValueError` if embedded text is not JSON, and
    `RecursionError` if the embedded JSON or an envelope is nested too deeply.
    """
    if type(value) is dict and "operation_id" in value:
        return value
    for _ in range(_MAX_ENVELOPES):
        content: object
        match value:
            case str() if _EMBEDDED_JSON.match(value):
                content = JSON_DECODER.decode(value)
            case {"schema": _, "payload": payload, **other_fields} if not other_fields:
                content = payload
            case {"specversion": _, "data": data} if data is not None:
                content = data
            case {"specversion": _, "data_base64": str(base64_text)}:
                content = b64decode(base64_text, validate=True).decode("utf-8-sig")
            case _:
                break
        # Enforce a fixed depth limit, because the parser's own limit depends on the call stack.
        if is_too_deep(value):
            raise RecursionError
        value = content
    return value
