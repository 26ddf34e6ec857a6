"""Loads the state that only some decisions need: lines, charges, attempts, balances and payouts."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import batched, chain

import msgspec
from sqlalchemy import Connection, text

from ...schemas.messages.decision import ADJUST, AMEND, PAYOUT, Decision
from ...schemas.messages.entries import Operation
from ...schemas.messages.terms import decode_terms
from ..rules.batch import Batch, is_divisible
from ..rules.effects.payouts import extract_payout
from ..rules.integrity import find_line_integrity_error
from ..rules.model import Lane, Order, decode_transfers
from ..storage.balances import Key, read_payouts, read_stored_balances
from ..storage.bulk import build_input_relation, build_lookup_relation, look_up_rows

MAX_TERMS_BYTES = 16 * 1024 * 1024
"""The size of the terms that a divisible transaction may load, and separately may report."""
_TERMS_PER_QUERY = 100

type Lookup = tuple[Batch, Lane, Decision]

_VERSION_COLUMNS = {"order_key": "bigint", "version": "integer"}
_TERMS = text(f"""
    SELECT input.order_key, latest.* FROM {build_input_relation(_VERSION_COLUMNS)}, LATERAL (
        SELECT event_version, CAST(coalesce(terms, details) AS text) FROM fact_rows
        WHERE order_key = input.order_key AND event_version <= input.version
            AND (terms IS NOT NULL OR event_version = 1)
        ORDER BY event_version DESC LIMIT 1
    ) latest
""")
_ATTEMPT_COLUMNS = {"order_key": "bigint", "courier_id": "text"}
_ATTEMPTS = text(f"""
    SELECT order_key, courier_id FROM {build_lookup_relation("allocation_rows", _ATTEMPT_COLUMNS)}
""")


class TermsLimitExceeded(Exception):
    """A batch loads or reports too many bytes of terms or attributes, and must be split."""


def load_money_state(
    connection: Connection, batches: Sequence[Batch], lookups: list[Lookup]
) -> None:
    orders_by_version = _prepare_duplicates(batches)
    repriced_orders: set[Order] = set()
    attempts: dict[tuple[int, str], Batch] = {}
    balances: dict[Key, tuple[Batch, Lane]] = {}
    payouts: dict[Key, tuple[Batch, Lane]] = {}
    for batch, lane, decision in lookups:
        if (details := decision.details) is None:
            continue
        if order := lane.orders.get(decision.order_id):
            if decision.action == AMEND or details.fulfilled is not None:
                repriced_orders.add(order)
                orders_by_version[order.order_key, order.terms_version] = order
                batch.loaded_orders.append(order)
            elif decision.action == ADJUST and decision.courier_id:
                attempts[order.order_key, decision.courier_id] = batch
        elif decision.action == PAYOUT:
            payout = extract_payout(decision)
            key = payout.party, lane.name, lane.tenant, payout.account, payout.currency
            balances[key] = batch, lane
        elif details.payout_id:
            payouts[details.payout_id, lane.name, lane.tenant] = batch, lane
    _load_terms(connection, orders_by_version, is_divisible(batches))
    for order in repriced_orders:
        order.integrity_error = order.integrity_error or find_line_integrity_error(order)
    for attempt in look_up_rows(connection, _ATTEMPTS, _ATTEMPT_COLUMNS, attempts):
        attempts[attempt].allocated_couriers.add(attempt)
    for balance_key, balance in read_stored_balances(connection, balances):
        (batch, lane), (party, _, _, account, currency) = balances[balance_key], balance_key
        batch.stored_balances[lane, account, party, currency, False] = balance
    for payout_key, payout in read_payouts(connection, payouts):
        batch, lane = payouts[payout_key]
        batch.payouts[lane, payout_key[0]] = payout


def check_amended_terms_size(batches: Sequence[Batch]) -> None:
    """Raises `TermsLimitExceeded` if the outcomes of the AMEND decisions would be too large.

    Each outcome repeats all the order's terms, so the size of the records does not bound them.
    """
    byte_count = 0
    for batch in batches if is_divisible(batches) else ():
        for fact in batch.outcomes if batch.amended_orders or batch.loaded_orders else ():
            if fact.action == AMEND and (order := fact.order):
                terms = order.get_past_terms(fact.version or 0) or order.terms
                byte_count += len(msgspec.json.encode(terms))
                if byte_count > MAX_TERMS_BYTES:
                    raise TermsLimitExceeded


def _prepare_duplicates(batches: Sequence[Batch]) -> dict[tuple[int, int], Order]:
    """Decodes the postings of repeated operations, and returns the past terms that they report."""
    orders_by_version = {}
    for batch in batches:
        for entry in batch.work.entries if batch.facts_by_key else ():
            if type(entry) is Operation and (fact := batch.facts_by_key.get(entry.key)):
                if fact.postings:
                    # A duplicate moves no money, so corrupt postings are left to `verify`.
                    with suppress(msgspec.DecodeError):
                        fact.transfers = decode_transfers(fact.postings)
                lane = batch.partition.get_or_create_lane(entry.decision)
                order = lane.orders.get(entry.decision.order_id)
                if order and fact.version and fact.version < order.terms_version:
                    orders_by_version[order.order_key, fact.version] = order
                    batch.loaded_orders.append(order)
    return orders_by_version


def _load_terms(
    connection: Connection, orders_by_version: dict[tuple[int, int], Order], can_split: bool
) -> None:
    orders = {order.order_key: order for order in orders_by_version.values()}
    # The driver buffers a query's whole result, so each query reads a bounded number of rows.
    chunks = batched(orders_by_version, _TERMS_PER_QUERY, strict=False)
    results = (look_up_rows(connection, _TERMS, _VERSION_COLUMNS, chunk) for chunk in chunks)
    byte_count = 0
    for key, version, value in chain.from_iterable(results):
        byte_count += len(value or "")
        if can_split and byte_count > MAX_TERMS_BYTES:
            raise TermsLimitExceeded
        order = orders[key]
        with suppress(msgspec.DecodeError):
            terms = decode_terms(value or "")
            if version == order.terms_version:
                order.terms = terms
            else:
                order.past_terms = order.past_terms or {}
                order.past_terms[version] = terms
