"""The part of a partition's history that `replay` checks, and the snapshot that it reads."""

from collections.abc import Callable, Sequence

from msgspec import Struct
from msgspec.structs import replace
from sqlalchemy import Connection

from ....projector.audit import replay_queries
from ....projector.storage.partitions import Partition
from ...settings import Settings
from ..stable_snapshot import read_stable_snapshot
from .findings import AuditResult

MAX_LOCATED_FACTS = 1_000_000
"""The maximum number of facts whose physical locations are held in memory, at 15 bytes each."""


class AuditScope(Struct, frozen=True):
    partition_id: int
    from_offset: int = 0
    checkpoint: Partition | None = None
    """The partition as of the checkpoint that the audit starts from."""
    fact_ids: str | None = None
    """The facts after `checkpoint` as a `tid[]`, which is valid only in the audit's snapshot."""

    @classmethod
    def from_checkpoint(cls, checkpoint: Partition) -> AuditScope:
        from_offset = max(checkpoint.next_offset, checkpoint.answered_to)
        return cls(checkpoint.kafka_partition, from_offset, checkpoint)

    @property
    def min_sequence(self) -> int:
        """The first sequence that `checkpoint` does not cover."""
        return self.checkpoint.last_sequence + 1 if self.checkpoint else 1

    @property
    def min_outcome_offset(self) -> int:
        """A lower bound for the offset of outcome `min_sequence`."""
        checkpoint = self.checkpoint
        return max(0, checkpoint.last_sequence + checkpoint.outcome_shift) if checkpoint else 0


type Audit = Callable[[Settings, Connection, AuditScope], AuditResult]


def run_audits(
    audit: Audit, settings: Settings, scopes: Sequence[AuditScope], *, locates_facts: bool
) -> list[AuditResult]:
    """Runs `audit` on each of `scopes`, in one snapshot. `scopes` must be on one shard.

    `fact_rows` has no index on the offset or the sequence. With `locates_facts`, one scan finds the
    facts after every checkpoint, in place of several scans for each partition.
    """

    def audit_scopes(connection: Connection) -> list[AuditResult]:
        fact_ids = {}
        if locates_facts:
            checkpoints = [scope.checkpoint for scope in scopes if scope.checkpoint]
            fact_ids = replay_queries.locate_facts_after(connection, checkpoints)
        return [
            audit(settings, connection, replace(scope, fact_ids=fact_ids.get(scope.partition_id)))
            for scope in scopes
        ]

    return read_stable_snapshot(settings, audit_scopes, scopes[0].partition_id)
