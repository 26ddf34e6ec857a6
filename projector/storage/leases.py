"""Partition leases: only the holder can advance a partition, and only from its stored position."""

import os
import secrets
import socket
from collections.abc import Callable, Collection, Iterable, Sequence

from msgspec import Struct, field
from sqlalchemy import Connection, text

from ...schemas.errors import UnavailableError
from ...schemas.postgres.pipeline import Expectation
from .bulk import XMIN, WritePipeline, build_input_relation, encode_column_arrays
from .partitions import Partition, read_partitions
from .shards import IN_SHARD, bind_shard

# Citus rejects `clock_timestamp()` in an UPDATE, so a lock wait shortens the lease. That is safe:
# the token fences a former owner, and the expiry only determines when the owner is replaced.
_EXPIRY = "statement_timestamp() + make_interval(secs => :seconds)"
_CLAIMABLE = """
    kafka_partition = ANY(:partition_ids)
    AND (lease_token IS NULL OR lease_token = :token OR lease_expires < statement_timestamp())
"""
_SET_LEASE = f"""
    UPDATE partitions SET lease_token = :token, lease_owner = :owner, lease_expires = {_EXPIRY},
        halt = NULL
    WHERE kafka_partition = ANY(:partition_ids)
        AND kafka_partition IN (SELECT kafka_partition FROM partitions WHERE {{}})
    RETURNING kafka_partition
"""
_ACQUIRE = text(_SET_LEASE.format(f"{_CLAIMABLE} FOR UPDATE SKIP LOCKED"))
_FORCE_ACQUIRE = text(_SET_LEASE.format("kafka_partition = ANY(:partition_ids)"))
# No timeout releases the locks of a client that hangs in COPY, so the next owner terminates the
# client's backend. Citus runs a function on the shard's node, but not the view `pg_stat_activity`.
_TERMINATE_OWNER = text(f"""
    SELECT pg_terminate_backend(pid)
    FROM partitions JOIN pg_stat_get_activity(NULL) ON backend_xid = xmax
    WHERE {_CLAIMABLE} AND lease_token IS NOT NULL AND pid <> pg_backend_pid()
        AND pg_get_userbyid(usesysid) = current_user
        AND xact_start < statement_timestamp() - interval '1 second'
""")
_POSITION_COLUMNS = dict.fromkeys(
    (
        *("id", "old_offset", "old_sequence", "new_offset", "sequence"),
        *("record_offset", "record_time", "posted_at"),
    ),
    "bigint",
)
# For a former owner, the null offset fails the statement. The server then skips the pipeline's
# later statements, which would lock rows without the lock on their partition's row.
_NOT_NULL_VIOLATION = "23502"
_FENCE = text(f"""
    UPDATE partitions stored SET
        next_offset = CASE
            WHEN lease_token = :token AND next_offset = old_offset AND last_sequence = old_sequence
            THEN new_offset
        END,
        last_sequence = sequence,
        answered_to = greatest(answered_to, new_offset), lease_expires = {_EXPIRY},
        last_record_offset = coalesce(record_offset, last_record_offset),
        last_record_time = coalesce(record_time, last_record_time),
        last_posted_at = coalesce(posted_at, last_posted_at)
    FROM {build_input_relation(_POSITION_COLUMNS)}
    WHERE kafka_partition = id AND {IN_SHARD}
    RETURNING {XMIN}
""")
_WHERE_OWNED = "WHERE kafka_partition = ANY(:partition_ids) AND lease_token = :token"


type PositionUpdate = tuple[Partition, int, int, int | None, int | None, int | None]
"""A partition, and its new offset, sequence, last record's offset and time, and posting time."""


class LeaseLost(UnavailableError):
    """Another worker holds the lease, or the stored position is not the expected position."""


def revoke_all_leases(connection: Connection) -> None:
    """Clears all leases after a migration, so older workers must reacquire and are rejected."""
    connection.execute(text("UPDATE partitions SET lease_token = NULL, lease_owner = NULL"))


class Lease(Struct, frozen=True):
    """One worker's lease on any number of partitions. Expiry uses the database server's clock."""

    seconds: float
    token: str = field(default_factory=lambda: secrets.token_hex(16))
    owner: str = field(default_factory=lambda: f"{socket.gethostname()}:{os.getpid()}")

    def acquire(self, connection: Connection, partition_ids: Collection[int]) -> list[Partition]:
        """Acquires and returns the partitions that are unleased, expired or held with `token`."""
        parameters = self._build_parameters(partition_ids=list(partition_ids))
        acquired_ids = connection.scalars(_ACQUIRE, parameters).all()
        if held_ids := list(set(partition_ids).difference(acquired_ids)):
            connection.execute(_TERMINATE_OWNER, self._build_parameters(partition_ids=held_ids))
        return read_partitions(connection, acquired_ids) if acquired_ids else []

    def force_acquire(self, connection: Connection, partition_id: int) -> Partition:
        """Takes the lease from its owner, after the owner's current transaction ends."""
        connection.execute(_FORCE_ACQUIRE, self._build_parameters(partition_ids=[partition_id]))
        return read_partitions(connection, [partition_id])[0]

    def fence(
        self, pipeline: WritePipeline, updates: Sequence[PositionUpdate]
    ) -> Callable[[], int]:
        """Renews the lease and advances each partition, or fails `pipeline` with `LeaseLost`.

        Returns a function that reads the transaction id, after the pipeline has ended.
        """
        rows = [
            (partition.kafka_partition, partition.next_offset, partition.last_sequence, *target)
            for partition, *target in updates
        ]
        parameters = self._build_parameters(**encode_column_arrays(_POSITION_COLUMNS, rows))
        problem = "has a new owner, or its stored position was changed"
        error = LeaseLost(f"one of partitions {[row[0] for row in rows]} {problem}")
        request = pipeline.execute(
            _FENCE,
            bind_shard(pipeline.connection, updates[0][0].kafka_partition, parameters),
            Expectation(len(rows), error, _NOT_NULL_VIOLATION),
        )
        return lambda: int(next(request.iterate_rows())[0])

    def renew(self, connection: Connection, partitions: Iterable[Partition]) -> None:
        updates = [
            (partition, partition.next_offset, partition.last_sequence, None, None, None)
            for partition in partitions
        ]
        with WritePipeline(connection) as pipeline:
            self.fence(pipeline, updates)

    def release(self, connection: Connection, partition_ids: Iterable[int]) -> None:
        assignments = "lease_token = NULL, lease_owner = NULL"
        self._update_owned(connection, assignments, partition_ids=list(partition_ids))

    def store_halt(self, connection: Connection, partition_id: int, cause: str | None) -> None:
        self._update_owned(connection, "halt = :cause", partition_ids=[partition_id], cause=cause)

    def shift_outcomes(self, connection: Connection, partition_id: int, shift: int) -> None:
        assignment = "outcome_shift = greatest(outcome_shift, :shift)"
        self._update_owned(connection, assignment, partition_ids=[partition_id], shift=shift)

    def _update_owned(self, connection: Connection, assignments: str, **values: object) -> None:
        """Updates the leased partitions among `values["partition_ids"]`."""
        parameters = self._build_parameters(**values)
        connection.execute(text(f"UPDATE partitions SET {assignments} {_WHERE_OWNED}"), parameters)

    def _build_parameters(self, **values: object) -> dict[str, object]:
        return {"token": self.token, "owner": self.owner, "seconds": self.seconds, **values}
