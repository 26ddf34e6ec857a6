"""Loads the rows of uncached orders, each with a summary of its facts."""

from operator import itemgetter
from typing import Any

import msgspec
from sqlalchemy import Connection, text

from ...schemas.codecs.records import intern_name
from ..rules.batch import Batch
from ..rules.integrity import (
    EVIDENCE,
    FactSummary,
    derive_money_state,
    make_parked_result,
)
from ..rules.model import Lane, Order
from ..rules.polled_state import get_polled_state
from ..storage import bulk, tables
from ..storage.archive import find_archived_orders
from ..storage.bulk import XMIN, build_lookup_relation, look_up_rows
from ..storage.database import run_prepared
from ..storage.pending import ORDER_ID_COLUMNS
from .money_loader import TermsLimitExceeded

MAX_ATTRIBUTE_BYTES = 16 * 1024 * 1024
"""The size of the attributes that a divisible transaction may load."""

_ORDER_FIELDS = Order.__struct_fields__[: len(tables.orders.columns)]
_ATTRIBUTES_INDEX = _ORDER_FIELDS.index("attributes")
# The cache holds the nets that are derived from the charges, and not the charges.
# The driver buffers the whole result, so the query omits the attributes beyond the limit.
_ORDER_COLUMNS = {name: f"stored.{name}" for name in _ORDER_FIELDS} | {
    "charges": "NULL",
    "attributes": "CASE WHEN is_over_limit IS NOT TRUE THEN CAST(stored.attributes AS text) END",
}
_ORDERS = text(f"""
    SELECT {", ".join(_ORDER_COLUMNS.values())}, {XMIN}, history.*, CAST(stored.charges AS text),
        is_over_limit
    FROM (
        SELECT *, sum(octet_length(CAST(attributes AS text)))
            OVER (ORDER BY order_key ROWS UNBOUNDED PRECEDING)
            > CAST(:max_bytes AS bigint) AS is_over_limit
        FROM {build_lookup_relation("order_rows", ORDER_ID_COLUMNS)}
    ) stored
    CROSS JOIN LATERAL (
        SELECT count(event_version), coalesce(max(event_version), -1),
            -- Whether a refund is an event depends on its rules version.
            bool_or((event_version IS NOT NULL) <> (status = 'applied' AND action <> 'ALLOCATE'
                AND (action <> 'REFUND' OR event_version IS NOT NULL))),
            bool_or(event_version = stored.version AND f.state = stored.state),
            count(f.attempt), CAST(json_agg(postings) FILTER (WHERE postings IS NOT NULL) AS text)
        FROM fact_rows f WHERE f.order_key = stored.order_key
    ) history
""")
_CREATION_KEY = ORDER_ID_COLUMNS | {"event_version": "integer"}
_CREATED_ORDERS = text(f"""
    SELECT tenant, lane, order_id FROM {build_lookup_relation("fact_rows", _CREATION_KEY)}
""")
_decode_attributes = msgspec.json.Decoder(dict[str, str] | None).decode

type LoadedOrder = tuple[Batch, Lane, Order, FactSummary]
type MissingOrders = dict[tuple[str, ...], tuple[Batch, Lane]]


def load_orders(
    connection: Connection, cache_misses: MissingOrders, can_split: bool
) -> list[LoadedOrder]:
    loaded_orders, column_count = [], len(_ORDER_FIELDS) + 1
    # Sort by order id to read the index in key order, so that each page is visited once.
    names = sorted(cache_misses, key=itemgetter(2))
    arrays = bulk.encode_column_arrays(ORDER_ID_COLUMNS, names)
    parameters = {**arrays, "max_bytes": MAX_ATTRIBUTE_BYTES if can_split else None}
    for row in run_prepared(connection, _ORDERS, parameters):
        if row[-1]:
            raise TermsLimitExceeded
        order = Order(*row[:column_count])
        batch, lane = cache_misses[order.tenant, order.lane, order.order_id]
        # Intern these strings, so that all cached orders share one copy.
        order.tenant, order.lane = lane.tenant, lane.name
        order.lifecycle, order.currency = intern_name(order.lifecycle), intern_name(order.currency)
        order.payment_method = intern_name(order.payment_method)
        if order.attributes is not None:
            _parse_attributes(order, row[_ATTRIBUTES_INDEX])
        lane.orders[order.order_id] = order
        batch.loaded_orders.append(order)
        history = FactSummary(*row[column_count:-1])
        derive_money_state(order, history)
        order.polled_state = get_polled_state(order, batch.catalog)
        loaded_orders.append((batch, lane, order, history))
    return loaded_orders


def _parse_attributes(order: Order, stored_json: str) -> None:
    try:
        order.attributes = _decode_attributes(stored_json)
    except msgspec.DecodeError:
        # A RESUME can rewrite the row, and must then store the corrupt value unchanged.
        corrupt_value: Any = msgspec.Raw(stored_json)
        order.attributes = corrupt_value
        detail = f"The attributes of order {order.order_id!r} are not an object of strings."
        order.integrity_error = make_parked_result(EVIDENCE, detail)


def find_lost_orders(connection: Connection, cache_misses: MissingOrders) -> None:
    """Finds created orders whose row is lost, so that they are not treated as unknown or new."""
    names = [(*name, 1) for name, (_, lane) in cache_misses.items() if name[2] not in lane.orders]
    for tenant, lane, order_id in look_up_rows(connection, _CREATED_ORDERS, _CREATION_KEY, names):
        cache_misses[tenant, lane, order_id][0].lost_orders.add((tenant, lane, order_id))


def load_markers(connection: Connection, cache_misses: MissingOrders) -> None:
    """Finds archived orders, so that they are not treated as unknown or new."""
    names = [
        (*name, batch.partition_id)
        for name, (batch, lane) in cache_misses.items()
        if batch.partition.last_archive_sequence and name[2] not in lane.orders
    ]
    for name in find_archived_orders(connection, names):
        cache_misses[name][0].archived_orders.add(name)
