"""Searches orders, operations, merchants, couriers, customers and payments by id."""

from collections.abc import Collection
from operator import itemgetter

from msgspec import Struct
from sqlalchemy import Connection

from ...schemas.messages.control import Directive
from ...schemas.messages.digests import compute_operation_key
from ...schemas.messages.terms import COURIER, MERCHANT
from ..rules.model import Order
from ..storage.bulk import KEYS, encode_key_array
from ..storage.selection import Selection, check_name
from .archived_orders import find_archived_lanes
from .lanes import LaneKey, read_lanes
from .order_list import build_party_lanes, is_id_stored, read_orders
from .parties import find_parties
from .reports import Row, fetch_rows
from .shard_rows import fetch_shard_rows

MAX_SEARCH_RESULTS = 50
_MAX_RECENT_ORDERS = 1000
"""The number of a party's latest orders that are examined, divided among its lanes."""

_ORDERS = "SELECT order_key FROM order_rows WHERE order_id = :name ORDER BY lane, tenant"
_REFERENCED_ORDERS = """
    SELECT tenant, lane, order_id FROM fact_rows WHERE order_id = :name
    UNION SELECT tenant, lane, order_id FROM pending_rows WHERE order_id = :name
    UNION SELECT tenant, lane, order_id FROM operation_conflicts WHERE order_id = :name
"""
_OPERATION_COLUMNS = """
    tenant, lane, operation_id, order_id, action, status, reason, detail, kafka_partition
"""
# A pending operation's lane may have no facts yet, so match pending rows by `operation_id`, not by
# `operation_key`.
_OPERATIONS = f"""
    SELECT *, (
        SELECT currency FROM order_rows o
        WHERE (o.order_id, o.lane, o.tenant, o.kafka_partition)
            = (operation.order_id, operation.lane, operation.tenant, operation.kafka_partition)
    ) AS currency FROM (
        SELECT {_OPERATION_COLUMNS}, recorded_at FROM operation_facts WHERE operation_key = {KEYS}
        UNION ALL
        SELECT {_OPERATION_COLUMNS}, instant(recorded_at) FROM pending_rows
        WHERE operation_id = :name
    ) operation
"""
_CONFLICTS = f"""
    SELECT * FROM operation_conflicts WHERE operation_id = :name
    ORDER BY recorded_at DESC, sequence DESC, kafka_partition DESC LIMIT {MAX_SEARCH_RESULTS + 1}
"""


def _select_party_orders(table: str, kind: str) -> str:
    """Returns a query for the keys of a party's latest `:{kind}_limit` orders in each lane."""
    column = f"{kind}_id"
    party_rows = f"{table} WHERE {column} = :name"
    return f"""
        {build_party_lanes(table, column)}
        SELECT order_key FROM lanes, LATERAL (
            SELECT DISTINCT order_key FROM {party_rows} AND lane = lanes.name
            ORDER BY order_key DESC LIMIT :{kind}_limit
        ) latest
    """


# OFFSET 0 stops the planner from reversing the join order, which would scan every order.
_RELATED_ORDERS = f"""
    SELECT active, o.updated_at, o.order_key FROM (
        ({_select_party_orders("order_rows", MERCHANT)})
        UNION ({_select_party_orders("allocation_rows", COURIER)})
        UNION SELECT order_key FROM order_rows WHERE customer_id = :name
        UNION SELECT order_key FROM order_rows WHERE payment_ref = :name
    ) related, LATERAL (SELECT * FROM order_rows WHERE order_key = related.order_key OFFSET 0) o
    ORDER BY active DESC, o.updated_at DESC, o.order_key DESC LIMIT {MAX_SEARCH_RESULTS + 1}
"""


class SearchResult(Struct, frozen=True):
    orders: list[Order]
    archived_lanes: list[LaneKey]
    """The lanes in which an order with this id is archived."""
    uncreated_orders: list[Row]
    """Order ids that operations refer to but that were never created."""
    operations: list[Row]
    parties: list[Row]
    """The `kind`, `tenant` and `lane` of each merchant, courier and customer with this id."""
    is_payment_ref: bool
    related_orders: list[Order]
    """Recent orders with this merchant, courier, customer or payment: active first, then newest."""
    has_more_related_orders: bool
    conflicts: list[Row]
    """The latest decisions that reused this operation id with different content."""
    has_more_conflicts: bool

    @property
    def match_count(self) -> int:
        rows = self.uncreated_orders, self.operations, self.parties, self.conflicts
        order_count = len(self.orders) + len(self.related_orders) + len(self.archived_lanes)
        return sum(map(len, rows)) + order_count


def search_by_id(
    connection: Connection, name: str, known_lanes: Collection[LaneKey]
) -> SearchResult:
    """Searches for the id `name`. `known_lanes` supplements the lanes that `read_lanes` finds."""
    check_name("the id", name)

    def run_search(query: str, **parameters: object) -> list[Row]:
        rows = fetch_shard_rows(connection, query, {"name": name, **parameters})
        return sorted(rows, key=itemgetter("tenant", "lane"))

    order_rows = fetch_rows(connection, _ORDERS, {"name": name})
    orders = read_orders(connection, [row["order_key"] for row in order_rows])
    archived_lanes = find_archived_lanes(connection, Selection(order_id=name))
    lane_keys = {(order.tenant, order.lane) for order in orders}.union(archived_lanes)
    references = run_search(_REFERENCED_ORDERS)
    lanes = {*known_lanes, *read_lanes(connection)}
    keys = [compute_operation_key(Directive(tenant, lane, name, "")) for tenant, lane in lanes]
    parties = find_parties(connection, name, lanes)
    is_payment_ref = is_id_stored(connection, "payment_ref", name)
    has_related_orders = parties or is_payment_ref
    related_orders = _find_related_orders(connection, name, parties) if has_related_orders else []
    conflicts = fetch_rows(connection, _CONFLICTS, {"name": name})
    return SearchResult(
        orders,
        archived_lanes,
        [row for row in references if (row["tenant"], row["lane"]) not in lane_keys],
        run_search(_OPERATIONS, **encode_key_array(keys)),
        parties,
        is_payment_ref,
        related_orders[:MAX_SEARCH_RESULTS],
        len(related_orders) > MAX_SEARCH_RESULTS,
        conflicts[:MAX_SEARCH_RESULTS],
        len(conflicts) > MAX_SEARCH_RESULTS,
    )


def _find_related_orders(connection: Connection, name: str, parties: list[Row]) -> list[Order]:
    """Returns up to `MAX_SEARCH_RESULTS` + 1 orders: active first, then newest."""
    parameters: dict[str, object] = {"name": name}
    # A shard has only some of a party's lanes, so the query cannot compute these limits.
    for kind in MERCHANT, COURIER:
        lane_count = len({party["lane"] for party in parties if party["kind"] == kind}) or 1
        parameters[f"{kind}_limit"] = max(MAX_SEARCH_RESULTS + 1, _MAX_RECENT_ORDERS // lane_count)
    rows = fetch_shard_rows(connection, _RELATED_ORDERS, parameters)
    rows.sort(key=itemgetter("active", "updated_at", "order_key"), reverse=True)
    return read_orders(connection, [row["order_key"] for row in rows[: MAX_SEARCH_RESULTS + 1]])
