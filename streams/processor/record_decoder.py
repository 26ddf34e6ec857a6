"""Decodes records of the decisions topic into entries. An invalid record becomes a dead letter."""

from bisect import bisect_right
from collections.abc import Iterable

from ...projector.storage.partitions import Partition
from ...schemas.codecs.entry_decoder import decode_entry
from ...schemas.codecs.framing import AVRO_MARKER, CONFLUENT_PREFIX_BYTES
from ...schemas.errors import InputError, Undecodable
from ...schemas.lifecycle.catalog import get_cached_catalog
from ...schemas.lifecycle.release_syntax import uses_new_syntax
from ...schemas.messages.control import (
    LEDGER_RULES_VERSION,
    OUTCOME_UPGRADE_HINT,
    RULES_VERSION,
    Configuration,
)
from ...schemas.messages.entries import Control, DeadLetter, Entry, Operation
from ...schemas.messages.validation import truncate_text
from ..kafka.clients import get_lane_partition
from ..kafka.configuration import apply_configuration_headers
from ..kafka.reader import Message, get_append_time, get_headers
from ..kafka.registry import Registry

type Headers = list[tuple[str, bytes | None]]


class EntryDecoder:
    """Decodes one partition's records, in log order, each under the rules version at its offset."""

    def __init__(self, partition: Partition, registry: Registry | None) -> None:
        self._partition_id, self._registry = partition.kafka_partition, registry
        self._partition_count = partition.configuration.partitions
        self._rules_offsets = partition.rules_offsets
        self._lifecycles = partition.configuration.lifecycles

    def decode(self, messages: Iterable[Message]) -> list[Entry]:
        partition_id, partition_count = self._partition_id, self._partition_count
        registry = self._registry
        entries = []
        for message in messages:
            rules_version = 1 + bisect_right(self._rules_offsets, message.offset())
            entry = read_entry(message, partition_id, partition_count, registry, rules_version)
            if type(entry) is Control and isinstance(record := entry.record, Configuration):
                self._rules_offsets = record.extend_rules_offsets(self._rules_offsets, entry.offset)
                self._lifecycles = record.lifecycles
            elif 1 < rules_version < LEDGER_RULES_VERSION and type(entry) is Operation:
                # Rules version 1 has no such dead letter: its outcomes are those of release 0.1.
                entry = self._check_outcome_version(entry, message)
            entries.append(entry)
        return entries

    def _check_outcome_version(self, operation: Operation, message: Message) -> Entry:
        """Returns a dead letter if version 1 of the outcome schema cannot report `operation`."""
        decision = operation.decision
        if not get_cached_catalog(self._lifecycles).needs_ledger(decision):
            return operation
        cause = "The decision needs outcome version 2, and the namespace publishes version 1"
        hint = f"{OUTCOME_UPGRADE_HINT} and `orderlane dead-letters --resend`"
        dead_letter = create_dead_letter(message, "outcome_version", f"{cause}: {hint}.")
        dead_letter.decision = decision
        return dead_letter


def read_entry(
    message: Message,
    partition_id: int,
    partition_count: int,
    registry: Registry | None,
    rules_version: int,
) -> Entry:
    """Decodes one record. `partition_count` is the count that was recorded at `init`."""
    value, headers = message.value(), get_headers(message)
    is_json = headers is not None and _has_json_header(headers)
    if headers and not is_json and rules_version > 1:
        value = get_framed_value(message)
    offset, append_time = message.offset(), get_append_time(message)
    decode_value = registry.decode_value if registry else None
    try:
        entry, lane = decode_entry(value, is_json, offset, append_time, decode_value, rules_version)
        if isinstance(entry, Control) and isinstance(entry.record, Configuration):
            entry.record = apply_configuration_headers(entry.record, headers)
            _check_configuration(entry.record, partition_count, rules_version)
    except Undecodable as error:
        return create_dead_letter(message, error.reason, str(error))
    target_partition = partition_id if lane is None else get_lane_partition(lane, partition_count)
    if target_partition == partition_id:
        return entry
    cause = f"The lane maps to partition {target_partition} of {partition_count}."
    hint = "Key each record by its lane, and with librdkafka set partitioner=murmur2_random."
    dead_letter = create_dead_letter(message, "wrong_partition", f"{cause} {hint}")
    dead_letter.decision = entry.decision if isinstance(entry, Operation) else None
    return dead_letter


def create_dead_letter(message: Message, reason: str, detail: str) -> DeadLetter:
    offset, append_time = message.offset(), get_append_time(message)
    key, value = message.key(), message.value()
    is_json = _has_json_header(get_headers(message) or [])
    return DeadLetter(offset, append_time, reason, detail, key, value, is_json)


def get_framed_value(message: Message) -> bytes | None:
    """Returns the value, prefixed with the schema id in the `__value_schema_id` header, if any."""
    value: bytes | None = message.value()
    prefix = dict(get_headers(message) or ()).get("__value_schema_id")
    # Ignore the header of a self-describing value: a service may copy headers from another record.
    if not value or not prefix or value.startswith((AVRO_MARKER, b"{")):
        return value
    return prefix + value if CONFLUENT_PREFIX_BYTES.get(prefix[0]) == len(prefix) else value


def _has_json_header(headers: Headers) -> bool:
    return any(
        name.lower() == "content-type"
        and (value or b"").partition(b";")[0].strip().lower() == b"application/json"
        for name, value in headers
    )


def _check_configuration(
    configuration: Configuration, partition_count: int, rules_version: int
) -> None:
    """Raises `Undecodable` if this partition cannot apply the configuration."""
    try:
        if configuration.partitions != partition_count:
            problem = f"partitions is {configuration.partitions}, expected {partition_count}"
            raise InputError(f"{problem}: the partition count is permanent")
        if not 1 <= (version := configuration.rules_version) <= RULES_VERSION:
            raise InputError(f"rules_version is {version}, expected 1 to {RULES_VERSION}")
        get_cached_catalog(configuration.lifecycles)
        if max(version, rules_version) == 1 and any(map(uses_new_syntax, configuration.lifecycles)):
            raise InputError("lifecycle syntax that release 0.1 lacks needs rules_version 2, got 1")
    except InputError as error:
        raise Undecodable("invalid_configuration", f"{truncate_text(str(error))}.") from None
