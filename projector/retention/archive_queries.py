"""Selects the orders to archive, and reads the results of ARCHIVE records."""

from collections.abc import Collection
from typing import NamedTuple

from msgspec import Struct
from sqlalchemy import Connection, func, select, text

from ...schemas.messages.control import MAX_MAINTENANCE_ORDERS
from ..rules.model import SEQUENCE_BITS
from ..storage import tables
from ..storage.archive import (
    HAS_NO_PENDING_OPERATION,
    IS_IN_BATCH,
    encode_order_keys,
    use_bitmap_scans,
)
from ..storage.database import limit_query_resources
from ..storage.shards import execute_on_shards

MAX_BATCH_ORDERS = MAX_MAINTENANCE_ORDERS
MAX_BATCH_FACTS = 50_000
"""Bounds an ARCHIVE transaction, which must end well within the partition's lease."""
_MAX_SCANNED_KEYS = 1_000_000
"""Bounds the duration of one snapshot if few orders are eligible."""

# `entered_at` is a log time too. Testing it first avoids reading the facts of recent orders.
_IS_FINISHED = f"NOT o.active AND o.entered_at < :cutoff AND {HAS_NO_PENDING_OPERATION}"
_IS_UNCHANGED = "max(greatest(f.recorded_at, f.posted_at)) < :cutoff"
_FINISHED_KEYS = text(f"""
    SELECT order_key FROM order_rows o
    WHERE order_key > :after_key AND order_key <= :last_key AND kafka_partition = :partition_id
        AND {_IS_FINISHED}
    ORDER BY order_key LIMIT :order_limit
""")
_CANDIDATES = text(f"""
    SELECT order_key, max(sequence), count(*) FROM fact_rows f WHERE {IS_IN_BATCH}
    GROUP BY order_key HAVING {_IS_UNCHANGED} ORDER BY order_key
""")
_CANDIDATE_COUNTS = text(f"""
    SELECT kafka_partition, fact_count > :max_facts, count(*), CAST(sum(fact_count) AS bigint)
    FROM (
        SELECT kafka_partition, count(*) AS fact_count
        FROM order_rows o JOIN fact_rows f USING (order_key, kafka_partition)
        WHERE {_IS_FINISHED}
        GROUP BY order_key, kafka_partition HAVING {_IS_UNCHANGED}
    ) candidates GROUP BY 1, 2
""")


class CandidateCounts(Struct):
    orders: dict[int, int] = {}
    """The number of eligible orders of each partition that has any."""
    facts: int = 0
    oversized_orders: int = 0
    """The number of orders that are omitted for having more than `MAX_BATCH_FACTS` facts."""


class Candidate(NamedTuple):
    order_key: int
    last_sequence: int
    fact_count: int


class ArchiveRow(Struct, frozen=True):
    """The result of the first ARCHIVE record with this `archive_id`."""

    archive_id: str
    kafka_partition: int
    order_count: int
    skipped_keys: list[int]
    location: str | None
    """The location of the batch's files, until a later record confirms their publication."""


class CandidateScan:
    """Iterates over a partition's eligible orders by key, one batch per snapshot."""

    def __init__(self, partition_id: int, last_sequence: int, cutoff: int) -> None:
        """Selects orders created up to `last_sequence` and unchanged since log time `cutoff`."""
        self._partition_id, self._cutoff = partition_id, cutoff
        self._after_key = partition_id << SEQUENCE_BITS
        self._last_key = self._after_key | last_sequence

    @property
    def is_done(self) -> bool:
        return self._after_key >= self._last_key

    def read_batch(self, connection: Connection) -> list[Candidate]:
        """Returns the next batch, which can be empty even if the scan is not done.

        `connection` must be in the partition's shard.
        """
        end_key = min(self._last_key, self._after_key + _MAX_SCANNED_KEYS)
        parameters: dict[str, object] = {
            "partition_id": self._partition_id,
            "after_key": self._after_key,
            "last_key": end_key,
            "cutoff": self._cutoff,
            "order_limit": MAX_BATCH_ORDERS,
        }
        keys = connection.scalars(_FINISHED_KEYS, parameters).all()
        with use_bitmap_scans(connection):
            parameters |= encode_order_keys(self._partition_id, keys)
            rows = connection.execute(_CANDIDATES, parameters).all()
        batch: list[Candidate] = []
        fact_count = 0
        for candidate in map(Candidate._make, rows):
            if candidate.fact_count <= MAX_BATCH_FACTS:
                if (fact_count := fact_count + candidate.fact_count) > MAX_BATCH_FACTS:
                    return batch
                batch.append(candidate)
            self._after_key = candidate.order_key
        self._after_key = end_key if len(keys) < MAX_BATCH_ORDERS else keys[-1]
        return batch


def count_candidates(connection: Connection, cutoff: int) -> CandidateCounts:
    """Counts in one query per shard, so that the planner can choose a sequential scan."""
    limit_query_resources(connection)
    counts, parameters = CandidateCounts(), {"cutoff": cutoff, "max_facts": MAX_BATCH_FACTS}
    rows = execute_on_shards(connection, _CANDIDATE_COUNTS, parameters)
    for partition_id, is_oversized, order_count, fact_count in rows:
        if is_oversized:
            counts.oversized_orders += order_count
        else:
            counts.orders[partition_id] = order_count
            counts.facts += fact_count
    return counts


def read_archive_rows(
    connection: Connection, archive_ids: Collection[str]
) -> dict[str, ArchiveRow]:
    """Returns the rows of the `archive_ids` that have been applied."""
    query = select(*tables.archives.c[*ArchiveRow.__struct_fields__])
    query = query.where(text("archive_id = ANY(:archive_ids)"))
    rows = connection.execute(query, {"archive_ids": list(archive_ids)})
    return {row.archive_id: ArchiveRow(*row) for row in rows}


def count_batched_orders(connection: Connection, excluded_ids: Collection[str]) -> int:
    """Returns the number of orders in the applied batches other than `excluded_ids`."""
    table = tables.archives
    query = select(func.sum(table.c.order_count)).where(table.c.archive_id.not_in(excluded_ids))
    return int(connection.scalar(query) or 0)


def read_unconfirmed_rows(connection: Connection) -> list[ArchiveRow]:
    """Returns the batches whose orders are deleted and whose files may still be staged."""
    table = tables.archives
    query = select(*table.c[*ArchiveRow.__struct_fields__]).where(table.c.location.is_not(None))
    return [ArchiveRow(*row) for row in connection.execute(query.order_by(table.c.archive_id))]
