"""Encodes facts as Avro records for the outcomes topic.

The schema is written in slices, so that a slice whose values recur is encoded only once. The two
versions of the schema have the same fields up to `courier_id`.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

from msgspec.structs import replace

from ...schemas.codecs.avro_writer import build_avro_writer, build_field_getter, build_tuple_writer
from ...schemas.codecs.framing import Schema, build_avro_header, slice_schema
from ...schemas.messages.decision import ADJUST, NO_DETAILS, REFUND, Decision, Details, Line
from ...schemas.messages.terms import get_line_ids, resolve_charges
from ...schemas.outcome import APPLIED, OUTCOME_SCHEMAS
from ..rules.effects.money import copy_prices
from ..rules.ledger import list_postings
from ..rules.model import Fact, Order

_V1_SCHEMA, _SCHEMA = OUTCOME_SCHEMAS
_V1_HEADER, _HEADER = map(build_avro_header, OUTCOME_SCHEMAS)
_FACT_ATTRIBUTES = {"offset": "kafka_offset", "partition": "kafka_partition"}
_RESULT = slice_schema(_SCHEMA, "partition", "courier_id")
_TERMS = slice_schema(_SCHEMA, "tenant")


def _build_slice_writer(
    start: str, stop: str | None, cache_size: int = 0, schema: Schema = _SCHEMA
) -> Callable[[Any], bytes]:
    write = build_tuple_writer(slice_schema(schema, start, stop))
    return lru_cache(cache_size)(write) if cache_size else write


_get_result = build_field_getter(_RESULT, _FACT_ATTRIBUTES)
_write_identity = build_avro_writer(slice_schema(_SCHEMA, stop="metadata"), _FACT_ATTRIBUTES)
_write_metadata = build_avro_writer(slice_schema(_SCHEMA, "metadata", "partition"))
_write_result = build_tuple_writer(_RESULT)
_write_courier = _build_slice_writer("courier_id", "captured")
_write_amounts = _build_slice_writer("captured", "postings")
_write_postings = _build_slice_writer("postings", "amount")
_write_payment = _build_slice_writer("amount", "lines", 16)
_write_contents = _build_slice_writer("lines", "tenant")
_write_terms = _build_slice_writer("tenant", None)
_write_order_terms = build_avro_writer(_TERMS)
_write_v1_amounts = _build_slice_writer("captured", "tenant", 16, _V1_SCHEMA)
_write_v1_terms = _build_slice_writer("tenant", None, schema=_V1_SCHEMA)
_write_v1_order_terms = build_avro_writer(slice_schema(_V1_SCHEMA, "tenant"))

_NO_DECISION = Decision(lane="", operation_id="", action="")
_NO_METADATA = _write_metadata(_NO_DECISION)
_NO_COURIER = _write_courier((None,))
_ZERO_AMOUNTS = _write_amounts((0, 0, 0))
_NO_POSTINGS = _write_postings(([], None))
_NO_CONTENTS = _write_contents((None, None, None, None))
_NO_DETAILS = _write_payment((None, None, False, None)) + _NO_CONTENTS
_NO_PRICES = (None,) * len(slice_schema(_SCHEMA, "goods")["fields"])


def encode_outcome(fact: Fact, is_v1: bool = False) -> tuple[str | None, bytes]:
    """Returns the Kafka record's key and value. `is_v1` selects version 1 of the schema."""
    decision, order = fact.decision or _NO_DECISION, fact.order
    details = decision.details
    if is_v1:
        amounts, terms = _encode_v1_amounts_and_terms(fact, decision)
    elif order:
        if order.past_terms or (details and decision.action == ADJUST):
            order = _get_reported_order(fact, order, decision)
        amounts = _ZERO_AMOUNTS
        if fact.order_captured or fact.order_refunded or fact.order_adjusted:
            sums = fact.order_captured or 0, fact.order_refunded or 0, fact.order_adjusted or 0
            amounts = _write_amounts(sums)
        terms = order.encoded_terms = order.encoded_terms or _write_order_terms(order)
    else:
        amounts, terms = _write_amounts((None, None, None)), _write_terms(_get_ids(fact))
    parts = (
        _V1_HEADER if is_v1 else _HEADER,
        _write_identity(fact),
        _write_metadata(decision) if decision.metadata else _NO_METADATA,
        _encode_result(_get_result(fact)),
        _NO_COURIER if fact.courier_id is None else _write_courier((fact.courier_id,)),
        amounts,
        b"" if is_v1 else _encode_postings(fact) if fact.transfers else _NO_POSTINGS,
        b"" if is_v1 else _encode_details(fact, order, details) if details else _NO_DETAILS,
        terms,
    )
    return decision.lane or None, b"".join(parts)


def _encode_v1_amounts_and_terms(fact: Fact, decision: Decision) -> tuple[bytes, bytes]:
    details = decision.details if decision.action == REFUND else None
    refund = (details.amount, details.payer) if details else (None, None)
    if (order := fact.order) is None:
        return _write_v1_amounts((None, None, *refund)), _write_v1_terms(_get_ids(fact))
    order.encoded_v1_terms = order.encoded_v1_terms or _write_v1_order_terms(order)
    sums = fact.order_captured or 0, fact.order_refunded or 0
    return _write_v1_amounts(sums + refund), order.encoded_v1_terms


def _encode_postings(fact: Fact) -> bytes:
    return _write_postings((list_postings(fact), fact.posted_at))


def _get_reported_order(fact: Fact, order: Order, decision: Decision) -> Order:
    """Returns `order` with the terms that applied to `fact`, and an ADJUST's own `payment_ref`."""
    if terms := order.get_past_terms(fact.version or 0):
        order = replace(order, terms=terms, encoded_terms=None)
        copy_prices(order, terms)
    if decision.action == ADJUST and decision.details and decision.details.payment_ref:
        order = replace(order, payment_ref=decision.details.payment_ref, encoded_terms=None)
    return order


def _encode_details(fact: Fact, order: Order | None, details: Details) -> bytes:
    """Encodes the fields from `amount` to `ready_at`."""
    amount = details.amount
    if fact.payout_id and fact.transfers:
        amount = fact.transfers[0].amount
    payer = details.payer if fact.action == REFUND else None
    payment = _write_payment((amount, payer, details.external, fact.payout_id or details.payout_id))
    if order is None or fact.status != APPLIED:
        return payment + _NO_CONTENTS
    if details.fulfilled is not None:
        return payment + _write_contents((None, None, details.attributes, details.ready_at))
    # An AMEND reports the resulting terms. Every other decision reports its own lines and charges.
    terms = order.terms if fact.is_amendment and order.terms else details
    lines = terms.lines and [
        Line(line.sku, line.quantity, line.unit_price, line_id, line.name, line.options)
        for line, line_id in zip(terms.lines, get_line_ids(terms.lines), strict=True)
    ]
    charges = terms.charges and resolve_charges(terms.charges, order.goods)
    return payment + _write_contents((lines, charges, details.attributes, details.ready_at))


@lru_cache(maxsize=4096)
def _encode_result(values: tuple[Any, ...]) -> bytes:
    result = {field["name"]: value for field, value in zip(_RESULT["fields"], values, strict=True)}
    if result["detail"] is None:
        state_clause = f"; the order is {result['state']}" if result["state"] else ""
        result["detail"] = f"{result['action']} took effect{state_clause}."
    return _write_result(tuple(result.values()))


def _get_ids(fact: Fact) -> tuple[object, ...]:
    """Returns the fields from `tenant` on, with null prices, for an outcome that has no order."""
    decision = fact.decision
    details = (decision and decision.details) or NO_DETAILS
    names = (decision.tenant, decision.lane, decision.order_id) if decision else (None,) * 3
    merchant_id = fact.posted_merchant or details.merchant_id
    currency = fact.currency or (details.currency if details.amount else None)
    references = details.historical, details.customer_id, details.payment_ref
    return *names, merchant_id, *references, currency, *_NO_PRICES
