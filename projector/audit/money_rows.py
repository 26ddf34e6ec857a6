"""Streams the stored facts and orders whose money `verify` recomputes."""

from collections.abc import Iterator
from itertools import groupby, starmap
from operator import attrgetter

from msgspec import Struct
from sqlalchemy import Connection, text

from ..storage.selection import Selection
from .verifier import build_query, stream_rows

ROOT_COLUMNS = (
    *("merchant_id", "customer_id", "currency", "payment_method", "payment_ref"),
    *("lifecycle", "historical", "deadline", "activate_at"),
)
"""The columns that an order copies from its root edge's decision."""
PRICE_COLUMNS = ("goods", "delivery_fee", "tip", "service_fee", "tax", "discount", "charges")
TOTAL_COLUMNS = ("total", "terms_version", "open_hold", "captured", "refunded", "adjusted")
MERGED_COLUMNS = ("attributes", "ready_at")
DERIVED_COLUMNS = ROOT_COLUMNS + PRICE_COLUMNS + TOTAL_COLUMNS + MERGED_COLUMNS


class MoneyFact(Struct, gc=False):
    """A row of checks/money_facts.sql. JSON columns are text, because they may be corrupt."""

    order_key: int | None
    kafka_partition: int | None
    """None if the row has only ledger entries that belong to no applied fact."""
    tenant: str
    lane: str
    operation_id: str
    action: str
    is_applied: bool
    is_money_action: bool
    event_version: int | None
    state: str | None
    courier_id: str | None
    details: str | None
    postings: str | None
    terms: str | None
    has_posted_at: bool
    posted_merchant: str | None
    posted_courier: str | None
    currency: str | None
    payout_id: str | None
    is_capture: bool | None
    is_settlement: bool | None
    order_captured: int | None
    order_refunded: int | None
    order_adjusted: int | None
    adjusted_courier: str | None
    """The `posted_courier` of an ADJUST, if that courier had an attempt on the order."""
    failed_payout: list[str | None] | None
    """The `details` and `courier_id` of the payout that a PAYOUT-FAILED reverses."""
    entries: list[str] | None
    """Each "ordinal kind account party amount" of the view `ledger_entries`, in any order."""
    entry_order_id: str | None
    entry_currency: str | None
    entry_historical: bool | None
    is_entry_time_equal: bool


class MoneyOrder(Struct, gc=False):
    order_key: int
    tenant: str
    lane: str
    order_id: str
    courier_id: str | None
    payment_status: str | None
    derived_values: tuple[object, ...]
    """The values of `DERIVED_COLUMNS`."""


def stream_facts_by_order(
    connection: Connection, selection: Selection, payment_actions: list[str], *, reads_view: bool
) -> Iterator[tuple[MoneyOrder | None, Iterator[MoneyFact]]]:
    """Yields each order, or None if it has no row, with its facts in sequence order.

    The facts that have no order come last. Unless `reads_view` is set, the facts have no `entries`.
    """
    # A constant false would remove `order_rows` from the plan, and Citus then fails on its `xmin`.
    condition = "true" if reads_view else "(SELECT false)"
    query = build_query("money_facts", selection, reads_view=condition)
    parameters = {**selection.parameters, "payment_actions": payment_actions}
    facts = starmap(MoneyFact, stream_rows(connection, query, parameters))
    orders = _stream_orders(connection, selection)
    order = next(orders, None)
    for order_key, order_facts in groupby(facts, attrgetter("order_key")):
        while order and (order_key is None or order.order_key < order_key):
            order = next(orders, None)
        yield order if order and order.order_key == order_key else None, order_facts


def _stream_orders(connection: Connection, selection: Selection) -> Iterator[MoneyOrder]:
    columns = (*MoneyOrder.__struct_fields__[:-1], *DERIVED_COLUMNS)
    query = text(f"""
        SELECT {", ".join(columns)} FROM order_rows o WHERE {selection.to_sql("o")}
        ORDER BY order_key
    """)
    for row in stream_rows(connection, query, selection.parameters):
        key, tenant, lane, order_id, courier_id, payment_status, *values = row
        yield MoneyOrder(key, tenant, lane, order_id, courier_id, payment_status, tuple(values))
