"""Applies an ARCHIVE record, and finds the markers that archived orders leave."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager

from sqlalchemy import Connection, text

from ...schemas.messages.control import Maintenance
from ..rules.event_time import MAX_LEAD
from ..rules.model import Fact
from .bulk import build_input_relation, encode_column_arrays, look_up_rows
from .database import Database
from .pending import ORDER_ID_COLUMNS
from .shards import enter_shard

DISABLE_MEMOIZE = text("SET LOCAL enable_memoize = off")
"""Each order is looked up once, but the planner assumes repeats and would cache every row."""

_KEY_COLUMNS = frozendict(order_key="bigint")
IS_IN_BATCH = """kafka_partition = :partition_id
    AND order_key = ANY(CAST((SELECT CAST(:order_key AS bigint[])) AS bigint[]))"""
"""A condition on a table with `order_key`, to be bound with `encode_order_keys`."""
BATCH_FACTS = f"""(SELECT * FROM order_rows WHERE {IS_IN_BATCH}) o
    JOIN (SELECT * FROM fact_rows WHERE {IS_IN_BATCH}) f USING (order_key)"""
"""A FROM item for use inside `use_bitmap_scans`."""
_SET_PLANNER = """
    SET LOCAL enable_indexscan = {0}; SET LOCAL enable_nestloop = {0};
    SET LOCAL enable_hashjoin = {1}
"""
_MARKER_COLUMNS = ORDER_ID_COLUMNS | {"kafka_partition": "smallint"}
HAS_NO_PENDING_OPERATION = """NOT EXISTS (
    SELECT FROM pending_rows p
    WHERE (p.order_id, p.lane, p.tenant, p.kafka_partition)
        = (o.order_id, o.lane, o.tenant, o.kafka_partition)
    OFFSET 0
)"""
"""A condition on a row `o` of `order_rows`."""
_FINISHED_VERSIONS = text(f"""
    SELECT order_key, last_sequence FROM (SELECT * FROM order_rows WHERE {IS_IN_BATCH}) o JOIN (
        SELECT order_key, max(sequence) AS last_sequence FROM fact_rows WHERE {IS_IN_BATCH}
        GROUP BY order_key
    ) f USING (order_key)
    WHERE NOT o.active AND {HAS_NO_PENDING_OPERATION}
""")
_ADD_ARCHIVE = text("""
    INSERT INTO archive_rows
        (archive_id, kafka_partition, sequence, recorded_at, order_count, skipped_keys, location)
    VALUES (
        :archive_id, :partition_id, :sequence, :recorded_at, :order_count, :skipped_keys, :location
    )
    ON CONFLICT DO NOTHING
""")
_CONFIRM_PUBLICATION = text("""
    UPDATE archive_rows SET location = NULL
    WHERE (archive_id, kafka_partition) = (:archive_id, :partition_id)
""")
_PARTY = """CASE transfer ->> {index}
    WHEN 'merchant' THEN posted_merchant WHEN 'courier' THEN posted_courier
END"""
# Summing equal transfers first reduces the rows that are split into two entries.
_ADD_BALANCES = text(f"""
    INSERT INTO archived_balance_rows AS stored (
        party, lane, tenant, account, currency, historical, kafka_partition,
        balance, entry_count, first_posted_at, last_posted_at
    )
    SELECT coalesce(entry.party, ''), lane, tenant, entry.account, currency, historical,
        :partition_id, sum(entry.amount), sum(entry_count), min(first_time), max(last_time)
    FROM (
        SELECT o.lane, o.tenant, o.currency, o.historical,
            transfer ->> 1 AS source, transfer ->> 2 AS target,
            {_PARTY.format(index=1)} AS source_party, {_PARTY.format(index=2)} AS target_party,
            sum(CAST(transfer -> 3 AS bigint)) AS amount, count(*) AS entry_count,
            min(posted_at) AS first_time, max(posted_at) AS last_time
        FROM (
            SELECT o.lane, o.tenant, o.currency, o.historical, posted_at, posted_merchant,
                posted_courier, jsonb_array_elements(CAST(postings AS jsonb)) AS transfer
            FROM {BATCH_FACTS} WHERE postings IS NOT NULL
        ) o
        GROUP BY 1, 2, 3, 4, 5, 6, 7, 8
    ) transfers, LATERAL (
        VALUES (source, source_party, -amount), (target, target_party, amount)
    ) AS entry (account, party, amount)
    GROUP BY 1, 2, 3, 4, 5, 6
    ON CONFLICT (party, lane, tenant, account, currency, historical, kafka_partition) DO UPDATE
    SET balance = stored.balance + excluded.balance,
        entry_count = stored.entry_count + excluded.entry_count,
        first_posted_at = least(stored.first_posted_at, excluded.first_posted_at),
        last_posted_at = greatest(stored.last_posted_at, excluded.last_posted_at)
""")
# Grouping by action first avoids sorting every fact for a DISTINCT aggregate.
_ADD_LANES = text(f"""
    INSERT INTO archived_lane_rows AS stored
        (lane, tenant, kafka_partition, order_count, watermark, last_entry_at, actions)
    SELECT lane, tenant, :partition_id, sum(order_count), max(watermark), max(last_entry_at),
        array_remove(array_agg(action ORDER BY action), NULL)
    FROM (
        SELECT o.lane, o.tenant, CASE f.status WHEN 'applied' THEN f.action END AS action,
            count(*) FILTER (WHERE f.event_version = 1) AS order_count,
            greatest(max(least(f.at, f.recorded_at + {MAX_LEAD})), max(o.activate_at)) AS watermark,
            max(f.at) FILTER (WHERE f.posted_at IS NOT NULL) AS last_entry_at
        FROM {BATCH_FACTS}
        GROUP BY 1, 2, 3
    ) by_action
    GROUP BY 1, 2
    ON CONFLICT (lane, tenant, kafka_partition) DO UPDATE
    SET order_count = stored.order_count + excluded.order_count,
        watermark = greatest(stored.watermark, excluded.watermark),
        last_entry_at = greatest(stored.last_entry_at, excluded.last_entry_at),
        actions = ARRAY(SELECT DISTINCT unnest(stored.actions || excluded.actions) ORDER BY 1)
""")
_ADD_MARKERS = text(f"""
    INSERT INTO marker_rows (order_digest, kafka_partition)
    SELECT order_digest(tenant, lane, order_id), kafka_partition FROM order_rows WHERE {IS_IN_BATCH}
    ON CONFLICT DO NOTHING
""")
_DELETE_CONFLICTS = text(f"""
    DELETE FROM conflict_rows WHERE kafka_partition = :partition_id AND sequence = ANY(ARRAY(
        SELECT c.sequence FROM (SELECT * FROM order_rows WHERE {IS_IN_BATCH}) o, LATERAL (
            SELECT sequence FROM conflict_rows
            WHERE (order_id, lane, tenant, kafka_partition)
                = (o.order_id, o.lane, o.tenant, :partition_id)
            OFFSET 0
        ) c
    ))
""")
_ARCHIVED_TABLES = ("fact_rows", "erased_fact_rows", "allocation_rows", "order_rows")
_DELETE_ROWS = [text(f"DELETE FROM {table} WHERE {IS_IN_BATCH}") for table in _ARCHIVED_TABLES]


def encode_order_keys(partition_id: int, keys: Iterable[int]) -> dict[str, object]:
    return {
        **encode_column_arrays(_KEY_COLUMNS, zip(keys, strict=True)),
        "partition_id": partition_id,
    }


@contextmanager
def use_bitmap_scans(connection: Connection) -> Iterator[None]:
    """Selects bitmap scans and hash joins, in a transaction that is `by_key`.

    A bitmap scan reads each page of a batch's facts once and ahead, whatever the statistics say.
    """
    connection.execute(text(_SET_PLANNER.format("off", "on")))
    yield
    connection.execute(text(_SET_PLANNER.format("on", "off")))


def build_marker_condition(
    alias: str, *, order_id: str | None = None, partition_id: str | None = None
) -> str:
    """Returns SQL that is true if the order of the row `alias` is archived.

    `order_id` and `partition_id` are SQL expressions that replace the row's own columns.
    """
    order_id = order_id or f"{alias}.order_id"
    partition_id = partition_id or f"{alias}.kafka_partition"
    return f"""EXISTS (
        SELECT FROM marker_rows m WHERE (m.order_digest, m.kafka_partition)
            = (order_digest({alias}.tenant, {alias}.lane, {order_id}), {partition_id})
        OFFSET 0
    )"""


_ARCHIVED_ORDERS = text(f"""
    SELECT tenant, lane, order_id FROM {build_input_relation(_MARKER_COLUMNS)}
    WHERE {build_marker_condition("input")}
""")


def find_unchanged_orders(
    connection: Connection, partition_id: int, record: Maintenance
) -> list[int]:
    """Returns the keys of the record's orders that are finished, unchanged and not pending."""
    versions = {(order.order_key, order.last_sequence) for order in record.orders}
    parameters = encode_order_keys(partition_id, (key for key, _ in versions))
    with enter_shard(connection, partition_id), use_bitmap_scans(connection):
        rows = connection.execute(_FINISHED_VERSIONS, parameters).all()
    return sorted(key for key, sequence in rows if (key, sequence) in versions)


def archive_orders(connection: Connection, record: Maintenance, outcome: Fact) -> None:
    """Replaces the unchanged orders with markers, unless `record.archive_id` was applied before.

    A repeated `archive_id` without a `location` confirms that the batch's files are published.
    """
    partition_id = outcome.kafka_partition
    connection.execute(DISABLE_MEMOIZE)
    keys = find_unchanged_orders(connection, partition_id, record)
    row = {
        "archive_id": record.archive_id,
        "partition_id": partition_id,
        "sequence": outcome.sequence,
        "recorded_at": outcome.recorded_at,
        "order_count": len(keys),
        "skipped_keys": sorted({order.order_key for order in record.orders}.difference(keys)),
        "location": record.location if keys and record.location else None,
    }
    is_new = connection.execute(_ADD_ARCHIVE, row).rowcount
    if not is_new and not record.location:
        connection.execute(_CONFIRM_PUBLICATION, row)
    elif is_new and keys:
        parameters = encode_order_keys(partition_id, keys)
        with use_bitmap_scans(connection):
            for statement in (
                _ADD_BALANCES,
                _ADD_LANES,
                _ADD_MARKERS,
                _DELETE_CONFLICTS,
                *_DELETE_ROWS,
            ):
                connection.execute(statement, parameters)


def vacuum_archived_tables(database: Database) -> None:
    """PostgreSQL skips each table that the role may not vacuum."""
    with database.transaction(isolation_level="AUTOCOMMIT") as connection:
        schema = connection.dialect.identifier_preparer.quote_identifier(database.schema)
        names = ", ".join(f"{schema}.{table}" for table in _ARCHIVED_TABLES)
        # Truncating a table takes an exclusive lock, which would stall the processor.
        connection.execute(text(f"VACUUM (TRUNCATE false, PARALLEL 0) {names}"))


def find_archived_orders(
    connection: Connection, names: Collection[Sequence[object]]
) -> Iterable[tuple[str, str, str]]:
    """Returns (tenant, lane, order id) for each archived (tenant, lane, order id, partition)."""
    return look_up_rows(connection, _ARCHIVED_ORDERS, _MARKER_COLUMNS, names)
