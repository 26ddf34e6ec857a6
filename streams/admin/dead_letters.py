"""The `dead-letters` command lists, resends and dismisses dead letters."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from datetime import datetime
from itertools import batched, groupby
from typing import get_args

from msgspec import Struct
from msgspec.structs import replace
from sqlalchemy import Connection

from ...projector.queries.dead_letters import (
    DeadLetterId,
    DeadLetterRow,
    check_dead_letters_exist,
    stream_dead_letters,
)
from ...projector.storage.partitions import read_partitions
from ...schemas.codecs.framing import AVRO_MARKER
from ...schemas.errors import InputError
from ...schemas.messages.control import (
    DISMISS,
    MAX_DEAD_LETTER_KEYS,
    RULES_VERSION,
    Configuration,
    DeadLetterKey,
    Maintenance,
)
from ...schemas.outcome import Reason
from ...schemas.times import to_datetime
from ..kafka.cluster import Cluster
from ..kafka.configuration import read_producer_configuration
from ..kafka.reader import scan_partition
from ..kafka.registry import get_schema_registry
from ..processor.record_decoder import get_framed_value
from ..producer.sender import Sender
from ..runtime.timeouts import WaitTimeout
from ..settings import Settings
from .dead_letter_standing import (
    ANSWERED,
    CONFLICTING,
    RESENDABLE,
    RESENT,
    ClassifiedLetter,
    DecodedRecord,
    classify_dead_letters,
)
from .maintenance import send_maintenance
from .stable_snapshot import read_stable_snapshot

_SCAN_WINDOW = 10_000
"""Dead letters within this many offsets are fetched from Kafka by one scan."""


class DeadLetterReport(Struct, frozen=True):
    """Describes a dead letter. Its raw bytes are in the `dead_letters` view."""

    partition: int
    offset: int
    recorded_at: datetime
    reason: str
    detail: str
    lane: str | None
    operation_id: str | None
    standing: str
    """One of `unreadable`, `needs_upgrade` (resendable once the outcome version is raised),
    `resendable`, `resent` (by this call), `answered` (its operation id now has an outcome) or
    `conflicting` (its operation id was used with different content).
    """
    generation: int
    id: str
    """`PARTITION:OFFSET`, followed by `:GENERATION` unless the generation is 0."""
    dismissed_at: datetime | None
    """None while the dead letter is open. `resend` does not wait for the dismissals it sends."""


def dead_letters(
    ids: str | Collection[str] | None = None,
    *,
    reason: str | None = None,
    only_open: bool = False,
    resend: bool = False,
    dismiss: bool = False,
    all: bool = False,
    timeout: float | None = None,
    settings: Settings | None = None,
) -> list[DeadLetterReport]:
    """Returns the dead letters that match `ids`, `reason` and `only_open`, oldest first.

    With `resend`, each resendable record is sent unchanged to its lane's partition, and then the
    resent and the answered letters are dismissed. A dismissed letter is resent only if it is in
    `ids`. With `dismiss`, which needs `ids`, `reason` or `all`, each matching letter is dismissed,
    and the call blocks until a processor has applied the dismissals.
    """
    _check_options(ids is not None or reason is not None, resend, dismiss, all)
    letter_ids = None
    if ids is not None:
        letter_ids = [*map(DeadLetterId.parse, [ids] if isinstance(ids, str) else ids)]
    settings = settings or Settings()
    sent_digests: dict[bytes, int] = {}

    # After a shard move, a record can be resent again. Its operation id makes it a duplicate.
    def read_and_resend(connection: Connection) -> list[DeadLetterReport]:
        reports = []
        if letter_ids:
            check_dead_letters_exist(connection, letter_ids)
        with ExitStack() as stack:
            sender = stack.enter_context(Sender(settings, WaitTimeout(timeout))) if resend else None
            chunks = stream_dead_letters(connection, letter_ids, reason=reason, only_open=only_open)
            stack.enter_context(closing(chunks))
            for row, record, standing in _classify_chunks(connection, settings, chunks):
                is_requested = row.dismissed_at is None or letter_ids is not None
                if sender and record and standing == RESENDABLE and is_requested:
                    standing = _resend_record(sender, record, sent_digests)
                reports.append(_build_report(row, record, standing))
        return reports

    reports = read_stable_snapshot(settings, read_and_resend)
    if not reports and reason is not None and reason not in get_args(Reason):
        raise InputError(
            f"reason {reason!r} is unknown; `orderlane dead-letters` lists the reasons"
        )
    open_reports = [report for report in reports if report.dismissed_at is None]
    if resend:
        # Kafka has acknowledged each resent record, so it will get an outcome or become a new, open
        # dead letter. Waiting for the outcome would make a resend depend on a running processor.
        resolved_reports = [row for row in open_reports if row.standing in (RESENT, ANSWERED)]
        send_maintenance(settings, _build_dismissals(resolved_reports), timeout, wait=False)
    elif dismiss:
        times = _dismiss_letters(settings, open_reports, timeout)
        return [replace(row, dismissed_at=times.get(row.id, row.dismissed_at)) for row in reports]
    return reports


def _check_options(has_filter: bool, resend: bool, dismiss: bool, select_all: bool) -> None:
    if resend and dismiss:
        raise InputError("specify at most one of resend (--resend) and dismiss (--dismiss)")
    if select_all and has_filter:
        raise InputError("all (--all) cannot be combined with ids or reason (--reason)")
    if dismiss and not (has_filter or select_all):
        raise InputError("dismiss (--dismiss) needs ids, reason (--reason) or all (--all)")


def _resend_record(sender: Sender, record: DecodedRecord, sent_digests: dict[bytes, int]) -> str:
    """Returns the new standing. `sent_digests` has the content of each resent operation key."""
    operation = record.operation
    if not record.has_content(sent_digests.setdefault(operation.key, operation.content)):
        return CONFLICTING
    sender.send([(record.lane, record.value)], is_json=record.is_json)
    return RESENT


def _build_report(
    row: DeadLetterRow, record: DecodedRecord | None, standing: str
) -> DeadLetterReport:
    return DeadLetterReport(
        partition=row.kafka_partition,
        offset=row.kafka_offset,
        recorded_at=to_datetime(row.recorded_at),
        reason=row.reason,
        detail=row.detail,
        lane=record.operation.decision.lane if record else None,
        operation_id=record.operation.decision.operation_id if record else None,
        standing=standing,
        generation=row.generation,
        id=str(DeadLetterId.from_row(row)),
        dismissed_at=None if row.dismissed_at is None else to_datetime(row.dismissed_at),
    )


def _build_dismissals(reports: Iterable[DeadLetterReport]) -> list[tuple[int, Maintenance]]:
    keys_by_partition = defaultdict(list)
    for report in reports:
        keys_by_partition[report.partition].append(DeadLetterKey(report.generation, report.offset))
    return [
        (partition_id, Maintenance(DISMISS, chunk))
        for partition_id, keys in keys_by_partition.items()
        for chunk in batched(keys, MAX_DEAD_LETTER_KEYS, strict=False)
    ]


def _dismiss_letters(
    settings: Settings, reports: Iterable[DeadLetterReport], timeout: float | None
) -> dict[str, datetime]:
    """Returns the log time of each dismissal, by dead letter id."""
    records = _build_dismissals(reports)
    outcomes = send_maintenance(settings, records, timeout)
    return {
        str(DeadLetterId(partition_id, key.offset, key.generation)): outcome.at
        for (partition_id, record), outcome in zip(records, outcomes, strict=True)
        for key in record.dead_letters
    }


def _classify_chunks(
    connection: Connection, settings: Settings, chunks: Iterable[Sequence[DeadLetterRow]]
) -> Iterator[ClassifiedLetter]:
    registry = get_schema_registry(settings)
    configuration = None
    for rows in chunks:
        configuration = configuration or _read_current_configuration(connection, settings)
        framed_values = _fetch_framed_values(settings, rows) if registry else {}
        yield from classify_dead_letters(connection, rows, configuration, registry, framed_values)


def _read_current_configuration(connection: Connection, settings: Settings) -> Configuration:
    """Returns a configuration with the rules version that applies to a record sent now."""
    configurations = [partition.configuration for partition in read_partitions(connection)]
    if all(configuration.rules_version >= RULES_VERSION for configuration in configurations):
        return configurations[0]
    return read_producer_configuration(Cluster(settings))


def _fetch_framed_values(
    settings: Settings, rows: Sequence[DeadLetterRow]
) -> dict[DeadLetterRow, bytes | None]:
    """Reads the records of `rows` from Kafka, because a row omits the schema id header."""
    binary_rows = [row for row in rows if row.value and not row.is_json]
    candidates = [row for row in binary_rows if not row.value.startswith(AVRO_MARKER)]
    candidates.sort(key=lambda row: (row.kafka_partition, row.kafka_offset))
    if not candidates:
        return {}
    cluster, topic, values = Cluster(settings), settings.decisions_topic, {}
    for (partition, _), window in groupby(
        candidates, lambda row: (row.kafka_partition, row.kafka_offset // _SCAN_WINDOW)
    ):
        # After `adopt`, an offset can refer to a different record, so the value must match too.
        rows_by_record = {(row.kafka_offset, row.value): row for row in window}
        start = max(min(rows_by_record)[0], cluster.get_start_offset(topic, partition))
        end = min(max(rows_by_record)[0] + 1, cluster.get_end_offset(topic, partition))
        for messages in scan_partition(settings, topic, partition, start, end):
            for message in messages:
                if row := rows_by_record.get((message.offset(), message.value())):
                    values[row] = get_framed_value(message)
    return values
