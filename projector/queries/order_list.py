"""Lists and counts orders, in pages that neither skip nor repeat an order.

An order's key grows with its position in its partition's log, so a page ends at one sequence per
partition. Partitions are merged by the time at which Kafka recorded each order. That time only
interleaves the partitions, so a clock that steps back cannot skip or repeat an order.

No index has a mutable column, so each page filters a bounded range of one index. A page can
therefore be short or empty although more orders follow.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from difflib import get_close_matches
from heapq import merge
from itertools import starmap
from operator import attrgetter
from typing import Any, NamedTuple, Self

from msgspec import Struct
from msgspec.structs import asdict, replace
from sqlalchemy import Connection, Row, text

from ...schemas.errors import InputError
from ...schemas.lifecycle.catalog import Catalog
from ..rules.model import SEQUENCE_BITS, Order
from ..storage.bulk import build_input_relation, build_lookup_relation, encode_column_arrays
from ..storage.shards import enter_shard, execute_on_shards, iterate_shard_groups
from .orders import ORDER_COLUMNS
from .shard_rows import KEY_COLUMNS, look_up_order_keys

MAX_SCANNED_ORDERS = 20_000
"""The number of index entries that one page may examine, divided among its ranges."""
MAX_COUNTED_ORDERS = 5000
"""The same limit for a count, which cannot stop at the end of a page."""

_MAX_SEQUENCE = (1 << SEQUENCE_BITS) - 1
_RANGE_COLUMNS = {"lane": "text", "min_key": "bigint", "max_key": "bigint"}
_TIME_CONDITIONS = frozendict(
    created_before="created_at <",
    created_since="created_at >=",
    entered_before="entered_at <",
    entered_since="entered_at >=",
)
_ORDERS = text(f"SELECT {ORDER_COLUMNS} FROM {build_lookup_relation('order_rows', KEY_COLUMNS)}")
_CANDIDATE_COLUMNS = f"""
    order_key, coalesce((
        SELECT recorded_at FROM fact_rows WHERE (order_key, event_version, kafka_partition)
            = (candidates.order_key, 1, candidates.order_key >> {SEQUENCE_BITS})
    ), 0), is_past_limit
"""
_TOTAL_COLUMNS = "count(*) FILTER (WHERE is_match), bool_or(is_past_limit) IS NOT TRUE"
# A sort or a bitmap scan would read a whole range before it returns the first row.
_REQUIRE_INDEX_ORDER = text("SET LOCAL enable_sort = off; SET LOCAL enable_bitmapscan = off")
_RESET_PLANNER = text("SET LOCAL enable_sort = DEFAULT; SET LOCAL enable_bitmapscan = DEFAULT")

type Positions = Mapping[int, int]
"""Maps each partition to the next sequence to be listed, or to 0 at its end."""


class OrderFilter(Struct, frozen=True, kw_only=True):
    """Conditions on the columns of the same names. A field that is None matches any value."""

    tenant: str | None = None
    lane: str | None = None
    merchant_id: str | None = None
    courier_id: str | None = None
    customer_id: str | None = None
    payment_ref: str | None = None
    state: str | None = None
    active: bool | None = None
    lifecycle: str | None = None
    allocated_courier_id: str | None = None
    """The courier of any delivery attempt, whereas `courier_id` is that of the latest."""
    created_before: int | None = None
    """This and the following fields are bounds on `created_at` and `entered_at`."""
    created_since: int | None = None
    entered_before: int | None = None
    entered_since: int | None = None

    @property
    def parameters(self) -> dict[str, object]:
        return {name: value for name, value in asdict(self).items() if value is not None}

    def resolve_state(self, catalog: Catalog) -> Self:
        """Sets `active` if `state` implies it, so that the list reads only the open orders.

        Raises `InputError` if `lifecycle` is unknown, or if no selected lifecycle has `state`.
        """
        versions = [item for item in catalog.versions if self.lifecycle in (None, item.name)]
        if not versions:
            raise _create_choice_error("lifecycle", self.lifecycle or "", catalog.lifecycles)
        if self.state is None:
            return self
        states = [item.states[self.state] for item in versions if self.state in item.states]
        if not states:
            names = {name for item in versions for name in item.states}
            raise _create_choice_error("state", self.state, names)
        if self.active is None and not any(state.terminal for state in states):
            return replace(self, active=True)
        return self


def _create_choice_error(field: str, value: str, choices: Iterable[str]) -> InputError:
    names = sorted(choices)
    matches = get_close_matches(value.lower(), names, 1)
    hint = f"did you mean {matches[0]!r}? Expected" if matches else "expected"
    return InputError(f"{field} is {value!r}; {hint} one of {', '.join(names)}")


class OrderListPage(NamedTuple):
    orders: list[Order]
    next_positions: Positions | None
    """None if no order follows."""


class OrderTotal(NamedTuple):
    order_count: int
    is_exact: bool
    """If False, `order_count` is a lower bound."""


class _Index(NamedTuple):
    table: str
    column: str | None = None
    """The column that leads the index. None for the table's primary key."""
    value: str | None = None
    """The filter's value for `column`."""
    is_ordered: bool = True
    """Whether the index ends with `order_key`. If so, `lane` follows `column`."""


class _Range(NamedTuple):
    """The fields are `_RANGE_COLUMNS`. Both keys are inclusive and in the same partition."""

    lane: str | None
    min_key: int
    max_key: int


class _Candidate(NamedTuple):
    order_key: int
    recorded_at: int
    is_past_limit: bool
    """Whether this is the first unexamined entry of a range, which need not match the filter."""


class _Scan(NamedTuple):
    order_filter: OrderFilter
    positions: Positions
    limit: int | None
    """The page size, or None for a count."""
    max_scanned: int
    oldest_first: bool


def create_start_positions(
    partition_ids: Iterable[int], *, oldest_first: bool = False
) -> Positions:
    return dict.fromkeys(partition_ids, 1 if oldest_first else _MAX_SEQUENCE)


def read_order_page(
    connection: Connection,
    order_filter: OrderFilter,
    positions: Positions,
    limit: int,
    *,
    oldest_first: bool = False,
) -> OrderListPage:
    """Returns up to `limit` orders from `positions` on. With a lane, pass only its partition."""
    scan = _Scan(order_filter, positions, limit, MAX_SCANNED_ORDERS, oldest_first)
    scanned = starmap(_Candidate, _scan_index(connection, scan, _CANDIDATE_COLUMNS))
    candidates: defaultdict[int, list[_Candidate]] = defaultdict(list)
    for candidate in sorted(scanned, reverse=not oldest_first):
        candidates[candidate.order_key >> SEQUENCE_BITS].append(candidate)
    keys: list[int] = []
    next_positions = dict.fromkeys(positions, 0)
    is_page_complete = False
    get_time = attrgetter("recorded_at")
    for candidate in merge(*candidates.values(), key=get_time, reverse=not oldest_first):
        # An unexamined order can precede the remaining matches of the other ranges.
        is_page_complete = is_page_complete or candidate.is_past_limit or len(keys) == limit
        if is_page_complete:
            partition_id, sequence = divmod(candidate.order_key, 1 << SEQUENCE_BITS)
            next_positions[partition_id] = next_positions[partition_id] or sequence
        else:
            keys.append(candidate.order_key)
    return OrderListPage(
        read_orders(connection, keys), next_positions if is_page_complete else None
    )


def read_orders(connection: Connection, keys: Sequence[int]) -> list[Order]:
    """Returns the orders in the order of `keys`."""
    rows = look_up_order_keys(connection, _ORDERS, keys)
    orders = {order.order_key: order for order in starmap(Order, rows)}
    return [orders[key] for key in keys]


def count_orders(
    connection: Connection, order_filter: OrderFilter, partition_ids: Iterable[int]
) -> OrderTotal:
    """Counts the matches among at most `MAX_COUNTED_ORDERS` index entries."""
    positions = create_start_positions(partition_ids)
    scan = _Scan(order_filter, positions, None, MAX_COUNTED_ORDERS, oldest_first=False)
    rows = _scan_index(connection, scan, _TOTAL_COLUMNS)
    return OrderTotal(sum(count for count, _ in rows), all(is_exact for _, is_exact in rows))


def is_id_stored(connection: Connection, field: str, name: str) -> bool:
    """Returns whether an order of any lane has had `name` in the indexed filter field `field`."""
    table = "allocation_rows" if field == "courier_id" else "order_rows"
    query = text(f"SELECT {field} FROM {table} WHERE {field} >= :name ORDER BY {field} LIMIT 1")
    with enter_shard(connection, None):
        return bool(connection.scalar(query, {"name": name}) == name)


def build_party_lanes(table: str, column: str) -> str:
    """Returns a WITH clause for `lanes (name, any_key)`: the lanes in which `column` is `:name`.

    `table` must have an index on (`column`, lane, order_key), so that one seek finds each lane.
    """
    party_rows = f"SELECT lane, order_key FROM {table} WHERE {column} = :name"
    return f"""
        WITH RECURSIVE lanes (name, any_key) AS (
            ({party_rows} ORDER BY lane LIMIT 1)
            UNION ALL
            SELECT following.* FROM lanes, LATERAL (
                {party_rows} AND lane > lanes.name ORDER BY lane LIMIT 1
            ) following
        )
    """


def _choose_index(order_filter: OrderFilter) -> _Index:
    # Only this index can evaluate `allocated_courier_id`.
    if order_filter.allocated_courier_id is not None:
        return _Index("allocation_rows", "courier_id", order_filter.allocated_courier_id)
    for column in "customer_id", "payment_ref":
        if (value := getattr(order_filter, column)) is not None:
            return _Index("order_rows", column, value, is_ordered=False)
    # A party's history grows without limit, whereas the number of open orders does not.
    if order_filter.active:
        return _Index("open_order_rows")
    if order_filter.courier_id is not None:
        return _Index("allocation_rows", "courier_id", order_filter.courier_id)
    if order_filter.merchant_id is not None:
        return _Index("order_rows", "merchant_id", order_filter.merchant_id)
    return _Index("order_rows")


def _scan_index(connection: Connection, scan: _Scan, columns: str) -> list[Row[*tuple[Any, ...]]]:
    """Selects `columns` from the candidates of each shard.

    Each range yields up to `limit` + 1 matches, or fewer and then an unexamined entry.
    """
    index = _choose_index(scan.order_filter)
    if index.is_ordered:
        connection.execute(_REQUIRE_INDEX_ORDER)
    rows = _scan_ranges(connection, scan, index, columns)
    if index.is_ordered:
        connection.execute(_RESET_PLANNER)
    return rows


def _scan_ranges(
    connection: Connection, scan: _Scan, index: _Index, columns: str
) -> list[Row[*tuple[Any, ...]]]:
    ranges = []
    for lane, partition_id in _list_ranges(connection, scan.order_filter, index, scan.positions):
        if position := scan.positions.get(partition_id):
            bounds = (position, _MAX_SEQUENCE) if scan.oldest_first else (0, position)
            ranges.append(_Range(lane, *(partition_id << SEQUENCE_BITS | item for item in bounds)))
    if not ranges:
        return []
    # The divisor counts the ranges of all shards, so that a page ends where it does on one server.
    max_scanned = max(scan.max_scanned // len(ranges), (scan.limit or 0) + 1)
    parameters = {f"filter_{name}": value for name, value in scan.order_filter.parameters.items()}
    parameters["index_value"] = index.value
    query = text(_build_scan_query(scan, index, max_scanned, columns))
    rows: list[Row[*tuple[Any, ...]]] = []
    for group in iterate_shard_groups(
        connection, ranges, lambda item: item.min_key >> SEQUENCE_BITS
    ):
        rows += connection.execute(query, parameters | encode_column_arrays(_RANGE_COLUMNS, group))
    return rows


def _list_ranges(
    connection: Connection, order_filter: OrderFilter, index: _Index, positions: Positions
) -> list[tuple[str | None, int]]:
    """Returns the lane and partition of each range in which `index` is ordered by key."""
    if order_filter.lane is not None or index.column is None or not index.is_ordered:
        return [(order_filter.lane, partition_id) for partition_id in positions]
    query = text(f"{build_party_lanes(index.table, index.column)} SELECT * FROM lanes")
    rows = execute_on_shards(connection, query, {"name": index.value})
    return [(lane, order_key >> SEQUENCE_BITS) for lane, order_key in rows]


def _build_scan_query(scan: _Scan, index: _Index, max_scanned: int, columns: str) -> str:
    conditions = [
        f"{_TIME_CONDITIONS.get(name, f'{name} =')} :filter_{name}"
        for name in scan.order_filter.parameters
        if name != "allocated_courier_id"
    ]
    is_match = " AND ".join(conditions) or "true"
    prefix, source, sort_key = "", index.table, ["order_key"]
    in_range = "order_key BETWEEN input.min_key AND input.max_key"
    if not index.is_ordered:
        # OFFSET 0 keeps the other conditions from selecting another index.
        rows = f"SELECT * FROM order_rows WHERE {index.column} = :index_value OFFSET 0"
        prefix = f"WITH matches AS MATERIALIZED (SELECT order_key FROM ({rows}) o WHERE {is_match})"
        source, is_match = "matches", "true"
    elif index.column:
        # With a plain equality, the primary key would also provide the order, for any party.
        in_range += f" AND {index.column} = ANY(ARRAY[:index_value]) AND lane = input.lane"
        sort_key.insert(0, index.column)
    if index.table != "order_rows":
        is_match = f"""(
            SELECT {is_match} FROM order_rows
            WHERE (order_key, kafka_partition) = (entry.order_key, entry.kafka_partition) OFFSET 0
        )"""
    if index.table == "open_order_rows" and scan.order_filter.state is not None:
        # The entry has the order's state if that state is polled, which saves the lookup.
        is_match = f"CASE WHEN entry.state <> :filter_state THEN false ELSE {is_match} END"
    direction = "ASC" if scan.oldest_first else "DESC"
    limit = "ALL" if scan.limit is None else f"{scan.limit + 1:d}"
    # DISTINCT ON is needed for a courier, which can have several attempts at one order.
    return f"""
        {prefix}
        SELECT {columns} FROM {build_input_relation(_RANGE_COLUMNS)}, LATERAL (
            SELECT * FROM (
                SELECT *, row_number() OVER () > {max_scanned:d} AS is_past_limit FROM (
                    SELECT DISTINCT ON ({", ".join(sort_key)}) order_key, {is_match} AS is_match
                    FROM {source} entry WHERE {in_range}
                    ORDER BY {", ".join(f"{column} {direction}" for column in sort_key)}
                    LIMIT {max_scanned + 1:d}
                ) entries
            ) numbered WHERE is_match OR is_past_limit LIMIT {limit}
        ) candidates
    """
