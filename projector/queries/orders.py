"""Reads one order, and its lines, charges and events, through index lookups."""

from itertools import starmap

import msgspec
from msgspec import Struct
from sqlalchemy import Connection, text

from ..rules.model import Order
from ..storage import tables
from ..storage.database import run_prepared
from ..storage.shards import enter_shard

MAX_EVENTS = 1000
MAX_METADATA_BYTES = 4 * 1024 * 1024
"""An order can have any number of events, so only the latest within both limits are read."""

ORDER_COLUMNS = ", ".join(
    "NULL" if name == "charges" else name
    for name in Order.__struct_fields__[: len(tables.orders.columns)]
)
"""The arguments of `Order`. `charges` is omitted, as in the processor's cache."""

_HAS_NAME = "(order_id, lane, tenant) = (:order_id, :lane, :tenant)"
_ORDER = text(f"SELECT {ORDER_COLUMNS} FROM order_rows WHERE {_HAS_NAME}")
_LINES = text(f"""
    SELECT line_id, sku, name, options, quantity, unit_price, fulfilled_quantity
    FROM order_lines WHERE {_HAS_NAME}
""")
_CHARGES = text(f"""
    SELECT code, payer, payee, amount, is_adjustment, operation_id,
        CASE WHEN is_adjustment THEN (
            SELECT posted_courier FROM fact_rows
            WHERE operation_key = operation_key(charge.tenant, charge.lane, charge.operation_id)
        ) END
    FROM order_charges charge WHERE {_HAS_NAME}
""")
_EVENTS = text(f"""
    SELECT event_version, action, from_state, state, at, recorded_at, operation_id,
        CAST(metadata AS text)
    FROM (
        SELECT *, sum(octet_length(CAST(metadata AS text)))
            OVER (ORDER BY event_version DESC ROWS UNBOUNDED PRECEDING) AS metadata_bytes
        FROM fact_rows WHERE order_key = :order_key AND event_version > :version - {MAX_EVENTS}
    ) events WHERE coalesce(metadata_bytes, 0) <= {MAX_METADATA_BYTES} ORDER BY event_version
""")
_decode_metadata = msgspec.json.Decoder(dict[str, str]).decode


class LineRow(Struct, frozen=True, gc=False):
    line_id: str
    sku: str
    name: str | None
    options: str | None
    quantity: int
    unit_price: int
    fulfilled_quantity: int | None


class ChargeRow(Struct, frozen=True, gc=False):
    code: str
    payer: str
    payee: str
    amount: int
    is_adjustment: bool
    operation_id: str
    adjusted_courier_id: str | None
    """The courier to which an adjustment posted, which can be an earlier courier of the order."""


class EventRow(Struct, frozen=True, gc=False):
    version: int
    action: str
    from_state: str | None
    state: str
    at: int
    recorded_at: int
    operation_id: str
    metadata_json: str | None


class OrderContents(Struct, frozen=True):
    lines: list[LineRow]
    charges: list[ChargeRow]
    events: list[EventRow]


def find_order(
    connection: Connection, tenant: str, lane: str, order_id: str | None
) -> Order | None:
    names = {"tenant": tenant, "lane": lane, "order_id": order_id}
    row = next(run_prepared(connection, _ORDER, names), None)
    return Order(*row) if row else None


def read_order_contents(connection: Connection, order: Order) -> OrderContents:
    names = {"tenant": order.tenant, "lane": order.lane, "order_id": order.order_id}
    key = {"order_key": order.order_key, "version": order.version}
    with enter_shard(connection, order.kafka_partition):
        return OrderContents(
            list(starmap(LineRow, run_prepared(connection, _LINES, names))),
            list(starmap(ChargeRow, run_prepared(connection, _CHARGES, names))),
            list(starmap(EventRow, run_prepared(connection, _EVENTS, key))),
        )


def decode_metadata(stored_json: str | bytes | None) -> dict[str, str]:
    return _decode_metadata(stored_json) if stored_json else {}
