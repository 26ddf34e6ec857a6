"""Runs a batch's transaction: loads the state, decides, checks the lease and writes the rows."""

from collections.abc import Collection, Mapping, Sequence
from itertools import chain
from operator import attrgetter
from typing import Any

import msgspec
from sqlalchemy import Connection, Table, text

from ...schemas.fault_points import FaultPoint
from ..rules.batch import Batch, PartitionWork
from ..rules.engine import decide_batch
from ..rules.model import Fact, RuleResult
from ..rules.restore import restore_from_outcomes
from ..storage import outbox, tables
from ..storage.balances import store_balance_changes
from ..storage.bulk import (
    KEYS,
    WritePipeline,
    copy_rows,
    define_row_type,
    encode_key_array,
    insert_rows,
    update_rows,
)
from ..storage.conflicts import store_conflicts
from ..storage.leases import Lease, PositionUpdate
from ..storage.maintenance import store_maintenance_changes
from ..storage.open_orders import refresh_polled_states, store_open_orders
from ..storage.outbox import OutcomeBatch, OutcomeBatchId
from ..storage.partitions import read_pending_summary, store_configuration
from ..storage.pending import load_pending_metadata, store_pending
from ..storage.shards import IN_SHARD, bind_shard, enter_shard
from . import cache
from .loader import load_batch_state
from .money_loader import check_amended_terms_size

type RowsByTable = dict[Table, list[Any]]

AFTER_FENCE = FaultPoint[[Sequence[Batch]]]()

_encode_json = msgspec.json.Encoder().encode
_DeadLetterRow = define_row_type(tables.dead_letters)
_AllocationRow = define_row_type(tables.allocations)
_DEAD_LETTER_FIELDS = ("recorded_at", "is_json", "reason", "detail", "key", "value")
_DELETE_FACTS = text(f"DELETE FROM fact_rows stored WHERE operation_key = {KEYS} AND {IN_SHARD}")
# Conflicting rows exist only if the stored offset was rewound.
_DELETE_DEAD_LETTERS = text("""
    DELETE FROM dead_letter_rows
    WHERE kafka_partition = :partition_id AND generation = :generation
        AND kafka_offset = ANY(:offsets)
""")


def write_batches(
    connection: Connection,
    lease: Lease,
    inputs: Sequence[PartitionWork],
    failures: Mapping[bytes, RuleResult],
    acknowledged_ids: Collection[OutcomeBatchId],
) -> list[OutcomeBatch]:
    """Processes `inputs` in the caller's transaction. Returns the outcomes to publish after COMMIT.

    The partitions of `inputs` and `acknowledged_ids` must share a shard.
    On return, the in-memory partitions have advanced, and must be reloaded if COMMIT fails.
    On an exception, the partitions have not advanced, but their cached lanes are invalid.
    """
    batches = [Batch(batch_input, failures) for batch_input in inputs]
    with enter_shard(connection, batches[0].partition_id):
        load_batch_state(connection, batches)
        for batch in batches:
            if batch.work.published is None:
                decide_batch(batch)
            else:
                restore_from_outcomes(batch)
        check_amended_terms_size(batches)
        load_pending_metadata(connection, batches)

    with WritePipeline(connection) as pipeline:
        # Fence before any other write, so that a transaction that holds a lock in a lane also
        # holds the lock on its partition's row.
        read_transaction_id = lease.fence(pipeline, list(map(_get_position_update, batches)))
        new_rows = _update_orders_and_resources(pipeline, batches)
        store_open_orders(pipeline, batches)
        store_balance_changes(pipeline, batches)
        outbox.delete_outcome_batches(pipeline, acknowledged_ids)
        # PostgreSQL runs the statements above while the outcomes and facts are encoded.
        outcome_batches = [
            outbox.encode_outcome_batch(batch) for batch in batches if batch.outcomes
        ]
        for outcome_batch in outcome_batches:
            outbox.store_outcome_batch(pipeline, outcome_batch)
        new_rows[tables.facts] = _prepare_facts(pipeline, batches)
    AFTER_FENCE.trigger(batches)
    for table in list(new_rows):
        # Release the sorted list now, so that the facts are later freed in allocation order.
        copy_rows(connection, table, new_rows.pop(table))
    store_pending(connection, batches)
    for batch in batches:
        _store_configuration_and_dead_letters(connection, batch)
        store_conflicts(connection, batch)
        store_maintenance_changes(connection, batch)

    for batch in batches:
        if batch.pending_changes:
            partition = batch.partition
            partition.has_pending, partition.next_due = read_pending_summary(connection, partition)
    transaction_id = read_transaction_id()
    for batch in batches:
        cache.advance_partition(batch, transaction_id)
    return outcome_batches


def _get_position_update(batch: Batch) -> PositionUpdate:
    position = batch.next_offset, batch.sequence
    return batch.partition, *position, *batch.last_record, batch.last_posted_at


def _prepare_facts(pipeline: WritePipeline, batches: Sequence[Batch]) -> list[Fact]:
    """Deletes superseded facts and stores allocations. Returns the facts to insert, in order."""
    if superseded_keys := [key for batch in batches for key in batch.superseded]:
        keys = encode_key_array(superseded_keys)
        pipeline.execute(
            _DELETE_FACTS, bind_shard(pipeline.connection, batches[0].partition_id, keys)
        )
    orderless_facts, facts, allocations = list[Fact](), list[Fact](), []
    for fact in chain.from_iterable(batch.facts for batch in batches):
        (facts if fact.order_key else orderless_facts).append(fact)
        if fact.transfers:
            fact.postings = _encode_json(fact.transfers)
        if (decision := fact.decision) and (decision.details or decision.metadata):
            fact.details = _encode_json(decision.details) if decision.details else None
            fact.metadata = _encode_json(decision.metadata) if decision.metadata else None
            fact.terms = _encode_json(fact.new_terms) if fact.new_terms else None
        if fact.attempt:
            key = fact.order_key, fact.attempt, fact.kafka_partition
            allocations.append(_AllocationRow(*key, fact.lane, fact.courier_id))
    # Sorting by `order_key` stores an order's facts together and fills their index in one pass.
    facts.sort(key=attrgetter("order_key"))
    allocations.sort(key=attrgetter("order_key"))
    insert_rows(pipeline, tables.allocations, allocations)
    return orderless_facts + facts


def _update_orders_and_resources(pipeline: WritePipeline, batches: Sequence[Batch]) -> RowsByTable:
    """Updates the stored orders and resources, and returns the new ones."""
    new_rows: RowsByTable = {tables.orders: [], tables.resources: []}
    amended = [order for batch in batches for order in batch.amended_orders]
    revised = [order for batch in batches for order in batch.revised_orders - batch.amended_orders]
    revised_columns = tables.ORDER_MUTABLE_COLUMNS + tables.ORDER_REVISED_COLUMNS
    orders = [order for batch in batches for order in batch.orders - batch.revised_orders]
    resources = [resource for batch in batches for resource in batch.resources]
    for table, mutable_columns, rows in (
        (tables.orders, tables.ORDER_MUTABLE_COLUMNS, orders),
        (tables.orders, revised_columns, revised),
        (tables.orders, (*revised_columns, "charges"), amended),
        (tables.resources, tables.RESOURCE_MUTABLE_COLUMNS, resources),
    ):
        # Rows are inserted and updated in key order, so that an update visits each page once.
        rows.sort(key=attrgetter(table.primary_key.columns.keys()[0]))
        update_rows(pipeline, table, mutable_columns, [row for row in rows if row.xmin is not None])
        new_rows[table] += [row for row in rows if row.xmin is None]
    return new_rows


def _store_configuration_and_dead_letters(connection: Connection, batch: Batch) -> None:
    partition_id, generation = batch.partition.kafka_partition, batch.partition.generation
    if batch.configuration != batch.partition.configuration:
        store_configuration(connection, partition_id, batch.configuration, batch.rules_offsets)
        refresh_polled_states(connection, partition_id, batch.catalog)
    if batch.dead_letters:
        offsets = [dead_letter.offset for dead_letter in batch.dead_letters]
        parameters = {"partition_id": partition_id, "generation": generation, "offsets": offsets}
        connection.execute(_DELETE_DEAD_LETTERS, parameters)
        rows = [
            _DeadLetterRow(
                **{name: getattr(dead_letter, name) for name in _DEAD_LETTER_FIELDS},
                kafka_partition=partition_id,
                generation=generation,
                kafka_offset=dead_letter.offset,
                dismissed_at=None,
            )
            for dead_letter in batch.dead_letters
        ]
        copy_rows(connection, tables.dead_letters, rows)
