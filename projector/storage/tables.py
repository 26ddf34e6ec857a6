"""The stored tables. Users read these tables through the views that the migrations define.

Times are microseconds. Every unique key includes `kafka_partition`, so that a table can be sharded
by that column. The column is last in a key that is also searched without it.
"""

from typing import Any

from sqlalchemy import ARRAY, JSON, Uuid, column, func, text
from sqlalchemy.dialects.postgresql import JSONB
from sqlalchemy.schema import CheckConstraint, Column, Index, MetaData, PrimaryKeyConstraint, Table
from sqlalchemy.types import (
    BigInteger,
    Boolean,
    DateTime,
    Integer,
    LargeBinary,
    Numeric,
    SmallInteger,
    Text,
)

SCHEMA_VERSION = "0005"
VERSION_TABLE = "orderlane_version"
VERSIONED_TABLES = ("order_rows", "resource_rows", "partitions")
"""The tables whose `xmin` is read. A shard's view of such a table has `xmin` as a column."""
VIEW_NAMES = (
    *("orders", "order_lines", "order_charges", "order_events", "overdue_orders", "deliveries"),
    *("operation_facts", "operation_conflicts", "pending_operations", "dead_letters"),
    *("ledger_entries", "party_entries", "balances", "archived_balances", "settlements", "payouts"),
    *("merchants", "couriers", "capacity_entries"),
)


metadata = MetaData()


def _define_required(column_type: Any, *names: str) -> list[Column[Any]]:
    return [Column(name, column_type, nullable=False) for name in names]


def _define_optional(column_type: Any, *names: str) -> list[Column[Any]]:
    return [Column(name, column_type) for name in names]


def _define_key(column_type: Any, name: str) -> Column[Any]:
    return Column(name, column_type, primary_key=True, autoincrement=False)


def _define_sharded_key(*names: str) -> PrimaryKeyConstraint:
    return PrimaryKeyConstraint(*names, "kafka_partition")


def _define_sparse_index(name: str, *columns: str, unique: bool = False) -> Index:
    """Defines an index of the rows in which the first of `columns` is not null."""
    return Index(name, *columns, unique=unique, postgresql_where=text(f"{columns[0]} IS NOT NULL"))


def _define_timer_index(name: str, time_column: str) -> Index:
    condition = text(f"state IS NOT NULL AND {time_column} IS NOT NULL")
    return Index(name, "state", time_column, postgresql_where=condition)


def _define_dead_letter_index(name: str, condition: str) -> Index:
    columns = "kafka_partition", "recorded_at", "generation", "kafka_offset"
    return Index(name, *columns, postgresql_where=text(condition))


# An operation's event and effects share one row, so most inserts update only two indexes.
facts = Table(
    "fact_rows",
    metadata,
    *_define_required(Uuid, "operation_key"),
    *_define_required(BigInteger, "content", "kafka_offset", "sequence", "recorded_at", "at"),
    *_define_optional(BigInteger, "order_key", "order_captured", "order_refunded"),
    *_define_optional(Integer, "event_version", "version", "attempt"),
    *_define_required(SmallInteger, "kafka_partition", "generation"),
    *_define_optional(SmallInteger, "merchant_delta", "courier_delta"),
    *_define_required(Text, "tenant", "lane", "operation_id", "action", "status"),
    *_define_optional(Text, "from_state", "state", "courier_id", "order_id"),
    *_define_optional(Text, "reason", "detail", "winner", "error_class"),
    *_define_optional(JSON, "details", "metadata", "postings", "terms"),
    *_define_optional(Text, "posted_merchant", "posted_courier", "currency", "payout_id"),
    *_define_optional(Boolean, "is_capture", "is_settlement"),
    *_define_optional(BigInteger, "posted_at", "order_adjusted"),
    _define_sharded_key("operation_key"),
    Index("facts_by_order", "order_key", "event_version", "kafka_partition", unique=True),
    _define_sparse_index("facts_by_order_id", "order_id", "event_version"),
    _define_sparse_index("postings_by_merchant", "posted_merchant", "lane", "posted_at"),
    _define_sparse_index("postings_by_courier", "posted_courier", "lane", "posted_at"),
    _define_sparse_index(
        "payouts_by_id", "payout_id", "lane", "tenant", "action", "kafka_partition", unique=True
    ),
    Index(
        "ledger_by_time",
        func.instant(column("at")).label("time"),
        func.instant(column("posted_at")).label("posting_time"),
        postgresql_ops=dict.fromkeys(("time", "posting_time"), "timestamptz_minmax_multi_ops"),
        postgresql_using="brin",
        postgresql_where=text("posted_at IS NOT NULL"),
    ),
)

# No index has a mutable column, so an update is heap-only and writes no index entry.
orders = Table(
    "order_rows",
    metadata,
    *_define_required(BigInteger, "order_key"),
    *_define_required(BigInteger, "goods", "discount", "delivery_fee", "tip", "service_fee"),
    *_define_required(BigInteger, "total", "created_at", "updated_at"),
    *_define_required(BigInteger, "open_hold", "captured", "refunded"),
    *_define_optional(BigInteger, "deadline", "activate_at"),
    *_define_required(Integer, "version", "attempt"),
    *_define_required(Boolean, "active", "historical"),
    *_define_optional(Text, "payment_status", "merchant_slot", "delivery", "courier_id"),
    *_define_required(Text, "state", "tenant", "lane", "order_id"),
    *_define_required(Text, "lifecycle", "merchant_id", "currency"),
    *_define_optional(Text, "customer_id", "payment_ref"),
    *_define_required(Text, "payment_method"),
    *_define_required(SmallInteger, "kafka_partition"),
    *_define_required(Integer, "terms_version"),
    *_define_required(BigInteger, "entered_at", "tax", "adjusted"),
    *_define_optional(JSONB, "charges", "attributes"),
    *_define_optional(BigInteger, "ready_at", "stage_entered_at"),
    _define_sharded_key("order_key"),
    Index("orders_by_id", "order_id", "lane", "tenant", "kafka_partition", unique=True),
    Index("orders_by_merchant", "merchant_id", "lane", "order_key"),
    _define_sparse_index("orders_by_customer", "customer_id"),
    _define_sparse_index("orders_by_payment", "payment_ref"),
    CheckConstraint("least(open_hold, captured, refunded) >= 0", name="money_in_bounds"),
)
ORDER_MUTABLE_COLUMNS = (
    *("updated_at", "entered_at", "open_hold", "captured", "version", "attempt"),
    *("active", "payment_status", "merchant_slot", "delivery", "courier_id", "state"),
)
ORDER_REVISED_COLUMNS = (
    *("goods", "discount", "delivery_fee", "tip", "service_fee", "tax", "total"),
    *("refunded", "adjusted", "terms_version", "attributes", "ready_at", "stage_entered_at"),
)
"""The columns that few decisions change. `charges` is not among them, since it is not cached."""

# Each active order has a row. The state and the queue are set only while they are polled, so most
# transitions leave the row unchanged.
open_orders = Table(
    "open_order_rows",
    metadata,
    *_define_required(BigInteger, "order_key"),
    *_define_optional(BigInteger, "entered_at", "deadline", "activate_at"),
    *_define_required(SmallInteger, "kafka_partition"),
    *_define_optional(Text, "state", "queue"),
    *_define_optional(BigInteger, "queue_time"),
    _define_sharded_key("order_key"),
    _define_sparse_index("open_orders_by_queue", "queue", "queue_time"),
    _define_sparse_index("open_orders_by_state", "state", "entered_at"),
    _define_timer_index("open_orders_by_activation", "activate_at"),
    _define_timer_index("open_orders_by_deadline", "deadline"),
)

# An index on the order's own `courier_id` would prevent heap-only updates.
allocations = Table(
    "allocation_rows",
    metadata,
    *_define_required(BigInteger, "order_key"),
    *_define_required(Integer, "attempt"),
    *_define_required(SmallInteger, "kafka_partition"),
    *_define_required(Text, "lane", "courier_id"),
    _define_sharded_key("order_key", "attempt"),
    Index("allocations_by_courier", "courier_id", "lane", "order_key"),
)

# `party` is empty in the row that sums all entries of an account other than a merchant or courier.
balances = Table(
    "balance_rows",
    metadata,
    *_define_required(BigInteger, "entry_count"),
    *_define_required(SmallInteger, "kafka_partition"),
    *_define_required(Boolean, "historical"),
    *_define_required(Text, "tenant", "lane", "account", "party", "currency"),
    *_define_required(Numeric, "balance"),
    _define_sharded_key("party", "lane", "tenant", "account", "currency", "historical"),
)

# The part of each balance whose entries have been archived.
archived_balances = Table(
    "archived_balance_rows",
    metadata,
    *_define_required(BigInteger, "entry_count", "first_posted_at", "last_posted_at"),
    *_define_required(SmallInteger, "kafka_partition"),
    *_define_required(Boolean, "historical"),
    *_define_required(Text, "tenant", "lane", "account", "party", "currency"),
    *_define_required(Numeric, "balance"),
    _define_sharded_key("party", "lane", "tenant", "account", "currency", "historical"),
)

# Summarizes each lane's archived orders. `last_entry_at` is the latest `at` of their ledger
# entries, and `actions` are the applied actions.
archived_lanes = Table(
    "archived_lane_rows",
    metadata,
    *_define_required(BigInteger, "order_count", "watermark"),
    *_define_optional(BigInteger, "last_entry_at"),
    *_define_required(SmallInteger, "kafka_partition"),
    *_define_required(Text, "tenant", "lane"),
    *_define_required(ARRAY(Text), "actions"),
    _define_sharded_key("lane", "tenant"),
)

# Each archived order leaves a marker, so that its id is never used again.
markers = Table(
    "marker_rows",
    metadata,
    *_define_required(SmallInteger, "kafka_partition"),
    *_define_required(LargeBinary, "order_digest"),
    _define_sharded_key("order_digest"),
)

# The result of each ARCHIVE record.
archives = Table(
    "archive_rows",
    metadata,
    *_define_required(BigInteger, "sequence", "recorded_at"),
    *_define_required(Integer, "order_count"),
    *_define_required(SmallInteger, "kafka_partition"),
    *_define_required(Text, "archive_id"),
    *_define_required(ARRAY(BigInteger), "skipped_keys"),
    *_define_optional(Text, "location"),
    _define_sharded_key("archive_id"),
    Index("archives_by_sequence", "kafka_partition", "sequence"),
)

# The facts and dead letters that an ERASE record rewrote, which no longer match their records.
erased_facts = Table(
    "erased_fact_rows",
    metadata,
    *_define_required(Uuid, "operation_key"),
    *_define_optional(BigInteger, "order_key"),
    *_define_required(SmallInteger, "kafka_partition"),
    _define_sharded_key("operation_key"),
    _define_sparse_index("erased_facts_by_order", "order_key"),
)

erased_dead_letters = Table(
    "erased_dead_letter_rows",
    metadata,
    _define_key(SmallInteger, "kafka_partition"),
    _define_key(SmallInteger, "generation"),
    _define_key(BigInteger, "kafka_offset"),
)

resources = Table(
    "resource_rows",
    metadata,
    *_define_required(BigInteger, "resource_key"),
    *_define_optional(BigInteger, "capacity"),
    *_define_required(Integer, "reserved", "committed", "occupied"),
    *_define_required(Text, "kind", "tenant", "lane", "resource_id"),
    *_define_required(SmallInteger, "kafka_partition"),
    _define_sharded_key("resource_key"),
    Index(
        "resources_by_id", "resource_id", "lane", "tenant", "kind", "kafka_partition", unique=True
    ),
    Index("couriers_by_lane", "lane", "tenant", postgresql_where=text("kind = 'courier'")),
    CheckConstraint("least(reserved, committed, occupied) >= 0", name="slots_in_bounds"),
)
RESOURCE_MUTABLE_COLUMNS = ("capacity", "reserved", "committed", "occupied")

pending = Table(
    "pending_rows",
    metadata,
    *_define_required(Uuid, "operation_key"),
    *_define_required(BigInteger, "content", "kafka_offset", "recorded_at", "place", "sequence"),
    *_define_optional(BigInteger, "wait_until"),
    *_define_required(SmallInteger, "kafka_partition", "generation"),
    *_define_required(Text, "tenant", "lane", "operation_id", "action", "status", "detail"),
    *_define_optional(Text, "order_id", "reason", "error_class"),
    *_define_required(LargeBinary, "decision"),
    *_define_optional(LargeBinary, "metadata"),
    _define_sharded_key("operation_key"),
    Index("pending_by_order", "order_id", "lane", "tenant", "status", "place"),
    Index("pending_by_limit", "kafka_partition", "wait_until"),
)

dead_letters = Table(
    "dead_letter_rows",
    metadata,
    _define_key(SmallInteger, "kafka_partition"),
    _define_key(SmallInteger, "generation"),
    _define_key(BigInteger, "kafka_offset"),
    *_define_required(BigInteger, "recorded_at"),
    *_define_required(Boolean, "is_json"),
    *_define_required(Text, "reason", "detail"),
    *_define_optional(LargeBinary, "key", "value"),
    *_define_optional(BigInteger, "dismissed_at"),
    _define_dead_letter_index("open_dead_letters", "dismissed_at IS NULL"),
    _define_dead_letter_index("dismissed_dead_letters", "dismissed_at IS NOT NULL"),
)

# A conflict is the outcome of a record and not of an operation, so a conflict has no fact.
conflicts = Table(
    "conflict_rows",
    metadata,
    _define_key(SmallInteger, "kafka_partition"),
    _define_key(BigInteger, "sequence"),
    *_define_required(BigInteger, "kafka_offset", "recorded_at"),
    *_define_required(Text, "tenant", "lane", "operation_id", "action"),
    *_define_optional(Text, "order_id"),
    _define_sparse_index("conflicts_by_order", "order_id"),
    Index("conflicts_by_operation", "operation_id"),
)

outbox = Table(
    "outbox",
    metadata,
    _define_key(SmallInteger, "kafka_partition"),
    _define_key(BigInteger, "last_sequence"),
    *_define_required(Integer, "size"),
    *_define_required(LargeBinary, "records"),
)

partitions = Table(
    "partitions",
    metadata,
    _define_key(SmallInteger, "kafka_partition"),
    *_define_required(SmallInteger, "generation"),
    *_define_required(BigInteger, "next_offset", "answered_to", "last_sequence", "outcome_shift"),
    *_define_optional(DateTime(timezone=True), "lease_expires"),
    *_define_required(Text, "cluster_id", "decisions_topic_id", "outcomes_topic_id"),
    *_define_optional(Text, "lease_token", "lease_owner", "halt"),
    *_define_optional(BigInteger, "last_record_offset", "last_record_time"),
    *_define_required(BigInteger, "last_posted_at"),
)

configurations = Table(
    "configurations",
    metadata,
    _define_key(SmallInteger, "kafka_partition"),
    *_define_required(Integer, "partitions"),
    *_define_required(ARRAY(Text), "lifecycles"),
    *_define_required(ARRAY(BigInteger), "rules_offsets"),
    *_define_required(JSONB, "overdue_limits"),
)

interventions = Table(
    "interventions",
    metadata,
    _define_key(SmallInteger, "kafka_partition"),
    _define_key(SmallInteger, "generation"),
    *_define_required(DateTime(timezone=True), "at"),
    *_define_optional(BigInteger, "outcomes_lost_to"),
    *_define_required(Boolean, "decisions_replaced"),
    *_define_required(Text, "command", "detail", "operator"),
    *_define_optional(BigInteger, "resume_offset"),
)

replaced_rows = Table(
    "replaced_rows",
    metadata,
    *_define_required(DateTime(timezone=True), "at"),
    *_define_required(Text, "table_name"),
    *_define_required(JSON, "content"),
    *_define_required(SmallInteger, "kafka_partition"),
)
