"""Queries for reports: orders, pending operations and the watermark."""

from collections.abc import Mapping
from datetime import datetime
from typing import Any

from msgspec import Struct
from msgspec.structs import asdict
from sqlalchemy import Connection, text

from ...schemas.errors import ArchivedError, InputError
from ...schemas.lifecycle.effects import RELEASE_COURIER
from ...schemas.lifecycle.model import Lifecycle
from ...schemas.outcome import ORDER_ARCHIVED, REJECTED
from ...schemas.times import to_datetime
from ..rules.event_time import MAX_LEAD
from ..storage.partitions import read_current_catalogs
from ..storage.pending import read_pending_by_selection
from ..storage.selection import ORDER_ID_TABLES, Selection, check_exists
from ..storage.shards import enter_shard
from .archived_orders import find_archived_lanes
from .overdue_orders import read_overdue_times

Row = dict[str, Any]


class OrderDetails(Struct, frozen=True):
    """The rows of one order, from the views of the same names, and its lifecycle's descriptions."""

    order: Row | None
    """None if operations refer to this order id but the order was never created."""
    order_lines: list[Row]
    operation_facts: list[Row]
    pending_operations: list[Row]
    ledger_entries: list[Row]
    deliveries: list[Row]
    order_charges: list[Row]
    overdue_at: datetime | None = None
    """The time at which the order became overdue, or None if the order is not overdue."""
    state_description: str = ""
    edge_descriptions: dict[str, str] = {}
    """The description of each action in `operation_facts` that has one."""
    operation_conflicts: list[Row] = []
    """The conflicts that name this order, or that reuse the id of one of its operations."""


class PendingOperation(Struct, frozen=True):
    tenant: str
    lane: str
    operation_id: str
    order_id: str | None
    action: str
    status: str
    reason: str | None
    error_class: str | None
    detail: str
    kafka_partition: int
    generation: int
    kafka_offset: int
    recorded_at: datetime
    wait_until: datetime | None


def fetch_rows(connection: Connection, query: str, parameters: Mapping[str, object]) -> list[Row]:
    return [dict(row) for row in connection.execute(text(query), parameters).mappings()]


def read_order_details(connection: Connection, selection: Selection) -> OrderDetails:
    selection, partition_id = _locate_order_partition(connection, selection)
    with enter_shard(connection, partition_id):
        return _read_located_order(connection, selection)


def _read_located_order(connection: Connection, selection: Selection) -> OrderDetails:
    def read_view(view: str, order_by: str | None = None) -> list[Row]:
        query = f"SELECT * FROM {view} t WHERE {selection.to_sql('t')}"
        query += f" ORDER BY {order_by}" if order_by else ""
        return fetch_rows(connection, query, selection.parameters)

    facts = read_view("operation_facts", "sequence")
    pending_operations = read_view("pending_operations", "kafka_offset")
    fact_index = {fact["operation_id"]: index for index, fact in enumerate(facts)}

    def sort_by_operation(rows: list[Row]) -> list[Row]:
        return sorted(rows, key=lambda row: fact_index[row["operation_id"]])

    order = next(iter(read_view("orders")), None)
    lifecycle = _read_order_lifecycle(connection, selection)
    state = lifecycle.states.get(order["state"]) if lifecycle and order else None
    edges, actions = lifecycle.edges if lifecycle else {}, {fact["action"] for fact in facts}
    return OrderDetails(
        order,
        read_view("order_lines", "sku, length(line_id), line_id"),
        facts,
        pending_operations,
        sort_by_operation(read_view("ledger_entries", "ordinal")),
        read_view("deliveries", "attempt"),
        sort_by_operation(read_view("order_charges")),
        overdue_at=_read_overdue_time(connection, selection),
        state_description=state.description if state else "",
        edge_descriptions={
            name: edge.description
            for name, edge in edges.items()
            if name in actions and edge.description
        },
        operation_conflicts=_read_conflicts(connection, selection, facts + pending_operations),
    )


def _read_conflicts(
    connection: Connection, selection: Selection, operations: list[Row]
) -> list[Row]:
    query = """
        SELECT * FROM operation_conflicts WHERE tenant = :tenant AND lane = :lane
            AND (order_id = :order_id OR operation_id = ANY(:operation_ids))
        ORDER BY sequence
    """
    operation_ids = [operation["operation_id"] for operation in operations]
    return fetch_rows(connection, query, {**selection.parameters, "operation_ids": operation_ids})


def _read_overdue_time(connection: Connection, selection: Selection) -> datetime | None:
    query = text(f"SELECT order_key FROM order_rows t WHERE {selection.to_sql('t')}")
    order_key = connection.scalar(query, selection.parameters)
    return None if order_key is None else read_overdue_times(connection, [order_key]).get(order_key)


def _read_order_lifecycle(connection: Connection, selection: Selection) -> Lifecycle | None:
    """Returns None if the order or its lifecycle is unknown, so that a damaged row is shown."""
    query = text(f"""
        SELECT kafka_partition, lifecycle, state, active, merchant_slot, delivery, payment_status
        FROM order_rows t WHERE {selection.to_sql("t")}
    """)
    if not (order := connection.execute(query, selection.parameters).first()):
        return None
    with enter_shard(connection, order.kafka_partition):
        catalog = read_current_catalogs(connection).get(order.kafka_partition)
    if not catalog or order.lifecycle not in catalog.lifecycles:
        return None
    return catalog.get_order_lifecycle(order)


def read_courier_release_actions(connection: Connection, selection: Selection) -> set[str]:
    """Returns the edges of the selected order's lifecycle that have `release_courier`."""
    lifecycle = _read_order_lifecycle(connection, selection)
    edges = lifecycle.edges if lifecycle else {}
    return {name for name, edge in edges.items() if RELEASE_COURIER in edge.effects}


def read_oldest_overdue_orders(connection: Connection, limit: int) -> list[Row]:
    query = "SELECT * FROM overdue_orders ORDER BY overdue_at, order_id LIMIT :limit"
    return fetch_rows(connection, query, {"limit": limit})


def locate_order(connection: Connection, selection: Selection) -> Selection:
    """Returns `selection` with its order's tenant and lane.

    Raises `InputError` unless exactly one order matches, and its subclass `ArchivedError` if only
    archived orders match.
    """
    return _locate_order_partition(connection, selection)[0]


def _locate_order_partition(connection: Connection, selection: Selection) -> tuple[Selection, int]:
    def find_lanes(table: str) -> dict[tuple[str, str], int]:
        query = text(f"""
            SELECT DISTINCT tenant, lane, kafka_partition FROM {table} t
            WHERE {selection.to_sql("t")} LIMIT 5
        """)
        rows = connection.execute(query, selection.parameters)
        return {(tenant, lane): partition_id for tenant, lane, partition_id in rows}

    # A stored or archived order takes precedence over an id that only rejected operations used.
    order_table, *reference_tables = ORDER_ID_TABLES
    if not (lanes := find_lanes(order_table)):
        if archived_lanes := find_archived_lanes(connection, selection):
            raise ArchivedError(
                f"order {selection.order_id!r} is archived ({_format_lanes(archived_lanes)}); "
                "its rows are in the files that `orderlane archive` wrote"
            )
        check_exists(connection, selection)
    for table in reference_tables:
        lanes = lanes or find_lanes(table)
    if len(lanes) > 1:
        raise create_ambiguity_error(f"order {selection.order_id!r}", list(lanes))
    [(lane_name, partition_id)] = lanes.items()
    return Selection(*lane_name, selection.order_id), partition_id


def create_ambiguity_error(subject: str, lanes: list[tuple[str, str]]) -> InputError:
    choices = _format_lanes(lanes)
    return InputError(f"{subject} is ambiguous ({choices}); specify the tenant and lane")


def _format_lanes(lanes: list[tuple[str, str]]) -> str:
    return "; ".join(str(Selection(*lane)) for lane in sorted(lanes)[:5])


def read_pending_operations(connection: Connection, selection: Selection) -> list[PendingOperation]:
    """Returns the selection's pending operations, oldest first within each order."""
    check_exists(connection, selection)
    query = text(f"""
        SELECT {", ".join(PendingOperation.__struct_fields__[:-2])},
            instant(recorded_at), instant(wait_until)
        FROM pending_rows p WHERE {selection.to_sql("p")} ORDER BY kafka_partition, place
    """)
    return [PendingOperation(*row) for row in connection.execute(query, selection.parameters)]


def read_operation_status(
    connection: Connection, operation: PendingOperation
) -> tuple[str, str | None]:
    """Returns the operation's current status and reason, even if it is no longer pending."""
    query = text("""
        SELECT status, reason FROM fact_rows
        WHERE operation_key = operation_key(:tenant, :lane, :operation_id)
        UNION ALL
        SELECT status, reason FROM pending_rows
        WHERE operation_key = operation_key(:tenant, :lane, :operation_id)
    """)
    with enter_shard(connection, operation.kafka_partition):
        rows = connection.execute(query, asdict(operation)).all()
    # Only archiving removes an operation.
    status, reason = rows[-1] if rows else (REJECTED, ORDER_ARCHIVED)
    return status, reason


def read_watermark(connection: Connection, tenant: str) -> datetime | None:
    # Facts from rules version 1, and pending operations, have times that were never capped.
    query = text(f"""
        SELECT greatest(
            (SELECT max(least(at, recorded_at + {MAX_LEAD})) FROM fact_rows WHERE tenant = :tenant),
            (SELECT max(activate_at) FROM order_rows WHERE tenant = :tenant),
            (SELECT max(watermark) FROM archived_lane_rows WHERE tenant = :tenant)
        )
    """)
    selection = Selection(tenant)
    times = [connection.scalar(query, selection.parameters)]
    for row in read_pending_by_selection(connection, selection):
        decision = row.operation.decision
        times.append(min(row.operation.at, row.operation.recorded_at + MAX_LEAD))
        times.append(decision.details and decision.details.activate_at)
    latest_time = max((time for time in times if time is not None), default=None)
    return None if latest_time is None else to_datetime(latest_time)
