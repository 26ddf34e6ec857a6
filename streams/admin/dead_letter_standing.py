"""Decodes dead letters under the current rules, to find out which of them can be resent."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from sqlalchemy import Connection

from ...projector.audit.replay_queries import read_first_uses
from ...projector.queries.dead_letters import DeadLetterRow
from ...schemas.codecs.entry_decoder import decode_entry
from ...schemas.errors import Undecodable
from ...schemas.messages.control import Configuration
from ...schemas.messages.digests import get_v1_digests
from ...schemas.messages.entries import Operation
from ..kafka.registry import Registry
from ..kafka.topic_config import BATCH_BYTES
from ..producer.outcome_version import needs_upgrade

ANSWERED = "answered"
CONFLICTING = "conflicting"
NEEDS_UPGRADE = "needs_upgrade"
RESENDABLE = "resendable"
RESENT = "resent"
UNREADABLE = "unreadable"


class DecodedRecord(NamedTuple):
    operation: Operation
    lane: str
    value: bytes
    is_json: bool

    def has_content(self, digest: int) -> bool:
        operation = self.operation
        return digest == operation.content or digest in get_v1_digests(operation.decision)


class ClassifiedLetter(NamedTuple):
    row: DeadLetterRow
    record: DecodedRecord | None
    standing: str


def classify_dead_letters(
    connection: Connection,
    rows: Sequence[DeadLetterRow],
    configuration: Configuration,
    registry: Registry | None,
    framed_values: Mapping[DeadLetterRow, bytes | None] = frozendict(),
) -> Iterator[ClassifiedLetter]:
    """Yields each row's standing. A value in `framed_values` is decoded in place of the row's."""
    records = [
        _decode_record(
            row,
            framed_values.get(row, row.value) if framed_values else row.value,
            registry,
            configuration.rules_version,
        )
        for row in rows
    ]
    keys = [record.operation.key for record in records if record]
    first_uses_by_key = read_first_uses(connection, keys)
    for row, record in zip(rows, records, strict=True):
        if record is None:
            standing = UNREADABLE
        elif first_use := first_uses_by_key.get(record.operation.key):
            standing = ANSWERED if record.has_content(first_use.content) else CONFLICTING
        elif needs_upgrade(record.operation.decision, configuration):
            standing = NEEDS_UPGRADE
        else:
            standing = RESENDABLE
        yield ClassifiedLetter(row, record, standing)


def _decode_record(
    row: DeadLetterRow, value: bytes | None, registry: Registry | None, rules_version: int
) -> DecodedRecord | None:
    with suppress(Undecodable):
        read_framed = registry.decode_value if registry else None
        is_json = bool(row.is_json or row.reason == "unlabelled_json")
        entry, lane = decode_entry(
            value, is_json, row.kafka_offset, row.recorded_at, read_framed, rules_version
        )
        if isinstance(entry, Operation) and value and lane:
            size = len(value) + len(lane.encode())
            return DecodedRecord(entry, lane, value, is_json) if size < BATCH_BYTES - 1000 else None
    return None
