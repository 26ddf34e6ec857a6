"""Converts a request's body to authorized, valid decisions, or raises a `Problem`."""

from typing import Any

from ...schemas.codecs.json_decision import JSON_DECODER, read_id
from ...schemas.errors import InvalidDecision
from ...schemas.lifecycle.catalog import Catalog
from ...schemas.messages.decision import DEFAULT_LIFECYCLE, Decision
from ...schemas.messages.validation import MAX_DECISION_BYTES
from ...schemas.trees import MAX_DEPTH, is_too_deep, measure_text_length
from ..producer.validation import DecisionValidator
from . import limits
from .callers import Caller
from .field_errors import MAX_ERRORS, list_field_errors
from .permissions import authorize_decision
from .problems import FieldError, Problem, create_forbidden, create_malformed, create_too_large

type ParsedDecision = tuple[Decision, bytes]
"""A decision and its Avro value."""


class DecisionParser:
    """Parses the bodies of one caller. It does no I/O, and can run on any thread."""

    def __init__(self, caller: Caller, catalog: Catalog, validator: DecisionValidator) -> None:
        self._caller, self._catalog, self._validator = caller, catalog, validator

    def parse_single(self, body: bytes, idempotency_key: str | None = None) -> ParsedDecision:
        item = _decode_json(body)
        if idempotency_key is not None and isinstance(item, dict):
            _apply_idempotency_key(item, idempotency_key)
        try:
            return self._validate_item(item)
        except InvalidDecision:
            errors = [_add_header_hint(error) for error in self._list_item_errors(item, "")]
            raise create_malformed(errors) from None

    def parse_batch(self, body: bytes) -> list[ParsedDecision]:
        items = _decode_json(body)
        if not isinstance(items, list):
            raise create_malformed([FieldError("", "the body must be a JSON array of decisions")])
        if len(items) > limits.MAX_BATCH_DECISIONS:
            problem = f"The batch has {len(items):,} decisions"
            raise create_too_large(f"{problem}; the limit is {limits.MAX_BATCH_DECISIONS:,}.")
        parsed_decisions, errors = [], list[FieldError]()
        for index, item in enumerate(items):
            try:
                parsed_decisions.append(self._validate_item(item))
            except InvalidDecision:
                errors += self._list_item_errors(item, f"/{index}")
                if len(errors) >= MAX_ERRORS:
                    break
            except Problem as problem:
                raise create_forbidden(f"Nothing was sent. At index {index}: {problem}") from None
        if errors:
            raise create_malformed(errors[:MAX_ERRORS])
        return parsed_decisions

    def _validate_item(self, item: object) -> ParsedDecision:
        if isinstance(item, dict):
            item = authorize_decision(self._caller, item, self._catalog)
        try:
            return self._validator.validate(None, item)
        except InvalidDecision as error:
            # The catalog's message is stored in outcomes, so it cannot be changed there.
            problem, _, hint = str(error).partition("; ")
            is_default = problem == f"lifecycle is {DEFAULT_LIFECYCLE!r}"
            if is_default and isinstance(item, dict) and not item.get("lifecycle"):
                problem = f"lifecycle is missing, and defaults to {DEFAULT_LIFECYCLE!r}"
                raise InvalidDecision(f"{problem}; {hint}") from None
            raise

    def _list_item_errors(self, item: object, prefix: str) -> list[FieldError]:
        """Raises a 413 `Problem` if the invalid `item` is too deep or too large."""
        if is_too_deep(item):
            raise _create_too_deep()
        if measure_text_length(item) > MAX_DECISION_BYTES:
            raise create_too_large(f"A decision exceeds the limit of {MAX_DECISION_BYTES:,} bytes.")
        return list_field_errors(item, self._validate_item, prefix)


def _decode_json(body: bytes) -> object:
    try:
        return JSON_DECODER.decode(body.decode("utf-8-sig"))
    except RecursionError:
        raise _create_too_deep() from None
    except ValueError as error:
        raise create_malformed([FieldError("", f"the body is not valid JSON: {error}")]) from None


def _add_header_hint(error: FieldError) -> FieldError:
    problem = error.detail.partition("; ")[0]
    if problem in ("operation_id is missing", "operation_id is empty"):
        return FieldError(error.pointer, f"{problem}; set the field or the header Idempotency-Key")
    return error


def _apply_idempotency_key(fields: dict[str, Any], key: str) -> None:
    operation_id = fields.get("operation_id")
    try:
        if operation_id not in (None, "") and read_id("operation_id", operation_id) != key:
            raise InvalidDecision("operation_id differs from Idempotency-Key; send one of them")
    except InvalidDecision as error:
        raise create_malformed([FieldError("/operation_id", str(error))]) from None
    fields["operation_id"] = key


def _create_too_deep() -> Problem:
    return create_too_large(f"The JSON nesting depth exceeds {MAX_DEPTH} levels.")
