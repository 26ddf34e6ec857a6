"""Reads one page of an order list, with its total and the links to other pages."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple
from urllib.parse import urlencode

from msgspec import Struct
from msgspec.structs import asdict
from sqlalchemy import Connection

from ...projector.queries.archived_orders import count_archived_orders
from ...projector.queries.order_list import (
    OrderFilter,
    OrderTotal,
    Positions,
    count_orders,
    create_start_positions,
    read_order_page,
)
from ...projector.queries.overdue_orders import read_overdue_times
from ...projector.queries.reports import Row
from ...projector.rules.model import SEQUENCE_BITS, Order
from ...projector.storage.selection import Selection
from ...schemas.errors import InputError
from ...schemas.times import to_datetime
from .lane_shard import read_partition_ids
from .renderer import get_choice

PAGE_SIZE = 50
MAX_SCANS_PER_PAGE = 3
"""A count and not a duration, so that a page's end does not depend on the database's latency."""

_CURSOR_PATTERN = re.compile(r"[0-9]{1,15}(\.[0-9]{1,15})+")


class Cursor(NamedTuple):
    listed_count: int
    """The number of orders on the earlier pages."""
    positions: Positions


class OrderListing(Struct, frozen=True):
    rows: list[Row]
    listed_count: int
    """The number of orders on the earlier pages."""
    total: OrderTotal
    is_short: bool
    """Whether the scan stopped before the page was full, with orders left to examine."""
    first_url: str | None
    next_url: str | None
    archived_count: int
    """The archived orders of the filter's tenant and lane, any of which may match the filter."""


def get_sort_order(query: Mapping[str, str]) -> str:
    return get_choice(query, "sort", "newest", "oldest")


def read_order_listing(
    connection: Connection, order_filter: OrderFilter, query: Mapping[str, str]
) -> OrderListing:
    """Reads the page that `sort` and `cursor` in `query` select. Its links keep all of `query`."""
    oldest_first = get_sort_order(query) == "oldest"
    partition_ids = read_partition_ids(connection, order_filter.lane)
    cursor_text = query.get("cursor")
    if cursor_text:
        cursor = _parse_cursor(cursor_text, partition_ids)
    else:
        cursor = Cursor(0, create_start_positions(partition_ids, oldest_first=oldest_first))
    orders, positions = _fill_page(connection, order_filter, cursor.positions, oldest_first)
    listed_count = cursor.listed_count + len(orders)
    if positions or cursor_text:
        total = count_orders(connection, order_filter, partition_ids)
        if not total.is_exact:
            total = OrderTotal(max(total.order_count, listed_count), is_exact=False)
    else:
        total = OrderTotal(len(orders), is_exact=True)
    parameters = {name: value for name, value in query.items() if value and name != "cursor"}
    next_url = None
    if positions:
        numbers = listed_count, *(positions[partition_id] for partition_id in partition_ids)
        next_url = f"?{urlencode({**parameters, 'cursor': '.'.join(map(str, numbers))})}"
    selection = Selection(order_filter.tenant, order_filter.lane)
    return OrderListing(
        build_order_rows(connection, orders),
        cursor.listed_count,
        total,
        is_short=bool(positions) and len(orders) < PAGE_SIZE,
        first_url=f"?{urlencode(parameters)}" if cursor_text else None,
        next_url=next_url,
        archived_count=0 if order_filter.active else count_archived_orders(connection, selection),
    )


def build_order_rows(connection: Connection, orders: Sequence[Order]) -> list[Row]:
    """Returns the rows that order_table.html shows."""
    open_keys = [order.order_key for order in orders if order.active]
    overdue_times = read_overdue_times(connection, open_keys) if open_keys else {}
    return [
        asdict(order)
        | {
            "created_at": to_datetime(order.created_at),
            "entered_at": to_datetime(order.entered_at),
            "overdue_at": overdue_times.get(order.order_key),
        }
        for order in orders
    ]


def _fill_page(
    connection: Connection, order_filter: OrderFilter, start: Positions, oldest_first: bool
) -> tuple[list[Order], Positions | None]:
    """Repeats the bounded scan until the page is full, the list ends or no scan remains."""
    orders: list[Order] = []
    for _ in range(MAX_SCANS_PER_PAGE):
        page = read_order_page(
            connection, order_filter, start, PAGE_SIZE - len(orders), oldest_first=oldest_first
        )
        orders += page.orders
        if not page.next_positions or len(orders) == PAGE_SIZE:
            return orders, page.next_positions
        start = page.next_positions
    return orders, start


def _parse_cursor(text: str, partition_ids: Sequence[int]) -> Cursor:
    if _CURSOR_PATTERN.fullmatch(text):
        listed_count, *sequences = map(int, text.split("."))
        if len(sequences) == len(partition_ids) and max(sequences) < 1 << SEQUENCE_BITS:
            return Cursor(listed_count, dict(zip(partition_ids, sequences, strict=True)))
    raise InputError(f"cursor {text[:40]!r} is not from this list; remove it to see the first page")
