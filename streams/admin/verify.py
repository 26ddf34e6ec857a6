"""The `verify` command checks that the projection is consistent and, optionally, at rest."""

from collections.abc import Iterator
from functools import partial
from itertools import islice

from msgspec import Struct
from sqlalchemy import Connection

from ...projector.audit import shard_check, verifier
from ...projector.audit.ledger_check import check_ledger
from ...projector.audit.verifier import CONSISTENCY_CHECKS, Finding, create_partition_finding
from ...projector.storage.database import limit_query_resources
from ...projector.storage.outbox import read_outcome_batches
from ...projector.storage.partitions import Partition, count_outcomes, read_partitions
from ...projector.storage.selection import Selection, check_exists
from ...projector.storage.shards import detect_shard_moves, iterate_shards
from ...schemas.messages.decision import Decision
from ...schemas.outcome import CONTROL, decode_outcome
from ..kafka.cluster import Cluster
from ..processor.halts import TopicSnapshot
from ..runtime.logs import Progress
from ..settings import Settings
from .backlog import scan_unapplied_records, select_partitions
from .parallel import run_in_parallel
from .stable_snapshot import read_stable_snapshot

MAX_BACKLOG_FINDINGS = 1000
"""The maximum number of backlog findings per partition. A backlog is not corruption."""
_CONFIGURATION_CHECK, _LEDGER_CHECK = "configuration", "ledger"


class VerificationResult(Struct, frozen=True):
    orders: int
    facts: int
    findings: list[Finding]
    readiness_findings: list[Finding]
    """The additional findings of the `ready` checks."""

    @property
    def passed(self) -> bool:
        return not (self.findings or self.readiness_findings)


class _NamespaceResult(Struct, frozen=True):
    shard_ids: list[int | None]
    outcome_count: int
    findings: list[Finding]
    readiness_findings: list[Finding]


class _TaskResult(Struct, frozen=True):
    findings_by_check: dict[str, list[Finding]]
    order_count: int = 0
    fact_count: int = 0


def verify(
    *,
    tenant: str | None = None,
    lane: str | None = None,
    ready: bool = False,
    settings: Settings | None = None,
) -> VerificationResult:
    """Checks that the projection is consistent and, with `ready`, at rest.

    Each check reads one snapshot of each partition, and is safe under live traffic. A large
    namespace is checked in multiple processes. Only `ready` needs Kafka.
    """
    return verify_selection(settings or Settings(), Selection(tenant, lane), ready)


def verify_selection(settings: Settings, selection: Selection, ready: bool) -> VerificationResult:
    namespace = read_stable_snapshot(
        settings, partial(_check_namespace, settings, selection, ready)
    )
    # No task depends on another task's rows, so each can read its own snapshot.
    tasks = [
        partial(read_stable_snapshot, settings, partial(check, selection), shard_id)
        for check in (_check_ledger, _check_rows)
        for shard_id in namespace.shard_ids
    ]
    results = run_in_parallel(tasks, 0 if selection.order_id else namespace.outcome_count)
    return VerificationResult(
        orders=sum(result.order_count for result in results),
        facts=sum(result.fact_count for result in results),
        findings=_merge_findings(results) + namespace.findings,
        readiness_findings=namespace.readiness_findings,
    )


def verify_snapshot(connection: Connection) -> list[Finding]:
    """Returns the namespace's findings in the snapshot of `connection`, or raises `ShardMoved`.

    The checks run one at a time without parallel workers, because a scheduled checkpoint must leave
    CPU for live traffic.
    """
    selection = Selection()
    with detect_shard_moves(connection):
        limit_query_resources(connection)
        results = [_check_ledger(selection, connection), _check_rows(selection, connection)]
        return _merge_findings(results) + _check_across_shards(connection, selection)


def _check_namespace(
    settings: Settings, selection: Selection, ready: bool, connection: Connection
) -> _NamespaceResult:
    check_exists(connection, selection)
    readiness_findings = []
    if ready:
        readiness_findings = verifier.run_check(connection, verifier.READINESS_CHECK, selection)
        readiness_findings += _find_in_flight_records(connection, settings, selection)
    return _NamespaceResult(
        shard_ids=list(iterate_shards(connection)),
        outcome_count=count_outcomes(connection),
        findings=_check_across_shards(connection, selection),
        readiness_findings=readiness_findings,
    )


def _check_across_shards(connection: Connection, selection: Selection) -> list[Finding]:
    return [
        *shard_check.find_cross_partition_duplicates(connection, selection),
        *shard_check.find_rows_outside_shards(connection, selection),
    ]


def _check_ledger(selection: Selection, connection: Connection) -> _TaskResult:
    return _TaskResult({_LEDGER_CHECK: check_ledger(connection, selection)})


def _check_rows(selection: Selection, connection: Connection) -> _TaskResult:
    catalogs, findings = verifier.read_catalogs(connection)
    findings += verifier.check_overdue_limits(connection, catalogs)
    findings_by_check = {_CONFIGURATION_CHECK: findings}
    progress = Progress("verify, checks", len(CONSISTENCY_CHECKS))
    for completed_count, check in enumerate(CONSISTENCY_CHECKS, 1):
        findings_by_check[check] = verifier.run_check(connection, check, selection)
        progress.report_count(completed_count)
    return _TaskResult(findings_by_check, *verifier.count_rows(connection, selection))


def _merge_findings(results: list[_TaskResult]) -> list[Finding]:
    """Orders the findings by check, whatever the number of shards."""
    return [
        finding
        for check in (_CONFIGURATION_CHECK, *CONSISTENCY_CHECKS, _LEDGER_CHECK)
        for result in results
        for finding in result.findings_by_check.get(check, ())
    ]


def _find_in_flight_records(
    connection: Connection, settings: Settings, selection: Selection
) -> Iterator[Finding]:
    partitions = read_partitions(connection)
    cluster = Cluster(settings)
    logs = TopicSnapshot.read(cluster, partitions)
    readable_ends = cluster.get_end_offsets(settings.decisions_topic, logs.end_offsets)
    for partition in select_partitions(partitions, selection):
        partition_id = partition.kafka_partition
        outbox_findings = _find_unpublished_outcomes(connection, partition, selection)
        yield from _limit_findings(outbox_findings, partition_id)
        if cause := logs.find_halt_cause(partition, None):
            yield create_partition_finding("unapplied_record", partition_id, cause)
            continue
        if (end := readable_ends[partition_id]) < logs.end_offsets[partition_id]:
            problem = f"records from offset {end} are blocked by a producer's open transaction"
            yield create_partition_finding("unapplied_record", partition_id, problem)
        records = scan_unapplied_records(settings, partition, 0, end, selection)
        findings = (_build_unapplied_finding(partition_id, *record) for record in records)
        yield from _limit_findings(findings, partition_id)


def _limit_findings(findings: Iterator[Finding], partition_id: int) -> Iterator[Finding]:
    first_findings = list(islice(findings, MAX_BACKLOG_FINDINGS))
    if next(findings, None):
        rule = first_findings[0].rule
        problem = f"only the first {MAX_BACKLOG_FINDINGS:,} {rule} findings are listed"
        yield create_partition_finding("long_backlog", partition_id, problem)
    yield from first_findings


def _build_unapplied_finding(partition_id: int, offset: int, decision: Decision | None) -> Finding:
    problem = f"the record is at offset {offset} of partition {partition_id}"
    if decision is None:
        return Finding("unapplied_record", None, None, None, None, problem)
    identifiers = decision.tenant, decision.lane, decision.order_id, decision.operation_id
    return Finding("unapplied_record", *identifiers, problem)


def _find_unpublished_outcomes(
    connection: Connection, partition: Partition, selection: Selection
) -> Iterator[Finding]:
    for batch in read_outcome_batches(connection, partition.kafka_partition):
        for outcome in (decode_outcome(value) for _, value in batch.outcomes):
            identifiers = outcome.tenant, outcome.lane, outcome.order_id
            if outcome.status != CONTROL and selection.matches(*identifiers):
                sequence, partition_id = outcome.sequence, outcome.partition
                problem = f"outcome {sequence} of partition {partition_id} is in the outbox"
                yield Finding("unpublished_outcome", *identifiers, outcome.operation_id, problem)
